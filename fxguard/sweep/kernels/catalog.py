"""The kernels that one model calls: finding them, and standing in for them on fake tensors."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from ...contract.cover import Cover
from ...contract.kernel import Kernel
from ...contract.records import Call, Case, Trace, Value
from ...core import private, tree
from ...record.program import Program
from ...record.real import Samples, run_real
from ...record.recorder import NeedsData
from ...repair import Function, Repair, Site
from .layout import Sighting, kernel_between
from .lone_kernel import LoneKernel


class KernelUse(NamedTuple):
    """One call of a kernel in one cover."""

    cover: Cover
    call: Call  # of the cover's trace
    kernel: LoneKernel
    rows: int  # a `Dim` if it follows an axis


class KernelCatalog:
    def __init__(self) -> None:
        self.known: list[LoneKernel] = []
        self._tapped: dict[Site, LoneKernel | None] = {}

    def of(self, call: Call) -> LoneKernel | None:
        """Return the known kernel that this is a call of."""
        return next((kernel for kernel in self.known if kernel.rows_in(call) is not None), None)

    def learn(self, program: Program, first: Trace, samples: Samples, second: Trace, other_samples: Samples) -> None:
        """Add the kernels that two thorough runs at different sizes both call. `samples` are those calls' arguments."""
        for key in (key for key in samples if key in other_samples):
            call, other = first.by_key[key], second.by_key[key]
            if call.outputs and other.outputs and not self.of(call):
                seen = Sighting(samples[key], call.result), Sighting(other_samples[key], other.result)
                if kernel := kernel_between(program, call.function, call.site, *seen):
                    self.known.append(kernel)

    def at(self, site: Site, program: Program, sizes: Sequence[int]) -> LoneKernel | None:
        """Treat whatever is called at `site` as a kernel, by watching it at two sizes that work."""
        if site not in self._tapped:
            seen: list[tuple[Function, Sighting]] = []
            for size in sizes:
                if len(seen) < 2:
                    tap = _Tap()
                    run_real(program.with_repairs([(site, tap)]), Case(size))
                    seen += tap.seen[:1]
            self._tapped[site] = None
            if len(seen) == 2:
                (function, first), (_, second) = seen
                self._tapped[site] = kernel_between(program, function, None, first, second)
        return self._tapped[site]

    def stand_in(self, call: Call, fakes: private.Fakes, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Return fake tensors with the shapes that the kernel would return. Raises NeedsData if those are unknown."""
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

    def uses(self, covers: Sequence[Cover]) -> list[KernelUse]:
        """Return each call of a known kernel that has rows, in the covers that speak for some point.

        On a grid, a run that fails has no formulas for its lengths, and so says nothing of the rows at other points.
        """
        found = []
        for cover in covers:
            if not cover.points or (cover.symptom and cover.points.has_other_axes):
                continue
            for position, call in enumerate(cover.trace.calls):
                if call.is_kernel and (kernel := self.of(call)) and (rows := kernel.rows_in(cover.calls[position])):
                    found.append(KernelUse(cover, call, kernel, rows))
        return found

    def most_rows(self, covers: Sequence[Cover]) -> dict[Kernel, int]:
        """Return the most rows that each kernel is given at any point of these covers."""
        most: dict[Kernel, int] = {}
        for use in self.uses(covers):
            most[use.kernel] = max(most.get(use.kernel, 0), use.cover.largest(use.rows))
        return most


class _Tap(Repair):
    """Stands at a site like a repair, and only notes each call that is made there."""

    def __init__(self) -> None:
        self.seen: list[tuple[Function, Sighting]] = []

    def __deepcopy__(self, memo: Any) -> _Tap:
        return self

    def __call__(self, module: torch.nn.Module, call: Function, /, *args: Any, **kwargs: Any) -> Any:
        sample = tree.map_tensors(lambda t: t.detach().clone().requires_grad_(t.requires_grad), (args, kwargs))
        result = call(*args, **kwargs)
        self.seen.append((call, Sighting(sample, tree.map_tensors(lambda t: Value(tuple(t.shape), t.dtype), result))))
        return result
