"""Run the script again with its evaluations cut in other places, and report a printed figure that changes.

A script with nothing replayed takes one more attempt, if no figure changes. Otherwise the usual cuts are run in the
same way, and once more with other random numbers, to leave out the figures that change by themselves.

Those cuts keep the number of batches, on which scripts count. Only a loop that may divide a sum of batch means by the
number of samples is also run on fewer batches.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

from ...core.location import Location
from ...core.wording import listed
from ..attempt import Attempt
from . import findings, source
from .figures_in_text import FigurePlace, PrintedFigure, figures_of
from .records import Cuts, Evaluation, PassKey
from .reruns import Reruns, why_not_comparable

if TYPE_CHECKING:
    from ...report.model import Finding

_LEAST_CHANGE = 0.01
_LEAST_DIFFERENCE = 1e-6  # between figures that are zero but for rounding
_ATTEMPTS, _MOST_NAMED = 3, 4
_SUMMING = "add up sums and counts over all batches, and divide once"
_MASKING = "keep the padding out of the model and the figure, with a mask; or "
_EVAL_MODE = "BatchNorm is in training mode here: call model.eval() before this pass, and model.train() after it"


class Comparison(NamedTuple):
    findings: Sequence[Finding] = ()
    compared: Sequence[str] = ()  # a sentence, if any loader's figures were
    left_out: Sequence[str] = ()  # a sentence for each reason why some were not


class _Change(NamedTuple):
    place: FigurePlace
    old: PrintedFigure
    new: PrintedFigure

    @property
    def share(self) -> float:
        return abs(self.new.value - self.old.value) / abs(self.old.value or self.new.value)


def compare(reruns: Reruns) -> Comparison:
    chosen, left_out = _choose(reruns)
    if not chosen:
        return Comparison(left_out=_reasons(left_out))
    passes = list(chosen.values())
    other = reruns.make(passes, Cuts.OTHER)
    by_count = {key: each for key, each in chosen.items() if source.divides_by_the_samples(each.loop)}
    fewer = reruns.make(passes, Cuts.FEWER) if by_count and len(reruns.accounts) == 1 else None

    def changes_from(usual: Attempt) -> list[_Change]:
        found = list(_changes(usual, other, chosen))
        if fewer:  # a whole number may count the batches
            found += [each for each in _changes(usual, fewer, by_count) if not each.old.text.isdigit()]
        return sorted((each for each in found if each.place.after in chosen), key=lambda change: change.share)

    is_unchanged = reruns.is_whole and not changes_from(reruns.first)
    usual = reruns.first if is_unchanged else reruns.make(passes, Cuts.USUAL)
    for key in list(chosen):
        if reason := why_not_comparable(key, usual, other):
            left_out[key[0]] = reason
            del chosen[key]
    changes = changes_from(usual)
    steady = _steady(usual, reruns.make(passes, Cuts.USUAL_WITH_OTHER_DRAWS)) if changes else set()
    worst = {_blamed(chosen[change.place.after]): change for change in changes if change.place in steady}
    found = [_finding(chosen[change.place.after], change) for change in worst.values()]
    names = listed([name for name, _ in chosen], _MOST_NAMED)
    compared = [f"Compared the figures of {names} under other cuts into batches."] if chosen else []
    return Comparison(found, compared, _reasons(left_out))


def _choose(reruns: Reruns) -> tuple[dict[PassKey, Evaluation], dict[str, str]]:
    """Return the passes to compare, and why each other lane with figures is left out."""
    chosen: dict[PassKey, Evaluation] = {}
    left_out: dict[str, str] = {}
    is_wanted = any(findings.FIGURE in account.explanations for account in reruns.accounts)
    for name, evaluation in reruns.with_figures().items():
        if not is_wanted or not evaluation.has_other_cuts:
            continue
        if evaluation.obstacle:
            left_out[name] = evaluation.obstacle
        elif not reruns.can_afford([*chosen.values(), evaluation]):
            left_out[name] = "that would take too long here"
        elif not reruns.has_time_for(_ATTEMPTS):
            left_out[name] = "too little time was left"
        else:
            chosen[evaluation.key] = evaluation
    return chosen, left_out


def _changes(usual: Attempt, other: Attempt, passes: Mapping[PassKey, Evaluation]) -> Iterator[_Change]:
    after = figures_of(other)
    for place, old in figures_of(usual).items():
        if place.after in passes and place in after:
            change = _Change(place, old, after[place])
            rounding = max(1.5 * min(old.last_digit, change.new.last_digit), _LEAST_DIFFERENCE)
            matters = abs(change.new.value - old.value) > rounding and change.share >= _LEAST_CHANGE
            if matters and not source.shows_the_last_batch(passes[place.after].loop, place.line):
                yield change


def _steady(usual: Attempt, again: Attempt) -> set[FigurePlace]:
    second = figures_of(again)
    figures = [(place, figure) for place, figure in figures_of(usual).items() if place in second]
    return {place for place, figure in figures if math.isclose(figure.value, second[place].value, rel_tol=1e-5)}


def _blamed(evaluation: Evaluation) -> Location:
    return evaluation.norm_in_training or source.adding_up(evaluation.loop)


def _finding(evaluation: Evaluation, change: _Change) -> Finding:
    effect = f"from {change.old.text} to {change.new.text} ({change.share:.1%})"
    subject = f'The figure "{change.old.name}"' if change.old.name else "A figure"
    message = f"{subject} goes {effect} when the same samples are cut into other batches"
    suggestion = _EVAL_MODE if evaluation.norm_in_training else _MASKING * evaluation.is_padded + _SUMMING
    fields = {"surfaces": change.place.line, "suggestion": suggestion}
    return findings.warning(findings.FIGURE, _blamed(evaluation), message, evaluation.moment, **fields)


def _reasons(left_out: dict[str, str]) -> list[str]:
    sentences = []
    for reason in dict.fromkeys(left_out.values()):
        names = listed([name for name in left_out if left_out[name] == reason], _MOST_NAMED)
        sentences.append(f"Not tried: whether the figures of {names} depend on the batching, since {reason}.")
    return sentences
