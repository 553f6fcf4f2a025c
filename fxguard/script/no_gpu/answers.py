"""What the housekeeping of `torch.cuda` gives where there is no GPU. Each answer is a function with no arguments."""

from __future__ import annotations

import collections
import contextlib
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any

import torch

from ...core.policy import GIB

MOST_GPUS = 16  # a list with an item for each GPU has so many
TENSOR_TYPES = ("Byte", "Char", "Short", "Int", "Long", "Bool", "Half", "BFloat16", "Float", "Double")
_MEMORY, _IN_USE = 80 * GIB, GIB
_PROPERTIES = SimpleNamespace(
    name="CPU in place of a GPU", major=8, minor=0, total_memory=_MEMORY, multi_processor_count=108
)
_SAYING_NOTHING = (
    "init", "synchronize", "reset_peak_memory_stats", "ipc_collect", "reset_max_memory_allocated",
    "reset_max_memory_cached", "reset_accumulated_memory_stats", "set_sync_debug_mode",
    "set_per_process_memory_fraction", "set_stream", "nvtx.range_push", "nvtx.range_pop", "nvtx.mark",
    "profiler.start", "profiler.stop",
)  # fmt: skip


class IdleStream:
    """Stands in for a stream or an event, on which nothing is ever waiting."""

    def _do_nothing(self, *_: Any, **__: Any) -> None:
        return None

    synchronize = wait_stream = wait_event = wait = record = __enter__ = __exit__ = _do_nothing

    def record_event(self, event: Any = None) -> IdleStream:
        return event or IdleStream()

    def query(self) -> bool:
        return True

    def elapsed_time(self, end: IdleStream) -> float:
        return 1.0  # scripts divide by it


@contextlib.contextmanager
def _plain_block() -> Iterator[None]:
    """Unlike `nullcontext`, it is a decorator too."""
    yield


def _state() -> torch.Tensor:
    return torch.zeros(16, dtype=torch.uint8, device="cpu")


#: For functions that need a GPU, so that a script which calls one has named CUDA.
NEEDING_A_GPU: dict[str, Callable[[], Any]] = {
    **dict.fromkeys(_SAYING_NOTHING, lambda: None),
    **dict.fromkeys(("device", "stream", "nvtx.range"), _plain_block),
    **dict.fromkeys(("Stream", "Event", "current_stream", "default_stream"), IdleStream),
    "get_device_name": lambda: _PROPERTIES.name,
    "get_device_capability": lambda: (_PROPERTIES.major, _PROPERTIES.minor),
    "get_device_properties": lambda: _PROPERTIES,
    "mem_get_info": lambda: (_MEMORY - _IN_USE, _MEMORY),
    "memory_summary": str,
    "utilization": int,
    "initial_seed": int,
    "is_current_stream_capturing": bool,
}
#: For a script that has named CUDA, whoever calls them. For any other, they stay as they are.
ONCE_IN_USE: dict[str, Callable[[], Any]] = {
    **dict.fromkeys(
        ("memory_allocated", "max_memory_allocated", "memory_reserved", "max_memory_reserved"), lambda: _IN_USE
    ),
    **dict.fromkeys(("set_rng_state", "set_rng_state_all"), lambda: None),
    "memory_stats": lambda: collections.defaultdict(lambda: _IN_USE),
    "get_rng_state": _state,
    "get_rng_state_all": lambda: [_state() for _ in range(MOST_GPUS)],
}
