"""Decide every size in one mode: by symbolic runs where the model allows, and otherwise by probing."""

from __future__ import annotations

import contextlib
import itertools
import re
from collections.abc import Hashable, Iterator
from typing import Any

import numpy as np
import torch

from ..batches import Batches
from ..contract.records import Case, Failure, Run
from ..core import tree
from ..core.formula import Dim, evaluate, fit
from ..run.machine import OutOfMemory, watching
from ..run.recorder import NeedsData
from ..sizes import SizeSet, union
from .runner import Runner, standing_for
from .study import Study
from .survey import UNKNOWN, Clock, Effort, survey

_MOST_CLASSES = 16
_MOST_CALLS_KEPT = 100_000
_NO_CPU_KERNEL = re.compile(r"cuda|gpu|cpu", re.IGNORECASE)


class Rejected(Exception):
    """The model does not run on the example in this mode."""

    def __init__(self, failure: Failure) -> None:
        self.failure = failure


class _Disagreement(Exception):
    """A real run contradicted the shapes, so only real runs can be trusted."""


def sweep(runner: Runner, batches: Batches, target: str, seconds: float, required: bool) -> Study:
    """Raises Rejected if the model fails on the example, or unless the mode is `required`, at all small sizes too."""
    return _Sweep(Study(runner, batches, target, Clock(seconds), seconds), required).run()


class _Sweep:
    def __init__(self, study: Study, required: bool) -> None:
        self.study, self.runner, self.required = study, study.runner, required
        self.example, self.sizes = self.runner.subject.example, study.sizes
        self.runs: dict[Run, None] = {}

    def run(self) -> Study:
        study = self.study
        try:
            with watching():
                self.decide()
        except NeedsData as reason:  # a model on the meta device
            if not self.runs and reason.run:
                self.runs[standing_for(reason.run, SizeSet())] = None
            self.give_up(f"the model has no data on the meta device, and {reason}")
        except OutOfMemory as error:
            self.give_up(f"a run that the others depend on ran out of memory ({error}); pass a smaller example")
        study.runs = list(self.runs) or [Run(Case(self.example.size), study.training, real=False)]
        study.failures = [run.failure for run in study.runs if run.failure and run.failure.sizes]
        with study.undecided_if_memory_runs_out("probing a kernel"):
            for found in self.runner.kernels.judge(study.runs, study.clock):
                if isinstance(found, Failure):
                    study.failures.append(found)
                else:
                    study.undecided.append(found)
        return study

    def decide(self) -> None:
        if self.anchor():
            self.vary_rows()
            if not any(run.case.rows and run.failure and run.failure.sizes for run in self.runs):
                self.cover()
                self.vary_seed()

    def at(self, size: int, thorough: bool = False, brief: bool = False) -> Run:
        run = standing_for(self.runner.run(Case(size), thorough, brief), self.sizes & [size])
        run.inferred = False
        self.runs[run] = None
        return run

    def decided(self) -> SizeSet:
        return union(run.sizes for run in self.runs)

    def give_up(self, reason: str) -> None:
        self.study.undecided.append((self.sizes - self.decided(), reason))

    def anchor(self) -> bool:
        """Run the example, one row, and enough other sizes to tell what follows the batch."""
        runner, size = self.runner, self.example.size
        first = self.at(size, thorough=True, brief=size > 1 and 1 in self.sizes)
        if first.skipped_backward and _fails_in_backward(runner.run(Case(1))):
            del runner.real[first.case], self.runs[first]  # the example must show whether that is down to the size
            first = self.at(size, thorough=True)
        if first.failure and self.lacks_kernel(first.failure):
            self.give_up_on_kernel(first, first.failure)
            return False
        working = first
        if first.failure and first.raised:
            others = (self.at(n, thorough=True) for n in (2, 4, 1) if n != size and not self.required)
            working = next((run for run in others if not run.raised), first)
            if working is first:
                raise Rejected(first.failure)
        second = self.at(2, thorough=True) if working.size == 1 else working
        runner.reference = working if second.raised else second
        for run in self.runs:
            standing_for(runner.judge(run, runner.subject), run.sizes)
        self.learn_kernels(runner.reference)
        if 1 in self.sizes and self.at(1).failure and 2 in self.sizes:
            self.at(2)
        return True

    def learn_kernels(self, first: Run) -> None:
        n = first.size
        for size in dict.fromkeys((2 * n if n <= 4 else n // 2, n + 1, n - 1, n // 2, 2 * n, 1)):
            if size and any(c.sample and not self.runner.kernels.of(c) for c in first.calls):
                with contextlib.suppress(OutOfMemory):  # a smaller size serves as well
                    other = self.at(size, thorough=True)
                    self.runner.kernels.learn(first, other)
                    if not other.raised:
                        break
        for call in (call for run in self.runs for call in run.calls):
            call.sample = None

    def lacks_kernel(self, failure: Failure) -> bool:
        """Whether the example failed only because a kernel has no implementation for this machine."""
        kernel = (failure.call and failure.call.is_kernel) or failure.run.extension
        missing = _NO_CPU_KERNEL.search(failure.message) or failure.message.startswith("NotImplementedError")
        return bool(kernel and missing and self.study.device == "cpu")

    def give_up_on_kernel(self, first: Run, failure: Failure) -> None:
        others = [self.at(first.size + n) for n in (1, 2)]
        _generalise(first, others)
        for run in self.runs:
            standing_for(run, SizeSet())
        name = failure.call.name if failure.call else first.extension
        self.give_up(f"{name} cannot run on this machine ({failure.message}); check where it can")
        first.sizes, first.inferred = self.sizes, True

    def vary_rows(self) -> None:
        """Fill a batch with each row of the example, and then with one row of one kind among rows of another."""
        example, reference = self.example, self.runner.reference
        assert reference is not None
        discrete = any(
            not t.is_floating_point() or torch.equal(t, t.round())
            for t in tree.tensors(example.inputs)
            if not t.is_meta
        )
        masks = any(value.dtype == torch.bool for call in reference.calls for value in call.outputs)
        worthwhile = reference.reads or ((discrete or masks) and reference.bytes < 2**24)
        if example.size < 2 or not example.regular or not reference.real or not worthwhile:
            return
        size = 4 if example.size > 4 and not self.at(4).failure else example.size
        baseline = self.at(size)
        allowance = Clock(self.study.clock.left / 5)
        kinds: dict[Hashable, int] = {}

        def cases() -> Iterator[tuple[int, ...]]:
            yield from ((row,) * size for row in range(example.size))
            yield from ((a,) + (b,) * (size - 1) for a, b in itertools.permutations(list(kinds.values())[:5], 2))

        tried = []
        for rows in cases():
            run = self.runner.run(Case(size, rows))
            tried.append(standing_for(run, SizeSet()))
            if len(set(rows)) == 1:
                kinds.setdefault(_behaviour(run), rows[0])
            allowance.left -= run.seconds
            self.study.clock.left -= run.seconds
            if allowance.left <= 0:
                break
        seen = set()
        for run in tried:  # keep one run of each behaviour
            if run.failure and (not baseline.failure or any(not other.failure for other in tried)):
                run.failure.sizes = self.sizes
            if _behaviour(run) not in seen:
                seen.add(_behaviour(run))
                self.runs[run] = None

    def vary_seed(self) -> None:
        """Where a random number steers the code, as in LayerDrop, draw again until no new path turns up."""
        reference = self.runner.reference
        assert reference is not None
        steered = (
            (not c.inputs and "rand" in c.name) or c.name == "uniform_"
            for r in reference.reads[:64]
            for c in r.ancestors()[:4]
        )
        if not reference.real or not (reference.drew_in_python or any(steered)):
            return
        sites, quiet = {call.site for call in reference.calls}, 0
        for seed in range(1, 33):
            runs = [
                self.runner.run(Case(size, seed=seed))
                for size in {reference.size, self.sizes.first}
                if self.runner.can_afford(size)
            ]
            self.runs.update({standing_for(run, self.sizes & [run.size]): None for run in runs})
            new = {call.site for run in runs for call in run.calls} - sites
            sites, quiet = sites | new, 0 if new else quiet + 1
            if quiet >= (6 if sum(run.seconds for run in runs) < 0.5 else 2):
                return

    def cover(self) -> None:
        fakeable = not any(run.needs_data for run in self.runs) and not self.example.lists
        if fakeable and self.example.can_be_symbolic and not self.runner.has_many_classes:
            try:
                if self.cover_symbolically():
                    return
            except (NeedsData, _Disagreement):
                if self.runner.subject.is_meta:
                    raise
                fakeable = False
            self.runs = {run: None for run in self.runs if run.real or run in self.runner.concrete.values()}
        self.cover_by_probing(fakeable and (self.example.regular or self.runner.subject.is_meta))

    def cover_symbolically(self) -> bool:
        """Split the sizes into classes that take the same path. Returns False if there are too many."""
        left, classes = self.sizes.above(1), list[Run]()
        hint, pinned = max(self.example.size, 2), 0
        while True:
            run = self.runner.run_symbolic(hint, self.sizes.above(1) | range(hint, hint + 3))
            standing_for(run, run.valid_for & left)
            if hint not in run.valid_for:
                raise _Disagreement
            classes.append(run)
            left -= run.sizes
            pinned += len(run.valid_for) == 1
            if not left - self.decided():
                break
            # Each class is longer than the last where the code loops over pieces of the batch.
            growing = len({len(run.calls) for run in classes if not run.failure}) > 3
            slow = len(classes) > 3 and sum(run.seconds for run in classes) > max(self.study.seconds / 4, 5)
            if pinned > 3 or growing or slow or len(classes) == _MOST_CLASSES:
                self.runner.has_many_classes = True
                return False
            left -= self.decided()
            hint = left.first  # never a large one first: the code may loop over its rows
        for size in self.worth_running(classes):
            with contextlib.suppress(OutOfMemory):  # the shapes speak for it, as for any size that is too large to run
                self.at(size)
        for run in classes:
            for other in self.runs:
                if other.size in run.valid_for and not other.case.rows and not self.agrees(run, other):
                    raise _Disagreement
        # A real run that raised in a kernel has not seen the kernels after it.
        seen = union(
            run.sizes for run in self.runs if not (run.failure and run.failure.call and run.failure.call.is_kernel)
        )
        self.runs.update({standing_for(run, (run.valid_for & self.sizes) - seen): None for run in classes})
        return True

    def agrees(self, symbolic: Run, real: Run) -> bool:
        if real.failure and real.failure.call and self.runner.kernels.of(real.failure.call):
            return True  # kernels are judged apart
        if (
            real.failure
            and not symbolic.failure
            and any(c.is_kernel for c in real.calls)
            and real.failure.kind != "non-finite"
        ):
            kernels = [(k, k.rows_in(c) or 1) for c in real.calls if (k := self.study.kernel(c)) and k.axes]
            return any(kernel.probe(rows)[0] not in (None, UNKNOWN) for kernel, rows in kernels)
        return bool(symbolic.failure) == bool(real.failure)

    def worth_running(self, classes: list[Run]) -> Iterator[int]:
        """Sizes to run for real: the first of each class, those with an inner axis of one, and a few cheap ones."""
        afford = self.runner.can_afford if not self.runner.subject.is_meta else lambda _: False
        yield from (
            run.sizes.first
            for run in classes
            if run.sizes and (run.failure or len(classes) > 1) and afford(run.sizes.first)
        )
        for run in classes:
            small = run.sizes.up_to(1025).array()
            lengths = {n.formula for call in run.calls for v in call.outputs for n in v.shape if isinstance(n, Dim)}
            divisors = [c.args[-1] for c in run.calls if "div" in c.name and isinstance(c.args[-1], Dim)]
            lengths.update(abs(n.formula) + 1 for n in divisors)
            for formula in lengths if len(small) else ():
                for size in small[np.broadcast_to(evaluate(formula, small) <= 1, small.shape)][:2].tolist():
                    if afford(size) or size <= 4:
                        yield size
        spent = 0.0
        for size in (2, 3, 4, 5, 6, 7, 8, 9, 16, 17):
            spent += self.runner.seconds_for(size)
            if spent < 0.1 and size in self.sizes and afford(size):
                yield size
        # Sums that overflow show in values alone.
        if afford(self.sizes.last) and self.runner.seconds_for(self.sizes.last) < 2:
            yield self.sizes.last

    def cover_by_probing(self, fakeable: bool) -> None:
        runner, clock = self.runner, self.study.clock
        real_up_to = max(
            self.example.size, min(runner.largest_within(2**32), 257), min(runner.largest_within(2**28), 4097)
        )
        if len(self.sizes) <= 8:
            real_up_to = max(real_up_to, runner.largest_within(2**30))
        probed: dict[int, Run] = {run.size: run for run in self.runs if not run.case.rows}
        kept = 0

        def probe(size: int) -> tuple[Hashable, float]:
            nonlocal fakeable, kept
            run, free = probed.get(size), size in probed
            # Fake tensors save memory and arithmetic, but cost more for each call.
            if run is None and fakeable and not runner.can_afford(size):
                try:
                    run = standing_for(runner.run_without_data(size), self.sizes & [size])
                    self.runs[run] = None
                except NeedsData:
                    fakeable = False
            if run is None and (size > real_up_to or runner.subject.is_meta):
                return UNKNOWN, 0.0
            try:
                probed[size] = run = run or self.at(size)
            except OutOfMemory:
                return UNKNOWN, 0.0
            kept += len(run.calls)
            if kept > _MOST_CALLS_KEPT and not run.failure and not free and size > 16:
                run.calls, run.reads = [], []
            return _label(run), 0.0 if free else run.seconds

        # A model that takes a list handles one sample at a time in Python; there is no large batch for it to meet.
        enough = 3 if self.example.lists else 65
        effort = Effort(self.sizes.last if fakeable else real_up_to, enough, clock.left / 10, clock.left)
        pattern = survey(self.sizes, probe, clock, effort)
        usual = {call.site for call in runner.reference.calls} if runner.reference else set()
        late = [
            n
            for n, run in probed.items()
            if run.real and not run.raised and any(c.is_kernel and c.site not in usual for c in run.calls)
        ]
        if len(late) > 1:  # a kernel that only some sizes call
            with self.study.undecided_if_memory_runs_out("probing a kernel"):
                runner.kernels.learn(*(runner.subject.run(Case(size), thorough=True) for size in sorted(late)[:2]))
        left = self.sizes - self.decided()
        for label in set(pattern.probes.values()) - {UNKNOWN}:
            alike = [run for _, run in sorted(probed.items()) if _label(run) == label and run.calls]
            if sizes := pattern.labelled(label, left):
                speaker = alike[-1] if alike else probed[next(n for n, x in pattern.probes.items() if x == label)]
                _generalise(speaker, [run for run in alike[:-1] if run.size > 1 or len(alike) < 3])
                standing_for(speaker, speaker.sizes | sizes).inferred = True
        self.give_up("only size-by-size runs can tell, and they ran out of time or memory; raise time_limit")


def _fails_in_backward(run: Run) -> bool:
    return bool(run.non_finite or (run.failure and run.output is not None and run.raised))


def _label(run: Run) -> Hashable:
    return run.failure and (run.failure.kind, run.failure.location, run.failure.site.module)


def _behaviour(run: Run) -> Any:
    """What the data made the model do."""
    choices = tuple((c.result is True, *(min(v.shape[0], 2) for v in c.outputs if v.rank)) for c in run.reads)
    return _label(run), choices, tuple(type(leaf) for _, leaf in tree.leaves(run.output))


def _generalise(run: Run, others: list[Run]) -> None:
    """Give the run's lengths formulas, where they lie on a line through the same lengths in other runs."""
    for call in run.calls if others else ():
        twins = [twin for other in others[-4:] if (twin := other.by_key.get(call.key))]
        for position, value in enumerate(call.inputs + call.outputs):
            same = [(t.run.size, vs[position]) for t in twins if position < len(vs := t.inputs + t.outputs)]
            same = [(size, v) for size, v in [*same, (run.size, value)] if v.rank == value.rank]
            if len({v.shape for _, v in same}) > 1:
                lines = [fit([(size, int(v.shape[axis])) for size, v in same]) for axis in range(value.rank)]
                value.shape = tuple(
                    Dim(n, line) if line is not None and line.free_symbols else int(n)
                    for n, line in zip(value.shape, lines, strict=True)
                )
