"""A module's graph, with what it takes for granted and where in the Python code each node comes from."""

from __future__ import annotations

import re
from dataclasses import dataclass, field
from types import FunctionType
from typing import Any

from torch import fx

from ...repair import CallStep, Site
from ..calls import lines_of_calls
from .assumptions import Assumptions

#: For each parameter of a forward, what it is passed if that is None, True or False. Any other value is `...`.
Arguments = dict[str, Any]

_ASSIGNED = re.compile(r"(?:^|;)\s*(\w+)(?: ?: [^=]+)? = ")


@dataclass
class Traced:
    graph: fx.Graph
    function: Any = None  # the forward; None for a graph that fx made, or that a user has edited
    assumptions: Assumptions = field(default_factory=Assumptions)
    nodes: dict[Site, list[fx.Node]] = field(default_factory=dict)  # a site in a loop has several
    inlined: set[Site] = field(default_factory=set)  # the methods, and the calls of them, that have no node
    lines: dict[str, int] = field(default_factory=dict)  # by each node's name, its line in the forward's file

    def nodes_at(self, site: Site) -> tuple[list[fx.Node], tuple[CallStep, ...]]:
        """The nodes that make the call at a site of this module, and the site's steps that lie inside their callee."""
        for count in range(len(site.steps), 0, -1):
            if nodes := self.nodes.get(Site("", site.method, site.steps[:count])):
                return nodes, site.steps[count:]
        return self.nodes.get(Site("", site.method), []) if not site.steps else [], ()


def nodes_by_line(graph: fx.Graph, source: str) -> dict[int, fx.Node]:
    """The node that each line of fx's code for the graph computes."""
    waiting = {node.name: node for node in graph.nodes if node.op != "placeholder"}
    found = {}
    for number, text in enumerate(source.split("\n"), start=1):
        if name := next((name for name in _ASSIGNED.findall(text) if name in waiting), None):
            found[number] = waiting.pop(name)
    return found


def from_graph(graph: fx.Graph, source: str, forward: FunctionType) -> Traced:
    """For a graph that is there already. Sites are then in `forward`, which is compiled from the graph's `source`."""
    by_line = nodes_by_line(graph, source)
    steps = {CallStep("", "forward", None, line): line for line in by_line}
    steps.update({CallStep("", "forward", call): line for call, line in lines_of_calls(forward.__code__).items()})
    nodes = {Site("", "forward", (step,)): [by_line[line]] for step, line in steps.items() if line in by_line}
    return Traced(graph, nodes=nodes)
