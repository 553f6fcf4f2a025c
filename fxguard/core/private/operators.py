"""Watch torch's operators as the dispatcher runs them, and read their schemas."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch

from .features import Feature, Unavailable

_Overload, _Packet = type(torch.ops.aten.add.Tensor), type(torch.ops.aten.add)
OPS_MODULE = _Packet.__module__  # whose code makes each call of `torch.ops.x.y`
#: Modules whose code only passes a call along.
CONDUITS = (
    OPS_MODULE, "torch._dynamo", "torch._compile", "torch._library", "torch._jit_internal", "torch._tensor",
    "torch._functorch",
)  # fmt: skip


def _schemas_are_read() -> bool:
    add = torch.ops.aten.add_.Tensor
    return written_arguments(add) == [(0, "self")] and op_arguments(add, (1, 2), {})["alpha"] == 1


WATCHING_OPERATORS = Feature(
    "fxguard cannot watch operators, so each run copies all weights, memory is not estimated, and no model runs on a "
    'GPU: pass device="cpu"',
    _schemas_are_read,
    Mode="torch.utils._python_dispatch:TorchDispatchMode",
)

try:
    _Mode: Any = WATCHING_OPERATORS.names.Mode
except Unavailable:
    _Mode = object


class OpWatcher(_Mode):  # type: ignore[misc]
    """A dispatch mode that lets operators such as `cond` and `flex_attention` pass. It needs WATCHING_OPERATORS."""

    supports_higher_order_operators = True

    def __init__(self) -> None:
        WATCHING_OPERATORS.require()
        super().__init__()
        if torch.__version__ < "2.9":  # each such operator must be told about each mode
            for op in list(torch._ops._higher_order_ops.values()):
                if type(self) not in op.python_key_table:
                    op.py_impl(type(self))(functools.partial(_show_to_mode, op))


def _show_to_mode(op: Any, mode: Any, /, *args: Any, **kwargs: Any) -> Any:
    return mode.__torch_dispatch__(op, (), args, kwargs)


@functools.cache
def aten_name(op: Any) -> str:
    """The name of one of torch's own operators, less any underscores around it. Empty for any other."""
    if not isinstance(op, _Overload):
        return ""
    space, name, *_ = str(op).split(".")
    return name.strip("_") if space == "aten" else ""


def is_foreign_operator(function: Any) -> bool:
    """Whether this is an operator that another library registered with torch."""
    if not isinstance(function, (_Overload, _Packet)):
        return False
    return str(function).partition(".")[0] not in ("aten", "prims", "profiler")


def op_arguments(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
    """Every argument of an operator by its name, with the default for any that was left out."""
    defaults = {argument.name: argument.default_value for argument in op._schema.arguments}
    return {**defaults, **dict(zip(defaults, args, strict=False)), **kwargs}


@functools.cache
def written_arguments(op: Any) -> list[tuple[int, str]]:
    """The position and name of each argument that an operator writes to. BatchNorm's schemas leave theirs out."""
    arguments = op._schema.arguments if isinstance(op, _Overload) else []
    return [
        (position, argument.name)
        for position, argument in enumerate(arguments)
        if (argument.alias_info and argument.alias_info.is_write) or argument.name.startswith("running_")
    ]
