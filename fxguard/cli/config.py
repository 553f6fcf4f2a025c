"""Read `[tool.fxguard]` into the values that the same flags would have."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import click

from ..core import project
from ..core.location import Location
from ..errors import UsageError, unknown_key
from ..source import acceptances
from ..source.acceptances import Acceptance
from . import flags

_OF_A_MODEL = flags.by_key(*flags.OF_A_MODEL, flags.META)
_OF_THE_OUTPUT = flags.by_key(*flags.OF_THE_OUTPUT)
_OF_A_SCRIPT = flags.by_key(*flags.OF_A_SCRIPT)
_TAKE_A_TABLE = ("arg", "set", "axis")


@dataclass(frozen=True, eq=False)
class Section:
    """The defaults, or one listed model."""

    values: dict[str, Any] = field(default_factory=dict)  # by the names that click gives the flags
    accept: tuple[Acceptance, ...] = ()
    model: str = ""
    location: Location | None = None


@dataclass(frozen=True)
class Config:
    folder: Path  # its paths start from here
    defaults: Section = field(default_factory=Section)
    models: tuple[Section, ...] = ()
    file: Path | None = None


def read(path: str | None) -> Config:
    """From that file, or else from the nearest that has the table. With no such file, it is empty."""
    settings = project.find_settings() if path is None else project.read_settings(Path(path))
    if settings is None and path is not None:
        raise UsageError(f"{path} has no [tool.fxguard]")
    if settings is None:
        return Config(Path.cwd())
    file, table = settings
    name = Location(str(file), 1).short_file
    listed = table.get("models", [])
    if not isinstance(listed, list):
        raise UsageError(
            f"{name}: models must be a list: give each the heading [[tool.fxguard.models]], with two brackets"
        )
    defaults = _section(table, {**_OF_A_MODEL, **_OF_THE_OUTPUT, **_OF_A_SCRIPT}, "models", f"{name}, [tool.fxguard]")
    models = tuple(_model(entry, f"{name}, model {number}") for number, entry in enumerate(listed, 1))
    return Config(file.parent, defaults, tuple(_with_locations(models, file)), file)


def _model(entry: Any, where: str) -> Section:
    table = {"model": entry} if isinstance(entry, str) else entry
    if not isinstance(table, dict):
        raise UsageError(f'{where}: write a table with a key such as model = "nets.py:build", not {entry!r}')
    if misplaced := [key for key in table if key in _OF_THE_OUTPUT]:
        raise UsageError(f"{where}: {misplaced[0]!r} is for all models together, so move it up under [tool.fxguard]")
    section = _section(table, _OF_A_MODEL, "model", where)
    if not isinstance(table.get("model"), str) or not table["model"].strip():
        raise UsageError(f'{where}: it needs a key such as model = "nets.py:build"')
    return replace(section, model=_with_slashes(table["model"].strip()))


def _section(table: Mapping[str, Any], parameters: Mapping[str, click.Parameter], own_key: str, where: str) -> Section:
    values = {}
    try:
        for key, value in table.items():
            flag = key.replace("_", "-")
            if flag in parameters:
                if parameters[flag].name in values:
                    raise UsageError(f"{flag!r} is given twice")
                values[str(parameters[flag].name)] = _value(flag, value, parameters[flag])
            elif key not in ("accept", own_key):
                raise UsageError(unknown_key(key, [*parameters, "accept", own_key]))
        return Section(values, tuple(acceptances.parse(table.get("accept"))))
    except UsageError as error:
        raise UsageError(f"{where}: {error}") from None


def _value(flag: str, value: Any, parameter: click.Parameter) -> Any:
    if getattr(parameter, "is_flag", False):
        if not isinstance(value, bool):
            raise UsageError(f"{flag} must be true or false, without quotes, got {value!r}")
        return value
    if flag in _TAKE_A_TABLE and isinstance(value, dict):
        return tuple(_assignments(flag, value))
    is_one_shape = flag == "input" and isinstance(value, list) and any(type(item) is int for item in value)
    items = value if parameter.multiple and isinstance(value, list) and not is_one_shape else [value]
    converted = tuple(_converted(flag, item, parameter) for item in items)
    return converted if parameter.multiple else converted[0]


def _converted(flag: str, value: Any, parameter: click.Parameter) -> Any:
    if isinstance(value, list) and flag in ("batch", "input"):
        return _listed(value)
    if type(value) not in (str, int, float):
        raise UsageError(f"{flag} cannot be {value!r}: write it as you would after --{flag}, in quotes")
    text = str(value).strip()
    if isinstance(parameter.type, click.Path) or parameter.metavar in ("MODULE:NAME", "MODULE:CLASS"):
        return _with_slashes(text)  # whether it exists is for the model that uses it to say
    try:
        return parameter.type.convert(text, None, None)
    except click.BadParameter as error:
        raise UsageError(f"{flag}: {error.message}") from None


def _assignments(flag: str, table: Mapping[str, Any], prefix: str = "") -> Iterator[str]:
    for name, value in table.items():
        if flag == "set" and isinstance(value, dict) and not prefix:  # TOML reads batch-norm.gradient as two tables
            yield from _assignments(flag, value, f"{name}.")
        elif flag == "axis":
            yield f"{name}={_listed(value) if isinstance(value, list) else value}"
        else:
            yield f"{prefix}{name}={value!r}"


def _listed(items: list[Any]) -> str:
    """The last comma makes `[117]` that size alone."""
    return ", ".join(map(str, items)) + ","


def _with_slashes(path: str) -> str:
    """A file that was written on Windows is checked on other systems too."""
    return path.replace("\\", "/")


def _with_locations(models: tuple[Section, ...], file: Path) -> Iterator[Section]:
    """TOML's parser keeps no lines, so this takes the next one that holds each model's name in quotes."""
    lines, start = file.read_text("utf-8-sig").split("\n"), 0
    for section in models:
        quoted = re.compile(f"[\"']{re.escape(section.model)}[\"']")
        start = next((index + 1 for index in range(start, len(lines)) if quoted.search(lines[index])), start)
        yield replace(section, location=Location(str(file), max(start, 1)))
