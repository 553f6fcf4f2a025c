"""Find expressions in a source file."""

from __future__ import annotations

import ast
import functools
import linecache
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from ..core.location import Location, Span
from .written import Origin, Written, arms

Function = ast.FunctionDef | ast.AsyncFunctionDef
Scope = Function | ast.Module
_OPERATIONS = (ast.Call, ast.BinOp, ast.Subscript, ast.Compare)
_NEW_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda, ast.ClassDef)


@dataclass(frozen=True, eq=False)
class File:
    path: str
    lines: list[str]  # without their ends
    tree: ast.Module

    @functools.cached_property
    def imports(self) -> frozenset[str]:
        statements = (node for node in self._nodes if isinstance(node, (ast.Import, ast.ImportFrom)))
        return frozenset(alias.asname or alias.name.partition(".")[0] for node in statements for alias in node.names)

    @functools.cached_property
    def _nodes(self) -> list[ast.AST]:
        """Each comes before those inside it."""
        return list(ast.walk(self.tree))

    @functools.cached_property
    def _functions(self) -> list[Function]:
        return [node for node in self._nodes if isinstance(node, Function)]

    @functools.cached_property
    def _operations(self) -> list[ast.expr]:
        return [node for node in self._nodes if isinstance(node, _OPERATIONS)]

    def function_at(self, line: int) -> Function | None:
        """Return the function whose code object starts at this line."""
        return next((node for node in self._functions if first_line(node) == line), None)

    def scope_around(self, line: int) -> Scope:
        around = [node for node in self._functions if node.lineno <= line <= last_line(node)]
        return around[-1] if around else self.tree

    def is_method(self, function: Function) -> bool:
        """Whether the function's first parameter is its object or its class, by whatever name."""
        is_static = any(dotted_name(decorator) == "staticmethod" for decorator in function.decorator_list)
        is_in_a_class = any(isinstance(node, ast.ClassDef) and function in node.body for node in self._nodes)
        is_named_self = [parameter.arg for parameter in function.args.args[:1]] == ["self"]
        return is_named_self or (is_in_a_class and not is_static)

    def called_from(self, scope: Scope) -> list[Function]:
        """Return this file's functions and methods whose names the scope calls."""
        names = {callee_name(node) for node in own_nodes(scope) if isinstance(node, ast.Call)}
        return [function for function in self._functions if function.name in names]

    def running_at(self, location: Location, name: str = "") -> Expression | None:
        """Return the call or operation at a location. Without a span, it must be the line's one call of that name."""
        if span := location.span:
            # In a chain of methods over several lines, Python starts the span at the method's name.
            end = span.end_line, span.end_column
            found = [node for node in self._operations if (last_line(node), node.end_col_offset) == end]
            found = [node for node in found if _span(node) == span] or [n for n in found if isinstance(n, ast.Call)]
        else:
            calls = [node for node in self._operations if name and callee_name(node) == name]
            found = [node for node in calls if location.line in (node.lineno, Expression(self, node).line)]
        return Expression(self, found[0]) if len(found) == 1 else None

    def characters(self, line: int, column: int) -> int:
        """Return in characters a column of `ast`, which counts bytes."""
        return len(self.lines[line - 1].encode()[:column].decode())


class Expression(NamedTuple):
    file: File
    node: ast.expr

    @property
    def line(self) -> int:
        """As a traceback gives it: for a method, the line of its name."""
        method = self._method()
        return last_line(method) if method else self.node.lineno

    @property
    def location(self) -> Location:
        return Location(self.file.path, self.line)

    @property
    def column(self) -> int:
        """Where it starts on its first line, in characters."""
        return self.file.characters(self.node.lineno, self.node.col_offset)

    @property
    def underlined(self) -> tuple[int, int]:
        """The columns on `line` that show it. In a chain such as `f(x).squeeze()`, that is the last link."""
        span, method = _span(self.node), self._method()
        start = self.column
        if method and (self.line != span.line or not dotted_name(method)):
            start = self.file.characters(self.line, _span(method).end_column) - len(method.attr)
        if span.end_line > self.line:
            return start, len(self.file.lines[self.line - 1].rstrip())
        return start, self.file.characters(span.end_line, span.end_column)

    @property
    def text(self) -> str:
        span = _span(self.node)
        lines = self.file.lines[span.line - 1 : span.end_line]
        lines[-1] = lines[-1][: self.file.characters(span.end_line, span.end_column)]
        return "\n".join(lines)[self.column :]

    @property
    def is_returned(self) -> bool:
        scope = self.file.scope_around(self.line)
        return not isinstance(scope, ast.Module) and self.node in returned(scope)

    def written(self) -> Written:
        scope = self.file.scope_around(self.line)
        if isinstance(scope, ast.Module):
            return Written(self.text, self.file.imports)
        parameters = [parameter.arg for parameter in (*scope.args.posonlyargs, *scope.args.args)]
        own = {node.id for node in own_nodes(scope) if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}
        imports = self.file.imports - {*parameters, *own}
        origins = [
            (name, Origin(ast.unparse(arm), lines_of(arm))) for name, value in assignments(scope) for arm in arms(value)
        ]
        inputs = tuple(parameters[1:] if self.file.is_method(scope) else parameters)
        return Written(self.text, imports, inputs, tuple(origins), len(returned(scope)), lines_of(self.node))

    def _method(self) -> ast.Attribute | None:
        return self.node.func if isinstance(self.node, ast.Call) and isinstance(self.node.func, ast.Attribute) else None


def read(path: str) -> File | None:
    """Return a file's syntax tree. None if there is no such text, as in a REPL, or if it is no Python any more."""
    return _parsed(path, text_of(path))


def text_of(path: str) -> str:
    """Return a file's text as a traceback would show it now, or nothing if there is none."""
    linecache.checkcache(path)
    return "".join(linecache.getlines(path))


@functools.lru_cache(maxsize=64)
def _parsed(path: str, text: str) -> File | None:
    try:
        return File(path, text.split("\n"), ast.parse(text)) if text else None
    except (SyntaxError, ValueError, RecursionError):
        return None


def own_nodes(scope: ast.AST) -> Iterator[ast.AST]:
    """Yield a scope's nodes in source order, without those of the functions and classes that it defines."""
    for child in ast.iter_child_nodes(scope):
        yield child
        if not isinstance(child, _NEW_SCOPES):
            yield from own_nodes(child)


@functools.lru_cache(maxsize=256)
def assignments(scope: ast.AST) -> list[tuple[str, ast.expr]]:
    """Return each target as text, with its value."""
    found = []
    for node in own_nodes(scope):
        if isinstance(node, (ast.Assign, ast.AnnAssign)) and node.value:
            for target in node.targets if isinstance(node, ast.Assign) else [node.target]:
                pairs = [(target, node.value)]
                if isinstance(target, ast.Tuple) and isinstance(node.value, ast.Tuple):
                    pairs = list(zip(target.elts, node.value.elts, strict=False))
                found += [(ast.unparse(each), value) for each, value in pairs]
    return found


def returned(function: Function) -> list[ast.expr]:
    return [node.value for node in own_nodes(function) if isinstance(node, ast.Return) and node.value]


def callee_name(node: ast.AST) -> str:
    """Return the `cross` of `torch.cross(a, b)`. Empty for what is no call of a name."""
    callee = node.func if isinstance(node, ast.Call) else None
    if isinstance(callee, ast.Attribute):
        return callee.attr
    return callee.id if isinstance(callee, ast.Name) else ""


def dotted_name(node: ast.AST) -> str:
    """Return a name such as `self.head.norm` as text, or nothing for any other kind of expression."""
    if isinstance(node, ast.Attribute):
        owner = dotted_name(node.value)
        return owner and f"{owner}.{node.attr}"
    return node.id if isinstance(node, ast.Name) else ""


def first_line(node: ast.stmt) -> int:
    return min(part.lineno for part in (node, *getattr(node, "decorator_list", ())))


def last_line(node: ast.stmt | ast.expr) -> int:
    return node.end_lineno or node.lineno


def lines_of(node: ast.expr) -> range:
    return range(node.lineno, last_line(node) + 1)


def _span(node: ast.expr) -> Span:
    return Span(node.lineno, last_line(node), node.col_offset, node.end_col_offset or 0)
