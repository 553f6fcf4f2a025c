"""Run the script again with its evaluations cut in other places, and report a printed figure that changes.

A script with nothing replayed takes one more attempt, if no figure changes. Otherwise the usual cuts are run in the
same way, and once more with other random numbers, to leave out the figures that change by themselves.
"""

from __future__ import annotations

import math
import re
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple

from ...core.location import Location
from ...report.words import listed
from ..account import Account
from ..attempt import Attempt
from ..orders import Orders
from . import findings, source
from .records import Cuts, Evaluation, PassKey, Printed, Recut

if TYPE_CHECKING:
    from ...report.model import Finding

LEAST_CHANGE = 0.01
_LEAST_DIFFERENCE = 1e-6  # between figures that are zero but for rounding
_GPU_SPEED = 50  # against one CPU core, at the least
_ATTEMPTS, _MOST_NAMED = 3, 4
_NUMBER = re.compile(r"(?<![\w.])-?(?:\d+\.\d*|\.\d+|\d+)(?:e[-+]?\d+)?")
_OF_THE_MACHINE = re.compile(
    r"\d+:\d\d(:\d\d)?([.,]\d+)?|[\d.]+ ?(m?s|secs?|seconds|min|h|[KMG]i?B|\w*/s)\b"
    r"|\b\w*(time|elapsed|took|eta|speed|throughput|fps|latency|mem)\w*\W*[\d.]+",
    re.IGNORECASE,
)
_COLOUR = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")
_SUMMING = "add up sums and counts over all batches, and divide once"
_MASKING = "; and keep the padding out of the model and the figure, with a mask"


class Comparison(NamedTuple):
    findings: Sequence[Finding] = ()
    scope: str = ""


class _Place(NamedTuple):
    """One number of one line."""

    after: PassKey
    line: Location
    words: str  # of that line, without its numbers
    occurrence: int
    position: int


class _Figure(NamedTuple):
    text: str
    printed: Printed

    @property
    def value(self) -> float:
        return float(self.text)

    @property
    def last_digit(self) -> float:
        digits, _, exponent = self.text.partition("e")
        return 10.0 ** (int(exponent or 0) - len(digits.partition(".")[2]))


class _Change(NamedTuple):
    place: _Place
    old: _Figure
    new: _Figure


def compare(first: Attempt, orders: Orders, make: Callable[[Orders], Attempt]) -> Comparison:
    """`first` has reached the script's end with these orders."""
    accounts = first.ranks or first.working[-1:]
    is_whole = not any(account.skipped.work for account in accounts)
    chosen, left_out = _choose(accounts, orders, is_whole)
    if chosen and first.seconds * (_ATTEMPTS + 0.5) > orders.deadline - time.time():
        chosen, left_out = {}, {**left_out, **{name: "too little time was left" for name, _ in chosen}}
    if not chosen:
        return Comparison(scope=_scope([], left_out))

    def attempt(cuts: Cuts) -> Attempt:
        trimmed = frozenset(key for key, evaluation in chosen.items() if evaluation.cuts_repeats)
        return make(_orders_for(orders, accounts, Recut(frozenset(chosen), cuts, trimmed), is_whole))

    other = attempt(Cuts.OTHER)
    usual = first if is_whole and not any(_changes(first, other, chosen)) else attempt(Cuts.USUAL)
    for key in list(chosen):
        if reason := _why_not_comparable(key, usual, other):
            left_out[key[0]] = reason
            del chosen[key]
    changes = list(_changes(usual, other, chosen))
    if changes:
        steady = _steady(usual, attempt(Cuts.USUAL_WITH_OTHER_DRAWS))
        changes = [change for change in changes if change.place in steady]
    changes.sort(key=lambda change: _share(change.old, change.new))
    worst = {_blamed(chosen[change.place.after]): change for change in changes}
    found = [_finding(chosen[place.after], old, new) for place, old, new in worst.values()]
    return Comparison(found, _scope([name for name, _ in chosen], left_out))


def _choose(
    accounts: Sequence[Account], orders: Orders, is_whole: bool
) -> tuple[dict[PassKey, Evaluation], dict[str, str]]:
    """Return a pass of each lane that is followed by figures, and why the other lanes are left out.

    The last has the best weights. But where training is replayed all have the same, and the first comes soonest.
    """
    candidates: dict[str, Evaluation] = {}
    for account in accounts:
        for printed in account.batching.printed if findings.FIGURE in account.explanations else ():
            evaluation = account.batching.evaluations.get(printed.after)
            if evaluation and evaluation.work and (is_whole or printed.after[0] not in candidates):
                candidates[printed.after[0]] = evaluation
    is_on_a_gpu = any("cuda" in account.devices for account in accounts)
    budget = orders.budgets.recut_work * (_GPU_SPEED if is_on_a_gpu else 1) / max(len(accounts), 1)
    chosen, left_out = {}, {}
    for name, evaluation in candidates.items():
        is_too_long = evaluation.work > budget or evaluation.steps.start > orders.budgets.steps_before_a_recut
        if evaluation.obstacle or is_too_long:
            left_out[name] = evaluation.obstacle or "that would take too long here"
        else:
            chosen[evaluation.key], budget = evaluation, budget - evaluation.work
    return chosen, left_out


def _orders_for(orders: Orders, accounts: Sequence[Account], recut: Recut, is_whole: bool) -> Orders:
    """No model is checked again, and no sample is read that replay can do without."""
    budgets = replace(orders.budgets, checks=0, read_bytes=0, read_whole_bytes=0, revisit_bytes=0, update_work=0)
    evaluations = [(each.rank, each.batching.evaluations.get(key)) for each in accounts for key in recut.passes]
    computed = tuple((rank, evaluation.steps) for rank, evaluation in evaluations if evaluation)
    budgets = replace(budgets, free_work=math.inf) if is_whole else budgets
    return replace(orders, recut=recut, budgets=budgets, computed=computed, traced=frozenset())


def _why_not_comparable(key: PassKey, usual: Attempt, other: Attempt) -> str:
    if not any(place.after == key for place in _figures(other)):
        return "time ran out" if other.status is None else "the script does not take other cuts"
    sums = [
        [each.batching.weights[key] for each in made.accounts if key in each.batching.weights]
        for made in (usual, other)
    ]
    if all(sums) and not math.isclose(sum(sums[0]), sum(sums[1]), rel_tol=1e-6):
        return "the weights differ from one run to the next"
    return ""


def _figures(attempt: Attempt) -> dict[_Place, _Figure]:
    found: dict[_Place, _Figure] = {}
    for account in attempt.ranks or attempt.working[-1:]:
        for printed in account.batching.printed:
            text = _OF_THE_MACHINE.sub("", _COLOUR.sub("", printed.text))
            place = _Place(printed.after, printed.line, "".join(_NUMBER.sub("#", text).split()), 0, 0)
            while place in found:
                place = place._replace(occurrence=place.occurrence + 1)
            for position, number in enumerate(_NUMBER.findall(text)):
                found[place._replace(position=position)] = _Figure(number, printed)
    return found


def _changes(usual: Attempt, other: Attempt, passes: dict[PassKey, Evaluation]) -> Iterator[_Change]:
    after = _figures(other)
    for place, old in _figures(usual).items():
        if place.after in passes and place in after:
            difference = abs(after[place].value - old.value)
            is_shown = difference > max(1.5 * min(old.last_digit, after[place].last_digit), _LEAST_DIFFERENCE)
            if is_shown and _share(old, after[place]) >= LEAST_CHANGE:
                yield _Change(place, old, after[place])


def _share(old: _Figure, new: _Figure) -> float:
    return abs(new.value - old.value) / max(abs(old.value), abs(new.value))


def _steady(usual: Attempt, again: Attempt) -> set[_Place]:
    second = _figures(again)
    figures = [(place, figure) for place, figure in _figures(usual).items() if place in second]
    return {place for place, figure in figures if math.isclose(figure.value, second[place].value, rel_tol=1e-5)}


def _blamed(evaluation: Evaluation) -> Location:
    return evaluation.norm_in_training or source.adding_up(evaluation.loop)


def _finding(evaluation: Evaluation, old: _Figure, new: _Figure) -> Finding:
    share = _share(old, new)
    message = (
        f"A figure goes from {old.text} to {new.text} ({share:.1%}) when the same samples are cut into other batches"
    )
    suggestion = _SUMMING + _MASKING * evaluation.is_padded
    if evaluation.norm_in_training:
        suggestion = (
            "BatchNorm is in training mode here: call model.eval() before this pass, and model.train() after it"
        )
    fields = {"surfaces": old.printed.line, "suggestion": suggestion}
    return findings.warning(findings.FIGURE, _blamed(evaluation), message, evaluation.moment, **fields)


def _scope(compared: list[str], left_out: dict[str, str]) -> str:
    sentences = [f"Compared the figures of {listed(compared, _MOST_NAMED)} under other cuts."] if compared else []
    for reason in dict.fromkeys(left_out.values()):
        names = [name for name in left_out if left_out[name] == reason]
        sentences.append(f"Other cuts were not compared for {listed(names, _MOST_NAMED)}, since {reason}.")
    return " ".join(sentences)
