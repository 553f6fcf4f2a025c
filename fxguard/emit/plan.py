"""Questions about a plan of repairs and the model that it is for."""

from __future__ import annotations

from dataclasses import replace

from torch import nn

from ..errors import PatchError
from ..repair import Plan, Repair, Site
from .clone import clone
from .patch import RepairedMethod, install


def installed(model: nn.Module) -> Plan:
    """The repairs that the model already has."""
    return [
        (Site(path, method.name, steps), repair)
        for path, module in clone(model).named_modules()
        for method in vars(module).values()
        if isinstance(method, RepairedMethod)
        for steps, repair in method.edits
    ]


def obstacle(model: nn.Module, site: Site, repair: Repair) -> str:
    """Why the repair cannot be put at that site, or nothing if it can."""
    if site.method is None:
        return "the call is not made by a method of the model, or by a function that one calls"
    if not site.repairable:
        return "the way to it leads through bytecode that fxguard cannot edit"
    try:
        install(clone(model.get_submodule(site.module)), [(replace(site, module=""), repair)])
    except PatchError as error:
        return str(error)
    return ""
