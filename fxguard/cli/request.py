"""What the command line hands to the worker, and the edits that it gets back."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

from ..report.diff import Revision
from ..report.model import Finding
from .notation import InputSpec

#: Sends the supervisor a message of some kind, with fields.
Send = Callable[..., None]


@dataclass(frozen=True)
class Request:
    model: str
    repair: bool
    inputs: list[InputSpec] = field(default_factory=list)
    arguments: list[tuple[str | None, Any]] = field(default_factory=list)
    weights: str | None = None
    meta: bool = False
    example_size: int | None = None
    rules: list[str] = field(default_factory=list)
    options: dict[str, Any] = field(default_factory=dict)  # for `check` or `transform`
    save: str | None = None
    inplace: bool = False
    debug: bool = False
    loader: str | None = None
    loss: str | None = None
    step: str | None = None
    weights_key: str | None = None
    folder: str = "."  # the working directory for this model
    roots: tuple[str, ...] = ()  # other folders that its modules may be imported from
    timeout: float | None = None  # seconds after which one run counts as hung
    fix: bool = False
    others: tuple[Request, ...] = ()  # for `fix`: the project's other models, which an edit must not break


@dataclass(frozen=True)
class Edits:
    """What `fix` has verified."""

    revisions: dict[str, Revision] = field(default_factory=dict)
    made: tuple[str, ...] = ()  # a sentence for each
    declined: tuple[str, ...] = ()

    @staticmethod
    def telling(
        revisions: dict[str, Revision], made: Iterable[Finding], left: Iterable[Finding], remarks: Iterable[str] = ()
    ) -> Edits:
        """`made` are the findings whose edits the revisions hold, and `left` those of the edited source."""
        done = [f"{each.location}: {each.code}: {each.suggestion}" for each in made]
        refused = [each for each in left if each.not_edited and not each.accepted]
        declined = [f"{each.location}: {each.code} is not fixed: {each.not_edited}" for each in refused]
        return Edits(revisions, tuple(dict.fromkeys(done)), tuple(dict.fromkeys((*declined, *remarks))))

    def to_json(self) -> dict[str, Any]:
        revisions = {file: [content.hex() for content in revision] for file, revision in self.revisions.items()}
        return {"revisions": revisions, "made": self.made, "declined": self.declined}

    @staticmethod
    def of(data: dict[str, Any]) -> Edits:
        revisions = {file: Revision(*map(bytes.fromhex, both)) for file, both in data["revisions"].items()}
        return Edits(revisions, tuple(data["made"]), tuple(data["declined"]))
