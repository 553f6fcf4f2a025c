"""In the worker: build one request's model, and check or repair it."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping
from dataclasses import replace
from types import FunctionType
from typing import Any

import torch
from torch import nn

from .. import api, confine
from ..confine import kernel
from ..core import private
from ..core.code import is_users_file
from ..emit.imports import AfterImports
from ..engine.options import validate
from ..errors import ExampleRejected, UsageError, describe
from ..isolate import machine
from ..record.locate import blaming, definition
from ..report.report import Report
from . import importing, sources
from .request import Request, Send
from .sources import Loaded


def check(request: Request, send: Send) -> tuple[Report, str]:
    """The report, and why the model was not saved if it could not be."""
    with built(request, send) as loaded:
        options: Any = loaded.options
        if request.repair:
            patched, report = api.transform(loaded.model, loaded.example, inplace=request.inplace, **options)
        else:
            report = api.check(loaded.model, loaded.example, **options)
        send("finishing")
        report = replace(report, notes=(*report.notes, *loaded.notes)).with_asides(loaded.asides)
        if request.save and report.parity_holds:
            try:
                with confine.suspended():
                    torch.save(AfterImports(importing.needed_to_load(), patched), request.save)
            except Exception as error:
                return report, f"the patched model cannot be saved: {describe(error)}"
        return report, ""


@contextlib.contextmanager
def built(request: Request, send: Send, edited: Mapping[str, bytes] | None = None) -> Iterator[Loaded]:
    """The model with all its options, for as long as its modules are imported. `edited` stands in for those files."""
    send("building", model=request.model)
    with importing.fresh(request.folder, request.roots, edited), confine.confined() as room:
        loaded = _loaded(request, room)
        place = definition(type(loaded.model).forward, loaded.origin)
        replicas = loaded.options.get("replicas", 1)
        send("built", model=type(loaded.model).__name__, file=place.file, line=place.line, replicas=replicas)
        try:
            with blaming(loaded.origin):
                yield loaded
        except ExampleRejected as error:
            raise UsageError(f"{error}{_about_shapes(request)}") from error


def _loaded(request: Request, room: confine.Room) -> Loaded:
    """Where the kernel guards the files, the model's code may start a process, as to ask git for its commit."""
    room.is_strict = not kernel.is_guarding()
    try:
        try:
            options = dict(request.options, rules=list(map(importing.attribute, request.rules)))
            options.update(sources.step_options(request))
            validate(options)  # before the model is built, which may take minutes
            loaded = sources.load(request)
        except UsageError as error:
            if error.__cause__:
                confine.refuse_if_caused_here(error.__cause__)
            raise
    except confine.Refused as refusal:
        raise UsageError(f"{request.model} cannot be built, since {refusal}: {importing.MAIN_GUARD}") from None
    room.is_strict, room.refusal = False, ""  # code that has caught a refusal has done without
    loaded.options.update(options)
    return loaded


def torchs_own() -> dict[tuple[object, str], object]:
    """What a model's file may replace or add in torch, and would so leave for every later model."""
    layers = [value for value in vars(nn).values() if isinstance(value, type) and issubclass(value, nn.Module)]
    found: dict[tuple[object, str], object] = {(layer, "forward"): layer.forward for layer in layers}
    found.update({("hook", str(id(hook))): hook for table in private.global_hook_tables() for hook in table.values()})
    for owner in (nn, nn.functional, torch, torch.Tensor):
        functions = {name: value for name, value in vars(owner).items() if callable(value)}
        found.update({(owner, name): _unwrapped(value) for name, value in functions.items()})
    return found


def _unwrapped(function: Any) -> object:
    """Dynamo and Lightning wrap some of torch's functions when they are imported, and leave what those do."""
    is_a_librarys = isinstance(function, FunctionType) and not is_users_file(function.__code__.co_filename)
    return _unwrapped(function.__wrapped__) if is_a_librarys and hasattr(function, "__wrapped__") else function


def is_spoilt(before: dict[tuple[object, str], object]) -> bool:
    """Whether the next model needs a new process. `before` is what `torchs_own` gave."""
    try:
        machine.ask(torch.device("cuda") if torch.cuda.is_initialized() else None)
    except machine.DeviceLost:
        return True
    return importing.has_patched_a_library() or any(before.get(key) is not now for key, now in torchs_own().items())


def _about_shapes(request: Request) -> str:
    text = f" The inputs were {'; '.join(map(str, request.inputs))}." if request.inputs else ""
    if spec := next((s for s in request.inputs if not s.marked and len(s.shape) > 2), None):
        lengths = [str(n) for n in spec.shape if n is not None]
        text += (
            f" A shape without B is one sample, and the batch axis is added to it: if the {lengths[0]} in "
            f"{spec.text!r} is already the batch, write {'x'.join(['B', *lengths[1:]])}."
        )
    return text
