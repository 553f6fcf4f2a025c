"""A module without its graph: a class that is no GraphModule and has the same forward, and the state that suits it."""

from __future__ import annotations

import abc
import copy
import importlib
from dataclasses import dataclass
from types import MethodType, ModuleType
from typing import Any

from torch import fx, nn
from torch.nn.utils import parametrize

from ..core import private
from ..errors import PatchError
from .hooks import NodeTarget
from .names import ADDED, CLASS, CODE, FORWARD, SELF, SOURCE, original_class
from .nodes import callee_of, python_forward

_IN_EVERY_CLASS = {"__module__", "__doc__", "__dict__", "__weakref__", "__abstractmethods__", "_abc_impl"}


class Unregistered(nn.Module):
    """Hides a class that fxguard derives from the model's `__init_subclass__`, which may list or refuse it."""

    def __init_subclass__(cls) -> None:
        pass


def derive(base: type, body: dict[str, Any], mixin: type = Unregistered) -> Any:
    """A subclass with the same name. A metaclass of the model's own is not asked, for the same reason."""
    bases = (base,) if issubclass(base, mixin) else (*_same_layout(base), mixin, base)
    return _new_class(base.__name__, bases, body, type(base))


def _new_class(name: str, bases: tuple[type, ...], body: dict[str, Any], metaclass: Any) -> type:
    new: Any = abc.ABCMeta.__new__ if issubclass(metaclass, abc.ABCMeta) else type.__new__
    return new(metaclass, name, bases, body)


def _same_layout(base: type) -> tuple[type, ...]:
    """An empty class to put first among the bases, if a subclass of `base` needs one.

    An object can take another class only if both got their `__dict__` on top of the same class. For a mixin of ours
    that is `object`. For `class Metric(ABC, nn.Module)` it is ABC, and for others it is Generic or Protocol.
    """
    root: Any = base
    while root.__dictoffset__:
        root = root.__base__
    if root is object or root.__basicsize__ != object.__basicsize__:  # slots make `base` decide the layout itself
        return ()
    empty = _new_class(root.__name__, (root,), {"__orig_bases__": ()}, type(root))
    for name in vars(empty).keys() - _IN_EVERY_CLASS:  # what Generic and Protocol have added would hide the model's
        type.__delattr__(empty, name)
    return (empty,)


@dataclass(frozen=True)
class Source:
    """A forward that exists only as a graph, because fx made it or a user edited it, in a form that pickles."""

    base: type[nn.Module]
    code: str
    modules: dict[str, str]
    objects: dict[str, Any]
    graph: fx.Graph | None = None  # it does not pickle, so a loaded model's code is traced instead

    @staticmethod
    def of(graph: fx.Graph, base: type[nn.Module]) -> Source:
        code = graph.python_code("self")
        modules = {name: value.__name__ for name, value in code.globals.items() if isinstance(value, ModuleType)}
        objects = {name: v for name, v in code.globals.items() if name not in modules and name in code.src}
        objects.update({name: copy.deepcopy(v) for name, v in objects.items() if isinstance(v, NodeTarget)})
        return Source(base, code.src, modules, objects, copy.deepcopy(graph))

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "graph"}

    def build(self) -> type[nn.Module]:
        namespace = {**self.objects, **{name: importlib.import_module(path) for name, path in self.modules.items()}}
        forward = private.compile_forward(self.code, namespace)
        return derive(self.base, {"forward": forward, SELF: property(lambda module: module), SOURCE: self})


def is_emitted(module: nn.Module) -> bool:
    return isinstance(module, fx.GraphModule) and hasattr(type(module), CLASS)


def has_only_its_graph(module: nn.Module) -> bool:
    """Whether no Python forward does what this module's graph does."""
    return isinstance(module, fx.GraphModule) and getattr(type(module), CODE, None) != private.code_of(module)


def is_traced(module: fx.GraphModule) -> bool:
    return not any(callee_of(node) is python_forward for node in private.graph_of(module).nodes)


def bare_class(module: nn.Module) -> type[nn.Module]:
    """`plain_class` for a GraphModule, less any parametrizations."""
    assert isinstance(module, fx.GraphModule)
    base = original_class(module) if is_emitted(module) else nn.Module
    if not has_only_its_graph(module):
        return base
    if not is_traced(module):
        raise PatchError("an edited graph that still calls the Python forward cannot be copied: wrap the model instead")
    return Source.of(private.graph_of(module), getattr(getattr(base, SOURCE, None), "base", base)).build()


def plain_class(module: nn.Module) -> type[nn.Module]:
    """A class with the module's forward that is not a GraphModule."""
    return parametrized_as(module, bare_class(module)) if isinstance(module, fx.GraphModule) else type(module)


def parametrized_as(module: nn.Module, cls: type[nn.Module]) -> type[nn.Module]:
    """torch gives a parametrized module a class of its own, which it edits, and expects directly over the module's."""
    if not parametrize.is_parametrized(module):
        return cls
    body = dict(vars(type(module)))
    if hasattr(cls, "__deepcopy__"):
        body.pop("__deepcopy__", None)
    return type(type(module).__name__, (cls,), body)


def added_names(module: nn.Module) -> list[str]:
    """The attributes that came with the module's graph. One that has been assigned since is the model's own."""
    state = vars(module)
    return [name for name, value in state.get(ADDED, {}).items() if name in state and state[name] is value]


def plain_state(module: nn.Module) -> dict[str, Any]:
    """The module's attributes, less those that came with a graph."""
    state = dict(vars(module))
    if not isinstance(module, fx.GraphModule):
        return state
    for key in (*added_names(module), ADDED, private.GRAPH, private.CODE):
        state.pop(key, None)
    python, assigned = state.pop(FORWARD, None), state.pop("forward", None)
    if isinstance(assigned, MethodType) and assigned == MethodType(type(module).forward, module):
        assigned = None  # a library that had wrapped the forward has put it back
    python = None if has_only_its_graph(module) else python
    if assigned is not None and assigned is not python:  # since the graph was made, and it may call the graph
        state.update({"forward": assigned, FORWARD: python})
    elif python is not None:
        state["forward"] = python
    return state


def drop_graph(module: nn.Module) -> None:
    cls, state = plain_class(module), plain_state(module)
    vars(module).clear()
    vars(module).update(state)
    object.__setattr__(module, "__class__", cls)
