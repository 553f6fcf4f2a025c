"""Take each device that a script gives to torch to mean the CPU, if it is CUDA's."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable
from typing import Any

import torch

from ...core import private

Function = Callable[..., Any]
Call = tuple[Function, tuple[Any, ...], dict[str, Any]]
CPU = torch.device("cpu")
_KEEPING = (torch.Tensor.cuda, torch.Tensor.pin_memory)
#: The functions that may name a device other than by a keyword.
MOVES = frozenset({*_KEEPING, torch.Tensor.to, torch.Tensor.type, private.PARSING_A_MOVE})
_FIRST = 0  # a priority that comes before those of torch's own deserializers


def on_the_cpu(note_use: Callable[[], None], function: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call:
    """Return the call to make in place of this one. `note_use` is called if it has named CUDA."""
    if function in _KEEPING:
        note_use()
        return _first, args, {}
    kwargs = {**kwargs}
    if kwargs.pop("pin_memory", False):
        note_use()
    if "device" in kwargs and function is not torch.device:
        kwargs["device"] = _device(note_use, kwargs["device"])
    place = 0 if function is private.PARSING_A_MOVE else 1
    if function in MOVES and len(args) > place:
        given = args[place]
        if function is torch.Tensor.type and isinstance(given, str):
            given = given.replace("torch.cuda.", "torch.")
        args = (*args[:place], _device(note_use, given), *args[place + 1 :])
    return function, args, kwargs


def _first(tensor: torch.Tensor, *_: Any) -> torch.Tensor:
    return tensor


def _device(note_use: Callable[[], None], given: Any) -> Any:
    """A number stands for one of the machine's GPUs. A misspelt name is left for torch to refuse."""
    if type(given) is int or (isinstance(given, (str, torch.device)) and re.fullmatch(r"cuda(:\d+)?", str(given))):
        note_use()
        return CPU
    return given


def patches(note_use: Callable[[], None]) -> dict[str, Function]:
    """Return the patches for functions that take a device and that no mode is shown, each by its place."""

    def stay_on_the_cpu(storage: Any, location: str) -> Any:
        return storage if _device(note_use, location) is CPU else None

    def taking_a_device(place: int, keyword: str, original: Function) -> Function:
        @functools.wraps(original, updated=())
        def call(*args: Any, **kwargs: Any) -> Any:
            if len(args) > place:
                args = (*args[:place], _like(args[place], _device(note_use, args[place])), *args[place + 1 :])
            if keyword in kwargs:
                kwargs[keyword] = _like(kwargs[keyword], _device(note_use, kwargs[keyword]))
            return original(*args, **kwargs)

        return call

    torch.serialization.register_package(_FIRST, lambda storage: None, stay_on_the_cpu)
    return {
        "torch:Generator": lambda original: class_made_by(taking_a_device(0, "device", original), original),
        f"{private.DEVICE_CONTEXT}.__init__": functools.partial(taking_a_device, 1, "device"),
        "torch.distributed.device_mesh:init_device_mesh": functools.partial(taking_a_device, 0, "device_type"),
        "torch.distributed.device_mesh:DeviceMesh.__init__": functools.partial(taking_a_device, 1, "device_type"),
    }


def _like(given: Any, device: Any) -> Any:
    return str(device) if isinstance(given, str) else device


def class_made_by(make: Function, original: type) -> type:
    """Return a subclass that counts the original's instances as its own, and whose call is one of `make`."""

    class Making(type(original)):  # type: ignore[misc]
        def __call__(cls, *args: Any, **kwargs: Any) -> Any:
            return make(*args, **kwargs) if cls is stand_in else super().__call__(*args, **kwargs)

        def __instancecheck__(cls, instance: Any) -> bool:
            return isinstance(instance, original) if cls is stand_in else super().__instancecheck__(instance)

        def __subclasscheck__(cls, kind: type) -> bool:
            return issubclass(kind, original) if cls is stand_in else super().__subclasscheck__(kind)

    stand_in = Making(original.__name__, (original,), {"__module__": original.__module__})
    return stand_in
