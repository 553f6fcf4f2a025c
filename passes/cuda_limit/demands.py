"""Which of CUDA's limits a call must keep, given the kernel that torch picks for it."""

from __future__ import annotations

import os
from dataclasses import dataclass

import torch

from . import quantities as q
from .quantities import Given

_TORCH = tuple(int(part) for part in torch.__version__.split(".")[:2])
#: Whether 3-d attention reaches the fused kernels, with its first axis as the heads. Before, it takes the plain path.
#: That route was seen on the CPU, and is inferred for CUDA.
FUSES_3D_ATTENTION = _TORCH >= (2, 14)
#: Whether eigh solves all its matrices in one call whatever their size. Before, it takes large ones one at a time.
#: That goes by users' reports, one of which has the limit near 32,000 matrices.
BATCHES_LARGE_MATRICES = _TORCH >= (2, 12)
_LARGEST_BATCHED_MATRIX = 32

HALF_TYPES = (torch.float16, torch.bfloat16)
_WIDEST_FLASH_HEAD = 256
# Heads that cuDNN's attention takes on every GPU that prefers it. It hands others on to flash attention.
_WIDEST_CUDNN_HEAD, _CUDNN_HEAD_STEP = 128, 8
# torch prefers cuDNN's attention to flash only on these compute capabilities, with cuDNN after 9.15.0.
_CUDNN_CAPABILITIES = ((9, 0), (10, 0), (10, 3))
_LAST_SHUNNED_CUDNN = 91500
# Measured on this version alone. Later sources refuse cuDNN past 65,535 rows, which leaves the call to flash after all.
_CUDNN_TAKES_ANY_ROWS = _TORCH == (2, 11)
# With fewer channels, the forward of bilinear interpolation does not use its channels-last kernel.
_FEWEST_CHANNELS_LAST = 16


@dataclass(frozen=True)
class Operand:
    """What decides the kernel, apart from shapes and plain arguments."""

    dtype: torch.dtype  # that the op computes in, after autocast
    channels_last: bool
    device: torch.device | None


@dataclass(frozen=True)
class Demand:
    """One limit on one call."""

    name: str  # in the table of limits
    quantity: str
    #: False if the call escapes the limit by its type, layout or mode. Those may change, so a repair still keeps it.
    applies: bool = True
    backward: bool = False  # it counts only if a gradient flows through the call
    warning: bool = False


def demands(op: str, given: Given, operand: Operand) -> list[Demand]:
    rank = len(q.first_input(op, given).shape)
    if rank < 2:  # as a nested tensor is recorded
        return []
    if op in (q.ATTENTION, q.MULTI_HEAD):
        return _attention(op, given, rank, operand)
    if op in q.POOLS:
        return [Demand("fractional-pool", q.ROWS), Demand("fractional-pool-channels", q.CHANNELS)]
    if op in q.SOLVERS:
        in_one_call = BATCHES_LARGE_MATRICES or given["input"].shape[-1] <= _LARGEST_BATCHED_MATRIX
        return [Demand("eigvalsh", q.ROWS, applies=bool(in_one_call))]
    if op == "pad":
        return _pad(given)
    if op == "cdist":
        return _cdist(given)
    if rank != 4:
        return []
    return _interpolate(given, operand) if op == "interpolate" else _grid_sample(given)


def _attention(op: str, given: Given, rank: int, operand: Operand) -> list[Demand]:
    heads = Demand("attention-heads", q.HEADS, applies=operand.dtype in (torch.float32, *HALF_TYPES))
    if op == q.MULTI_HEAD:
        takes_plain_path = rank != 3 or given.get("need_weights", True)
        return [] if takes_plain_path else _attention_rows(op, given, operand)
    if rank == 4:
        return [*_attention_rows(op, given, operand), heads]
    return [heads] if rank == 3 and FUSES_3D_ATTENTION else []


def _attention_rows(op: str, given: Given, operand: Operand) -> list[Demand]:
    half = operand.dtype in HALF_TYPES
    width = given["query"].shape[-1]
    if op == q.MULTI_HEAD:
        width = width // given["num_heads"]
    flash = half and _suits_flash(op, given, width)
    # The limit on dropout is the memory-efficient kernel's, which gets the calls that flash attention cannot take.
    efficient = operand.dtype == torch.float32 or (half and not flash)
    drops = bool(given.get("dropout_p")) and given.get("training", True)
    # A warning is left, since the model may pin a kernel, or move to another GPU.
    spared = half and _suits_cudnn(op, given, width) and prefers_cudnn_attention(operand.device)
    return [
        Demand("attention-backward", q.ROWS, applies=half, backward=True),
        Demand("attention-dropout", q.ROWS, applies=efficient and drops, warning=spared),
        Demand("attention-flash", q.ROWS, applies=flash, warning=spared),
    ]


def _suits_flash(op: str, given: Given, width: int) -> bool:
    if width > _WIDEST_FLASH_HEAD:
        return False
    if op == q.ATTENTION:
        return given.get("attn_mask") is None and bool(given["value"].shape[-1] == width)
    # MultiheadAttention drops a mask that it is told is the causal one, unless there is padding to merge into it.
    keeps_mask = given.get("attn_mask") is not None and not given.get("is_causal")
    return given.get("key_padding_mask") is None and not keeps_mask


def _suits_cudnn(op: str, given: Given, width: int) -> bool:
    keys = given["key"].shape[0 if op == q.MULTI_HEAD else -2]
    return bool(width <= _WIDEST_CUDNN_HEAD and width % _CUDNN_HEAD_STEP == 0 and keys > 1)


def prefers_cudnn_attention(device: torch.device | None) -> bool:
    """Whether this is known to be a GPU on which torch gives a large batch to cuDNN's attention and not to flash."""
    # Asking a GPU what it is would start CUDA, which a caller who goes on to fork cannot undo.
    if device is None or device.type != "cuda" or not torch.cuda.is_initialized():
        return False
    if not _CUDNN_TAKES_ANY_ROWS or torch.version.hip:
        return False
    turned_off = (
        not torch.backends.cuda.cudnn_sdp_enabled()
        or torch.are_deterministic_algorithms_enabled()
        or os.environ.get("TORCH_CUDNN_SDPA_DEPRIORITIZED") == "1"
    )
    if turned_off or torch.cuda.get_device_capability(device) not in _CUDNN_CAPABILITIES:
        return False
    return (torch.backends.cudnn.version() or 0) > _LAST_SHUNNED_CUDNN


def _pad(given: Given) -> list[Demand]:
    mode, padded_axes = given.get("mode"), len(given["pad"]) // 2
    if mode == "reflect" and padded_axes == 1:
        return [Demand("reflect-1d", q.ROWS, backward=True), Demand("reflect-1d-channels", q.CHANNELS, backward=True)]
    if mode == "reflect" and padded_axes == 2:
        return [Demand("reflect-2d", q.INPUT_ELEMENTS)]
    if mode == "replicate" and padded_axes == 2:
        return [Demand("replicate-2d", q.INPUT_ELEMENTS), Demand("replicate-2d", q.RESULT_ELEMENTS, backward=True)]
    return []


def _interpolate(given: Given, operand: Operand) -> list[Demand]:
    mode = given.get("mode", "nearest")
    if mode == "nearest":
        return [Demand("nearest", q.ELEMENTS, applies=operand.channels_last, backward=True)]
    if mode == "bilinear" and not given.get("antialias"):
        own_kernel = operand.channels_last and bool(given["input"].shape[1] >= _FEWEST_CHANNELS_LAST)
        return [
            Demand("bilinear", q.ELEMENTS, applies=own_kernel),
            Demand("bilinear", q.RESULT_ELEMENTS, backward=True),
        ]
    return []


def _grid_sample(given: Given) -> list[Demand]:
    through_cudnn = (
        given.get("mode", "bilinear") == "bilinear"
        and given.get("padding_mode", "zeros") == "zeros"
        and given.get("align_corners")
    )
    if not through_cudnn:
        return []
    # cuDNN has no bf16 kernel. Autocast widens the input to the grid's type, so the grid decides.
    applies = given["grid"].dtype != torch.bfloat16
    return [Demand("grid-sample-large", q.LARGE_GRID_ROWS, applies), Demand("grid-sample", q.CUDNN_ROWS, applies)]


def _cdist(given: Given) -> list[Demand]:
    p = given.get("p", 2)
    found = [Demand("cdist-distances", q.DISTANCES)]
    if p != 0:  # whose gradient is zero, and needs no kernel
        found.append(Demand("cdist-backward-distances", q.DISTANCES, backward=True))
        found.append(Demand("cdist-backward-batched", q.EARLIER_DIFFERENCES, backward=True))
    return found
