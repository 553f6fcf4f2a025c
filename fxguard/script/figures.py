"""Tell from the user's source which names may hold made-up figures.

A replayed result is made up, and so is whatever follows from it, such as an accuracy, or the best checkpoint so far.
Names are followed by their spelling alone, through all the files at once. That finds too many, which errs on the side
of leaving a failure undecided.
"""

from __future__ import annotations

import ast
import re
from collections.abc import Iterable, Iterator

from ..contract import syntax
from ..core.location import Location

#: What these give does not depend on any value.
_OF_THE_FORM = frozenset({"len", "size", "shape", "dim", "ndim", "numel", "dtype", "device", "isinstance", "type"})
_COLLECTING = frozenset({"append", "extend", "update", "add", "insert", "setdefault", "put", "fit", "train", "log"})
_WRITING = re.compile(r"save|dump|copy|write|open|rename|replace|link|mkdir|makedirs")
_Function = ast.FunctionDef | ast.AsyncFunctionDef


class Figures:
    def __init__(self, sources: Iterable[Location], files: Iterable[str] = ()) -> None:
        """`sources` are the lines that were given a replayed result or batch. `files` are others to look into."""
        self.sources = set(sources)
        paths = sorted({*files, *(source.file for source in self.sources)})
        self.files = [file for file in map(syntax.read, paths) if file]
        self.names: set[str] = set()
        self.chosen: set[str] = set()  # those of them that are only assigned if a figure says so
        self.gathered: set[str] = set()  # and those that gather values from step to step
        self.steered: list[tuple[str, ast.stmt]] = []  # the statements that only run if one does, with their files
        self._functions = {
            node.name: node for file in self.files for node in ast.walk(file.tree) if isinstance(node, _Function)
        }
        known = -1
        while known != len(self.names) + len(self.chosen):
            known, self.steered = len(self.names) + len(self.chosen), []
            for file in self.files:
                self._follow(file.path, file.tree.body, None, is_steered=False)

    def statement_at(self, location: Location) -> ast.stmt | None:
        trees = (file.tree for file in self.files if file.path == location.file)
        around = [
            node
            for tree in trees
            for node in ast.walk(tree)
            if isinstance(node, ast.stmt) and node.lineno <= location.line <= syntax.last_line(node)
        ]
        return max(around, key=lambda node: node.lineno, default=None)

    def uses(self, statement: ast.stmt, names: set[str] | None = None) -> bool:
        """Whether the statement reads a figure, or one of these names. For a block, only its first line counts."""
        return any(
            self._holds_one(part, self.names if names is None else names) for part in _own_expressions(statement)
        )

    def is_steered(self, statement: ast.stmt) -> bool:
        return any(statement is other for _, other in self.steered)

    def unmade_write(self, made: Iterable[Location]) -> Location | None:
        """Return a line that writes a file only if a figure says so, and has saved no checkpoint."""
        done = set(made)
        for path, statement in self.steered:
            calls = (node for part in _own_expressions(statement) for node in ast.walk(part))
            lines = {Location(path, line) for line in range(statement.lineno, syntax.last_line(statement) + 1)}
            if any(_WRITING.search(syntax.callee_name(node)) for node in calls) and done.isdisjoint(lines):
                return Location(path, statement.lineno)
        return None

    def early_end(self, kinds: tuple[type[ast.stmt], ...] = (ast.Break,)) -> Location | None:
        """Return a line that leaves a loop if a figure says so."""
        ends = ((path, statement) for path, statement in self.steered if isinstance(statement, kinds))
        return next((Location(path, statement.lineno) for path, statement in ends), None)

    def _follow(self, path: str, body: list[ast.stmt], function: _Function | None, is_steered: bool) -> None:
        for statement in body:
            parts = _own_expressions(statement)
            is_a_source = any(Location(path, line) in self.sources for part in parts for line in syntax.lines_of(part))
            is_a_figure = is_a_source or self.uses(statement)
            if is_steered:
                self.steered.append((path, statement))
                self.chosen.update(filter(None, _assigned(statement, function)))
            if is_a_figure or is_steered:
                self.names.update(filter(None, _assigned(statement, function)))
                self.gathered.update(_assigned(statement, function) if _gathers(statement) else ())
            self._pass_arguments(parts)
            if isinstance(statement, _Function):
                self._follow(path, statement.body, statement, is_steered=False)
                continue
            steers = is_steered or (isinstance(statement, (ast.If, ast.While)) and is_a_figure)
            for block in _blocks(statement):
                self._follow(path, block, function, steers)

    def _pass_arguments(self, parts: list[ast.expr]) -> None:
        for call in (node for part in parts for node in ast.walk(part) if isinstance(node, ast.Call)):
            function = self._functions.get(syntax.callee_name(call))
            names = [each.arg for each in function.args.args if each.arg not in ("self", "cls")] if function else []
            given = [*zip(names, call.args, strict=False), *((each.arg, each.value) for each in call.keywords)]
            self.names.update(name for name, value in given if name in names and self._holds_one(value, self.names))

    def _holds_one(self, node: ast.AST, names: set[str]) -> bool:
        if syntax.callee_name(node) in _OF_THE_FORM or (isinstance(node, ast.Attribute) and node.attr in _OF_THE_FORM):
            return False
        if isinstance(node, (ast.Name, ast.Attribute)) and isinstance(node.ctx, ast.Load) and _name(node) in names:
            return True
        return any(self._holds_one(child, names) for child in ast.iter_child_nodes(node))


def _own_expressions(statement: ast.stmt) -> list[ast.expr]:
    if isinstance(statement, (ast.With, ast.AsyncWith)):
        return [item.context_expr for item in statement.items]
    if isinstance(statement, (_Function, ast.ClassDef)):
        return []
    return [child for child in ast.iter_child_nodes(statement) if isinstance(child, ast.expr)]


def _blocks(statement: ast.stmt) -> list[list[ast.stmt]]:
    arms = [*getattr(statement, "handlers", ()), *getattr(statement, "cases", ())]
    return [getattr(statement, name, []) for name in ("body", "orelse", "finalbody")] + [arm.body for arm in arms]


def _assigned(statement: ast.stmt, function: _Function | None) -> Iterator[str]:
    """Yield the names that a statement gives a value to. A function's own name stands for what it returns."""
    if isinstance(statement, ast.Return) and function:
        yield function.name
    counters = _counters(statement)
    for node in (node for part in _own_expressions(statement) for node in ast.walk(part) if node not in counters):
        if isinstance(node, (ast.Name, ast.Attribute, ast.Subscript)) and isinstance(node.ctx, ast.Store):
            yield _name(node)
        elif isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute) and node.func.attr in _COLLECTING:
            yield _name(node.func.value)
        elif isinstance(node, (ast.Yield, ast.YieldFrom)) and function:
            yield function.name


def _gathers(statement: ast.stmt) -> bool:
    """As in `total += x`, `scores[key] = x` and `ids.append(x)`."""
    if isinstance(statement, ast.Assign):
        return any(not isinstance(target, (ast.Name, ast.Tuple)) for target in statement.targets)
    return isinstance(statement, (ast.AugAssign, ast.Expr))


def _counters(statement: ast.stmt) -> list[ast.expr]:
    """Return the `step` of `for step, batch in enumerate(loader)`, which is real even where the batch is not."""
    if not isinstance(statement, ast.For) or not isinstance(statement.target, ast.Tuple):
        return []
    source, targets = statement.iter, statement.target.elts
    while isinstance(source, ast.Call) and source.args and syntax.callee_name(source) not in ("enumerate", "zip"):
        source = source.args[0]  # inside a progress bar
    if not isinstance(source, ast.Call):
        return []
    if syntax.callee_name(source) == "enumerate":
        return targets[:1]
    return [each for each, given in zip(targets, source.args, strict=False) if syntax.callee_name(given) == "range"]


def _name(node: ast.AST) -> str:
    """Return the `best` of `best`, `self.best` and `best["loss"]`."""
    while isinstance(node, ast.Subscript):
        node = node.value
    name = node.attr if isinstance(node, ast.Attribute) else getattr(node, "id", "")
    return "" if name in ("self", "_") else name
