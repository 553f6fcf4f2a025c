"""The Python files of the user's project, and what their imports and classes say about a name."""

from __future__ import annotations

import ast
import os
import warnings
from collections.abc import Iterable, Iterator
from functools import cached_property
from pathlib import Path

from ..core.code import is_users_file

_FXGUARD = Path(__file__).resolve().parents[2]  # a checkout, whose files count as imported from a project
_NOT_SOURCE = frozenset({"site-packages", "dist-packages", "node_modules", "__pycache__"})


class SourceFile:
    def __init__(self, path: str) -> None:
        self.path, self.content = path, Path(path).read_bytes()

    @cached_property
    def tree(self) -> ast.Module:
        """Empty for a file that Python could not run either."""
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                return ast.parse(self.content)
        except (SyntaxError, ValueError):
            return ast.Module([], [])

    @cached_property
    def parents(self) -> dict[ast.AST, ast.AST]:
        return {child: node for node in ast.walk(self.tree) for child in ast.iter_child_nodes(node)}

    def around(self, node: ast.AST) -> Iterator[ast.AST]:
        """The nodes that hold this one, innermost first."""
        while node in self.parents:
            node = self.parents[node]
            yield node

    def class_around(self, node: ast.AST) -> ast.ClassDef | None:
        return next((outer for outer in self.around(node) if isinstance(outer, ast.ClassDef)), None)

    def is_named(self, module: str, importer: SourceFile, level: int = 0) -> bool:
        """Whether an import of `module` may mean this file. Any folder above it may be on Python's path."""
        path = Path(self.path)
        own = path.parent.parts if path.stem == "__init__" else path.with_suffix("").parts
        parts = tuple(filter(None, module.split(".")))
        if level:
            return own == (*Path(importer.path).parts[:-level], *parts)
        return own[-len(parts) :] == parts


class Project:
    """The Python files below a root, and those beside any imported file that lies elsewhere."""

    def __init__(self, root: Path, imported: Iterable[str]) -> None:
        self.root, self.imported = root, [Path(path) for path in imported if path.endswith(".py")]

    @cached_property
    def files(self) -> dict[str, SourceFile]:
        elsewhere = {path.parent for path in self.imported if not path.is_relative_to(_FXGUARD)}
        found = [*_files_below(self.root), *(str(path) for folder in elsewhere for path in folder.glob("*.py"))]
        paths = sorted(set(map(os.path.realpath, found)))
        return {path: SourceFile(path) for path in paths if os.path.isfile(path) and os.access(path, os.R_OK)}

    def file(self, path: str) -> SourceFile:
        if path not in self.files:
            self.files[path] = SourceFile(path)
        return self.files[path]

    def mentioning(self, name: str) -> list[SourceFile]:
        """Only these need be parsed. A name that is not ASCII depends on the file's encoding."""
        found = [file for file in self.files.values() if not name.isascii() or name.encode() in file.content]
        return [file for file in found if is_users_file(file.path)]

    def names_for(self, home: SourceFile, name: str) -> set[tuple[SourceFile, str]]:
        """The names that a global of one file has in each file, through any chain of `from ... import`."""
        found, waiting = {(home, name)}, [(home, name)]
        while waiting:
            source, known = waiting.pop()
            for file in {*self.mentioning(known), *self.mentioning("import *")}:
                new = {(file, alias) for alias in _imported_as(file, source, known)} - found
                found |= new
                waiting += new
        return found

    def family_of(self, cls: ast.ClassDef) -> set[str]:
        """The names of the classes whose instances may have this one's methods, and of all their bases."""
        heirs, waiting = {cls.name: cls}, [cls.name]
        while waiting:
            name = waiting.pop()
            for other in self._classes_mentioning(name):
                if name in _base_names(other) and other.name not in heirs:
                    heirs[other.name] = other
                    waiting.append(other.name)
        family, waiting = set(heirs), [name for heir in heirs.values() for name in _base_names(heir)]
        while waiting:
            name = waiting.pop()
            if name not in family:
                family.add(name)
                waiting += [base for other in self.classes_named(name) for base in _base_names(other)]
        return family

    def classes_named(self, name: str) -> list[ast.ClassDef]:
        return [cls for cls in self._classes_mentioning(name) if cls.name == name]

    def _classes_mentioning(self, name: str) -> list[ast.ClassDef]:
        return [node for file in self.mentioning(name) for node in file.parents if isinstance(node, ast.ClassDef)]


def modules_for(file: SourceFile, expression: ast.expr) -> list[tuple[str, int]]:
    """The modules that a dotted name may stand for, by the file's imports. Each has the level of a relative import."""
    first, dot, rest = ast.unparse(expression).partition(".")
    found = []
    for node in file.parents:
        if isinstance(node, ast.Import):
            bound = {alias.asname or alias.name.partition(".")[0]: alias for alias in node.names}
            if first in bound:
                found.append(((bound[first].name if bound[first].asname else first) + dot + rest, 0))
        elif isinstance(node, ast.ImportFrom):
            names = [alias.name for alias in node.names if (alias.asname or alias.name) == first]
            found += [(f"{node.module or ''}.{name}{dot}{rest}", node.level) for name in names]
    return found


def last_name(expression: ast.AST) -> str:
    """`Base` for `Base`, `layers.Base` and `Base[T]`."""
    if isinstance(expression, ast.Subscript):
        return last_name(expression.value)
    return expression.attr if isinstance(expression, ast.Attribute) else getattr(expression, "id", "")


def _base_names(cls: ast.ClassDef) -> list[str]:
    return list(filter(None, map(last_name, cls.bases)))


def _imported_as(file: SourceFile, source: SourceFile, name: str) -> Iterator[str]:
    for node in file.parents:
        if isinstance(node, ast.ImportFrom) and source.is_named(node.module or "", file, node.level):
            yield from (alias.asname or name for alias in node.names if alias.name in (name, "*"))


def _files_below(root: Path) -> Iterator[str]:
    for folder, folders, files in os.walk(root):
        is_environment = "pyvenv.cfg" in files or "conda-meta" in folders
        folders[:] = [name for name in folders if not (is_environment or name.startswith(".") or name in _NOT_SOURCE)]
        yield from (os.path.join(folder, name) for name in files if name.endswith(".py"))
