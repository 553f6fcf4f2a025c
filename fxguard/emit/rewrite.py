"""The installer for graphs: turn the nodes at a plan's sites into repairs. They keep their names and their `meta`."""

from __future__ import annotations

from collections.abc import Sequence
from types import FunctionType
from typing import Any

from torch import fx, nn

from ..repair import Repair, Site
from .hooks import OnResult, RepairedCall, RoutedRepair
from .layers import RepairedLayer, layer_repairs
from .names import SELF
from .nodes import callee_of
from .patch import repaired_methods
from .trace.scan import Untraceable
from .trace.traced import Traced


def rewrite_graph(traced: Traced, module: nn.Module) -> None:
    """Make a node of each repair that the module has, and of each that its layers have.

    Raises Untraceable if one cannot be a node.
    """
    at_nodes: dict[fx.Node, list[RoutedRepair]] = {}
    on_output: list[Repair] = []
    for method in repaired_methods(module):
        for steps, repair in method.edits:
            site = Site("", method.name, steps)
            if site == Site("") and repair.only_changes_result:
                on_output.append(repair)
            elif site == Site("") or site in traced.inlined:
                raise Untraceable(f"has a repair around the whole of `{method.name}`, or of a method that it calls")
            else:
                nodes, deeper = traced.nodes_at(site)
                for node in nodes:
                    at_nodes.setdefault(node, []).append((deeper, repair))
    for node, edits in at_nodes.items():
        rewrite_call(node, edits, module)
    for repair in on_output:
        traced.nodes.setdefault(Site(""), []).append(_rewrite_output(traced.graph, repair, module))
    _rewrite_layers(traced.graph, module)


def rewrite_call(node: fx.Node, edits: Sequence[RoutedRepair], module: nn.Module | None) -> None:
    """`module` makes the call. It is None in a graph of Dynamo's, which may span many."""
    if node.op == "call_module":
        raise Untraceable(f"has a repair around its call of {node.target!r}")
    callee = callee_of(node)
    _retarget(node, callee, edits, module)
    hook: Any = node.target.hook  # type: ignore[union-attr]
    if isinstance(callee, FunctionType) and hook.helpers and not hook.reaches_a_helper(callee):
        raise Untraceable(f"no longer calls {hook.helpers[0]}")


def _retarget(node: fx.Node, callee: Any, edits: Sequence[RoutedRepair], module: nn.Module | None) -> None:
    takes_module = module is not None and any(repair.uses_module for _, repair in edits)
    target = RepairedCall(callee, edits, module if takes_module else None, takes_module)
    _become_call(node, target, SELF if takes_module else None)


def _rewrite_output(graph: fx.Graph, repair: Repair, module: nn.Module) -> fx.Node:
    output = graph.output_node()
    with graph.inserting_before(output):
        inputs = graph.find_nodes(op="placeholder")
        node = graph.create_node("call_method", "result", (output.args[0], *inputs), name="repaired_output")
    output.args = (node,)
    _retarget(node, None, [((), OnResult(repair))], module)
    return node


def _rewrite_layers(graph: fx.Graph, module: nn.Module) -> None:
    for node in graph.find_nodes(op="call_module"):
        path = str(node.target)
        if repairs := layer_repairs(module.get_submodule(path)):
            _become_call(node, RepairedLayer(repairs), path)


def _become_call(node: fx.Node, target: Any, first: str | None) -> None:
    """`first` is the path of a module that goes before the node's arguments."""
    if first is not None:
        with node.graph.inserting_before(node):
            attribute = node.graph.create_node("get_attr", first, name=f"{node.name}_module")
        node.args = (attribute, *node.args)
    node.meta.pop("is_wrapped", None)  # fx would register the old target's name
    node.op, node.target = "call_function", target
