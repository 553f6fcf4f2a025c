"""Find a caller of a function that did not run, and that an edit of the function might therefore break.

The search reads the project's source. It follows imports, aliases, and the callers of callers as far as a `forward`.
Where the source does not say what a name stands for, as in `thing.flat(x)`, that counts as a caller.
"""

from __future__ import annotations

import ast
import os
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field
from types import CodeType
from typing import NamedTuple

import torch

from ..contract.syntax import Function, first_line, last_line
from ..core.location import Location, Span
from .project_files import Project, SourceFile, last_name, modules_for

_SCOPES = (Function, ast.ClassDef, ast.Module)
_WHOLE_CALLS = ("forward", "__call__", "apply")  # `layer.forward(x)` calls the layer


class CallEnd(NamedTuple):
    """Where a call ends, which tells it from all others. Python 3.10 gives only the line that was running."""

    file: str
    line: int
    column: int | None

    @staticmethod
    def of(code: CodeType, offset: int, line: int) -> CallEnd:
        file, span = os.path.realpath(code.co_filename), Span.of_instruction(code, offset)
        return CallEnd(file, span.end_line, span.end_column) if span else CallEnd(file, line, None)


@dataclass
class Observed:
    """What is known of the models that an edit is verified on."""

    #: For each function that ran, by its file and first line, the calls that were under way then.
    calls: dict[tuple[str, int], set[CallEnd]] = field(default_factory=dict)
    #: The names of what is checked as a whole: the classes of the models with their bases, and any loss or step.
    roots: set[str] = field(default_factory=set)
    classes: set[str] = field(default_factory=set)  # those of all the models' modules

    def add_model(self, model: torch.nn.Module) -> None:
        self.roots.update(cls.__name__ for cls in type(model).__mro__)
        self.classes.update(cls.__name__ for module in model.modules() for cls in type(module).__mro__)

    def add(self, other: Observed) -> None:
        for function, ends in other.calls.items():
            self.calls.setdefault(function, set()).update(ends)
        self.roots |= other.roots
        self.classes |= other.classes


class _Use(NamedTuple):
    file: SourceFile
    node: ast.expr

    def __str__(self) -> str:
        scopes = [outer.name for outer in self.file.around(self.node) if isinstance(outer, (Function, ast.ClassDef))]
        place = Location(self.file.path, self.node.lineno)
        return f"{'.'.join(reversed(scopes))} at {place}" if scopes else str(place)


def names_around(text: bytes, line: int) -> list[str]:
    """The classes and functions that hold a line, outermost first. Unlike the line's number, these outlast edits."""
    scopes = [node for node in ast.walk(ast.parse(text)) if isinstance(node, (Function, ast.ClassDef))]
    return [scope.name for scope in scopes if scope.lineno <= line <= last_line(scope)]


def unrun_caller(project: Project, path: str, names: list[str], observed: Observed) -> str:
    """In words, a caller that did not run of the function with these `names_around` it. Nothing if all of them ran."""
    file = project.file(path)
    for function in (node for node in file.parents if isinstance(node, Function)):
        if [function.name] == names[-1:] and names_around(file.content, function.lineno) == names:
            ran = observed.calls.get((path, first_line(function)), ())
            if use := _CallerSearch(project, observed, ran).start(file, function):
                name = ".".join(names)
                return f"{name} is also used by {use}, which did not run, so the edit might change what that gets"
    return ""


class _CallerSearch:
    def __init__(self, project: Project, observed: Observed, ran: Collection[CallEnd]) -> None:
        """`ran` has the calls that led to the edited function."""
        self.project, self.observed, self.ran = project, observed, ran
        self.seen: set[ast.AST] = set()

    def start(self, file: SourceFile, function: Function) -> _Use | None:
        owner = file.parents[function]
        if isinstance(owner, ast.ClassDef) and function.name in _WHOLE_CALLS:
            return self.unrun_layer(self.uses_of(file, owner))
        return self.unrun(self.uses_of(file, function))

    def unrun_layer(self, uses: Iterable[_Use]) -> _Use | None:
        """Among the uses of a layer's class: an instance that no checked model has, or a call that did not run."""
        for use in uses:
            parent, holder = use.file.parents[use.node], use.file.class_around(use.node)
            if isinstance(parent, ast.ClassDef) and parent not in self.seen:  # a subclass
                self.seen.add(parent)
                found = self.unrun_layer(self.uses_of(use.file, parent))
            elif isinstance(parent, ast.Call) and parent.func is use.node:
                is_checked = holder is None or holder.name in self.observed.classes
                found = self.unrun(self.aliases_of(use) or ()) if is_checked else use
            else:
                found = self.unrun([use]) if isinstance(parent, ast.Attribute) else None
            if found:
                return found
        return None

    def unrun(self, uses: Iterable[_Use]) -> _Use | None:
        for use in uses:
            if use.node not in self.seen:
                self.seen.add(use.node)
                if found := self.unrun_through(use):
                    return found
        return None

    def unrun_through(self, use: _Use) -> _Use | None:
        """The use itself if it did not run, or else a use of its alias or of the function around it that did not."""
        parent = use.file.parents[use.node]
        if isinstance(parent, ast.Attribute):  # `flat.__name__` calls nothing
            return self.unrun_through(_Use(use.file, parent)) if parent.attr in _WHOLE_CALLS else None
        if self.has_run(use):
            outer = next((node for node in use.file.around(use.node) if isinstance(node, Function)), None)
            is_inner = outer is not None and outer.name not in _WHOLE_CALLS and not outer.name.startswith("__")
            return self.unrun(self.uses_of(use.file, outer)) if outer and is_inner else None
        is_called = isinstance(parent, ast.Call) and parent.func is use.node
        aliases = None if is_called else self.aliases_of(use)
        if aliases is None:
            return use
        found = self.unrun(aliases)
        # If no use of the name has run, it may as well hold a result, as after `y = checkpoint(flat, x)`.
        is_doubtful = isinstance(parent, ast.Call) and not any(map(self.has_run, aliases))
        return use if found and is_doubtful else found

    def has_run(self, use: _Use) -> bool:
        """Whether the function ran during the call that this use makes, or during one that it is passed to."""
        calls = []
        for outer in use.file.around(use.node):
            if isinstance(outer, ast.Call):
                calls.append(outer)
            if isinstance(outer, ast.stmt) or (isinstance(outer, ast.Call) and outer.func is use.node):
                break
        path = use.file.path
        ends = [CallEnd(path, last_line(call), call.end_col_offset) for call in calls]
        ends += [CallEnd(path, line, None) for call in calls for line in range(call.lineno, last_line(call) + 1)]
        return any(end in self.ran for end in ends)

    def aliases_of(self, use: _Use) -> list[_Use] | None:
        """The uses of the names that this one is assigned to. None if it is not assigned."""
        statement = next(outer for outer in use.file.around(use.node) if isinstance(outer, ast.stmt))
        if not isinstance(statement, (ast.Assign, ast.AnnAssign)):
            return None
        found: list[_Use] = []
        for target in statement.targets if isinstance(statement, ast.Assign) else [statement.target]:
            for part in target.elts if isinstance(target, ast.Tuple) else [target]:
                if isinstance(part, ast.Name):
                    found += self.uses_of_name(use.file, statement, part.id)
                elif isinstance(part, ast.Attribute):
                    found += self.uses_of_attribute(use.file.class_around(part), part.attr)
                else:
                    return None
        return found

    def uses_of(self, file: SourceFile, definition: Function | ast.ClassDef) -> Iterator[_Use]:
        """A root has none, since the example stands for what its callers give it."""
        if definition.name not in self.observed.roots:
            yield from self.uses_of_name(file, definition, definition.name)

    def uses_of_name(self, file: SourceFile, statement: ast.stmt, name: str) -> Iterator[_Use]:
        """Of a name that this statement binds, in a function, in a class or as a global."""
        scope = next(outer for outer in file.around(statement) if isinstance(outer, _SCOPES))
        if isinstance(scope, ast.ClassDef):
            yield from self.uses_of_attribute(scope, name)
        elif isinstance(scope, ast.Module):
            yield from self.uses_of_global(file, name)
        else:
            names = [node for node in ast.walk(scope) if isinstance(node, ast.Name)]
            yield from (_Use(file, node) for node in names if _reads(node, name))

    def uses_of_global(self, home: SourceFile, name: str) -> Iterator[_Use]:
        for source, known in sorted(self.project.names_for(home, name), key=lambda pair: (pair[0].path, pair[1])):
            for node in source.parents:
                if isinstance(node, ast.Name) and _reads(node, known) and not _is_local(source, node):
                    yield _Use(source, node)
            for use, receiver in self.attributes(known):
                if any(source.is_named(module, use.file, level) for module, level in modules_for(use.file, receiver)):
                    yield use

    def uses_of_attribute(self, owner: ast.ClassDef | None, name: str) -> Iterator[_Use]:
        family = self.project.family_of(owner) if owner else None
        for use, receiver in self.attributes(name):
            if family is None or self.may_be_of(use, receiver, family):
                yield use

    def may_be_of(self, use: _Use, receiver: ast.expr, family: set[str]) -> bool:
        """Whether the receiver of an attribute may be one of these classes, or an instance of one."""
        holder, name = use.file.class_around(use.node), last_name(receiver)
        if holder and ast.unparse(receiver).partition("(")[0] in ("self", "cls", "super", "type", "self.__class__"):
            return holder.name in family
        if name and self.project.classes_named(name):
            return name in family
        modules = modules_for(use.file, receiver)
        if modules and not any(self.is_in_project(use.file, module, level) for module, level in modules):
            return False
        return not hasattr(torch.Tensor, last_name(use.node))  # most `x.flatten()` are a tensor's

    def is_in_project(self, importer: SourceFile, dotted: str, level: int) -> bool:
        parts = dotted.split(".")
        starts = [".".join(parts[:count]) for count in range(1, len(parts) + 1)]
        files = self.project.files.values()
        return bool(level) or any(file.is_named(start, importer) for file in files for start in starts)

    def attributes(self, name: str) -> Iterator[tuple[_Use, ast.expr]]:
        """Each `receiver.name` and `getattr(receiver, "name")` in the project, with its receiver."""
        for file in self.project.mentioning(name):
            for node in file.parents:
                match node:
                    case ast.Attribute(receiver, attribute, ast.Load()) if attribute == name:
                        yield _Use(file, node), receiver
                    case ast.Call(ast.Name("getattr"), [receiver, ast.Constant(text), *_]) if text == name:
                        yield _Use(file, node), receiver


def _reads(node: ast.Name, name: str) -> bool:
    return node.id == name and isinstance(node.ctx, ast.Load)


def _is_local(file: SourceFile, use: ast.Name) -> bool:
    """Whether a function around the use has a parameter or a variable of that name."""
    for function in (outer for outer in file.around(use) if isinstance(outer, (Function, ast.Lambda))):
        for node in ast.walk(function):
            if isinstance(node, ast.arg) and node.arg == use.id:
                return True
            if isinstance(node, ast.Name) and node.id == use.id and isinstance(node.ctx, ast.Store):
                return True
    return False
