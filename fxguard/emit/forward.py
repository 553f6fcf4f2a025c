"""Compile a traced graph into its module's forward.

The body is fx's code. In front of it goes a test of the graph's assumptions. The function has the signature, the
file and the line numbers of the Python forward, so that callers, tracebacks and debuggers meet the user's own code.
"""

from __future__ import annotations

import ast
import builtins
import inspect
from types import FunctionType
from typing import Any

from torch import fx

from .layers import swapped_layers
from .nodes import python_forward
from .traced import Traced, nodes_by_line

_HELPERS = {"_fxguard_python": python_forward, "_fxguard_proxy": fx.Proxy, "_fxguard_swapped": swapped_layers}
_NO_COLUMN = -1


def compile_forward(traced: Traced, source: str, names: dict[str, Any]) -> FunctionType:
    """`source` and `names` are fx's code for the graph, and its globals."""
    python = traced.function
    assert python is not None
    signature = inspect.signature(python)
    parameters = [p.replace(default=p.empty, annotation=p.empty) for p in signature.parameters.values()]
    parameters[0] = parameters[0].replace(name="self")
    header = f"def forward{inspect.Signature(parameters)}:\n    {_fallback(traced, parameters[1:])}"
    definition = _last_function(header)
    _put_on_line(definition, python.__code__.co_firstlineno)
    line, nodes = python.__code__.co_firstlineno, nodes_by_line(traced.graph, source)
    for statement in _last_function(source).body:
        if statement.lineno in nodes:
            line = traced.lines.get(nodes[statement.lineno].name, line)
        definition.body.append(_put_on_line(statement, line))
    names = {**vars(builtins), **names, **_HELPERS, **traced.assumptions.objects}
    forward = _closed_over(definition, names, python)
    forward.__defaults__, forward.__kwdefaults__ = python.__defaults__, python.__kwdefaults__
    forward.__annotations__, forward.__doc__ = python.__annotations__, python.__doc__
    forward.__qualname__ = python.__qualname__
    return forward


def _fallback(traced: Traced, parameters: list[inspect.Parameter]) -> str:
    """The statement that hands a call to the Python forward."""
    assumptions = traced.assumptions
    reasons = [f"not ({condition})" for condition in (*assumptions.about_arguments, *assumptions.about_module)]
    # fx's own tracer is shown the Python, which it can trace if it could before. Only a node repairs a swapped layer.
    proxies = [f"isinstance({p.name}, _fxguard_proxy)" for p in parameters if p.kind is not p.VAR_KEYWORD]
    reasons.append(f"({' or '.join(proxies) or False}) and not _fxguard_swapped(self)")
    args = [f"{p.name}, " for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    kwargs = [f"{p.name!r}: {p.name}" for p in parameters if p.kind is p.KEYWORD_ONLY]
    kwargs += [f"**{p.name}" for p in parameters if p.kind is p.VAR_KEYWORD]
    return f"if {' or '.join(reasons)}: return _fxguard_python(self, ({''.join(args)}), {{{', '.join(kwargs)}}})"


def _last_function(source: str) -> ast.FunctionDef:
    return [statement for statement in ast.parse(source).body if isinstance(statement, ast.FunctionDef)][-1]


def _put_on_line(statement: ast.stmt, line: int) -> ast.stmt:
    for part in ast.walk(statement):
        if hasattr(part, "lineno"):
            vars(part).update(lineno=line, end_lineno=line, col_offset=_NO_COLUMN, end_col_offset=_NO_COLUMN)
    return statement


def _closed_over(definition: ast.FunctionDef, names: dict[str, Any], python: FunctionType) -> FunctionType:
    """The function, with `names` as free variables. Its globals are the user's, where fx looks for what to wrap."""
    used = sorted({part.id for part in ast.walk(definition) if isinstance(part, ast.Name)} & names.keys())
    factory = _last_function(f"def factory({', '.join(used)}): return forward")
    _put_on_line(factory, definition.lineno)
    factory.body.insert(0, definition)
    made: dict[str, Any] = {}
    exec(compile(ast.Module([factory], []), python.__code__.co_filename, "exec"), python.__globals__, made)
    return made["factory"](*(names[name] for name in used))
