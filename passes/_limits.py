"""The table of CUDA's size limits, with a user's own measurements laid over it."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from importlib import resources
from pathlib import Path
from typing import Any

from fxguard.errors import UsageError, describe
from fxguard.rules import Rule


@dataclass(frozen=True)
class Limit:
    most: int
    of: str  # "rows" or "elements"
    what: str
    source: str
    warning: bool = False

    @property
    def message(self) -> str:
        return f"{self.what} takes at most {self.most:,} {self.of} on CUDA"


def table(own: str | Path | Mapping[str, Any] | None = None) -> dict[str, Limit]:
    """`own` is a file from `fxguard probe`, or a mapping from a limit's name to its number or None."""
    data = json.loads(resources.files(__package__).joinpath("limits.json").read_text("utf-8"))
    limits = {
        name: Limit(**{**entry, "source": data["sources"][entry["source"]]}) for name, entry in data["limits"].items()
    }
    source = "set by the caller"
    if isinstance(own, (str, Path)):
        try:
            measured = json.loads(Path(own).read_bytes())
            own, source = measured["limits"], f"measured on {measured['gpu']} with torch {measured['torch']}"
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise UsageError(
                f"cannot read limits from {str(own)!r}: {describe(error)}; make it with `fxguard probe`"
            ) from error
    if not isinstance(own, (Mapping, type(None))):
        raise UsageError(f"limits must be a file from `fxguard probe` or a mapping, got {own!r}")
    for name, most in (own or {}).items():
        if name not in limits or not (most is None or (type(most) is int and most > 0)):
            raise UsageError(
                f"bad limit {name!r}: {most!r}: give a positive number or None for any of {', '.join(limits)}"
            )
        if most is None:
            del limits[name]
        else:
            limits[name] = replace(limits[name], most=most, source=source)
    return limits


@dataclass(frozen=True)
class LimitRule(Rule):
    """A rule with the setting `limits`."""

    limits: Any = None

    def __post_init__(self) -> None:
        self.table  # noqa: B018 (a bad setting is refused at once)

    @cached_property
    def table(self) -> dict[str, Limit]:
        return table(self.limits)
