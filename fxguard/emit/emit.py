"""Build the patched model from the original and a plan of repairs.

Every repair goes into the bytecode of its module's methods, so that it holds however they are called. Each forward
on the way to one is then traced if it can be, and there the graph runs instead, with a node for the repair.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace

from torch import fx, nn

from ..core import private
from ..core.models import ModelGroup, roots_of
from ..repair import Plan
from .build import Meta
from .clone import clone
from .copies import keep_in_copies
from .graph import give_graph, give_graph_if_traceable
from .layers import carries_repairs, is_stock
from .names import ARGUMENTS, STAYS_PYTHON
from .patch import install
from .plain import drop_graph, is_emitted
from .swaps import keep_repairs
from .trace.scan import gives_super_its_own_class
from .trace.traced import Arguments


@dataclass(frozen=True)
class Graphs:
    """Which graphs to make, beyond those on the way to a repair, and how. Modules go by their paths."""

    also: Collection[str] = ()
    arguments: Mapping[str, Arguments] = field(default_factory=dict)  # as each is called on the example
    obstacle: str = ""  # if set, every Python forward stays Python, for this reason
    keeps_root_class: bool = False  # with an obstacle, the root does not become a GraphModule either

    def moved(self, new_path: Callable[[str], str]) -> Graphs:
        arguments = {new_path(path): passed for path, passed in self.arguments.items()}
        return replace(self, also=list(map(new_path, self.also)), arguments=arguments)


def emit(model: nn.Module, plan: Plan, graphs: Graphs | None = None) -> nn.Module:
    """Return a GraphModule that has the repairs and shares the model's weights. In a group, each member becomes one."""
    graphs = graphs or Graphs()
    repaired = [path for path, module in model.named_modules() if carries_repairs(module) or is_emitted(module)]
    paths = on_the_way(model, [*repaired, *(site.module for site, _ in plan), *graphs.also])
    metas, roots = _metas(model, paths), roots_of(model)
    patched = clone(model)
    _install(patched, plan, metas)
    for path in reversed(paths):
        module = patched.get_submodule(path)
        if isinstance(module, ModelGroup):
            continue
        if path in graphs.arguments:
            vars(module)[ARGUMENTS] = graphs.arguments[path]
        if graphs.obstacle and (path in roots or not is_stock(module)):
            vars(module)[STAYS_PYTHON] = graphs.obstacle
        if reason := _why_it_keeps_its_class(module):
            vars(module)[STAYS_PYTHON] = f"belongs to a module that keeps its class, since {reason}"
        elif path in metas or (path in roots and not graphs.keeps_root_class):
            give_graph(module, metas.get(path), deliver=True)
        elif not is_stock(module):
            give_graph_if_traceable(module)
    return patched


def emit_in_place(model: nn.Module, plan: Plan) -> None:
    """Repair the model itself. Only modules that were GraphModules already are given a new graph."""
    metas = _metas(model, on_the_way(model, [site.module for site, _ in plan]))
    try:
        _install(model, plan, metas)
    finally:
        for path in reversed(metas):
            give_graph(model.get_submodule(path), metas[path])


def on_the_way(model: nn.Module, targets: Iterable[str]) -> list[str]:
    """Return the paths of the roots, of these modules and of all that hold one of them. Parents come first."""
    modules = dict(model.named_modules(remove_duplicate=False))
    wanted = {id(modules[path]) for path in targets if path in modules}
    paths, roots = [], roots_of(model)
    for path, module in model.named_modules():
        is_scripted = private.is_scripted(module)  # a patched model shares it with the original
        if not path or (not is_scripted and (path in roots or any(id(inner) in wanted for inner in module.modules()))):
            paths.append(path)
    return paths


def _why_it_keeps_its_class(module: nn.Module) -> str:
    if not private.MAKING_GRAPHS.works:
        return "fxguard does not know the GraphModule of this torch"
    if private.GRAPH in vars(module) or private.CODE in vars(module):
        return "it has an attribute that a GraphModule needs for itself"
    if gives_super_its_own_class(type(module)):
        return "a method passes `type(self)` to `super`, which would never end in a subclass"
    return ""


def _metas(model: nn.Module, paths: Iterable[str]) -> dict[str, Meta]:
    modules = {path: model.get_submodule(path) for path in paths}
    return {path: Meta.of(module) for path, module in modules.items() if isinstance(module, fx.GraphModule)}


def _install(model: nn.Module, plan: Plan, graph_paths: Iterable[str]) -> None:
    """Only a plain module's forward can take repairs."""
    for module in map(model.get_submodule, graph_paths):
        if isinstance(module, fx.GraphModule):
            drop_graph(module)
    install(model, plan)
    keep_repairs(model)
    keep_in_copies(model)
