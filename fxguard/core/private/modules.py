"""The tables in which `nn.Module` keeps its weights, children and hooks, and the private classes of torch's layers."""

from __future__ import annotations

import collections
import inspect
import sys
import traceback
from collections.abc import Iterator
from types import FrameType
from typing import Any

import torch
from torch import fx, nn

from .features import Feature

BUFFERS, CHILDREN, PARAMETERS = "_buffers", "_modules", "_parameters"
CALL_HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
STATE_DICT_VERSIONS = "_metadata"  # the attribute of a state dict that holds each module's format
#: The code through which each call of a module goes, hooks and all. fx replaces it for as long as it traces.
MODULE_CALL = nn.Module.__call__.__code__

BatchNormBase: Any = nn.BatchNorm1d.__base__
AdaptiveOutput: Any = getattr(nn.modules.adaptive, "_ASMoutput", None) or collections.namedtuple(
    "AdaptiveOutput", "output loss"
)

_TABLES = [name for name, value in vars(nn.Module()).items() if isinstance(value, (dict, set))]
_STOCK_ATTRIBUTES = frozenset(vars(nn.Module()))


def _tables_are_known() -> bool:
    return {BUFFERS, CHILDREN, PARAMETERS, *CALL_HOOKS} <= set(_TABLES)


COPYING_MODULES = Feature("fxguard cannot copy a model, so it runs none", _tables_are_known)


class _SpeltOutDict(collections.OrderedDict[str, Any]):
    """Of a subclass of dict, the Dynamo of torch 2.6 can trace only OrderedDict's `keys`, `items` and lookups."""

    def __len__(self) -> int:
        return len([*self.keys()]) if torch.compiler.is_dynamo_compiling() else super().__len__()

    def __iter__(self) -> Any:
        return iter(self.keys()) if torch.compiler.is_dynamo_compiling() else super().__iter__()

    def values(self) -> Any:
        return [value for _, value in self.items()] if torch.compiler.is_dynamo_compiling() else super().values()

    def copy(self) -> Any:
        """A plain dict, as from a subclass of dict."""
        return dict(self.items())

    def update(self, other: Any) -> None:  # type: ignore[override]
        """Without a subclass's `__setitem__`, as in a subclass of dict."""
        for key, value in other.items():
            collections.OrderedDict.__setitem__(self, key, value)


#: The base for a module's table of children that has methods of its own, and that Dynamo can still read.
TraceableDict: Any = dict if torch.__version__ >= "2.7.0.dev0" else _SpeltOutDict


def child_slots(module: nn.Module) -> dict[str, nn.Module | None]:
    """The module's children by name, with repeats and empty slots."""
    return module._modules


def buffer_slots(module: nn.Module) -> dict[str, torch.Tensor | None]:
    return module._buffers


def slot_tables(module: nn.Module) -> list[dict[str, Any]]:
    """Where `Module.__getattr__` looks, in its order."""
    return [vars(module).get(name, {}) for name in (PARAMETERS, BUFFERS, CHILDREN)]


def weights(module: nn.Module) -> Iterator[torch.Tensor]:
    """The parameters, also of a DataParallel replica, which holds them as plain attributes."""
    yield from module.parameters()
    for inner in module.modules():
        yield from getattr(inner, "_former_parameters", {}).values()


def table_names(module: nn.Module) -> list[str]:
    """The attributes in which torch keeps a module's weights, children and hooks, and which it edits in place."""
    names = list(_TABLES)
    if isinstance(module, nn.RNNBase):
        names += ["_flat_weights", "_flat_weights_names", "_flat_weight_refs", "_all_weights"]
    if isinstance(module, nn.ParameterDict):
        names += ["_keys"]
    return [name for name in names if isinstance(vars(module).get(name), (dict, set, list))]


def own_attributes(module: nn.Module) -> list[tuple[str, Any]]:
    """The attributes that the module's own code has set, without torch's tables."""
    return [(name, value) for name, value in vars(module).items() if name not in _STOCK_ATTRIBUTES]


def forget_compiled_call(copy: nn.Module) -> None:
    """Drop what torch leaves out of its own copies: after `Module.compile`, a function bound to the original."""
    state = vars(copy)
    for name in state.keys() - nn.Module.__getstate__(copy).keys():
        del state[name]


def global_hook_tables() -> list[dict[int, Any]]:
    """The tables of the hooks that run for every module."""
    tables = [table for name, table in vars(nn.modules.module).items() if name.startswith("_global_")]
    return [table for table in tables if isinstance(table, dict)]


def state_dict_hooks(module: nn.Module) -> list[Any]:
    return list(getattr(module, "_state_dict_hooks", {}).values())


def layers_converted_from(layer: nn.Module, frame: FrameType) -> list[nn.Module]:
    """The layer that the caller of a BatchNorm's `named_children` has built in its place, if that is a converter.

    torch's `convert_sync_batchnorm` asks for the old layer's children, to move them to the new one. So do the
    converters of timm and apex, which are modelled on it.
    """
    if "convert" not in frame.f_code.co_name:
        return []
    norms = [value for value in frame.f_locals.values() if isinstance(value, BatchNormBase) and value is not layer]
    return [new for new in norms if new.running_mean is layer.running_mean and new.num_features == layer.num_features]


def is_traced_as_root(module: nn.Module, caller: FrameType) -> bool:
    """Whether the caller of a module's `named_children` is fx's tracer, at the start of a trace of that module."""
    outer = caller.f_back
    if outer is None or outer.f_code is not inspect.unwrap(fx.Tracer.trace).__code__:
        return False
    return outer.f_locals.get("root") is module


def is_preparing_for_qat(caller: FrameType) -> bool:
    """Whether the caller runs within `prepare_qat_fx`."""
    prepare = getattr(sys.modules.get("torch.ao.quantization.quantize_fx"), "prepare_qat_fx", None)
    if prepare is None:
        return False
    code = inspect.unwrap(prepare).__code__
    return any(frame.f_code is code for frame, _ in traceback.walk_stack(caller))


def has_backward_hooks(module: nn.Module) -> bool:
    return bool(module._backward_hooks or module._backward_pre_hooks)


#: The ways in which `Module` comes to assign to its table of buffers.
CONVERSION, REGISTRATION, ASSIGNMENT = "_apply", "register_buffer", "__setattr__"


def buffer_setter() -> str:
    """For the `__setitem__` of a table of buffers: why `Module` is calling it. One of the three ways, or other text."""
    if torch.compiler.is_compiling():
        return ASSIGNMENT
    frame = sys._getframe(2)
    outer = frame.f_back.f_code.co_name if frame.f_back else ""
    return ASSIGNMENT if outer == ASSIGNMENT else frame.f_code.co_name


def _setters_are_told_apart() -> bool:
    answers = []

    class Asking(dict[str, Any]):
        def __setitem__(self, name: str, buffer: Any) -> None:
            answers.append(buffer_setter())
            super().__setitem__(name, buffer)

    module = nn.Module()
    vars(module)[BUFFERS] = Asking()
    module.register_buffer("count", torch.zeros(1, device="cpu"))
    module.count = torch.ones(1, device="cpu")
    module.double()
    return answers == [REGISTRATION, ASSIGNMENT, CONVERSION]


SHARING_BUFFERS = Feature(
    "a later to() of the patched model may not reach the original's buffers, so go on with only one of the two",
    _setters_are_told_apart,
)
