"""Settle which models a command is for, and each one's flags: those typed, then its own entry's, then the defaults."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import click
from click.core import ParameterSource

from ..errors import UsageError
from . import arguments, config
from .config import Config, Section
from .request import Request

_REFERENCES = ("loader", "loss", "step", "rules")
#: A flag that is given at one level sets these aside at the levels below it, since they could not go together.
_REPLACES = {"inputs": ("loader", "dims"), "loader": ("inputs", "example_size"), "loss": ("step",), "step": ("loss",)}
_NO_MODELS = (
    "name a model, as in nets.py:build, or list your models in pyproject.toml, each under [[tool.fxguard.models]] with "
    'model = "nets.py:build"'
)


class ModelTarget(NamedTuple):
    name: str  # in the summary
    request: Request
    section: Section


class Command:
    """The running command's flags, together with the project's configuration."""

    def __init__(self, values: dict[str, Any]) -> None:
        source = click.get_current_context().get_parameter_source
        self.typed = {name: value for name, value in values.items() if source(name) is not ParameterSource.DEFAULT}
        self.built_in = values
        if values["no_config"] and values["config"]:
            raise UsageError("--config cannot go with --no-config")
        self.config = Config(Path.cwd()) if values["no_config"] else config.read(values["config"])
        #: For what is no one model's, such as the outputs.
        self.values = self._layered(Section(), Path.cwd(), self.typed)

    def targets(self, names: Sequence[str], repair: bool) -> list[ModelTarget]:
        """With no names, every listed model. A name that is listed takes its flags from there."""
        if not names and not self.config.models and not self.config.scripts:
            raise UsageError(_NO_MODELS)
        sections = [
            section for name in dict.fromkeys(names) for section in self._entries(name) or [Section(model=name)]
        ]
        return [self._target(section, repair, self.typed) for section in sections or self.config.models]

    def values_for(self, script: Section) -> dict[str, Any]:
        """Return the flags of a script. One that is not listed has an empty section."""
        return self._layered(script, Path.cwd(), self.typed)

    def listing_of(self, words: Sequence[str]) -> Section:
        """Return the entry with this very command, where that means the same files, or else an empty one."""
        listed = self.config.scripts if self.config.folder == Path.cwd() else ()
        return next((section for section in listed if section.words == tuple(words)), Section())

    def beside(self, target: ModelTarget) -> list[ModelTarget]:
        """The other listed models, each with its own flags."""
        others = [section for section in self.config.models if section is not target.section]
        return [self._target(section, False, {}) for section in others]

    def _entries(self, name: str) -> list[Section]:
        wanted = _identity(name, Path.cwd())
        return [section for section in self.config.models if _identity(section.model, self.config.folder) == wanted]

    def _target(self, section: Section, repair: bool, typed: dict[str, Any]) -> ModelTarget:
        folder = self.config.folder if section.location else Path.cwd()
        name = self._name(section)
        try:
            request = arguments.request({**self._layered(section, folder, typed), "model": section.model}, repair)
        except UsageError as error:
            raise UsageError(
                f"{name}, which is listed at {section.location}: {error}" if section.location else str(error)
            ) from None
        accept = [*(replace(each, model=name) for each in section.accept), *self.config.defaults.accept]
        roots = (str(self.config.folder),) if self.config.file else ()
        request = replace(request, options={**request.options, "accept": accept}, folder=str(folder), roots=roots)
        return ModelTarget(name, request, section)

    def _name(self, section: Section) -> str:
        twins = [other for other in self.config.models if other.model == section.model]
        return f"{section.model} ({twins.index(section) + 1})" if len(twins) > 1 and section in twins else section.model

    def _layered(self, section: Section, folder: Path, typed: dict[str, Any]) -> dict[str, Any]:
        """`folder` is where the values will be used."""
        given: dict[str, Any] = {}
        here = self.config.folder
        for values, start in ((self.config.defaults.values, here), (section.values, here), (typed, Path.cwd())):
            replaced = {old for name in values for old in _REPLACES.get(name, ())}
            given = {name: value for name, value in given.items() if name not in replaced}
            given.update(values if start == folder else {name: _from(start, name, v) for name, v in values.items()})
        unset = {name: _unset(value) for name, value in self.built_in.items() if name in self.typed and name != "debug"}
        return {**self.built_in, **unset, **given}


def _unset(value: Any) -> Any:
    if isinstance(value, tuple):
        return ()
    return False if isinstance(value, bool) else None


def _from(folder: Path, name: str, value: Any) -> Any:
    """A flag's value with any path in it made absolute."""
    if isinstance(value, tuple):
        return tuple(_from(folder, name, item) for item in value)
    is_path = name in ("weights", "outputs") and value != "-"
    is_in_a_file = name in _REFERENCES and value.rpartition(":")[0].endswith(".py")
    return str(folder / Path(value).expanduser()) if is_path or is_in_a_file else value


def _identity(reference: str, folder: Path) -> tuple[object, str]:
    """The same for `nets.py:build`, `./nets.py:build` and `nets:build`."""
    where, _, name = reference.rpartition(":")
    file = folder / (where if where.endswith(".py") else f"{where.replace('.', '/')}.py")
    return (file.resolve() if file.is_file() else where), name
