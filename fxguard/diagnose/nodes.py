"""Tie a diagnosis to the nodes of the model's graphs: which node each site is, and what is known of each node."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from inspect import CO_VARKEYWORDS
from typing import Any

from torch import fx, nn

from ..contract.faults import Fault
from ..core import private
from ..core.location import Location
from ..core.models import ModelGroup, roots_of
from ..emit.build import build
from ..emit.emit import Graphs, emit, on_the_way
from ..emit.layers import RepairedLayer, is_stock
from ..emit.names import TRACED
from ..emit.nodes import python_forward
from ..emit.plain import is_emitted
from ..emit.trace.scan import Untraceable
from ..emit.trace.traced import Traced, nodes_by_line
from ..repair import Site
from ..sizes import SizeSet, union
from .propagate import passed_arguments, propagate_shapes
from .rounds import Diagnosis

META_KEY = "fxguard"
_MOST_NOTES = 8
_FREEING = re.compile(r";  (\w+ = )+None$")  # how fx ends a line that uses a value for the last time


@dataclass(frozen=True)
class NodeFacts:
    """What `node.meta["fxguard"]` holds."""

    #: A tuple for a tensor, a list or dict for a container of tensors, and otherwise None. A length that follows an
    #: axis is a formula such as "2*batch", or None if no formula is known.
    shape: Any
    failing: SizeSet  # the batch sizes at which the original node fails


def with_graphs(diagnosis: Diagnosis) -> Diagnosis:
    """Settle the graphs on the way to every fault, for the arguments that the example gives them, and their shapes."""
    model, graphs = diagnosis.job.model, _to_every_fault(diagnosis)
    runners = [swept.runner for swept in diagnosis.rounds[-1].sweeps]
    modules = {path: model.get_submodule(path) for path in on_the_way(model, graphs.also)}
    paths = [path for path, module in modules.items() if _may_have_a_graph(model, path) and _has_options(module)]
    graphs = replace(graphs, arguments=passed_arguments(runners, paths))
    traced = [path for path, module in emit(model, diagnosis.delivered, graphs).named_modules() if _traced(module)]
    return replace(diagnosis, graphs=graphs, shapes=propagate_shapes(runners, traced, graphs.arguments))


def _may_have_a_graph(model: nn.Module, path: str) -> bool:
    module = model.get_submodule(path)
    return path in roots_of(model) or not (is_stock(module) or isinstance(module, ModelGroup))


def _to_every_fault(diagnosis: Diagnosis) -> Graphs:
    return Graphs(also={claim.fault.site.module for claim in diagnosis.claims})


def _has_options(module: nn.Module) -> bool:
    """Whether the forward takes more than one input."""
    code = getattr(module.forward, "__code__", None)
    return code is not None and code.co_argcount + code.co_kwonlyargcount + bool(code.co_flags & CO_VARKEYWORDS) > 2


class Nodes:
    """The graphs of a diagnosed model. `patched` is that model as emitted, or None if only findings are wanted."""

    def __init__(self, diagnosis: Diagnosis, patched: nn.Module | None) -> None:
        self.diagnosis, self.patched = diagnosis, patched

    @cached_property
    def unrepaired(self) -> nn.Module:
        model = self.diagnosis.job.model
        graphs = self.diagnosis.graphs or _to_every_fault(self.diagnosis)
        return model if private.is_scripted(model) else emit(model, [], graphs)

    @cached_property
    def modules(self) -> dict[str, nn.Module]:
        model = self.unrepaired if self.patched is None else self.patched
        return dict(model.named_modules(remove_duplicate=False))

    def name(self, fault: Fault) -> str | None:
        place = self._place(fault)
        return place[1].name if place else None

    def changed_lines(self, fault: Fault) -> tuple[str, str]:
        """Return the code of the fault's node, before and after the repair."""
        place = self._place(fault)
        if place is None:
            return "", ""
        path, node = place
        after = _lines(self.modules[path], {f"{node.name}_module", node.name})
        before = _lines(self.unrepaired.get_submodule(path), {node.name})
        return (before, after) if before != after else ("", "")

    def annotate(self, root: nn.Module) -> None:
        """Give each node of each graph its `NodeFacts`. `root` is the patched model with any parallel wrapper."""
        assert self.patched is not None
        graphs = {path: module for path, module in self.patched.named_modules() if is_emitted(module)}
        shapes = self.diagnosis.shapes
        failing: dict[fx.Node, SizeSet] = {}
        for claim in self.diagnosis.claims:
            if claim.fault.warning:
                continue
            for _, node in self._nodes_around(claim.fault):
                failing[node] = claim.sizes | failing.get(node, ())
        for path, module in graphs.items():
            for node in private.graph_of(module).nodes:
                node.meta[META_KEY] = NodeFacts(shapes.get(path, {}).get(node.name), failing.get(node, SizeSet()))
        if root is not self.patched and is_emitted(root):
            anywhere = union(failing.values())
            for node in private.graph_of(root).nodes:
                node.meta[META_KEY] = NodeFacts(None, anywhere if node.op.startswith("call") else SizeSet())

    def notes(self) -> list[str]:
        """Return why each forward on the way to a fault stays Python."""
        assert self.patched is not None
        notes: dict[str, None] = {}
        for path in on_the_way(self.patched, _to_every_fault(self.diagnosis).also):
            module = self.modules[path]
            if not _traced(module) and _may_have_a_graph(self.patched, path):
                try:
                    build(module)
                except Untraceable as why:
                    where = f" ({Location(why.file, why.line)})" if why.file else ""
                    notes[f"{type(module).__name__}.forward stays Python: it {why}{where}."] = None
        more = [f"So do {len(notes) - _MOST_NOTES} more forwards."] if len(notes) > _MOST_NOTES else []
        return [*list(notes)[:_MOST_NOTES], *more]

    def _place(self, fault: Fault) -> tuple[str, fx.Node] | None:
        """Return the node that makes the faulty call or calls the stock layer which does, with its graph's path."""
        for path, node in self._nodes_around(fault):
            if not _traced(self.modules[path]):
                return None
            callee = _module_called(self.modules[path], node)
            is_leaf = callee is not None and (is_stock(callee) or isinstance(node.target, RepairedLayer))
            return (path, node) if path == fault.site.module or is_leaf else None
        return None

    def _nodes_around(self, fault: Fault) -> Iterator[tuple[str, fx.Node]]:
        """Yield the nodes during which the faulty call is made, innermost first, each with the path of its graph.

        Where several nodes lead to its site, the count of earlier calls there tells which, if a run has failed.
        """
        calls = [failure.call for failure in fault.explains if failure.call and failure.call.site == fault.site]
        counts = [call.occurrence for call in calls]
        for path, nodes in self._nodes_by_level(fault.site):
            if nodes:
                yield from ((path, node) for node in [nodes[count % len(nodes)] for count in counts] or nodes)
                counts = [count // len(nodes) for count in counts]

    def _nodes_by_level(self, site: Site) -> Iterator[tuple[str, list[fx.Node]]]:
        inner, path = self.modules.get(site.module), site.module
        if inner is None:
            return
        yield path, _own_nodes(inner, site)
        while path:
            path = path.rpartition(".")[0]
            outer = self.modules[path]
            nodes = private.graph_of(outer).nodes if is_emitted(outer) else ()
            callees = {node: _module_called(outer, node) for node in nodes}
            yield path, [node for node, callee in callees.items() if callee is not None and inner in callee.modules()]


def _traced(module: nn.Module) -> Traced | None:
    return getattr(type(module), TRACED, None)


def _own_nodes(module: nn.Module, site: Site) -> list[fx.Node]:
    if traced := _traced(module):
        return traced.nodes_at(site)[0]
    return private.graph_of(module).find_nodes(op="call_function", target=python_forward) if is_emitted(module) else []


def _module_called(module: nn.Module, node: fx.Node) -> nn.Module | None:
    """Return the module that a node calls, or calls a method of, or hands to a function as its first argument."""
    first = node.args[0] if node.args else None
    if node.op == "call_module":
        return module.get_submodule(str(node.target))
    if not node.op.startswith("call") or not isinstance(first, fx.Node) or first.op != "get_attr":
        return None
    if not _traced(module):
        return module
    return dict(module.named_modules(remove_duplicate=False)).get(str(first.target))


def _lines(module: nn.Module, names: set[str]) -> str:
    if not isinstance(module, fx.GraphModule):
        return ""
    code = private.code_of(module)
    numbers = [number for number, node in nodes_by_line(private.graph_of(module), code).items() if node.name in names]
    return "\n".join(_FREEING.sub("", code.split("\n")[number - 1].strip()) for number in numbers)
