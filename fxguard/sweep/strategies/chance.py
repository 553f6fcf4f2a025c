"""For the strategy of rows: tell at which sizes a shuffled loader makes a mix that fails, such as one class alone."""

from __future__ import annotations

import contextlib
import math
import random

from ...contract.points import Points
from ...contract.records import Case
from ...inputs.loader.data import Data
from ...inputs.loader.samples import LoaderRaised
from ..ledger import Known
from ..runner import Runner

_LEAST_DRAWS = 8
_MOST_SHARE = 0.3  # of the batches of one size that can fail, if none of twice that size is seen to


def sizes_that_chance_fails(runner: Runner, known: Known, data: Data, first: int) -> Points | None:
    """Return the sizes at which a random batch is likely enough to fail.

    It draws batches of doubling sizes from `first` until none fails, and takes the chance to fall by one factor with
    each row. Returns None if all batches fail up to some size and none above it, which is the size's doing.
    """
    policy, size = runner.policy, first
    shares: dict[int, float] = {}
    while size < 2 * known.sizes.last and runner.can_run(Case(size)) and (seen := _failing_share(runner, data, size)):
        shares[size], size = seen, 2 * size
    shares = shares or {first: 1 / policy.drawn_batches}
    largest = max(shares)
    if shares[largest] == 1:
        return None
    shares[largest] = min(shares[largest], _MOST_SHARE)
    telling = {size: share for size, share in shares.items() if share < 1}
    # A share that rests on more failures is better known.
    per_row = sum(share * math.log(share) / size for size, share in telling.items()) / sum(telling.values())
    return known.at(known.sizes.up_to(max(int(math.log(policy.least_chance) / per_row), largest)))


def _failing_share(runner: Runner, data: Data, size: int) -> float:
    """Run random batches of one size, and return the share of them that fail."""
    policy, population, draws = runner.policy, data.order.population, random.Random(size)
    outcomes, cost = list[bool](), 0.0
    for count in range(policy.drawn_batches):
        if count >= _LEAST_DRAWS and cost > policy.varied_rows_cost:
            break
        samples = draws.sample(population, size) if size <= len(population) else draws.choices(population, k=size)
        with contextlib.suppress(LoaderRaised):  # the strategy of samples reports that
            cover = runner.trial(Case(size, samples=tuple(samples)))
            outcomes.append(cover.symptom is not None)
            cost += cover.trace.cost
    return sum(outcomes) / max(len(outcomes), 1)
