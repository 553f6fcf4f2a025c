"""Run the batches of a loader's own data that are most likely to fail, and tell the data's faults from the size's."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from ...contract.cover import Basis, Cover
from ...contract.points import Points
from ...contract.records import Case, Kind, Symptom, Trace
from ...core.shortcuts import Declined
from ...inputs.loader.data import Data, Pick
from ...inputs.loader.samples import LoaderRaised
from ...repair import Site
from ..entries import Entry, Part, Unknown
from ..ledger import Known, label
from ..runner import Runner
from .strategy import Strategy
from .trials import Trial, trials_of


def run_chosen_samples(runner: Runner, known: Known) -> Iterator[Entry]:
    """Report the samples that cannot be read, and run the extreme ones. One that does not finish hides no other."""
    data, policy = known.data, runner.policy
    if data is None or runner.program.is_meta:
        yield Declined("there is no loader, or the model has no values")
        return
    if data.time_ran_out:
        yield Unknown(known.points, f"time ran out for reading the data, after {data.share_read}; raise time_limit")
    for samples, error in data.broken:
        case = Case(known.sizes.last, samples=samples, note=f"sample {samples[0]} cannot be read", suspect=samples[0])
        yield loaders_failure(runner, case, known.points, error)
    seen: set[tuple[int, frozenset[Any], Points]] = set()
    budget = float(policy.picks_cost)
    for pick in itertools.chain(data.picks, _failing_further_picks(runner, known, data)):
        # Replicas share each batch, so the loader's own batches reach none of them whole.
        for trial in trials_of(runner, known, data, pick, may_be_whole=budget > 0 and known.batches.replicas == 1):
            if (chosen := (trial.case.size, frozenset(trial.case.samples or ()), trial.points)) not in seen:
                seen.add(chosen)
                yield Part(f"the run of sample {trial.case.suspect}", trial.points, _run(runner, known, data, trial))
                budget -= runner.real[trial.case].cost if trial.case in runner.real else 0
    if data.order.is_free and len(known.sizes) <= policy.few_sizes:
        yield from _collate_each_size(runner, known, data)


def _failing_further_picks(runner: Runner, known: Known, data: Data) -> Iterator[Pick]:
    """Run the further picks together, in batches of the example's size, and yield those of each that fails anew."""
    size, picks = runner.example.size, data.further_picks
    met = {None, label(runner.run(Case(size)))}
    for start in range(0, len(picks), size):
        group = picks[start : start + size]
        samples = (*(pick.suspects[0] for pick in group), *data.ordinary(size))[:size]
        try:
            outcome = label(runner.trial(Case(size, samples=samples)))
        except LoaderRaised as error:
            outcome = error.error_type
            yield from () if outcome in met else group
            met.add(outcome)
            continue
        if outcome not in met and all(label(cover) != outcome for cover in known.covers if cover.failing):
            yield from group


def _run(runner: Runner, known: Known, data: Data, trial: Trial) -> Iterator[Entry]:
    """Run one chosen batch. If it fails, find out whether its samples or its size are to blame, and yield that run."""
    case = trial.case
    try:
        cover = runner.run(case)
    except LoaderRaised as error:
        yield loaders_failure(runner, _blamed_for_collating(data, case), trial.points, error)
        return
    if not cover.symptom or not (points := _where_it_counts(runner, known, data, trial)):
        return
    plain = runner.run(Case(case.size))
    if label(cover) != label(plain):
        yield _blamed_on_one_sample(runner, data, cover).failing_at(points)
    elif _fails_alone(runner, data, cover):
        yield cover.failing_at(points)
    elif plain.case in points:
        yield plain  # a proof from shapes may have spoken for this size


def _where_it_counts(runner: Runner, known: Known, data: Data, trial: Trial) -> Points:
    """Return the points of a trial that has failed, less the larger sizes if its sample works in a full batch.

    A few samples stood in for many, and may have been all alike.
    """
    case, largest = trial.case, trial.points.last
    if case.size < largest.size and runner.can_run(largest):
        full = replace(case, size=largest.size, samples=(case.suspect, *data.ordinary(largest.size)[1:]))
        with contextlib.suppress(LoaderRaised):
            if not runner.run(full).symptom:
                return known.at(trial.points.sizes.up_to(case.size))
    return trial.points


def _blamed_on_one_sample(runner: Runner, data: Data, cover: Cover) -> Cover:
    """Return the run with the sample that fails it as its suspect, found by halving the batch.

    A loader's own batch was chosen for one sample, and may fail for another.
    """
    case, ordinary = cover.case, data.ordinary(cover.size)

    def fails_among_ordinary(part: tuple[Any, ...]) -> bool:
        return _fails_like(runner, cover, (*part, *ordinary[len(part) :]))

    part = case.samples or ()
    if set(part) <= {case.suspect, *ordinary}:
        return cover
    while len(part) > 1:
        halves = part[: len(part) // 2], part[len(part) // 2 :]
        part = next(filter(fails_among_ordinary, halves), ())
    if part:
        picks = *data.picks, *data.further_picks
        why = next((pick.why for pick in picks if pick.is_about(part[0])), f"sample {part[0]} shows it")
        case = replace(case, suspect=part[0], note=why)
    else:  # it takes several
        case = replace(case, note=f"the batch of {case.size} that holds sample {case.suspect} shows it")
    return replace(cover, trace=replace(cover.trace, case=case))


def _blamed_for_collating(data: Data, case: Case) -> Case:
    """Return the case with its oddest sample as the suspect. Picks come in the order of their oddness."""
    for index in case.samples or ():
        if index in data.misfits:
            return replace(case, suspect=index, note=data.misfits[index])
    odd = next((pick for pick in data.picks if not pick.is_whole and pick.suspects[0] in (case.samples or ())), None)
    return replace(case, suspect=odd.suspects[0], note=odd.why) if odd else case


def _fails_alone(runner: Runner, data: Data, cover: Cover) -> bool:
    """Whether the suspect fails so by itself, and some other sample does not. Ordinary batches may hold its like."""
    if not _fails_like(runner, cover, (cover.case.suspect,)):
        return False
    return not all(_fails_like(runner, cover, (index,)) for index in data.ordinary(runner.policy.small_batch))


def _fails_like(runner: Runner, cover: Cover, samples: tuple[Any, ...]) -> bool:
    """Whether a batch of these samples fails in the same way as the run."""
    try:
        return label(runner.run(Case(len(samples), samples=samples))) == label(cover)
    except LoaderRaised:
        return False


def _collate_each_size(runner: Runner, known: Known, data: Data) -> Iterator[Entry]:
    """Make a batch of each size without running it, since a collate function may fail where shapes prove the model."""
    for size in known.sizes:
        samples = data.ordinary(size)
        try:
            data.samples.batch(samples)
        except LoaderRaised as error:
            yield loaders_failure(runner, Case(size, samples=samples), known.at([size]), error)


def loaders_failure(runner: Runner, case: Case, points: Points, error: LoaderRaised) -> Cover:
    """Return a run with no calls that fails at these points, for a batch that the loader could not make."""
    program = runner.program
    location = error.location or program.origin or program.location()
    symptom = Symptom(Kind.LOADER, error.text, Site("", None), location, error_type=error.error_type)
    trace = Trace(case, program.training, real=True, error=symptom)
    return Cover(trace, points.none, Basis.RAN, symptom, fails_at=points)


STRATEGY = Strategy("the loader's chosen samples", run_chosen_samples)
