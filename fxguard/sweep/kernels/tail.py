"""Notice a dropped tail in a kernel whose rows depend on each other, where no other batch gives the right result."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from ...contract.kernel import Kernel
from ...core import tree
from ...core.tree import Inputs


def ignores_last_row(kernel: Kernel, call: Callable[[Inputs], Any], rows: int) -> bool:
    """Whether the last row's results stay the same when another row takes its place. False where chance has a say."""
    index = torch.zeros(rows, dtype=torch.long, device="cpu")
    other = index.clone()
    other[-1] = 1
    with kernel.running():
        draws = _draws(kernel)
        first, second = (_last_rows(kernel, call(kernel.arguments(each))) for each in (index, other))
        is_random = not all(map(torch.equal, draws, _draws(kernel)))
    return bool(first) and not is_random and all(map(torch.equal, first, second))


def _last_rows(kernel: Kernel, result: Any) -> list[torch.Tensor]:
    results = dict(tree.leaves(result))
    with_rows = [(results[path], axis) for path, axis in kernel.result_axes.items() if results[path].numel()]
    return [result.detach().select(axis, -1) for result, axis in with_rows]


def _draws(kernel: Kernel) -> list[torch.Tensor]:
    is_on_gpu = any(tensor.is_cuda for tensor in tree.tensors(kernel.sample))
    return [torch.get_rng_state(), *(torch.cuda.get_rng_state_all() if is_on_gpu else ())]
