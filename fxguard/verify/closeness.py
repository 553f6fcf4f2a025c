"""How far apart two results are, and how far rounding alone can put them."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import Any

import torch

from ..contract.cover import Cover
from ..contract.records import Call
from ..core import ops, tree

TF32_ROUNDING = 2.0**-11  # it keeps ten bits of the fraction

_LEAST_ROUNDINGS = 8
_USUAL_TOLERANCE, _MOST_ROUNDINGS = 1e-5, 1e5  # the first is for fp32, and the second keeps fp64 stricter than that
_NOISE_MARGIN = 16  # how far past the reference's own noise a difference may go
_MOST_ERROR, _MOST_COARSE_ROUNDINGS = 0.02, 32  # however noisy it is; the second is for the 16-bit types


def uses_tf32(calls: Iterable[Call]) -> bool:
    """Whether CUDA would compute any of these calls in TF32, under torch's present settings."""
    conv, rnn, matmul = _tf32_settings()
    if not torch.backends.cudnn.enabled:  # torch's own convolutions and recurrences are matrix products
        conv = rnn = matmul
    for call in calls:
        if not any(value.dtype == torch.float32 for value in call.outputs):
            continue
        is_convolution = call.name.startswith("conv") or call.is_kernel  # there is no telling what a kernel does
        is_product = call.name in ops.TF32_PRODUCTS or call.is_kernel
        if (conv and is_convolution) or (matmul and is_product) or (rnn and call.name in ops.RECURRENT):
            return True
    return False


def _tf32_settings() -> tuple[bool, bool, bool]:
    """Return whether TF32 is on for convolutions, for recurrences and for matrix products.

    From torch 2.9, `fp32_precision` follows the older `allow_tf32` flags too, which raise once both have been used.
    """
    backends: Any = torch.backends
    if not hasattr(backends.cudnn, "conv"):
        return backends.cudnn.allow_tf32, backends.cudnn.allow_tf32, backends.cuda.matmul.allow_tf32
    ops = (backends.cudnn.conv, backends.cudnn.rnn, backends.cuda.matmul)
    conv, rnn, matmul = (op.fp32_precision == "tf32" for op in ops)
    return conv, rnn, matmul


def rounding(tensor: torch.Tensor, tf32: bool) -> float:
    return TF32_ROUNDING if tf32 and tensor.dtype == torch.float32 else torch.finfo(tensor.dtype).eps


def coarsest_rounding(covers: Iterable[Cover]) -> float:
    """Return the rounding of the coarsest 16-bit type that these runs compute their results in, or 0.

    Under autocast a result may yet be in fp32. A 16-bit copy that is only put aside must not loosen the comparison.
    """
    types: set[torch.dtype] = set()
    for cover in covers:
        if _half_types(cover.trace.calls) - types:
            sources = [value.source for _, value in cover.outputs() if value.source]
            types |= _half_types(cover.reached_from(sources, backwards=True))
    return max((torch.finfo(dtype).eps for dtype in types), default=0.0)


def _half_types(calls: Iterable[Call]) -> set[torch.dtype]:
    return {value.dtype for call in calls for value in call.outputs} & {torch.float16, torch.bfloat16}


def least_tolerance(rounding: float) -> float:
    """Return the least error that is tolerated between two routes to one result."""
    return max(_LEAST_ROUNDINGS * rounding, min(_MOST_ROUNDINGS * rounding, _USUAL_TOLERANCE))


def tolerance(noise: float, rounding: float = 0.0) -> float:
    """Return the error that is tolerated against a reference which is `noise` away from itself when it runs again."""
    return min(_NOISE_MARGIN * noise, max(_MOST_ERROR, _MOST_COARSE_ROUNDINGS * rounding))


def jittered(tensor: torch.Tensor, tf32: bool) -> torch.Tensor:
    """Return the tensor, off by a few roundings."""
    if not tensor.is_floating_point():
        return tensor
    signs = torch.randn(tensor.shape, generator=torch.Generator().manual_seed(1), device="cpu").to(tensor)
    return tensor * (1 + 2 * rounding(tensor, tf32) * signs)


def error(got: dict[Any, Any], want: dict[Any, Any], missing_is_zero: bool) -> float:
    """Return the largest relative root-mean-square error among the entries. Infinite if any differs in kind."""

    def size(tensor: torch.Tensor) -> float:
        tensor = tensor.abs().nan_to_num(0, 0, 0)
        return float(torch.linalg.vector_norm(tensor, dtype=torch.float64)) / max(tensor.numel(), 1) ** 0.5

    worst, floor = 0.0, None
    for key in got.keys() | want.keys():
        a, b = got.get(key), want.get(key)
        if missing_is_zero:
            a, b = (torch.zeros_like(other) if one is None else one for one, other in ((a, b), (b, a)))  # type: ignore[arg-type]
        if isinstance(a, float) and isinstance(b, float):
            a, b = torch.tensor(a, device="cpu"), torch.tensor(b, device="cpu")
        if not isinstance(a, torch.Tensor) or not isinstance(b, torch.Tensor):
            if type(a) is not type(b) or a != b:
                return math.inf
        elif (a.shape, a.dtype, a.device) != (b.shape, b.dtype, b.device):
            return math.inf
        elif not torch.equal(a, b):
            if not (a.is_floating_point() or a.is_complex()) or not torch.equal(a.isfinite(), b.isfinite()):
                return math.inf
            if floor is None:  # a gradient that is zero in theory is pure rounding, so weigh it against the others
                sizes = [size(t) for t in tree.tensors(want) if t.is_floating_point()]
                floor = (0.1 if missing_is_zero else 1e-6) * max(sizes, default=0.0) + 1e-30
            worst = max(worst, size(a - b) / max(size(b), floor))
    return worst
