"""Lengths as formulas in the batch size and any other axes, evaluated over many sizes at once."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Mapping, Sequence
from fractions import Fraction
from typing import Any

import numpy as np
import sympy

from ..grid import BATCH_AXIS
from ..sizes import Array, SizeSet

BATCH = sympy.Symbol("B", integer=True, positive=True)


class Dim(int):
    """A length at one batch size, with the formula that gives it at the others."""

    formula: Any

    def __new__(cls, value: int, formula: Any) -> Dim:
        result = super().__new__(cls, value)
        result.formula = formula
        return result


@functools.cache
def symbol(axis: str) -> Any:
    """Those of other axes have their own class, so that one which the user calls B is not the batch."""
    return BATCH if axis == BATCH_AXIS else _AxisSymbol(axis, integer=True, positive=True)


class _AxisSymbol(sympy.Symbol):  # type: ignore[misc]
    pass


def by_symbol(sizes: Mapping[str, Any]) -> dict[Any, Any]:
    return {symbol(axis): size for axis, size in sizes.items()}


def _fold(function: Callable[[Any, Any], Any]) -> Callable[..., Any]:
    return lambda *values: functools.reduce(function, values)


def _power(base: Any, exponent: Any) -> Any:
    return np.power(np.asarray(base, float), exponent)


_OPERATIONS: dict[str, Callable[..., Any]] = {
    "Add": _fold(operator.add), "Mul": _fold(operator.mul), "Max": _fold(np.maximum), "Min": _fold(np.minimum),
    "And": _fold(np.logical_and), "Or": _fold(np.logical_or), "Not": np.logical_not, "Abs": abs,
    "Equality": operator.eq, "Unequality": operator.ne, "GreaterThan": operator.ge, "LessThan": operator.le,
    "StrictGreaterThan": operator.gt, "StrictLessThan": operator.lt, "Where": np.where, "ITE": np.where,
    "OpaqueUnaryFn_sqrt": np.sqrt, "OpaqueUnaryFn_log2": np.log2, "CeilDiv": lambda a, b: -(-a // b),
    "ModularIndexing": lambda a, b, c: a // b % c, "TruncToInt": np.trunc, "TruncToFloat": np.trunc,
    "RoundToInt": np.round,
    **dict.fromkeys(("Mod", "PythonMod"), np.mod),
    **dict.fromkeys(("FloorDiv", "CleanDiv"), np.floor_divide),
    **dict.fromkeys(("IntTrueDiv", "FloatTrueDiv"), np.true_divide),
    **dict.fromkeys(("Pow", "PowByNatural", "FloatPow"), _power),
    **dict.fromkeys(("floor", "FloorToInt"), np.floor),
    **dict.fromkeys(("ceiling", "CeilToInt"), np.ceil),
    **dict.fromkeys(("ToFloat", "Identity"), lambda a: a),
}  # fmt: skip


def evaluate(formula: Any, values: Mapping[Any, Array | int]) -> Any:
    """The formula at these values of its symbols. Raises NotImplementedError for any other symbol or operation."""
    if formula.is_Symbol and formula in values:
        return values[formula]
    if formula in (sympy.true, sympy.false):
        return bool(formula)
    if formula.is_Number:
        return int(formula) if formula.is_Integer else float(formula)
    operation = _OPERATIONS.get(type(formula).__name__)
    if operation is None:
        raise NotImplementedError(f"cannot evaluate {formula}")
    with np.errstate(all="ignore"):
        return operation(*(evaluate(part, values) for part in formula.args))


def _is_polynomial(formula: Any) -> bool:
    if formula.is_Atom:
        return True
    return bool(formula.is_Add or formula.is_Mul or formula.is_Pow) and all(map(_is_polynomial, formula.args))


def holds_throughout(guard: Any, batch: Any, sizes: SizeSet) -> bool:
    """Whether a guard plainly holds at all these values of the symbol `batch`.

    Most guards compare two linear terms, so the two ends can tell. That saves evaluating them at a million sizes.
    """
    if (
        not guard.is_Relational
        or not _is_polynomial(guard.lhs)
        or not _is_polynomial(guard.rhs)
        or guard.has(sympy.Pow)
    ):
        return False
    ends = {batch: np.array([sizes.first, sizes.last])}
    signs = np.broadcast_to(np.sign(evaluate(guard.lhs, ends) - evaluate(guard.rhs, ends)), 2)
    return bool(signs[0] == signs[1] and np.all(evaluate(guard, ends)))


def fit(points: Sequence[tuple[int, int]]) -> Any | None:
    """The line through (size, length) points, or None if there is none."""
    (x0, y0), (x1, y1) = points[0], points[-1]
    slope = Fraction(y1 - y0, x1 - x0) if x1 != x0 else Fraction(0)
    if slope < 0 and len(points) == 2:  # any two lengths that depend on the data lie on some line
        return None
    if slope.denominator != 1 or any(y != y0 + slope * (x - x0) for x, y in points):
        return None
    return int(slope) * BATCH + int(y0 - slope * x0)


def fit_staircase(points: Sequence[tuple[int, int]], widest: int) -> Any | None:
    """A line in the number of whole or begun groups, as `B // 2 * 2` is, or None if there is none."""
    for width in range(2, widest + 1):
        for offset in (0, width - 1):
            steps = [((size + offset) // width, length) for size, length in points]
            if len(set(steps)) > 3 and (line := fit(steps)) is not None:  # fewer would fit by chance
                return line.subs(BATCH, sympy.Function("FloorDiv")(BATCH + offset, width))
    return None
