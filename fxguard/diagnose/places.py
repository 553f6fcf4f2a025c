"""Choose the line that a fault is shown at."""

from __future__ import annotations

import inspect
from typing import NamedTuple

from torch import nn

from ..contract import syntax
from ..contract.faults import Fault
from ..contract.syntax import Expression
from ..core.code import is_users_file
from ..core.location import Location
from ..emit.names import original_class
from ..record.locate import OUR_LAYERS
from ..source import builders


class Place(NamedTuple):
    location: Location
    expression: Expression | None = None  # what is underlined there
    constructor: Expression | None = None  # of the faulty layer itself
    built: Expression | None = None  # the project's own line that brings that layer, or a library's module, in
    is_telling: bool = True  # False if the line only passes the call on

    @property
    def columns(self) -> tuple[int, int] | None:
        is_on_the_line = self.expression is not None and self.expression.line == self.location.line
        return self.expression.underlined if self.expression and is_on_the_line else None


class Places:
    """For one model. `origin` is the line that runs blame where no code of the user's is on the stack."""

    def __init__(self, model: nn.Module, origin: Location | None) -> None:
        self.model, self.origin = model, origin
        self._modules = dict(model.named_modules(remove_duplicate=False))
        self._known: dict[object, Place] = {}

    def of(self, fault: Fault) -> Place:
        key = fault.site, fault.location, fault.location.span
        if key not in self._known:
            try:
                self._known[key] = self._find(fault)
            except RecursionError:  # generated source may nest too deeply to be read
                self._known[key] = Place(Location(fault.location.file, fault.location.line))
        return self._known[key]

    def _find(self, fault: Fault) -> Place:
        path, location = fault.site.module, Location(fault.location.file, fault.location.line)
        is_origin = location == self.origin
        running = None if is_origin else _running(fault)
        if fault.site.is_outside:
            return Place(location, running)
        is_layer = fault.site.method is not None and self._is_layer(path)
        if not is_layer and is_users_file(location.file):
            return Place(location, running)
        own = builders.find(self.model, path, self.origin, in_project=True)
        built = own.expression if own else None
        if not is_layer:
            return Place(location, running, built=built)
        builder = builders.find(self.model, path, self.origin)
        constructor = builder.expression if builder and builder.is_exact else None
        callee, names = syntax.callee_name(running.node) if running else None, path.split(".")
        is_users_call = not is_origin and is_users_file(location.file)
        if callee == names[-1] or (is_users_call and constructor is None and (callee in names or builder is None)):
            return Place(location, running, constructor, built)
        if builder is None:
            return Place(location, is_telling=False)
        return Place(builder.expression.location, builder.expression, constructor, built)

    def _is_layer(self, path: str) -> bool:
        """Whether the module's forward is torch's or ours, so that no line of it is worth showing."""
        module = self._modules.get(path)
        forward = inspect.getattr_static(original_class(module), "forward", None) if module is not None else None
        return str(getattr(forward, "__module__", "")).startswith(("torch.", OUR_LAYERS))


def _running(fault: Fault) -> Expression | None:
    file = syntax.read(fault.location.file)
    call = fault.site.steps[-1].call if fault.site.steps else None
    names = call.name if call else "", fault.site.module.rpartition(".")[2]
    return next(filter(None, (file.running_at(fault.location, name) for name in names)), None) if file else None
