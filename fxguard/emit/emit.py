"""Build the patched model from the original and a plan of repairs."""

from __future__ import annotations

from torch import fx, nn

from ..repair import Plan
from .clone import clone
from .graph import drop_graph, give_graph
from .patch import install, repairs_in


def emit(model: nn.Module, plan: Plan) -> nn.Module:
    """A GraphModule that shares the model's weights, with one graph per traceable module on the way to a repair."""
    patched = clone(model)
    graphs = _drop_graphs(patched, plan)
    install(patched, plan)
    _give_graphs(patched, graphs | {id(patched)}, set(), shown=False)
    return patched


def emit_in_place(model: nn.Module, plan: Plan) -> None:
    """Repair the model itself. Only modules that were GraphModules already are given a new graph."""
    graphs = _drop_graphs(model, plan)
    try:
        install(model, plan)
    finally:
        for module in list(model.modules()):
            if id(module) in graphs:
                give_graph(module)


def _drop_graphs(model: nn.Module, plan: Plan) -> set[int]:
    """Turn the GraphModules on the way to a repair into plain modules, whose forward can take repairs."""
    paths = {".".join(site.module.split(".")[:n]) for site, _ in plan for n in range(site.module.count(".") + 2)}
    modules = [m for m in map(model.get_submodule, paths | {""}) if isinstance(m, fx.GraphModule)]
    for module in modules:
        drop_graph(module)
    return set(map(id, modules))


def _give_graphs(module: nn.Module, required: set[int], seen: set[int], shown: bool) -> None:
    """`shown` says that the parent has a graph, in which a repaired child should not look like a stock layer."""
    on_the_way = id(module) in required or any(map(repairs_in, module.modules()))
    if id(module) in seen or not on_the_way:
        return
    seen.add(id(module))
    needed = id(module) in required or (shown and bool(repairs_in(module)))
    # A lazy module changes its own class on its first call.
    if needed and id(module) not in required and isinstance(module, nn.modules.lazy.LazyModuleMixin):
        return
    traced = give_graph(module, only_if_traceable=not needed)
    for child in module.children():
        _give_graphs(child, required, seen, traced or (shown and isinstance(module, (nn.ModuleList, nn.ModuleDict))))
