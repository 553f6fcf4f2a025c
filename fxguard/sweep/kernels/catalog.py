"""The kernels that one model calls: finding them, standing in for them, and where they fail."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from ...contract.cover import Basis, Cover, Failure
from ...contract.kernel import Kernel
from ...contract.records import Call, Case, Kind, Symptom, Trace, Value
from ...core import private, tree
from ...core.clock import Clock
from ...record.program import Program
from ...record.real import Samples, run_real
from ...record.recorder import NeedsData
from ...repair import Function, Repair, Site
from ...sizes import SizeSet
from ..pattern import UNKNOWN, Label
from .layout import Sighting, kernel_between
from .lone_kernel import LoneKernel


class KernelCatalog:
    def __init__(self) -> None:
        self.known: list[LoneKernel] = []
        self._tapped: dict[Site, LoneKernel | None] = {}

    def of(self, call: Call) -> LoneKernel | None:
        return next((kernel for kernel in self.known if kernel.rows_in(call) is not None), None)

    def learn(self, program: Program, first: Trace, samples: Samples, second: Trace, other_samples: Samples) -> None:
        """Compare the kernel calls of two thorough runs at different sizes."""
        for key in (key for key in samples if key in other_samples):
            call, other = first.by_key[key], second.by_key[key]
            if call.outputs and other.outputs and not self.of(call):
                seen = Sighting(samples[key], call.result), Sighting(other_samples[key], other.result)
                if kernel := kernel_between(program, call.function, call.site, *seen):
                    self.known.append(kernel)

    def at(self, site: Site, program: Program, sizes: Sequence[int]) -> LoneKernel | None:
        """Treat whatever is called at `site` as a kernel, by listening to it at two sizes that work."""
        if site not in self._tapped:
            heard: list[tuple[Function, Sighting]] = []
            for size in sizes:
                if len(heard) < 2:
                    tap = _Tap()
                    run_real(program.with_repairs([(site, tap)]), Case(size))
                    heard += tap.heard[:1]
            self._tapped[site] = None
            if len(heard) == 2:
                (function, first), (_, second) = heard
                self._tapped[site] = kernel_between(program, function, None, first, second)
        return self._tapped[site]

    def stand_in(self, call: Call, fakes: private.Fakes, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        kernel = self.of(call)
        if kernel is None or kernel.result is None or not call.inputs:
            raise NeedsData(f"the shapes that {call.name} returns are not known")
        given = dict(tree.leaves((args, kwargs)))
        rows = next((given[path].shape[axis] for path, axis in kernel.axes.items() if kernel.multiples[path] == 1), 0)
        device = tree.tensors((args, kwargs))[0].device

        def build(path: tree.Path, leaf: Any) -> Any:
            if not isinstance(leaf, Value):
                return leaf
            shape = [
                rows * kernel.multiples[("result", *path)] if d == kernel.result_axes.get(path) else n
                for d, n in enumerate(leaf.shape)
            ]
            return fakes.empty(shape, leaf.dtype, device)

        return tree.map_leaves(build, kernel.result)

    def examine(
        self, covers: Sequence[Cover], clock: Clock
    ) -> tuple[list[Failure], list[tuple[SizeSet, str]], dict[Kernel, int]]:
        """The failures that the runs could not see, what stays undecided, and each kernel's most rows."""
        uses = [use for cover in covers if cover.sizes for use in self._uses(cover)]
        most: dict[Kernel, int] = {}
        for cover, _, kernel, rows in uses:
            most[kernel] = max(most.get(kernel, 0), cover.largest(rows))
        patterns = {kernel: kernel.pattern(most[kernel], clock) for kernel in self.known if kernel in most}
        failures, undecided = [], []
        for cover, call, kernel, rows in uses:
            pattern, has_run = patterns[kernel], cover.basis is Basis.RAN  # and so has seen whether the call raises

            def where(label: Label) -> SizeSet:
                return cover.where(lambda at: pattern.matches(np.asarray(at(rows)), lambda other: other == label))

            for kind in (Kind.VALUES,) if has_run else (Kind.VALUES, Kind.RAISES):
                failed = [n for n, label in pattern.probes.items() if label == kind]
                if failed and (sizes := where(kind)):
                    first = min([n for n in failed if n >= min(rows, 2)] or failed)
                    symptom = Symptom(kind, kernel.errors[first], call.site, call.location, call, call.inputs)
                    failures.append(cover.failure_of(symptom, sizes, inferred=pattern.confirmed and not has_run))
            if (pattern.cut_short or not has_run) and (sizes := where(UNKNOWN)):
                reason = f"{call.name} could not be probed at that many rows within the limits on time and memory"
                undecided.append((sizes, reason))
        return failures, undecided, most

    def _uses(self, cover: Cover) -> list[tuple[Cover, Call, LoneKernel, int]]:
        """Each call of a known kernel that has rows, with their number."""
        uses = []
        for position, call in enumerate(cover.trace.calls):
            if call.is_kernel and (kernel := self.of(call)) and (rows := kernel.rows_in(cover.calls[position])):
                uses.append((cover, call, kernel, rows))
        return uses


class _Tap(Repair):
    def __init__(self) -> None:
        self.heard: list[tuple[Function, Sighting]] = []

    def __deepcopy__(self, memo: Any) -> _Tap:
        return self

    def __call__(self, module: torch.nn.Module, call: Function, /, *args: Any, **kwargs: Any) -> Any:
        sample = tree.map_tensors(lambda t: t.detach().clone().requires_grad_(t.requires_grad), (args, kwargs))
        result = call(*args, **kwargs)
        self.heard.append((call, Sighting(sample, tree.map_tensors(lambda t: Value(tuple(t.shape), t.dtype), result))))
        return result
