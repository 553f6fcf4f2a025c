"""Tell accelerate of GPUs where the command asks for several processes. With none, it would form no process group."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable
from typing import Any

import torch

from ..account import Cause, Stop
from .machine import AbsentGpus

Function = Callable[..., Any]


def patches(gpus: AbsentGpus) -> dict[str, Function]:
    """Return each patch by its place. A real run on this machine will find no GPU, so its dry run must not."""
    if not gpus.are_absent or gpus.count is not None or gpus.process.orders.is_for_a_real_run:
        return {}
    return {
        "accelerate.commands.launch:launch_command": functools.partial(_launching, gpus),
        "accelerate.state:PartialState.__init__": functools.partial(_settling, gpus),
    }


def _launching(gpus: AbsentGpus, original: Function) -> Function:
    @functools.wraps(original)
    def launch_command(args: Any) -> Any:
        on_a_node = (args.num_processes or 1) // (args.num_machines or 1)
        if (on_a_node > 1 or args.multi_gpu) and not args.cpu and not args.config_file:
            _start_again(gpus, max(on_a_node, 1) if args.num_processes else 2)
        return original(args)

    return launch_command


def _settling(gpus: AbsentGpus, original: Function) -> Function:
    """For ranks that torchrun has started, or a launch by a file of settings."""

    @functools.wraps(original)
    def settle(state: Any, cpu: bool = False, **kwargs: Any) -> None:
        is_one_of_several = "LOCAL_RANK" in os.environ and os.environ.get("WORLD_SIZE", "1") != "1"
        wants_the_cpu = cpu or os.environ.get("ACCELERATE_USE_CPU", "").lower() in ("1", "true")
        if is_one_of_several and not wants_the_cpu and not torch.distributed.is_initialized():
            _start_again(gpus, gpus.local_ranks)
        original(state, cpu, **kwargs)

    return settle


def _start_again(gpus: AbsentGpus, count: int) -> None:
    gpus.process.halt(Stop(Cause.AGAIN, wishes={"gpus": count}))
