"""The engine's side of a `Study`."""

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
from ..contract.records import At, Call, Case
from ..contract.study import Study
from ..core.clock import Clock, OutOfTime
from ..core.location import Location
from ..emit.plan import fits
from ..errors import PatchError
from ..isolate.machine import own_code, reason
from ..repair import Plan, Site
from ..sizes import SizeSet, union
from ..steps import replicas
from .conditions import sizes_where
from .grid.sweep import GridSweep
from .kernels.lone_kernel import LoneKernel
from .pattern import UNKNOWN
from .runner import Runner
from .sweep import Sweep


def open_studies(sweeps: Sequence[Sweep], grids: Sequence[GridSweep], batches: Batches, target: str) -> list[Study]:
    """One for each mode, with lists of their own, so that what a rule does to them reaches no other."""
    studies: list[Study] = []
    of_grids: list[Study] = []
    for sweep, grid in itertools.zip_longest(sweeps, grids):
        program = sweep.runner.program
        setting = program.module(""), program.example, program.training, program.device.type, target, batches
        engine = sweep, program.clock
        across = None
        if grid is not None:
            across = _GridStudy(
                *setting, program.policy, list(grid.covers), list(grid.failures), list(grid.undecided), [], of_grids,
                [], grid.runner.grid, None, *engine, grid,
            )  # fmt: skip
            of_grids.append(across)
        study = _SweepStudy(
            *setting, program.policy, list(sweep.covers), list(sweep.failures), list(sweep.undecided), [], studies,
            list(sweep.later_failures), None, across, *engine,
        )  # fmt: skip
        studies.append(study)
    return studies


@dataclass(frozen=True, eq=False, repr=False)
class _SweepStudy(Study):
    """What runs the model is marked as `own_code`, so that a bug in it is not put down to the rule."""

    sweep: Sweep
    clock: Clock

    @property
    def runner(self) -> Runner:
        return self.sweep.runner

    def module(self, path: str) -> nn.Module:
        return self.runner.program.module(path)

    def location(self, module: str = "") -> Location:
        return self.runner.program.location(module)

    def spans_replicas(self, module: str) -> bool:
        return self.batches.shares_statistics and replicas.spans_replicas(self.module(module))

    @own_code()
    def can_repair(self, site: Site) -> bool:
        return not self.runner.program.obstacle(site)

    def where(self, condition: Callable[[Cover, At], Any]) -> SizeSet:
        found, unknown = sizes_where(self.runner, self.sweep.covers, condition)
        self.undecided.append((unknown, "only size-by-size runs can tell, and they ran out of time or memory"))
        return found

    @own_code()
    def run(self, case: Case) -> Cover:
        cover = self.runner.run(case)
        return next((swept for swept in self.sweep.covers if swept.trace is cover.trace), cover)

    def explore(self, cases: Iterable[Case]) -> Iterator[Cover]:
        cases = list(itertools.islice(cases, self.policy.rule_cases))
        covers: list[Cover] = []
        try:
            with own_code():
                covers.extend(self.runner.explore(cases, self.policy.rule_cases_cost))
        except OutOfTime as error:
            self.undecided.append((self.sizes, reason(error, "a rule's own cases")))
        return iter(covers)

    def listen(self, case: Case, listener: Listener) -> Cover | None:
        if self.runner.program.is_meta:
            return None
        with own_code():
            return self.runner.listen(case, listener)

    def trial(self, case: Case, plan: Plan) -> Cover:
        with own_code():
            all_fit = len(plan) > 1 and fits(self.runner.program.model, plan)
        if not all_fit:
            for site, _ in plan:
                if not self.can_repair(site):
                    raise PatchError(f"no repair can be tried there: {self.runner.program.obstacle(site)}")
        with own_code():
            return self.runner.trial(case, plan)

    def witness(self, run: Cover) -> Cover | None:
        if run.real or self.runner.program.is_meta:
            return run
        return self.run(Case(run.sizes.first)) if run.sizes and self.runner.can_afford(run.sizes.first) else None

    def kernel(self, call: Call) -> Kernel | None:
        return self.runner.kernels.of(call) if call.is_kernel else None

    @own_code()
    def kernel_at(self, site: Site) -> Kernel | None:
        if self.runner.program.is_meta or not self.can_repair(site):
            return None
        size = self.example.size
        sizes = [max(size, 2), self.policy.second_size(max(size, 2)), size + 1, size - 1, 2 * size]
        return self.runner.kernels.at(site, self.runner.program, [n for n in dict.fromkeys(sizes) if n > 0])

    @own_code()
    def probe(self, kernel: Kernel, rows: int) -> Probes:
        assert isinstance(kernel, LoneKernel)
        pattern = kernel.pattern(max(rows, self.most_rows(kernel)), self.clock)
        if pattern.cut_short:
            self.undecided.append((self.sizes, f"time ran out for probing {kernel.name}; raise time_limit"))
        failed = {n: label is not None for n, label in pattern.probes.items() if label != UNKNOWN}
        return Probes(failed, any(failed[n] and n <= kernel.largest_real for n in failed))

    def most_rows(self, kernel: Kernel) -> int:
        return self.sweep.kernel_rows.get(kernel, 0)


@dataclass(frozen=True, eq=False, repr=False)
class _GridStudy(_SweepStudy):
    swept: GridSweep

    @property
    def sizes(self) -> SizeSet:
        return self.swept.points

    def where(self, condition: Callable[[Cover, At], Any]) -> SizeSet:
        working = [run for run in self.runs if not run.symptom]
        return union(run.where(lambda at: condition(run, int if run.inferred else at)) for run in working)

    @own_code()
    def run(self, case: Case) -> Cover:
        return self.runner.trial(case, [])

    @own_code()
    def witness(self, run: Cover) -> Cover | None:
        if run.real or self.runner.program.is_meta:
            return run
        runner = self.swept.runner
        first = (run.sizes & runner.runnable).first
        return runner.run(first) if first and runner.can_afford(first) else None

    def most_rows(self, kernel: Kernel) -> int:
        return self.swept.kernel_rows.get(kernel, 0)
