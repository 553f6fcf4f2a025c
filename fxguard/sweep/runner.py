"""Runs of one model in one mode: made once, judged, and kept while they stay valid."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace

from ..contract.records import Case, Failure, Run
from ..core import tree
from ..repair import Plan, Site
from ..run import symbolic
from ..run.program import Subject
from ..sizes import SizeSet
from .kernels import Kernels


class Runner:
    def __init__(self, subject: Subject) -> None:
        self.subject = subject
        self.kernels = Kernels()
        self.real: dict[Case, Run] = {}
        self.concrete: dict[int, Run] = {}  # on fake tensors
        self.symbolic: list[Run] = []
        self.reference: Run | None = None  # a run of two or more rows, which shows what a right output looks like
        self.ran = SizeSet()
        self.has_many_classes = False  # symbolic runs were tried, and each covered too few sizes

    def repair(self, plan: Plan, stale: Iterable[Run]) -> None:
        """Add repairs. A repair does nothing where the model works, so only the runs it concerns are dropped."""
        self.subject = self.subject.with_repairs(plan)
        self.reference, dropped = None, set(stale)
        self.real = {case: run for case, run in self.real.items() if run not in dropped and not run.failure}
        self.concrete = {size: run for size, run in self.concrete.items() if run not in dropped and not run.failure}
        self.symbolic = [run for run in self.symbolic if run not in dropped and not run.failure]

    def run(self, case: Case, thorough: bool = False, brief: bool = False) -> Run:
        """A real run, or for a model on the meta device the nearest thing to one."""
        if self.subject.is_meta:
            return self.run_without_data(case.size)
        if case not in self.real or (thorough and not self.real[case].thorough):
            self.real[case] = self.subject.run(case, thorough=thorough, brief=brief)
            self.ran |= [case.size]
        return self.judge(self.real[case], self.subject)

    def run_without_data(self, size: int) -> Run:
        if size not in self.concrete:
            self.concrete[size] = symbolic.run_concrete(self.subject, size, self.evidence(), self.boundary())
        return self.judge(self.concrete[size], self.subject)

    def run_symbolic(self, hint: int, sizes: SizeSet) -> Run:
        for run in self.symbolic:
            if hint in run.valid_for:
                break
        else:
            guarded = hint not in self.ran
            run = symbolic.run_symbolic(self.subject, hint, sizes | [hint], self.evidence(), self.boundary(), guarded)
            run.valid_for = run.sizes
            self.symbolic.append(run)
        return self.judge(run, self.subject)

    def trial(self, case: Case, plan: Plan) -> Run:
        """A run with extra repairs, which is not kept."""
        subject = self.subject.with_repairs(plan)
        if subject.is_meta:
            return self.judge(symbolic.run_concrete(subject, case.size, self.evidence(), None), subject)
        return self.judge(subject.run(case), subject)

    def evidence(self) -> list[Run]:
        return [*self.real.values(), *self.concrete.values()]

    def boundary(self) -> symbolic.Boundary | None:
        return None if self.subject.is_meta else self.kernels.stand_in

    def judge(self, run: Run, subject: Subject) -> Run:
        """Look for what goes wrong without raising: values that are not finite, and outputs of another rank."""
        reference = self.reference
        if run.failure or reference is None:
            return run
        # Infinity is often a mask, so it counts only where the reference has none.
        for name, is_nan in run.non_finite.items():
            if is_nan or name not in reference.non_finite:
                run.failure = subject.blame(run, name)
                return run
        expected = dict(reference.outputs())
        for path, value in run.outputs():
            if path in expected and expected[path].rank != value.rank:
                message = (
                    f"{tree.spell('output', path)} has shape {tuple(map(int, value.shape))}, but "
                    f"{expected[path].shape} at batch {reference.size}, and nothing is raised"
                )
                call = value.source
                site, location = (call.site, call.location) if call else (Site(""), subject.location())
                run.failure = Failure("shape", message, run, run.sizes, site, location, None, [value])
                break
        return run

    def largest_within(self, allowance: int) -> int:
        """The largest size whose real run needs at most `allowance` bytes for activations."""
        assert self.reference is not None
        return int(allowance * self.reference.size / max(self.reference.bytes, 1))

    def seconds_for(self, size: int) -> float:
        """Roughly how long a real run takes. The first run of a process also pays for loading kernels."""
        return min((run.seconds * max(size / run.size, 1) for run in self.real.values() if not run.raised), default=0.0)

    def can_afford(self, size: int) -> bool:
        """Whether a real run that is not strictly needed is small enough to be worth making."""
        if self.subject.is_meta:
            return False
        return size <= max(self.subject.example.size, 2) or size <= min(self.largest_within(2**26), 1025)


def standing_for(run: Run, sizes: SizeSet) -> Run:
    """Make a run, and its failure, speak for these sizes in the sweep at hand."""
    run.sizes = sizes
    if run.failure:
        run.failure = replace(run.failure, sizes=sizes)
    return run
