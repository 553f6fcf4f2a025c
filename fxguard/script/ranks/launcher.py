"""Start the ranks of all of a job's nodes on this machine, in place of torchrun's agents and their rendezvous."""

from __future__ import annotations

import fcntl
import functools
import inspect
import logging
import os
from collections.abc import Callable
from typing import Any

from ..account import Cause, Stop
from ..inside.process import ScriptProcess
from ..no_gpu.machine import AbsentGpus
from . import limits
from .groups import LOOPBACK, free_port

Function = Callable[..., Any]
_POLLING = 0.05  # seconds


class Launcher:
    """Each public method returns a stand-in for one of torch's functions."""

    def __init__(self, process: ScriptProcess, gpus: AbsentGpus) -> None:
        self.process, self.gpus = process, gpus

    def launching(self, original: Function) -> Function:
        """For the agent that torchrun and accelerate start. Of several for one job, the first does the work of all."""

        @functools.wraps(original)
        def launch_agent(config: Any, entrypoint: Any, args: list[Any], *_: Any, **__: Any) -> dict[int, Any]:
            if config.max_nodes == 1:
                return self._run_ranks(config, entrypoint, args)
            port = config.rdzv_endpoint.rpartition(":")[2]
            with open(os.path.join(self.process.orders.folder, f"agent-{port}"), "a") as lock:
                try:
                    fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                except BlockingIOError:
                    fcntl.flock(lock, fcntl.LOCK_SH)
                    return {}
                return self._run_ranks(config, entrypoint, args)

        return launch_agent

    def _run_ranks(self, config: Any, entrypoint: Any, args: list[Any]) -> dict[int, Any]:
        from torch.distributed.elastic.multiprocessing import DefaultLogsSpecs, start_processes
        from torch.distributed.elastic.utils import macros

        on_a_node, port = config.nproc_per_node, free_port()
        ranks = range(config.max_nodes * on_a_node)
        self._require_room_for(len(ranks))
        if len(ranks) > 1:
            self.gpus.leave_real_ones()
        started = start_processes(
            name=config.role,
            entrypoint=entrypoint,
            args={rank: tuple(macros.substitute(args, str(rank % on_a_node))) for rank in ranks},
            envs={rank: _variables(config, rank, port) for rank in ranks},
            logs_specs=DefaultLogsSpecs(),
            start_method=config.start_method,
        )
        result = started.wait(period=_POLLING)
        if result is None or result.is_failed():
            os._exit(1)  # with no stop of its own, since a rank has the cause
        return result.return_values

    def spawning(self, original: Function) -> Function:
        """For `start_processes`, which `mp.spawn` calls."""

        @functools.wraps(original)
        def start_processes(*args: Any, **kwargs: Any) -> Any:
            self._require_room_for(inspect.signature(original).bind(*args, **kwargs).arguments.get("nprocs", 1))
            return original(*args, **kwargs)

        return start_processes

    def _require_room_for(self, ranks: int) -> None:
        if reason := limits.obstacle(ranks):
            self.process.halt(Stop(Cause.UNDECIDED, reason))


def silenced(logger: logging.Logger) -> logging.Logger:
    """A launcher's remarks would take the place of the script's last lines in the report."""
    logger.disabled = True
    return logger


def _variables(config: Any, rank: int, port: int) -> dict[str, str]:
    """Return the variables that torchrun documents for its workers."""
    node, local_rank = divmod(rank, config.nproc_per_node)
    size = config.max_nodes * config.nproc_per_node
    values = {
        "RANK": rank, "ROLE_RANK": rank, "LOCAL_RANK": local_rank, "GROUP_RANK": node, "ROLE_NAME": config.role,
        "WORLD_SIZE": size, "ROLE_WORLD_SIZE": size, "LOCAL_WORLD_SIZE": config.nproc_per_node,
        "GROUP_WORLD_SIZE": config.max_nodes, "MASTER_ADDR": LOOPBACK, "MASTER_PORT": port,
        "TORCHELASTIC_RUN_ID": config.run_id or "none", "TORCHELASTIC_RESTART_COUNT": 0,
        "TORCHELASTIC_MAX_RESTARTS": config.max_restarts,
    }  # fmt: skip
    return {name: str(value) for name, value in values.items()}
