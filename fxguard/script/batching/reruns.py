"""Run a script that has reached its end again, with some of its evaluations computed and made in another way."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Collection
from dataclasses import replace

from ..attempt import Attempt
from ..orders import Orders
from .figures_in_text import figures_of
from .records import Cuts, Evaluation, PassKey, Recut

_GPU_SPEED = 50  # against one CPU core, at the least


class Reruns:
    def __init__(self, first: Attempt, orders: Orders, make: Callable[[Orders], Attempt]) -> None:
        """`first` was made with these orders."""
        self.first, self.orders, self._make = first, orders, make
        self.accounts = first.last_job
        self._made: dict[Recut, Attempt] = {}
        self.is_whole = not any(account.skipped.work for account in self.accounts)

    def with_figures(self) -> dict[str, Evaluation]:
        """Return, for each lane, an evaluation after which figures are printed.

        The last has the best weights. But where training is replayed all have the same, and the first comes soonest.
        """
        found: dict[str, Evaluation] = {}
        for account in self.accounts:
            for printed in account.batching.printed:
                evaluation, name = account.batching.evaluations.get(printed.after), printed.after[0]
                if evaluation and (self.is_whole or name not in found):
                    found[name] = evaluation
        return found

    def can_afford(self, evaluations: Collection[Evaluation]) -> bool:
        budgets, is_on_a_gpu = self.orders.budgets, any("cuda" in account.devices for account in self.accounts)
        work = sum(each.work for each in evaluations) * len(self.accounts) / (_GPU_SPEED if is_on_a_gpu else 1)
        return work <= budgets.recut_work and all(
            each.steps.start <= budgets.steps_before_a_recut for each in evaluations
        )

    def has_time_for(self, attempts: int) -> bool:
        return self.first.seconds * (attempts + 0.5) <= self.orders.deadline - time.time()

    def make(self, evaluations: Collection[Evaluation], cuts: Cuts) -> Attempt:
        """No model is checked again, and no sample is read that replay can do without."""
        keys = frozenset(each.key for each in evaluations)
        recut = Recut(keys, cuts, frozenset(each.key for each in evaluations if each.cuts_repeats))
        if recut not in self._made:
            self._made[recut] = self._make(self._orders_for(recut))
        return self._made[recut]

    def _orders_for(self, recut: Recut) -> Orders:
        budgets = replace(
            self.orders.budgets, checks=0, update_work=0, read_bytes=0, read_whole_bytes=0, revisit_bytes=0
        )
        budgets = replace(budgets, free_work=math.inf) if self.is_whole else budgets
        own = [(each.rank, each.batching.evaluations.get(key)) for each in self.accounts for key in recut.passes]
        computed = tuple((rank, evaluation.steps) for rank, evaluation in own if evaluation)
        return replace(self.orders, recut=recut, budgets=budgets, computed=computed, traced=frozenset())


def why_not_comparable(key: PassKey, usual: Attempt, other: Attempt) -> str:
    if not any(place.after == key for place in figures_of(other)):
        line = other.stop.plain.location if other.stop and other.stop.plain else "the script"
        return "time ran out" if other.status is None else f"{line} does not take other batch sizes"
    sums = [
        [each.batching.weights[key] for each in made.accounts if key in each.batching.weights]
        for made in (usual, other)
    ]
    if all(sums) and not math.isclose(sum(sums[0]), sum(sums[1]), rel_tol=1e-6):
        return "the weights differ from one run to the next"
    return ""
