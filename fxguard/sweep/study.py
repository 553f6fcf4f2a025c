"""The engine's side of a `Study`, which is what a rule is given."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from torch import nn

from ..batches import Batches
from ..contract.cover import Cover
from ..contract.kernel import Kernel, Probes
from ..contract.listener import Listener
from ..contract.loader import LoaderFacts
from ..contract.records import At, Call, Case
from ..contract.study import Study
from ..core.clock import OutOfTime
from ..core.location import Location
from ..emit.plan import fits
from ..errors import PatchError
from ..isolate.machine import own_code, reason
from ..record.program import Program
from ..repair import Plan, Site
from ..sizes import SizeSet, union
from ..steps import replicas
from .conditions import sizes_where
from .kernels.lone_kernel import LoneKernel
from .pattern import UNKNOWN
from .result import Sweep
from .runner import Runner


def open_studies(
    sweeps: Sequence[Sweep], grids: Sequence[Sweep], batches: Batches, target: str, loader: LoaderFacts
) -> list[Study]:
    """Return a study for each mode. Each has lists of its own, so that what one rule does to them reaches no other."""

    def study_of(sweep: Sweep, modes: list[Study], across: Study | None) -> Study:
        program = sweep.runner.program
        return _SweepStudy(
            model=program.module(""),
            inputs=program.example,
            training=program.training,
            device=program.device.type,
            target=target,
            batches=batches,
            loader=loader,
            policy=program.policy,
            runs=list(sweep.covers),
            failures=list(sweep.failures),
            undecided=[(entry.points.numbers, entry.reason) for entry in sweep.undecided],
            unchecked=[],
            modes=modes,
            later_failures=list(sweep.later_failures),
            grid=sweep.points.grid if sweep.points.has_other_axes else None,
            across=across,
            _sweep=sweep,
        )

    of_grids: list[Study] = []
    of_grids += [study_of(grid, of_grids, None) for grid in grids]
    studies: list[Study] = []
    studies += [study_of(sweep, studies, across) for sweep, across in itertools.zip_longest(sweeps, of_grids)]
    return studies


@dataclass(frozen=True, eq=False, repr=False)
class _SweepStudy(Study):
    """`Study` documents each method. What runs the model is `own_code`, so that no rule is blamed for a bug."""

    _sweep: Sweep

    @property
    def _runner(self) -> Runner:
        return self._sweep.runner

    @property
    def _program(self) -> Program:
        return self._runner.program

    @property
    def sizes(self) -> SizeSet:
        return self._sweep.points.numbers

    def module(self, path: str) -> nn.Module:
        return self._program.module(path)

    def location(self, module: str = "") -> Location:
        return self._program.location(module)

    def spans_replicas(self, module: str) -> bool:
        return self.batches.shares_statistics and replicas.spans_replicas(self.module(module))

    @own_code()
    def can_repair(self, site: Site) -> bool:
        return not self._program.obstacle(site)

    def where(self, condition: Callable[[Cover, At], Any]) -> SizeSet:
        if self.grid:
            working = [run for run in self.runs if not run.symptom]
            return union(run.where(lambda at: condition(run, int if run.inferred else at)) for run in working)
        found, unknown = sizes_where(self._runner, self._sweep.covers, condition)
        self.undecided.append((unknown, "only size-by-size runs can tell, and they ran out of time or memory"))
        return found

    @own_code()
    def run(self, case: Case) -> Cover:
        cover = self._runner.run(case)
        if self.grid:
            return cover.speaking_for(self._sweep.points.among([case]))
        return next((swept for swept in self._sweep.covers if swept.trace is cover.trace), cover)

    def explore(self, cases: Iterable[Case]) -> Iterator[Cover]:
        cases = list(itertools.islice(cases, self.policy.rule_cases))
        covers: list[Cover] = []
        try:
            with own_code():
                covers.extend(self._runner.explore(cases, self.policy.rule_cases_cost))
        except OutOfTime as error:
            self.undecided.append((self.sizes, reason(error, "a rule's own cases")))
        return iter(covers)

    def listen(self, case: Case, listener: Listener) -> Cover | None:
        if self._program.is_meta:
            return None
        with own_code():
            return self._runner.listen(case, listener)

    def trial(self, case: Case, plan: Plan) -> Cover:
        with own_code():
            all_fit = len(plan) > 1 and fits(self._program.model, plan)
        if not all_fit:
            for site, _ in plan:
                if not self.can_repair(site):
                    raise PatchError(f"no repair can be tried there: {self._program.obstacle(site)}")
        with own_code():
            return self._runner.trial(case, plan)

    def witness(self, run: Cover) -> Cover | None:
        if run.real or self._program.is_meta:
            return run
        runnable = run.points & self._sweep.runnable
        return self.run(runnable.first) if runnable and self._runner.can_afford(runnable.first) else None

    def kernel(self, call: Call) -> Kernel | None:
        return self._runner.kernels.of(call) if call.is_kernel else None

    @own_code()
    def kernel_at(self, site: Site) -> Kernel | None:
        if self._program.is_meta or not self.can_repair(site):
            return None
        size = self.example.size
        sizes = [max(size, 2), self.policy.second_size(max(size, 2)), size + 1, size - 1, 2 * size]
        return self._runner.kernels.at(site, self._program, [n for n in dict.fromkeys(sizes) if n > 0])

    @own_code()
    def probe(self, kernel: Kernel, rows: int) -> Probes:
        assert isinstance(kernel, LoneKernel)
        pattern = kernel.pattern(max(rows, self._sweep.kernel_rows.get(kernel, 0)), self._runner.clock)
        if pattern.cut_short:
            self.undecided.append((self.sizes, f"time ran out for probing {kernel.name}; raise time_limit"))
        failed = {n: label is not None for n, label in pattern.probes.items() if label != UNKNOWN}
        return Probes(failed, any(failed[n] and n <= kernel.largest_real for n in failed))
