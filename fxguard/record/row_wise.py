"""Read a proof off one real run, for a model that treats all its rows alike.

If the model never asks for a size, and the shape rule of each call on its rows says that it keeps them, nothing in it
can tell one batch size from another. That saves a symbolic run, and with it the seconds that importing torch's
compiler takes.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

from ..contract.cover import Basis, Cover
from ..contract.points import Points
from ..contract.records import Call, Role, Trace, Value
from ..core import tree
from ..core.formula import BATCH, Dim
from ..core.shortcuts import TURNED_OFF, Declined, Shortcut
from . import shape_rules
from .program import Program
from .proof import Proof


@dataclass(frozen=True)
class _Operand:
    """A recorded tensor as a shape rule sees it."""

    shape: tuple[Any, ...]


def proof_by_rows(program: Program, real: Trace, among: Points) -> Proof | Declined:
    """Return the proof that a symbolic run at the size of `real` would give for these sizes, which are all above 1."""
    if declined := _why_the_run_cannot_tell(program, real):
        return declined
    batched = {tree.spell(str(path[1]), path[2:]) for path in program.example.axes}
    values = [*(value for call in real.calls for value in call.inputs), *real.results.values()]
    if any(value.role is Role.ATTRIBUTE for value in values):
        return Declined("a tensor was made where no run could see it, so it may have rows")
    with_rows = {value for value in values if value.role is Role.INPUT and value.path in batched}
    on_rows = []
    for call in real.calls:
        if not with_rows.isdisjoint(call.inputs):
            if declined := _why_it_may_not_keep_rows(call, with_rows, among):
                return Declined(f"{call.name}() at {call.location} may not treat all rows alike: {declined.reason}")
            with_rows.update(call.outputs)
            on_rows.append(call)
    if not on_rows:
        return Declined("no call takes the rows")
    return Proof(_with_symbolic_rows(real, with_rows, among), real.case, among)


def _why_the_run_cannot_tell(program: Program, real: Trace) -> Declined | None:
    if Shortcut.PROOF_BY_ROWS not in program.policy.shortcuts:
        return TURNED_OFF
    if program.plan:
        return Declined("the real run may be an earlier round's, which met none of the repairs")
    if any(axis != 0 for axis in program.example.axes.values()):
        return Declined("an input has its batch on another axis than the first")
    if real.error:
        return Declined("the real run raised")
    if not real.thorough:
        return Declined("the real run did not look for compiled code")
    if real.read_a_size:
        return Declined("the model reads a tensor's size, so it may branch on the batch")
    if real.reads:
        return Declined("the model reads its data")
    if real.extension or real.needs_data or any(call.is_kernel for call in real.calls):
        return Declined("the model calls a kernel or compiled code")
    return None


def _why_it_may_not_keep_rows(call: Call, with_rows: set[Value], among: Points) -> Declined | None:
    """Apply the call's shape rule with B rows. It must give B rows of the usual shape, and work at every size."""
    result = call.result
    if not isinstance(result, Value) or not shape_rules.has_rows_outermost(result):
        return Declined("its result is no tensor whose rows lie one after another")
    if not with_rows.isdisjoint(shape_rules.weights_of(call)):
        return Declined("it takes rows as its weights")

    def operand(value: Value) -> _Operand:
        return _Operand((BATCH, *value.shape[1:]) if value in with_rows else value.shape)

    args, kwargs = tree.substitute((call.args, call.kwargs), Value, operand)
    ruled = shape_rules.apply(shape_rules.Arguments(call, args, kwargs, result.shape))
    if isinstance(ruled, Declined):
        return ruled
    if list(ruled.shape) != [BATCH, *result.shape[1:]]:
        return Declined("its result does not have one row for each of its input's")
    conditions = [condition for condition in (*ruled.needs, *ruled.assumes) if condition.free_symbols]
    if any(among - among.satisfying(condition, {BATCH: BATCH}) for condition in conditions):
        return Declined("it takes only some numbers of rows")
    return None


def _with_symbolic_rows(real: Trace, with_rows: set[Value], among: Points) -> Trace:
    """Return the trace as a symbolic run would have recorded it: with B for the rows, and with no values."""
    shapes = {value: (Dim(value.shape[0], BATCH), *value.shape[1:]) for value in with_rows}
    copy = Cover(real, among, Basis.PROVEN, shapes=shapes)
    return replace(
        real, real=False, calls=tuple(copy.calls), output=copy.output, results=dict(copy.outputs()), non_finite={},
        stored_nans=(), digest=(), changed_state=(), thorough=False, skipped_backward=False,
    )  # fmt: skip
