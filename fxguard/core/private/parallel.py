"""The insides of DataParallel, of process groups, and of sharded models."""

from __future__ import annotations

import contextlib
import functools
import inspect
import re
from collections.abc import Callable, Iterator, Sequence
from types import FunctionType, SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import scatter_gather

from .features import Feature

REPLICATE = "_replicate_for_data_parallel"  # the method by which DataParallel asks a module for a replica

#: The collectives of ProcessGroup to whose outputs the lone group of some versions writes nothing.
LEFT_UNFILLED = (
    "gather", "gather_single", "gather_into_tensor", "scatter", "reduce_scatter", "reduce_scatter_single",
    "_reduce_scatter_base", "all_to_all_single", "alltoall", "alltoall_base", "recv", "allgather", "all_gather_single",
    "_allgather_base",
)  # fmt: skip
_RETURNS_WORK = re.compile(r"-> \S*\bWork\b")  # in the signature that pybind writes into a docstring

REPAIRING_REPLICAS = Feature(
    "fxguard cannot give DataParallel's replicas their repairs, so a patched model must not be put in one",
    lambda: hasattr(nn.Module, REPLICATE) and REPLICATE in inspect.unwrap(nn.parallel.replicate).__code__.co_names,
)


def _cuts_and_joins() -> bool:
    rows = torch.arange(3, device="cpu")
    chunks, _ = scatter_with(lambda tensor: tensor.chunk(2), (rows,), {}, 2)
    return len(chunks) == 2 and gather_with(list, [chunk for (chunk,) in chunks])[1].tolist() == [2]


IMITATING_DATA_PARALLEL = Feature(
    "fxguard cannot run a DataParallel inside a model or a step",
    _cuts_and_joins,
    Scatter="torch.nn.parallel.scatter_gather:Scatter",
    Gather="torch.nn.parallel.scatter_gather:Gather",
)


def scatter_with(cut: Callable[[torch.Tensor], Any], args: Any, kwargs: Any, replicas: int) -> Any:
    """DataParallel's `scatter_kwargs`, with `cut` in place of the copy of each tensor's chunks to the GPUs."""
    stand_in = SimpleNamespace(apply=lambda gpus, sizes, dim, tensor: cut(tensor))
    scatter = _with_globals(scatter_gather.scatter, Scatter=stand_in)
    return _with_globals(scatter_gather.scatter_kwargs, scatter=scatter)(args, kwargs, range(replicas))


def gather_with(join: Callable[[Sequence[torch.Tensor]], Any], outputs: Any) -> Any:
    """DataParallel's `gather`, with `join` in place of the copy of each tensor's parts to one GPU."""
    stand_in = SimpleNamespace(apply=lambda device, dim, *parts: join(parts))
    return _with_globals(scatter_gather.gather, Gather=stand_in)(outputs, None)


def _with_globals(function: Any, **names: Any) -> Any:
    return FunctionType(function.__code__, {**function.__globals__, **names}, None, function.__defaults__)


@functools.cache
def collectives() -> list[str]:
    """The methods of ProcessGroup that wait for other ranks. Each torch adds some, so they go by what they return."""
    methods = vars(dist.ProcessGroup)
    found = [name for name, method in methods.items() if _RETURNS_WORK.search(getattr(method, "__doc__", None) or "")]
    # The first is no collective, and sends only what the others have queued. The second returns nothing.
    return [name for name in found if name != "_end_coalescing"] + sorted(methods.keys() & {"monitored_barrier"})


ANSWERING_COLLECTIVES = Feature(
    "fxguard cannot answer a collective call on one rank alone",
    lambda: "allreduce" in collectives() and lone_group(1, 2).size() == 2,
    Group=(
        "torch._C._distributed_c10d:FakeProcessGroup._create_internal",
        "torch._C._distributed_c10d:FakeProcessGroup",
    ),
)


def lone_group(rank: int, size: int) -> Any:
    """A process group that talks to no other process. What it gathers is copies of its own part."""
    return ANSWERING_COLLECTIVES.names.Group(rank, size)


ENLARGING_THE_WORLD = Feature(
    "fxguard cannot show a model more ranks than its process has",
    lambda: isinstance(type(dist.distributed_c10d._world).default_pg, property),
    world="torch.distributed.distributed_c10d:_world",
    backends="torch.distributed.distributed_c10d:_world.pg_map",
    ranks="torch.distributed.distributed_c10d:_world.pg_group_ranks",
)


@contextlib.contextmanager
def enlarged_world(ranks: int, shown: Callable[[], int]) -> Iterator[None]:
    """Have a default group of the size that `shown` gives, up to `ranks`. Where that is 0, all is as it really is."""
    world = ENLARGING_THE_WORLD.names.world
    real_default, real_size = type(world).default_pg, vars(dist.ProcessGroup)["size"]
    with contextlib.ExitStack() as undo:
        group = world.default_pg
        if group is None:
            store = dist.HashStore()
            group = dist.ProcessGroup(store, 0, ranks)
            world.pg_map[group], world.pg_group_ranks[group] = ("gloo", store), {rank: rank for rank in range(ranks)}
            undo.callback(lambda: (world.pg_map.pop(group, None), world.pg_group_ranks.pop(group, None)))

        def default(own: Any) -> Any:
            return group if shown() else real_default.fget(own)

        def size(own: Any) -> int:
            return (own is group and shown()) or real_size.__get__(own)()

        for owner, name, stand_in, real in (
            (type(world), "default_pg", real_default.getter(default), real_default),
            (dist.ProcessGroup, "size", size, real_size),
        ):
            setattr(owner, name, stand_in)
            undo.callback(setattr, owner, name, real)
        yield


def is_functional_collective(function: Any) -> bool:
    return "_c10d_functional" in (getattr(function, "__module__", None) or "")


def is_sharded(model: nn.Module) -> bool:
    """By FSDP, tensor parallelism or DeepSpeed."""
    is_wrapped = any(
        cls.__module__.startswith("torch.distributed.fsdp") for m in model.modules() for cls in type(m).__mro__
    )
    marks = ("ds_id", "_fsdp_flattened", "_is_flat_param", "_local_tensor")
    return is_wrapped or any(hasattr(weight, mark) for weight in model.parameters() for mark in marks)
