"""Find the expression that builds a layer.

A model is built before fxguard sees it, so this reads the source. It starts where the module around the layer assigns
its child, and follows variables, helper functions and containers for as long as each step has one answer.
"""

from __future__ import annotations

import ast
import inspect
import sys
from collections.abc import Iterator, Sequence
from types import FunctionType
from typing import Any, NamedTuple

from torch import nn

from ..core.location import Location
from ..core.project import is_installed
from ..emit.names import original_class
from . import syntax
from .syntax import Expression, callee_name, dotted_name

_MOST_STEPS = 16  # helpers may call each other in a circle
_RETURN_THEIR_MODULE = frozenset({"to", "cuda", "cpu", "float", "double", "half", "bfloat16", "train", "eval"})
_TORCH = "torch."


class Builder(NamedTuple):
    expression: Expression
    is_exact: bool  # it is the call of the layer's own class, and not one that builds more


class _Step(NamedTuple):
    """One level of a module's path."""

    name: str
    module: nn.Module


def find(model: nn.Module, path: str, origin: Location | None, in_project: bool = False) -> Builder | None:
    """`origin` is where the model as a whole comes from. With `in_project`, no installed library is looked into."""
    steps = [_Step("", model)]
    for name in filter(None, path.split(".")):
        child = getattr(steps[-1].module, name, None)
        if not isinstance(child, nn.Module):  # the model adds it while it runs
            return None
        steps.append(_Step(name, child))
    for depth in reversed(range(len(steps) - 1)):
        search = _Search(original_class(steps[depth].module), in_project)
        if found := search.in_class(steps[depth:]):
            return found
    search, start = _Search(nn.Module, in_project), _model_at(origin)
    return search.follow(start, steps) if start and search.may_read(start.file.path) else None


def _model_at(origin: Location | None) -> Expression | None:
    """What a factory returns, a call of fxguard is given, or a variable is set to."""
    file = syntax.read(origin.file) if origin else None
    if origin is None or file is None:
        return None
    if function := file.function_at(origin.line):
        found = syntax.returned(function)
    elif call := file.running_at(origin):
        found = getattr(call.node, "args", [])[:1]
    else:
        found = [node.value for node in file.tree.body if isinstance(node, ast.Assign) and node.lineno == origin.line]
    return Expression(file, found[0]) if len(found) == 1 else None


class _Search:
    """Within one class. `steps` always lead from the module that an expression gives down to the layer."""

    def __init__(self, owner: type, in_project: bool) -> None:
        self.owner, self.in_project = owner, in_project
        self.steps_left = _MOST_STEPS

    def may_read(self, file: str) -> bool:
        return not (self.in_project and is_installed(file))

    def in_class(self, steps: Sequence[_Step]) -> Builder | None:
        for cls in (cls for cls in self.owner.__mro__ if not cls.__module__.startswith(_TORCH)):
            methods = list(filter(None, map(self._definition, vars(cls).values())))
            values = [value for file, method in methods for value in _assigned(file, method, f"self.{steps[1].name}")]
            if values:
                values = _those_that_may_build(values, steps[1].module)
                return self.follow(values[0], steps[1:]) if len(values) == 1 else None
            for file, method in methods:
                for call in filter(_is_super_init, syntax.own_nodes(method)):
                    if isinstance(steps[0].module, nn.Sequential) and (item := _item(call, steps[1].name)):
                        return self.follow(Expression(file, item), steps[1:])
            if found := _only_call_of(steps[-1].module, methods):  # as with `add_module`
                return found
        return None

    def follow(self, start: Expression, steps: Sequence[_Step]) -> Builder | None:
        file, node = start
        self.steps_left -= 1
        if not self.steps_left > 0:
            return None
        if inner := _unwrapped(start):
            return self.follow(inner, steps)
        if not isinstance(node, ast.Call):
            return None
        if callee_name(node) == _class_name(steps[0].module):
            if len(steps) == 1:
                return Builder(start, is_exact=True)
            if isinstance(steps[0].module, (nn.Sequential, nn.ModuleList, nn.ModuleDict)):
                if item := _item(node, steps[1].name):
                    return self.follow(Expression(file, item), steps[1:]) or Builder(start, is_exact=False)
                is_filled_here = file.scope_around(node.lineno) is not file.tree
                scope = file.scope_around(node.lineno) if is_filled_here else node
                return _only_call_of(steps[-1].module, [(file, scope)]) or Builder(start, is_exact=False)
        elif helper := self._helper(start):
            results = [Expression(helper[0], result) for result in syntax.returned(helper[1])]
            found = self.follow(results[0], steps) if len(results) == 1 else None
            if found and found.is_exact:
                return found
        return Builder(start, is_exact=False)

    def _helper(self, call: Expression) -> tuple[syntax.File, syntax.Function] | None:
        assert isinstance(call.node, ast.Call)
        first, *rest = dotted_name(call.node.func).split(".")
        for node in call.file.tree.body:
            if isinstance(node, ast.FunctionDef) and node.name == first and not rest:
                return call.file, node
        value: Any = self.owner if first == "self" else _globals_of(call.file.path).get(first)
        for name in rest:
            value = inspect.getattr_static(value, name, None)
        return self._definition(value)

    def _definition(self, value: Any) -> tuple[syntax.File, syntax.Function] | None:
        function = value.__func__ if isinstance(value, (staticmethod, classmethod)) else value
        if type(function) is not FunctionType or str(function.__module__).startswith(_TORCH):
            return None
        code = getattr(inspect.unwrap(function), "__code__", function.__code__)
        file = syntax.read(code.co_filename) if self.may_read(code.co_filename) else None
        node = file.function_at(code.co_firstlineno) if file else None
        return (file, node) if file and node else None


def _unwrapped(expression: Expression) -> Expression | None:
    """The expression that gives the same module, where this one only passes it on."""
    file, node = expression
    if isinstance(node, ast.Tuple) and node.elts:  # a model and its example
        return Expression(file, node.elts[0])
    if isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute) and node.func.attr in _RETURN_THEIR_MODULE:
        return Expression(file, node.func.value)
    if not isinstance(node, ast.Name):
        return None
    scope = file.scope_around(node.lineno)
    if any(isinstance(inner, ast.arg) and inner.arg == node.id for inner in syntax.own_nodes(scope)):
        return None
    earlier = [value for value in _assigned(file, scope, node.id) if syntax.last_line(value.node) < node.lineno]
    if earlier and scope is file.tree:  # a script runs from top to bottom, where a function may choose
        return earlier[-1]
    values = earlier or list(_assigned(file, file.tree, node.id))
    return values[0] if len(values) == 1 else None


def _assigned(file: syntax.File, scope: ast.AST, name: str) -> Iterator[Expression]:
    for node in syntax.own_nodes(scope):
        if isinstance(node, (ast.Assign, ast.AnnAssign)) and node.value:
            for target in node.targets if isinstance(node, ast.Assign) else [node.target]:
                pairs = [(target, node.value)]
                if isinstance(target, ast.Tuple) and isinstance(node.value, ast.Tuple):
                    pairs = list(zip(target.elts, node.value.elts, strict=False))
                yield from (Expression(file, value) for each, value in pairs if dotted_name(each) == name)


def _those_that_may_build(values: list[Expression], module: nn.Module) -> list[Expression]:
    """Of the values that one attribute is given in several branches."""
    values = [Expression(file, arm) for file, node in values for arm in _arms(node)]
    named = [value for value in values if callee_name(value.node) == _class_name(module)]
    return named or [value for value in values if not isinstance(value.node, ast.Constant)]


def _arms(node: ast.expr) -> list[ast.expr]:
    return [*_arms(node.body), *_arms(node.orelse)] if isinstance(node, ast.IfExp) else [node]


def _item(container: ast.AST, name: str) -> ast.expr | None:
    """The argument of a container's constructor that becomes its child of this name."""
    items: list[ast.expr] = getattr(container, "args", [])
    if len(items) == 1:
        whole = items[0].value if isinstance(items[0], ast.Starred) else items[0]
        if isinstance(whole, (ast.ListComp, ast.GeneratorExp)):
            return whole.elt
        if isinstance(whole, ast.Dict):
            entries = zip(whole.keys, whole.values, strict=True)
            return next((value for key, value in entries if isinstance(key, ast.Constant) and key.value == name), None)
        if isinstance(whole, (ast.List, ast.Tuple)):
            items = whole.elts
        elif callee_name(container) == "ModuleList":
            return None
    if not name.isdecimal() or any(isinstance(item, ast.Starred) for item in items[: int(name) + 1]):
        return None
    return items[int(name)] if int(name) < len(items) else None


def _only_call_of(layer: nn.Module, scopes: Sequence[tuple[syntax.File, ast.AST]]) -> Builder | None:
    calls = [
        Expression(file, node)
        for file, scope in scopes
        for node in ast.walk(scope)
        if isinstance(node, ast.Call) and callee_name(node) == _class_name(layer)
    ]
    return Builder(calls[0], is_exact=True) if len(calls) == 1 else None


def _is_super_init(node: ast.AST) -> bool:
    return isinstance(node, ast.Call) and callee_name(node) == "__init__"


def _class_name(module: nn.Module) -> str:
    return original_class(module).__name__


def _globals_of(file: str) -> dict[str, Any]:
    spaces = (getattr(module, "__dict__", {}) for module in list(sys.modules.values()))
    return next((space for space in spaces if space.get("__file__") == file), {})
