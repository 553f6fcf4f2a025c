"""From a model's name to the model, and to an example where one can be inferred."""

from __future__ import annotations

import contextlib
import importlib
import importlib.util
import inspect
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import nn

from ..core.location import Location
from ..diagnose import registry
from ..diagnose.options import validate
from ..diagnose.stretching import likely_lengths, takes_lengths
from ..errors import UsageError, describe
from ..loader.order import is_loader
from ..run.locate import definition, raised_at
from . import libraries
from .notation import InputSpec
from .request import Request


@dataclass
class Loaded:
    model: nn.Module
    example: Any = None
    options: dict[str, Any] = field(default_factory=dict)
    origin: Location | None = None


def load(request: Request) -> Loaded:
    source, _, name = request.model.partition(":")
    args = [value for key, value in request.arguments if key is None]
    kwargs = {key: value for key, value in request.arguments if key is not None}
    torch.manual_seed(0)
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
        raise UsageError(f"building {request.model} failed: {_with_place(error)}") from error
    if request.weights:
        _load_weights(loaded.model, request.weights)
    if request.inputs or request.loader:  # the axes of an example that the model brought go with it
        loaded.options = {name: value for name, value in loaded.options.items() if name not in ("axes", "dims")}
    if request.inputs:
        loaded.example = _example(loaded.model, request.inputs, is_for_a_step=bool(request.step))
    if request.loader:
        loaded.example = _loader(request.loader)
    if loaded.example is None:
        raise UsageError(f"the inputs of {request.model} are not known: pass --input, such as --input 3x224x224")
    if request.example_size and callable(loaded.example):
        _make_one_example(request, loaded, request.example_size)
    return loaded


def _from_library(request: Request, built: libraries.Built) -> Loaded:
    loaded = Loaded(built.model, built.example)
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
        raise UsageError(f"calling {reference} with no arguments failed: {_with_place(error)}") from error


def _is_plain_attribute(source: str, name: str) -> bool:
    return Path(f"{source}.py").is_file() and name.isidentifier()  # the user's own hf.py, say


def attribute(reference: str) -> Any:
    """The object that `package.module:name` or `path/to/file.py:name` names."""
    where, _, name = reference.rpartition(":")
    try:
        value: Any = _import_file(Path(where).expanduser()) if where.endswith(".py") else _import_module(where)
    except UsageError:
        raise
    except (Exception, SystemExit) as error:
        raise UsageError(f"importing {where} failed: {_with_place(error)}") from error
    for part in name.split("."):
        if not hasattr(value, part):
            known = [n for n, v in getattr(value, "__dict__", {}).items() if callable(v) and not n.startswith("_")]
            raise UsageError(f"{where} has no attribute {name!r}; it has {', '.join(known[:12]) or 'nothing callable'}")
        value = getattr(value, part)
    return value


def _import_module(name: str) -> Any:
    if "" not in sys.path:
        sys.path.insert(0, "")
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):
            raise
        raise UsageError(f"there is no module {name!r}: run from its folder, or write path/to/file.py:name") from error


def _import_file(path: Path) -> Any:
    """Import it under the name that its own project would, so that relative imports and saved models work."""
    if not path.is_file():
        raise UsageError(f"there is no file {str(path)!r}")
    root, parts = path.resolve().parent, [path.stem]
    while (root / "__init__.py").is_file() and root != root.parent:
        root, parts = root.parent, [root.name, *parts]
    sys.path[:0] = [str(root), str(path.resolve().parent), ""]
    name = ".".join(parts)
    other_name = f"{path.stem.replace('.', '_')}_model"
    for module in (sys.modules.get(name), sys.modules.get(other_name)):
        if getattr(module, "__file__", None) == str(path.resolve()):  # another flag has named it
            return module
    if parts[0] not in sys.modules and all(part.isidentifier() for part in parts):
        return importlib.import_module(name)
    spec = importlib.util.spec_from_file_location(other_name, path.resolve())
    assert spec is not None and spec.loader is not None
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _from_code(reference: str, args: list[Any], kwargs: dict[str, Any]) -> Loaded:
    value, origin = attribute(reference), None
    if isinstance(value, nn.Module):
        if args or kwargs:
            raise UsageError(f"{reference} is already a model, so it takes no --arg")
    elif callable(value):
        try:
            inspect.signature(value).bind(*args, **kwargs)
        except TypeError as error:
            raise UsageError(f"cannot call {reference}: {error}; pass its arguments as --arg name=value") from error
        origin = definition(value.__init__ if inspect.isclass(value) else value)
        value = value(*args, **kwargs)
    model, example = value if isinstance(value, (tuple, list)) and len(value) == 2 else (value, None)
    if not isinstance(model, nn.Module):
        raise UsageError(f"{reference} gives a {type(model).__name__}, not an nn.Module or a (model, example) pair")
    file = getattr(sys.modules.get(reference.rpartition(":")[0]), "__file__", None) or reference.rpartition(":")[0]
    return Loaded(model, example, origin=origin or Location(str(Path(file).resolve()), 1))


def _with_place(error: BaseException) -> str:
    place = raised_at(error)
    return describe(error) + (f" (at {place})" if place and not isinstance(error, SyntaxError) else "")


def _load_weights(model: nn.Module, path: str) -> None:
    try:
        if path.endswith(".safetensors"):
            state = libraries.require("safetensors.torch").load_file(path)
        else:
            state = torch.load(path, map_location="cpu", weights_only=True)
    except UsageError:
        raise
    except Exception as error:
        raise UsageError(
            f"cannot read {path!r} safely as a state dict ({type(error).__name__}): fxguard runs no code from a "
            "checkpoint, so save the weights alone, with torch.save(model.state_dict(), path)"
        ) from error
    wanted = model.state_dict().keys()
    for key in ("state_dict", "model_state_dict", "model"):
        state = state[key] if isinstance(state, Mapping) and isinstance(state.get(key), Mapping) else state
    if not isinstance(state, Mapping):
        raise UsageError(f"{path!r} holds a {type(state).__name__}, not a state dict")
    for prefix in ("_orig_mod.", "module.", "model."):
        if state.keys() != wanted and all(str(key).startswith(prefix) for key in state):
            state = {key.removeprefix(prefix): value for key, value in state.items()}
    try:
        model.load_state_dict(state)
    except RuntimeError as error:
        detail = " ".join(" ".join(str(error).splitlines()[1:]).split())
        raise UsageError(f"the weights in {path!r} do not match the model: {detail[:500]}") from error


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
