"""Turn dropout and batch statistics off, so that a sample's values depend on that sample alone."""

from __future__ import annotations

from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from ..shared.arguments import by_key, call_with

_DROPOUT_RATES = {"multi_head_attention_forward": 10, "scaled_dot_product_attention": 4}  # its position
RECURRENT = frozenset({"lstm", "gru", "rnn_tanh", "rnn_relu"})
_TRAINING = 5  # its position in both forms of `batch_norm`


class Calm(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        name, given = getattr(func, "__name__", ""), by_key(args, kwargs or {})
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
        elif name in RECURRENT:
            given = {key: 0.0 if isinstance(value, float) else value for key, value in given.items()}
        return call_with(func, given)
