"""Read and set what a run's copy of the model keeps from one step to the next."""

from __future__ import annotations

import contextlib
import functools
import itertools
import operator
import threading
from collections import Counter, deque
from collections.abc import Callable, Iterator, Mapping
from types import FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from ..contract.records import Value
from ..core import ops, private
from ..emit.clone import slots_of
from ..emit.patch import RepairedMethod, Replicator
from ..isolate import sandbox
from ..isolate.weights import is_plain
from ..steps.quiet_trainer import QuietTrainer
from .recorder import Recorder

_DEPTH = 4  # of containers and objects below an attribute
_MOST_ITEMS = 64  # of one container
_MOST_COUNTS = 128  # in a tensor; a larger one holds data, not cursors
_LONGEST_LIST = 4096  # of past batches, that a step is tried with
_CLOSED = (
    threading.Thread, nn.Module, type, ModuleType, FunctionType, str, RepairedMethod, Replicator, QuietTrainer,
    torch.optim.Optimizer, torch.optim.lr_scheduler.LRScheduler, torch.amp.GradScaler,  # a schedule ends with its job
)  # fmt: skip

#: One whole number in the state: the name of its slot, and its position there.
StateInteger = tuple[str, int]
Put = Callable[[Any], None]


class _Slot(NamedTuple):
    value: Any
    put: Put | None  # rebinds the name
    shape: tuple[int, ...] | None  # of a tensor or an array, or a container's length
    counts: tuple[int, ...]  # its values, if they are few and whole; or the length of a list of past batches
    items: tuple[Any, ...] | None = None  # of a list that is empty or holds past batches


class State:
    """The buffers, attributes, closures and globals, as they are now. Make it inside a run."""

    def __init__(self, model: nn.Module) -> None:
        self._slots: dict[str, _Slot] = {}
        self._seen = sandbox.current_copier().shared_ids()  # those are the caller's own
        for name, value, put in _roots(model):
            self._add(name, value, put, _DEPTH)

    def _add(self, name: str, value: Any, put: Put | None, depth: int) -> None:
        if isinstance(value, MethodType):  # such as the `step` of a trainer object, whose state is that object's
            kind = type(value.__self__).__name__
            is_taken = any(known.startswith(f"{kind}.") for known in self._slots)
            self._add(name if is_taken else kind, value.__self__, None, _DEPTH)
        elif isinstance(value, (torch.Tensor, np.ndarray, np.number, int, float)):
            self._slots[name] = _Slot(value, put, _shape(value), _counts(value))
        elif value is not None and depth and id(value) not in self._seen and not isinstance(value, _CLOSED):
            self._seen.add(id(value))
            if type(value) in (list, deque) and (not value or _shapes_in(value[-1])):
                self._slots[name] = _Slot(value, put, (len(value),), (len(value),), tuple(value))
            elif isinstance(value, (list, tuple, deque, dict)):
                self._slots[name] = _Slot(value, put, (len(value),), ())
            for suffix, item, put_item in itertools.islice(_items(value), _MOST_ITEMS):
                self._add(name + suffix, item, put_item, depth - 1)

    @functools.cached_property
    def integers(self) -> dict[StateInteger, int]:
        slots = self._slots.items()
        return {(name, at): count for name, slot in slots for at, count in enumerate(slot.counts)}

    @property
    def longest_axis(self) -> int:
        """The longest length in the state, which is where a cursor most likely comes round."""
        return max((length for slot in self._slots.values() for length in slot.shape or ()), default=0)

    def ceiling(self, integer: StateInteger) -> int:
        """Return how far a state integer can count exactly in its type."""
        value = self._slots[integer[0]].value
        if isinstance(value, (list, deque)):
            return _LONGEST_LIST
        dtype = torch.as_tensor(value).dtype if not isinstance(value, (int, float)) else torch.float64
        if dtype.is_floating_point:
            return int(1 / torch.finfo(dtype).eps)
        return 1 if dtype == torch.bool else torch.iinfo(dtype).max

    def restore(self, integers: Mapping[StateInteger, int]) -> None:
        """Bind each name as it was, but for these integers. What has been written into a large tensor stays."""
        for name, slot in self._slots.items():
            counts = [integers.get((name, at), count) for at, count in enumerate(slot.counts)]
            if slot.items is not None:
                slot.value.clear()
                slot.value.extend(_with_length(slot.items, counts[0]))
            value = _holding(slot.value, counts) if counts and slot.items is None else slot.value
            if slot.put:
                slot.put(value)

    def watch(self, recorder: Recorder) -> Callable[[State], tuple[str, ...]]:
        """Call this before a step. The result, given the state after that step, names what a later one may read."""
        tensors = {name: slot.value for name, slot in self._slots.items() if isinstance(slot.value, torch.Tensor)}
        values: dict[str, Value] = recorder.abstract(tensors)

        def matters(name: str, after: _Slot) -> bool:
            before, value = self._slots.get(name), values.get(name)
            if before is None or before.shape != after.shape:
                return True
            has_counted = bool(after.counts) and after.counts != before.counts
            if value is None:
                return has_counted
            keeps_graph = isinstance(after.value, torch.Tensor) and after.value.grad_fn is not None
            if keeps_graph and value.users:
                return True
            return has_counted and not _is_only_counted(value)

        return lambda later: tuple(name for name, slot in later._slots.items() if matters(name, slot))  # noqa: SLF001


def _roots(model: nn.Module) -> Iterator[tuple[str, Any, Put]]:
    """Yield each weight, buffer, attribute and variable of a run, with its name and a function that rebinds it."""
    for path, module in dict.fromkeys((("", model), *model.named_modules())):
        if isinstance(module, private.BatchNormBase) or private.is_scripted(module):
            continue  # running statistics steer nothing
        parameters, buffers, _ = private.slot_tables(module)
        for table, items in (
            (parameters, parameters.items()),
            (buffers, buffers.items()),
            (vars(module), private.own_attributes(module)),
        ):
            for name, value in list(items):
                yield f"{path}.{name}".lstrip("."), value, functools.partial(operator.setitem, table, name)
    yield from sandbox.current_copier().variables()


def _items(node: Any) -> Iterator[tuple[str, Any, Put | None]]:
    if isinstance(node, dict):
        for key, item in dict.items(node):
            yield f"[{key!r}]", item, functools.partial(dict.__setitem__, node, key)
    elif isinstance(node, (list, tuple, deque)):
        for at, item in enumerate(node):
            yield f"[{at}]", item, functools.partial(_put_in_list, node, at) if isinstance(node, list) else None
    else:
        if type(node).__dictoffset__:
            attributes = object.__getattribute__(node, "__dict__")
            for key, item in attributes.items():
                yield f".{key}", item, functools.partial(operator.setitem, attributes, key)
        for slot in slots_of(type(node)):
            with contextlib.suppress(AttributeError):  # it is not set
                yield f".{slot.__name__}", slot.__get__(node), functools.partial(slot.__set__, node)


def _shapes_in(item: Any) -> tuple[tuple[int, ...], ...]:
    """Return the shapes of a past batch, which is a tensor or an array, or has some as its own items."""
    parts = item.values() if type(item) is dict else item if type(item) in (tuple, list) else [item]
    arrays = (part for part in itertools.islice(parts, _MOST_ITEMS) if isinstance(part, (torch.Tensor, np.ndarray)))
    return tuple(filter(None, map(_shape, arrays)))


def _with_length(items: tuple[Any, ...], length: int) -> tuple[Any, ...]:
    """Return the items of a list of past batches, as if so many had come, and each new one were like most."""
    if length <= len(items) or not items:
        return items[: max(length, 0)]
    recent = items[-_MOST_ITEMS:]
    counts = Counter(map(_shapes_in, recent))
    usual = max(recent, key=lambda item: counts[_shapes_in(item)])
    return items + (usual,) * (length - len(items))


def _put_in_list(items: list[Any], at: int, value: Any) -> None:
    if at < len(items):
        items[at] = value


def _shape(value: Any) -> tuple[int, ...] | None:
    if isinstance(value, torch.Tensor) and (value.is_nested or nn.parameter.is_lazy(value)):
        return None
    return tuple(value.shape) if isinstance(value, (torch.Tensor, np.ndarray)) else None


def _counts(value: Any) -> tuple[int, ...]:
    """Return the numbers in a value if they are few and all whole, and otherwise none."""
    if isinstance(value, torch.Tensor):
        most = 1 if value.is_floating_point() else _MOST_COUNTS
        is_small = not value.requires_grad and is_plain(value) and value.numel() <= most
        numbers = value.flatten().tolist() if is_small else []
    elif isinstance(value, (np.ndarray, np.number)):
        numbers = value.flatten().tolist() if value.size <= _MOST_COUNTS else []
    else:
        numbers = [value]
    is_whole = all(isinstance(n, int) or (isinstance(n, float) and n.is_integer()) for n in numbers)
    return tuple(map(int, numbers)) if is_whole else ()


def _holding(value: Any, counts: list[int]) -> Any:
    """Return `value` with these counts: itself if it can be written to, since other names may share it."""
    if tuple(counts) == _counts(value):
        return value
    if isinstance(value, torch.Tensor):
        return value.copy_(torch.tensor(counts, device="cpu").view(value.shape))
    if isinstance(value, np.ndarray):
        value[...] = np.reshape(counts, value.shape)
        return value
    return type(value)(counts[0])


def _is_only_counted(value: Value) -> bool:
    """Whether nothing is done with a tensor but to add to it."""
    waiting, seen = list(value.users), set()
    while waiting:
        call = waiting.pop()
        if call.name not in ops.TALLYING:
            return False
        if call not in seen:
            seen.add(call)
            waiting += [user for output in call.outputs for user in output.users]
    return True
