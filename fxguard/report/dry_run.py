"""The report of a dry run, and its JSON. `dry_run.schema.json` describes that format."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import Any

from ..core.location import Location
from ..core.wording import counted
from ..sizes import SizeSet
from ..version import __version__
from . import groups, storage
from .model import Finding, Results

FORMAT_VERSION = 1
KIND = "dry-run"


@dataclass(frozen=True)
class Feed:
    """One loader and the steps that it has fed, or the steps that no loader has."""

    name: str
    passes: int  # 0 where there is no loader
    steps: int
    trains: bool
    spans: tuple[tuple[int, int], ...]  # of steps, each without its end; one for each pass, unless there are hundreds
    samples: int | None  # None for a stream that has not ended
    samples_read: int
    batches_not_run: int = 0

    @property
    def is_read_whole(self) -> bool:
        """Whether each sample was read, and each batch of a new shape was run."""
        return self.samples is not None and self.samples_read >= self.samples and not self.batches_not_run


@dataclass(frozen=True)
class Unreached:
    """A function of the user's that never ran."""

    name: str
    location: Location


@dataclass(frozen=True)
class RankSteps:
    """What one rank of a job has done."""

    rank: int
    steps_computed: int
    steps_replayed: int


@dataclass(frozen=True)
class DryRunReport:
    """docs/dry-run.md describes each field."""

    command: str
    finished: bool
    undecided: str = ""
    findings: tuple[Finding, ...] = ()
    scope: str = ""
    short_scope: str = ""  # empty in a stored report that has none
    steps_computed: int = 0
    steps_replayed: int = 0
    computed: tuple[tuple[int, int], ...] = ()
    feeds: tuple[Feed, ...] = ()
    never_ran: tuple[Unreached, ...] = ()
    devices: tuple[str, ...] = ()
    ranks: tuple[RankSteps, ...] = ()
    guard: str = ""
    notes: tuple[str, ...] = ()
    log_end: str = ""
    explanations: tuple[tuple[str, str], ...] = ()
    log: str = field(default="", compare=False, repr=False)  # all of the script's output; not stored

    @property
    def errors(self) -> list[Finding]:
        return [each for each in self.findings if each.severity == "error" and not each.accepted and not each.fixed]

    @property
    def ok(self) -> bool:
        return self.finished and not self.errors and not self.undecided

    @property
    def steps(self) -> int:
        return self.steps_computed + self.steps_replayed

    @property
    def verdict(self) -> str:
        if self.errors:
            return self._about_the_errors()
        if not self.ok:
            return f"Undecided: {self.undecided}."
        warnings = sum(each.severity == "warning" and not each.accepted for each in self.findings)
        found = f"no error and {counted(warnings, 'warning')}" if warnings else "no error found"
        if any(each.severity == "error" for each in self.findings):
            found = "no error but those that are accepted or repaired"
        is_all_read = all(feed.samples in (None, feed.samples_read) and not feed.batches_not_run for feed in self.feeds)
        return f"The script ran to its end with {found}{'' if is_all_read else ', on a part of its data'}."

    def _about_the_errors(self) -> str:
        errors = self.errors
        first = min(errors, key=lambda finding: finding.step or 0)
        moment = first.when.partition(", ")[0].partition(". ")[0]
        causes = len(groups.of(replace(self.as_results(), findings=tuple(errors))))
        count, mended = ("an error", "it is") if causes == 1 else (f"{causes} errors, the first", "they are")
        sentence = f"The real run would meet {count} {moment}."
        if self.undecided:
            return f"{sentence} The rest is undecided: {self.undecided}."
        if self.finished and all(error.repair for error in errors):
            return f"{sentence} Once {mended} mended, the script runs to its end."
        if self.finished:
            return sentence
        return f"{sentence} What follows {'it' if causes == 1 else 'them'} was not run."

    def as_results(self) -> Results:
        """Return the findings in the form that the sentences of all reports take."""
        nothing = SizeSet()
        return Results("", nothing, nothing, nothing, findings=self.findings, explanations=self.explanations)

    def encoded(self) -> dict[str, Any]:
        heading = {"kind": KIND, "format_version": FORMAT_VERSION, "fxguard_version": __version__, "ok": self.ok}
        return {**heading, **storage.encode_value(self)}

    def to_json(self) -> str:
        return storage.spell(self.encoded())

    @classmethod
    def from_json(cls, document: str | bytes) -> DryRunReport:
        return storage.loads(cls, document, KIND, FORMAT_VERSION)
