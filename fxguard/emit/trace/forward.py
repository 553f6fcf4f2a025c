"""Compile a traced graph into its module's forward.

The body is fx's code. In front of it goes a test of the graph's assumptions. The function has the signature, the
file and the line numbers of the Python forward, so that callers, tracebacks and debuggers meet the user's own code.
"""

from __future__ import annotations

import ast
import builtins
import inspect
import itertools
import operator
from types import FunctionType
from typing import Any, NoReturn

from torch import fx, nn
from torch.fx.graph import PythonCode

from ...core import private
from ...errors import PatchError
from ..nodes import python_forward
from .scan import reads_variable
from .traced import Traced, nodes_by_line

_NO_COLUMN = -1


def _keywords(keywords: Any, is_read: bool) -> dict[str, Any]:
    """fx's own tracer gives a root's `**kwargs` as one proxy, which no call can pass on."""
    if not isinstance(keywords, fx.Proxy):
        return keywords
    if is_read:
        private.fx_assert()(operator.eq(keywords, {}), "this graph is for calls with no further keywords")
    return {}


def _changed(subject: str) -> NoReturn:
    raise PatchError(
        f"`{subject}` changed while the forward ran, and its graph was traced for the earlier value. Repair the model "
        "with inplace=True, which makes no graphs."
    )


_HELPERS = {
    "_fxguard_python": python_forward, "_fxguard_keywords": _keywords, "_fxguard_changed": _changed,
    "_fxguard_proxy": fx.Proxy,
}  # fmt: skip


def compile_forward(traced: Traced, code: PythonCode, module: nn.Module, runs: bool) -> FunctionType:
    """`code` is fx's for the module's graph. Unless that `runs`, each call goes to the Python forward."""
    python = traced.function
    assert python is not None
    signature = inspect.signature(python)
    parameters = [p.replace(default=p.empty, annotation=p.empty) for p in signature.parameters.values()]
    parameters[0] = parameters[0].replace(name="self")
    header = f"def forward{inspect.Signature(parameters)}:\n    {_fallback(traced, parameters[1:], runs)}"
    definition = _last_function(header)
    _put_on_line(definition, python.__code__.co_firstlineno)
    line, nodes = python.__code__.co_firstlineno, nodes_by_line(traced.graph, code.src)
    for number, group in itertools.groupby(_last_function(code.src).body, lambda statement: statement.lineno):
        statements = list(group)
        if number in nodes:
            line = traced.lines.get(nodes[number].name, line)
            for condition, subject in traced.assumptions.after_calls.get(nodes[number].name, {}).items():
                statements += ast.parse(f"if not ({condition}): _fxguard_changed({subject!r})").body
        definition.body += [_put_on_line(statement, line) for statement in statements]
    _ChildLookup(module).visit(definition)
    names = {**vars(builtins), **code.globals, **_HELPERS, **traced.assumptions.objects}
    forward = _closed_over(definition, names, python)
    forward.__defaults__, forward.__kwdefaults__ = python.__defaults__, python.__kwdefaults__
    forward.__annotations__, forward.__doc__ = python.__annotations__, python.__doc__
    forward.__qualname__ = python.__qualname__
    return forward


def _fallback(traced: Traced, parameters: list[inspect.Parameter], runs: bool) -> str:
    """The statement that hands a call to the Python forward."""
    assumptions = traced.assumptions
    reasons = [f"not ({condition})" for condition in (*assumptions.about_arguments, *assumptions.about_module)]
    # fx's own tracer is shown the Python, which it can trace if it could before.
    reasons += [f"isinstance({p.name}, _fxguard_proxy)" for p in parameters if p.kind is not p.VAR_KEYWORD]
    args = [f"{p.name}, " for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    kwargs = [f"{p.name!r}: {p.name}" for p in parameters if p.kind is p.KEYWORD_ONLY]
    for name in (p.name for p in parameters if p.kind is p.VAR_KEYWORD):
        keywords = f"_fxguard_keywords({name}, {reads_variable(traced.function.__code__, name)})"
        reasons.append(keywords)
        kwargs.append(f"**{keywords}")
    test = " or ".join(reasons or ["False"]) if runs else "True"
    return f"if {test}: return _fxguard_python(self, ({''.join(args)}), {{{', '.join(kwargs)}}})"


class _ChildLookup(ast.NodeTransformer):
    """Takes children straight from their table. That saves a small ResNet about as much as its graphs cost it."""

    def __init__(self, module: nn.Module) -> None:
        is_stock = type(module).__getattr__ is nn.Module.__getattr__
        names = private.child_slots(module) if is_stock else ()
        self.children = {name for name in names if not hasattr(type(module), name) and name not in vars(module)}

    def visit(self, node: Any) -> Any:
        name, table = _attribute_of_self(node), f"self.{private.CHILDREN}"
        if name not in self.children:
            return self.generic_visit(node)
        lookup: Any = ast.parse(f"{table}[{name!r}] if {name!r} in {table} else {ast.unparse(node)}").body[0]
        _put_on_line(lookup, node.lineno)
        return lookup.value


def _attribute_of_self(node: ast.AST) -> str | None:
    match node:
        case ast.Attribute(ast.Name("self"), name):
            return name
        case ast.Call(ast.Name("getattr"), [ast.Name("self"), ast.Constant(str(name))]):
            return name
    return None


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
