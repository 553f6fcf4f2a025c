"""Name the calls in a code object, and make copies of it in which chosen calls are redirected.

This works on bytecode because source text can be missing (a REPL) or newer than the code that runs. A copy keeps
the original's globals and line numbers, and reaches each hook through a closure cell, which Dynamo can trace.
"""

from __future__ import annotations

import bisect
import dis
import functools
import sys
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from types import CodeType
from typing import Any

from ..repair import CallName  # saved models name it by this path too
from .interpreter import why_untested
from .operands import Operands, differ

if not why_untested():  # the library may not even import on a Python that is newer than itself
    from bytecode import UNSET, BinaryOp, Bytecode, FreeVar, Instr, Label, TryBegin

_VERSION = sys.version_info[:2]
_CALLS = {"CALL", "CALL_KW", "CALL_FUNCTION", "CALL_FUNCTION_KW", "CALL_FUNCTION_EX", "CALL_METHOD"}
CELL_PREFIX = "_fxguard_hook_"


@dataclass
class _Call:
    body: Bytecode
    instr: Instr
    load: Instr | None  # the instruction that leaves the callee on the stack
    name: str
    attribute: bool
    operands: str


class _Parsed:
    """A code object with those nested in it, and their calls in source order."""

    def __init__(self, code: CodeType) -> None:
        self.bodies = {id(c): Bytecode.from_code(c) for c in nested_code(code)}
        self.calls = {key: list(_find_calls(body)) for key, body in self.bodies.items()}
        ordered = sorted((call for calls in self.calls.values() for call in calls), key=_position)
        totals, seen = Counter(call.name for call in ordered), Counter[str]()
        self.names: dict[int, CallName] = {}
        for call in ordered:
            index, total = seen[call.name], totals[call.name]
            self.names[id(call)] = CallName(call.name, index, total, call.attribute, call.operands)
            seen[call.name] += 1


def nested_code(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from nested_code(constant)


def _position(call: _Call) -> tuple[int, int]:
    location = (call.load or call.instr).location
    return (location.lineno or 0, location.end_col_offset or 0) if location else (0, 0)


def _is_call(opname: str, arg: Any) -> bool:
    """Division counts as a call, so that 0 / 0 can be repaired."""
    if opname == "BINARY_OP":
        return arg in (BinaryOp.TRUE_DIVIDE, BinaryOp.INPLACE_TRUE_DIVIDE)
    return opname in _CALLS or opname.endswith("_TRUE_DIVIDE")


def _find_calls(body: Bytecode) -> Iterator[_Call]:
    depth, at_label = 0, dict[Label, int]()
    pushed: dict[int, Instr] = {}  # the latest instruction to leave a value at each depth
    joined: set[int] = set()  # instructions whose value is one arm of a conditional expression
    previous, operands = None, Operands()
    for item in body:
        if isinstance(item, TryBegin) and isinstance(item.target, Label) and isinstance(item.stack_depth, int):
            at_label[item.target] = item.stack_depth + 1 + item.push_lasti
        elif isinstance(item, Label):
            depth = at_label.get(item, depth)
            joined.add(id(previous))
        elif isinstance(item, Instr):
            if isinstance(item.arg, Label):
                at_label.setdefault(item.arg, depth + item.stack_effect(jump=True))
            before, depth = depth, depth + item.stack_effect(jump=False)
            operands.see(item, before, depth)
            if item.name in _CALLS:
                load = pushed.get(depth + (_VERSION >= (3, 11) or item.name == "CALL_METHOD"))
                usable = load is not None and id(load) not in joined
                attribute = load is not None and load.name in ("LOAD_ATTR", "LOAD_METHOD")
                yield _Call(body, item, load if usable else None, _loaded_name(load), attribute, operands.digest(depth))
            elif _is_call(item.name, item.arg):
                in_place = item.name.startswith("INPLACE") or item.arg == BinaryOp.INPLACE_TRUE_DIVIDE
                yield _Call(body, item, item, "/=" if in_place else "/", False, operands.digest(depth))
            if item.name == "PUSH_NULL" and _VERSION >= (3, 13) and previous is not None:
                pushed[depth] = previous
            elif item.name.startswith(("LOAD_", "CALL", "BINARY_", "STORE_FAST_LOAD")):
                pushed[depth] = item
            previous = item


def _loaded_name(load: Instr | None) -> str:
    arg: Any = load.arg if load is not None else None
    arg = arg[-1] if isinstance(arg, tuple) and arg else arg
    if isinstance(arg, str):
        return arg
    return arg.name if hasattr(arg, "name") and not isinstance(arg, int) else "()"


# Keyed by id, since code objects compare by content. Each entry keeps its code alive.
_tables: dict[int, tuple[CodeType, dict[int, list[CallName | None]]]] = {}
_originals: dict[int, CodeType] = {}
_answers: dict[tuple[int, int], tuple[list[int], list[CallName | None]]] = {}


def original_code(code: CodeType) -> CodeType:
    """The code that `code` is a redirected copy of, or `code` itself."""
    return _originals.get(id(code), code)


def call_at(outer: CodeType, code: CodeType, offset: int) -> CallName | None:
    """The call that a frame of `code`, which is `outer` or nested in it, is making at `offset`.

    None if it is making none, or one that cannot be redirected.
    """
    if why_untested():
        return None
    key = id(outer), id(code)
    if key not in _answers:
        _answers[key] = _by_offset(outer, code)
    offsets, names = _answers[key]
    return names[bisect.bisect_right(offsets, offset) - 1]


def _table(outer: CodeType) -> dict[int, list[CallName | None]]:
    """The calls of each code object in `outer`, in the order of their instructions."""
    if id(outer) not in _tables:
        try:
            parsed = _Parsed(outer)
            calls = parsed.calls.items()
            table = {key: [parsed.names[id(call)] if call.load else None for call in group] for key, group in calls}
        except Exception:  # faults in code that cannot be parsed are found, and not repaired
            table = {}
        _tables[id(outer)] = outer, table
    return _tables[id(outer)][1]


def _by_offset(outer: CodeType, code: CodeType) -> tuple[list[int], list[CallName | None]]:
    """The offset of each instruction, and the call that it makes. PRECALL may make the call that follows it."""
    calls = iter(_table(outer).get(id(code), ()))
    instructions = [i for i in dis.get_instructions(code) if i.opname != "EXTENDED_ARG"]
    names = [next(calls, None) if _is_call(i.opname, i.arg) else None for i in instructions]
    names = [names[at + (i.opname == "PRECALL")] for at, i in enumerate(instructions)]
    return [i.offset for i in instructions], names


def lines_of_calls(code: CodeType) -> dict[CallName, int]:
    """The line of each call that the code itself makes."""
    if why_untested():
        return {}
    lines = {offset: line for start, end, line in code.co_lines() for offset in range(start, end, 2)}
    offsets = [i.offset for i in dis.get_instructions(code) if _is_call(i.opname, i.arg)]
    calls = zip(_table(code).get(id(code), ()), offsets, strict=False)
    return {name: lines[offset] or 0 for name, offset in calls if name}


def require_unchanged(code: CodeType, names: tuple[CallName, ...]) -> None:
    """Raises LookupError unless the code has each of these calls, with the operands that it had."""
    present = {name: name.operands for calls in _table(code).values() for name in calls if name}
    for name in names:
        if differ(name.operands, present[name]):
            raise LookupError(name)


@functools.cache
def redirect(code: CodeType, _identity: int, names: tuple[CallName, ...]) -> CodeType:
    """A copy of `code` with one more free variable for each name. Pass `id(code)` as `_identity`.

    `f(x)` becomes `hook(f)(x)`, `obj.f(x)` becomes `hook(obj)(x)`, and `a / b` becomes `hook(a, b)`.
    Raises LookupError if the code has no such call.
    """
    parsed = _Parsed(code)
    calls = {parsed.names[id(call)]: call for group in parsed.calls.values() for call in group if call.load}
    cells = [f"{CELL_PREFIX}{i}" for i in range(len(names))]
    for name, cell in zip(names, cells, strict=True):
        _insert_hook(calls[name], cell)
    return _assemble(code, parsed, cells)


@functools.cache
def redirect_identity_tests(code: CodeType, _identity: int) -> CodeType:
    """A copy of `code` with one more free variable, in which `a is b` is `hook(a, b)`. No object can overload that."""
    parsed, cell = _Parsed(code), f"{CELL_PREFIX}0"
    for body in parsed.bodies.values():
        for test in [item for item in body if isinstance(item, Instr) and _is_identity_test(item)]:
            at, location = _index(body, test), test.location
            if test.name == "IS_OP":  # which goes on to compare the answer with True
                body[at:at] = [*_invoke(cell, 2, location), _constant(True, location)]
            else:
                body[at:at] = [_constant(None, location), *_invoke(cell, 2, location)]
                test.name = test.name.replace("NOT_NONE", "FALSE").replace("NONE", "TRUE")
    return _assemble(code, parsed, [cell])


def _constant(value: Any, location: Any) -> Instr:
    return Instr("LOAD_CONST", value, location=location)


def _is_identity_test(instr: Instr) -> bool:
    return instr.name == "IS_OP" or instr.name.endswith("_NONE")


def _assemble(code: CodeType, parsed: _Parsed, cells: list[str]) -> CodeType:
    """The edited copy of `code`, in which each call keeps its name."""
    known = {id(call.instr): parsed.names[id(call)] for calls in parsed.calls.values() for call in calls if call.load}
    table: dict[int, list[CallName | None]] = {}

    def assemble(source: CodeType) -> CodeType:
        body = parsed.bodies[id(source)]
        nested: list[Any] = [i for i in body if isinstance(i, Instr) if isinstance(i.arg, CodeType)]
        for instr in nested:
            inner: Any = instr.arg
            _pass_cells(body, instr, cells, had_closure=bool(inner.co_freevars))
            instr.arg = assemble(inner)
        _add_free_variables(body, cells)
        result = body.to_code()
        if _VERSION >= (3, 11) and list(result.co_lines())[-1][1] != len(result.co_code):
            result = result.replace(co_linetable=_line_table(body, result))
        table[id(result)] = [known.get(id(i)) for i in body if isinstance(i, Instr) and _is_call(i.name, i.arg)]
        _originals[id(result)] = source
        return result

    copy = assemble(code)
    _tables[id(copy)] = copy, table
    return copy


def _line_table(body: Bytecode, code: CodeType) -> bytes:
    """Lines without columns, in the format of Python 3.11 and later.

    The table from `bytecode` can be longer than a large function, and a profiler then writes past a buffer.
    """
    lines = iter([item.lineno for item in body if isinstance(item, Instr)])
    steps = list(dis.get_instructions(code))
    table, start, previous = bytearray(), 0, code.co_firstlineno
    for step, end in zip(steps, [*(s.offset for s in steps[1:]), len(code.co_code)], strict=True):
        if step.opname != "EXTENDED_ARG":
            line = next(lines)
            line = line if isinstance(line, int) else previous
            for _ in range(start, end, 2):
                number, previous = abs(line - previous) << 1 | (line < previous), line
                table.append(0x80 | 13 << 3)  # one code unit; the change of line follows, six bits at a time
                while number > 63:
                    table.append(64 | number & 63)
                    number >>= 6
                table.append(number)
            start = end
    return bytes(table)


def _index(body: Bytecode, instr: Instr) -> int:
    return next(i for i in range(len(body)) if body[i] is instr)


def _invoke(cell: str, operands: int, location: Any) -> list[Instr]:
    """Call the hook on the top of the stack. From 3.11 the first operand rides in the slot for `self`."""
    steps: list[tuple[str, Any]] = [("LOAD_DEREF", FreeVar(cell))]
    if _VERSION < (3, 11):
        rotation = {1: "ROT_TWO", 2: "ROT_THREE"}[operands]  # torch 2.6's Dynamo cannot trace ROT_N
        steps += [(rotation, UNSET), ("CALL_FUNCTION", operands)]
    else:
        steps += [("SWAP", depth) for depth in range(operands + 1, 1, -1)]
        steps += [("PRECALL", operands - 1)] if _VERSION == (3, 11) else []
        steps += [("CALL", operands - 1)]
    return [Instr(name, arg, location=location) for name, arg in steps]


def _insert_hook(call: _Call, cell: str) -> None:
    load, body = call.load, call.body
    assert load is not None

    def op(name: str, *arg: Any) -> Instr:
        return Instr(name, *arg, location=load.location)

    at = _index(body, load)
    if call.name in ("/", "/="):
        *setup, last = _invoke(cell, 2, load.location)
        load.set(last.name, last.arg)
        body[at:at] = setup
        return
    arg: Any = load.arg
    flagged = load.name in ("LOAD_ATTR", "LOAD_GLOBAL", "LOAD_SUPER_ATTR") and isinstance(arg, tuple) and arg[0]
    kept = [] if call.attribute else [op(load.name, (False, *arg[1:])) if flagged else load]
    null: list[Instr] = []
    if _VERSION < (3, 11):
        if call.instr.name == "CALL_METHOD":
            call.instr.set("CALL_FUNCTION", call.instr.arg)
    elif flagged or load.name == "LOAD_METHOD":  # the load filled both of the callee's slots
        null = [op("PUSH_NULL")] if _VERSION >= (3, 13) else [op("PUSH_NULL"), op("SWAP", 2)]
    body[at : at + 1] = [*kept, *_invoke(cell, 1, load.location), *null]


def _pass_cells(body: Bytecode, load_code: Instr, cells: list[str], had_closure: bool) -> None:
    """Hand the hooks on to a nested function where it is made."""
    at, location = _index(body, load_code), load_code.location
    opname = "LOAD_FAST" if _VERSION >= (3, 13) else "LOAD_CLOSURE"
    loads = [Instr(opname, FreeVar(cell), location=location) for cell in cells]
    if had_closure:
        build: Any = body[at - 1]
        build.arg += len(cells)
        body[at - 1 : at - 1] = loads
        return
    make: Any = body[at + 1 + (_VERSION < (3, 11))]
    if _VERSION >= (3, 13):
        body.insert(at + 2, Instr("SET_FUNCTION_ATTRIBUTE", 8, location=location))
    else:
        make.arg |= 8
    body[at:at] = [*loads, Instr("BUILD_TUPLE", len(cells), location=location)]


def _add_free_variables(body: Bytecode, cells: list[str]) -> None:
    if _VERSION >= (3, 11):
        if body.freevars:
            del body[0]
        body.insert(0, Instr("COPY_FREE_VARS", len(body.freevars) + len(cells), lineno=None))
    body.freevars = [*body.freevars, *cells]
    body.update_flags()
