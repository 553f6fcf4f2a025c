"""A digest of the code that makes a call's operands, by which a saved repair notices that this code has changed.

It covers the call's own expression and, through the local variables in it, each earlier assignment that feeds it.
Comments, line numbers, the names of local variables and unrelated statements are left out.
"""

from __future__ import annotations

import hashlib
import sys
from types import CodeType
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from bytecode import Instr

# Each version of Python compiles the same source to other instructions, so only digests from one can be compared.
_PYTHON = f"{sys.version_info.major}.{sys.version_info.minor}"
_OPERATORS = ("BINARY_", "INPLACE_", "UNARY_", "BUILD_", "COMPARE_OP", "UNPACK_")
_WITH_OPERAND = ("LOAD_", "KW_NAMES", *_OPERATORS)
_STARTS_A_VALUE = ("LOAD_", "PUSH_NULL", "BUILD_")
_ROTATIONS = {"ROT_TWO": 2, "ROT_THREE": 3, "SWAP": 2}  # with how many slots each moves, at least
_DIGEST_BYTES = 8


def differ(saved: str, present: str) -> bool:
    """False where there is no telling: for a repair that was saved with no digest, or by another Python."""
    return saved.startswith(f"{_PYTHON}:") and saved != present


class Operands:
    """Is shown the instructions of one function in order."""

    def __init__(self) -> None:
        self._tokens: list[str] = []
        self._starts: dict[int, int] = {}  # for each slot of the stack, the token at which its value began
        self._variables: dict[str, str] = {}  # a digest of all that each has been assigned so far

    def see(self, instr: Instr, depth_before: int, depth_after: int) -> None:
        here = len(self._tokens)
        # An instruction such as an unpacking pushes parts of the value that was on top.
        start = here if instr.name.startswith(_STARTS_A_VALUE) else self._starts.get(depth_before, here)
        self._starts.update(dict.fromkeys(range(depth_before + 1, depth_after + 1), start))
        if instr.name in _ROTATIONS:  # as in `a, b = x, y`
            slots = range(depth_before + 1 - _ROTATIONS[instr.name], depth_before + 1)
            self._starts.update(dict.fromkeys(slots, self._starts.get(slots[0], here)))
        slot = depth_before
        for stores, name in _variables_of(instr):
            if stores:
                self._variables[name] = self._digest(slot, f"{slot} {self._variables.get(name)}")
                slot -= 1
            else:
                self._tokens.append(self._variables.get(name, name))
        if instr.name.startswith(_WITH_OPERAND) and not _variables_of(instr):
            self._tokens.append(_token(instr))

    def digest(self, slot: int) -> str:
        """Of the value that is now in this slot of the stack."""
        return f"{_PYTHON}:{self._digest(slot)}"

    def _digest(self, slot: int, earlier: str = "") -> str:
        text = ascii([earlier, *self._tokens[self._starts.get(slot, 0) :]])
        return hashlib.blake2b(text.encode(), digest_size=_DIGEST_BYTES).hexdigest()


def _variables_of(instr: Instr) -> list[tuple[bool, str]]:
    """The local variables that an instruction uses, each with whether it stores to it. From 3.13 there may be two."""
    words = instr.name.split("_")
    if "FAST" not in words and "DEREF" not in words:
        return []
    stores = [word != "LOAD" for word in words if word in ("LOAD", "STORE", "DELETE")]
    names: Any = instr.arg if isinstance(instr.arg, tuple) else (instr.arg,)
    return [(store, getattr(name, "name", name)) for store, name in zip(stores, names, strict=False)]


def _token(instr: Instr) -> str:
    arg: Any = instr.arg if instr.require_arg() else None
    if instr.name.startswith(_OPERATORS):
        return f"{instr.name} {int(arg) if isinstance(arg, int) else ''}"
    if isinstance(arg, tuple) and instr.name not in ("LOAD_CONST", "KW_NAMES"):
        arg = arg[-1]  # the flags before the name say only how it is called
    return _spell(arg)


def _spell(constant: Any) -> str:
    if isinstance(constant, CodeType):
        return _spell((constant.co_names, constant.co_consts))
    if isinstance(constant, tuple):
        return f"({', '.join(map(_spell, constant))})"
    if isinstance(constant, frozenset):  # its order differs between processes
        return _spell(tuple(sorted(map(_spell, constant))))
    return repr(constant)
