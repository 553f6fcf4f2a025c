"""The functions of torch's that a dry run replaces for a job with ranks."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch.distributed as dist

from ...core import private
from ..no_gpu.machine import AbsentGpus
from ..replay.modules import ModuleReplay
from .collectives import Collectives
from .groups import ProcessGroups, refusing_shards
from .launcher import Launcher, silenced
from .link import Link
from .sync_norms import SyncNorms
from .wrappers import Wrappers

_WRAPPER = "torch.nn.parallel:DistributedDataParallel"
#: Each of these has its own names for the functions that form groups.
_HOMES = ("torch.distributed", "torch.distributed.distributed_c10d", "torch.distributed.device_mesh")
_SHARDING = {
    "torch.distributed.fsdp:FullyShardedDataParallel.__init__": "FSDP",
    "torch.distributed.fsdp:fully_shard": "FSDP",
    "torch.distributed.tensor.parallel:parallelize_module": "tensor parallelism",
}


def of(modules: ModuleReplay, gpus: AbsentGpus) -> dict[str, Callable[..., Any]]:
    """Return each patch by its place. The ranks then also hear of the calls and backwards in `modules`."""
    if not dist.is_available():
        return {}
    link = Link(modules.timeline)
    groups, collectives = ProcessGroups(link, modules.switch, gpus), Collectives(link, modules, gpus)
    wrappers, norms = Wrappers(link, modules), SyncNorms(collectives, modules, gpus)
    launcher = Launcher(link.process, gpus)
    modules.before_replaying, modules.after_backward = norms.before_replaying, wrappers.after_backward
    modules.wait_for_a_turn = link.turns.take
    patches: dict[str, Callable[..., Any]] = {
        "torch.distributed.launcher.api:launch_agent": launcher.launching,
        "torch.distributed.run:logger": silenced,
        "torch.distributed.elastic.multiprocessing.api:logger": silenced,
        "torch.multiprocessing.spawn:start_processes": launcher.spawning,
        "torch.multiprocessing:start_processes": launcher.spawning,
        "torch.distributed:TCPStore.__init__": groups.storing,
        "torch.distributed:get_backend": groups.naming_the_backend,
        "torch.distributed:Work.wait": collectives.waiting,
        "torch.distributed:Work.get_future": collectives.passing_on,
        "torch:Future.then": collectives.passing_on,
        "torch:Future.wait": collectives.waiting,
        f"torch.distributed:{private.COMPARING_WEIGHTS}": collectives.comparing_weights,
        f"torch.distributed:{private.BROADCASTING_STATE}": collectives.broadcasting_state,
        f"{_WRAPPER}.{private.MAKING_ITS_REDUCER}": wrappers.making_its_reducer,
        f"{_WRAPPER}.register_comm_hook": wrappers.hooking,
        f"{_WRAPPER}.{private.HOOKING_BUILTIN}": wrappers.hooking,
        f"{_WRAPPER}.{private.JOINED_BACKWARD}": wrappers.after_joining,
        f"{_WRAPPER}.{private.JOINED_UNUSED_WEIGHTS}": _doing_nothing,
        f"{_WRAPPER}.{private.REFUSING_SYNC_NORMS}": _doing_nothing,
        "torch.nn:SyncBatchNorm.forward": norms.forward,
    }
    for home in _HOMES:
        patches[f"{home}:init_process_group"] = groups.joining
        patches[f"{home}:new_group"] = groups.dividing
        patches[f"{home}:destroy_process_group"] = groups.leaving
    for name in private.collectives():
        patches[f"torch.distributed:ProcessGroup.{name}"] = functools.partial(collectives.method, name)
    for place, name in _SHARDING.items():
        patches[place] = functools.partial(refusing_shards, link, name)
    return patches


def _doing_nothing(original: Callable[..., Any]) -> Callable[..., None]:
    return lambda *_: None
