"""Turn dropout and batch statistics off, so that a sample's values depend on that sample alone.

A weight that starts at zero, as a gate may, would hide what lies behind it, so it is given other values.
"""

from __future__ import annotations

from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from fxguard.rules import ops
from fxguard.rules.arguments import by_key, call_with

_DROPOUT_RATES = {"multi_head_attention_forward": 10, "scaled_dot_product_attention": 4}  # its position
_TRAINING = 5  # its position in both forms of `batch_norm`
_WEIGHING = frozenset({
    "mul", "__mul__", "__rmul__", "matmul", "__matmul__", "addcmul", "addmm", "linear", "conv1d", "conv2d", "conv3d",
    "tanh", "layer_norm", "group_norm", "batch_norm",
})  # fmt: skip
_OPENED = 0.1  # the deviation of the values that stand in for zeros


class NoBatchEffects(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        name, given = getattr(func, "__name__", ""), by_key(args, kwargs or {})
        if name in _WEIGHING:
            given = {key: _opened(value) for key, value in given.items()}
        if "dropout" in name and name != "native_dropout" and args:
            return args[0]
        if name in ("bernoulli", "bernoulli_") and args:  # stochastic depth keeps every sample
            return args[0].fill_(1) if name == "bernoulli_" else torch.ones_like(args[0])
        if name == "batch_norm" and args:
            statistics = (1, 2) if func is torch.nn.functional.batch_norm else (3, 4)
            if any(given.get(position) is None for position in statistics):
                return args[0]
            given[_TRAINING if _TRAINING in given else "training"] = False
        elif name in _DROPOUT_RATES:
            position = _DROPOUT_RATES[name]
            given[position if position in given else "dropout_p"] = 0.0
        elif name in ops.RECURRENT:
            given = {key: 0.0 if isinstance(value, float) else value for key, value in given.items()}
        return call_with(func, given)


def _opened(weight: Any) -> Any:
    if type(weight) is not torch.nn.Parameter or not weight.is_floating_point() or weight.layout != torch.strided:
        return weight
    if weight.dtype.itemsize == 1 or weight.any():
        return weight
    values = torch.randn(weight.shape, generator=torch.Generator().manual_seed(0), device="cpu")
    return (_OPENED * values).to(weight)
