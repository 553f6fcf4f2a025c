"""Facts about torch's ops."""

from __future__ import annotations

# Ops whose backward takes every size that their forward takes, and has no pole where the forward is finite.
TAME_BACKWARD = frozenset({
    "conv1d", "conv2d", "conv3d", "conv_transpose2d", "linear", "matmul", "embedding", "batch_norm", "group_norm",
    "layer_norm", "relu", "gelu", "silu", "hardswish", "hardsigmoid", "hardtanh", "leaky_relu", "sigmoid", "tanh",
    "dropout", "max_pool2d", "avg_pool2d", "adaptive_avg_pool2d", "interpolate", "pad", "add", "add_", "sub", "mul",
    "mean", "cat", "view", "reshape", "flatten", "permute", "transpose", "contiguous", "expand", "unsqueeze", "chunk",
    "unbind", "__getitem__", "softmax", "scaled_dot_product_attention", "multi_head_attention_forward", "_assert",
})  # fmt: skip
