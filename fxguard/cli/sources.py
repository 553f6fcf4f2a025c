"""From a model's name to the model, and to an example where one can be inferred."""

from __future__ import annotations

import contextlib
import inspect
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import nn

from ..core.location import Location
from ..diagnose import registry
from ..engine.options import validate
from ..errors import UsageError
from ..inputs.loader.order import is_loader
from ..inputs.other_axes import likely_lengths, takes_lengths
from ..isolate import settings
from ..record.locate import definition
from . import importing, libraries, weights
from .importing import attribute, with_place
from .notation import InputSpec
from .request import Request

_CONFIG_NAMES = re.compile(r"(\w+_)?(config|cfg|conf|args|opts?|options|hparams|settings)")
_CONFIG_TYPES = re.compile(r"(Config|Configuration|Namespace|Args|Arguments|CfgNode|Settings)\b")


@dataclass
class Loaded:
    model: nn.Module
    example: Any = None
    options: dict[str, Any] = field(default_factory=dict)
    origin: Location | None = None
    notes: list[str] = field(default_factory=list)  # for the report
    asides: list[str] = field(default_factory=list)  # those that only repeat the flags


def load(request: Request) -> Loaded:
    source, _, name = request.model.partition(":")
    args = [value for key, value in request.arguments if key is None]
    kwargs = {key: value for key, value in request.arguments if key is not None}
    settings.seed()
    torch.manual_seed(0)  # also for a GPU that is not in use yet
    try:
        with torch.device("meta") if request.meta else contextlib.nullcontext():
            if source == "zoo":
                if request.arguments:
                    raise UsageError("zoo models take no --arg")
                entry = registry.bundled("models_zoo").load(name)
                loaded = Loaded(entry.model, entry.example, entry.options)
            elif source in libraries.SOURCES and not _is_plain_attribute(source, name):
                loaded = _from_library(request, libraries.SOURCES[source](name, args, kwargs))
            else:
                loaded = _from_code(request.model, args, kwargs)
    except UsageError:
        raise
    except (Exception, SystemExit) as error:
        raise UsageError(f"building {request.model} failed: {with_place(error)}") from error
    if request.weights:
        loaded.notes += weights.load(loaded.model, request.weights, request.weights_key)
    if request.inputs or request.loader:  # the axes of an example that the model brought go with it
        loaded.options = {name: value for name, value in loaded.options.items() if name not in ("axes", "dims")}
    if request.inputs:
        loaded.example = _example(loaded.model, request.inputs, is_for_a_step=bool(request.step))
        loaded.asides.append(f"Inputs: {'; '.join(map(str, request.inputs))}.")
    if request.loader:
        loaded.example = _loader(request.loader)
    if loaded.example is None:
        raise UsageError(f"the inputs of {request.model} are not known: pass --input, such as --input 3x224x224")
    if request.example_size and callable(loaded.example):
        _make_one_example(request, loaded, request.example_size)
    return loaded


def _from_library(request: Request, built: libraries.LibraryModel) -> Loaded:
    loaded = Loaded(built.model, built.example)
    if built.example and not (request.inputs or request.loader):
        loaded.notes.append(
            f"Inputs, as inferred for {request.model}: {libraries.spell_inputs(built.example)}. --input gives others."
        )
    if "axes" in request.options and not (request.inputs or request.loader or "dims" in request.options):
        loaded.options["dims"] = libraries.dims_for(built, request.options["axes"], request.model)
    return loaded


def _make_one_example(request: Request, loaded: Loaded, size: int) -> None:
    """In place of the example function."""
    axes = validate({"axes": request.options.get("axes")}).axes or {}
    lengths = likely_lengths(loaded.example, axes)[0] if takes_lengths(loaded.example, axes) else {}
    loaded.example = loaded.example(size, **lengths)
    if request.inputs:
        loaded.options["dims"] = [spec.pattern for spec in request.inputs]


def step_options(request: Request) -> dict[str, Any]:
    """A class, such as torch.nn:CrossEntropyLoss, is made with no arguments."""
    options = {}
    for name, reference in (("loss", request.loss), ("step", request.step)):
        if reference:
            value = attribute(reference)
            options[name] = _made(reference, value) if inspect.isclass(value) else value
    return options


def _loader(reference: str) -> Any:
    value = attribute(reference)
    loader = _made(reference, value) if callable(value) else value
    if not is_loader(loader):
        raise UsageError(f"--loader {reference} gives a {type(loader).__name__}, not a DataLoader")
    return loader


def _made(reference: str, factory: Callable[[], Any]) -> Any:
    try:
        return factory()
    except (Exception, SystemExit) as error:
        raise UsageError(f"calling {reference} with no arguments failed: {with_place(error)}") from error


def _is_plain_attribute(source: str, name: str) -> bool:
    return Path(f"{source}.py").is_file() and name.isidentifier()  # the user's own hf.py, say


def _from_code(reference: str, args: list[Any], kwargs: dict[str, Any]) -> Loaded:
    value, origin = importing.attribute_with_location(reference)
    if isinstance(value, nn.Module):
        if args or kwargs:
            raise UsageError(f"{reference} is already a model, so it takes no --arg")
        return Loaded(value, origin=origin)
    if callable(value):
        origin = definition(value.__init__ if inspect.isclass(value) else value, origin)
        value = _called(reference, value, args, kwargs)
    model, example = value if isinstance(value, (tuple, list)) and len(value) == 2 else (value, None)
    if not isinstance(model, nn.Module):
        raise UsageError(f"{reference} gives a {type(model).__name__}, not an nn.Module or a (model, example) pair")
    return Loaded(model, example, origin=origin)


def _called(reference: str, maker: Callable[..., Any], args: list[Any], kwargs: dict[str, Any]) -> Any:
    signature = inspect.signature(maker)
    factory = _about_a_factory(reference, signature)
    try:
        signature.bind(*args, **kwargs)
    except TypeError as error:
        advice = factory or "pass its arguments as --arg name=value, or name a factory that takes none"
        raise UsageError(f"cannot call {reference}: {error}; {advice}") from error
    try:
        return maker(*args, **kwargs)
    except (AttributeError, TypeError) as error:
        if not factory:
            raise
        raise UsageError(f"building {reference} failed: {with_place(error)}; {factory}") from error


def _about_a_factory(reference: str, signature: inspect.Signature) -> str:
    """Nothing, unless the model wants a configuration object."""
    wanted = [each.name for each in signature.parameters.values() if each.default is each.empty and _is_an_object(each)]
    if not wanted:
        return ""
    where, _, name = reference.rpartition(":")
    return (
        f"its {wanted[0]!r} is an object, which --arg cannot make. Write a factory, such as "
        f"`def build(): return {name}(...)`, and name that as {where}:build"
    )


def _is_an_object(parameter: inspect.Parameter) -> bool:
    if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
        return False
    annotation = getattr(parameter.annotation, "__name__", str(parameter.annotation))
    return bool(_CONFIG_NAMES.fullmatch(parameter.name) or _CONFIG_TYPES.search(annotation))


def _example(model: nn.Module, specs: list[InputSpec], is_for_a_step: bool) -> Callable[..., Any]:
    names = [spec.name for spec in specs]
    if any(names):  # name the rest too, by the forward's own parameters
        free = (name for name in inspect.signature(model.forward).parameters if name not in names)
        names = [name or next(free, "") for name in names]

    def example(size: int, /, **lengths: int) -> Any:
        values = [_tensor(spec, size, lengths) for spec in specs]
        if any(names):
            return dict(zip(names, values, strict=True))
        return values[0] if is_for_a_step and len(values) == 1 else tuple(values)

    return example


def _tensor(spec: InputSpec, size: int, lengths: Mapping[str, int]) -> torch.Tensor:
    shape = [size if n is None else lengths[n] if isinstance(n, str) else n for n in spec.shape]
    dtype = getattr(torch, spec.dtype)
    if "mask" in (spec.name or ""):
        return torch.ones(shape, dtype=dtype)
    return torch.rand(shape).to(dtype) if dtype.is_floating_point else torch.randint(spec.below, shape).to(dtype)
