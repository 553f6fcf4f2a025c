"""Skip what a replayed step would do with its made-up gradients: the optimizer's step, clipping, scaling, averaging."""

from __future__ import annotations

import functools
import math
import sys
import weakref
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.optim import Optimizer

from ...core import private
from ..batching.accumulation import Accumulation
from ..inside.finite import FiniteWatch
from ..inside.switch import Switch
from ..inside.timeline import Timeline
from . import work
from .results import Gradients

Function = Callable[..., Any]
REAL_STEPS = 2  # for each set of weights with gradients: the first makes the optimizer's state, and the second uses it


@dataclass
class _OptimizerRecord:
    real_steps: Counter[Any] = field(default_factory=Counter)
    counters: list[tuple[int, str]] = field(default_factory=list)  # whole numbers that its last real step raised by one
    work: float = 0.0


class _SkippedUpdate(BaseException):
    """Leaves an optimizer's step once its closure has turned out to be replayed."""


class UpdateReplay:
    """Each public method returns a stand-in for one of torch's functions."""

    def __init__(
        self, timeline: Timeline, switch: Switch, finite: FiniteWatch, gradients: Gradients, accumulation: Accumulation
    ) -> None:
        self.accumulation = accumulation
        self.timeline, self.switch, self.finite, self.gradients = timeline, switch, finite, gradients
        self._records: weakref.WeakKeyDictionary[Optimizer, _OptimizerRecord] = weakref.WeakKeyDictionary()

    def step(self, original: Function) -> Function:
        @functools.wraps(original)
        def step(optimizer: Optimizer, /, *args: Any, **kwargs: Any) -> Any:
            if not self.switch.applies():
                return original(optimizer, *args, **kwargs)
            with self.switch.off() as off:
                result = self._step(original, optimizer, args, kwargs, off)
                self.accumulation.after_update()
                return result

        return step

    def _step(self, original: Function, optimizer: Optimizer, args: Any, kwargs: Any, off: Any) -> Any:
        record = self._records.get(optimizer) or self._records.setdefault(optimizer, _OptimizerRecord())
        closure = kwargs.get("closure", args[0] if args else None)
        if not callable(closure):
            self.finite.before_update(optimizer)
            closure = None
        if self._may_skip(optimizer, record):
            with torch.enable_grad():
                loss = off.call_with_it_on(closure) if closure else None
            return self._skip(optimizer, record, loss)

        def watched_closure(*given: Any, **named: Any) -> Any:
            loss = off.call_with_it_on(closure, *given, **named)
            self.finite.before_update(optimizer)
            if self._may_skip(optimizer, record):
                raise _SkippedUpdate(loss)
            return loss

        if closure and "closure" in kwargs:
            kwargs = {**kwargs, "closure": watched_closure}
        elif closure:
            args = (watched_closure, *args[1:])
        before = _whole_numbers(optimizer)
        try:
            result = original(optimizer, *args, **kwargs)
        except _SkippedUpdate as skipped:
            return self._skip(optimizer, record, skipped.args[0])
        record.counters = [key for key, value in _whole_numbers(optimizer).items() if before.get(key) == value - 1]
        record.real_steps[_situation(optimizer)] += 1
        record.work = work.of_update([weight for group in optimizer.param_groups for weight in group["params"]])
        self.timeline.spend(record.work)
        self.timeline.step.has_updated = True
        return result

    def _may_skip(self, optimizer: Optimizer, record: _OptimizerRecord) -> bool:
        return self.timeline.step.is_skipping and record.real_steps[_situation(optimizer)] >= REAL_STEPS

    def _skip(self, optimizer: Optimizer, record: _OptimizerRecord, loss: Any) -> Any:
        """Advance the optimizer's counters, as a real step would."""
        tensors = []
        for weight, state in optimizer.state.items():
            if "step" in state and getattr(weight, "grad", None) is not None:
                if isinstance(state["step"], torch.Tensor):
                    tensors.append(state["step"])
                else:
                    state["step"] += 1
        if tensors:
            private.add_one(tensors)
        for index, name in record.counters:
            _tables(optimizer)[index][name] += 1
        self.timeline.skip(record.work)
        self.timeline.step.has_updated = True
        return loss

    def zero_grad(self, original: Function) -> Function:
        """Writing zeros would take as long as a small step. It waits until a backward turns out to be real."""

        @functools.wraps(original)
        def zero_grad(owner: Any, /, set_to_none: bool = True) -> None:
            if not self.switch.applies():
                return original(owner, set_to_none)
            self.finite.spoilt = None
            with self.switch.off():
                self.accumulation.before_clearing(owner)
                if set_to_none or self.timeline.step.is_computed:
                    return original(owner, set_to_none)
                self.gradients.owed_zeros[id(owner)] = functools.partial(original, owner, False)
                return None

        return zero_grad

    def clipping(self, original: Function) -> Function:
        """A line that has clipped for real gets the same norm again."""
        results: dict[Any, Any] = {}

        @functools.wraps(original)
        def clip(*args: Any, **kwargs: Any) -> Any:
            if not self.switch.applies():
                return original(*args, **kwargs)
            site = id(sys._getframe(1).f_code), sys._getframe(1).f_lasti
            with self.switch.off():
                if not self.timeline.step.is_skipping or site not in results:
                    result = original(*args, **kwargs)
                    if result is not None and not result.isfinite():  # a scaler is still finding its scale
                        return result
                    results[site] = result
                return results[site] if results[site] is None else results[site].clone()

        return clip

    def unscaling(self, original: Function) -> Function:
        @functools.wraps(original)
        def unscale(scaler: Any, optimizer: Optimizer, inverse: Any, found: torch.Tensor, *args: Any) -> Any:
            if not self.switch.applies():
                return original(scaler, optimizer, inverse, found, *args)
            with self.switch.off():
                if self.timeline.step.is_skipping:
                    return {found.device: found + (self.finite.spoilt is not None)}
                return original(scaler, optimizer, inverse, found, *args)

        return unscale

    def averaging(self, original: Function) -> Function:
        @functools.wraps(original)
        def update_parameters(average: Any, model: torch.nn.Module) -> None:
            if not self.switch.applies():
                return original(average, model)
            with self.switch.off():
                if self.timeline.step.is_skipping and average.n_averaged >= REAL_STEPS:
                    average.n_averaged += 1
                    return None
                return original(average, model)

        return update_parameters


def _situation(optimizer: Optimizer) -> Any:
    """Return what makes a step unlike those before: other weights with gradients, or a rate that is no rate."""
    groups = optimizer.param_groups
    are_sound = all(_is_a_rate(group.get("lr")) for group in groups)
    return tuple([weight.grad is None for group in groups for weight in group["params"]]), are_sound


def _is_a_rate(value: Any) -> bool:
    """A schedule that runs past its end may give a complex number, or NaN."""
    return not isinstance(value, complex) and (not isinstance(value, float) or math.isfinite(value))


def _tables(optimizer: Optimizer) -> list[dict[str, Any]]:
    return [vars(optimizer), *optimizer.param_groups]


def _whole_numbers(optimizer: Optimizer) -> dict[tuple[int, str], int]:
    tables = enumerate(_tables(optimizer))
    return {(index, name): value for index, table in tables for name, value in table.items() if type(value) is int}
