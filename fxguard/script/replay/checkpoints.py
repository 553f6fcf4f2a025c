"""Make the later checkpoints from one line light, so that neither time nor scratch space grows with them.

A light checkpoint is a real file of torch's, with every key and counter. Only its weights, and tensors shaped like
them, are *markers*: views of one value. Loading puts the values of the tensors that were last saved in their place.
"""

from __future__ import annotations

import functools
import os
import pickle
import sys
from collections import Counter
from collections.abc import Callable
from types import FrameType, SimpleNamespace
from typing import Any

import torch
from torch import nn

from ... import confine
from ...core import private, tree
from ...core.policy import MIB
from ..inside import stack
from ..inside.switch import Switch
from ..inside.timeline import Timeline
from .bodies import Bodies

Function = Callable[..., Any]
_WHOLE_SAVES = 2  # from each line
_LEAST_BYTES = MIB  # of weights, for a checkpoint to be worth making light
_MARK = 5 * 2**-12  # exact in every type of float
_MOST_MARKERS = 4096  # in one file
_BYTES_IN_A_UNIT = 1000  # of work


class CheckpointReplay:
    """Each public method returns a stand-in for a function that saves or loads."""

    def __init__(self, timeline: Timeline, switch: Switch, bodies: Bodies) -> None:
        self.timeline, self.switch, self.bodies = timeline, switch, bodies
        self._saves: Counter[Any] = Counter()
        self._marked: dict[Any, torch.Tensor] = {}  # by a marker's storage, number, shape and type
        self._files: dict[Any, str] = {}  # a whole safetensors file, by its line and contents

    def save(self, original: Function) -> Function:
        @functools.wraps(original)
        def save(*args: Any, **kwargs: Any) -> Any:
            with self.switch.off():
                site = self._count_save(sys._getframe(1))
                if self._may_be_light(site) and len(args) <= 2 and "pickle_module" not in kwargs:
                    pickler = self._pickler(list(self._saves).index(site))
                    kwargs["pickle_module"] = SimpleNamespace(__name__="pickle", Pickler=pickler, dump=pickle.dump)
                return original(*args, **kwargs)

        return save

    def _count_save(self, caller: FrameType) -> Any:
        """Return what tells the saves of this line from others."""
        lines = stack.users_lines(caller)
        self.timeline.saved_at.update(lines)
        site = id(caller.f_code), caller.f_lasti, tuple(lines)
        self._saves[site] += 1
        return site

    def _may_be_light(self, site: Any) -> bool:
        """Until something is skipped the weights are real, and every save is whole."""
        size = 4 * sum(shape.numel() for shape in self.bodies.weight_shapes)
        is_ordered = self.timeline.orders.computes(self.timeline.step.number)
        if self._saves[site] <= _WHOLE_SAVES or size < _LEAST_BYTES or not self.timeline.work_skipped or is_ordered:
            return False
        self.timeline.skip(size / _BYTES_IN_A_UNIT)
        return True

    def _is_like_a_weight(self, value: Any) -> bool:
        is_plain = type(value) is torch.Tensor and value.layout is torch.strided and not value.requires_grad
        return is_plain and value.is_floating_point() and value.numel() > 1 and value.shape in self.bodies.weight_shapes

    def _pickler(self, site_number: int) -> type[pickle.Pickler]:
        """A marker's place in its storage is its number, and the storage's length tells the line that has saved it."""
        length = _MOST_MARKERS + site_number
        marks: dict[torch.dtype, torch.Tensor] = {}
        numbers = iter(range(_MOST_MARKERS))

        def reduce(_: pickle.Pickler, value: Any) -> Any:
            if not self._is_like_a_weight(value) or (number := next(numbers, None)) is None:
                return NotImplemented
            if value.dtype not in marks:
                marks[value.dtype] = torch.full((length,), _MARK, dtype=value.dtype, device=value.device)
            self._marked[length, number, value.shape, value.dtype] = value
            return marks[value.dtype][number].expand(value.shape).__reduce_ex__(2)

        return type("Pickler", (pickle.Pickler,), {"reducer_override": reduce})

    def load(self, original: Function) -> Function:
        @functools.wraps(original)
        def load(*args: Any, **kwargs: Any) -> Any:
            with self.switch.off():
                loaded = original(*args, **kwargs)
                for tensor in filter(_is_a_marker, _tensors_in(loaded, set())):
                    length = private.storage_of(tensor).nbytes() // tensor.element_size()
                    saved = self._marked.get((length, tensor.storage_offset(), tensor.shape, tensor.dtype), tensor)
                    tensor.data = torch.empty_like(tensor, memory_format=torch.contiguous_format).copy_(saved.detach())
                return loaded

        return load

    def save_file(self, original: Function) -> Function:
        """For safetensors, whose files hold nothing but tensors. A later one with the same weights is a link."""

        @functools.wraps(original)
        def save_file(tensors: dict[str, torch.Tensor], filename: Any, *args: Any, **kwargs: Any) -> Any:
            with self.switch.off():
                contents = repr(([(name, each.shape, each.dtype) for name, each in tensors.items()], args, kwargs))
                are_weights = all(
                    each.numel() <= 1 or each.shape in self.bodies.weight_shapes for each in tensors.values()
                )
                if self._may_be_light(self._count_save(sys._getframe(1))) and are_weights and contents in self._files:
                    _link(self._files[contents], filename)
                    return None
                original(tensors, filename, *args, **kwargs)
                if are_weights and contents not in self._files:
                    folder = self.timeline.orders.folder
                    self._files[contents] = os.path.join(folder, f"weights-{os.getpid()}-{len(self._files)}")
                    original(tensors, self._files[contents], *args, **kwargs)
                return None

        return save_file


def _link(whole: str, filename: Any) -> None:
    room = confine.current()
    assert room is not None
    with confine.suspended():
        place = room.files.for_writing(room.files.resolve(os.fsdecode(filename)), keeps_content=False)
        if os.path.lexists(place):
            os.unlink(place)
        os.link(whole, place)


def _is_a_marker(tensor: torch.Tensor) -> bool:
    if tensor.layout is not torch.strided or tensor.is_meta or tensor.numel() < 2 or not tensor.is_floating_point():
        return False
    strides = [stride for stride, length in zip(tensor.stride(), tensor.shape, strict=True) if length > 1]
    return not any(strides) and tensor[(0,) * tensor.dim()].item() == _MARK


def _tensors_in(value: Any, met: set[int]) -> list[torch.Tensor]:
    """Also those in a whole pickled model, optimizer or other object."""
    if isinstance(value, torch.Tensor):
        return [value]
    if id(value) in met or isinstance(value, (type, str, int, float)):
        return []
    met.add(id(value))
    items = tree.children(value)
    if items is None and (isinstance(value, nn.Module) or not callable(value)):
        items = list(getattr(value, "__dict__", {}).items())
    return [tensor for _, item in items or () for tensor in _tensors_in(item, met)]
