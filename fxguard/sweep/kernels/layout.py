"""Work out where a kernel's rows lie, by comparing two calls of it at different sizes."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch

from ...contract.records import Value
from ...core import tree
from ...core.tree import Inputs
from ...record.program import Program
from ...repair import Site
from .lone_kernel import PLAIN, LoneKernel

Axes = dict[tree.Path, int]


class Sighting(NamedTuple):
    """One call of a kernel."""

    arguments: Inputs
    result: Any  # with `Value`s for tensors


def kernel_between(
    program: Program, function: Any, site: Site | None, first: Sighting, second: Sighting
) -> LoneKernel | None:
    """Return the kernel whose rows are the lengths that differ in two calls. None if they cannot be varied safely."""
    a, b = dict(tree.leaves(first.arguments)), dict(tree.leaves(second.arguments))
    if a.keys() != b.keys():
        return None
    axes: Axes = {}
    counts, lengths = [], {}
    for path, x in a.items():
        y = b[path]
        if isinstance(x, torch.Tensor):
            if not isinstance(y, torch.Tensor) or x.dim() != y.dim():
                return None
            for axis in (d for d in range(x.dim()) if x.shape[d] != y.shape[d]):
                if path in axes or len({_last_row_number(x, axis), _last_row_number(y, axis)} - {None}) == 2:
                    return None
                axes[path], lengths[path] = axis, (x.shape[axis], y.shape[axis])
        elif type(x) is int and type(y) is int and x != y:
            counts.append(path)
            lengths[path] = x, y
        elif isinstance(x, (*PLAIN, torch.Size)) and not tree.same(x, y):
            return None
    m, n = min(lengths.values(), default=(0, 0))
    multiples = {path: max(pair) // max(m, n, 1) for path, pair in lengths.items()}
    if any((k * m, k * n) != lengths[path] or (k > 1 and path in counts) for path, k in multiples.items()):
        return None
    if counts and not axes:
        return None
    sample, rows = (first.arguments, m) if m >= min(n, 2) else (second.arguments, n)
    result_axes, result_multiples = _result_layout(first.result, second.result, m, n) or (None, {})
    # A step could hide in an argument that is an object, or a small tensor.
    shared = [leaf for path, leaf in a.items() if path not in axes and not isinstance(leaf, PLAIN)]
    has_hidden_settings = any(not isinstance(leaf, torch.Tensor) or leaf.numel() == 1 for leaf in shared)
    return LoneKernel(
        function, tree.map_tensors(_varied, sample), rows, axes, tuple(counts), {**multiples, **result_multiples},
        None if result_axes is None else first.result, result_axes or {}, program.training, program.policy,
        site if has_hidden_settings else None,
    )  # fmt: skip


def _result_layout(first: Any, second: Any, m: int, n: int) -> tuple[Axes, Axes] | None:
    """Return the row axis of each result and its entries for each row, from the results at `m` and `n` rows."""
    others, axes, multiples = dict(tree.leaves(second)), {}, {}
    for path, value in tree.leaves(first):
        other = others.get(path)
        if not isinstance(value, Value):
            if not tree.same(value, other):
                return None
            continue
        if not isinstance(other, Value) or other.rank != value.rank:
            return None
        for axis, lengths in enumerate(zip(value.shape, other.shape, strict=True)):
            if lengths[0] != lengths[1]:
                multiple = max(lengths) // max(m, n, 1)
                if lengths != (multiple * m, multiple * n) or path in axes:
                    return None
                axes[path], multiples[("result", *path)] = axis, multiple
    return axes, multiples


def _varied(tensor: torch.Tensor) -> torch.Tensor:
    """Return a tensor with noise if all its values are equal. Weights that start at zero would hide a fault."""
    if not tensor.is_floating_point() or tensor.numel() < 2 or tensor.min() != tensor.max():
        return tensor
    noise = 0.2 * torch.rand(tensor.shape, generator=torch.Generator().manual_seed(0), device="cpu").to(tensor)
    return (tensor.detach() * (1 - noise) + noise / 2).requires_grad_(tensor.requires_grad)


def _last_row_number(tensor: torch.Tensor, axis: int) -> int | None:
    """Return where the first column ends, if it counts up from zero as that of `roi_align`'s boxes does.

    Such rows number another input's rows, and cannot be rearranged.
    """
    if axis or tensor.dim() > 2 or not tensor.numel() or tensor.dtype == torch.bool or tensor.is_complex():
        return None
    runs = tensor.detach().reshape(len(tensor), -1)[:, 0].unique_consecutive().tolist()
    return len(runs) - 1 if runs == list(range(len(runs))) else None
