"""The insides of DistributedDataParallel and of process groups, for a dry run of several ranks."""

from __future__ import annotations

from typing import Any

import torch
import torch.distributed as dist

from .features import Feature

# Methods of DistributedDataParallel.
MAKING_ITS_REDUCER = "_ddp_init_helper"
REFUSING_SYNC_NORMS = "_passing_sync_batchnorm_handle"
HOOKING_BUILTIN = "_register_builtin_comm_hook"
JOINED_BACKWARD = "_match_all_reduce_for_bwd_pass"  # what a rank that has no more batches does in its place
JOINED_UNUSED_WEIGHTS = "_match_unused_params_allreduce"
# Functions of `torch.distributed`, whose collectives are made in compiled code.
COMPARING_WEIGHTS = "_verify_params_across_processes"
BROADCASTING_STATE = "_broadcast_coalesced"

_OF_A_WRAPPER = (MAKING_ITS_REDUCER, JOINED_BACKWARD, JOINED_UNUSED_WEIGHTS)
_OF_A_REDUCER = ("_update_process_group", "_reset_state", "_rebuild_buckets", "prepare_for_backward")


def _has_the_methods() -> bool:
    needs = {torch.nn.parallel.DistributedDataParallel: _OF_A_WRAPPER, dist.Reducer: _OF_A_REDUCER}
    has_methods = all(hasattr(owner, name) for owner, names in needs.items() for name in names)
    return has_methods and hasattr(dist, COMPARING_WEIGHTS) and hasattr(dist, BROADCASTING_STATE)


FOLLOWING_RANKS = Feature(
    "fxguard cannot follow DistributedDataParallel, so it makes no dry run of a job with ranks",
    _has_the_methods,
    hook="torch.distributed:_register_comm_hook",
    gloo="torch.distributed:ProcessGroupGloo",
    register="torch.distributed:ProcessGroup._register_backend",
    make_default="torch.distributed:ProcessGroup._set_default_backend",
)


def group_of_one() -> Any:
    """Return a gloo group of this process alone, which takes no place in torch's numbering of groups."""
    names, store, kind = FOLLOWING_RANKS.names, dist.HashStore(), dist.ProcessGroup.BackendType.GLOO
    group, backend = dist.ProcessGroup(store, 0, 1), names.gloo(store, 0, 1)
    names.make_default(group, kind)
    for device in ("cpu", "cuda"):
        names.register(group, torch.device(device), kind, backend)
    return group


class LocalReducer:
    """Stands in for DistributedDataParallel's reducer, which keeps all its checks and talks to no other rank.

    A subclass decides whether it is made ready for a backward.
    """

    def __init__(self, reducer: Any, group: Any) -> None:
        self.reducer = reducer
        self.last_buckets: list[bool] = []  # it gains an item when a backward has given every gradient
        reducer._update_process_group(group)
        FOLLOWING_RANKS.names.hook(reducer, self.last_buckets, _keep_the_bucket)

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("reducer"), name)

    def before_forward(self) -> None:
        """Called where torch's own reducer makes sure that the last backward has finished."""

    def _rebuild_buckets(self) -> bool:
        self.before_forward()
        return self.reducer._rebuild_buckets()

    def reset(self) -> None:
        self.reducer._reset_state()


def _keep_the_bucket(last_buckets: list[bool], bucket: Any) -> Any:
    if bucket.is_last():
        last_buckets.append(True)
    future: Any = torch.futures.Future()
    future.set_result(bucket.buffer())
    return future


def divides_by_all_ranks(wrapper: torch.nn.Module | None) -> bool:
    """Whether ranks that have no more batches count in the average of the gradients."""
    return getattr(wrapper, "_divide_by_initial_world_size", True)


def is_redirected(forward: object) -> bool:
    """Whether this is the forward by which Lightning has DistributedDataParallel call a step of its module."""
    return "ForwardRedirection" in getattr(forward, "__qualname__", "")
