"""What a sweep has settled so far. Strategies read it as `Known`, and only the driver adds to it."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Iterator
from dataclasses import replace

from ..batches import Batches
from ..contract.cover import Basis, Cover, Failure
from ..contract.points import Points, union_of
from ..contract.records import Case, Trace
from ..inputs.loader.data import Data
from ..sizes import SizeSet
from .entries import Excuse, Fact, Hidden, Inferred, LaterFailure, NeedsRealRuns, Unknown
from .result import Sweep
from .runner import Runner


class Known:
    """The question that a sweep was asked, and the answers so far. Nothing here changes either."""

    def __init__(
        self, points: Points, runnable: Points, batches: Batches, data: Data | None, batch_sweep: Sweep | None
    ) -> None:
        self.points = points  # those to decide
        self.runnable = runnable  # those for which there are inputs; at a loader's others only shapes can speak
        self.batches, self.data = batches, data
        self.batch_sweep = batch_sweep  # on a grid with other axes, what was found at the example's lengths
        self.needs_real_runs = ""  # the reason, once a strategy has found one
        self._covers: dict[Trace, Cover] = {}
        self._left = points
        self._excused: dict[Trace, Points] = {}
        self._unknown: list[Unknown] = []
        self._hidden: list[Hidden] = []
        self._later: list[Failure] = []

    @property
    def sizes(self) -> SizeSet:
        """The batch sizes to decide."""
        return self.points.sizes

    def at(self, sizes: Iterable[int]) -> Points:
        """Return the points to decide that have one of these batch sizes."""
        return self.points.with_sizes(sizes)

    def point_of(self, cover: Cover) -> Points:
        """Return the one point at which a run was made, or none if that is not among those to decide."""
        return self.points.among([cover.case])

    def for_what_is_left(self, cover: Cover, points: Points, basis: Basis) -> Iterator[Cover]:
        """Yield a run as the cover of those of these points that are left, unless none is."""
        if left := points & self.left:
            yield cover.speaking_for(left, basis)

    @property
    def covers(self) -> list[Cover]:
        """In the order in which their runs were first entered."""
        return list(self._covers.values())

    @property
    def left(self) -> Points:
        """The points that no cover speaks for, and that are not excused."""
        return self._left

    @property
    def undecided(self) -> Points:
        return union_of(entry.points for entry in self._unknown)

    @property
    def failing(self) -> Points:
        """The points at which the symptom of some cover counts."""
        return union_of(cover.failing for cover in self._covers.values())

    @property
    def hidden(self) -> Points:
        """The points at which a `Hidden` failure has been entered."""
        return union_of(entry.points for entry in self._hidden)

    @property
    def has_later_failures(self) -> bool:
        return bool(self._later)

    @property
    def really_run(self) -> Points:
        """The points at which a real run on ordinary data has been entered."""
        return self.points.among(cover.case for cover in self._covers.values() if cover.real and cover.case.is_plain)

    @property
    def unverified(self) -> Points:
        """The points for which neither a real run nor a failure speaks. Shapes alone may have missed a fault there."""
        return self.points - union_of(cover.points for cover in self._covers.values() if cover.real or cover.symptom)

    @property
    def fails_for_some_rows_everywhere(self) -> bool:
        """Whether one choice of the example's rows fails at every size. Nothing more can be learnt in this round."""
        return any(cover.case.rows and cover.failing == self.points for cover in self._covers.values())


class Ledger(Known):
    """Entries only add up: none takes back a cover's points or an `Unknown`, and only an `Excuse` a failure."""

    def __init__(
        self, points: Points, runnable: Points, batches: Batches, data: Data | None, batch_sweep: Sweep | None
    ) -> None:
        super().__init__(points, runnable, batches, data, batch_sweep)
        self._inferred: list[Inferred] = []

    def add(self, entry: Fact) -> Fact | None:
        """Enter what a strategy has yielded. Returns it as it was entered, or None if it adds nothing."""
        match entry:
            case Cover():
                return self._add_cover(entry)
            case Unknown() | Inferred() if not entry.points:
                return None
            case Unknown():
                self._unknown.append(entry)
            case Inferred():
                self._inferred.append(entry)
            case Hidden():
                self._hidden.append(entry)
            case LaterFailure():
                self._later.append(entry.failure)
            case Excuse():
                self._add_excuse(entry)
            case NeedsRealRuns():
                self.needs_real_runs = entry.reason
            case _:
                raise TypeError(f"a strategy yielded {type(entry).__name__}, which is no entry")
        return entry

    def _add_cover(self, cover: Cover) -> Cover | None:
        """Enter a run, and join it to what was entered for the same run before."""
        cover = cover.speaking_for(self.points & cover.points)
        self._left -= cover.points
        if cover.inferred:
            self._inferred.append(Inferred(cover.points - self.point_of(cover)))
        before = self._covers.get(cover.trace)
        joined = _joined(before, cover) if before else cover
        self._covers[cover.trace] = self._less_its_excuses(joined)
        is_known = before and (before.points, before.failing) == (joined.points, joined.failing)
        return None if is_known else cover

    def _add_excuse(self, excuse: Excuse) -> None:
        self._excused[excuse.trace] = excuse.points | self._excused.get(excuse.trace, self.points.none)
        self._covers[excuse.trace] = self._less_its_excuses(self._covers[excuse.trace])
        if excuse.trace.case.is_plain:
            self._left -= excuse.points

    def _less_its_excuses(self, cover: Cover) -> Cover:
        excused = self._excused.get(cover.trace)
        return replace(cover, fails_at=cover.failing - excused) if excused else cover

    def close(self, runner: Runner) -> Sweep:
        """Return the sweep's result. A point that nothing was entered for is undecided."""
        forgotten = (self.left & self.runnable) - self.undecided - self.failing
        undecided = [*self._unknown, Unknown(forgotten, "no strategy could decide them")]
        ran, failures = self._ran(runner), self._failures()
        inferred = union_of(entry.points for entry in self._inferred) - ran - self.left
        inferred |= union_of(failure.points for failure in failures if failure.inferred)
        inferred |= union_of(entry.points for entry in self._inferred if entry.despite_runs)
        no_run = Trace(Case(runner.example.size), runner.program.training, real=False)
        return Sweep(
            runner=runner,
            points=self.points,
            runnable=self.runnable,
            covers=tuple(self.covers) or (Cover(no_run, self.points.none, Basis.PROVEN),),
            failures=tuple(failures),
            later_failures=tuple(self._later),
            undecided=tuple(entry for entry in undecided if entry.points),
            ran=ran,
            inferred=inferred,
            excused=union_of(points for trace, points in self._excused.items() if trace.case.is_plain),
            left_out=self.left - self.runnable,
        )

    def _ran(self, runner: Runner) -> Points:
        """Return the points that were really run. On a grid most such runs only confirm a class, and have no cover."""
        if self.points.has_other_axes:
            return self.points.among(case for case in runner.real if case.is_plain)
        return self.really_run

    def _failures(self) -> list[Failure]:
        failures = [cover.failure for cover in self.covers if cover.failure and cover.failing]
        really_run = self.really_run
        for entry in self._hidden:
            points = entry.points if entry.despite_runs else entry.points - really_run
            if points and entry.trace in self._covers:
                failures.append(self._covers[entry.trace].failure_of(entry.symptom, points, entry.inferred))
        return failures


def _joined(before: Cover, after: Cover) -> Cover:
    """Return one cover for two of the same run, with the points and failures of both and the weaker basis."""
    counts_elsewhere = before.fails_at is not None or after.fails_at is not None
    return replace(
        after,
        points=before.points | after.points,
        basis=max(before.basis, after.basis, key=list(Basis).index),
        fails_at=before.failing | after.failing if counts_elsewhere else None,
        shapes=after.shapes or before.shapes,
    )


def label(cover: Cover) -> Hashable:
    """Return what tells a run's failure from other failures, or None if the run works."""
    symptom = cover.symptom
    return symptom and (symptom.kind, symptom.location, symptom.site.module)
