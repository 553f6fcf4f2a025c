"""Make a module a `GraphModule` without taking anything away from it.

The module's class becomes a subclass of both `GraphModule` and its own class, so attributes, methods and hooks keep
working. Saved models name `restore` and `Source` by their import paths.
"""

from __future__ import annotations

import copy
import importlib
import inspect
from dataclasses import dataclass
from types import FunctionType, ModuleType
from typing import Any, cast

from torch import fx, nn

from ..core import private
from ..errors import PatchError
from .nodes import FORWARD, SELF, Layout, node_name, python_forward
from .patch import RepairedMethod, copy_function, original_class, repairs_in
from .tracer import trace

_STATE = "_fxguard_graph_state"


@dataclass(frozen=True)
class Source:
    """A forward that exists only as a graph, because fx made it or a user edited it, in a form that pickles."""

    base: type[nn.Module]
    code: str
    modules: dict[str, str]
    objects: dict[str, Any]

    @staticmethod
    def of(module: fx.GraphModule, base: type[nn.Module]) -> Source:
        with module._graph.on_generate_code(lambda _: list):  # without the fallback to a forward it no longer has
            code = module._graph.python_code("self")
        modules = {name: value.__name__ for name, value in code.globals.items() if isinstance(value, ModuleType)}
        objects = {name: v for name, v in code.globals.items() if name not in modules and name in code.src}
        return Source(base, code.src, modules, objects)

    def build(self) -> type[nn.Module]:
        namespace = {**self.objects, **{name: importlib.import_module(path) for name, path in self.modules.items()}}
        body = {"forward": private.compile_forward(self.code, namespace), SELF: property(lambda module: module)}
        return type(self.base.__name__, (self.base,), {**body, "_fxguard_source": self})


class PatchedModule(fx.GraphModule):
    """The base of every emitted class."""

    _fxguard_class: type[nn.Module]
    _fxguard_code: str  # as emitted, to tell whether the graph has been edited since
    _fxguard_forward = None

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        # Code such as Sequential's slicing calls `self.__class__(...)`; DataParallel's replicas pass no arguments.
        return cls._fxguard_class(*args, **kwargs) if args or kwargs else object.__new__(cls)

    @property
    def _fxguard_self(self) -> nn.Module:
        return self

    def recompile(self) -> Any:
        cls: Any = type(self)
        code = self._graph.python_code("self")
        self._code, self._lineno_map = code.src, code._lineno_map
        forward: Any = private.compile_forward(code.src, {**code.globals, "python_forward": python_forward})
        python: Any = vars(self).get(FORWARD)
        if isinstance(python, RepairedMethod) and not is_traced(self) and not _is_edited(self):
            forward = copy_function(cast(FunctionType, _repaired_forward), _repaired_forward.__code__, ())
        if python is None and not _is_edited(self):
            forward.__signature__ = inspect.signature(cls._fxguard_class.forward)
        elif not _is_edited(self):
            receiver = inspect.Parameter("self", inspect.Parameter.POSITIONAL_ONLY)
            forward.__signature__ = inspect.Signature([receiver, *inspect.signature(python).parameters.values()])
        cls.forward = forward
        return code

    def _replicate_for_data_parallel(self) -> Any:
        return self._fxguard_class._replicate_for_data_parallel(self)

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        cls = plain_class(self)
        plain = object.__new__(cls)
        vars(plain).update(plain_state(self))
        state = plain.__getstate__()
        return restore, (vars(cls).get("_fxguard_source", cls),), state

    def __reduce__(self) -> tuple[Any, ...]:
        return self.__reduce_ex__(2)

    def __copy__(self) -> Any:
        result = object.__new__(type(self))
        vars(result).update(vars(self))
        return result

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        _, (cls,), state = self.__reduce_ex__(2)
        memo[id(self)] = result = restore(copy.deepcopy(cls, memo))
        result.__setstate__(copy.deepcopy(state, memo))
        return result

    def __str__(self) -> str:
        return repr(self)


def _repaired_forward(self: Any, /, *args: Any, **kwargs: Any) -> Any:
    """What the one-node graph of a repaired module comes to, in fewer Python calls: they show in a small model."""
    return self._fxguard_forward.run(*args, **kwargs)


def restore(cls: type[nn.Module] | Source) -> nn.Module:
    """An empty module that takes its state as `cls` does, and is then traced again."""
    base: Any = cls.build() if isinstance(cls, Source) else cls

    def set_state(module: Any, state: dict[str, Any]) -> None:
        module.__class__ = base
        module.__setstate__(state)
        give_graph(module)

    return object.__new__(type(base.__name__, (base,), {"__setstate__": set_state, "_fxguard_class": base}))


def _is_edited(module: fx.GraphModule) -> bool:
    return vars(type(module)).get("_fxguard_code", module._code) != module._code


def plain_class(module: nn.Module) -> type[nn.Module]:
    """A class with the module's forward that is not a GraphModule."""
    if not isinstance(module, fx.GraphModule):
        return type(module)
    if isinstance(module, PatchedModule) and not _is_edited(module):
        return original_class(module)
    if not is_traced(module):
        raise PatchError("an edited graph that still calls the Python forward cannot be copied: wrap the model instead")
    base = original_class(module) if isinstance(module, PatchedModule) else nn.Module
    return Source.of(module, getattr(getattr(base, "_fxguard_source", None), "base", base)).build()


def plain_state(module: nn.Module) -> dict[str, Any]:
    """The module's attributes, less those that came with a graph."""
    state = dict(vars(module))
    if isinstance(module, fx.GraphModule):
        for key in (*state.pop(_STATE, ()), "_graph", "_code"):
            state.pop(key, None)
        python = state.pop(FORWARD, None)
        if python is not None and not _is_edited(module):
            state["forward"] = python
    return state


def drop_graph(module: nn.Module) -> None:
    cls, state = plain_class(module), plain_state(module)
    vars(module).clear()
    vars(module).update(state)
    module.__class__ = cls


def give_graph(module: nn.Module, only_if_traceable: bool = False) -> bool:
    """Make the module a GraphModule, in place. Returns whether its forward could be traced."""
    traced = trace(module)
    if traced is None and only_if_traceable:
        return False
    graph, layout = traced or (_opaque_graph(), Layout())
    _annotate(graph, module, layout)
    base = type(module)
    # transformers looks a model up by its class's full name; fx and Dynamo take torch's names for stock behaviour.
    home = __name__ if base.__module__.startswith("torch.") else base.__module__
    body = {"__module__": home, "__qualname__": base.__qualname__, "_fxguard_class": base}
    for name in ("graph", "code"):
        if hasattr(module, name):  # the model's own attribute wins
            body[name] = inspect.getattr_static(base, name, _Absent())
    cls = type(base.__name__, (PatchedModule, base), body)
    extra = {key: value for key, value in private.graph_module_state().items() if not hasattr(module, key)}
    state = vars(module)
    state.update(extra, _graph=graph, **{_STATE: tuple(extra)})
    if "forward" in state:
        state[FORWARD] = state.pop("forward")
    module.__class__ = cls
    emitted: Any = module
    graph.owning_module = emitted
    emitted.recompile()
    cls._fxguard_code = emitted._code  # type: ignore[attr-defined]
    return traced is not None


def is_traced(module: fx.GraphModule) -> bool:
    return not module._graph.find_nodes(op="call_function", target=python_forward)


class _Absent:
    """Hides an inherited property, so that the lookup goes on to the instance."""

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        raise AttributeError


def _opaque_graph() -> fx.Graph:
    graph = fx.Graph()
    args, kwargs = graph.placeholder("*args"), graph.placeholder("**kwargs")
    graph.output(graph.call_function(python_forward, (graph.create_node("get_attr", SELF), args, kwargs)))
    return graph


def _annotate(graph: fx.Graph, module: nn.Module, layout: Layout) -> None:
    """List the repairs at or below this module above its code, and test the layout that the graph assumes."""
    notes: dict[str, None] = {}
    for path, inner in module.named_modules():
        for repair in repairs_in(inner):
            notes[f"# fxguard: {node_name(repair)} in {path or 'self'!r}\n"] = None
    lines = list(notes)
    inputs = "".join(f"{node.name}, " for node in graph.find_nodes(op="placeholder"))
    test = f"if {layout.changed()}: return python_forward(self, ({inputs}), {{}})\n" * bool(layout.changed())

    def transform(body: list[str]) -> list[str]:
        renames = [
            node.name for node in graph.find_nodes(op="placeholder") if node.name != str(node.target).lstrip("*")
        ]
        start = max((i + 1 for i, line in enumerate(body) if line.split(" = ")[0] in renames), default=0)
        return [*lines, *body[:start], test, *body[start:]]

    graph.on_generate_code(lambda _: transform)
