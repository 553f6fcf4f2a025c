"""Estimate the largest batch that fits in a given amount of memory."""

from __future__ import annotations

import bisect
import math
import re
import weakref
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import nn

from ..contract.records import Case
from ..core import private, tree
from ..core.policy import Policy
from ..core.tree import Inputs
from ..errors import UsageError
from ..isolate import machine
from ..record.fake_backward import trainable_fakes
from ..record.program import Program
from ..record.step import Watcher, backward_from_means, take_step
from ..report.model import MemoryEstimate
from ..sizes import LARGEST

#: Copies of the trainable weights that each optimizer keeps, and that it needs for a moment during its step.
OPTIMIZERS = {
    "sgd": (0, 0),
    "sgd-momentum": (1, 0),
    "adagrad": (1, 2),
    "rmsprop": (1, 1),
    "adam": (2, 1),
    "adamw": (2, 1),
}
_BLOCK = 512  # CUDA's caching allocator rounds up to this
_ALIKE = 0.1  # two slopes, bends or counts of calls that differ by less than this share


@dataclass(frozen=True)
class Budget:
    limit: int
    optimizer: str | None

    @staticmethod
    def parse(memory: Any, optimizer: Any) -> Budget | None:
        if optimizer is not None and str(optimizer).lower() not in OPTIMIZERS:
            raise UsageError(f"unknown optimizer {optimizer!r}: pass one of {', '.join(OPTIMIZERS)}")
        if memory is None:
            if optimizer is not None:
                raise UsageError('optimizer only affects the memory estimate: pass memory too, such as memory="12GiB"')
            return None
        limit = bytes_in(memory)
        if not limit:
            raise UsageError(f'memory must be a positive number of bytes or a size such as "12GiB", got {memory!r}')
        return Budget(limit, optimizer and str(optimizer).lower())


def bytes_in(size: Any) -> int:
    """Return the bytes in a whole number or a text such as "12GiB", or 0 if it is no positive size."""
    if type(size) is int:
        return max(size, 0)
    match = re.fullmatch(r"\s*(\d+(?:\.\d*)?)\s*(?:([kmgt])(i?)b?|b)\s*", str(size), re.IGNORECASE)
    if match is None:
        return 0
    number, prefix, is_binary = match.groups()
    return int(float(number) * (1024 if is_binary else 1000) ** " kmgt".index((prefix or " ").lower()))


class Unmeasurable(Exception):
    """The model raises at the size that was to be measured."""


class _Meter(private.OpWatcher, Watcher):
    """Counts the bytes of every storage that is alive, on real or fake tensors."""

    def __init__(self) -> None:
        super().__init__()
        self.alive: dict[int, int] = {}
        self.now = self.peak = self.forward_peak = self.calls = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        self.count(result)
        self.calls += 1
        return result

    def after_forward(self, output: Any) -> None:
        self.forward_peak = self.peak
        backward_from_means(output)

    def count(self, node: Any) -> None:
        for tensor in tree.tensors(node):
            if tensor.layout == torch.strided and (key := private.storage_id(tensor)) not in self.alive:
                storage = private.storage_of(tensor)
                self.alive[key] = -(-storage.nbytes() // _BLOCK) * _BLOCK
                self.now += self.alive[key]
                weakref.finalize(storage, self.release, key)
        self.peak = max(self.peak, self.now)

    def release(self, key: int) -> None:
        self.now -= self.alive.pop(key)


class PeakUsage(NamedTuple):
    peak: int
    calls: int
    forward: int  # the peak before backward began, without the optimizer's state


def measure(program: Program, size: int, optimizer: str | None, fake: bool = True) -> PeakUsage:
    """Return the most memory that tensors take during a forward, or in training mode during a whole step."""

    def step(model: nn.Module, inputs: Inputs, _: Any = None) -> PeakUsage:
        meter = _Meter()
        meter.count([list(model.parameters()), list(model.buffers()), inputs])
        with meter:
            outcome = take_step(model, inputs, Case(size), meter)
        if outcome.error:
            raise Unmeasurable(outcome.error)
        kept, passing = OPTIMIZERS[optimizer or "sgd"] if program.training else (0, 0)
        weights = sum(p.numel() * p.element_size() for p in model.parameters() if p.requires_grad)
        return PeakUsage(
            max(meter.peak, meter.now + passing * weights) + kept * weights, meter.calls, meter.forward_peak
        )

    if not fake:
        return program.execute(Case(size), step)
    with trainable_fakes(program, size) as (model, inputs):
        return step(model, inputs)


def estimate(program: Program, budget: Budget, can_fake: bool) -> MemoryEstimate:
    """Measure at two small sizes, then nearer and nearer to where the curve through the peaks meets the limit."""
    first = 2 if can_fake else max(program.example.size, 2)
    try:
        usage = {n: measure(program, n, budget.optimizer, can_fake) for n in (first, 2 * first)}
    except Exception:
        if not can_fake or program.is_meta:
            raise
        return estimate(program, budget, can_fake=False)  # it reads its data, so measure it for real
    curve, corrections = _Curve.through(usage, budget.limit), 0
    while corrections < program.policy.memory_corrections and program.clock.left > 0:
        trial = _next_size(usage, curve, program.policy, can_fake)
        if trial is None:
            break
        corrections += trial != 2 * max(usage)  # doubling ends by itself
        try:
            usage[trial] = measure(program, trial, budget.optimizer, can_fake)
        except (Exception, machine.OutOfMemory):  # the curve so far speaks for that size
            break
        curve = _Curve.through(usage, budget.limit)
    workload = f"a training step with {budget.optimizer or 'sgd'}" if program.training else "a forward"
    return MemoryEstimate(budget.limit, workload, curve.largest, round(curve.peak(max(curve.largest, 1))))


@dataclass(frozen=True)
class _Curve:
    """The peak against the size, near the limit: a line through two measured sizes, which may bend upward."""

    limit: int
    low: int
    high: int
    at_low: int
    at_high: int
    slope: float
    bend: float = 0.0  # the factor of the size's square
    is_settled: bool = False  # other measured sizes bear it out

    @staticmethod
    def through(usage: Mapping[int, PeakUsage], limit: int) -> _Curve:
        """Fit a curve to the measured sizes that lie nearest the limit.

        The peak moves between stages of the step as the batch grows, so only the nearest sizes count.
        """
        sizes = sorted(usage)
        peaks = {size: used.peak for size, used in usage.items()}
        spills = next((size for size in sizes[1:] if peaks[size] > limit), sizes[-1])
        low, high = sizes[sizes.index(spills) - 1], spills
        line = _Curve(limit, low, high, peaks[low], peaks[high], max(_slope(usage, low, high), 1.0))
        if peaks[high] <= limit:
            return line._extended(usage)
        others = [size for size in sizes if size not in (low, high)]
        if peaks[low] > limit or not others:
            return line
        third = min(others, key=lambda size: max(low / size, size / high))
        return replace(line, bend=max(_bend(usage, low, high, third), 0.0))

    def _extended(self, usage: Mapping[int, PeakUsage]) -> _Curve:
        """Return the curve for a limit that lies beyond every measured size."""
        if _is_plateau(usage, self.low, self.high):
            return replace(self, slope=_forward_slope(usage, self.low, self.high))
        sizes = sorted(usage)[-4:]
        # The end of a plateau is a bend too. A square bends alike over two spans that lie beyond it.
        if len(sizes) == 4 and not _is_plateau(usage, sizes[0], sizes[1]):
            earlier, later = _bend(usage, *sizes[:3]), _bend(usage, *sizes[1:])
            if later > 0 and math.isclose(earlier, later, rel_tol=_ALIKE):
                return replace(self, bend=later, is_settled=True)
        is_line = len(sizes) > 2 and math.isclose(_slope(usage, sizes[-3], self.low), self.slope, rel_tol=_ALIKE)
        return replace(self, is_settled=is_line)

    def peak(self, size: int) -> float:
        start, at_start = (self.high, self.at_high) if size >= self.high else (self.low, self.at_low)
        return at_start + self.slope * (size - start) + self.bend * (size - self.low) * (size - self.high)

    @cached_property
    def largest(self) -> int:
        """The last size within the limit, or 0."""
        known = self.high if self.at_high <= self.limit else self.low if self.at_low <= self.limit else 0
        return known + bisect.bisect_right(range(known + 1, LARGEST + 1), float(self.limit), key=self.peak)


def _slope(usage: Mapping[int, PeakUsage], a: int, b: int) -> float:
    return (usage[b].peak - usage[a].peak) / (b - a)


def _forward_slope(usage: Mapping[int, PeakUsage], a: int, b: int) -> float:
    return (usage[b].forward - usage[a].forward) / (b - a)


def _is_plateau(usage: Mapping[int, PeakUsage], a: int, b: int) -> bool:
    """Whether the peak grows much more slowly between two sizes than the forward's does.

    With heavy weights a small batch has its peak in the optimizer's step, which tells nothing of a large one.
    """
    return _slope(usage, a, b) < (1 - _ALIKE) * _forward_slope(usage, a, b)


def _bend(usage: Mapping[int, PeakUsage], a: int, b: int, c: int) -> float:
    """Return the factor of the square, in the parabola through three sizes."""
    return (_slope(usage, b, c) - _slope(usage, a, b)) / (c - a)


def _next_size(usage: Mapping[int, PeakUsage], curve: _Curve, policy: Policy, can_fake: bool) -> int | None:
    """Return the next size to measure. None if the answer and the size after it are measured, or none is affordable."""
    wanted = [size for size in (curve.largest, curve.largest + 1) if 1 <= size <= LARGEST and size not in usage]
    if not wanted:
        return None
    trial, reached, first = wanted[0], max(usage), next(iter(usage.values()))
    # A model that loops over its rows takes as long as the batch is large, on fake tensors too.
    if reached < policy.memory_loop_size or usage[reached].calls > (1 + _ALIKE) * first.calls:
        trial = min(trial, policy.memory_loop_size)
    if not can_fake:  # a real run takes real memory, so it goes no further than the curve can be trusted
        trial = min(trial, 2 * reached)
        rooms = [room for room, _ in policy.probe_limits]
        if curve.peak(trial) - first.peak > (min(rooms) if curve.is_settled else max(rooms)):
            return None
    return None if trial in usage else trial
