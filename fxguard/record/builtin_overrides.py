"""Stand in for the built-ins that would tell a symbolic size from a real one, in the model's Python modules."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from types import FunctionType, ModuleType
from typing import Any

import torch

from ..core import private
from ..core.code import Owner, owner_of_module

# For each symbolic type, a value of the type that a real run has in its place.
_REAL_TWINS = {torch.SymInt: 0, torch.SymFloat: 0.0, torch.SymBool: False}


def _len(value: Any) -> Any:
    """Return a length as `len` would, but leave a symbolic one symbolic.

    The built-in must return an int, which would pin the batch.
    """
    return value.shape[0] if isinstance(value, torch.Tensor) and value.dim() and private.faking() else len(value)


def _isinstance(value: Any, types: Any) -> bool:
    """Answer as `isinstance` would, but take a symbolic size for an int.

    The built-in says that a size is no int, and the code would take a path that no real run takes.
    """
    if type(value) in _REAL_TWINS and private.faking():
        value = _REAL_TWINS[type(value)]
    return isinstance(value, types)


_OVERRIDES = {"len": _len, "isinstance": _isinstance}


@contextlib.contextmanager
def overridden_builtins(namespaces: Sequence[dict[str, Any]]) -> Iterator[None]:
    """Put our `len` and `isinstance` into these modules' globals for a while.

    A module that has one of the names for itself keeps it.
    """
    added = []
    try:
        for namespace in _with_helpers(namespaces):
            for name, shadow in _OVERRIDES.items():
                if name not in namespace:
                    added.append((namespace, name))
                    namespace[name] = shadow
        yield
    finally:
        for namespace, name in added:
            namespace.pop(name, None)


def _with_helpers(namespaces: Sequence[dict[str, Any]]) -> list[dict[str, Any]]:
    """Add the modules that these import. A helper that is handed a size touches no tensor, so no run has noted it."""
    found = {id(namespace): namespace for namespace in namespaces}
    for value in [value for namespace in found.values() for value in list(namespace.values())]:
        if type(value) not in (FunctionType, ModuleType):  # `isinstance` would wake a lazy module or a proxy
            continue
        namespace = value.__globals__ if type(value) is FunctionType else vars(value)
        name = str(namespace.get("__name__"))
        if owner_of_module(name) in (Owner.USER, Owner.LIBRARY) and name.partition(".")[0] != "numpy":
            found[id(namespace)] = namespace
    return list(found.values())
