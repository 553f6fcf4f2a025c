"""Read a function's bytecode for what no graph can hold, such as a `try` or a write to a global."""

from __future__ import annotations

import dis
import inspect
import itertools
from types import CodeType, FunctionType

from ..calls import nested_code

_REFUSED = {
    "writes to a global variable": ("STORE_GLOBAL", "DELETE_GLOBAL"),
    "imports a module": ("IMPORT_NAME",),
    "has a `with` or `try` block": ("SETUP_", "BEFORE_WITH", "LOAD_SPECIAL", "PUSH_EXC_INFO"),
    "has a `match` statement": ("MATCH_",),
    "defines a class": ("LOAD_BUILD_CLASS",),
}


class Untraceable(Exception):
    """A forward must stay Python. The message completes the sentence "It ..."."""

    def __init__(self, reason: str, file: str = "", line: int = 0) -> None:
        super().__init__(reason)
        self.file, self.line = file, line


def scan(function: CodeType) -> set[str]:
    """The globals that the function reads. Raises Untraceable."""
    names = set()
    for code in nested_code(function):
        for step in dis.get_instructions(code):
            if step.opname == "LOAD_GLOBAL":
                names.add(step.argval)
            reason = next((text for text, opnames in _REFUSED.items() if step.opname.startswith(opnames)), "")
            if step.opname == "STORE_DEREF" and step.argval in function.co_freevars:
                reason = "writes to a variable of the function around it"
            if reason:
                raise Untraceable(reason, code.co_filename, _line(code, step.offset))
    return names


def reads_variable(function: CodeType, name: str) -> bool:
    operands = [step.argval for step in dis.get_instructions(function) if "FAST" in step.opname]
    return name in function.co_cellvars or any(name in (o if isinstance(o, tuple) else (o,)) for o in operands)


def gives_super_its_own_class(cls: type) -> bool:
    """Whether a method has `super(type(self), self)` or the like, which never ends in a subclass."""
    own = [base for base in cls.__mro__ if not base.__module__.startswith("torch.")]
    methods = [inspect.unwrap(value) for base in own for value in vars(base).values() if type(value) is FunctionType]
    for method in methods:
        code = getattr(method, "__code__", None)
        if method.__name__ != "__init__" and code is not None and "super" in code.co_names:
            steps = [step for step in dis.get_instructions(code) if step.opname in ("LOAD_GLOBAL", "LOAD_ATTR")]
            if any(a.argval == "super" and b.argval in ("type", "__class__") for a, b in itertools.pairwise(steps)):
                return True
    return False


def _line(code: CodeType, offset: int) -> int:
    lines = [line for start, _, line in code.co_lines() if start <= offset and line is not None]
    return lines[-1] if lines else code.co_firstlineno
