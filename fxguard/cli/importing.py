"""Import the user's files, and forget them again, so that one worker can serve several models or versions of one."""

from __future__ import annotations

import ast
import contextlib
import importlib
import importlib.machinery
import importlib.util
import io
import itertools
import linecache
import os
import sys
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any
from unittest import mock

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from ..contract import syntax
from ..core.code import is_users_file, raised_at
from ..core.location import Location
from ..emit.imports import Imports, import_as
from ..errors import UsageError, describe
from ..isolate import settings
from ..record.locate import caller

_MOST_BACKWARDS = 3  # while a file is imported: it may test itself, but more is a training loop
_MOST_NAMES = 12  # that an error offers
MAIN_GUARD = 'move that code under `if __name__ == "__main__":`'
_folders: list[str] = []  # that were put on the path for the present model
_aliases: dict[str, str] = {}  # the names that its files got in place of their own, which were taken
_first_packages: set[str] = set()  # those that were imported when this process began its first model
_left_behind: set[str] = set()  # those that earlier models have imported since, and that were not forgotten
_patched: set[str] = set()  # the libraries' modules that hold code of a model's


class _Trains(BaseException):
    """Not an Exception, so that the script's own handlers let it pass."""


@contextlib.contextmanager
def fresh(folder: str, roots: Sequence[str], edited: Mapping[str, bytes] | None = None) -> Iterator[None]:
    """Whatever is imported from the project inside is forgotten afterwards. `edited` stands in for those files."""
    packages = {name for name in sys.modules if "." not in name}
    if not _first_packages:
        _first_packages.update(packages)
    _left_behind.clear()
    _left_behind.update(packages - _first_packages)
    start = os.getcwd()
    with mock.patch.object(sys, "path", [*sys.path, *roots]), mock.patch.dict(os.environ), settings.restored():
        os.chdir(folder)
        _folders[:] = roots
        _aliases.clear()
        importlib.invalidate_caches()
        try:
            with _standing_in(edited or {}):
                yield
        finally:
            _note_patched_libraries()
            for name in [name for name in project_modules() if name.partition(".")[0] not in packages]:
                del sys.modules[name]
            os.chdir(start)


def has_patched_a_library() -> bool:
    """Whether a model has put code of its own into an installed library, where later models would meet it."""
    return bool(_patched)


def _note_patched_libraries() -> None:
    """Only the libraries that the project's modules name are searched. `serving` watches torch."""
    own = {name for name in project_modules() if name.partition(".")[0] not in _first_packages}
    named = [value for name in own for value in vars(sys.modules[name]).values()]
    homes = {value.__name__ if type(value) is ModuleType else value.__module__ for value in filter(_is_code, named)}
    libraries = {str(home).partition(".")[0] for home in homes - own} - {"torch", "fxguard", "builtins"}
    for name, module in list(sys.modules.items()):
        if name.partition(".")[0] in libraries and name not in own:
            values = list(getattr(module, "__dict__", {}).values())
            values += [member for value in values if issubclass(type(value), type) for member in vars(value).values()]
            if any(type(value) is not ModuleType and _is_code(value) and value.__module__ in own for value in values):
                _patched.add(name)


def _is_code(value: Any) -> bool:
    return type(value) in (ModuleType, FunctionType) or issubclass(type(value), type)


def project_modules() -> dict[str, str]:
    """The imported modules that no installer has put there, each with its file or folder."""
    found = {}
    for name, module in list(sys.modules.items()):
        space = vars(module) if isinstance(module, ModuleType) else {}
        file, spec = space.get("__file__"), space.get("__spec__")
        place = file if isinstance(file, str) and file.endswith(".py") else None
        if not file and spec is not None:  # a package with no __init__.py
            place = next(iter(spec.submodule_search_locations or ()), None)
        if place and is_users_file(place):
            found[name] = os.path.realpath(place)
    return found


def needed_to_load() -> Imports:
    """What another process needs, to import the present model's classes under the same names."""
    return Imports(list(dict.fromkeys(_folders)), dict(_aliases))


@contextlib.contextmanager
def _standing_in(edited: Mapping[str, bytes]) -> Iterator[None]:
    get_code = importlib.machinery.SourceFileLoader.get_code
    shown = []

    def get_edited_code(loader: importlib.machinery.SourceFileLoader, name: str) -> CodeType | None:
        content = edited.get(os.path.realpath(loader.path))
        if content is None:
            return get_code(loader, name)
        lines = io.StringIO(importlib.util.decode_source(content)).readlines()
        linecache.cache[loader.path] = len(content), None, lines, loader.path  # with no time, it is never read anew
        shown.append(loader.path)
        return compile(content, loader.path, "exec", dont_inherit=True)

    try:
        with mock.patch.object(importlib.machinery.SourceFileLoader, "get_code", get_edited_code):
            yield
    finally:
        for path in shown:
            linecache.cache.pop(path, None)


def attribute(reference: str) -> Any:
    """The object that `package.module:name` or `path/to/file.py:name` names."""
    where, _, name = reference.rpartition(":")
    return _look_up(_module(where), where, name)


def attribute_with_location(reference: str) -> tuple[Any, Location]:
    """Also the last line that gives the name its value, or else the first of its file."""
    where, _, name = reference.rpartition(":")
    module = _module(where)
    path = getattr(module, "__file__", None) or where
    file = syntax.read(path) if is_users_file(path) else None
    assignments = [node for node in file.tree.body if isinstance(node, ast.Assign)] if file else []
    lines = [node.lineno for node in assignments if name in map(syntax.dotted_name, node.targets)]
    return _look_up(module, where, name), Location(path, lines[-1] if lines else 1)


def _look_up(module: ModuleType, where: str, name: str) -> Any:
    value: Any = module
    for part in name.split("."):
        if not hasattr(value, part):
            known = [n for n, v in getattr(value, "__dict__", {}).items() if callable(v) and not n.startswith("_")]
            offer = ", ".join(known[:_MOST_NAMES]) or "nothing callable"
            raise UsageError(f"{where} has no attribute {name!r}; it has {offer}")
        value = getattr(value, part)
    return value


def with_place(error: BaseException) -> str:
    place = raised_at(error)
    return describe(error) + (f" (at {place})" if place and not isinstance(error, SyntaxError) else "")


def _module(where: str) -> ModuleType:
    try:
        with _refusing_to_train():
            return _import_file(Path(where).expanduser()) if where.endswith(".py") else _import_module(where)
    except UsageError:
        raise
    except _Trains as trains:
        raise UsageError(f"{where} trains when it is imported (at {trains}): {MAIN_GUARD}") from None
    except SystemExit as error:  # as when it parses arguments
        raise UsageError(
            f"{where} runs as a script when it is imported, and exits: {with_place(error)}; {MAIN_GUARD}"
        ) from error
    except Exception as error:
        raise UsageError(f"importing {where} failed: {with_place(error)}") from error


@contextlib.contextmanager
def _refusing_to_train() -> Iterator[None]:
    """Before the first update, so that the script cannot overwrite a checkpoint with what it has learnt."""
    backward, calls_left = torch.autograd.backward, float(_MOST_BACKWARDS)

    def refuse(*_: Any) -> None:
        raise _Trains(caller())

    def counted_backward(*args: Any, **kwargs: Any) -> None:
        nonlocal calls_left
        calls_left -= 1
        if calls_left < 0:
            refuse()
        backward(*args, **kwargs)

    try:
        with register_optimizer_step_pre_hook(refuse), mock.patch.object(torch.autograd, "backward", counted_backward):
            yield
    finally:
        calls_left = float("inf")  # a module may have imported it by name


def _add_to_path(*folders: Path) -> None:
    for name, folder in itertools.product(_left_behind, folders):
        if (folder / f"{name}.py").is_file() or (folder / name / "__init__.py").is_file():
            # The supervisor answers this with a new worker.
            raise UsageError(f"an earlier model has imported another {name} than the one in {folder}")
    sys.path[:0] = map(str, folders)
    _folders.extend(map(str, folders))


def _import_module(name: str) -> ModuleType:
    _add_to_path(Path.cwd())
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):
            raise
        raise UsageError(f"there is no module {name!r}: run from its folder, or write path/to/file.py:name") from error


def _import_file(path: Path) -> ModuleType:
    """Import it under the name that its own project would, so that relative imports and saved models work."""
    if not path.is_file():
        raise UsageError(f"there is no file {str(path)!r}")
    path = path.resolve()
    top = _top_of_package(path)
    _add_to_path(top.parent, path.parent, Path.cwd())
    inner = [] if top == path else list(path.with_suffix("").relative_to(top).parts)
    name = top.stem if top == path else top.name
    if "." in name or not _is_at(name, top):
        name = f"{name.replace('.', '_')}_model"
        if _aliases.get(name) != str(top) or name not in sys.modules:
            _aliases[name] = str(top)
            import_as(name, top)
    return importlib.import_module(".".join([name, *inner]).removesuffix(".__init__"))


def _top_of_package(path: Path) -> Path:
    """The outermost folder of the file's package, or the file if it is in none."""
    if "." in path.stem:
        return path
    folders = list(path.parents)[:-1]
    depth = len(list(itertools.takewhile(lambda folder: (folder / "__init__.py").is_file(), folders)))
    file = syntax.read(str(path))
    imports = [node for node in ast.walk(file.tree) if isinstance(node, ast.ImportFrom)] if file else []
    needed = max((node.level for node in imports), default=0)
    if needed > depth:  # folders with no __init__.py, which are packages as `python -m` would see them from here
        depth = min(max(needed, folders.index(Path.cwd()) if Path.cwd() in folders else 0), len(folders))
    return folders[depth - 1] if depth else path


def _is_at(name: str, path: Path) -> bool:
    """Whether importing the name gives this file or folder."""
    spec = getattr(sys.modules[name], "__spec__", None) if name in sys.modules else importlib.util.find_spec(name)
    places = [spec.origin, *(spec.submodule_search_locations or ())] if spec else []
    return any(place and Path(place).resolve() == path for place in places)
