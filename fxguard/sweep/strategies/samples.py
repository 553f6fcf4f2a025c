"""Run the batches of a loader's own data that are most likely to fail, and tell the data's faults from the size's."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from ...contract.cover import Basis, Cover
from ...contract.records import Case, Kind, Symptom, Trace
from ...inputs.loader.data import Data, Pick
from ...inputs.loader.samples import LoaderRaised
from ...repair import Site
from ...sizes import SizeSet
from ..ledger import Ledger, label


class Trial(NamedTuple):
    case: Case
    sizes: SizeSet  # at which its failure counts


def run_picks(ledger: Ledger, data: Data, is_split: bool) -> list[Trial]:
    """Gives the trials of the longest and shortest samples, which state from an earlier batch may not fit.

    `is_split` says that replicas share each batch, so that the loader's own batches reach none of them whole.
    """
    ledger.other_data = "the loader's chosen samples"
    for samples, error in data.broken:
        case = Case(ledger.sizes.last, samples=samples, note=f"sample {samples[0]} cannot be read", suspect=samples[0])
        _enter_loaders_error(ledger, Trial(case, ledger.sizes), error)
    seen: set[tuple[int, frozenset[Any]]] = set()
    budget, lengths = float(ledger.policy.picks_cost), []
    for pick in data.picks:
        for trial in _trials(ledger, data, pick, may_be_whole=budget > 0 and not is_split):
            if (chosen := (trial.case.size, frozenset(trial.case.samples or ()))) not in seen:
                seen.add(chosen)
                budget -= _run(ledger, data, trial)
            lengths += [trial] if pick.is_about_length else []
    if data.order.is_free and len(ledger.sizes) <= ledger.policy.few_sizes:
        for size in ledger.sizes:
            _require_collating(ledger, data, size)
    ledger.other_data = ""
    if not is_split:
        _excuse_sizes_of_one_batch(ledger, data)
    return list(dict.fromkeys(lengths))  # one sample is often the longest in several tensors


def _trials(ledger: Ledger, data: Data, pick: Pick, may_be_whole: bool) -> Iterator[Trial]:
    sizes, suspect = ledger.sizes, pick.suspects[0]
    size = len(pick.batch)
    if size in sizes and may_be_whole and ledger.runner.can_run(size):
        yield Trial(Case(size, samples=tuple(pick.batch), note=pick.why, suspect=suspect), SizeSet([size]))
        return
    if pick.is_whole:
        return  # it is of interest only as a whole

    def among(others: Sequence[Any], size: int) -> Case:
        samples = (suspect, *[index for index in others if index != suspect], *others)[:size]
        return Case(size, samples=samples, note=pick.why, suspect=suspect)

    # It may land in the smallest batch. Chance may well fill that with such samples, but not a large one.
    is_small = not size and sizes.first <= ledger.policy.small_batch
    if is_small:
        others = pick.suspects if sizes.first <= len(pick.suspects) else data.ordinary(sizes.first)
        yield Trial(among(others, sizes.first), SizeSet([sizes.first]))
    rest = SizeSet([size]) if size in sizes else sizes.above(sizes.first) if is_small else sizes
    if rest:
        usual = min(ledger.example.size, rest.last)
        yield Trial(among(data.ordinary(usual), usual), rest)


def _run(ledger: Ledger, data: Data, trial: Trial) -> float:
    """Gives the cost."""
    runner, case = ledger.runner, trial.case
    try:
        cover = runner.run(case)
    except LoaderRaised as error:
        _enter_loaders_error(ledger, trial._replace(case=_blamed_for_collating(data, case)), error)
        return 0.0
    if not cover.symptom:
        return cover.trace.cost
    largest = trial.sizes.last
    if case.size < largest and runner.can_run(largest):  # a few samples stood in for many, and may be all alike
        full = replace(case, size=largest, samples=(case.suspect, *data.ordinary(largest)[1:]))
        with contextlib.suppress(LoaderRaised):
            trial = trial if runner.run(full).symptom else Trial(case, trial.sizes.up_to(case.size))
    if not trial.sizes:
        return cover.trace.cost
    plain = runner.run(Case(case.size))
    if label(cover) != label(plain):
        ledger.enter(_blamed(ledger, data, cover), (), fails_at=trial.sizes)
    elif _fails_alone(ledger, data, cover):
        ledger.enter(cover, (), fails_at=trial.sizes)
    elif case.size in trial.sizes:
        ledger.enter(plain)  # a proof from shapes may have spoken for this size
    return cover.trace.cost


def _blamed(ledger: Ledger, data: Data, cover: Cover) -> Cover:
    """A loader's own batch was chosen for one sample, and may fail for another. Halve it to find which."""
    case, ordinary = cover.case, data.ordinary(cover.size)

    def fails_among_ordinary(part: tuple[Any, ...]) -> bool:
        return _fails_like(ledger, cover, (*part, *ordinary[len(part) :]))

    part = case.samples or ()
    if set(part) <= {case.suspect, *ordinary}:
        return cover
    while len(part) > 1:
        halves = part[: len(part) // 2], part[len(part) // 2 :]
        part = next(filter(fails_among_ordinary, halves), ())
    if part:
        why = next((pick.why for pick in data.picks if pick.is_about(part[0])), f"sample {part[0]} shows it")
        case = replace(case, suspect=part[0], note=why)
    else:  # it takes several
        case = replace(case, note=f"the batch of {case.size} that holds sample {case.suspect} shows it")
    return replace(cover, trace=replace(cover.trace, case=case))


def _blamed_for_collating(data: Data, case: Case) -> Case:
    """Picks come in the order of their oddness."""
    odd = next((pick for pick in data.picks if not pick.is_whole and pick.suspects[0] in (case.samples or ())), None)
    return replace(case, suspect=odd.suspects[0], note=odd.why) if odd else case


def _fails_alone(ledger: Ledger, data: Data, cover: Cover) -> bool:
    """Whether the suspect fails so by itself, and some other sample does not. Ordinary batches may hold its like."""
    if not _fails_like(ledger, cover, (cover.case.suspect,)):
        return False
    return not all(_fails_like(ledger, cover, (index,)) for index in data.ordinary(ledger.policy.small_batch))


def _fails_like(ledger: Ledger, cover: Cover, samples: tuple[Any, ...]) -> bool:
    try:
        return label(ledger.runner.run(Case(len(samples), samples=samples))) == label(cover)
    except LoaderRaised:
        return False


def _require_collating(ledger: Ledger, data: Data, size: int) -> None:
    samples = data.ordinary(size)
    try:
        data.samples.batch(samples)
    except LoaderRaised as error:
        _enter_loaders_error(ledger, Trial(Case(size, samples=samples), SizeSet([size])), error)


def _enter_loaders_error(ledger: Ledger, trial: Trial, error: LoaderRaised) -> None:
    location = error.location or ledger.program.origin or ledger.program.location()
    symptom = Symptom(Kind.LOADER, error.text, Site("", None), location, error_type=error.error_type)
    trace = Trace(trial.case, ledger.program.training, real=True, error=symptom)
    ledger.enter(Cover(trace, SizeSet(), Basis.RAN, symptom), (), fails_at=trial.sizes)


def _excuse_sizes_of_one_batch(ledger: Ledger, data: Data) -> None:
    """A size that the loader yields just once, always with the same samples, works if that batch does."""
    if data.order.is_free or not isinstance(data.order.population, range) or ledger.sizes != data.order.sizes:
        return
    for size in ledger.sizes:
        is_once = [count for other, count in data.order.runs if other == size] == [1]
        batch = next((tuple(pick.batch) for pick in data.picks if len(pick.batch) == size), None)
        own = ledger.runner.real.get(Case(size, samples=batch)) if is_once and batch else None
        plain = ledger.runner.real.get(Case(size))
        if own and plain in ledger.by_trace and not ledger.runner.cover(own).symptom:
            ledger.by_trace[plain] = replace(ledger.by_trace[plain], fails_at=SizeSet())
