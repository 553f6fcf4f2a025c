"""What a forward is given in place of `self`, its arguments and its globals while it is traced.

Each use of a stand-in becomes a node, or an assumption that is tested at run time, or else ends the trace.
Their own attributes start with `fxg_`, since any other name is the model's.
"""

from __future__ import annotations

import contextlib
import dis
import functools
import inspect
import keyword
import operator
import re
import sys
from collections.abc import Iterator
from types import FunctionType
from typing import TYPE_CHECKING, Any, NoReturn

import torch
from torch import fx, nn

from ...core import private
from ..nodes import unpack
from .assumptions import Chain
from .scan import Untraceable

if TYPE_CHECKING:
    from .tracer import Tracer

UNKNOWN = object()
LITERALS = (bool, int, float, str, type(None), type(...), torch.dtype, torch.memory_format)
_IN_PLACE = ("iadd", "isub", "imul", "itruediv", "ifloordiv", "imod", "ipow", "iand", "ior", "ixor", "imatmul")
_LISTS, _MAPS = (nn.Sequential, nn.ModuleList), (nn.ModuleDict,)
_PLAIN_NAME = re.compile(r"[\w\- ]+", re.ASCII)  # fx writes names into code unescaped


def is_literal(value: Any, containers: tuple[type, ...] = (tuple,)) -> bool:
    """Whether fx can write the value into code. A subclass, such as an enum or a numpy scalar, is spelt otherwise."""
    if type(value) in containers:
        return all(is_literal(item, containers) for item in value)
    return type(value) in LITERALS


class Untraced:
    """By itself, it stands for something that a graph cannot hold."""

    def __init__(self, tracer: Tracer, what: str, **fields: Any) -> None:
        vars(self).update(fxg_tracer=tracer, fxg_what=what, **fields)

    def fxg_refuse(self, /, *_: Any, **__: Any) -> NoReturn:
        raise Untraceable(f"depends on {self.fxg_what}")

    def __getattr__(self, name: str) -> Any:
        self.fxg_refuse()

    def __setattr__(self, name: str, value: Any = None) -> NoReturn:
        raise Untraceable(f"assigns to the attribute `{name}`")

    __delattr__ = __setattr__


for _name in ("bool", "hash", "index", "float", "str", "repr", "format", "eq", "ne", "call", "iter", "len", "contains"):
    setattr(Untraced, f"__{_name}__", Untraced.fxg_refuse)


class NodeValue(Untraced):
    """The result of a node.

    `held` is what it is now, if that is known. `chain` leads to it from `self` or a parameter. For one that is
    computed from such values, `premises` are those.
    """

    def __init__(
        self,
        tracer: Tracer,
        node: fx.Node,
        held: Any = UNKNOWN,
        chain: Chain = (),
        premises: tuple[NodeValue, ...] = (),
    ) -> None:
        what = f"`{'.'.join(chain)}`" if chain else "a shape or a value that it has computed"
        super().__init__(tracer, what, fxg_node=node, fxg_held=held, fxg_chain=chain, fxg_premises=premises)
        vars(self)["fxg_may_be_a_tensors"] = True  # False for an attribute of something that is known to be no tensor

    @property
    def fxg_is_known(self) -> bool:
        return is_literal(self.fxg_held, (tuple, list)) and self.fxg_held is not ...

    def fxg_pinned(self) -> Any:
        """What it is now. The graph then assumes that it always is."""
        if not self.fxg_is_known:
            self.fxg_refuse()
        for value in self.fxg_premises or (self,):
            self.fxg_tracer.assume_equal(value.fxg_chain, value.fxg_held)
        return self.fxg_held

    def __getattr__(self, name: str) -> Any:
        tracer, held = self.fxg_tracer, UNKNOWN
        is_setting = self.fxg_chain[:1] == ("self",) and self.fxg_held is not UNKNOWN
        is_of_an_object = is_setting and not isinstance(self.fxg_held, torch.Tensor)
        if is_of_an_object:
            held = _plain_attribute(self.fxg_held, name)
        node = tracer.node("call_function", getattr, (self, name), is_pure=held is not UNKNOWN, touches=False)
        attribute = NodeValue(tracer, node, held, (*self.fxg_chain, name) if self.fxg_chain else ())
        vars(attribute)["fxg_may_be_a_tensors"] = not is_of_an_object
        return attribute

    def __call__(self, /, *args: Any, **kwargs: Any) -> NodeValue:
        return self.fxg_tracer.call_value(self, args, kwargs)

    def __iter__(self) -> Iterator[Any]:
        if self.fxg_is_known:
            return iter(self.fxg_pinned())
        frame = sys._getframe(1)
        step = [i for i in dis.get_instructions(frame.f_code) if i.offset <= frame.f_lasti][-1]
        if step.opname != "UNPACK_SEQUENCE":
            self.fxg_refuse()
        items: Any = self.fxg_tracer.call(unpack, (self, step.argval), {})
        return iter([items[i] for i in range(step.argval)])


def _define_conversion(name: str, convert: Any) -> None:
    setattr(NodeValue, name, lambda self, *others: convert(self.fxg_pinned(), *others))


def _define_operator(name: str, reflected: bool = False) -> None:
    function = getattr(operator, name if hasattr(operator, name) else name + "_")
    writes = name in (*_IN_PLACE, "setitem")

    def method(self: NodeValue, *others: Any) -> NodeValue:
        tracer, operands = self.fxg_tracer, (*others, self) if reflected else (self, *others)
        values = [operand for operand in operands if isinstance(operand, NodeValue)]
        given = [operand.fxg_held if isinstance(operand, NodeValue) else operand for operand in operands]
        held = UNKNOWN
        if not writes and all(value.fxg_is_known for value in values) and is_literal(given, (tuple, list)):
            with contextlib.suppress(Exception):  # the node will raise it
                held = function(*given)
        if reflected and name == "add" and type(others[0]) is list:  # `+=` comes here too, and changes that list
            raise Untraceable("adds to a list something that it has computed")
        node = tracer.node("call_function", function, operands, is_pure=held is not UNKNOWN, touches=writes)
        if name in _IN_PLACE:
            tracer.rebound.add(self.fxg_node)
        premises = tuple(premise for value in values for premise in value.fxg_premises or (value,))
        return NodeValue(tracer, node, held, premises=premises if held is not UNKNOWN else ())

    setattr(NodeValue, f"__{'r' if reflected else ''}{name}__", method)


for _name in (*_IN_PLACE, "neg", "pos", "invert", "getitem", "setitem", "eq", "ne", "lt", "le", "gt", "ge"):
    _define_operator(_name)
for _name in _IN_PLACE:
    _define_operator(_name[1:])
    if _name not in ("ipow", "imod"):  # fx omits the brackets in (-1) ** x, and "%d" % x is formatting
        _define_operator(_name[1:], reflected=True)
for _name, _convert in {
    "__bool__": bool, "__index__": operator.index, "__hash__": hash, "__len__": len, "__str__": str,
    "__format__": format, "__contains__": operator.contains,
}.items():  # fmt: skip
    _define_conversion(_name, _convert)


def _plain_attribute(holder: Any, name: str) -> Any:
    """An attribute that is read without running any code of the model's. The mode changes too often to assume."""
    value = inspect.getattr_static(holder, name, UNKNOWN)
    is_own = getattr(holder, "__dict__", {}).get(name, UNKNOWN) is value
    is_computed = not is_own and hasattr(type(value), "__get__")
    return UNKNOWN if is_computed or name == "training" else value


class Global(Untraced):
    """A Python module, function or class that the forward names."""

    def __init__(self, tracer: Tracer, value: Any, name: str) -> None:
        super().__init__(tracer, f"`{name}`", fxg_value=value, fxg_name=name)

    def __getattr__(self, name: str) -> Any:
        holder, tracer = self.fxg_value, self.fxg_tracer
        value, home = getattr(holder, name), getattr(holder, "__name__", "")
        is_fixed = home in ("torch", "math") or (home.startswith("torch.") and callable(value))
        is_made_anew = getattr(holder, name) is not value  # as a bound method is
        source = None if is_fixed or is_made_anew else lambda: f"{tracer.assumptions.name_for(holder)}.{name}"
        return tracer.outside(value, f"{self.fxg_name}.{name}", source)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.fxg_tracer.call(self.fxg_value, args, kwargs)


class Super(Untraced):
    """What `super()` gives."""

    def __init__(self, tracer: Tracer, bases: tuple[type, ...]) -> None:
        super().__init__(tracer, "`super()`", fxg_bases=bases)

    def __getattr__(self, name: str) -> Any:
        base = next((base for base in self.fxg_bases if name in vars(base)), object)
        function = vars(base).get(name)
        if not isinstance(function, FunctionType) or function is getattr(nn.Module, name, None):
            raise Untraceable(f"uses `super().{name}`")
        self.fxg_tracer.assumptions.add_method(base, name)
        return functools.partial(self.fxg_tracer.inline, function, None)


class Module(Untraced):
    """The traced module or one of its descendants."""

    def __init__(self, tracer: Tracer, module: nn.Module, chain: Chain) -> None:
        super().__init__(tracer, f"`{'.'.join(chain)}`", fxg_held=module, fxg_chain=chain, fxg_path=".".join(chain[1:]))

    def __getattr__(self, name: str) -> Any:
        if not _PLAIN_NAME.fullmatch(name) or keyword.iskeyword(name):
            raise Untraceable(f"uses the name {name!r}, which fx cannot write")
        tracer, module, chain = self.fxg_tracer, self.fxg_held, (*self.fxg_chain, name)
        if name in ("items", "keys", "values") and self.fxg_is(_MAPS, name):
            return getattr(self.fxg_children(name), name)
        if name == "children" and self.fxg_is((nn.Module,), name) and _has_plain_children(module):
            return self.fxg_children(name).values
        if not self.fxg_path and (method := tracer.own_method(name)):
            return method
        found = inspect.getattr_static(module, name, UNKNOWN)
        if isinstance(found, FunctionType) and name not in vars(module):
            return functools.partial(tracer.call_method, self, name)
        held = _plain_attribute(module, name)
        if found is UNKNOWN:
            held = next((table[name] for table in private.slot_tables(module) if name in table), UNKNOWN)
            if isinstance(held, nn.Module):
                return Module(tracer, held, chain)
        node = tracer.node("get_attr", ".".join(chain[1:]), is_pure=held is not UNKNOWN)
        return NodeValue(tracer, node, held, chain)

    def __call__(self, /, *args: Any, **kwargs: Any) -> NodeValue:
        return self.fxg_tracer.call_module(self, args, kwargs)

    def __bool__(self) -> bool:
        module = self.fxg_held
        if hasattr(type(module), "__bool__") or not self.fxg_is((nn.Module, *_LISTS, *_MAPS), "__len__"):
            self.fxg_refuse()
        self.fxg_tracer.assumptions.add(self.fxg_chain, "{}" if module else "not {}")
        return bool(module)

    def fxg_has(self, name: str) -> bool:
        """`hasattr`, where no code of the model's decides it."""
        module = self.fxg_held
        found = inspect.getattr_static(module, name, UNKNOWN)
        if isinstance(found, property) or not self.fxg_is((nn.Module,), "__getattr__"):
            self.fxg_refuse()
        has = found is not UNKNOWN or any(name in table for table in private.slot_tables(module))
        self.fxg_tracer.assumptions.add_if_untouched(self.fxg_chain, "hasattr({},", f"{name!r}) is {has}")
        return has

    def fxg_is(self, classes: tuple[type, ...], method: str) -> bool:
        """Whether the module has this method from one of these classes of torch's."""
        return any(getattr(type(self.fxg_held), method, None) is getattr(cls, method, None) for cls in classes)

    def fxg_children(self, method: str) -> dict[str, Any]:
        """What this method of torch's goes through."""
        names, assumptions = list(private.child_slots(self.fxg_held)), self.fxg_tracer.assumptions
        if self.fxg_path:  # a container may be replaced by one of another class
            function = assumptions.name_for(getattr(type(self.fxg_held), method))
            assumptions.add(self.fxg_chain, "getattr(type({}),", f"{method!r}, None) is {function}")
        assumptions.add(self.fxg_chain, f"[*{{}}.{private.CHILDREN}.keys()] ==", repr(names))
        return {name: self.__getattr__(name) for name in names}

    def fxg_container(self, method: str) -> Any:
        if self.fxg_is(_MAPS, method):
            return self.fxg_children(method)
        return list(self.fxg_children(method).values()) if self.fxg_is(_LISTS, method) else self.fxg_refuse()

    def __iter__(self) -> Iterator[Any]:
        return iter(self.fxg_container("__iter__"))

    def __len__(self) -> int:
        return len(self.fxg_container("__len__"))

    def __getitem__(self, key: Any) -> Any:
        items = self.fxg_container("__getitem__")[key]
        return _Slice(self.fxg_tracer, items) if isinstance(items, list) else items


class _Slice(Untraced):
    """Part of a container, which would be a new container."""

    def __init__(self, tracer: Tracer, items: list[Any]) -> None:
        super().__init__(tracer, "a slice of a container of modules", fxg_items=items)

    def __iter__(self) -> Iterator[Any]:
        return iter(self.fxg_items)


def _has_plain_children(module: nn.Module) -> bool:
    """`children` leaves out repeats and empty slots."""
    return len(list(module.children())) == len(private.child_slots(module))
