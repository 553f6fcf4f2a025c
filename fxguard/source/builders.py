"""Find the expression that builds a layer.

A model is built before fxguard sees it, so this reads the source. It starts where the module around the layer assigns
its child, and follows variables, helper functions and containers for as long as each step has one answer.
"""

from __future__ import annotations

import ast
import inspect
import itertools
import sys
from collections.abc import Sequence
from types import FunctionType, ModuleType
from typing import Any, NamedTuple, cast

from torch import nn

from ..contract import syntax
from ..contract.syntax import Expression, callee_name, dotted_name
from ..contract.written import arms
from ..core.code import is_users_file
from ..core.location import Location
from ..core.models import ModelGroup
from ..emit.names import original_class

_MOST_STEPS = 16  # helpers may call each other in a circle
_RETURN_THEIR_MODULE = frozenset({"to", "cuda", "cpu", "float", "double", "half", "bfloat16", "train", "eval"})
_TORCH = "torch."
_CONTAINERS = (nn.Sequential, nn.ModuleList, nn.ModuleDict)
_MAKE_NO_LAYER = frozenset({"OrderedDict", "range", "len", "zip", "enumerate", "str", "int", "format", "min", "max"})
_DEEPEST = 5  # levels of a path that one assignment may spell out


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
    found, start = None, _model_at(origin)
    if isinstance(model, ModelGroup) and len(steps) > 1:
        steps = steps[1:]
        start = _member(start, steps[0].name) if start else None
    for depth in range(-1, len(steps) - 1):  # the model as a whole, and then the class of each module on the way
        search = _BuilderSearch(original_class(steps[depth].module) if depth >= 0 else nn.Module, in_project)
        if depth >= 0:
            found = search.in_class(steps[depth:]) or found
        elif start and search.may_read(start.file.path):
            found = search.follow(start, steps)
        if search.met_a_replacement:  # so what the classes further in have built is gone
            break
    return found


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


def _member(group: Expression, name: str) -> Expression | None:
    """Return one model's expression from the dict, list or tuple in which several are written out."""
    file, node = (_unwrapped(group) if isinstance(group.node, ast.Name) else None) or group
    members: dict[str, ast.expr] = {}
    if isinstance(node, ast.Dict):
        pairs = zip(node.keys, node.values, strict=True)
        members = {str(key.value): value for key, value in pairs if isinstance(key, ast.Constant)}
    elif isinstance(node, (ast.List, ast.Tuple)) and not any(isinstance(item, ast.Starred) for item in node.elts):
        members = {str(position): item for position, item in enumerate(node.elts)}
    return Expression(file, members[name]) if name in members else None


class _BuilderSearch:
    """Within one class. `steps` always lead from the module that an expression gives down to the layer."""

    def __init__(self, owner: type, in_project: bool) -> None:
        self.owner, self.in_project = owner, in_project
        self.steps_left = _MOST_STEPS
        self.met_a_replacement = False

    def may_read(self, file: str) -> bool:
        return not self.in_project or is_users_file(file)

    def in_class(self, steps: Sequence[_Step]) -> Builder | None:
        for cls in self.owner.__mro__:
            if cls.__module__.startswith(_TORCH):
                continue
            methods = list(filter(None, map(self._definition, vars(cls).values())))
            depth, values = _assigned_below("self", methods, steps)
            if values:
                self.met_a_replacement |= depth > 1
                values = _those_that_may_build(values, steps[depth].module)
                return self.follow(values[0], steps[depth:]) if len(values) == 1 else None
            for file, method in methods:
                for call in filter(_is_super_init, syntax.own_nodes(method)):
                    if found := self._in_container(Expression(file, cast(ast.Call, call)), "self", steps):
                        return found
        return None

    def follow(self, start: Expression, steps: Sequence[_Step]) -> Builder | None:
        file, node = start
        self.steps_left -= 1
        if self.steps_left <= 0:
            return None
        if isinstance(node, ast.Name):  # as in `model.fc = ...`
            depth, values = _assigned_below(node.id, [(file, file.scope_around(node.lineno))], steps)
            if values:
                self.met_a_replacement = True
                return self.follow(values[-1], steps[depth:])
        if inner := _unwrapped(start):
            return self.follow(inner, steps)
        if not isinstance(node, ast.Call):
            return None
        if callee_name(node) == _class_name(steps[0].module):
            if len(steps) == 1:
                return Builder(start, is_exact=True)
            if isinstance(steps[0].module, _CONTAINERS):
                return self._in_container(start, _name_given_to(start), steps) or Builder(start, is_exact=False)
        elif helper := self._helper(start):
            results = [Expression(helper[0], result) for result in syntax.returned(helper[1])]
            found = self.follow(results[0], steps) if len(results) == 1 else None
            if found and (found.is_exact or self.met_a_replacement):
                return found
        elif hasattr(nn, callee_name(node)):  # another module has since taken this one's place
            return None
        return Builder(start, is_exact=False)

    def _in_container(self, constructor: Expression, name: str, steps: Sequence[_Step]) -> Builder | None:
        """`name` is what the code around its constructor calls the container."""
        item = _item(constructor.node, steps[1].name) if isinstance(steps[0].module, _CONTAINERS) else None
        if item is not None:
            return self.follow(Expression(constructor.file, item), steps[1:])
        calls = _calls_that_fill(constructor, name)
        classes = set(map(_class_name, steps[0].module.modules()))
        names = list(map(callee_name, calls))
        is_plain = all(each in classes or each in _MAKE_NO_LAYER or hasattr(nn, each) for each in names)
        if not is_plain or names.count(_class_name(steps[-1].module)) != 1:
            return None
        return Builder(Expression(constructor.file, calls[names.index(_class_name(steps[-1].module))]), is_exact=True)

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


def _assigned(file: syntax.File, scope: ast.AST, name: str) -> list[Expression]:
    return [Expression(file, value) for target, value in syntax.assignments(scope) if target == name]


def _those_that_may_build(values: list[Expression], module: nn.Module) -> list[Expression]:
    """Of the values that one attribute is given in several branches."""
    values = [Expression(file, arm) for file, node in values for arm in arms(node)]
    named = [value for value in values if callee_name(value.node) == _class_name(module)]
    return named or [value for value in values if not isinstance(value.node, ast.Constant)]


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


def _calls_that_fill(constructor: Expression, name: str) -> list[ast.Call]:
    """Those in the statements that add to the container, or to a list that its constructor is given."""
    file, node = constructor
    arguments = [
        argument.value if isinstance(argument, ast.Starred) else argument for argument in getattr(node, "args", ())
    ]
    holders = {name, *map(dotted_name, arguments)} - {""}
    parts: list[ast.AST] = list(arguments)
    for statement in syntax.own_nodes(file.scope_around(node.lineno)):
        if isinstance(statement, ast.Call) and isinstance(statement.func, ast.Attribute):
            if dotted_name(statement.func.value) in holders:
                parts += statement.args
        elif isinstance(statement, ast.AugAssign) and dotted_name(statement.target) in holders:
            parts.append(statement.value)
    for holder in holders - {name}:
        parts += [value.node for value in _assigned(file, file.scope_around(node.lineno), holder)]
    return [inner for part in parts for inner in ast.walk(part) if isinstance(inner, ast.Call)]


def _name_given_to(value: Expression) -> str:
    pairs = syntax.assignments(value.file.scope_around(value.node.lineno))
    return next((target for target, node in pairs if node is value.node), "")


def _assigned_below(
    name: str, scopes: Sequence[tuple[syntax.File, ast.AST]], steps: Sequence[_Step]
) -> tuple[int, list[Expression]]:
    """The deepest part of the path that is assigned through this name, as by `name.head[2] = ...`, and its values."""
    spellings, found = {name}, (0, list[Expression]())
    for depth, (parent, step) in enumerate(itertools.pairwise(steps[: _DEEPEST + 1]), 1):
        endings = [f".{step.name}", f"[{step.name!r}]"]
        if step.name.isdecimal() and isinstance(parent.module, _CONTAINERS):
            endings = [f"[{step.name}]", f"[{int(step.name) - len(parent.module)}]"]
        spellings = {spelling + ending for spelling in spellings for ending in endings}
        values = [
            value for file, scope in scopes for each in sorted(spellings) for value in _assigned(file, scope, each)
        ]
        found = (depth, values) if values else found
    return found


def _is_super_init(node: ast.AST) -> bool:
    return isinstance(node, ast.Call) and callee_name(node) == "__init__"


def _class_name(module: nn.Module) -> str:
    return original_class(module).__name__


def _globals_of(file: str) -> dict[str, Any]:
    spaces = (vars(module) for module in list(sys.modules.values()) if type(module) is ModuleType)
    return next((space for space in spaces if space.get("__file__") == file), {})
