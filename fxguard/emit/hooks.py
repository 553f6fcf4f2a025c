"""What runs in place of a repaired call: a `Hook` in bytecode, and a `RepairedCall` in a graph."""

from __future__ import annotations

import copy
import functools
import inspect
import operator
import re
import sys
from collections.abc import Iterable, Sequence
from types import CellType, FunctionType, MethodType, ModuleType
from typing import Any

import torch
from torch import fx, nn

from ..errors import PatchError, describe
from ..repair import CallName, CallStep, Function, Repair
from .calls import redirect, require_unchanged
from .interpreter import why_untested

#: A repair, with the steps that still lead to it.
RoutedRepair = tuple[tuple[CallStep, ...], Repair]

_DIVISIONS = {"/": operator.truediv, "/=": operator.itruediv}
_MOST_KNOWN = 8  # copies of one helper: closures are made anew on each call, and must not pile up
_MOST_DECORATORS = 8
_CALL_OUTSIDE_TRACING = nn.Module.__call__  # which fx replaces for as long as it traces
_REDO = "run fxguard.transform on the current code and load the weights into the result"


class Hook:
    """Stands between one call and its callee."""

    def __init__(self, module: Any, name: CallName | None, edits: Sequence[RoutedRepair]) -> None:
        self.module = module
        self.attribute = name.name if name and name.attribute else None
        self.division = _DIVISIONS.get(name.name) if name else None
        self.repairs = [repair for steps, repair in edits if not steps]
        deeper: dict[tuple[str, str], list[RoutedRepair]] = {}
        for steps, repair in edits:
            if steps:
                deeper.setdefault((steps[0].home, steps[0].function), []).append((steps, repair))
        self.helpers = [Helper(module, group) for group in deeper.values()]
        self.only = self.repairs[0].__call__ if len(edits) == len(self.repairs) == 1 else None
        # A call that spells out a helper's name means that helper. Others may have several callees.
        self.names_a_helper = name is not None and any(helper.name == name.name for helper in self.helpers)

    def __call__(self, target: Any, *operand: Any) -> Any:
        if self.division is not None:
            return self.run(self.division, target, *operand)
        if self.attribute is None:
            callee = target
        elif isinstance(target, (torch.Tensor, fx.Proxy)) and hasattr(torch.Tensor, self.attribute):
            return functools.partial(self.run, getattr(torch.Tensor, self.attribute), target)
        else:
            callee = getattr(target, self.attribute)
        is_by_name = self.names_a_helper and (self.attribute is None or isinstance(target, ModuleType))
        if is_by_name and isinstance(callee, FunctionType) and not self.reaches_a_helper(callee):
            raise PatchError(f"{self.helpers[0]} has been moved or replaced since it was repaired: {_REDO}")
        if self.only is not None and nn.Module.__call__ is _CALL_OUTSIDE_TRACING:  # `run` would show in a small model
            return functools.partial(self.only, self.module, callee)
        return functools.partial(self.run, callee)

    def reaches_a_helper(self, callee: FunctionType) -> bool:
        return any(helper.swap(callee) is not callee for helper in self.helpers)

    def run(self, call: Function, /, *args: Any, **kwargs: Any) -> Any:
        for helper in self.helpers:
            call = helper.swap(call)
            if args and isinstance(args[0], (FunctionType, MethodType)):  # as in checkpoint(helper, x)
                args = (helper.swap(args[0]), *args[1:])
        for argument in (*args, *kwargs.values()) if kwargs else args:
            if isinstance(argument, fx.Proxy) and self.repairs:
                return self._as_nodes(argument.tracer, call, args, kwargs)
        for repair in self.repairs:
            call = functools.partial(repair.__call__, self.module, call)
        return call(*args, **kwargs)

    def _as_nodes(self, tracer: Any, call: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """A repair tests shapes, which fx's own tracer cannot follow. So it goes whole into that tracer's graph."""

        def node(callee: Any, repairs: Sequence[Repair], *first: Any) -> Any:
            target = RepairedCall(callee, [((), repair) for repair in repairs], self.module, takes_module=False)
            return tracer.create_proxy("call_function", target, (*first, *args), kwargs)

        if not all(repair.only_changes_result for repair in self.repairs):
            return node(call, self.repairs)
        result = call(*args, **kwargs)
        for repair in self.repairs:
            result = node(None, [OnResult(repair)], result)
        return result


class Helper:
    """Swaps one function for a copy that holds hooks, whenever it is about to be called."""

    def __init__(self, module: Any, edits: Sequence[RoutedRepair]) -> None:
        first = edits[0][0][0]
        self.home, self.name = first.home, first.function
        by_call: dict[Any, list[RoutedRepair]] = {}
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

    def __str__(self) -> str:
        return f"{self.home}.{self.name}"

    def swap(self, callee: Any) -> Any:
        if isinstance(callee, MethodType):
            return functools.partial(self.swap(callee.__func__), callee.__self__)
        for original, replacement in self.known:
            if callee is original:
                return replacement
        if isinstance(callee, FunctionType):
            replacement = self.rewrite(callee)
            if len(self.known) < _MOST_KNOWN:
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
            return copy_function(function, self._redirected(code), [*cells, *map(CellType, self.hooks.values())])
        if depth >= _MOST_DECORATORS:
            return function
        for i, value in enumerate(cell_values(function)):
            if (inner := self._rewrite_held(value, depth + 1)) is not value:
                return copy_function(function, code, [*cells[:i], CellType(inner), *cells[i + 1 :]])
        return function

    def _rewrite_held(self, value: Any, depth: int) -> Any:
        """A decorator holds a function, or an object around one, as that of accelerate's mixed precision does."""
        if isinstance(value, FunctionType):
            return self.rewrite(value, depth)
        is_object = isinstance(inspect.getattr_static(type(value), "__call__", None), FunctionType)
        wrapped = getattr(value, "__dict__", {}).get("__wrapped__") if is_object else None
        if not isinstance(wrapped, FunctionType) or (inner := self.rewrite(wrapped, depth)) is wrapped:
            return value
        twin = object.__new__(type(value))
        vars(twin).update({name: inner if held is wrapped else held for name, held in vars(value).items()})
        return twin

    def _redirected(self, code: Any) -> Any:
        if reason := why_untested():
            raise PatchError(f"the repair of {self} cannot be put in place: {reason}")
        names = tuple(self.hooks)
        try:
            # Each release of torch edits its layers, and the repairs in those go by the call's arguments alone.
            if not self.home.startswith("torch."):
                require_unchanged(code, names)
            return redirect(code, id(code), names)
        except LookupError as error:
            raise PatchError(f"{self} has changed since it was repaired: {_REDO}") from error
        except Exception as error:
            raise PatchError(f"the bytecode of {self} cannot be edited: {describe(error)}") from error


class OnResult(Repair):
    """A repair that only changes a result, for a node that is given that result and then the call's arguments."""

    def __init__(self, repair: Repair) -> None:
        self.repair, self.uses_module = repair, repair.uses_module

    def __call__(self, module: nn.Module, call: Any, /, result: Any, *args: Any, **kwargs: Any) -> Any:
        return self.repair(module, lambda *_, **__: result, *args, **kwargs)


class NodeTarget:
    """The target of a rewritten node. It is named after its first repair, as fx expects of a function."""

    def __init__(self, repairs: Sequence[Repair]) -> None:
        self.repairs = repairs
        first = repairs[0].repair if isinstance(repairs[0], OnResult) else repairs[0]
        self.__name__, self.__module__ = op_name(first), "fxguard"  # fx joins the two in its code

    def __repr__(self) -> str:
        return f"{self.__module__}.{self.__name__}"


class RepairedCall(NodeTarget):
    """Makes one call with repairs around it, or in the helpers that it leads to."""

    def __init__(self, callee: Any, edits: Sequence[RoutedRepair], module: Any, takes_module: bool = True) -> None:
        """`callee` is a function, or the name of a method of the first argument.

        With `takes_module`, the module that makes the call comes before that argument. It may be a replica of `module`.
        """
        super().__init__([repair for _, repair in edits])
        self.callee = (callee,)  # as a bare attribute, a tensor's method looks like ours to the Dynamo of torch 2.10
        self.edits, self.takes_module = edits, takes_module
        self.name = CallName(callee, 0, 1, attribute=callee != "__call__") if isinstance(callee, str) else None
        self.hook = Hook(module, self.name, edits)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        hook = self.hook
        if self.takes_module:
            if args[0] is not hook.module:
                hook = Hook(args[0], self.name, self.edits)
            args = args[1:]
        if self.name is None:
            return hook.run(self.callee[0], *args, **kwargs)
        return hook(args[0])(*args[1:], **kwargs)

    def __deepcopy__(self, memo: dict[int, Any]) -> RepairedCall:
        module = memo.get(id(self.hook.module), self.hook.module)
        return RepairedCall(self.callee[0], copy.deepcopy(self.edits, memo), module, self.takes_module)

    def __reduce__(self) -> tuple[Any, ...]:
        module = None if self.takes_module else self.hook.module
        return RepairedCall, (self.callee[0], self.edits, module, self.takes_module)


def op_name(repair: Repair) -> str:
    """`safe_batch_norm` for a SafeBatchNorm."""
    return re.sub(r"(?<=[a-z])(?=[A-Z])", "_", type(repair).__name__).lower().strip("_")


def cell_values(function: FunctionType) -> list[Any]:
    return [None if cell == CellType() else cell.cell_contents for cell in function.__closure__ or ()]


def copy_function(function: FunctionType, code: Any, cells: Iterable[CellType], namespace: Any = None) -> FunctionType:
    namespace = function.__globals__ if namespace is None else namespace
    result = FunctionType(code, namespace, function.__name__, function.__defaults__, tuple(cells))
    result.__kwdefaults__, result.__qualname__ = function.__kwdefaults__, function.__qualname__
    result.__annotations__ = function.__annotations__
    vars(result).update(vars(function))
    return result
