from __future__ import annotations

import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import fx, nn

from fxguard.rules import (
    Call,
    Evidence,
    Failure,
    Fault,
    Rewrite,
    SizeSet,
    Study,
    Value,
    complaints,
    gradients,
    limits,
    tree,
)
from fxguard.rules.arguments import by_name

from . import measure
from .demands import HALF_TYPES, Demand, Operand, demands
from .quantities import MULTI_HEAD, PARAMETERS, At, Given, count, first_input
from .repairs import SplitRows, smallest_piece

_FAST_PATH_ADVICE = (
    "for inference, call torch.backends.mha.set_fastpath_enabled(False), since torch's fused path bypasses a repair"
)


class CudaLimit(limits.LimitRule):
    """One of torch's CUDA kernels meets its size limit.

    Point clouds, video and windowed attention fold other axes into the batch, so batch 4 works and batch 8 dies in
    the kernel. Attention stops at 65,535 rows or heads, also inside `MultiheadAttention` and
    `TransformerEncoderLayer`. Padding, interpolation, fractional pooling, `grid_sample`, `eigh`, `eigvalsh` and
    `cdist` have limits too. They are predicted from shapes, so `target="cuda"` needs no GPU. A limit of a backward
    kernel counts only where a gradient flows through the op.

    The repair runs the op in pieces under the limit, with masks cut alongside. Dropout then draws other numbers than
    one call would. There is none for a single row that has too many elements, for a call with `out=`, or for
    `MultiheadAttention` on its fused inference path.

    The setting `limits` takes a file from `fxguard probe`, or a mapping from a limit's name to its number, or to None
    if it is gone.
    """

    code = "FXG401"
    name = "cuda-limit"
    any_axis = True

    def find(self, study: Study) -> Iterator[Fault]:
        if study.target != "cuda":
            return
        for call in study.calls(*PARAMETERS):
            given = by_name(PARAMETERS[call.name], call.args, call.kwargs)
            x = first_input(call.name, given)
            known = self._known(call.name, given, Operand(_computed_in(call, x), x.channels_last, x.device))
            for demand in known:
                if demand.applies:
                    yield from self._faults(study, call, given, demand, self._repair(call.name, demand, known))

    def _faults(self, study: Study, call: Call, given: Given, demand: Demand, repair: SplitRows) -> Iterator[Fault]:
        limit = self.table[demand.name]
        has_fast_path = _has_fast_path(study, call, given)
        is_inference = has_fast_path and not given["training"] and not gradients.flows_through(study, call)
        fast_path = is_inference and demand.name == "attention-flash"
        if fast_path:  # which runs whole, whatever repair the call has for the sake of training
            given = {**given, "query": _before_repair(given["query"])}
        sizes = call.where(lambda at: count(demand.quantity, call.name, given, _as_floats(at)) > limit.most)
        if not sizes or (demand.backward and not gradients.flows_through(study, call)):
            return

        def fault(where: SizeSet, advice: str, repair: SplitRows | None = None) -> Fault:
            return Fault.at(
                call,
                where,
                limit.message,
                repair=repair,
                suggestion=f"{advice} (the limit was {limit.source})",
                explains=_cuda_failures(study, call),
                warning=limit.warning or demand.warning,
                evidence=Evidence.PREDICTED,
            )

        if fast_path:
            yield fault(sizes, _FAST_PATH_ADVICE)
            return
        stuck = sizes & call.where(
            lambda at: smallest_piece(call.name, demand.quantity, given, _as_floats(at)) > limit.most
        )
        advice = f"{limits.way_below(study, sizes)}, or split the call"
        yield fault(sizes - stuck, f"{advice}; {_FAST_PATH_ADVICE}" if has_fast_path else advice, repair)
        yield fault(stuck, "split the call yourself, since fxguard cannot cut it small enough")

    def rewrite(self, node: fx.Node, args: tuple[Any, ...], kwargs: dict[str, Any], target: str) -> Rewrite | None:
        op = getattr(node.target, "__name__", "")
        if target != "cuda" or op not in PARAMETERS:
            return None
        given = by_name(PARAMETERS[op], args, kwargs)
        x = first_input(op, given)
        if x.is_nested:
            return None
        result = tree.tensors(node.meta["example_value"])[0]  # its type is the one that autocast chose
        channels_last = x.dim() == 4 and x.shape[1] != 1 and x.stride(1) == 1
        known = self._known(op, given, Operand(result.dtype, bool(channels_last), x.device))
        for demand in known:
            if not demand.applies or (demand.backward and not gradients.flows_through_node(node)):
                continue
            limit = self.table[demand.name]
            # Comparing a symbolic size leaves a guard, so a later batch that crosses the limit is compiled again.
            if count(demand.quantity, op, given) > limit.most:
                if smallest_piece(op, demand.quantity, given) > limit.most:
                    # The backend lists every rewrite as repaired, so this cannot be one.
                    warnings.warn(f"{self.code} {limit.message}, and fxguard cannot split this call", stacklevel=1)
                    return None
                return Rewrite(self._repair(op, demand, known), limit.message, limit.warning or demand.warning)
        return None

    def measure(self, show: Callable[[str], None]) -> Mapping[str, Any]:
        results = {}
        for name, most in measure.measure_all():
            results[name] = most
            show(f"{name}: {'gone' if most is None else most}")
        return measure.document(results)

    def _known(self, op: str, given: Given, operand: Operand) -> list[Demand]:
        return [demand for demand in demands(op, given, operand) if demand.name in self.table]

    def _repair(self, op: str, exceeded: Demand, known: list[Demand]) -> SplitRows:
        """A call gets one repair for all modes and sizes, so it keeps every limit of the op."""
        bound = self.table[exceeded.name].most, exceeded.quantity
        others = {(self.table[demand.name].most, demand.quantity) for demand in known} - {bound}
        return SplitRows(op, *bound, tuple(sorted(others)))


def _as_floats(at: At) -> At:
    """A product of lengths that all follow the batch can overflow numpy's integers."""

    def length(recorded: Any) -> Any:
        value = at(recorded)
        return value.astype(float) if isinstance(value, np.ndarray) else value

    return length


def _computed_in(call: Call, x: Value) -> torch.dtype:
    """The type that attention computes in."""
    autocast = call.autocast
    # The caller's autocast for CUDA does not reach a run on the CPU, but says what the GPU will do.
    if autocast is None and x.device is not None and x.device.type == "cpu" and torch.is_autocast_enabled("cuda"):
        autocast = torch.get_autocast_dtype("cuda")
    return x.dtype if autocast is None or x.dtype == torch.float64 else autocast


def _has_fast_path(study: Study, call: Call, given: Given) -> bool:
    """Whether in inference the layer skips this call, unless it is watched, and reaches flash attention from C++."""
    if call.name != MULTI_HEAD or not torch.backends.mha.get_fastpath_enabled():
        return False
    layer = study.module(call.site.module)
    if not isinstance(layer, nn.MultiheadAttention) or not layer.batch_first or layer.num_heads % 2:
        return False
    query, key, value = (_before_repair(given[name]) for name in ("query", "key", "value"))
    under_autocast = call.autocast is not None or torch.is_autocast_enabled("cuda")
    return query is key is value and query.dtype in HALF_TYPES and not under_autocast


def _before_repair(value: Value) -> Value:
    """The whole tensor that a repair cut this piece from."""
    while value.source is not None and value.source.by_repair and value.source.name in ("narrow", "clone"):
        value = value.source.inputs[0]
    return value


def _cuda_failures(study: Study, call: Call) -> list[Failure]:
    failure = call.run.failure
    if failure and study.device == "cuda" and complaints.is_from_a_cuda_kernel(failure):
        return [failure]
    return []
