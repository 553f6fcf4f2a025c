"""Keep a run on the CPU, although the model's code names the accelerator that it was moved from."""

from __future__ import annotations

import contextlib
from collections.abc import Collection
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from ..core import tree

CPU = torch.device("cpu")


class KeptOnCpu(TorchFunctionMode):
    """Takes `x.to(device)`, `x.cuda()`, `device=` and autocast to mean the CPU, for these types of device."""

    def __init__(self, types: Collection[str]) -> None:
        super().__init__()
        self.types = types

    def __torch_function__(self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        args, kwargs = tree.substitute((args, kwargs or {}), (torch.Tensor, torch.Generator), self._operand)
        if name in self.types and args:  # the method that is named after the device
            return args[0]
        if name == "to":
            args = (*args[:1], *map(self._device, args[1:2]), *args[2:])
        if "device" in kwargs:
            kwargs = {**kwargs, "device": self._device(kwargs["device"])}
        with self._autocast():
            return func(*args, **kwargs)

    def _autocast(self) -> contextlib.AbstractContextManager[Any]:
        """Return the CPU's autocast, where that of a device which the model has left is on."""
        for kind in self.types:
            if torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind):
                return torch.autocast("cpu", torch.get_autocast_dtype(kind))
        return contextlib.nullcontext()

    def _device(self, given: Any) -> Any:
        """Return the device that a call should use in place of this one.

        A number stands for one of the machine's accelerators.
        """
        is_named = isinstance(given, (str, torch.device)) and str(given).partition(":")[0] in self.types
        return CPU if is_named or type(given) is int else given

    def _operand(self, operand: torch.Tensor | torch.Generator) -> Any:
        """Return an operand on the CPU.

        One may still be on the device if a library keeps it, since a run has no copy of that.
        """
        if operand.device.type not in self.types:
            return operand
        return operand.to(CPU) if isinstance(operand, torch.Tensor) else torch.default_generator
