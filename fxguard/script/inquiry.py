"""Judge each attempt at a script, and give the orders for the next.

A failure that follows skipped work is tried again with that work computed. A confirmed one that has a repair is tried
again with the repair, so that the run can go on to the next.
"""

from __future__ import annotations

import signal
import time
from collections.abc import Sequence
from dataclasses import replace

from ..confine import messages
from ..errors import PatchError, UsageError
from ..report.model import Finding
from . import doubts
from .account import Cause, SkippedWork, Stop
from .attempt import Attempt
from .inside import plain_findings
from .orders import Budgets, Orders
from .ranks import nodes
from .real.parcel import ModelRepairs

_OTHER_MODEL = "the model differs each time the script starts, or gains that layer only after its first call"
_GONE = "A failure at {} did not come again when the steps before it were computed, with other random numbers."


class Inquiry:
    """What the attempts so far have shown, and the orders for the next."""

    def __init__(self, orders: Orders) -> None:
        self.orders = orders
        self.findings: list[Finding] = []
        self.notes: list[str] = []
        self.undecided = ""  # why the rest of the script is, if it is
        self.unusable = ""  # why the repairs are, if the script has failed for their sake
        self.is_over = self.has_finished = False
        self._unconfirmed: Stop | None = None  # which the next attempt is to meet again
        self._repaired: Stop | None = None  # which it is to get past
        self._new_repairs: set[object] = set()  # the keys of those that the last attempt did not have

    def starts_afresh(self, made: Attempt) -> bool:
        """Whether the attempt has only shown that the script must be started in another way. The orders then say so."""
        stop = made.stop
        if stop is None or stop.cause is not Cause.AGAIN:
            return False
        before, self.orders = self.orders, replace(self.orders, **stop.wishes)
        return self.orders != before

    def take(self, made: Attempt, is_last: bool) -> None:
        stop = _stop_of(made)
        unconfirmed, self._unconfirmed = self._unconfirmed, None
        repaired, self._repaired = self._repaired, None
        self.is_over = True
        may_go_on = not is_last and made.seconds < self.orders.deadline - time.time()
        self._new_repairs = set()
        self._take_repairs([each for account in made.accounts for each in account.repairs])
        if stop and stop.plain and self._is_of_the_repairs(stop, repaired):
            self.unusable = f"with the repairs in place, the script fails at {stop.plain.location} ({stop.plain.error})"
        elif self.has_finished:  # this attempt has only tried the repairs of silent faults
            return
        elif stop is None and made.status is None:
            self._run_out_of_time(made, unconfirmed)
        elif stop is None:
            self.has_finished, self.is_over = True, not (self._new_repairs and may_go_on)
            self.notes += [_GONE.format(unconfirmed.finding.location)] if unconfirmed else []
            self.undecided = "" if made.working else _why_no_model(made)
        elif stop.cause is Cause.USAGE:
            raise UsageError(_with_last_words(stop.reason, made.log))
        elif stop.cause in (Cause.UNDECIDED, Cause.AGAIN):
            self.undecided = stop.reason or "the script cannot be started as on its own machines"
        elif doubts.is_about_a_file(stop) and messages.tells_of_a_denial(made.log):
            self.undecided = (
                f"it fails at {stop.finding.location} for want of a file, after a program was denied a write"
            )
        elif repaired and _is_the_same_failure(repaired, stop, made):
            self._withdraw_repair(repaired, made)
        elif self._needs_no_confirming(stop):
            self._confirm(stop, may_go_on)
        elif unconfirmed and unconfirmed.is_like(stop) and not stop.skipped.is_in_this_step:
            self._judge(stop, may_go_on)
        elif may_go_on:
            self._try_again(stop, made)
        else:
            self._judge(stop, may_go_on=False)

    def _take_repairs(self, offered: Sequence[ModelRepairs]) -> None:
        self._new_repairs |= set(map(_key_of, offered)) - set(map(_key_of, self.orders.repairs))
        known = {_key_of(each): each for each in (*offered, *self.orders.repairs)}
        self.orders = replace(self.orders, repairs=tuple(known.values()))

    def _is_of_the_repairs(self, stop: Stop, repaired: Stop | None) -> bool:
        """Whether the script fails in a step that it got through without them, or asks what they do not allow."""
        if not self.orders.repairs:
            return False
        is_earlier = (
            repaired is not None
            and repaired.repairs is not None
            and stop.rank == repaired.rank
            and stop.step < repaired.step
        )
        return self.has_finished or is_earlier or stop.finding.error.startswith(PatchError.__name__)

    def _needs_no_confirming(self, stop: Stop) -> bool:
        """Nothing was skipped, or the same fault has shown apart from the script: in the engine, or in one sample."""
        if stop.cause is Cause.NOT_FINITE:
            return not stop.skipped.work and stop.step in self.orders.traced
        if stop.cause is Cause.HANGS:
            return not stop.skipped.work or stop.is_by_lengths
        is_by_size = stop.explained is not None and not stop.explained.rows and not stop.skipped.is_in_this_step
        return not stop.skipped.work or is_by_size or stop.finding.sample is not None

    def _try_again(self, stop: Stop, made: Attempt) -> None:
        orders = self.orders
        if stop.skipped.work:
            others = [each for each in made.ranks if each.rank != stop.rank]
            places = [(stop.rank, stop.step, stop.skipped)]
            places += [(each.rank, each.step, replace(each.skipped, work=stop.skipped.work)) for each in others]
            stretches = [(rank, _stretch(step, skipped, orders.budgets, len(places))) for rank, step, skipped in places]
            orders = replace(orders, computed=(*orders.computed, *stretches))
        if stop.cause is Cause.NOT_FINITE:
            orders = replace(orders, traced=orders.traced | {stop.step})
        self.orders = orders
        self._unconfirmed, self.is_over = stop, False

    def _judge(self, stop: Stop, may_go_on: bool) -> None:
        """For a failure that only follows skipped work."""
        doubt = doubts.about(stop) if stop.skipped.work else ""
        if doubt:
            plain = stop.plain
            assert plain is not None
            what = plain.message.lower() if stop.cause is Cause.NOT_FINITE else plain.error
            self.undecided = f"it fails at {plain.location} ({what}), {plain.when.partition('. ')[0]}, but {doubt}"
        else:
            self._confirm(stop, may_go_on)

    def _confirm(self, stop: Stop, may_go_on: bool) -> None:
        """Report the failure, and go on if the next attempt has a remedy for it that this one lacked."""
        finding, orders, has_a_remedy = stop.finding, self.orders, False
        self.findings.append(finding)
        if stop.repairs:  # a finding of the same step may have brought these already
            self._take_repairs([stop.repairs])
            has_a_remedy = _key_of(stop.repairs) in self._new_repairs
        elif stop.loop_lines and finding.repair and finding.rule in ("squeeze", "single-index"):
            self.orders = replace(orders, kept_axes=orders.kept_axes | {stop.loop_lines})
            has_a_remedy = stop.loop_lines not in orders.kept_axes
        self._repaired, self.is_over = stop, not (has_a_remedy and may_go_on)

    def _withdraw_repair(self, stop: Stop, made: Attempt) -> None:
        """The script has failed in the same way with the repair in place, so the rule may have named a wrong cause."""
        assert stop.plain is not None
        if _lacks_its_repairs(stop, made):
            self.findings[-1] = replace(stop.finding, not_repaired=_OTHER_MODEL)
            return
        is_at_its_line = stop.finding.location == stop.plain.location
        self.findings[-1] = replace(stop.finding, repair="") if is_at_its_line else stop.plain

    def _run_out_of_time(self, made: Attempt, unconfirmed: Stop | None) -> None:
        account = made.latest
        if unconfirmed and (account is None or account.steps <= unconfirmed.step + 1):
            self._judge(unconfirmed, may_go_on=False)
            return
        places = [account.moment, f"at {account.line}" if account.line else ""] if account else []
        lines = {each.line: each.rank for each in reversed(made.ranks) if account and each.line != account.line}
        places += [f"rank {rank} at {line}" for line, rank in reversed(lines.items()) if line]
        where = ", ".join(filter(None, places))
        self.undecided = f"time ran out {where}".strip() + "; --time-limit gives it longer"


def _key_of(repairs: ModelRepairs) -> object:
    return repairs.model.digest, repairs.summaries


def _lacks_its_repairs(stop: Stop, made: Attempt) -> bool:
    """Whether no model of the attempt has got the repairs for an earlier stop."""
    return stop.repairs is not None and all(stop.repairs.model.digest not in each.repaired for each in made.accounts)


def _is_the_same_failure(earlier: Stop, stop: Stop, made: Attempt) -> bool:
    """Whether a repair has changed nothing.

    Something else may fail at the same line in the same step: a teacher after its student, or the loss after the model
    in `criterion(model(x), y)`.
    """
    if not earlier.is_like(stop) or earlier.step != stop.step:
        return False
    assert earlier.plain is not None and stop.plain is not None
    models = {each.repairs.model.digest for each in (earlier, stop) if each.repairs}
    is_another_models = len(models) > 1 and not _lacks_its_repairs(earlier, made)
    is_another_calls = earlier.plain.columns != stop.plain.columns and earlier.plain.error != stop.plain.error
    is_another_rules = stop.explained is not None and stop.explained.code != earlier.finding.code
    return not (is_another_models or is_another_calls or is_another_rules)


def _stretch(step: int, skipped: SkippedWork, budgets: Budgets, ranks: int) -> range:
    """Return the steps to compute, so as to meet a failure again: all, or as many of the last ones as is affordable."""
    if skipped.work <= budgets.whole_work:  # with other random numbers, the failure may come a little later
        return range(step + 1 + max(step - skipped.start_of_pass, step // 10))
    budget = budgets.training_stretch_work if skipped.trains else budgets.scoring_stretch_work
    count = max(int(budget / ranks / max(skipped.work_of_a_step, 1)), 1)
    return range(max(step - count, min(skipped.start_of_pass, step - 1), 0), step + 1)


def _stop_of(made: Attempt) -> Stop | None:
    """What one rank has skipped may have reached the others, so a rank's stop counts the work of all."""
    stop = made.stop or _stop_without_account(made)
    if made.remote_program and not made.working:
        return Stop(
            Cause.UNDECIDED, f"the script calls {made.remote_program}, which a dry run does not allow. {nodes.ADVICE}"
        )
    others = [each.skipped for each in made.ranks if stop and each.rank != stop.rank]
    if stop is None or not others:
        return stop
    skipped = replace(
        stop.skipped,
        work=stop.skipped.work + sum(each.work for each in others),
        made_up_at=stop.skipped.made_up_at.union(*(each.made_up_at for each in others)),
        saved_at=stop.skipped.saved_at.union(*(each.saved_at for each in others)),
    )
    if stop.cause is Cause.HANGS:
        skipped = replace(
            skipped, is_in_this_step=skipped.is_in_this_step or any(each.is_in_this_step for each in others)
        )
    return replace(stop, skipped=skipped)


def _stop_without_account(made: Attempt) -> Stop | None:
    """Return the stop for a command that has failed with no error that a process of it could tell of."""
    if not made.status:
        return None
    account = made.latest
    if made.lost_rank is not None and not made.crashed_at:
        near = f" near {account.line}" if account and account.line else ""
        return Stop(Cause.UNDECIDED, f"rank {made.lost_rank} was killed{near}, or has ended without a word")
    if made.status < 0 or made.crashed_at:
        ending = signal.strsignal(-made.status) if made.status < 0 else f"exit status {made.status}"
        line = made.crashed_at or (account and account.line)
        if not made.crashed_at or account is None or account.steps_replayed:
            return Stop(Cause.UNDECIDED, f"the script was killed ({ending}){f' near {line}' if line else ''}")
        message = "The script kills the interpreter"
        return Stop(
            Cause.RAISES, plain=plain_findings.at(made.crashed_at, message, str(ending), account.moment, account.steps)
        )
    if messages.tells_of_a_denial(made.log):
        return Stop(Cause.UNDECIDED, "a program other than Python needs to write, which a dry run does not allow")
    if account is None or not made.working:
        return Stop(Cause.USAGE, f"the command ends with status {made.status} before it calls a model")
    return Stop(Cause.UNDECIDED, f"the command ends with status {made.status}, {account.moment}, and raises no error")


def _why_no_model(made: Attempt) -> str:
    if not made.accounts:
        return "the command started no Python that fxguard could join, which one with -I, -E or -S cannot be"
    if any(account.has_counted_gpus for account in made.accounts):
        return "the script counts its GPUs, and ends without calling a model: --gpus tells it how many a node has"
    return "the script ended without calling a model"


def _with_last_words(reason: str, log: str) -> str:
    """What a script prints last, as it refuses its arguments, is the cause."""
    lines = [line.strip() for line in log.splitlines() if line.strip()]
    return f"{reason}: {lines[-1]}" if lines and "before it calls a model" in reason else reason
