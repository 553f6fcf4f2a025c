"""One row for each model, kept in a file of JSON lines so that a run can go on where it stopped."""

from __future__ import annotations

import collections
import dataclasses
import enum
import json
from dataclasses import dataclass, field
from pathlib import Path

from tabulate import tabulate


class Outcome(str, enum.Enum):
    """The worst comes first, and a model gets the worst that it has at any point."""

    WRONG_REPAIR = "wrong repair"  # or a changed output, or a changed original
    MISS = "miss"
    FALSE_ALARM = "false alarm"
    CRASH = "crash"
    SILENT = "silent"  # the report and the oracle differ about a fault that raises nothing, so it must be examined
    UNDECIDED = "undecided"  # at some points, and right at the others
    EXACT = "exact"
    NOT_BUILT = "not built"


WRONG = (Outcome.WRONG_REPAIR, Outcome.MISS, Outcome.FALSE_ALARM, Outcome.CRASH)


@dataclass(frozen=True)
class Row:
    name: str
    outcome: Outcome
    member: str = ""
    problems: list[str] = field(default_factory=list)
    findings: list[str] = field(default_factory=list)
    failures: dict[str, str] = field(default_factory=dict)  # of eager runs, by "batch x length"
    points: int = 0  # that have both a verdict and an eager run
    transform_seconds: float = 0
    seconds: float = 0
    commit: str = ""

    def __str__(self) -> str:
        codes = " ".join(sorted({finding.split()[0] for finding in self.findings}))
        times = f"{self.transform_seconds:.0f}/{self.seconds:.0f} s"
        return "  ".join(
            filter(None, [f"{self.name} ({self.member})", times, codes, *(self.problems[:1] or ["exact"])])
        )


def read(file: Path) -> dict[str, Row]:
    """The latest row of each model."""
    rows = {}
    for line in file.read_text("utf-8").splitlines() if file.exists() else []:
        fields = json.loads(line)
        rows[fields["name"]] = Row(**{**fields, "outcome": Outcome(fields["outcome"])})
    return rows


def append(file: Path, row: Row) -> None:
    file.parent.mkdir(parents=True, exist_ok=True)
    with file.open("a", encoding="utf-8") as stream:
        stream.write(json.dumps(dataclasses.asdict(row)) + "\n")


def summary(names: list[str], rows: dict[str, Row]) -> str:
    counts: dict[str, collections.Counter[str]] = collections.defaultdict(collections.Counter)
    for name in sorted(names):
        counts[name.partition("/")[0]][rows[name].outcome.value if name in rows else "not run"] += 1
    counts["all"] = sum(counts.values(), collections.Counter())
    columns = [*(outcome.value for outcome in Outcome), "not run"]
    table = [[library, *(count[column] for column in columns)] for library, count in counts.items()]
    points = sum(rows[name].points for name in names if name in rows)
    return f"{tabulate(table, ['library', *columns], 'github')}\n\n{points:,} verdicts were held against eager runs."
