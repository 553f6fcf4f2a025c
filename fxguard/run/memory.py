"""Estimate the largest batch that fits in a given amount of memory."""

from __future__ import annotations

import re
import weakref
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import nn

from ..contract.records import Case
from ..core import private, tree
from ..core.tree import Inputs
from ..errors import UsageError
from ..report.model import MemoryEstimate
from ..sizes import LARGEST
from .fake_backward import trainable_fakes
from .program import Program
from .step import Watcher, backward_from_means, take_step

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
        match = re.fullmatch(r"\s*(\d+(?:\.\d*)?)\s*(?:([kmgt])(i?)b?|b)\s*", str(memory), re.IGNORECASE)
        limit = memory if type(memory) is int else 0
        if match:
            limit = int(float(match[1]) * (1024 if match[3] else 1000) ** " kmgt".index((match[2] or " ").lower()))
        if limit <= 0:
            raise UsageError(f'memory must be a positive number of bytes or a size such as "12GiB", got {memory!r}')
        return Budget(limit, optimizer and str(optimizer).lower())


class Unmeasurable(Exception):
    """The model raises at the size that was to be measured."""


class _Meter(private.TorchDispatchMode, Watcher):
    """Counts the bytes of every storage that is alive, on real or fake tensors."""

    def __init__(self) -> None:
        super().__init__()
        self.alive: dict[int, int] = {}
        self.now = self.peak = self.calls = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        self.count(result)
        self.calls += 1
        return result

    def after_forward(self, output: Any) -> None:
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


class Usage(NamedTuple):
    peak: int
    calls: int


def measure(program: Program, size: int, optimizer: str | None, fake: bool = True) -> Usage:
    """The most memory that tensors take during a forward, or in training mode during a whole step."""

    def step(model: nn.Module, inputs: Inputs, _: Any = None) -> Usage:
        meter = _Meter()
        meter.count([list(model.parameters()), list(model.buffers()), inputs])
        with meter:
            outcome = take_step(model, inputs, Case(size), meter)
        if outcome.error:
            raise Unmeasurable(outcome.error)
        kept, passing = OPTIMIZERS[optimizer or "sgd"] if program.training else (0, 0)
        weights = sum(p.numel() * p.element_size() for p in model.parameters() if p.requires_grad)
        return Usage(max(meter.peak, meter.now + passing * weights) + kept * weights, meter.calls)

    if not fake:
        return program.execute(Case(size), step)
    with trainable_fakes(program, size) as (model, inputs):
        return step(model, inputs)


def estimate(program: Program, budget: Budget, can_fake: bool) -> MemoryEstimate:
    """Measure at two small sizes, then correct the line through them at the size it points to."""
    first = max(program.example.size, 2) if not can_fake else 2
    try:
        usage = {n: measure(program, n, budget.optimizer, can_fake) for n in (first, 2 * first)}
    except Exception:
        if not can_fake or program.is_meta:
            raise
        return estimate(program, budget, can_fake=False)  # it reads its data, so measure it for real
    size = peak = 0
    modest = program.policy.memory_loop_size
    for _ in range(program.policy.memory_corrections):
        peaks = {n: used.peak for n, used in usage.items()}
        # The peak moves between stages of the step as the batch grows, so keep a point on each side of the limit.
        fits = sorted(n for n in peaks if peaks[n] <= budget.limit)
        spills = sorted(peaks.keys() - fits)
        a, b = (fits[-1], spills[0]) if fits and spills else fits[-2:] or spills[:2]
        slope = max((peaks[b] - peaks[a]) / (b - a), 1.0)
        size = int(min(max(a + (budget.limit - peaks[a]) // slope, 0), LARGEST))
        peak = int(peaks[a] + slope * (max(size, 1) - a))
        # A model that loops over its rows takes as long on fake tensors as the batch is large.
        no_loop = modest in usage and usage[modest].calls <= 1.1 * usage[first].calls
        trial = max(size, 1) if no_loop else min(max(size, 1), modest)
        if not can_fake or trial in usage or program.clock.left <= 0:
            break
        try:
            usage[trial] = measure(program, trial, budget.optimizer)
        except Exception:  # the model fails at that size for another reason
            break
    workload = f"a training step with {budget.optimizer or 'sgd'}" if program.training else "a forward"
    return MemoryEstimate(budget.limit, workload, size, peak)
