"""Questions about a plan of repairs and the model that it is for."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from torch import nn

from ..errors import PatchError
from ..repair import Plan, Repair, Site
from .clone import clone
from .hooks import RepairedCall
from .interpreter import why_untested
from .names import SOURCE
from .patch import install, plan_of
from .plain import plain_class
from .trace.traced import from_graph


def installed(model: nn.Module) -> Plan:
    """The repairs that the model already has."""
    plain = clone(model)
    plan = list(plan_of(plain))
    for path, module in plain.named_modules():
        plan += [(replace(site, module=path), repair) for site, repair in _in_nodes(module)]
    return plan


def _in_nodes(module: nn.Module) -> Plan:
    """Those of a module whose only forward is a graph."""
    cls: Any = plain_class(module)
    source = getattr(cls, SOURCE, None)
    if source is None or source.graph is None:
        return []
    return [
        (replace(site, steps=site.steps + steps), repair)
        for site, (node,) in from_graph(source.graph, source.code, cls.forward).nodes.items()
        if isinstance(node.target, RepairedCall)
        for steps, repair in node.target.edits
    ]


def fits(model: nn.Module, plan: Plan) -> bool:
    """Whether no repair has an obstacle. That takes about as long to tell for all of them as for one."""
    if not all(site.repairable for site, _ in plan):
        return False
    try:
        install(clone(model), plan)
    except Exception:  # `obstacle` says why
        return False
    return True


def obstacle(model: nn.Module, site: Site, repair: Repair) -> str:
    """Why the repair cannot be put at that site, or nothing if it can."""
    if site.method is None:
        return "the call is not made by a method of the model, or by a function that one calls"
    if not site.repairable:
        return why_untested() or "the way to it leads through bytecode that fxguard cannot edit"
    try:
        install(clone(model.get_submodule(site.module)), [(replace(site, module=""), repair)])
    except PatchError as error:
        return str(error)
    return ""
