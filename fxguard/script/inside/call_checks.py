"""Have the rules explain one call in the loop's own code.

The call becomes the forward of a small module, which the engine checks like any other. That forward is compiled with
the user's file, line and columns, so the rules point at the user's own expression and write their edit in its terms.
"""

from __future__ import annotations

import ast
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from ...core import tree
from ...sizes import SizeSet
from . import plain_findings
from .loop_calls import LoopCall
from .model_checks import ModelChecks

if TYPE_CHECKING:
    from ...report.model import Finding

_FORWARD = "def forward(self, *tensors):\n args, kwargs = arguments(tensors)\n return {call}"


def explain_change(call: LoopCall, checks: ModelChecks) -> Finding | None:
    """Return a rule's finding for a call whose tensors differ from their usual shapes in one length."""
    shapes = [tensor.shape for tensor in call.tensors]
    if call.usual_shapes is None or list(map(len, shapes)) != list(map(len, call.usual_shapes)):
        return None
    pairs = [list(zip(usual, shape, strict=True)) for usual, shape in zip(call.usual_shapes, shapes, strict=True)]
    changes = {pair for lengths in pairs for pair in lengths if pair[0] != pair[1]}
    if len(changes) != 1 or 0 in (change := changes.pop()):
        return None
    axes = [[axis for axis, pair in enumerate(lengths) if pair == change] for lengths in pairs]
    return _finding(call, checks, axes, usual=change[0], size=change[1])


def explain_broadcast(call: LoopCall, checks: ModelChecks) -> Finding | None:
    """Return a rule's finding for a loss whose prediction and target have the same rows and other shapes."""
    rows = {len(tensor) if tensor.dim() else 0 for tensor in call.tensors}
    if len(rows) != 1 or (size := rows.pop()) < 2:
        return None
    return _finding(call, checks, [[0]] * len(call.tensors), usual=size, size=size)


def _finding(call: LoopCall, checks: ModelChecks, axes: list[list[int]], usual: int, size: int) -> Finding | None:
    """`axes` are those of each of the call's tensors that hold the batch."""
    from ...engine.loop import Loop

    varying = [(tensor, own) for tensor, own in zip(call.tensors, axes, strict=True) if own]

    def example(rows: int) -> tuple[torch.Tensor, ...]:
        return tuple(_resized(tensor, own, rows) for tensor, own in varying)

    with checks.engine(call.location, sorted({usual, usual + 1, size}), training=False) as engine:
        report = engine.check(Loop(_as_module(call, axes), example))
        checks.account.explanations.update(report.explanations)
        for finding in report.findings:
            if finding.code != plain_findings.CODE and size in finding.sizes:
                return _in_the_loop(replace(finding, sizes=SizeSet([size])), call)
    return None


def _in_the_loop(finding: Finding, call: LoopCall) -> Finding:
    """Take out of the finding all that speaks of the module which stood for the call."""
    plain = plain_findings.at(call.location, finding.message, finding.error, call.when, call.step)
    return replace(
        plain,
        code=finding.code,
        rule=finding.rule,
        sizes=finding.sizes,
        severity=finding.severity,
        detail=", ".join(filter(None, (plain.detail, finding.detail))),
        repair=finding.repair,
        not_repaired="this code is outside the model, so it has to be edited" if finding.repair else "",
        suggestion=finding.suggestion,
        changes=finding.changes,
        not_edited=finding.not_edited,
        accepted=finding.accepted,
        accepted_in_source=finding.accepted_in_source,
    )


def _resized(tensor: torch.Tensor, axes: list[int], rows: int) -> torch.Tensor:
    """Rows that are added get other values, since a statistic of equal rows would be a fault of its own."""
    with torch.inference_mode(False):
        for axis in axes:
            length = tensor.shape[axis]
            tensor = tensor.index_select(axis, torch.arange(rows, device=tensor.device) % length)
        return tensor * (1 - torch.rand_like(tensor) / 8) if tensor.is_floating_point() else tensor


def _as_module(call: LoopCall, axes: list[list[int]]) -> nn.Module:
    def arguments(tensors: tuple[torch.Tensor, ...]) -> Any:
        given, varies = iter(tensors), iter(axes)
        return tree.map_tensors(lambda own: next(given) if next(varies) else own, (call.args, call.kwargs))

    name = call.function.__name__
    is_a_method = getattr(torch.Tensor, name, None) is call.function
    text = f"args[0].{name}(*args[1:], **kwargs)" if is_a_method else f"{name}(*args, **kwargs)"
    source = ast.parse(_FORWARD.format(call=text))
    line, span = call.location.line, call.location.span
    position = (span.line, span.end_line, span.column, span.end_column) if span else (line, line, 0, 0)
    for node in ast.walk(source):
        if hasattr(node, "lineno"):
            vars(node).update(zip(("lineno", "end_lineno", "col_offset", "end_col_offset"), position, strict=True))
    names: dict[str, Any] = {"__name__": "__main__", "arguments": arguments, name: call.function}
    exec(compile(source, call.location.file, "exec"), names)
    return type("Loop", (nn.Module,), {"forward": names["forward"], "__module__": "__main__"})()
