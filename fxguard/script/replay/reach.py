"""Find the weights that a backward from some tensors would give gradients, whether their graph is real or replayed."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch


def weights_behind(tensors: Iterable[torch.Tensor], up_to: Iterable[torch.Tensor] = ()) -> set[int]:
    """Return the ids of the graph's leaves. The search does not go on behind the tensors `up_to`."""
    found: set[int] = set()
    edges: list[tuple[Any, int]] = [(tensor.grad_fn, tensor.output_nr) for tensor in tensors]
    seen = {None, *(tensor.grad_fn for tensor in up_to)}
    while edges:
        node, output = edges.pop()
        if (reach := getattr(node, "reach", None)) is not None:  # it stands for a replayed call
            found |= reach[output] if reach else set(map(id, node.weights))
        if node not in seen:
            seen.add(node)
            edges += node.next_functions
            if hasattr(node, "variable"):
                found.add(id(node.variable))
    return found
