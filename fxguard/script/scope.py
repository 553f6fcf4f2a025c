"""Say what a dry run has computed and read, and what it has not looked at."""

from __future__ import annotations

from ..confine import landlock
from ..core.wording import counted, listed
from ..report.dry_run import DryRunReport, Feed
from .attempt import Attempt
from .orders import Orders

_MOST_NAMED = 8
_WHOLE_GUARD = "Landlock"


def in_full(report: DryRunReport, more: list[str]) -> str:
    sentences = []
    if report.ranks:
        sentences.append(f"Ran {len(report.ranks)} ranks on gloo, and gives the steps of the one that made most.")
    if report.steps:
        computed = counted(report.steps_computed, "step")
        sentences.append(f"Computed {computed}{_devices(report)}, and replayed {report.steps_replayed:,}.")
    sentences += _reading([feed for feed in report.feeds if feed.passes])
    return " ".join([*sentences, *more, f"Guarded by {report.guard}."])


def in_short(report: DryRunReport, limits: list[str]) -> str:
    """Return the scope for the short text, which names a loader or the guard only where it falls short."""
    feeds = [feed for feed in report.feeds if feed.passes]
    in_part = [feed for feed in feeds if not feed.is_read_whole]
    sentences = []
    if report.steps:
        ranks = f" with {len(report.ranks)} ranks" if report.ranks else ""
        read = ", and read all the data" if feeds and not in_part else ""
        steps = f"{report.steps_computed:,} of {counted(report.steps, 'step')}"
        sentences.append(f"Computed {steps}{_devices(report)}{ranks}{read}.")
    guard = [] if report.guard == _WHOLE_GUARD else [f"Guarded by {report.guard}."]
    return " ".join([*sentences, *_reading(in_part), *limits, *guard]) or "No step was made."


def _devices(report: DryRunReport) -> str:
    return f" on {' and '.join(report.devices)}" if report.devices else ""


def _reading(feeds: list[Feed]) -> list[str]:
    sentences = [f"Read {listed(list(map(_share_read, feeds)), _MOST_NAMED)}."] if feeds else []
    if not_run := sum(feed.batches_not_run for feed in feeds):
        sentences.append(f"{not_run:,} of the batches that were read had shapes of their own, and were not run.")
    return sentences


def about_functions(report: DryRunReport, is_known: bool) -> list[str]:
    if not is_known:
        return ["The script traces itself, so it is not known which of its functions ran."]
    names = [f"{function.name} ({function.location})" for function in report.never_ran]
    return [f"Never ran: {listed(names, _MOST_NAMED)}."] if names else []


def about_gpus(shown: Attempt, orders: Orders) -> list[str]:
    sentences = []
    if any(account.names_cuda for account in shown.accounts):
        limits = "" if orders.options.get("target") == "cpu" else ", with CUDA's limits predicted from shapes"
        sentences.append(f"What the script asks of CUDA ran on the CPU{limits}. No tensor's device was checked.")
    if orders.guesses_gpus or (orders.gpus is None and any(account.has_counted_gpus for account in shown.accounts)):
        told = counted(orders.gpus, "GPU") if orders.gpus else "no GPU"
        sentences.append(f"The script was told of {told}, and --gpus gives the real number.")
    return sentences


def _share_read(feed: Feed) -> str:
    if feed.samples is None:
        return f"the first {counted(feed.samples_read, 'sample')} of {feed.name}"
    if feed.samples_read >= feed.samples:
        return f"all {feed.samples:,} samples of {feed.name}" if feed.samples > 1 else f"the one sample of {feed.name}"
    return f"{feed.samples_read:,} of the {feed.samples:,} samples of {feed.name}"


def guard_of(orders: Orders) -> str:
    if not orders.is_guarded:
        return "Python alone"
    version = landlock.version()
    lacking = ["truncation"] * (version < landlock.WITH_TRUNCATION)
    lacking += ["connections"] * (version < landlock.WITH_TCP and orders.ports is not None)
    return f"Landlock, and Python alone for {' and '.join(lacking)}" if lacking else _WHOLE_GUARD
