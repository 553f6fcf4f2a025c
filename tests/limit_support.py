"""The example, the options and the helpers for tests of what CUDA's limits count."""

import torch
import torch.nn.functional as F

X = torch.randn(4, 4)
CUDA = {"target": "cuda", "device": "cpu"}
attention = F.scaled_dot_product_attention


def spread(m, x, *shape):
    """A tensor with a gradient, and this shape after its rows."""
    return m.fc(x)[:, 0].view(-1, *[1] * len(shape)).expand(-1, *shape).contiguous()


def compile_for_cuda(model, limits):
    torch.compiler.reset()
    options = {"backend": "aot_eager", "target": "cuda", "settings": {"FXG401.limits": limits}}
    return torch.compile(model, backend="fxguard", options=options, dynamic=True, fullgraph=True)
