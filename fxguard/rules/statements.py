"""The syntax of the statements around a call. A rule reads these and never the text, so that no comment sways it."""

from __future__ import annotations

import ast
from collections.abc import Iterator
from typing import TypeGuard

from ..contract import syntax
from ..core.location import Location


def statements_from(location: Location, count: int = 1) -> list[ast.stmt]:
    """Return the statement at a location and the next ones in its function, `count` in all. Empty with no source."""
    file = syntax.read(location.file)
    if file is None:
        return []
    statements = [node for node in syntax.own_nodes(file.scope_around(location.line)) if _does_something(node)]
    statements.sort(key=lambda node: (node.lineno, node.col_offset))
    begun = [position for position, node in enumerate(statements) if node.lineno <= location.line]
    if not begun:
        return []
    # Of the statements on one line, as in `if bad: raise Error`, the first is the one that runs first.
    first = next(position for position in begun if statements[position].lineno == statements[begun[-1]].lineno)
    return statements[first : first + count]


def own_expressions(statement: ast.stmt) -> Iterator[ast.AST]:
    """Yield every node of a statement, but for those of the statements in its body."""
    for child in ast.iter_child_nodes(statement):
        if not isinstance(child, (ast.stmt, ast.excepthandler)):
            yield from ast.walk(child)


def _does_something(node: ast.AST) -> TypeGuard[ast.stmt]:
    """A string that stands alone is a comment in all but name."""
    return isinstance(node, ast.stmt) and not (isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant))
