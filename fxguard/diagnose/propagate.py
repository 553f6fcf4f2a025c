"""Run the example with some modules' forwards watched, to learn what their graphs need and what they compute."""

from __future__ import annotations

import contextlib
import functools
import inspect
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import replace
from typing import Any

import sympy
import torch
from torch import fx, nn

from ..contract.points import Points
from ..contract.records import Case
from ..core import private, tree
from ..core.clock import OutOfTime
from ..emit.build import build
from ..emit.names import ARGUMENTS, SELF
from ..emit.trace.scan import Untraceable
from ..emit.trace.traced import Arguments
from ..errors import UsageError
from ..grid import BATCH_AXIS, Axis, Grid, Lengths
from ..isolate import machine
from ..record.program import Program
from ..record.recorder import NeedsData
from ..record.step import ForwardOnly, take_step
from ..record.symbolic import run_symbolic
from ..repair import Function
from ..sizes import SizeSet
from ..sweep.runner import Runner

#: By a module's path, and then by the name of a node in its graph. `NodeFacts` says how a shape is written.
Shapes = dict[str, dict[str, Any]]
#: Gives what is to run in place of the forward of the module at a path, in one run's copy of the model.
Replacer = Callable[[str, nn.Module], Function]


def passed_arguments(runners: Iterable[Runner], paths: Collection[str]) -> dict[str, Arguments]:
    """Return what each of these modules is first called with, which is what its graph is traced for."""
    found: dict[str, Arguments] = {}

    def noting(path: str, module: nn.Module) -> Function:
        def forward(python: Function, /, *args: Any, **kwargs: Any) -> Any:
            found.setdefault(path, _arguments(_bound(python, args, kwargs)))
            return python(*args, **kwargs)

        return functools.partial(forward, module.forward)

    for runner in runners:
        if waiting := [path for path in paths if path not in found]:
            program = _watching(runner, waiting, noting)
            if not _ran_symbolically(runner, program):
                _run_for_real(program, _example_size(runner))
    return found


def propagate_shapes(runners: Iterable[Runner], paths: Collection[str], arguments: Mapping[str, Arguments]) -> Shapes:
    """Interpret each module's graph in place of its forward. A node that no run reaches in time has no shape."""
    found: Shapes = {}
    for runner in runners:
        waiting = [path for path in paths if path not in found]
        if waiting and runner.clock.left > 0:
            found.update(_shapes_in_one_mode(runner, waiting, arguments))
    return found


def _shapes_in_one_mode(runner: Runner, paths: list[str], arguments: Mapping[str, Arguments]) -> Shapes:
    def interpreting_into(shapes: Shapes) -> Program:
        return _watching(runner, paths, functools.partial(_interpreting, arguments, shapes))

    symbolic: Shapes = {}
    if _ran_symbolically(runner, interpreting_into(symbolic)):
        return symbolic
    size = _example_size(runner)
    sizes, first, second = (size, runner.policy.second_size(size)), Shapes(), Shapes()
    _run_for_real(interpreting_into(first), sizes[0])
    _run_for_real(interpreting_into(second), sizes[1])
    shapes = _merged(first, second, functools.partial(_multiple_of, BATCH_AXIS, sizes))
    axis_layout = runner.program.example.axis_layout
    if axis_layout is None:
        return shapes
    for axis, length in axis_layout.lengths.items():
        longer = Shapes()
        with contextlib.suppress(UsageError):  # an example function need not make a length that was not asked for
            _run_for_real(interpreting_into(longer), size, tuple({**axis_layout.lengths, axis: 2 * length}.items()))
        along = _merged(first, longer, functools.partial(_multiple_of, axis, (length, 2 * length)))
        shapes = _merged(shapes, along, _following_one)
    return shapes


def _watching(runner: Runner, paths: list[str], replacer: Replacer) -> Program:
    def prepare(model: nn.Module) -> None:
        forwards = {module: replacer(path, module) for path, module in model.named_modules() if path in paths}
        for module, forward in forwards.items():
            vars(module)["forward"] = forward

    return replace(runner.program, prepare=prepare)


def _example_size(runner: Runner) -> int:
    return runner.reference.size if runner.has_reference else runner.program.example.size


def _ran_symbolically(runner: Runner, program: Program) -> bool:
    """Make a symbolic run. Returns whether it got through with formulas that hold for more than one point."""
    size, layout, earlier = _example_size(runner), program.example.axis_layout, runner.at_example_lengths()
    has_formulas = program.example.can_be_symbolic and (layout is None or layout.regular)
    if size == 1 or not has_formulas or any(trace.needs_data for trace in earlier):
        return False
    among = Points.of_sizes([size, 2 * size])
    if layout:
        examples = {BATCH_AXIS: size, **layout.lengths}
        among = Points.all_of(Grid(tuple(Axis(name, SizeSet([n, 2 * n]), n) for name, n in examples.items())))
    try:
        proof = run_symbolic(program, Case(size), among, earlier, runner.kernels.stand_in, watches_extensions=False)
    except (NeedsData, OutOfTime, machine.OwnError):
        return False
    # On a grid, twice the lengths may well take another path. Twice the batch should not.
    holds_elsewhere = not proof.pins_an_axis if layout else len(proof.points) > 1
    return proof.trace.error is None and holds_elsewhere


def _run_for_real(program: Program, size: int, lengths: Lengths = ()) -> None:
    case = Case(size, lengths=lengths)
    program.announce(size, lengths)
    with contextlib.suppress(machine.OutOfMemory, machine.OwnError):  # no verdict rests on this run
        program.execute(case, lambda model, inputs, _: take_step(model, inputs, case, ForwardOnly()).error)


def _bound(forward: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """Return each parameter's value, with no entry for an empty `**kwargs`."""
    bound = inspect.signature(forward).bind(*args, **kwargs)
    return dict(bound.arguments)


def _arguments(bound: dict[str, Any]) -> Arguments:
    return {name: value if value is None or type(value) is bool else ... for name, value in bound.items()}


def _interpreting(arguments: Mapping[str, Arguments], shapes: Shapes, path: str, module: nn.Module) -> Function:
    python = module.forward
    vars(module)[ARGUMENTS] = arguments.get(path, {})
    try:
        graph = build(module).graph
    except Untraceable:
        return python

    def forward(*args: Any, **kwargs: Any) -> Any:
        bound = _bound(python, args, kwargs)
        if path in shapes or (path in arguments and _arguments(bound) != arguments[path]):
            return python(*args, **kwargs)
        inputs = [bound.get(str(node.target), *node.args) for node in graph.find_nodes(op="placeholder")]
        return _Interpreter(module, graph, shapes.setdefault(path, {})).run(*inputs, enable_io_processing=False)

    return forward


class _Interpreter(fx.Interpreter):
    def __init__(self, module: nn.Module, graph: fx.Graph, shapes: dict[str, Any]) -> None:
        super().__init__(module, graph=graph)
        self.shapes, self.extra_traceback = shapes, False

    def fetch_attr(self, target: str) -> Any:
        return self.module if target == SELF else super().fetch_attr(target)

    def fetch_args_kwargs_from_env(self, node: fx.Node) -> Any:
        """Return a node's arguments with plain lists and dicts, as the graph's code makes them."""
        return _plain(super().fetch_args_kwargs_from_env(node))

    def call_function(self, target: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if target is len and isinstance(args[0], torch.Tensor):  # the built-in would pin a symbolic batch
            return args[0].shape[0]
        return super().call_function(target, args, kwargs)

    def run_node(self, node: fx.Node) -> Any:
        result = super().run_node(node)
        self.shapes[node.name] = _shape(result)
        return result


def _plain(value: Any) -> Any:
    if isinstance(value, fx.immutable_collections.immutable_list):
        return list(map(_plain, value))
    if isinstance(value, fx.immutable_collections.immutable_dict):
        return {key: _plain(item) for key, item in value.items()}
    return tuple(map(_plain, value)) if type(value) is tuple else value


def _shape(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return None if value.is_nested or nn.parameter.is_lazy(value) else tuple(map(_length, value.shape))
    if not tree.tensors(value):
        return None
    shapes = {key: _shape(item) for key, item in tree.children(value) or ()}
    return list(shapes.values()) if isinstance(value, (tuple, list)) else shapes


def _length(length: Any) -> int | str | None:
    if not isinstance(length, torch.SymInt):
        return length
    formula, hint = private.expression(length)
    if hint is None or not formula.free_symbols:
        return None if hint is None else int(hint)
    names = private.axis_names(length)
    if not formula.free_symbols <= names.keys():
        return None
    return str(formula.xreplace({theirs: _named(names[theirs]) for theirs in formula.free_symbols}))


def _named(axis: str) -> Any:
    return sympy.Symbol(axis, integer=True, positive=True)


def _merged(first: Any, second: Any, merge: Callable[[Any, Any], Any]) -> Any:
    """Return one set of shapes, one shape or one length, from two. `merge` is given the lengths that differ."""
    if first == second:
        return first
    if isinstance(first, dict) and isinstance(second, dict):
        return {key: _merged(item, second.get(key, item), merge) for key, item in first.items()}
    if isinstance(first, (tuple, list)) and type(first) is type(second) and len(first) == len(second):
        return type(first)(_merged(a, b, merge) for a, b in zip(first, second, strict=True))
    return merge(first, second) if isinstance(first, (int, str)) and isinstance(second, (int, str)) else None


def _multiple_of(axis: str, sizes: tuple[int, int], first: Any, second: Any) -> str | None:
    is_multiple = first % sizes[0] == 0 and first * sizes[1] == second * sizes[0]
    return str(first // sizes[0] * _named(axis)) if is_multiple else None


def _following_one(first: int | str, second: int | str) -> str | None:
    """Return the one of two lengths that is a formula, or None if both are.

    A length that follows two axes has no formula that so few runs could show.
    """
    formulas = [length for length in (first, second) if isinstance(length, str)]
    return formulas[0] if len(formulas) == 1 else None
