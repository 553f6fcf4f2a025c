"""The tensors of a run's copy of the model: small ones are copied, and large ones are lent until something writes.

A write to a lent tensor goes to a scratch copy instead. The run then no longer shows what the model does, so it is
made again, and from then on that tensor is copied. torch's own copy-on-write tensors are no use here: making one
changes the caller's storage too, which then moves to a new address at its next write.
"""

from __future__ import annotations

import contextlib
import gc
import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ..core import ops, private, tree
from . import machine

_ALWAYS_COPIED = 2**16  # bytes; biases and running statistics, which are cheaper to copy than to watch
_ALLOWANCE = 2**24  # bytes of larger tensors that are copied too, so that a small model runs unwatched
_WORTH_COLLECTING = 2**26  # bytes in a finished run's copy; a garbage collection takes about 0.1 s


class Spoilt(BaseException):
    """Compiled code was about to get a lent tensor, so the run must start again."""


class Weights:
    """Makes the tensors for one run. `written` holds the storages that earlier runs wrote to, and is added to."""

    def __init__(self, written: set[int], device: torch.device | None = None) -> None:
        """With `device`, every tensor is moved there."""
        self.written, self.device = written, device
        self.lends = True
        self.lent: set[int] = set()
        self.copied_bytes = 0
        self._blocks: dict[tuple[int, torch.dtype], Tensor] = {}
        self._scratch: list[Tensor] = []
        self._made: list[weakref.ref[Tensor]] = []

    @property
    def spoilt(self) -> bool:
        """Whether a write was turned aside, so that the run's results are not the model's."""
        return not self.lent.isdisjoint(self.written)

    def substitute(self, tensor: Tensor) -> Tensor:
        """Return a tensor with the same values, and its own gradient and version."""
        return self._substitute(tensor, self.device)

    def substitute_unmoved(self, tensor: Tensor) -> Tensor:
        """Return such a tensor on its own device, for a data set's."""
        return self._substitute(tensor, None)

    def _substitute(self, tensor: Tensor, device: torch.device | None) -> Tensor:
        if nn.parameter.is_lazy(tensor):
            lazy: Any = type(tensor)
            return lazy(requires_grad=tensor.requires_grad, device=device or tensor.device, dtype=tensor.dtype)
        data = self._data(tensor.detach(), device)
        if isinstance(tensor, nn.Parameter):
            data = nn.Parameter(data, tensor.requires_grad)
        elif tensor.requires_grad and tensor.is_leaf:
            data.requires_grad_()
        self._made.append(weakref.ref(data))
        return data

    def _data(self, tensor: Tensor, device: torch.device | None) -> Tensor:
        if device not in (None, tensor.device):
            self.copied_bytes += tensor.numel() * tensor.element_size()
            return tensor.to(device)
        if not is_plain(tensor) or tensor.is_inference() or tensor.is_conj() or tensor.is_neg():
            return tensor.clone()
        storage, size = private.storage_id(tensor), tensor.untyped_storage().nbytes()
        # Tensors that are views of one block of memory, as a cuDNN RNN's weights are, stay views of one block.
        key = storage, tensor.dtype
        if key not in self._blocks:
            block = tensor.as_strided((size // tensor.element_size(),), (1,), 0)
            if not self.lends:
                self.written.add(storage)
            if size <= _ALWAYS_COPIED or self.copied_bytes + size <= _ALLOWANCE or storage in self.written:
                block = block.clone()
                self.copied_bytes += size
            else:
                self.lent.add(storage)
            self._blocks[key] = block
        return self._blocks[key].as_strided(tensor.shape, tensor.stride(), tensor.storage_offset()).data

    def release(self) -> None:
        """Free a large copy now. A repair or a hook makes its module a cycle, which would wait for the collector."""
        self._blocks.clear()
        self._scratch.clear()
        if self.copied_bytes > _WORTH_COLLECTING and any(tensor() is not None for tensor in self._made):
            gc.collect()

    @contextlib.contextmanager
    def guarded(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            if self.lent:
                stack.enter_context(_WriteGuard(self))
                stack.enter_context(_ExposureGuard(self))
            else:  # no guard would watch a tensor that is asked for later
                self.lends = False
            yield

    def is_lent(self, tensor: Tensor) -> bool:
        return bool(self.lent) and is_plain(tensor) and private.storage_id(tensor) in self.lent

    def writable(self, tensor: Tensor) -> Tensor:
        """Return `tensor` itself, or a copy if its memory is the caller's."""
        if not self.is_lent(tensor):
            return tensor
        self.written.add(private.storage_id(tensor))
        self._scratch.append(tensor.clone())  # kept, since a raw pointer to it may be in use
        return self._scratch[-1]

    def before_compiled_code(self, at_hand: list[Any]) -> None:
        """Raise Spoilt if a lent tensor is among a function's local values, or is a weight of one."""
        if not self.lent:
            return
        for value in at_hand:
            for tensor in value.parameters(recurse=False) if isinstance(value, nn.Module) else tree.tensors(value):
                self.writable(tensor)
        if self.spoilt:
            raise Spoilt


def is_plain(tensor: Tensor) -> bool:
    """Whether the tensor is no more than a shape over a block of memory."""
    if type(tensor) not in (Tensor, nn.Parameter):
        return False
    with private.unwatched(tensor):
        return tensor.layout == torch.strided and not (tensor.is_quantized or tensor.is_nested or tensor.is_meta)


class _WriteGuard(private.OpWatcher):
    """Sees each op's own account of what it writes to, through views, in TorchScript and in backward too."""

    def __init__(self, weights: Weights) -> None:
        super().__init__()
        self.weights = weights

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = list(args), dict(kwargs or {})
        with machine.own_code():
            for position, name in private.written_arguments(func):
                if position < len(args):
                    args[position] = tree.map_tensors(self.weights.writable, args[position])
                elif name in kwargs:
                    kwargs[name] = tree.map_tensors(self.weights.writable, kwargs[name])
        return func(*args, **kwargs)


class _ExposureGuard(TorchFunctionMode):
    def __init__(self, weights: Weights) -> None:
        super().__init__()
        self.weights = weights

    def __torch_function__(self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        if name == "__get__":
            name = getattr(getattr(func.__self__, "fget", func.__self__), "__name__", "")
        if name in ops.EXPOSING_MEMORY and args and isinstance(args[0], Tensor):
            with machine.own_code():
                args = (self.weights.writable(args[0]), *args[1:])
        return func(*args, **(kwargs or {}))
