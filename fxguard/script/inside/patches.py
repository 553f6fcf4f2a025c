"""The functions of torch's that a dry run replaces, besides those of `confine/`, `ranks/` and `no_gpu/`.

Each replacement is made as soon as its module is imported, so a script that imports the name gets it too. Unlike the
stand-ins of `confine/`, these stay for good and do not suspend the confinement, since they call the user's code.
"""

from __future__ import annotations

import functools
import inspect
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch

from ...confine.after_import import when_imported
from ...core import private
from ..orders import SECOND
from ..replay.checkpoints import CheckpointReplay
from ..replay.loaders import LoaderReplay
from ..replay.modules import ModuleReplay
from ..replay.updates import UpdateReplay
from . import stack
from .model_checks import ModelChecks
from .switch import Switch
from .timeline import Timeline

Function = Callable[..., Any]
#: It is given the original function, and returns its stand-in.
Patch = Callable[[Function], Any]
_ABSENT = object()


def apply(
    timeline: Timeline,
    switch: Switch,
    modules: ModuleReplay,
    loaders: LoaderReplay,
    updates: UpdateReplay,
    checkpoints: CheckpointReplay,
    checks: ModelChecks,
) -> None:
    unwatched = functools.partial(_unwatched, switch)
    patches: dict[str, Patch] = {
        "torch.nn:Module.__call__": functools.partial(_calling, switch, modules),
        "torch.nn:Module.__setattr__": functools.partial(_assigning, modules),
        "torch.nn:Sequential.__init__": checks.building,
        "torch.utils.data:DataLoader.__init__": loaders.making,
        "torch.utils.data:DataLoader.__iter__": loaders.iterating,
        "torch.utils.checkpoint:checkpoint": functools.partial(_checkpointing, timeline, switch, modules),
        private.LOADER_WORKER: functools.partial(_working, switch),
        # What follows a backward.
        "torch.optim:Optimizer.profile_hook_step": lambda hook: staticmethod(lambda step: hook(updates.step(step))),
        "torch.optim:Optimizer.zero_grad": updates.zero_grad,
        "torch.nn:Module.zero_grad": updates.zero_grad,
        "torch.nn.utils:clip_grad_norm_": updates.clipping,
        "torch.nn.utils:clip_grad_value_": updates.clipping,
        "torch.nn.utils.clip_grad:clip_grad_norm_": updates.clipping,
        f"torch.amp:GradScaler.{private.UNSCALING}": updates.unscaling,
        "torch.optim.swa_utils:AveragedModel.update_parameters": updates.averaging,
        "torch:save": checkpoints.save,
        "torch:load": checkpoints.load,
        "safetensors.torch:save_file": checkpoints.save_file,
        # Tools that run a model in their own way.
        "torch:compile": functools.partial(_compiling, timeline),
        "torch.jit:trace": unwatched,
        "torch.jit:trace_module": unwatched,
        "torch.export:export": unwatched,
        "torch.onnx:export": unwatched,
        "torch.fx:Tracer.trace": unwatched,
        "fxguard.engine.engine:Engine.check": unwatched,
        "fxguard.engine.engine:Engine.transform": unwatched,
    }
    timeline.process.shortened_sleep = functools.partial(_shortened_sleep, timeline, switch)
    put_in_place(patches)


def put_in_place(patches: dict[str, Patch]) -> None:
    """A patch's place is written "module:attribute"."""
    by_module: dict[str, dict[str, Patch]] = {}
    for place, patch in patches.items():
        module, _, path = place.partition(":")
        by_module.setdefault(module, {})[path] = patch
    when_imported({module: functools.partial(_patch, module, own) for module, own in by_module.items()})


def _patch(module: str, patches: dict[str, Patch]) -> None:
    for path, patch in patches.items():
        *owners, name = path.split(".")
        owner: Any = sys.modules[module]
        for inner in owners:
            owner = getattr(owner, inner, None)
        if hasattr(owner, name):  # a build of torch may lack one, as it may `torch.distributed`
            setattr(owner, name, patch(getattr(owner, name)))


def _calling(switch: Switch, modules: ModuleReplay, original: Function) -> Function:
    @functools.wraps(original)
    def call(module: torch.nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if switch.applies():
            return modules.call(module, args, kwargs, sys._getframe(1))
        return original(module, *args, **kwargs)

    return call


def _working(switch: Switch, original: Function) -> Function:
    @functools.wraps(original)
    def work(*args: Any, **kwargs: Any) -> Any:
        switch.lift()
        return original(*args, **kwargs)

    return work


def _assigning(modules: ModuleReplay, original: Function) -> Function:
    known = modules.bodies.by_id

    @functools.wraps(original)
    def assign(module: torch.nn.Module, name: str, value: Any) -> None:
        if name == "training" or id(module) not in known:
            return original(module, name, value)
        tables = (vars(module), *private.slot_tables(module))
        old = next((table[name] for table in tables if name in table), _ABSENT)
        original(module, name, value)
        return modules.assigned(module, name, old, value)

    return assign


def _checkpointing(timeline: Timeline, switch: Switch, modules: ModuleReplay, original: Function) -> Function:
    """A replayed call keeps no activations, and its recomputation would not match it."""
    own = {name for name, each in inspect.signature(original).parameters.items() if each.kind is each.KEYWORD_ONLY}
    own.add("preserve_rng_state")  # which some versions take from the other keywords

    @functools.wraps(original)
    def checkpoint(function: Function, *args: Any, **kwargs: Any) -> Any:
        is_whole = modules.watch is not None or (timeline.step.is_computed and bool(timeline.step.sites))
        if not switch.applies() or is_whole or timeline.is_free:
            return original(function, *args, **kwargs)
        return function(*args, **{name: value for name, value in kwargs.items() if name not in own})

    return checkpoint


def _shortened_sleep(timeline: Timeline, switch: Switch, seconds: float, caller: FrameType) -> float:
    """Return how long to sleep. The user's own sleeps are skipped, and a library's wait to try a connection again."""
    is_waiting_in_vain = bool(timeline.process.withheld)
    if not switch.applies() or not (stack.is_users(caller) or is_waiting_in_vain) or not seconds > 0:
        return seconds
    if is_waiting_in_vain:
        return 0
    is_affordable = timeline.work_done + seconds * SECOND < timeline.orders.budgets.free_work
    if is_affordable or timeline.orders.computes(timeline.step.number):
        timeline.spend(seconds * SECOND)
        return seconds
    timeline.skip(seconds * SECOND)
    return 0


def _compiling(timeline: Timeline, original: Function) -> Function:
    """The result is torch's own wrapper, so that its state dict has the keys that it will really have."""

    @functools.wraps(original)
    def compile(*args: Any, **kwargs: Any) -> Any:
        torch.compiler.set_stance("force_eager")
        if stack.direct_caller(sys._getframe(1)):
            timeline.account.note("What torch.compile was given ran uncompiled.")
        return original(*args, **kwargs)

    return compile


def _unwatched(switch: Switch, original: Function) -> Function:
    @functools.wraps(original)
    def unwatched(*args: Any, **kwargs: Any) -> Any:
        with switch.off():
            return original(*args, **kwargs)

    return unwatched
