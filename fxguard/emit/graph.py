"""Make a module a `GraphModule` without taking anything away from it.

The module's class becomes a subclass of both `GraphModule` and its own class, so attributes, methods and hooks keep
working. Saved models name `restore` and `Source` by this module's import path.
"""

from __future__ import annotations

import contextlib
import copy
import functools
import inspect
import pickle
from collections.abc import Iterator, Sequence
from types import FunctionType, MethodType
from typing import Any

import torch
from torch import fx, nn
from torch.nn.utils.parametrize import type_before_parametrizations

from ..core import private
from ..errors import describe
from ..repair import Plan
from .build import Built, Meta, build, build_python
from .clone import clone, copy_slots
from .copies import at_risk, install_again
from .layers import carries_repairs
from .names import ADDED, CLASS, CODE, DELIVERED, FORWARD, SOURCE, STAYS_PYTHON, TRACED, original_class
from .patch import RepairedMethod, rebind, refuse_scripting
from .plain import Source as Source
from .plain import (
    Unregistered,
    bare_class,
    derive,
    drop_graph,
    has_only_its_graph,
    parametrized_as,
    plain_class,
    plain_state,
)
from .trace.scan import Untraceable
from .views import InheritedHook

_FORWARD_AS_EMITTED = "_fxguard_emitted_forward"
_GRAPH_MODULE_NAMES = [name for name in vars(fx.GraphModule) if not name.startswith("_")]


class PatchedModule(Unregistered, fx.GraphModule):
    """The base of every emitted class. Each module has a class of its own, as each GraphModule does."""

    _fxguard_forward = None

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        # Code such as Sequential's slicing calls `self.__class__(...)`; DataParallel's replicas pass no arguments.
        return getattr(cls, CLASS)(*args, **kwargs) if args or kwargs else object.__new__(cls)

    def __init__(self) -> None:
        """`type(patched)()` makes a new model of the original class, as it does with arguments."""
        object.__setattr__(self, "__class__", original_class(self))
        type(self).__init__(self)

    @property
    def _fxguard_self(self) -> nn.Module:
        return self

    @property
    def graph(self) -> Any:
        is_own = _holds(self, "graph") and not private.is_read_as_fx_graph()
        return _held(self, "graph") if is_own else _fx_graph(self)

    @graph.setter
    def graph(self, graph: Any) -> None:
        if isinstance(graph, fx.Graph):
            fx.GraphModule.graph.fset(self, graph)  # type: ignore[attr-defined]
        else:
            vars(self)["graph"] = graph

    @property
    def code(self) -> Any:
        return _held(self, "code") if _holds(self, "code") else private.code_of(_up_to_date(self))

    @code.setter
    def code(self, value: Any) -> None:
        vars(self)["code"] = value

    def recompile(self) -> Any:
        cls, state = _emitted_class(self), vars(self)
        code = private.regenerate_code(self)
        if has_only_its_graph(self):
            forward = private.compile_forward(code.src, code.globals)
            if state.get("forward") is state.get(FORWARD):
                state.pop("forward", None)
        else:
            forward = vars(cls)[_FORWARD_AS_EMITTED]
        type.__setattr__(cls, "forward", forward)  # the model's metaclass may refuse, or keep a list
        return code

    def add_submodule(self, target: str, m: nn.Module) -> bool:
        """This is the start of an edit, so a Sequential must not run the new child before a node calls it."""
        traced = getattr(type(_up_to_date(self)), TRACED)
        is_added = fx.GraphModule.add_submodule(self, target, m)
        if traced is not None and not traced.assumptions.hold_for(self):
            type.__setattr__(_emitted_class(self), CODE, None)
            self.recompile()
        return is_added

    def _replicate_for_data_parallel(self) -> Any:
        return getattr(original_class(self), private.REPLICATE)(self)

    def __prepare_scriptable__(self) -> nn.Module:
        """TorchScript compiles source code, so it is given the model as that was written."""
        if any(map(carries_repairs, self.modules())):
            refuse_scripting()
        twin = clone(self)
        for module in twin.modules():
            for name in private.CALL_HOOKS:
                InheritedHook.unwrap_all(vars(module)[name])
        return getattr(twin, "__prepare_scriptable__", lambda: twin)()

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        cls = plain_class(self)
        meta = Meta.of(self).of_module
        saved = {"meta": meta} if meta and _can_be_pickled(meta) else {}  # other passes may note anything there
        return restore, (vars(cls).get(SOURCE, cls), at_risk(self)), _state_for_copies(self, cls, **saved)

    def __reduce__(self) -> tuple[Any, ...]:
        return self.__reduce_ex__(2)

    def __copy__(self) -> Any:
        result = object.__new__(plain_class(self))
        vars(result).update(plain_state(self))
        copy_slots(self, result)
        rebind(result)
        give_graph(result, Meta.of(self))
        return result

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        cls = bare_class(self)
        result = memo[id(self)] = object.__new__(parametrized_as(self, cls))
        result.__setstate__(copy.deepcopy(_state_for_copies(self, cls), memo))
        install_again(result, at_risk(self))
        give_graph(result, Meta.of(self))
        return result

    def __str__(self) -> str:
        return original_class(self).__str__(self)


def _emitted_class(module: nn.Module) -> Any:
    """A parametrized module has another class over it."""
    return next(base for base in type(module).__mro__ if CLASS in vars(base))


def _state_for_copies(module: nn.Module, cls: type[nn.Module], **more: Any) -> Any:
    plain = object.__new__(cls)
    vars(plain).update(plain_state(module), **more)
    copy_slots(module, plain)
    return plain.__getstate__()


def _can_be_pickled(value: Any) -> bool:
    try:
        pickle.dumps(value)
    except Exception:
        return False
    return True


def restore(cls: type[nn.Module] | Source, plan: Plan = ()) -> nn.Module:
    """An empty module that takes its state as `cls` does, and is then traced again."""
    base: Any = cls.build() if isinstance(cls, Source) else cls

    def set_state(module: Any, state: dict[str, Any]) -> None:
        object.__setattr__(module, "__class__", base)
        module.__setstate__(state)
        install_again(module, plan)
        give_graph(module)

    def forward(module: Any, /, *args: Any, **kwargs: Any) -> Any:
        """What the state gets if it holds the bound forward, as accelerate's wrappers do."""
        return type(module).forward(module, *args, **kwargs)

    return object.__new__(derive(base, {"__setstate__": set_state, "forward": forward, CLASS: base}))


def give_graph(module: nn.Module, meta: Meta | None = None, deliver: bool = False) -> None:
    """Make the module a GraphModule, in place. If its forward must stay Python, its graph is one call of that."""
    if not private.MAKING_GRAPHS.works:  # its Python forward has the same repairs
        return
    with _or_staying_python(module):
        try:
            built = build(module, deliver)
        except Untraceable:
            built = build_python(module)
        _adopt(module, built, meta)


def give_graph_if_traceable(module: nn.Module) -> None:
    """For a module below the root, which keeps its class if its forward must stay Python."""
    with _or_staying_python(module), contextlib.suppress(Untraceable):
        _adopt(module, build(module, deliver=True))


@contextlib.contextmanager
def _or_staying_python(module: nn.Module) -> Iterator[None]:
    """If anything goes wrong, put the module back as it was. Its Python forward has the same repairs."""
    cls, state = type(module), dict(vars(module))
    try:
        yield
    except Exception as error:
        object.__setattr__(module, "__class__", cls)
        vars(module).clear()
        vars(module).update(state)
        vars(module)[STAYS_PYTHON] = f"belongs to a module that cannot become a GraphModule ({describe(error)})"


def _adopt(module: nn.Module, built: Built, meta: Meta | None = None) -> None:
    """Make `built` the module's graph."""
    base, state = type_before_parametrizations(module), vars(module)
    added = {key: value for key, value in private.graph_module_state().items() if not _has_own(module, key)}
    if meta is not None:
        if meta.of_module is not None:
            added["meta"] = dict(meta.of_module)
        for node in built.graph.nodes:
            node.meta = {**meta.of_nodes.get(node.name, {}), **node.meta}
    cls = derive(base, _class_body(module, base, built), PatchedModule)
    object.__setattr__(module, "__class__", parametrized_as(module, cls))
    state.update({**added, ADDED: added, private.GRAPH: built.graph})
    if built.delivered:
        state[DELIVERED] = built.delivered
    if FORWARD not in state and "forward" in state:
        # A Python forward is called as before. A graph takes its place, and falls back on it.
        state[FORWARD] = state["forward"] if built.traced is None else state.pop("forward")
    if built.code is None:
        state.pop(FORWARD, None)
    # The TorchScript exporter to ONNX takes any model with a `graph` for a scripted one, and asks it for its names.
    vars(built.graph).update(inputs=tuple, outputs=tuple)
    built.graph.owning_module = module  # type: ignore[assignment]
    PatchedModule.recompile(module)  # type: ignore[arg-type]


def _class_body(module: nn.Module, base: type[nn.Module], built: Built) -> dict[str, Any]:
    # transformers looks a model up by its class's full name; fx and Dynamo take torch's names for stock behaviour.
    home = __name__ if base.__module__.startswith("torch.") else base.__module__
    body = {"__module__": home, "__qualname__": base.__qualname__, "__doc__": base.__doc__}
    forward = built.forward or _python_forward(module, base)
    body |= {CLASS: base, TRACED: built.traced, CODE: built.code, _FORWARD_AS_EMITTED: forward}  # type: ignore[dict-item]
    for name in _GRAPH_MODULE_NAMES:
        if _has_own(module, name):  # the model's own attribute wins
            body[name] = _OwnAttribute(name)  # type: ignore[assignment]
    return body


def _python_forward(module: nn.Module, base: type[nn.Module]) -> Any:
    """The class's forward for a module with no traced graph. fx's tracer calls it, even if the instance has its own."""
    forward, own = inspect.getattr_static(base, "forward"), vars(module).get(FORWARD, vars(module).get("forward"))
    if not isinstance(own, RepairedMethod) or not isinstance(forward, FunctionType):
        return forward
    if isinstance(own.run, MethodType):
        return own.run.__func__

    @functools.wraps(forward)
    def repaired(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        return getattr(self, FORWARD)(*args, **kwargs)

    return repaired


def _has_own(module: nn.Module, name: str) -> bool:
    return _holds(module, name) or hasattr(type(module), name)


def _holds(module: nn.Module, name: str) -> bool:
    """Whether the instance itself has an attribute, a weight or a child of this name."""
    return name in vars(module) or any(name in table for table in private.slot_tables(module))


def _held(module: nn.Module, name: str) -> Any:
    return vars(module)[name] if name in vars(module) else module.__getattr__(name)


class _OwnAttribute:
    """An attribute of the model's that has the name of one of GraphModule's, such as a graph network's `graph`."""

    def __init__(self, name: str) -> None:
        self.name = name

    def __get__(self, module: Any, owner: Any = None) -> Any:
        if module is None:
            return self
        if self.name == "graph" and private.is_read_as_fx_graph():
            return _fx_graph(module)
        inherited = inspect.getattr_static(original_class(module), self.name, self)
        if self.name in vars(module) and not hasattr(inherited, "__set__"):
            return vars(module)[self.name]
        if inherited is self:
            return _held(module, self.name)
        return inherited.__get__(module, type(module)) if hasattr(inherited, "__get__") else inherited

    def __set__(self, module: Any, value: Any) -> None:
        inherited = inspect.getattr_static(original_class(module), self.name, None)
        if hasattr(inherited, "__set__"):
            inherited.__set__(module, value)
        else:
            vars(module)[self.name] = value


def _fx_graph(module: nn.Module) -> fx.Graph:
    keywords = private.keywords_of_export()
    return private.graph_of(_up_to_date(module)) if keywords is None else _one_call(module, keywords)


def _up_to_date(module: Any) -> Any:
    """The module, traced again if it has been changed in a way that its graph assumed it would not be."""
    traced = getattr(type(module), TRACED)
    if traced is None or has_only_its_graph(module) or torch.compiler.is_compiling():
        return module
    if traced.assumptions.hold_for(module):
        return module
    if traced.graph.python_code("self").src == private.code_of(module):  # otherwise an edit is under way
        drop_graph(module)
        give_graph(module)
    return module


def _one_call(module: nn.Module, keywords: Sequence[str]) -> fx.Graph:
    """The graph that `torch.export` gets.

    It interprets a GraphModule's graph instead of calling the module. That would skip the hooks, an assigned forward
    and the test of the graph's assumptions, and it passes keyword inputs by position.
    """

    def call(inputs: list[Any]) -> Any:
        count = len(inputs) - len(keywords)
        return module(*inputs[:count], **dict(zip(keywords, inputs[count:], strict=True)))

    graph = fx.Graph()
    graph.output(graph.call_function(call, (graph.placeholder("*inputs"),)))
    return graph
