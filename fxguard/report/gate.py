"""The results of several models and scripts, as one."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

from ..core.location import Location
from ..core.wording import counted
from . import storage, words
from .dry_run import DryRunReport
from .model import Results, fails_anywhere

PASSES, FAILS, UNDECIDED, NOT_CHECKED = "passes", "fails", "undecided", "not checked"


@dataclass(frozen=True)
class Entry:
    name: str
    report: Results | None = None
    error: str = ""  # why there is no report
    is_bad_usage: bool = False  # that error is the user's to mend, and not fxguard's own
    listed_at: Location | None = None  # in the configuration
    is_a_script: bool = False
    dry_run: DryRunReport | None = None  # a script's, whose findings `report` has too

    @property
    def outcome(self) -> str:
        if self.dry_run:
            return FAILS if self.dry_run.errors else PASSES if self.dry_run.ok else UNDECIDED
        if self.report is None:
            return NOT_CHECKED if self.is_bad_usage else UNDECIDED
        if fails_anywhere(self.report) or not self.report.parity_holds:
            return FAILS
        return PASSES if self.report.ok else UNDECIDED

    @property
    def verdict(self) -> str:
        if self.dry_run:
            return self.dry_run.verdict
        return words.verdict(self.report) if self.report else self.error

    @property
    def scope(self) -> str:
        if self.dry_run:
            return self.dry_run.scope
        return words.scope(self.report) if self.report else ""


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
        return f"{self.title}: {', '.join(parts)}."

    @property
    def title(self) -> str:
        """As in "3 models and 1 script"."""
        return " and ".join(counted(count, kind) for kind, count in self._counts.items())

    @property
    def kinds(self) -> str:
        """The heading of the entries' names."""
        return " or ".join(self._counts)

    @property
    def _counts(self) -> Counter[str]:
        return Counter("script" if entry.is_a_script else "model" for entry in self.entries)

    def worth_showing(self, verbose: bool) -> list[tuple[Entry, Results]]:
        """The entries whose reports say more than their line in the summary, each with that report."""
        reports = [(entry, entry.report) for entry in self.entries if entry.report]
        return [(entry, report) for entry, report in reports if verbose or report.findings or entry.outcome != PASSES]

    def to_json(self) -> str:
        models = [
            {
                "model": entry.name,
                "outcome": entry.outcome,
                "error": entry.error,
                "report": entry.report and storage.encode(entry.report),
            }
            for entry in self.entries
            if not entry.is_a_script
        ]
        scripts = [
            {
                "command": entry.name,
                "outcome": entry.outcome,
                "error": entry.error,
                "report": entry.dry_run and entry.dry_run.encoded(),
            }
            for entry in self.entries
            if entry.is_a_script
        ]
        entries = {"models": models, "scripts": scripts, "unmatched": list(self.unmatched)}
        return storage.spell({**storage.heading(self.ok), **entries})
