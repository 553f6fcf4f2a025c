"""Read in the source of an evaluation's loop what no run shows."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator, Mapping
from typing import Any

from ...contract import syntax
from ...core.location import Location

_REMOVING_REPEATS = re.compile(r"unique|drop_duplicates|dedup")
_AVERAGING = re.compile(r"mean|avg|loss|criterion|score|acc|metric|/")
_COLLECTING = ("append", "extend", "update", "add", "add_")


def _loop_at(line: Location) -> ast.For | None:
    file = syntax.read(line.file)
    loops = [node for node in ast.walk(file.tree) if isinstance(node, ast.For)] if file else []
    return next((loop for loop in loops if loop.lineno <= line.line <= (loop.iter.end_lineno or 0)), None)


def adding_up(loop: Location) -> Location:
    """Return the statement of the loop that adds a batch's figure to the others, or else the loop's own line."""
    node = _loop_at(loop)
    statements = [each for each in ast.walk(node) if _collects(each)] if node else []
    likeliest = max(statements, key=lambda each: len(_AVERAGING.findall(ast.unparse(each))), default=None)
    return Location(loop.file, likeliest.lineno) if isinstance(likeliest, ast.stmt) else loop


def _collects(node: ast.AST) -> bool:
    is_a_call = isinstance(node, ast.Expr) and isinstance(node.value, ast.Call)
    return isinstance(node, ast.AugAssign) or (is_a_call and syntax.callee_name(node.value) in _COLLECTING)  # type: ignore[attr-defined]


def counts_on_the_batch_size(loop: Location) -> bool:
    """Whether the loop finds a batch's place as `i * batch_size`, which other cuts would silently get wrong."""
    node = _loop_at(loop)
    if node is None or syntax.callee_name(node.iter) != "enumerate" or not isinstance(node.target, ast.Tuple):
        return False
    number = ast.unparse(node.target.elts[0])
    products = (each for each in ast.walk(node) if isinstance(each, ast.BinOp) and isinstance(each.op, ast.Mult))
    factors = ({ast.unparse(each.left), ast.unparse(each.right)} for each in products)
    return any(number in pair and not any(other.startswith("len(") for other in pair) for pair in factors)


def may_cut_repeats(lines: list[Location], variables: Mapping[str, Any], samples: int) -> bool:
    """Whether the functions around these lines cut or mask by the number of samples, or keep each id once."""

    def is_the_count(node: ast.expr | None) -> bool:
        text = ast.unparse(node) if node else ""
        value = variables.get(text)
        if isinstance(node, ast.Call) and syntax.callee_name(node) == "len":
            value = variables.get(ast.unparse(node.args[0]))
            return text.endswith("dataset)") or (hasattr(type(value), "__len__") and len(value) == samples)  # type: ignore[arg-type]
        return text == str(samples) or (type(value) is int and value == samples)

    for node in _nodes_around(lines):
        if (
            isinstance(node, ast.Slice)
            and node.lower is None
            and node.upper
            and not isinstance(node.upper, ast.Constant)
        ):
            return True
        if isinstance(node, ast.Compare) and isinstance(node.ops[0], (ast.NotIn, ast.Lt, ast.GtE)):
            is_a_mask = is_the_count(node.comparators[0]) and "sampler" not in ast.unparse(node.left)
            if is_a_mask or isinstance(node.ops[0], ast.NotIn):
                return True
        if isinstance(node, ast.Call) and _REMOVING_REPEATS.search(syntax.callee_name(node)):
            return True
        if _stores_by_id(node):
            return True
    return False


def _stores_by_id(node: ast.AST) -> bool:
    """As `results[ids] = ...` and `dict(zip(ids, ...))` do, so that a repeat overwrites its first."""
    if isinstance(node, ast.Subscript) and isinstance(node.ctx, ast.Store):
        return not isinstance(node.slice, (ast.Constant, ast.Slice))
    is_a_dict = isinstance(node, ast.Call) and syntax.callee_name(node) in ("dict", "update")
    return isinstance(node, ast.DictComp) or (is_a_dict and "zip(" in ast.unparse(node))


def _nodes_around(lines: list[Location]) -> Iterator[ast.AST]:
    """Yield what follows each line in its function, and the functions that are called from there."""
    for line in lines:
        if file := syntax.read(line.file):
            scope = file.scope_around(line.line)
            later = [node for node in syntax.own_nodes(scope) if getattr(node, "lineno", 0) >= line.line]
            yield from later
            names = {syntax.callee_name(node) for node in later if isinstance(node, ast.Call)}
            for function in file.called_from(scope):
                yield from ast.walk(function) if function.name in names and line is lines[0] else ()
