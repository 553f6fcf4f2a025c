"""Form the script's process groups on gloo, within this machine, whatever backend and address it names."""

from __future__ import annotations

import contextlib
import functools
import inspect
import os
import socket
import sys
from collections.abc import Callable
from datetime import timedelta
from typing import Any
from urllib.parse import parse_qs, urlparse

import torch.distributed as dist

from ...core import private
from ..account import Cause, Stop
from ..inside import stack
from ..inside.switch import Switch
from ..no_gpu.machine import AbsentGpus
from . import limits
from .link import Link
from .messages import Collective, Join

Function = Callable[..., Any]
LOOPBACK = "127.0.0.1"
#: The referee finds hangs. A script's own timeout would only measure how many ranks share this machine's cores.
_PATIENCE = timedelta(days=1)


class ProcessGroups:
    """Each public method returns a stand-in for one of torch's functions."""

    def __init__(self, link: Link, switch: Switch, gpus: AbsentGpus) -> None:
        self.link, self.switch, self.gpus, self.process = link, switch, gpus, link.process
        self._stands_for_nccl = False  # the default group

    def joining(self, original: Function) -> Function:
        @functools.wraps(original)
        def init_process_group(*args: Any, **kwargs: Any) -> Any:
            given = inspect.signature(original).bind(*args, **kwargs).arguments
            join = _join_of(given)
            if join is None or dist.is_initialized():  # torch will say what is wrong
                return original(*args, **kwargs)
            if self.process.is_forked:
                self.process.adopt()
                self.switch.come_back()
            self._require_room_for(join.size)
            os.putenv("GLOO_SOCKET_IFNAME", "lo" if sys.platform == "linux" else "lo0")
            world = self.link.join(join)
            if given.get("store") is None:
                store = dist.FileStore(os.path.join(self.process.orders.folder, f"store-{world}"), -1)
                store.set_timeout(_PATIENCE)
                given.update(init_method=None, store=store, rank=join.rank, world_size=join.size)
            return original(**self._on_gloo(given, default="gloo"))

        return init_process_group

    def _require_room_for(self, ranks: int) -> None:
        if not private.FOLLOWING_RANKS.works:
            self.process.halt(Stop(Cause.UNDECIDED, private.FOLLOWING_RANKS.account))
        if reason := limits.obstacle(ranks, started=ranks):
            self.process.halt(Stop(Cause.UNDECIDED, reason))
        if ranks > 1:
            self.gpus.leave_real_ones()

    def _on_gloo(self, given: dict[str, Any], default: str | None) -> dict[str, Any]:
        """A group of one on a real GPU keeps its backend."""
        if not self.gpus.are_absent:
            return {**given, "timeout": _PATIENCE}
        if "nccl" in str(given.get("backend")).lower() or given.get("device_id") is not None:
            self.gpus.note_use()
            self._stands_for_nccl |= default is not None
        kept = {name: value for name, value in given.items() if name not in ("device_id", "pg_options")}
        return {**kept, "backend": "gloo" if given.get("backend") else default, "timeout": _PATIENCE}

    def dividing(self, original: Function) -> Function:
        """For `new_group`, in which gloo waits for the new group's members."""

        @functools.wraps(original)
        def new_group(*args: Any, **kwargs: Any) -> Any:
            if not self.link.applies():
                return original(*args, **kwargs)
            given = inspect.signature(original).bind(*args, **kwargs).arguments
            members = tuple(sorted(range(dist.get_world_size()) if given.get("ranks") is None else given["ranks"]))
            if dist.get_rank() in members and members[-1] < dist.get_world_size():
                is_of_all = len(members) == dist.get_world_size()
                key = dist.group.WORLD.group_name if is_of_all and dist.group.WORLD else f"new {members}"
                self.link.ask(Collective(key, members, "new_group"), "new_group")
            return original(**self._on_gloo(given, default=None))

        return new_group

    def naming_the_backend(self, original: Function) -> Function:
        """The user's own code is told of the backend that it has asked for. A library must know the real one."""

        @functools.wraps(original)
        def get_backend(group: Any = None) -> Any:
            real, is_the_world = original(group), group in (None, dist.group.WORLD)
            return "nccl" if self._stands_for_nccl and is_the_world and stack.is_users(sys._getframe(1)) else real

        return get_backend

    def leaving(self, original: Function) -> Function:
        @functools.wraps(original)
        def destroy_process_group(group: Any = None) -> None:
            is_the_world = group in (None, dist.group.WORLD) and self.link.applies()
            original(group)
            if is_the_world and sys.exc_info()[1] is None:  # or this is a `finally` on the way to a failure
                self.link.leave(has_failed=False)

        return destroy_process_group

    def storing(self, original: Function) -> Function:
        """For a `TCPStore` of the script's own. Its port becomes one that the kernel's guard allows."""

        @functools.wraps(original)
        def make(store: Any, /, *args: Any, **kwargs: Any) -> None:
            given = {**dict(zip(("host_name", "port"), args, strict=False)), **kwargs}
            del given["host_name"]
            port = given.pop("port")
            original(store, LOOPBACK, port and self._port_for(port), *args[2:], **given)

        return make

    def _port_for(self, port: int) -> int:
        note = os.path.join(self.process.orders.folder, f"port-{port}")
        with contextlib.suppress(FileExistsError):
            os.symlink(str(free_port()), note)  # the first process to get here decides for all
        return int(os.readlink(note))


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind((LOOPBACK, 0))
        return probe.getsockname()[1]


def _join_of(given: dict[str, Any]) -> Join | None:
    """Find the rank and the size of the world as torch would. Returns None if something is missing."""
    url = urlparse(given.get("init_method") or "env://")
    rank, size = given.get("rank", -1), given.get("world_size", -1)
    if not isinstance(rank, int) or not isinstance(size, int) or str(given.get("backend")) == "fake":
        return None
    if given.get("store") is not None:
        return Join("a store", rank, size) if 0 <= rank < size else None
    known = {name: values[0] for name, values in parse_qs(url.query).items()}
    address = str(url.port) if url.scheme == "tcp" else url.path
    if url.scheme == "env":
        known = {"rank": os.environ.get("RANK", ""), "world_size": os.environ.get("WORLD_SIZE", ""), **known}
        address = os.environ.get("MASTER_ADDR", "") and os.environ.get("MASTER_PORT", "")
    rank = rank if rank >= 0 else int(known.get("rank") or -1)
    size = size if size >= 0 else int(known.get("world_size") or -1)
    return Join(address, rank, size) if address not in ("", "None") and 0 <= rank < size else None


def refusing_shards(link: Link, name: str, original: Function) -> Function:
    """Return a stand-in for a function that shards a model's weights."""

    @functools.wraps(original)
    def shard(*args: Any, **kwargs: Any) -> Any:
        reason = (
            f"the script shards its model with {name}, whose weights are gathered anew for each layer and cannot be "
            "replayed. To check the rest of the job, have it use DistributedDataParallel"
        )
        link.process.halt(Stop(Cause.UNDECIDED, reason))

    return shard
