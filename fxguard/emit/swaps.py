"""Hand a layer's repairs to the layer that takes its place, or warn that they are gone.

A parent's table of children sees each assignment. A converter such as `convert_sync_batchnorm` is also noticed by the
layer itself, which may be the root or lie in a container that fxguard has never seen. Saved models name `ChildTable`
and `ChildLister` by their import paths.
"""

from __future__ import annotations

import inspect
import sys
import warnings
from collections.abc import Iterator, Sequence
from types import FrameType, FunctionType
from typing import Any

import torch
import torch.nn.functional as F
from torch import fx, nn

from ..core import private
from ..errors import PatchError
from ..repair import CallStep, Repair, Site
from .calls import lines_of_calls
from .hooks import op_name
from .layers import InAnyLayer, own_repairs
from .patch import Attachment, RepairedMethod, install
from .progress import keep_progress

#: Repairs, each with the path of its module below the one that is being replaced.
Offer = Sequence[tuple[str, Repair]]


def keep_repairs(model: nn.Module) -> None:
    """Make the model's repairs outlast a swap of their layers, and their progress a trip through its state dict."""
    for module in _holders(model):
        keep_progress(module)
        state = vars(module)
        if private.child_slots(module) and not isinstance(state[private.CHILDREN], ChildTable):
            state[private.CHILDREN] = ChildTable(state[private.CHILDREN])
        if isinstance(module, private.BatchNormBase) or isinstance(state.get("forward"), RepairedMethod):
            state["named_children"] = ChildLister(module)


def _holders(model: nn.Module) -> list[nn.Module]:
    """The repaired modules, and all those above them."""
    repaired = {id(module) for module in model.modules() if own_repairs(module)}
    return [
        module
        for module in model.modules()
        if not private.is_scripted(module) and any(id(inner) in repaired for inner in module.modules())
    ]


class ChildTable(private.TraceableDict):  # type: ignore[misc]
    """The children of a module that has repairs below it. A new child gets those of the child that it replaces."""

    #: By name, the repairs of earlier children. A slot may be empty for a while, or hold a layer that needs none.
    earlier: dict[str, Offer] = {}

    def __setitem__(self, name: str, child: nn.Module | None) -> None:
        old = self.get(name)
        super().__setitem__(name, child)
        if child is old:
            return
        self._remember(name, old)
        if child is not None and name in self.earlier:
            lost = hand_over(self.earlier[name], child)
            if lost:
                self.earlier = {key: offer for key, offer in self.earlier.items() if key != name}
                _warn(f"the {type(child).__name__} that is now {name!r} lacks", lost)

    def __delitem__(self, name: str) -> None:
        old = self[name]
        super().__delitem__(name)
        # Sequential and ModuleList now number their children again, in a new table.
        if name.isdigit() and (offer := self._departing(old)):
            _warn(f"a module that is put in place of the deleted {type(old).__name__} will lack", offer)
        else:
            self._remember(name, old)

    def _remember(self, name: str, old: nn.Module | None) -> None:
        if offer := self._departing(old):
            self.earlier = {**self.earlier, name: offer}

    def _departing(self, old: nn.Module | None) -> Offer:
        """The repairs that leave with a child. One that has only been wrapped or moved keeps its own."""
        offer = _offer_of(old) if isinstance(old, nn.Module) else []
        if not offer or old is None:
            return []
        children = [child for child in self.values() if isinstance(child, nn.Module)]
        staying = {id(inner) for child in children for inner in child.modules()}
        return [(path, repair) for path, repair in offer if id(old.get_submodule(path)) not in staying]

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        """A copy is filled all at once, since its children are no swaps and may not be complete yet."""
        return ChildTable, (), (dict(self), self.earlier)

    def __setstate__(self, state: tuple[dict[str, Any], dict[str, Offer]]) -> None:
        children, self.earlier = state
        self.update(children)


class ChildLister(Attachment):
    """The `named_children` of a repaired module. The tools that leave a repair behind all call that on their way."""

    def __call__(self) -> Iterator[tuple[str, nn.Module]]:
        if not torch.compiler.is_compiling():
            _follow_tool(self.module, sys._getframe(1))
        return type(self.module).named_children(self.module)


def _follow_tool(module: nn.Module, caller: FrameType) -> None:
    """Hand the module's repairs to what the caller makes of it, or warn that they will be missing there."""
    offer = [("", repair) for repair in own_repairs(module)]
    if private.is_traced_as_root(module, caller) and not isinstance(module, fx.GraphModule):
        advice = "Trace the result of a transform that is not in place."
        _warn("fx takes the root's forward from its class, so its graph lacks", offer, advice)
    if isinstance(module, private.BatchNormBase):
        for new in private.layers_converted_from(module, caller):
            if lost := hand_over(offer, new):
                _warn(f"the new {type(new).__name__} lacks", lost)
        if private.is_preparing_for_qat(caller):
            _warn("prepare_qat_fx builds a new layer for each BatchNorm that it fuses, which lacks", offer)


def _offer_of(module: nn.Module) -> Offer:
    return [(path, repair) for path, inner in module.named_modules() for repair in own_repairs(inner)]


def hand_over(offer: Offer, new: nn.Module) -> Offer:
    """Give each repair to the layers of `new` that can take it. Returns those that `new` may need and does not have."""
    modules, lost = dict(new.named_modules(remove_duplicate=False)), []
    for path, repair in offer:
        heirs = list(modules.get(path, new).modules())
        is_taken = [_give(repair, heir) for heir in heirs]
        # If torch's own layers have no use for a repair, the call that it mended is gone.
        if not any(is_taken) and not all(_is_torchs(type(heir).forward) for heir in heirs):
            lost.append((path, repair))
    keep_repairs(new)
    return lost


def _give(repair: Repair, layer: nn.Module) -> bool:
    """Put the repair into the layer, if that makes a call which it suits. Returns whether the layer now has it."""
    successor = repair.for_layer(layer)
    if any(type(own) in (type(repair), type(successor)) for own in own_repairs(layer)):
        return True
    if successor is None or isinstance(layer, fx.GraphModule) or private.is_scripted(layer):
        return False
    plan: list[tuple[Site, Repair]] = [(site, successor) for site in _suited_calls(successor, layer)]
    if not plan and (successor.suits(layer) or _names_a_suited_function(successor, layer)):
        plan = [(Site(""), InAnyLayer([successor]))]
    try:
        install(layer, plan)
    except PatchError:  # its forward has been replaced
        return False
    return bool(plan)


def _suited_calls(repair: Repair, layer: nn.Module) -> list[Site]:
    """The calls of `torch.nn.functional` in a forward of torch's. A repair there costs less than `InAnyLayer`."""
    forward = type(layer).forward
    if not _is_torchs(forward) or not _names_a_suited_function(repair, layer):
        return []
    calls = [call for call in lines_of_calls(forward.__code__) if call.attribute and call.name in vars(F)]
    steps = [CallStep(forward.__module__, "forward", call) for call in calls if repair.suits(vars(F)[call.name])]
    return [Site("", "forward", (step,)) for step in steps]


def _names_a_suited_function(repair: Repair, layer: nn.Module) -> bool:
    """Whether the forward, or a method that it names, names a function of torch's that the repair suits."""
    classes = [cls for cls in type(layer).__mro__ if cls is not nn.Module]
    names, waiting = set[str](), [type(layer).forward]
    while waiting:
        method = waiting.pop()
        if isinstance(method, FunctionType):
            new = set(inspect.unwrap(method).__code__.co_names) - names
            names |= new
            waiting += [vars(cls)[name] for cls in classes for name in new & vars(cls).keys()]
    return any(repair.suits(vars(home)[name]) for home in (F, torch) for name in names & vars(home).keys())


def _is_torchs(forward: Any) -> bool:
    return isinstance(forward, FunctionType) and (forward.__module__ or "").startswith(("torch.nn.", "torch.ao."))


def _warn(start: str, lost: Offer, advice: str = "Transform the model again.") -> None:
    names = ", ".join(dict.fromkeys(op_name(repair) for _, repair in lost))
    warnings.warn(f"fxguard: {start} the repair {names}. {advice}", RuntimeWarning, stacklevel=4)
