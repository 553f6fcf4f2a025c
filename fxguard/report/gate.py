"""The results of several models, as one."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

from ..core.location import Location
from . import storage, words
from .model import Results, fails_anywhere

PASSES, FAILS, UNDECIDED, NOT_CHECKED = "passes", "fails", "undecided", "not checked"


@dataclass(frozen=True)
class Entry:
    name: str
    report: Results | None = None
    error: str = ""  # why there is no report
    is_bad_usage: bool = False  # that error is the user's to mend, and not fxguard's own
    listed_at: Location | None = None  # in the configuration

    @property
    def outcome(self) -> str:
        if self.report is None:
            return NOT_CHECKED if self.is_bad_usage else UNDECIDED
        if fails_anywhere(self.report) or not self.report.parity_holds:
            return FAILS
        return PASSES if self.report.ok else UNDECIDED

    @property
    def verdict(self) -> str:
        return words.verdict(self.report) if self.report else self.error


@dataclass(frozen=True)
class Gate:
    entries: tuple[Entry, ...]
    unmatched: tuple[str, ...] = ()  # the acceptances that no model has a use for

    @staticmethod
    def of(entries: Sequence[Entry]) -> Gate:
        """Models may share an acceptance, so one that is idle is mentioned for all of them together."""
        reports = [entry.report for entry in entries if entry.report]
        matched = {acceptance for report in reports for acceptance in report.matched}
        idle = dict.fromkeys(each for report in reports for each in report.unmatched if each not in matched)
        quiet = [replace(entry, report=entry.report and replace(entry.report, unmatched=())) for entry in entries]
        return Gate(tuple(quiet), tuple(idle))

    @property
    def ok(self) -> bool:
        return all(entry.outcome == PASSES for entry in self.entries)

    @property
    def verdict(self) -> str:
        counts = Counter(entry.outcome for entry in self.entries)
        plural = {PASSES: "pass", FAILS: "fail"}
        parts = [
            f"{counts[outcome]} {plural.get(outcome, outcome) if counts[outcome] > 1 else outcome}"
            for outcome in (PASSES, FAILS, UNDECIDED, NOT_CHECKED)
            if counts[outcome]
        ]
        return f"{words.counted(len(self.entries), 'model')}: {', '.join(parts)}."

    def worth_showing(self, verbose: bool) -> list[tuple[str, Results]]:
        """The reports that say more than their line in the summary, by name."""
        reports = [(entry.name, entry.report) for entry in self.entries if entry.report]
        return [(name, report) for name, report in reports if verbose or report.findings or not report.ok]

    def to_json(self) -> str:
        models = [
            {
                "model": entry.name,
                "outcome": entry.outcome,
                "error": entry.error,
                "report": entry.report and storage.encode(entry.report),
            }
            for entry in self.entries
        ]
        return storage.spell({**storage.heading(self.ok), "models": models, "unmatched": list(self.unmatched)})
