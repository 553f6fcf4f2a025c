"""Install repairs on a module by giving it its own copies of the methods that lead to them.

Nothing shared is changed: not the class, not the helper functions, not torch. Saved models name `RepairedMethod`
by its import path.
"""

from __future__ import annotations

import copy
import functools
import inspect
import operator
import sys
import weakref
from collections.abc import Callable, Iterable, Sequence
from types import CellType, FunctionType, MethodType
from typing import Any

import torch
from torch import nn

from ..errors import PatchError
from ..repair import CallName, Function, Plan, Repair, Step
from .calls import redirect

Edit = tuple[tuple[Step, ...], Repair]
_DIVISIONS = {"/": operator.truediv, "/=": operator.itruediv}


class Hook:
    """Stands between one call and its callee."""

    def __init__(self, module: nn.Module, name: CallName | None, edits: Sequence[Edit]) -> None:
        self.module = module
        self.edits = edits
        self.attribute = name.name if name and name.attribute else None
        self.division = _DIVISIONS.get(name.name) if name else None
        self.repairs = [repair for steps, repair in edits if not steps]
        deeper: dict[tuple[str, str], list[Edit]] = {}
        for steps, repair in edits:
            if steps:
                deeper.setdefault((steps[0].home, steps[0].function), []).append((steps, repair))
        self.helpers = [_Helper(module, group) for group in deeper.values()]

    def __call__(self, target: Any, *operand: Any) -> Any:
        if self.division is not None:
            return self.run(self.division, target, *operand)
        if self.attribute is not None:
            if isinstance(target, torch.Tensor):
                return functools.partial(self.run, getattr(torch.Tensor, self.attribute), target)
            target = getattr(target, self.attribute)
        if len(self.edits) == len(self.repairs) == 1:
            return functools.partial(self.repairs[0].__call__, self.module, target)
        return functools.partial(self.run, target)

    def run(self, call: Function, /, *args: Any, **kwargs: Any) -> Any:
        for helper in self.helpers:
            call = helper.swap(call)
            if args and isinstance(args[0], (FunctionType, MethodType)):  # as in checkpoint(helper, x)
                args = (helper.swap(args[0]), *args[1:])
        return self.wrap(call)(*args, **kwargs)

    def wrap(self, call: Function) -> Function:
        for repair in self.repairs:
            call = functools.partial(repair.__call__, self.module, call)
        return call


class _Helper:
    """Swaps one function for a copy that holds hooks, whenever it is about to be called."""

    def __init__(self, module: nn.Module, edits: Sequence[Edit]) -> None:
        first = edits[0][0][0]
        self.home, self.name = first.home, first.function
        by_call: dict[Any, list[Edit]] = {}
        for steps, repair in edits:
            by_call.setdefault(steps[0].call, []).append((steps[1:], repair))
        self.hooks = {name: Hook(module, name, by_call[name]) for name in sorted(by_call)}
        # Dynamo cannot trace the making of a copy, so make the likely ones now.
        self.known: list[tuple[Any, Any]] = []
        owners = [sys.modules.get(self.home), *(c for c in type(module).__mro__ if c.__module__ == self.home)]
        for function in filter(None, (getattr(owner, "__dict__", {}).get(self.name) for owner in owners)):
            try:
                self.swap(getattr(function, "__func__", function))
            except PatchError:  # a namesake; the real callee is checked when it arrives
                continue

    def swap(self, callee: Any) -> Any:
        if isinstance(callee, MethodType):
            return functools.partial(self.swap(callee.__func__), callee.__self__)
        for original, replacement in self.known:
            if callee is original:
                return replacement
        if isinstance(callee, FunctionType):
            replacement = self.rewrite(callee)
            if len(self.known) < 8:  # closures are made anew on each call, and must not pile up
                self.known.append((callee, replacement))
            return replacement
        if isinstance(callee, functools.partial):
            return functools.partial(self.swap(callee.func), *callee.args, **callee.keywords)
        method = inspect.getattr_static(type(callee), "__call__", None)
        is_object = isinstance(method, FunctionType) and self.name == "__call__"
        return functools.partial(self.swap(method), callee) if is_object else callee

    def rewrite(self, function: FunctionType, depth: int = 0) -> FunctionType:
        """A copy of the function, or of the decorators around it. Returns `function` if it is some other one."""
        code, cells = function.__code__, list(function.__closure__ or ())
        if (function.__globals__.get("__name__", ""), code.co_name) == (self.home, self.name):
            try:
                code = redirect(code, id(code), tuple(self.hooks))
            except LookupError as error:
                raise PatchError(
                    f"{self.home}.{self.name} has changed since it was repaired: run fxguard.transform on the "
                    "current code and load the weights into the result"
                ) from error
            return copy_function(function, code, [*cells, *map(CellType, self.hooks.values())])
        for i, value in enumerate(cell_values(function)):
            nested = isinstance(value, FunctionType) and depth < 8
            if nested and (inner := self.rewrite(value, depth + 1)) is not value:
                return copy_function(function, code, [*cells[:i], CellType(inner), *cells[i + 1 :]])
        return function


def cell_values(function: FunctionType) -> list[Any]:
    return [None if cell == CellType() else cell.cell_contents for cell in function.__closure__ or ()]


def copy_function(function: FunctionType, code: Any, cells: Iterable[CellType], namespace: Any = None) -> FunctionType:
    namespace = function.__globals__ if namespace is None else namespace
    result = FunctionType(code, namespace, function.__name__, function.__defaults__, tuple(cells))
    result.__kwdefaults__, result.__qualname__ = function.__kwdefaults__, function.__qualname__
    result.__annotations__ = function.__annotations__
    vars(result).update(vars(function))
    return result


class RepairedMethod:
    """A method of one module with repairs in it. It lives in the module's `__dict__`, so the class stays intact."""

    def __init__(self, module: nn.Module, name: str, edits: Sequence[Edit], own: Function | None = None) -> None:
        """`own` is the method that the instance had in place of its class's, if any."""
        self.module, self.name, self.edits, self.own = module, name, list(edits), own
        method = own or MethodType(getattr(original_class(module), name), module)
        self.__wrapped__, self.__name__ = method, name
        hook = Hook(module, None, edits)
        for helper in hook.helpers:
            function: Any = getattr(method, "__func__", None)
            rewritten = helper.rewrite(function) if isinstance(function, FunctionType) else function
            if rewritten is function:
                raise PatchError(f"{type(module).__name__}.{name} no longer runs {helper.home}.{helper.name}")
            method = MethodType(rewritten, module)
        self.inner, self.around = method, hook.repairs
        self.run = hook.wrap(method)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.run(*args, **kwargs)

    def __getstate__(self) -> dict[str, Any]:
        return {"format": 1, "module": self.module, "name": self.name, "edits": self.edits, "own": self.own}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if state["format"] != 1:
            raise PatchError("this model was saved by a newer fxguard: upgrade fxguard to load it")
        RepairedMethod.__init__(self, state["module"], state["name"], state["edits"], state["own"])

    def moved_to(self, module: nn.Module, remap: Callable[[Any], Any]) -> RepairedMethod:
        """The same method on a copy of the module, with its own copy of the repairs' state."""
        return RepairedMethod(module, self.name, copy.deepcopy(self.edits), remap(self.own))


class Replicator:
    """Replaces `_replicate_for_data_parallel`, so that a replica's methods run on the replica's weights."""

    def __init__(self, module: nn.Module) -> None:
        self.module = module

    def __call__(self) -> nn.Module:
        replica: nn.Module = type(self.module)._replicate_for_data_parallel(self.module)
        for key, value in list(vars(replica).items()):
            if isinstance(value, RepairedMethod):  # the repairs themselves are shared, and so is their state
                vars(replica)[key] = ReplicaMethod(replica, value)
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

    run = __call__


def original_class(module: nn.Module) -> type[nn.Module]:
    """The module's class before it was given a graph."""
    return getattr(type(module), "_fxguard_class", type(module))


def install(model: nn.Module, plan: Plan) -> None:
    """Put each repair at its site. The model gets its own copy of any state that a repair keeps."""
    methods: dict[tuple[str, str], list[Edit]] = {}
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
        vars(method.module).update({method.name: method, "_replicate_for_data_parallel": Replicator(method.module)})


def repairs_in(module: nn.Module) -> list[Repair]:
    """The repairs in this module's own methods."""
    return [r for value in vars(module).values() if isinstance(value, RepairedMethod) for _, r in value.edits]
