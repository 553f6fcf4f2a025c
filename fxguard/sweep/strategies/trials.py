"""Choose the batches in which a loader's extreme samples are run, and the sizes that each such run speaks for."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from ...contract.points import Points
from ...contract.records import Case
from ...inputs.loader.data import Data, Pick
from ..ledger import Known
from ..runner import Runner


class Trial(NamedTuple):
    case: Case
    points: Points  # at which its failure counts


def trials_of(runner: Runner, known: Known, data: Data, pick: Pick, may_be_whole: bool) -> Iterator[Trial]:
    """Yield the batches for one pick: the loader's own if it `may_be_whole` and fits, or else small ones of ours."""
    sizes, suspect, own_size = known.sizes, pick.suspects[0], len(pick.batch)
    if own_size in sizes and may_be_whole and runner.can_run(Case(own_size)):
        yield Trial(Case(own_size, samples=tuple(pick.batch), note=pick.why, suspect=suspect), known.at([own_size]))
        return
    if pick.is_whole:
        return  # it is of interest only as a whole

    def among(others: Sequence[Any], size: int) -> Case:
        samples = (suspect, *[index for index in others if index != suspect], *others)[:size]
        return Case(size, samples=samples, note=pick.why, suspect=suspect)

    rest = known.at([own_size]) if own_size in sizes else known.points
    if not own_size and sizes.first <= runner.policy.small_batch:
        # It may land in the smallest batch. Chance may well fill that with such samples, but not a large one.
        others = pick.suspects if sizes.first <= len(pick.suspects) else data.ordinary(sizes.first)
        yield Trial(among(others, sizes.first), known.at([sizes.first]))
        rest = known.at(sizes.above(sizes.first))
    if rest:
        usual = min(runner.example.size, rest.sizes.last)
        yield Trial(among(data.ordinary(usual), usual), rest)


def trials_of_lengths(runner: Runner, known: Known) -> list[Trial]:
    """Return the trials of the longest and the shortest samples that have been run, and have worked."""
    data = known.data
    if data is None:
        return []
    found = []
    for pick in (pick for pick in data.picks if pick.is_about_length):
        for may_be_whole in (True, False):
            trials = [each for each in trials_of(runner, known, data, pick, may_be_whole) if each.case in runner.real]
            found += [trial for trial in trials if not runner.run(trial.case).symptom]
            if trials:
                break
    return list(dict.fromkeys(found))  # one sample is often the longest in several tensors
