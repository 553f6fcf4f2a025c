"""Run a backward with the function modes still on."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from .features import Feature


def _gives_gradients() -> bool:
    with torch.inference_mode(False), torch.enable_grad():
        x = torch.ones(1, device="cpu", requires_grad=True)
        (gradient,) = _run_engine([x * 3], [torch.ones_like(x)], [torch.autograd.graph.get_gradient_edge(x)], False)
        run_backward([x * 2], [torch.ones_like(x)])
        return x.grad is not None and (gradient.item(), x.grad.item()) == (3, 2)


WATCHING_BACKWARD = Feature(
    "fxguard cannot watch the Python code in a backward, so training runs copy all weights and force no selection",
    _gives_gradients,
    run="torch.autograd.graph:_engine_run_backward",
)


def run_backward(outputs: Sequence[torch.Tensor], cotangents: Sequence[torch.Tensor]) -> None:
    """`torch.autograd.backward`, which would turn off the function modes for the Python code that it runs."""
    if WATCHING_BACKWARD.works:
        _run_engine(outputs, cotangents, (), accumulates=True)
    else:
        torch.autograd.backward(outputs, cotangents)


def _run_engine(outputs: Sequence[Any], cotangents: Sequence[Any], edges: Sequence[Any], accumulates: bool) -> Any:
    keeps_graph = makes_graph = False
    return WATCHING_BACKWARD.names.run(
        tuple(outputs), tuple(cotangents), keeps_graph, makes_graph, tuple(edges),
        allow_unreachable=True, accumulate_grad=accumulates,
    )  # fmt: skip
