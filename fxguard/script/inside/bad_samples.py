"""Name the sample that is to blame for a failure, by reading the samples of its batch one by one."""

from __future__ import annotations

import numbers
import re
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from ...core import tree
from ...errors import describe
from ...inputs.loader.sample_files import files_of
from ..replay.signature import Signature, spell_shapes

if TYPE_CHECKING:
    from ...report.model import Finding

_BAD_TARGET = re.compile(r"Target (-?\d+) is out of bounds")


def of_a_loaders_error(plain: Finding, dataset: Any, indices: Sequence[Any]) -> Finding:
    """Return the finding with the sample that raises, or that is unlike the others and so cannot be stacked."""
    plain = replace(plain, message="The loader raises")
    shapes: dict[Any, list[torch.Size]] = {}
    for index in indices:
        try:
            shapes[index] = [tensor.shape for tensor in Signature((dataset[index],), {}).tensors]
        except Exception as error:
            is_the_same = describe(error).partition(":")[0] in plain.error  # it may only be read in a worker
            return _blaming(plain, dataset, index, "raises") if is_the_same else plain
    usual = max(shapes.values(), key=list(shapes.values()).count, default=None)
    odd = next((index for index, own in shapes.items() if own != usual), None)
    if odd is None or usual is None:
        return plain
    difference = f"has {spell_shapes(shapes[odd])}, and others in its batch {spell_shapes(usual)}"
    return _blaming(plain, dataset, odd, difference)


def of_a_bad_target(plain: Finding, dataset: Any, indices: Sequence[Any]) -> Finding:
    """Return the finding with the sample that has the class which a loss has refused, if its error names one."""
    refused = _BAD_TARGET.search(plain.error)
    if refused is None:
        return plain
    for index in indices:
        try:
            sample = dataset[index]
        except Exception:  # it may only be read in a worker
            break
        if _is_labelled(sample, int(refused[1])):
            return _blaming(plain, dataset, index, f"has the target {refused[1]}")
    return plain


def _is_labelled(sample: Any, target: int) -> bool:
    """Whether the sample's last part with whole numbers holds the target. An earlier one may hold tokens."""
    for _, part in reversed(list(tree.leaves(sample))):
        if isinstance(part, numbers.Integral) or (isinstance(part, np.ndarray) and part.dtype.kind in "iu"):
            return bool(np.any(part == target))
        if isinstance(part, torch.Tensor) and not part.is_floating_point():
            return bool((part == target).any())
    return False


def _blaming(plain: Finding, dataset: Any, index: Any, words: str) -> Finding:
    number = index if isinstance(index, int) else None
    return replace(plain, sample=number, sample_files=files_of(dataset, index), occasion=f"sample {index} {words}")
