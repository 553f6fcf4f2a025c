"""What the `batch-norm` rule suggests."""

from __future__ import annotations

import inspect

import torch.nn.functional as F
from torch import nn

from fxguard.rules import Edit, Fault, Study, Written, runtime

from .repairs import SafeGroupNorm

_STOCK = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d)


def of(study: Study, fault: Fault, axis: str | None) -> tuple[str, list[Edit]]:
    """Return the suggestion and its edits. `axis` is the one that is too short, unless that is the batch."""
    if fault.repair is None:
        return f"use a larger {axis}" if axis else "keep batches of one row out of training", []
    otherwise = f", or use a larger {axis}" if axis else ""
    layer = study.module(fault.site.module)
    kind = runtime.original_class(layer)
    if kind in _STOCK:
        ours = f"fxguard.nn.{kind.__name__}"
        words = f"build the layer as {{}}, which loads the same state dict{otherwise}"
        edit = Edit(Edit.LAYER, lambda written: written.with_callee(ours), words)
        if _has_a_norm_layer_argument(study, fault.site.module):
            return f"build the model with norm_layer={ours}, which loads the same state dict{otherwise}", [edit]
        return words.format(f"{ours}({layer.num_features})"), [edit]
    if isinstance(fault.repair, SafeGroupNorm):
        words = f"write {{}}, so that a group has several values{otherwise}"
        edit = Edit(Edit.LAYER, lambda written: written.with_operand(0, "num_groups", 1), words)
        return f"use fewer groups, so that each has several values{otherwise}", [edit]
    calls = [failure.call for failure in fault.explains if failure.call and failure.call.function is F.batch_norm]
    edits = [Edit(call, _frozen_for_one_row, f"write {{}}{otherwise}") for call in calls[:1]]
    return f"use a normalisation that does not span the batch in place of {kind.__name__}{otherwise}", edits


def _has_a_norm_layer_argument(study: Study, path: str) -> bool:
    """Whether a module around this layer takes its class as an argument, as those of torchvision and timm do."""
    parts = path.split(".")
    owners = (study.module(".".join(parts[:depth])) for depth in range(len(parts)))
    return any("norm_layer" in inspect.signature(runtime.original_class(each).__init__).parameters for each in owners)


def _frozen_for_one_row(written: Written) -> Written:
    x, training = written.operand(0, "input"), written.operand(5, "training")
    return written.with_operand(5, "training", f"{training.then('')} and {x.then('.numel()')} > {x.then('.size(1)')}")
