"""Let a saved model find the files that the command line imported by path. Saved models name `provide`."""

from __future__ import annotations

import importlib.machinery
import importlib.util
import operator
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any


def import_as(name: str, path: Path) -> ModuleType:
    """Import a file or a folder under a name that Python's search would not give it."""
    file = path / "__init__.py" if path.is_dir() else path
    if file.is_file():
        spec = importlib.util.spec_from_file_location(name, file)
    else:
        spec = importlib.machinery.ModuleSpec(name, None, is_package=True)
        spec.submodule_search_locations = [str(path)]
    assert spec is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    if file.is_file() and spec.loader:
        spec.loader.exec_module(module)
    return module


def provide(folders: Sequence[str], aliases: Mapping[str, str]) -> None:
    """The folders go last on the path, so whatever the loading program can import by itself comes first."""
    sys.path += [folder for folder in folders if folder not in sys.path and Path(folder).is_dir()]
    for name, path in aliases.items():
        if name not in sys.modules and Path(path).exists():
            import_as(name, Path(path))


@dataclass(frozen=True)
class Imports:
    """Unpickling it calls `provide`."""

    folders: Sequence[str]
    aliases: Mapping[str, str]

    def __reduce__(self) -> tuple[Any, ...]:
        return provide, (list(self.folders), dict(self.aliases))


@dataclass(frozen=True)
class AfterImports:
    """Unpickles as the model itself."""

    imports: Imports
    model: Any

    def __reduce__(self) -> tuple[Any, ...]:
        return operator.getitem, ((self.imports, self.model), 1)
