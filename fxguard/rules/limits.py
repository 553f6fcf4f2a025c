"""The table of CUDA's size limits, with a user's own measurements laid over it."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from importlib import resources
from pathlib import Path
from typing import Any

from . import Rule, SizeSet, Study, UsageError

# Older files from `fxguard probe` count cdist's rows. Each such name has the entry for distances, and its old default.
_CDIST_IN_ROWS = {"cdist": ("cdist-distances", 1_048_575), "cdist-backward": ("cdist-backward-distances", 880_802)}
# Those numbers are of rows against this many others, which is the one shape that older probes tried.
_CDIST_COLUMNS = 2048


@dataclass(frozen=True)
class Limit:
    most: int
    of: str  # the unit, such as "rows"; `_quantities` counts it
    what: str
    basis: str  # "measured", "source", "reported", or "caller"
    source: str  # the basis in words, which complete "the limit was ..."
    warning: bool = False

    @property
    def message(self) -> str:
        return f"{self.what} takes at most {self.most:,} {self.of} on CUDA"


def table(own: str | Path | Mapping[str, Any] | None = None) -> dict[str, Limit]:
    """`own` is a file from `fxguard probe`, or a mapping from a limit's name to its number or None."""
    limits = _shipped()
    if own is None:
        return limits
    if isinstance(own, (str, Path)):
        numbers, source = _read(own)
        basis = "measured"
    else:
        numbers, basis, source = own, "caller", "set by the caller"
    _validate(numbers, [*limits, *_CDIST_IN_ROWS] if basis == "measured" else list(limits))
    for name, most in numbers.items():
        if name not in _CDIST_IN_ROWS:
            _change(limits, name, most, basis, source)
    _migrate_cdist(limits, numbers, source)
    return limits


def _shipped() -> dict[str, Limit]:
    data = json.loads(resources.files(__package__).joinpath("limits.json").read_text("utf-8"))
    limits = {}
    for name, entry in data["limits"].items():
        source = data["bases"][entry["basis"]]
        if note := entry.pop("note", ""):
            source = f"{source}: {note}"
        limits[name] = Limit(**entry, source=source)
    return limits


def _read(path: str | Path) -> tuple[Any, str]:
    try:
        measured = json.loads(Path(path).read_bytes())
        return measured["limits"], f"measured on {measured['gpu']} with torch {measured['torch']}"
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise UsageError(
            f"cannot read limits from {str(path)!r}: {type(error).__name__}: {error}; make it with `fxguard probe`"
        ) from error


def _validate(numbers: Any, names: list[str]) -> None:
    if not isinstance(numbers, Mapping):
        raise UsageError(f"limits must be a file from `fxguard probe` or a mapping, got {numbers!r}")
    for name, most in numbers.items():
        if name not in names or not (most is None or (type(most) is int and most > 0)):
            raise UsageError(
                f"bad limit {name!r}: {most!r}: give a positive number or None for any of {', '.join(names)}"
            )


def _change(limits: dict[str, Limit], name: str, most: int | None, basis: str, source: str) -> None:
    if most is None:
        del limits[name]
    else:
        limits[name] = replace(limits[name], most=most, basis=basis, source=source)


def _migrate_cdist(limits: dict[str, Limit], numbers: Mapping[str, Any], source: str) -> None:
    """Turn the rows that an older probe has measured into distances."""
    for old_name, (name, old_default) in _CDIST_IN_ROWS.items():
        rows = numbers.get(old_name, old_default)
        # An older probe writes the default when it finds the limit still there, so that number says nothing new.
        if rows == old_default or name in numbers:
            continue
        if rows is None:
            del limits[name]
            continue
        _change(limits, name, rows * _CDIST_COLUMNS, "measured", f"{source}: {rows:,} rows against {_CDIST_COLUMNS:,}")


@dataclass(frozen=True)
class LimitRule(Rule):
    """A rule with the setting `limits`."""

    limits: Any = None

    def __post_init__(self) -> None:
        self.table  # noqa: B018 (a bad setting is refused at once)

    @cached_property
    def table(self) -> dict[str, Limit]:
        return table(self.limits)


def way_below(study: Study, sizes: SizeSet) -> str:
    """How to stay clear of the sizes that pass a limit."""
    if study.grid is None and (below := study.sizes.up_to(sizes.first - 1)):
        return f"use a batch of at most {below.last:,}" + (" on each replica" if study.batches.replicas > 1 else "")
    axis = study.other_axis(sizes)
    return f"use a smaller batch or {axis}" if axis else "use a smaller batch"
