"""Read in the source of an evaluation's loop what no run shows."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator, Mapping, Sized
from typing import Any

from ...contract import syntax
from ...core.location import Location

_REMOVING_REPEATS = re.compile(r"unique|drop_duplicates|dedup|(dict|update)\(zip\(")
_A_COUNT = re.compile(r"^n$|num_|n_|total|count|size|len|samples")
_AN_ID = re.compile(r"ids?\b|idx|index|indices|keep|valid|mask")
_AVERAGING = re.compile(r"mean|avg|loss|criterion|score|acc|metric|/")
_A_DATA_SETS_LENGTH = re.compile(r"len\(.*(set|data|_ds|sampler)\)")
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


def divides_by_the_samples(loop: Location) -> bool:
    """Whether the loop adds up figures that it does not weigh, and a sum of them is divided by a data set's length.

    That is right for sums over each batch, and wrong for means, which only another number of batches tells apart.
    """
    node = _loop_at(loop)
    additions = [each for each in ast.walk(node) if isinstance(each, ast.AugAssign)] if node else []
    unweighted = {ast.unparse(each.target) for each in additions if "*" not in ast.unparse(each.value)}
    for each in _nodes_around([loop]):
        if isinstance(each, (ast.AugAssign, ast.BinOp)) and isinstance(each.op, ast.Div):
            total, count = (each.target, each.value) if isinstance(each, ast.AugAssign) else (each.left, each.right)
            if ast.unparse(total) in unweighted and _A_DATA_SETS_LENGTH.fullmatch(ast.unparse(count)):
                return True
    return False


def counts_on_the_batch_size(loop: Location) -> bool:
    """Whether the loop finds a batch's place as `i * batch_size`, which other cuts would silently get wrong."""
    node = _loop_at(loop)
    if node is None or syntax.callee_name(node.iter) != "enumerate" or not isinstance(node.target, ast.Tuple):
        return False
    number = ast.unparse(node.target.elts[0])
    products = (each for each in ast.walk(node) if isinstance(each, ast.BinOp) and isinstance(each.op, ast.Mult))
    factors = ({ast.unparse(each.left), ast.unparse(each.right)} for each in products)
    return any(number in pair and not any(other.startswith("len(") for other in pair) for pair in factors)


def shows_the_last_batch(loop: Location, line: Location) -> bool:
    """Whether a line after the loop reads what the loop's last turn has left behind, as an example to look at."""
    node, file = _loop_at(loop), syntax.read(loop.file)
    if node is None or file is None or line.file != loop.file or line.line <= (node.end_lineno or 0):
        return False
    is_numbered = syntax.callee_name(node.iter) == "enumerate" and isinstance(node.target, ast.Tuple)
    of_a_batch = _names(node.target.elts[-1] if is_numbered else node.target)  # type: ignore[attr-defined]
    for each in sorted((each for each in ast.walk(node) if isinstance(each, ast.Assign)), key=lambda each: each.lineno):
        targets, used = {name for target in each.targets for name in _stored(target)}, _names(each.value)
        if used & of_a_batch:
            of_a_batch |= targets - used
    scope = file.scope_around(loop.line)
    calls = [each for each in syntax.own_nodes(scope) if isinstance(each, ast.Call) and each.lineno == line.line]
    return any(_names(call) & of_a_batch for call in calls)


def _names(node: ast.AST) -> set[str]:
    return {each.id for each in ast.walk(node) if isinstance(each, ast.Name)}


def _stored(node: ast.AST) -> set[str]:
    return {each.id for each in ast.walk(node) if isinstance(each, ast.Name) and isinstance(each.ctx, ast.Store)}


def cuts_to_the_count(lines: list[Location], variables: Mapping[str, Any], samples: int) -> bool:
    """Whether the code after these lines cuts something to the number of samples, as `scores[: len(dataset)]` does."""

    def is_the_count(node: ast.expr) -> bool:
        text = ast.unparse(node)
        if isinstance(node, ast.Call) and syntax.callee_name(node) == "len":
            sized = variables.get(ast.unparse(node.args[0]))
            if isinstance(sized, Sized) and getattr(sized, "ndim", None) != 0:
                return len(sized) == samples
            return "data" in text or "set" in text
        value = variables.get(text)
        return value == samples if type(value) is int else text == str(samples) or bool(_A_COUNT.search(text))

    slices = (node for node in _nodes_around(lines) if isinstance(node, ast.Slice))
    return any(each.lower is None and each.upper and is_the_count(each.upper) for each in slices)


def keeps_ids_once(lines: list[Location]) -> bool:
    """Whether that code may drop repeats: by `unique`, a `not in`, a mask, or a table that is keyed by ids."""
    for node in _nodes_around(lines):
        if isinstance(node, ast.Call) and _REMOVING_REPEATS.search(ast.unparse(node)):
            return True
        if isinstance(node, ast.Compare) and isinstance(node.ops[0], ast.NotIn):
            return True
        if isinstance(node, ast.Subscript) and _AN_ID.search(ast.unparse(node.slice)):
            return True
        if isinstance(node, ast.DictComp) and _AN_ID.search(ast.unparse(node.key)):
            return True
    return False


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
