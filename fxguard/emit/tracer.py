"""Trace one module's forward into a graph, only where the graph is certain to do what the Python does.

`symbolic_trace` freezes whatever it can evaluate: `self.training`, attributes, globals, `x is None`. Here the forward
runs on stand-ins for `self` and for its globals, so that each of those is either read at run time or refused.
"""

from __future__ import annotations

import builtins
import dis
import functools
import inspect
import keyword
import operator
import re
import sys
from collections.abc import Iterator, Sequence
from types import CellType, FunctionType, MethodType, ModuleType
from typing import Any, NoReturn

import torch
from torch import fx, nn

from ..core import private, tree
from .calls import CELL_PREFIX, nested_code
from .nodes import SELF, ByReference, Layout, RepairedCall, unpack
from .patch import Edit, Hook, RepairedMethod, cell_values, copy_function, original_class

_REFUSED = re.compile(
    r"(STORE|DELETE)_(ATTR|GLOBAL)|DELETE_SUBSCR|IMPORT_|YIELD|RETURN_GENERATOR|SETUP_|PUSH_EXC|.*WITH$|LOAD_SPECIAL"
    r"|FORMAT_|CONTAINS_OP|MATCH_|LOAD_SUPER|LOAD_BUILD_CLASS|BUILD_SET|BINARY_MODULO"
)
_LITERALS = (bool, int, float, str, type(None), type(...), torch.dtype, torch.memory_format)
_IN_PLACE = ("iadd", "isub", "imul", "itruediv", "ifloordiv", "imod", "ipow", "iand", "ior", "ixor", "imatmul")
_ON_STAND_INS = (enumerate, zip, reversed, len, range, list, tuple, getattr)
_FRAME_READERS = (super, locals, globals, vars, eval, exec, dir)


class _Untraceable(Exception):
    pass


def _refuse(*_: Any, **__: Any) -> NoReturn:
    raise _Untraceable


def trace(module: nn.Module) -> tuple[fx.Graph, Layout] | None:
    """The module's graph with its children as leaves, and the layout it assumes; None if it must stay Python."""
    tracer = _Tracer(module)
    try:
        forward = tracer.method("forward")
        inputs = []
        for p in list(inspect.signature(forward.func, follow_wrapped=False).parameters.values())[1:]:
            default = () if p.default is p.empty else (p.default,)
            if p.kind is not p.POSITIONAL_OR_KEYWORD or not all(isinstance(d, _LITERALS) for d in default):
                _refuse()
            inputs.append(_Value(tracer.graph.create_node("placeholder", p.name, default), tracer))
        tracer.graph.output(tracer.argument(forward(*inputs)))
    except Exception:  # anything at all: the Python forward is always right
        return None
    return tracer.graph, tracer.layout


class _Tracer:
    def __init__(self, module: nn.Module) -> None:
        self.module, self.graph, self.layout = module, fx.Graph(), Layout()
        self.root = _Module(module, "", self)
        self.rebound: set[fx.Node] = set()

    def node(self, kind: str, target: Any, args: Sequence[Any] = (), kwargs: Any = None) -> _Value:
        return _Value(
            self.graph.create_node(kind, target, self.argument(tuple(args)), self.argument(kwargs or {})), self
        )

    def argument(self, value: Any) -> Any:
        if isinstance(value, _Value):
            # fx writes `a += b` back into a's variable, which is wrong for later readers if `a` is a number.
            return _refuse() if value._fx_node in self.rebound else value._fx_node
        if isinstance(value, _Module):
            return self.graph.create_node("get_attr", value._fx_path or SELF)
        if type(value) in (tuple, list):
            return type(value)(map(self.argument, value))
        if type(value) is dict and all(isinstance(key, _LITERALS) for key in value):
            return {key: self.argument(item) for key, item in value.items()}
        if isinstance(value, slice):
            return slice(*map(self.argument, (value.start, value.stop, value.step)))
        return value if isinstance(value, _LITERALS) else _refuse()

    def call(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        held = [leaf for _, leaf in tree.leaves((args, kwargs))]
        if any(function is f for f in _ON_STAND_INS) and not any(isinstance(a, _Value) for a in args):
            return function(*args, **kwargs)
        is_torch = (getattr(function, "__module__", None) or "").split(".")[0] in ("torch", "builtins")
        mutable = held and any(isinstance(a, (list, dict)) for a in (*args, *kwargs.values()))
        if any(function is f for f in _FRAME_READERS) or (mutable and not is_torch):  # it could change our copy
            _refuse()
        named = getattr(sys.modules.get(getattr(function, "__module__", "")), getattr(function, "__name__", ""), None)
        direct = is_torch and (named is function or getattr(torch, function.__name__, None) is function)
        return self.node("call_function", function if direct else ByReference(function), args, kwargs)

    def method(self, name: str) -> functools.partial[Any]:
        own = vars(self.module).get(name)
        if own is not None and (not isinstance(own, RepairedMethod) or own.around or own.own):
            _refuse()
        function = inspect.getattr_static(original_class(self.module), name)
        if own is not None:
            assert isinstance(own.inner, MethodType)
            function = own.inner.__func__
        if not isinstance(function, FunctionType) or not all(
            n.startswith(CELL_PREFIX) for n in function.__code__.co_freevars
        ):
            _refuse()
        scope = {**vars(builtins), **function.__globals__}
        namespace = {name: self.outside(scope[name]) for name in self.inspect(function) if name in scope}
        cells = [CellType(functools.partial(self.hooked, hook)) for hook in cell_values(function)]
        return functools.partial(copy_function(function, function.__code__, cells, namespace), self.root)

    def inspect(self, function: FunctionType) -> set[str]:
        """Refuse code that could decide something behind the stand-ins' backs. Returns the globals it reads."""
        names, receiver = set(), function.__code__.co_varnames[0]
        for code in nested_code(function.__code__):
            steps = [i for i in dis.get_instructions(code) if i.opname != "EXTENDED_ARG"]
            for at, step in enumerate(steps):
                if _REFUSED.match(step.opname):
                    _refuse()
                if step.opname == "LOAD_GLOBAL":
                    names.add(step.argval)
                if step.opname == "IS_OP" or step.opname.endswith("_NONE"):
                    owner, attribute, *none = steps[at - 2 - (step.opname == "IS_OP") : at]
                    if (owner.argval, attribute.opname) != (receiver, "LOAD_ATTR") or any(
                        n.argrepr != "None" for n in none
                    ):
                        _refuse()
                    self.layout.missing[attribute.argval] = getattr(self.module, attribute.argval) is None
        return names

    def outside(self, value: Any, trusted: bool = False) -> Any:
        if isinstance(value, ModuleType) or (callable(value) and not isinstance(value, nn.Module)):
            return _Global(value, self)
        return value if trusted and isinstance(value, _LITERALS) else _refuse()

    def hooked(self, hook: Hook, target: Any, *operand: Any) -> Any:
        def emit(callee: Any, edits: Sequence[Edit], /, *args: Any, **kwargs: Any) -> _Value:
            return self.node("call_function", RepairedCall(callee, edits, self.module), (self.root, *args), kwargs)

        if hook.division:
            return emit(hook.division, hook.edits, target, *operand)
        if hook.attribute and isinstance(target, _Value):
            return functools.partial(emit, getattr(torch.Tensor, hook.attribute), hook.edits, target)
        callee = getattr(target, hook.attribute) if hook.attribute else target
        return functools.partial(emit, callee._fx_value, hook.edits) if isinstance(callee, _Global) else _refuse()


class _StandIn:
    __bool__ = __hash__ = __index__ = __float__ = __str__ = __repr__ = __eq__ = _refuse


class _Value(_StandIn):
    """The result of a node."""

    def __init__(self, node: fx.Node, tracer: _Tracer) -> None:
        self._fx_node, self._fx_tracer = node, tracer

    def __getattr__(self, name: str) -> _Value:
        return self._fx_tracer.node("call_function", getattr, (self, name))

    def __call__(self, *args: Any, **kwargs: Any) -> _Value:
        node, tracer = self._fx_node, self._fx_tracer
        if node.target is getattr and not node.users:
            receiver, name = node.args
            tracer.graph.erase_node(node)
            tracer.rebound.add(node)
            return tracer.node("call_method", name, (_Value(receiver, tracer), *args), kwargs)  # type: ignore[arg-type]
        return tracer.node("call_method", "__call__", (self, *args), kwargs)

    def __iter__(self) -> Iterator[_Value]:
        frame = sys._getframe(1)
        step = [i for i in dis.get_instructions(frame.f_code) if i.offset <= frame.f_lasti][-1]
        if step.opname != "UNPACK_SEQUENCE":
            _refuse()
        items: Any = self._fx_tracer.call(unpack, (self, step.argval), {})
        return iter([items[i] for i in range(step.argval)])


def _define_operator(name: str, reflected: bool = False) -> None:
    function = getattr(operator, name if hasattr(operator, name) else name + "_")

    def method(self: _Value, *others: Any) -> _Value:
        result = self._fx_tracer.node("call_function", function, (*others, self) if reflected else (self, *others))
        if name in _IN_PLACE:
            self._fx_tracer.rebound.add(self._fx_node)
        return result

    setattr(_Value, f"__{'r' * reflected}{name}__", method)


for _name in (*_IN_PLACE, "neg", "pos", "invert", "getitem", "setitem", "eq", "ne", "lt", "le", "gt", "ge"):
    _define_operator(_name)
for _name in _IN_PLACE:
    _define_operator(_name[1:])
    if _name not in ("ipow", "imod"):  # fx omits the brackets in (-1) ** x, and "%d" % x is formatting
        _define_operator(_name[1:], reflected=True)


class _Global(_StandIn):
    """A Python module, function or class that the forward names."""

    def __init__(self, value: Any, tracer: _Tracer) -> None:
        self._fx_value, self._fx_tracer = value, tracer

    def __getattr__(self, name: str) -> Any:
        constants = self._fx_value is torch or getattr(self._fx_value, "__name__", "") == "math"
        return self._fx_tracer.outside(getattr(self._fx_value, name), trusted=constants)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._fx_tracer.call(self._fx_value, args, kwargs)


class _Module(_StandIn):
    """The traced module or one of its descendants."""

    def __init__(self, module: nn.Module, path: str, tracer: _Tracer) -> None:
        self._fx_module, self._fx_path, self._fx_tracer = module, path, tracer

    def __getattr__(self, name: str) -> Any:
        if not re.fullmatch(r"\w+", name, re.ASCII) or keyword.iskeyword(name):  # fx writes names into code unescaped
            _refuse()
        tracer, path = self._fx_tracer, f"{self._fx_path}.{name}".lstrip(".")
        if not self._fx_path and isinstance(inspect.getattr_static(type(self._fx_module), name, None), FunctionType):
            return tracer.method(name)
        value = getattr(self._fx_module, name)
        if not self._fx_path and tracer.layout.missing.get(name):
            return None
        if isinstance(value, nn.Module) and name in private.child_slots(self._fx_module):
            return _Module(value, path, tracer)
        if isinstance(value, torch.Tensor):
            return tracer.node("get_attr", path)
        return tracer.node("call_function", getattr, (self, name))

    def __call__(self, *args: Any, **kwargs: Any) -> _Value:
        if any(isinstance(a, (list, dict)) for a in (*args, *kwargs.values())) or not self._fx_path:
            _refuse()
        return self._fx_tracer.node("call_module", self._fx_path, args, kwargs)

    def _fx_items(self, method: str) -> list[Any]:
        if getattr(type(self._fx_module), method, None) not in [
            getattr(c, method) for c in (nn.Sequential, nn.ModuleList)
        ]:
            _refuse()
        names = self._fx_tracer.layout.children[self._fx_path] = list(private.child_slots(self._fx_module))
        return [self.__getattr__(name) for name in names]

    def __iter__(self) -> Iterator[Any]:
        return iter(self._fx_items("__iter__"))

    def __len__(self) -> int:
        return len(self._fx_items("__len__"))

    def __getitem__(self, key: Any) -> Any:
        if isinstance(key, str) and type(self._fx_module) is nn.ModuleDict:
            return self.__getattr__(key)
        return self._fx_items("__getitem__")[key] if type(key) is int else _refuse()
