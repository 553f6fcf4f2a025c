from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from fxguard.rules import Call, Fault, Repair, Rule, Site, Study, UsageError, runtime

Output = runtime.AdaptiveOutput


class MaskedAdaptiveSoftmax(Repair):
    compared_with = "a dense softmax"

    def __init__(self, always: bool = False) -> None:
        self.always = always
        when = "as asked" if always else "when a process group is running or under compilation"
        self.summary = (
            f"an empty cluster gets zero gradients {when}; an optimizer then applies momentum and decay to it"
        )

    def __call__(self, module: Any, call: Any, /, input_: Tensor, target_: Tensor) -> Any:
        if input_.dim() != 2 or target_.shape != input_.shape[:1]:
            return call(input_, target_)
        if torch.compiler.is_compiling():
            return _static(module, input_, target_)
        distributed = torch.distributed.is_available() and torch.distributed.is_initialized()
        if not (self.always or distributed) or not torch.is_grad_enabled():
            return call(input_, target_)
        output, head_index = input_.new_zeros(len(target_)), target_.clone()
        routed = len(((target_ >= 0) & (target_ < module.shortlist_size)).nonzero())
        for cluster, tail in enumerate(module.tail):
            low, high = module.cutoffs[cluster : cluster + 2]
            rows = ((target_ >= low) & (target_ < high)).nonzero().squeeze(1)
            routed += len(rows)
            # With no rows the tail still runs, at no cost, and that is what makes its gradients zeros.
            inside = tail(input_.index_select(0, rows)).log_softmax(1).gather(1, (target_[rows] - low).unsqueeze(1))
            output.index_copy_(0, rows, inside.squeeze(1).to(output.dtype))
            head_index.index_fill_(0, rows, module.shortlist_size + cluster)
        if routed != len(target_):
            return call(input_, target_)  # raises torch's own error for a target out of range
        output = output + module.head(input_).log_softmax(1).gather(1, head_index.unsqueeze(1)).squeeze(1)
        return Output(output, (-output).mean())

    def reference(self, module: Any, call: Any, /, input_: Tensor, target_: Tensor) -> Any:
        if target_.dim() != 1:
            return call(input_, target_)
        output = module.log_prob(input_)[torch.arange(len(target_), device=target_.device), target_]
        return Output(output, -output.mean())

    def rehearsal(self) -> Repair | None:
        return MaskedAdaptiveSoftmax(always=True)

    def suits(self, callee: Any) -> bool:
        return type(callee) is nn.AdaptiveLogSoftmaxWithLoss


def _static(module: Any, x: Tensor, target: Tensor) -> Any:
    """Every tail on every row, masked afterwards: more arithmetic, but no shape depends on the data."""
    output, head_index = x.new_zeros(target.shape), target
    for cluster, tail in enumerate(module.tail):
        low, high = module.cutoffs[cluster], module.cutoffs[cluster + 1]
        member = (target >= low) & (target < high)
        inside = tail(x).log_softmax(1).gather(1, (target - low).clamp(0, high - low - 1).unsqueeze(1)).squeeze(1)
        output = torch.where(member, inside, output)
        head_index = torch.where(member, module.shortlist_size + cluster, head_index)
    output = output + module.head(x).log_softmax(1).gather(1, head_index.unsqueeze(1)).squeeze(1)
    return Output(output, (-output).mean())


@dataclass(frozen=True)
class AdaptiveSoftmax(Rule):
    """An adaptive softmax leaves an empty cluster's gradients None, which stops DistributedDataParallel.

    `nn.AdaptiveLogSoftmaxWithLoss` skips a cluster that no target falls in. Nothing fails in one process, so this is a
    warning; but DistributedDataParallel raises at the next step, or other ranks wait for ever. A hand-written adaptive
    softmax that crashes on an empty cluster, or on one row, is FXG202 or FXG203.

    The repair is a masked form that gives zeros. An optimizer skips None but applies momentum and weight decay to
    zeros, so they are given only while a process group is running, under compilation, or if the setting
    `zero_gradients` is true. Under compilation its shapes are static.
    """

    code = "FXG104"
    name = "adaptive-softmax"
    zero_gradients: bool = False

    def __post_init__(self) -> None:
        if type(self.zero_gradients) is not bool:
            raise UsageError(f"adaptive-softmax.zero_gradients must be true or false, got {self.zero_gradients!r}")

    def find(self, study: Study) -> Iterator[Fault]:
        if not study.training:
            return
        sites: dict[Site, Call] = {}
        for call in study.example.calls:
            # A subclass reaches torch's forward through a call of its own, which is then the site.
            inside = [
                i for i, s in enumerate(call.site.steps) if (s.home, s.function) == (Output.__module__, "forward")
            ]
            if inside:
                sites.setdefault(replace(call.site, steps=call.site.steps[: inside[0]]), call)
        for site, call in sites.items():
            module = study.module(site.module)
            if isinstance(module, nn.AdaptiveLogSoftmaxWithLoss) and any(
                p.requires_grad for p in module.tail.parameters()
            ):
                yield Fault(
                    site,
                    call.location,
                    study.sizes,
                    "An empty cluster gets no gradient, which stops DistributedDataParallel,",
                    repair=MaskedAdaptiveSoftmax(self.zero_gradients),
                    suggestion="pass find_unused_parameters=True to DistributedDataParallel",
                    warning=True,
                )
