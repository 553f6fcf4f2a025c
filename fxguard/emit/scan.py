"""Read a function's bytecode for what it could decide behind the backs of the tracer's stand-ins.

A stand-in hears of every use that is made of it, except for `is`. Nor can a graph hold a `try`, or a write to a global.
"""

from __future__ import annotations

import dis
from collections.abc import Sequence
from dataclasses import dataclass, field
from types import CodeType, SimpleNamespace
from typing import Any

from .calls import nested_code
from .operands import variables_of

#: A parameter and the attributes that are taken from it, such as ("self", "downsample").
Chain = tuple[str, ...]

_REFUSED = {
    "writes to a global variable": ("STORE_GLOBAL", "DELETE_GLOBAL"),
    "imports a module": ("IMPORT_NAME",),
    "has a `with` or `try` block": ("SETUP_", "BEFORE_WITH", "LOAD_SPECIAL", "PUSH_EXC_INFO"),
    "has a `match` statement": ("MATCH_",),
    "defines a class": ("LOAD_BUILD_CLASS",),
}
SINGLETONS = (None, True, False)


class Untraceable(Exception):
    """A forward must stay Python. The message completes the sentence "It ..."."""

    def __init__(self, reason: str, file: str = "", line: int = 0) -> None:
        super().__init__(reason)
        self.file, self.line = file, line


@dataclass(frozen=True)
class Scan:
    globals: set[str] = field(default_factory=set)  # the names that the function reads
    tested: dict[Chain, set[Any]] = field(default_factory=dict)  # the constants that `is` compares each with


def scan(function: CodeType) -> Scan:
    """Raises Untraceable, unless each `is` compares None, True or False with a parameter or an attribute of `self`."""
    found = Scan()
    for code in nested_code(function):
        steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
        for at, step in enumerate(steps):
            if step.opname == "LOAD_GLOBAL":
                found.globals.add(step.argval)
            reason = next((text for text, opnames in _REFUSED.items() if step.opname.startswith(opnames)), "")
            if step.opname == "STORE_DEREF" and step.argval in function.co_freevars:
                reason = "writes to a variable of the function around it"
            if step.opname == "IS_OP" or step.opname.endswith("_NONE"):
                test = _identity_test(steps[: at + 1])
                if test and _is_as_passed(test[0], function, code, step.offset):
                    found.tested.setdefault(test[0], set()).add(test[1])
                else:
                    reason = "uses `is` on a value that it has computed"
            if reason:
                raise Untraceable(reason, code.co_filename, _line(code, step.offset))
    return found


def _identity_test(steps: Sequence[dis.Instruction]) -> tuple[Chain, Any] | None:
    """What the last of these instructions compares, if that is a chain and a constant."""
    at, constant = len(steps) - 2, None
    if steps[-1].opname == "IS_OP":
        constant = steps[at].argval
        if steps[at].opname != "LOAD_CONST" or not any(constant is other for other in SINGLETONS):
            return None
        at -= 1
    attributes: list[str] = []
    while steps[at].opname == "LOAD_ATTR":
        attributes.insert(0, steps[at].argval)
        at -= 1
    variables = _variables(steps[at])
    is_one_of_two = any(step.is_jump_target for step in steps[at + 1 :])  # as in `(a if c else b) is None`
    if not variables or variables[-1][0] or is_one_of_two:
        return None
    return (variables[-1][1], *attributes), constant


def _is_as_passed(chain: Chain, function: CodeType, code: CodeType, offset: int) -> bool:
    """Whether the chain starts from a parameter that still has the caller's value at this offset of `code`."""
    name, parameters = chain[0], function.co_varnames[: function.co_argcount + function.co_kwonlyargcount]
    if name not in parameters or (len(chain) > 1 and name != parameters[0]):
        return False
    if code is not function and name not in code.co_freevars:
        return False
    for inner in nested_code(function):
        steps = list(dis.get_instructions(inner))
        stores = [step.offset for step in steps if (True, name) in _variables(step)]
        jumps = [step for step in steps if step.opcode in (*dis.hasjrel, *dis.hasjabs)]
        is_in_loop = any(jump.argval <= offset < jump.offset for jump in jumps)
        if stores and (inner is not function or code is not function or is_in_loop or min(stores) < offset):
            return False
    return True


def _variables(step: dis.Instruction) -> list[tuple[bool, str]]:
    return variables_of(SimpleNamespace(name=step.opname, arg=step.argval))


def _line(code: CodeType, offset: int) -> int:
    lines = [line for start, _, line in code.co_lines() if start <= offset and line is not None]
    return lines[-1] if lines else code.co_firstlineno
