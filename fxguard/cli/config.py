"""Read `[tool.fxguard]` into the values that the same flags would have."""

from __future__ import annotations

import re
import shlex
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
_OF_A_LISTED_SCRIPT = flags.by_key(*flags.SHARED_WITH_A_SCRIPT, *flags.OF_A_SCRIPT)
_TAKE_A_TABLE = ("arg", "set", "axis")


@dataclass(frozen=True, eq=False)
class Section:
    """The defaults, or one listed model or script."""

    values: dict[str, Any] = field(default_factory=dict)  # by the names that click gives the flags
    accept: tuple[Acceptance, ...] = ()
    model: str = ""  # as it is written in the file
    location: Location | None = None
    words: tuple[str, ...] = ()  # a script's command


@dataclass(frozen=True)
class Config:
    folder: Path  # its paths start from here
    defaults: Section = field(default_factory=Section)
    models: tuple[Section, ...] = ()
    file: Path | None = None
    scripts: tuple[Section, ...] = ()


def read(path: str | None) -> Config:
    """From that file, or else from the nearest that has the table. With no such file, it is empty."""
    settings = project.find_settings() if path is None else project.read_settings(Path(path))
    if settings is None and path is not None:
        raise UsageError(f"{path} has no [tool.fxguard]")
    if settings is None:
        return Config(Path.cwd())
    file, table = settings
    name = Location(str(file), 1).short_file
    everything = {**_OF_A_MODEL, **_OF_THE_OUTPUT, **_OF_A_SCRIPT}
    listed_models, listed_scripts = _entries(table, "models", name), _entries(table, "scripts", name)
    defaults = _section(table, everything, ("models", "scripts"), f"{name}, [tool.fxguard]")
    models = tuple(_model(entry, f"{name}, model {number}") for number, entry in listed_models)
    scripts = tuple(_script(entry, f"{name}, script {number}") for number, entry in listed_scripts)
    return Config(
        file.parent, defaults, tuple(_with_locations(models, file)), file, tuple(_with_locations(scripts, file))
    )


def _entries(table: Mapping[str, Any], key: str, name: str) -> list[tuple[int, Any]]:
    listed = table.get(key, [])
    if not isinstance(listed, list):
        raise UsageError(
            f"{name}: {key} must be a list: give each the heading [[tool.fxguard.{key}]], with two brackets"
        )
    return list(enumerate(listed, 1))


def _script(entry: Any, where: str) -> Section:
    table = entry if isinstance(entry, dict) else {"command": entry}
    section, given = _section(table, _OF_A_LISTED_SCRIPT, ("command",), where), table.get("command")
    try:
        words = shlex.split(given) if isinstance(given, str) else given
    except ValueError as error:
        raise UsageError(f"{where}: cannot read the command {given!r}: {error}") from None
    if not isinstance(words, list) or not words or any(type(word) not in (str, int, float) for word in words):
        raise UsageError(f'{where}: it needs a key such as command = "train.py --epochs 90"')
    return replace(section, words=tuple(map(str, words)), model=given if isinstance(given, str) else str(words[0]))


def _model(entry: Any, where: str) -> Section:
    table = {"model": entry} if isinstance(entry, str) else entry
    if not isinstance(table, dict):
        raise UsageError(f'{where}: write a table with a key such as model = "nets.py:build", not {entry!r}')
    if misplaced := [key for key in table if key in _OF_THE_OUTPUT]:
        raise UsageError(f"{where}: {misplaced[0]!r} is for all models together, so move it up under [tool.fxguard]")
    section = _section(table, _OF_A_MODEL, ("model",), where)
    if not isinstance(table.get("model"), str) or not table["model"].strip():
        raise UsageError(f'{where}: it needs a key such as model = "nets.py:build"')
    return replace(section, model=_with_slashes(table["model"].strip()))


def _section(
    table: Mapping[str, Any], parameters: Mapping[str, click.Parameter], own_keys: tuple[str, ...], where: str
) -> Section:
    values = {}
    try:
        for key, value in table.items():
            flag = key.replace("_", "-")
            if flag in parameters:
                if parameters[flag].name in values:
                    raise UsageError(f"{flag!r} is given twice")
                values[str(parameters[flag].name)] = _value(flag, value, parameters[flag])
            elif key not in ("accept", *own_keys):
                raise UsageError(unknown_key(key, [*parameters, "accept", *own_keys]))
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
    """TOML's parser keeps no lines, so this takes the next one that holds each entry's name in quotes."""
    lines, start = file.read_text("utf-8-sig").split("\n"), 0
    for section in models:
        quoted = re.compile(f"[\"']{re.escape(section.model)}[\"']")
        start = next((index + 1 for index in range(start, len(lines)) if quoted.search(lines[index])), start)
        yield replace(section, location=Location(str(file), max(start, 1)))
