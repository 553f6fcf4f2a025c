"""The run-time op of the `cuda-limit` rule: torch's ops with independent rows, and how to cut each."""

from __future__ import annotations

import contextlib
import math
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from fxguard.rules import Repair, tree
from fxguard.rules.arguments import by_name
from fxguard.rules.rows import Rows

from . import quantities as q
from .quantities import ATTENTION, MULTI_HEAD, PARAMETERS, Given

Bound = tuple[int, str]  # the most that one call may have of a quantity, and that quantity

# Far below any limit that has been seen or reported for eigh.
_REFERENCE_MATRICES = 1024


class SplitRows(Repair):
    """Runs `op` in pieces that each have at most `most` of the quantity `of`, and that keep the `others` bounds too."""

    summary = "runs in pieces under the limit"
    compared_with = "one call on the CPU"
    uses_module = False
    others: tuple[Bound, ...] = ()  # which older saved models lack

    def __init__(self, op: str, most: int, of: str, others: tuple[Bound, ...] = ()) -> None:
        self.op, self.most, self.of, self.others = op, most, of, others
        if op == "linalg_eigh":
            self.compared_with = "one call on the CPU, or small pieces on a GPU"

    def __call__(self, module: Any, call: Any, /, *args: Any, **kwargs: Any) -> Any:
        given = by_name(PARAMETERS[self.op], args, kwargs)
        x = q.first_input(self.op, given)
        if x.is_nested or given.get("out") is not None or self._exceeded(given) is None:
            return call(*args, **kwargs)
        if self.op in q.SOLVERS:  # all the leading axes count together
            result = self._in_pieces(call, {**given, "input": x.flatten(0, -3)})
            return Rows({}, (0, 0)).resized(result, lambda tensor, axis: tensor.unflatten(axis, x.shape[:-2]))
        if self.op in q.POOLS and given.get("_random_samples") is None:
            given["_random_samples"] = _random_samples(x)
        return self._in_pieces(call, given)

    def _exceeded(self, given: Given) -> Bound | None:
        """The first bound that the call exceeds and that a cut would bring nearer."""
        for most, quantity in ((self.most, self.of), *self.others):
            if q.count(quantity, self.op, given) > most and _can_cut(quantity, given):
                return most, quantity
        return None

    def _in_pieces(self, call: Any, given: Given) -> Any:
        """Cut along one axis. A piece that is still too large, in this way or another, is cut again."""
        bound = self._exceeded(given)
        if bound is None:
            return call(**given)
        most, quantity = bound
        if quantity == q.HEADS:
            given = _with_a_key_for_each_head(given)
        layout = _layout(self.op, quantity, given)
        longest = _longest_piece(self.op, quantity, given, layout.count(given), most)
        return layout.under(longest, lambda **piece: self._in_pieces(call, piece), given)

    def reference(self, module: Any, call: Any, /, *args: Any, **kwargs: Any) -> Any:
        like = tree.tensors((args, kwargs))[0]
        if like.device.type == "cpu":
            return call(*args, **kwargs)
        if self.op == "linalg_eigh":
            return _eigh_in_small_pieces(call, by_name(PARAMETERS[self.op], args, kwargs))
        if self.op in q.POOLS and kwargs.get("_random_samples") is None:
            kwargs["_random_samples"] = _random_samples(like)
        args, kwargs = tree.map_tensors(lambda t: _cast(t.cpu(), torch.float32), (args, kwargs))
        return tree.map_tensors(lambda t: _cast(t.to(like.device), like.dtype), call(*args, **kwargs))

    def rehearsal(self) -> Repair | None:
        return _Halves(self.op, 1, self.of, tuple((1, quantity) for _, quantity in self.others))

    def during_parity(self) -> contextlib.AbstractContextManager[Any]:
        return _NoAttentionDropout() if self.op in (ATTENTION, MULTI_HEAD) else contextlib.nullcontext()

    def suits(self, callee: Any) -> bool:
        return getattr(callee, "__name__", "") == self.op


class _Halves(SplitRows):
    """Cuts once. Going down to its bounds of 1 would take cdist a call for each distance."""

    def _in_pieces(self, call: Any, given: Given) -> Any:
        bound = self._exceeded(given)
        assert bound is not None
        _, quantity = bound
        if quantity == q.HEADS:
            given = _with_a_key_for_each_head(given)
        layout = _layout(self.op, quantity, given)
        return layout.under((layout.count(given) + 1) // 2, call, given)


def smallest_piece(op: str, quantity: str, given: Given, at: q.At = q.itself) -> Any:
    """How much of the quantity is left in a piece that `SplitRows` cannot cut further."""
    whole = q.count(quantity, op, given, at)
    if given.get("out") is not None:
        return whole
    if quantity in q.OF_ELEMENTS:
        return whole // at(given["input"].shape[0])
    return 1


def _can_cut(quantity: str, given: Given) -> bool:
    return bool(given["input"].shape[0] > 1) if quantity in q.OF_ELEMENTS else True


def _longest_piece(op: str, quantity: str, given: Given, length: Any, most: int) -> Any:
    """How much of an axis of this length one piece may have."""
    if quantity == q.EARLIER_DIFFERENCES:
        *leading, rows, columns = q.distance_shape(given)
        most_matrices = most // (rows * columns * given["x1"].shape[-1]) + 1  # the last one is not counted
        longest = most_matrices // (math.prod(leading) // length)
    else:
        longest = most // (q.count(quantity, op, given) // length)
    return longest if longest > 1 else 1


def _layout(op: str, quantity: str, given: Given) -> Rows:
    """The axis to cut, in each argument and result, to bring the quantity down."""
    rank = q.first_input(op, given).dim()
    if op == "cdist":
        return _distance_layout(given)
    if op == ATTENTION:
        return _broadcast_layout(
            given, ("query", "key", "value", "attn_mask"), 3 if quantity == q.HEADS else rank, rank
        )
    if op == MULTI_HEAD:
        by_head = [k for k in ("attn_mask", "static_k", "static_v") if given.get(k) is not None and given[k].dim() == 3]
        axes: Any = {"query": 1, "key": 1, "value": 1, "key_padding_mask": 0, **dict.fromkeys(by_head, 0)}
        return Rows(axes, (1, 0), multiples=dict.fromkeys(by_head, int(given["num_heads"])))
    if quantity == q.CHANNELS:
        axis = q.channel_axis(op, rank)
        return Rows({"input": axis, "_random_samples": 1}, (axis, axis))
    return Rows({"input": 0, "grid": 0, "_random_samples": 0}, (0, 0))


def _distance_layout(given: Given) -> Rows:
    """The outermost axis of the result that is longer than one."""
    shape = q.distance_shape(given)
    rank = len(shape)
    for axis in range(rank - 2):
        if shape[axis] > 1:
            return _broadcast_layout(given, ("x1", "x2"), rank - axis, rank)
    if shape[-2] > 1:
        return Rows({"x1": given["x1"].dim() - 2}, (rank - 2,))
    return Rows({"x2": given["x2"].dim() - 2}, (rank - 1,))


def _broadcast_layout(given: Given, names: tuple[str, ...], back: int, result_rank: int) -> Rows:
    """The axis that is `back` from the end. An argument that is broadcast along it goes whole to every piece."""
    axes: dict[Any, int] = {}
    for name in names:
        tensor = given.get(name)
        if tensor is not None and tensor.dim() >= back and tensor.shape[-back] != 1:
            axes[name] = tensor.dim() - back
    return Rows(axes, (result_rank - back,))


def _with_a_key_for_each_head(given: Given) -> Given:
    """In grouped-query attention several heads share a key and a value, and a cut may fall among them."""
    heads, result = given["query"].shape[-3], dict(given)
    for name in ("key", "value"):
        if given.get("enable_gqa") and 1 < given[name].shape[-3] < heads:
            result[name] = given[name].repeat_interleave(heads // given[name].shape[-3], dim=-3)
    return result


def _random_samples(x: Tensor) -> Tensor:
    """What fractional pooling draws for the whole input, so that the pieces pool as one call would."""
    rows = x.shape[0] if x.dim() == 4 else 1
    return torch.rand(rows, x.shape[-3], 2, dtype=x.dtype, device=x.device)


def _eigh_in_small_pieces(call: Any, given: Given) -> Any:
    """The CPU's solver picks other signs for the eigenvectors, so it cannot be the reference for a GPU's."""
    x = given["input"]
    pieces = x.reshape(-1, *x.shape[-2:]).split(_REFERENCE_MATRICES)
    results = [call(piece, given.get("UPLO", "L")) for piece in pieces]
    values = torch.cat([result.eigenvalues for result in results]).reshape(x.shape[:-1])
    vectors = torch.cat([result.eigenvectors for result in results]).reshape(x.shape)
    return type(results[0])((values, vectors))


def _cast(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    return tensor.to(dtype) if tensor.is_floating_point() and tensor.dtype != torch.float64 else tensor


class _NoAttentionDropout(TorchFunctionMode):
    """Pieces draw other random numbers than one call would, so they can only be compared without dropout."""

    def __torch_function__(self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        if name in (ATTENTION, MULTI_HEAD):
            return func(**{**by_name(PARAMETERS[name], args, kwargs or {}), "dropout_p": 0.0})
        return func(*args, **(kwargs or {}))
