"""Copy all the state that a run of a model can reach.

`copy.deepcopy` will not do: it leaves closures and hooks pointing at the original, lets `__getstate__` drop state,
doubles the weights, and gives up at the first lock or open file. Here an iterator that cannot be copied is withheld,
and any other such object is shared, and named.
"""

from __future__ import annotations

import contextlib
import copy
import enum
import functools
import gc
import os
import sys
import threading
import weakref
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable, Iterator
from types import BuiltinMethodType, CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader

from .. import confine
from ..confine.trackers import TRACKERS
from ..core import private
from ..core.code import is_users_module
from ..emit.clone import slots_of
from ..emit.hooks import cell_values, copy_function
from ..emit.patch import RepairedMethod
from ..emit.plain import plain_class, plain_state
from ..emit.views import BufferView
from . import channels
from .data_items import copy_on_reading
from .names import Names, is_cached_function, is_library_function, variable

_ATOMS = frozenset({type(None), bool, int, float, complex, str, bytes, range, object, torch.dtype, torch.device})
_CONSTANTS = (
    ModuleType, CodeType, enum.Enum, os.PathLike, np.dtype, np.generic, torch.Size, torch.Stream, torch.Event,
    *private.SCRIPT_OBJECTS, property,
)  # fmt: skip
# Instances of the classes in these packages are machinery, not state, and are often compared by identity.
_MACHINERY = (
    "logging", "threading", "_thread", "concurrent", "re", "typing", "inspect", "torch._", "torch.fx", "torch.jit",
    "torch.distributed", "torch.cuda", "torch.backends", "torch.autograd.graph", "triton", "pyarrow", "tokenizers",
    "multiprocessing.synchronize", *TRACKERS,
)  # fmt: skip
# These drive a whole job, with its loaders, loggers and optimizers. A step is given a quiet stand-in for its own.
_TRAINERS = ("lightning.pytorch.trainer.trainer", "pytorch_lightning.trainer.trainer", "transformers.trainer")
_DATA = ("torch.utils.data.dataset", "torch.utils.data.dataloader", "datasets.arrow_dataset")
_LARGE_ARRAY = 2**26  # bytes
CONTAINERS = (list, tuple, dict, set, deque)
_MAPPINGS = (OrderedDict, defaultdict, dict)
_TABLES = frozenset({OrderedDict, dict, set})

Substitute = Callable[[torch.Tensor], torch.Tensor]


class _NotCopied(Exception):
    pass


class Copier:
    # A step reaches a data set mostly to ask for its length, so little is spent on copying one.
    most_data_items: float = 64  # of a container in a data set; a longer one's items are copied as they are read
    most_data_bytes = 2**24  # of an array there; a larger one is lent, and cannot be written to

    def __init__(self, substitute: Substitute, substitute_data: Substitute | None = None) -> None:
        """`substitute` gives each tensor's stand-in, unless `substitute_data` is given for those in data sets."""
        self.substitute, self.substitute_data = substitute, substitute_data or substitute
        self.is_real = True  # False for a run on fake tensors
        self.is_in_data = self.has_lent_arrays = False
        self.shared: list[str] = []  # the objects with state that could not be copied
        self.names = Names(self.named, self.shared)
        self._memo: dict[int, tuple[Any, Any]] = {}  # the original too, so that its id stays taken
        self._path: list[str] = []
        self._cells: list[tuple[str, CellType]] = []  # the copies
        self._modules: dict[int, nn.Module] = {}  # the originals, by id

    def named(self, value: Any, name: str) -> Any:
        """Return a copy of a value that is not reached through another."""
        outer, self._path = self._path, [name] if name else []
        try:
            return self.copy(value)
        finally:
            self._path = outer

    def share(self, value: Any) -> None:
        """Leave this object as it is, with all that it holds."""
        self._keep(value, value)

    def replace(self, value: Any, stand_in: Any) -> None:
        """Give this in place of the object from now on."""
        self._keep(value, stand_in)

    def later(self, value: Any, name: str) -> Any:
        """Return a copy of a value that the run asks for while it is under way. The copying is no part of its step."""
        with private.unseen():
            return self.named(value, name)

    def shared_ids(self) -> set[int]:
        return {key for key, (original, result) in self._memo.items() if result is original}

    def variables(self) -> Iterator[tuple[str, Any, Callable[[Any], None]]]:
        """Yield each closure variable and global that the copy reaches: its name, its value now, and its setter."""
        yield from (variable(name, cell, "cell_contents") for name, cell in self._cells)
        yield from self.names.variables()

    def originals(self) -> list[Any]:
        """Return all that has been met so far."""
        return [original for original, _ in self._memo.values()]

    def release(self) -> None:
        """Let go of the copies now. A copier is a cycle, and would hold them until the next collection."""
        self._memo.clear()
        self._cells.clear()
        self.names = Names(self.named, [])

    def copy(self, value: Any) -> Any:
        if type(value) is int and value in self._modules:  # as in a hook's table of names by `id(module)`
            return id(self.copy(self._modules[value]))
        if type(value) in _ATOMS:
            return value
        if id(value) not in self._memo:
            self._keep(value, value)  # what a cycle sees, unless the copy can be made before it is filled
            try:
                self._keep(value, self._convert(value))
            except (_NotCopied, RecursionError):
                self._keep(value, self._in_place_of(value))
        return self._memo[id(value)][1]

    def _in_place_of(self, value: Any) -> Any:
        """Return what a run gets for a value that cannot be copied. An iterator is withheld, since use changes it."""
        if issubclass(type(value), Iterator):
            return channels.Withheld(value)
        self.shared.append(f"{'.'.join(self._path)} ({type(value).__name__})")
        return value

    @contextlib.contextmanager
    def _within(self, is_data: bool) -> Iterator[None]:
        outer, self.is_in_data = self.is_in_data, is_data
        try:
            yield
        finally:
            self.is_in_data = outer

    def _keep(self, value: Any, result: Any) -> Any:
        self._memo[id(value)] = value, result
        return result

    def _item(self, key: Any, value: Any) -> Any:
        if type(value) in _TABLES and not value:  # each module has a dozen, so they are most of the work
            return self._memo.setdefault(id(value), (value, type(value)()))[1]
        if type(value) in _ATOMS or type(key) is not str or key == private.CHILDREN:
            return self.copy(value)
        self._path.append(key)
        try:
            return self.copy(value)
        finally:
            self._path.pop()

    def _convert(self, value: Any) -> Any:
        kind = type(value)
        if self.is_in_data and kind in CONTAINERS and len(value) > self.most_data_items:
            return self._long_container(value)
        if kind in _MAPPINGS:
            return self._mapping(value, kind)
        if kind in (list, set):
            result = self._keep(value, kind())
            (result.extend if kind is list else result.update)([self.copy(item) for item in value])
            return result
        if kind in (tuple, frozenset):
            items = [self.copy(item) for item in value]
            return value if all(new is old for new, old in zip(items, value, strict=True)) else kind(items)
        if kind in weakref.ProxyTypes:  # it passes for its target in every test below
            return self._weak_proxy(value)
        if isinstance(value, torch.Tensor):
            return self._tensor(value)
        if isinstance(value, nn.Module):
            return self._module(value)
        if (stand_in := confine.stand_in_for(value)) is not None:
            return stand_in
        if isinstance(value, type):
            if not issubclass(value, enum.Enum):
                self.names.notice_threads(value)
                self.names.add_class(value)
            return value
        if isinstance(value, BufferView):
            return self._mapping(value, dict)
        if isinstance(value, weakref.ref):
            return value if value() is None else self._weak_reference(value)
        return self._callable(value) if callable(value) else self._instance(value)

    def _long_container(self, container: Any) -> Any:
        if type(container) is set or _are_atoms(container.values() if type(container) is dict else container):
            return copy.copy(container)
        return copy_on_reading(container, functools.partial(self._data_item, ".".join(self._path)))

    def _data_item(self, name: str, item: Any) -> Any:
        with self._within(is_data=True):
            return self.later(item, name)

    def _mapping(self, value: Any, base: Any, result: Any = None) -> Any:
        result = self._keep(value, base() if result is None else result)
        if base is defaultdict:
            result.default_factory = self.copy(value.default_factory)
        for key, item in list(value.items() if isinstance(value, BufferView) else base.items(value)):
            base.__setitem__(result, self.copy(key), self._item(key, item))
        return result

    def _tensor(self, tensor: torch.Tensor) -> torch.Tensor:
        result = self._keep(tensor, (self.substitute_data if self.is_in_data else self.substitute)(tensor))
        for name, value in list(vars(tensor).items()):
            if name not in vars(result) or result is tensor:  # a subclass may keep its data in an attribute
                vars(result).setdefault(name, self._item(name, value))
        return result

    def _module(self, module: nn.Module) -> nn.Module:
        if private.is_scripted(module):
            return _scripted(module)
        if self.is_in_data:  # such as a transform, or the model itself
            with self._within(is_data=False):
                return self._module(module)
        if id(module) not in self._modules:
            self._modules.update({id(inner): inner for inner in nn.Module.modules(module)})
        result = self._keep(module, object.__new__(plain_class(module)))
        self.names.add_class(type(result))
        vars(result).update({key: self._item(key, value) for key, value in plain_state(module).items()})
        self._copy_slots(module, result)
        private.forget_compiled_call(result)
        if isinstance(result, nn.parallel.DistributedDataParallel):  # its reducer is the job's, and waits for all ranks
            vars(result)["forward"] = result.module.__call__
        return result

    def _weak_proxy(self, proxy: Any) -> Any:
        try:
            return weakref.proxy(self.copy(proxy.__repr__.__self__))
        except (ReferenceError, AttributeError):  # its target is gone, or is a class
            return proxy

    def _weak_reference(self, reference: Any) -> Any:
        target = self.copy(reference())  # the memo keeps it alive
        return reference if target is reference() else weakref.ref(target)

    def _callable(self, value: Any) -> Any:
        kind = type(value)
        if kind is FunctionType:
            return self._function(value)
        if kind is RepairedMethod:
            return value.moved_to(self.copy(value.module), self.copy)
        if is_cached_function(value):  # a run's tensors, and fake ones too, would stay in the caller's cache
            return functools.lru_cache(**value.cache_parameters())(self.copy(value.__wrapped__))
        if kind is MethodType:
            return MethodType(self.copy(value.__func__), self.copy(value.__self__))
        if kind is BuiltinMethodType:  # as in `log.append`, or `Function.apply`
            owner = self.copy(value.__self__)
            return value if owner is value.__self__ else getattr(owner, value.__name__)
        return self._instance(value)

    def _function(self, function: FunctionType) -> FunctionType:
        is_global = function.__globals__.get(function.__name__) is function
        if is_global or not _holds_state(function):
            self.names.add_function(function)
            return function
        old = function.__closure__ or ()
        unseen = [id(cell) not in self._memo and id(cell) not in self.names.cells for cell in old]
        for cell, is_new in zip(old, unseen, strict=True):
            if is_new:  # functions that share a variable go on sharing it
                self._keep(cell, CellType())
        cells = [self._memo.get(id(cell), (cell, cell))[1] for cell in old]
        result = self._keep(function, copy_function(function, function.__code__, cells))
        for name, cell, new, is_new in zip(function.__code__.co_freevars, old, cells, unseen, strict=True):
            if is_new and cell != CellType():
                new.cell_contents = self._item(name, cell.cell_contents)
                self._cells.append((f"{function.__qualname__}.{name}", new))
        result.__defaults__ = self.copy(function.__defaults__)
        result.__kwdefaults__ = self.copy(function.__kwdefaults__)
        vars(result).update(self.copy(vars(function)))
        self.names.add_globals(function)
        return result

    def _instance(self, value: Any) -> Any:
        kind: Any = type(value)
        if isinstance(value, torch.Generator):
            return value if _is_default_generator(value) else value.clone_state()
        if kind is threading.local:
            result = self._keep(value, kind())
            vars(result).update(self.copy(vars(value)))
            return result
        self.names.notice_threads(value)
        if issubclass(kind, _CONSTANTS) or _belongs_to(kind, _MACHINERY) or _is_singleton(value):
            return value
        if descends_from(kind, _TRAINERS):
            return value
        if isinstance(value, private.LOADER_ITERATOR):  # it has workers at its other end
            raise _NotCopied
        if isinstance(value, np.ndarray) and not value.flags.writeable:
            return value
        if isinstance(value, np.ndarray):
            return self._array(value)
        if (own := self._channel(value)) is not None:
            return own
        if not self.is_in_data and descends_from(kind, _DATA):
            with self._within(is_data=True):
                return self._instance(value)
        base: Any = next((base for base in _MAPPINGS if isinstance(value, base)), object)
        try:
            result = self._keep(value, base.__new__(_without_finaliser(kind)))
        except TypeError:  # part of its state is in C
            return self._rebuilt(value)
        if base is not object:
            self._mapping(value, base, result)
        if isinstance(value, DataLoader):
            vars(result).update(self.copy(private.state_without_workers(value)))
        else:
            self._copy_attributes(value, result)
        self.names.add_class(kind)  # last, since the class may keep this very instance
        return result

    def _channel(self, value: Any) -> Any:
        if self.is_real and channels.is_for_watching(value):
            raise _NotCopied
        return channels.own_version(value, self.copy)

    def _array(self, array: Any) -> Any:
        if (mapping := channels.own_mapping(array)) is not None:
            return mapping
        if self.is_in_data and array.nbytes > self.most_data_bytes:
            self.has_lent_arrays = True
            lent = array.view()
            lent.flags.writeable = False
            return lent
        if array.nbytes > _LARGE_ARRAY:
            gc.collect()  # an earlier run's copy may be waiting in a cycle
        result = self._keep(array, array.copy(order="K"))
        if array.dtype == object and not _are_atoms(array.flat):
            for index in np.ndindex(array.shape):
                result[index] = self.copy(array[index])
        return result

    def _copy_attributes(self, value: Any, result: Any) -> None:
        if type(value).__dictoffset__:
            object.__setattr__(result, "__dict__", self.copy(object.__getattribute__(value, "__dict__")))
        self._copy_slots(value, result)

    def _copy_slots(self, value: Any, result: Any) -> None:
        for slot in slots_of(type(value)):
            try:
                item = slot.__get__(value)
            except AttributeError:  # it is not set
                continue
            slot.__set__(result, self._item(slot.__name__, item))

    def _rebuilt(self, value: Any) -> Any:
        """Return a copy by the protocol that pickle uses."""
        if _has_finaliser(type(value)):
            raise _NotCopied
        try:
            recipe = value.__reduce_ex__(4)
        except Exception:
            raise _NotCopied from None
        if isinstance(recipe, str):  # it is known by its name
            return value
        build, arguments = recipe[:2]
        state, items, pairs = (*recipe[2:], None, None, None)[:3]
        arguments = self.copy(arguments)
        try:
            result = self._keep(value, build(*arguments))
            if state is not None and hasattr(result, "__setstate__"):
                result.__setstate__(self.copy(state))
            elif state is not None:
                vars(result).update(self.copy(state))
            for item in items or ():
                result.append(self.copy(item))
            for key, item in pairs or ():
                result[self.copy(key)] = self.copy(item)
        except (TypeError, ValueError, AttributeError, RuntimeError, OSError):
            raise _NotCopied from None
        return result


def _are_atoms(items: Iterable[Any]) -> bool:
    return _ATOMS.issuperset(map(type, items))


def _has_finaliser(kind: type) -> bool:
    return isinstance(getattr(kind, "__del__", None), FunctionType)


@functools.lru_cache(maxsize=256)
def _without_finaliser(kind: type) -> type:
    """Return the class of a copy. Its `__del__` would release what the original holds."""
    if not _has_finaliser(kind):
        return kind
    body = {"__del__": lambda _: None, "__slots__": (), "__module__": kind.__module__}
    return type(kind)(kind.__name__, (kind,), body)


def _scripted(module: nn.Module) -> nn.Module:
    result = copy.deepcopy(module)
    for weight in result.parameters():
        if not weight.is_leaf:  # it is a clone, whose gradient would flow on to the original
            weight.detach_().requires_grad_()
    return result


def _holds_state(function: FunctionType) -> bool:
    held = [*cell_values(function), *(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
    if is_library_function(function):
        return any(type(value) not in _ATOMS for value in held)
    return bool(function.__closure__ or vars(function) or any(type(value) not in _ATOMS for value in held))


def _is_default_generator(generator: torch.Generator) -> bool:
    """Whether a generator is one of the default ones, which runs seed and put back afterwards."""
    return any(generator is default for default in (torch.default_generator, *torch.cuda.default_generators))


@functools.lru_cache(maxsize=4096)
def _belongs_to(kind: type, packages: tuple[str, ...]) -> bool:
    home = f"{kind.__module__}."
    return any(home.startswith(name if name.endswith("_") else f"{name}.") for name in packages)


@functools.lru_cache(maxsize=4096)
def descends_from(kind: type, packages: tuple[str, ...]) -> bool:
    return any(_belongs_to(base, packages) for base in kind.__mro__)


def _is_singleton(value: Any) -> bool:
    """Whether a library keeps this very object under a name, as it does a sentinel or a registry."""
    home = type(value).__module__
    namespace = getattr(sys.modules.get(home), "__dict__", {})
    return not is_users_module(home) and any(value is other for other in list(namespace.values()))
