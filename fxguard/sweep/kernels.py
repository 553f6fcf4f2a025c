"""The kernels that one model calls: finding them, standing in for them, and where they fail."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch

from ..contract.records import Call, Case, Failure, Run, Value
from ..core import private, tree
from ..core.formula import Dim, evaluate
from ..repair import Function, Repair, Site
from ..run.example import Inputs
from ..run.program import Subject
from ..run.recorder import NeedsData
from ..sizes import SizeSet
from .kernel import WRONG_VALUES, Kernel
from .survey import UNKNOWN, Clock


class Kernels:
    def __init__(self) -> None:
        self.known: list[Kernel] = []
        self._tapped: dict[Site, Kernel | None] = {}

    def of(self, call: Call) -> Kernel | None:
        return next((kernel for kernel in self.known if kernel.rows_in(call) is not None), None)

    def learn(self, first: Run, second: Run) -> None:
        """Compare the kernel calls of two thorough runs at different sizes."""
        for call in first.calls:
            other = second.by_key.get(call.key)
            if call.sample and other and other.sample and other.outputs and call.outputs and not self.of(call):
                kernel = Kernel.between(call.function, call.sample, other.sample, first.training)
                if kernel is not None:
                    kernel.learn_shapes([call.result, other.result], [kernel.rows_in(c) or 0 for c in (call, other)])
                    kernel.site = call.site if kernel.has_hidden_settings else None
                    self.known.append(kernel)

    def at(self, site: Site, subject: Subject, sizes: Sequence[int]) -> Kernel | None:
        """Treat whatever is called at `site` as a kernel, by listening to it at two sizes that work."""
        if site not in self._tapped:
            heard: list[tuple[Function, Inputs, Any]] = []
            for size in sizes:
                tap = _Tap()
                subject.with_repairs([(site, tap)]).run(Case(size))
                heard += tap.heard[:1]
                if len(heard) == 2:
                    break
            self._tapped[site] = _from_taps(heard, subject.training) if len(heard) == 2 else None
        return self._tapped[site]

    def stand_in(self, call: Call, fakes: private.Fakes, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        kernel = self.of(call)
        if kernel is None or kernel.result is None:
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

    def judge(self, runs: Sequence[Run], clock: Clock) -> Iterator[Failure | tuple[SizeSet, str]]:
        """Failures that the runs could not see for themselves, and sizes that stay undecided with the reason."""
        uses = [(c, k, k.rows_in(c) or 0) for run in runs for c in run.calls if c.is_kernel and (k := self.of(c))]
        uses = [(call, kernel, rows) for call, kernel, rows in uses if kernel.axes and rows and call.run.sizes]
        largest: dict[Kernel, int] = {}
        for call, kernel, rows in uses:
            most = int(np.max(evaluate(rows.formula, call.run.sizes.array()))) if isinstance(rows, Dim) else rows
            largest[kernel] = max(largest.get(kernel, 0), most)
        for kernel, most in largest.items():
            kernel.survey(most, clock)
        for call, kernel, rows in uses:
            seen = call.run.real and not call.run.inferred  # a real run has seen for itself whether the call raises

            def where(label: str) -> SizeSet:
                return call.where(lambda at: kernel.pattern.matches(np.asarray(at(rows)), lambda x: x == label))

            for label in (WRONG_VALUES,) if seen else (WRONG_VALUES, "raises"):
                if label in kernel.pattern.probes.values() and (sizes := where(label)):
                    first = min(n for n, other in kernel.pattern.probes.items() if other == label and n >= min(rows, 2))
                    kind = "values" if label == WRONG_VALUES else "raises"
                    inferred = kernel.pattern.confirmed and not seen
                    yield Failure(
                        kind,
                        kernel.errors[first],
                        call.run,
                        sizes,
                        call.site,
                        call.location,
                        call,
                        call.inputs,
                        inferred,
                    )
            if not seen and (sizes := where(UNKNOWN)):
                yield sizes, f"{call.name} could not be probed at that many rows within the limits on time and memory"


class _Tap(Repair):
    def __init__(self) -> None:
        self.heard: list[tuple[Function, Inputs, Any]] = []

    def __deepcopy__(self, memo: Any) -> _Tap:
        return self

    def __call__(self, module: torch.nn.Module, call: Function, /, *args: Any, **kwargs: Any) -> Any:
        sample = tree.map_tensors(lambda t: t.detach().clone().requires_grad_(t.requires_grad), (args, kwargs))
        result = call(*args, **kwargs)
        self.heard.append((call, sample, tree.map_tensors(lambda t: Value(tuple(t.shape), t.dtype), result)))
        return result


def _from_taps(heard: Sequence[tuple[Function, Inputs, Any]], training: bool) -> Kernel | None:
    (function, first, _), (_, second, _) = heard
    kernel = Kernel.between(function, first, second, training)
    if kernel is not None:
        rows = [
            next(
                (dict(tree.leaves(s))[p].shape[axis] for p, axis in kernel.axes.items() if kernel.multiples[p] == 1), 0
            )
            for _, s, _ in heard
        ]
        kernel.learn_shapes([result for _, _, result in heard], rows)
    return kernel
