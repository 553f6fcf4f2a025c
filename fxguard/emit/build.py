"""Make a module's graph, with a node for each of its repairs. The module itself is left alone."""

from __future__ import annotations

import copy
import hashlib
from dataclasses import dataclass
from types import FunctionType
from typing import Any

from torch import fx, nn

from ..core import private
from ..errors import describe
from .hooks import NodeTarget, op_name
from .names import ARGUMENTS, DELIVERED, SELF, SOURCE, STAYS_PYTHON, original_class
from .nodes import ByReference, python_forward
from .patch import repairs_in
from .plain import added_names, is_emitted
from .rewrite import rewrite_graph
from .trace.forward import compile_forward
from .trace.scan import Untraceable
from .trace.traced import Traced, from_graph
from .trace.tracer import trace


@dataclass(frozen=True)
class Meta:
    """What other passes have noted on a GraphModule and its nodes. A copy, or the repaired module, keeps it."""

    of_module: dict[str, Any] | None  # None if the name is the model's own
    of_nodes: dict[str, dict[str, Any]]

    @staticmethod
    def of(module: fx.GraphModule) -> Meta:
        is_fxs = not is_emitted(module) or "meta" in added_names(module)
        nodes = {node.name: node.meta for node in private.graph_of(module).nodes}
        return Meta(module.meta if is_fxs else None, nodes)


@dataclass(frozen=True)
class Built:
    graph: fx.Graph
    code: str | None  # None if the graph is to be the module's only forward
    traced: Traced | None = None  # None for one call of the Python forward
    forward: FunctionType | None = None
    delivered: str = ""  # the digest of the one graph that may run in place of the Python


def build(module: nn.Module, deliver: bool = False) -> Built:
    """Unless it is to `deliver` a new graph, the forward runs the graph only if it is the one that was delivered.

    Raises Untraceable.
    """
    try:
        traced = _unrepaired(module)
        rewrite_graph(traced, module)
        if hasattr(original_class(module), SOURCE):
            return Built(traced.graph, None, traced)
        _list_deeper_repairs(traced.graph, module)
        code = traced.graph.python_code("self")
        digest = _digest(code.src)
        delivered = digest if deliver else vars(module).get(DELIVERED, "")
        forward = compile_forward(traced, code, module, runs=digest == delivered)
        return Built(traced.graph, code.src, traced, forward, delivered)
    except Untraceable:
        raise
    except Exception as error:  # the Python forward is always right
        raise Untraceable(f"gives a graph that fx cannot compile ({describe(error)})") from error


def _digest(code: str) -> str:
    statements = [line for line in code.splitlines() if not line.lstrip().startswith("#")]
    return hashlib.sha256("\n".join(statements).encode()).hexdigest()


def _unrepaired(module: nn.Module) -> Traced:
    cls: Any = original_class(module)
    source = getattr(cls, SOURCE, None)
    if source is not None and source.graph is not None:
        graph = copy.deepcopy(source.graph)
        for node in graph.nodes:
            if isinstance(node.target, NodeTarget):  # it may keep state
                node.target = copy.deepcopy(node.target)
        return from_graph(graph, source.code, cls.forward)
    if STAYS_PYTHON in vars(module):
        raise Untraceable(vars(module)[STAYS_PYTHON])
    if isinstance(module, nn.modules.lazy.LazyModuleMixin):
        raise Untraceable("is that of a lazy module, which changes its class when it first runs")
    return trace(module, vars(module).get(ARGUMENTS, {}))


def build_python(module: nn.Module) -> Built:
    """One node, which calls the Python forward."""
    graph = fx.Graph()
    args, kwargs = graph.placeholder("*args"), graph.placeholder("**kwargs")
    own = graph.create_node("get_attr", SELF, name="module")
    graph.output(graph.call_function(ByReference(python_forward), (own, args, kwargs)))
    _list_deeper_repairs(graph, module, with_own=True)
    return Built(graph, graph.python_code("self").src)


def _list_deeper_repairs(graph: fx.Graph, module: nn.Module, with_own: bool = False) -> None:
    """Start the graph's code with a comment for each repair at or below the module that is not one of its nodes."""
    shown = {id(r) for node in graph.nodes if isinstance(node.target, NodeTarget) for r in node.target.repairs}
    comments = [
        f"# fxguard: {op_name(repair)} in {path or 'self'!r}\n"
        for path, inner in module.named_modules()
        for repair in repairs_in(inner)
        if id(repair) not in shown and (with_own or not (inner is module and repair.only_changes_result))
    ]
    if comments:
        graph.on_generate_code(lambda _: lambda body: [*dict.fromkeys(comments), *body])
