"""What the `batch-norm` rule suggests."""

from __future__ import annotations

import torch.nn.functional as F
from torch import nn

from fxguard.rules import Edit, Fault, Study, Written, runtime

from .repairs import SafeGroupNorm

_STOCK = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d)


def of(study: Study, fault: Fault, otherwise: str) -> tuple[str, list[Edit]]:
    """The suggestion and its edits. `otherwise` is the remedy that leaves the model as it is."""
    if fault.repair is None:
        return otherwise, []
    layer = study.module(fault.site.module)
    kind = runtime.original_class(layer)
    if kind in _STOCK:
        ours = f"fxguard.nn.{kind.__name__}"
        words = f"build the layer as {{}}, which loads the same state dict, or {otherwise}"
        return words.format(f"{ours}({layer.num_features})"), [Edit(Edit.LAYER, lambda w: w.with_callee(ours), words)]
    if isinstance(fault.repair, SafeGroupNorm):
        words = f"write {{}}, so that a group has several values, or {otherwise}"
        edit = Edit(Edit.LAYER, lambda written: written.with_operand(0, "num_groups", 1), words)
        return f"use fewer groups, so that each has several values, or {otherwise}", [edit]
    calls = [failure.call for failure in fault.explains if failure.call and failure.call.function is F.batch_norm]
    edits = [Edit(call, _frozen_for_one_row, f"write {{}}, or {otherwise}") for call in calls[:1]]
    return f"use a normalisation that does not span the batch in place of {kind.__name__}, or {otherwise}", edits


def _frozen_for_one_row(written: Written) -> Written:
    x, training = written.operand(0, "input"), written.operand(5, "training")
    return written.with_operand(5, "training", f"{training.then('')} and {x.then('.numel()')} > {x.then('.size(1)')}")
