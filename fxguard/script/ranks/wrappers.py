"""Have DistributedDataParallel's ranks meet after each backward, whether each has computed the step or replayed it.

torch's reducer cannot do that, since a replayed backward calls none of its hooks. So it runs on a group of one, where
it still raises its errors in computed steps, and the gradients are averaged here.
"""

from __future__ import annotations

import functools
import sys
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from ...core import private
from ..account import UnusedWeights
from ..inside import stack
from ..inside.ending import imitated
from ..replay import work
from ..replay.modules import ModuleReplay
from ..replay.reach import weights_behind
from ..replay.updates import REAL_STEPS
from .hangs import UNFINISHED_REDUCTION
from .link import BACKWARD, WRAPPER, Link

Function = Callable[..., Any]


class GradientExchange(private.LocalReducer):
    """The reducer of one wrapper."""

    def __init__(self, wrapper: DistributedDataParallel, weights: list[torch.Tensor], link: Link, alone: Any) -> None:
        super().__init__(wrapper.reducer, alone)
        self.wrapper, self.weights, self.link, self.timeline = weakref.ref(wrapper), weights, link, link.timeline
        self.group, self.built = wrapper.process_group, stack.users_line(sys._getframe())
        self.ids = frozenset(map(id, weights))
        self.is_expecting = False  # a forward has been made whose backward must meet the other ranks
        self.is_real = False  # and torch's reducer has been made ready for that
        self.reached: set[int] = set()  # the weights that backwards have come to since
        self.count = 0  # of its exchanges
        self.graph_shows_all = True  # a reentrant checkpoint hides its weights from the graph

    def prepare_for_backward(self, outputs: Any) -> None:
        step, was_real = self.timeline.step, self.is_real
        self.is_expecting, self.reached = True, set()
        self.is_real = step.is_computed and not step.has_replayed
        if self.is_real != was_real:
            self.reset()
        if self.is_real:
            self.reducer.prepare_for_backward(outputs)

    def before_forward(self) -> None:
        if self.is_expecting and self.reached and not self.is_real:
            raise imitated(RuntimeError(f"{WRAPPER} has not {UNFINISHED_REDUCTION} of the last step's gradients"))

    def after_backward(self, reached: set[int]) -> None:
        """`reached` has the ids of all weights that the backward's graph leads to."""
        self.reached |= reached & self.ids
        wrapper = self.wrapper()
        if wrapper is None:
            return
        if self._is_complete(wrapper):
            self.is_expecting, self.timeline.account.unused = False, None
            self.exchange(is_real=self.is_real)
        elif self.reached:
            missing = self.ids - self.reached
            names = [name for name, weight in wrapper.module.named_parameters() if id(weight) in missing]
            self.timeline.account.unused = UnusedWeights(names, stack.users_line(sys._getframe()), self.built)

    def _is_complete(self, wrapper: DistributedDataParallel) -> bool:
        may_leave_some_out = wrapper.find_unused_parameters or wrapper.static_graph
        seems_complete = bool(self.reached) if may_leave_some_out else self.reached == self.ids
        if not self.is_real:
            return seems_complete or not self.graph_shows_all
        is_complete = bool(self.last_buckets)
        self.last_buckets.clear()
        self.graph_shows_all &= seems_complete or not is_complete
        return is_complete

    def exchange(self, is_real: bool, has_joined: bool = False) -> None:
        """If any rank has replayed the step, none updates its weights, and so they stay equal on all.

        An optimizer's first steps are never skipped, so the first gradients are averaged even if they are made up.
        """
        norms, self.link.norms_since_backward = self.link.norms_since_backward, 0
        go = self.link.meet(self.group, BACKWARD, (len(self.weights), norms), is_real)
        self.count += 1
        if not go.is_real_everywhere:
            self.timeline.skip_exchange()
        if self.group.size() > 1 and (go.is_real_everywhere or self.count <= REAL_STEPS):
            self._average(has_joined)
            self.timeline.spend(work.of_update(self.weights))

    @torch.no_grad()
    def _average(self, has_joined: bool) -> None:
        """A weight that no rank has used keeps no gradient. A rank that has no more batches sends zeros."""
        own = [None if has_joined else weight.grad for weight in self.weights]
        flags = [not has_joined, *(each is not None for each in own), *(_is_sparse(each) for each in own)]
        counts = torch.tensor(flags, dtype=torch.int64, device="cpu")
        dist.all_reduce(counts, group=self.group)
        active, users, sparse = counts[0].item(), counts[1 : len(own) + 1].tolist(), counts[len(own) + 1 :].tolist()
        ranks = self.group.size() if private.divides_by_all_ranks(self.wrapper()) else active
        used = [index for index, count in enumerate(users) if count]
        for dtype in dict.fromkeys(self.weights[index].dtype for index in used):
            indices = [index for index in used if self.weights[index].dtype == dtype]
            flat = torch.cat([_dense(own[index], self.weights[index]).flatten() for index in indices]).div_(ranks)
            dist.all_reduce(flat, group=self.group)
            parts = flat.split([self.weights[index].numel() for index in indices])
            for index, part in () if has_joined else zip(indices, parts, strict=True):
                _set_gradient(self.weights[index], part, is_sparse=bool(sparse[index]))


def _is_sparse(gradient: torch.Tensor | None) -> bool:
    return gradient is not None and gradient.is_sparse


def _dense(gradient: torch.Tensor | None, weight: torch.Tensor) -> torch.Tensor:
    return torch.zeros_like(weight) if gradient is None else gradient.to_dense()


def _set_gradient(weight: torch.Tensor, values: torch.Tensor, is_sparse: bool) -> None:
    values = values.view(weight.shape)
    if is_sparse:
        weight.grad = values.to_sparse(1)
    elif weight.grad is None:
        weight.grad = values.clone()
    else:
        weight.grad.copy_(values)


class Wrappers:
    """All of a rank's wrappers. Each method that takes an original returns a stand-in for that."""

    def __init__(self, link: Link, modules: ModuleReplay) -> None:
        self.link, self.modules = link, modules
        self._exchanges: weakref.WeakKeyDictionary[GradientExchange, None] = weakref.WeakKeyDictionary()  # in order

    def after_backward(self, roots: Sequence[torch.Tensor], only: Sequence[torch.Tensor] | None) -> None:
        """`only` has the tensors that the backward was told to give gradients, if it was."""
        expecting = [exchange for exchange in self._exchanges if exchange.is_expecting]
        if expecting and self.link.applies():
            reached = weights_behind(roots)
            for exchange in expecting:
                exchange.after_backward(reached if only is None else reached.intersection(map(id, only)))

    def making_its_reducer(self, original: Function) -> Function:
        @functools.wraps(original)
        def make(wrapper: Any, weights: list[torch.Tensor], *args: Any, **kwargs: Any) -> None:
            original(wrapper, weights, *args, **kwargs)
            if self.link.applies():
                wrapper.reducer = GradientExchange(wrapper, list(weights), self.link, self._alone)
                self._exchanges[wrapper.reducer] = None
                self.modules.notes_reach = True

        return make

    @functools.cached_property
    def _alone(self) -> Any:
        return private.group_of_one()

    def hooking(self, original: Function) -> Function:
        @functools.wraps(original)
        def register(*args: Any, **kwargs: Any) -> None:
            self.link.timeline.account.note(f"The communication hook of {WRAPPER} did not run.")

        return register

    def after_joining(self, original: Function) -> Function:
        """For what a rank with no more batches does while the others make a backward."""

        @functools.wraps(original)
        def stand_by(wrapper: Any) -> None:
            with self.modules.switch.off():
                wrapper.reducer.exchange(is_real=True, has_joined=True)

        return stand_by
