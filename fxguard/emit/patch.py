"""The installer for Python code: give a module its own copies of the methods that lead to its repairs.

Nothing shared is changed: not the class, not the helper functions, not torch. Saved models name `RepairedMethod`,
`Replicator` and `refuse_scripting` by their import paths.
"""

from __future__ import annotations

import copy
import functools
import weakref
from collections.abc import Callable, Sequence
from types import FunctionType, MethodType
from typing import Any, NoReturn

from torch import nn

from ..core import private
from ..errors import PatchError
from ..repair import Function, Plan, Repair, Site
from .hooks import Hook, RoutedRepair
from .names import original_class


class RepairedMethod:
    """A method of one module with repairs in it. It lives in the module's `__dict__`, so the class stays intact."""

    def __init__(
        self, module: nn.Module, name: str, edits: Sequence[RoutedRepair], own: Function | None = None
    ) -> None:
        """`own` is the method that the instance had in place of its class's, if any."""
        self.module, self.name, self.edits, self.own = module, name, list(edits), own
        method = own or MethodType(getattr(original_class(module), name), module)
        self.__wrapped__, self.__name__ = method, name
        for helper in Hook(module, None, edits).helpers:
            function: Any = getattr(method, "__func__", None)
            rewritten = helper.rewrite(function) if isinstance(function, FunctionType) else function
            if rewritten is function:
                raise PatchError(f"{type(module).__name__}.{name} no longer runs {helper}")
            method = MethodType(rewritten, module)
        around = [(steps, repair) for steps, repair in edits if not steps]
        self.run = functools.partial(Hook(module, None, around).run, method) if around else method

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.run(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        """Tracers and exporters take a forward for a function."""
        if name not in ("__code__", "__globals__"):
            raise AttributeError(name)
        return getattr(self.__wrapped__, name)

    def __getstate__(self) -> dict[str, Any]:
        return {"format": 1, "module": self.module, "name": self.name, "edits": self.edits, "own": self.own}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if state["format"] != 1:
            raise PatchError("this model was saved by a newer fxguard: upgrade fxguard to load it")
        RepairedMethod.__init__(self, state["module"], state["name"], state["edits"], state["own"])

    def moved_to(self, module: nn.Module, remap: Callable[[Any], Any]) -> RepairedMethod:
        """The same method on a copy of the module, with its own copy of the repairs' state."""
        return RepairedMethod(module, self.name, copy.deepcopy(self.edits), remap(self.own))


class Attachment:
    """A method of fxguard's own on one module. Like a repaired method, it lives in the module's `__dict__`."""

    def __init__(self, module: nn.Module) -> None:
        self.module = module


class Replicator(Attachment):
    """Makes the module's replicas for DataParallel, so that a replica's methods run on the replica's weights."""

    def __call__(self) -> nn.Module:
        replica: nn.Module = getattr(type(self.module), private.REPLICATE)(self.module)
        for key, value in list(vars(replica).items()):
            if isinstance(value, RepairedMethod):  # the repairs themselves are shared, and so is their state
                vars(replica)[key] = ReplicaMethod(replica, value)
            elif isinstance(value, Attachment) and value is not self:
                del vars(replica)[key]
        return replica


class ReplicaMethod:
    """A repaired method of a replica, which it holds weakly.

    A cycle would keep each step's replicas, with their copies of the weights, on the GPUs until the next collection.
    """

    def __init__(self, replica: nn.Module, method: RepairedMethod) -> None:
        self.replica, self.method = weakref.ref(replica), method

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        replica, method = self.replica(), self.method
        if replica is None:
            raise ReferenceError(f"the replica that {method.name} belongs to is gone")
        return RepairedMethod(replica, method.name, method.edits, method.own).run(*args, **kwargs)


def refuse_scripting() -> NoReturn:
    raise PatchError(
        "this model cannot be scripted, because fxguard has repaired it and a repair is Python code. Use torch.export "
        "or torch.compile, or script an unrepaired model with the same state_dict."
    )


def install(model: nn.Module, plan: Plan) -> None:
    """Put each repair at its site. The model gets its own copy of any state that a repair keeps."""
    methods: dict[tuple[str, str], list[RoutedRepair]] = {}
    for site, repair in plan:
        assert site.method is not None
        methods.setdefault((site.module, site.method), []).append((site.steps, copy.deepcopy(repair)))
    built = []
    for (path, name), edits in methods.items():
        module = model.get_submodule(path)
        own = vars(module).get(name)
        if isinstance(own, RepairedMethod):
            edits, own = own.edits + edits, own.own
        built.append(RepairedMethod(module, name, edits, own))
    for method in built:  # nothing is touched until everything is known to fit
        state = vars(method.module)
        state[method.name] = method
        state[private.REPLICATE] = Replicator(method.module)
        state["__prepare_scriptable__"] = refuse_scripting


def rebind(twin: nn.Module) -> None:
    """Make the repaired methods of a shallow copy run on that copy."""
    state = vars(twin)
    for key, value in list(state.items()):
        if isinstance(value, RepairedMethod):
            state[key] = RepairedMethod(twin, value.name, value.edits, value.own)
        elif isinstance(value, Attachment):
            state[key] = type(value)(twin)


def repaired_methods(module: nn.Module) -> list[RepairedMethod]:
    """The module's own. One with a graph may hold its forward under two names."""
    return list(dict.fromkeys(value for value in vars(module).values() if isinstance(value, RepairedMethod)))


def plan_of(model: nn.Module) -> Plan:
    """The repairs in the methods of the model and of all its modules."""
    return [
        (Site(path, method.name, steps), repair)
        for path, module in model.named_modules()
        for method in repaired_methods(module)
        for steps, repair in method.edits
    ]


def repairs_in(module: nn.Module) -> list[Repair]:
    """The repairs in this module's own methods."""
    return [repair for method in repaired_methods(module) for _, repair in method.edits]
