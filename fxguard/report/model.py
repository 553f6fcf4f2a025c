"""The data in a report."""

from __future__ import annotations

from dataclasses import dataclass, field

from ..core.location import Location
from ..grid import BATCH_AXIS, Lengths
from ..sizes import SizeSet
from .region import Region


class Undecided(SizeSet):
    """Sizes that were not run, proven from shapes or inferred."""

    reason = ""

    @staticmethod
    def of(sizes: SizeSet, reason: str) -> Undecided:
        result = Undecided(sizes)
        result.reason = reason if sizes else ""
        return result

    def __reduce__(self) -> tuple[object, ...]:
        return Undecided.of, (SizeSet(self), self.reason)


@dataclass(frozen=True)
class Change:
    """New text for one expression in a source file."""

    file: str
    line: int
    column: int  # in characters, from 0
    old: str
    new: str

    @property
    def location(self) -> Location:
        return Location(self.file, self.line)


@dataclass(frozen=True)
class Finding:
    """One cause of failure. Sites that share a cause, a line and sizes are one finding."""

    code: str
    rule: str
    message: str
    module: str
    location: Location
    sizes: SizeSet
    fixed: bool = False
    evidence: str = "reproduced"  # or "predicted" from shapes, or "inferred" from probes
    severity: str = "error"  # or "warning"
    modes: tuple[str, ...] = ()
    modules: tuple[str, ...] = ()  # every module with this fault; `module` is the first
    module_type: str = ""
    detail: str = ""
    error: str = ""  # what the original does there
    surfaces: Location | None = None  # where it shows, if that is another line
    repair: str = ""  # what the repair does, if there is one
    not_repaired: str = ""  # why that repair was not made
    suggestion: str = ""
    source: tuple[tuple[int, str], ...] = ()  # numbered lines around `location`
    code_before: str = ""  # the lines of the graph's code that the repair changes
    code_after: str = ""
    node: str | None = None  # its name in the graph that holds it; None where the forward stays Python
    rows: tuple[int, ...] = ()  # for a fault that depends on the data: the example's rows, in a batch that shows it
    sequence: tuple[int, ...] = ()  # sizes that show it in this order on a fresh model; empty if one step does
    sample: int | None = None  # the index in the loader's data set of a sample that shows it
    sample_files: tuple[str, ...] = ()  # that the sample comes from, if its data set lists them
    occasion: str = ""  # what is special about that sample, or at which step of which epoch that sequence ends
    axis: str = BATCH_AXIS  # the one that `sizes` are of
    region: Region | None = None  # its points, where other axes are checked too
    columns: tuple[int, int] | None = None  # where the faulty call starts and ends on its line, in characters from 0
    at_its_line: bool = True  # False if no line names the layer, and `location` only passes the call on
    built: Location | None = None  # the project's own line that builds the layer, or the library's module
    accepted: str = ""  # by what
    accepted_in_source: bool = False  # by a comment
    changes: tuple[Change, ...] = ()  # what `fxguard fix` would write
    not_edited: str = ""  # why there are none, for a kind of fault that it can fix
    when: str = ""  # in a dry run: at which point the real run gets there, and what is new about that step
    step: int | None = None  # and that step's number, from 0
    symptom: str = field(default="", compare=False)  # the `Kind` of the failure that it explains, if any; not stored

    @property
    def place(self) -> tuple[str, Location, str]:
        """What two findings of one fault share, whatever their sizes."""
        return self.code, self.location, self.module

    @property
    def is_excused(self) -> bool:
        """It is still there, and fails nothing."""
        return bool(self.accepted) and not self.fixed


@dataclass(frozen=True)
class Difference:
    """The largest relative root-mean-square error among some tensors, and how large it may be."""

    error: float
    tolerance: float

    @property
    def ok(self) -> bool:
        return self.error <= self.tolerance


#: Ends the note of a comparison in which the calls were compared, and only the repairs were computed.
IN_OUTLINE = "in outline"


@dataclass(frozen=True)
class Parity:
    """The patched model against a reference, at one size that a replica sees and in one mode."""

    size: int
    mode: str
    device: str
    against: str
    outputs: Difference | None = None  # None where there was nothing to compare
    gradients: Difference | None = None
    buffers: Difference | None = None
    note: str = ""
    lengths: Lengths = ()  # of the other axes, unless they are the example's

    @property
    def skipped(self) -> bool:
        return self.outputs is None

    @property
    def ok(self) -> bool:
        return all(part.ok for part in (self.outputs, self.gradients, self.buffers) if part)


@dataclass(frozen=True)
class MemoryEstimate:
    limit: int  # bytes
    workload: str
    largest_batch: int  # per replica; 0 if not even one sample fits
    peak: int  # bytes at that batch, or at batch 1 if nothing fits


@dataclass(frozen=True)
class Regions:
    """The report's sets of sizes, over the batch and the other axes together."""

    checked: Region
    failing: Region
    remaining: Region
    undecided: Region
    inferred: Region
    reason: str = ""  # why points are undecided
    accepted: Region | None = None  # None in a stored report that has none


@dataclass(frozen=True, repr=False)
class Results:
    """The data of a `Report`. docs/api.md describes each field."""

    model: str
    checked: SizeSet
    failing: SizeSet
    remaining: SizeSet
    undecided: Undecided = field(default_factory=Undecided)
    findings: tuple[Finding, ...] = ()
    parity: tuple[Parity, ...] = ()
    ran: SizeSet = field(default_factory=SizeSet)
    inferred: SizeSet = field(default_factory=SizeSet)
    transformed: bool = False
    modes: tuple[str, ...] = ()
    replicas: int = 1
    device: str = "cpu"
    target: str = "cpu"
    memory: MemoryEstimate | None = None
    notes: tuple[str, ...] = ()
    asides: tuple[str, ...] = ()  # those of the notes that limit no verdict, and that the short text leaves out
    other_batch_axis: str = ""  # in words, if findings go away with the batch on another axis
    scope: str = ""  # empty in a stored report that has none
    short_scope: str = ""  # the same
    example_size: int = 0  # 0 in a report that has no example
    regions: Regions | None = None  # if other axes were checked too
    accepted: SizeSet = field(default_factory=SizeSet)
    matched: tuple[str, ...] = ()  # the acceptances that accept a finding, in words
    unmatched: tuple[str, ...] = ()  # and those that accept none
    samples_read: int = 0  # of the loader's, if the example is one
    samples: int | None = None  # that the loader has; None if that is unknown, as for a stream that has not ended
    explanations: tuple[tuple[str, str], ...] = ()  # each code among the findings, with its rule's page

    @property
    def parity_holds(self) -> bool:
        return all(entry.ok for entry in self.parity)

    @property
    def ok(self) -> bool:
        return not fails_anywhere(self) and not undecided_anywhere(self) and self.parity_holds


def fails_anywhere(report: Results) -> bool:
    """After any repairs."""
    return bool(report.remaining or (report.regions and report.regions.remaining))


def undecided_anywhere(report: Results) -> bool:
    return bool(report.undecided or (report.regions and report.regions.undecided))


def accepted_anywhere(report: Results) -> bool:
    return bool(report.accepted or (report.regions and report.regions.accepted))
