"""The options of `check` and `transform`, checked and with their defaults."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Literal, NamedTuple, TypedDict

import torch

from .. import batches
from ..contract.faults import Rule
from ..core import project
from ..diagnose import registry
from ..errors import UsageError, UsageTypeError
from ..grid import BATCH_AXIS, require_small_enough
from ..inputs import placement
from ..inputs.loader.order import is_loader, refuse_a_wrapper
from ..sizes import SizeSet
from ..source import acceptances
from ..source.acceptances import Acceptance
from ..steps import from_options
from ..verify.memory import Budget, bytes_in

DEFAULT_BATCH = 256
DEFAULT_TIME_LIMIT = 300


class Options(TypedDict, total=False):
    """The keyword arguments of `check` and `transform`. docs/api.md describes each."""

    example_kwargs: Mapping[str, Any] | None
    loss: Callable[..., Any] | None
    step: Callable[..., Any] | None
    batch: Any
    batch_dim: Any
    axes: Mapping[str, Any] | None
    dims: Any
    replicas: int | None
    mode: Literal["both", "train", "eval"]
    device: str | torch.device | None
    target: Literal["cpu", "cuda"] | None
    select: str | Iterable[str] | None
    ignore: str | Iterable[str] | None
    accept: str | Mapping[str, str] | Iterable[str | Mapping[str, str]] | None
    rules: Iterable[Rule | type[Rule]]
    settings: Mapping[str, Any] | None
    time_limit: float
    read: str | int | None
    memory: str | int | None
    optimizer: str | None


class CheckedOptions(NamedTuple):
    """The options that do not depend on the model, checked and with their defaults."""

    requested: SizeSet | None  # None if a loader has yet to be read for them
    epoch: batches.Epoch | None
    axes: dict[str, SizeSet] | None  # None if a loader is to give them
    replicas: int | None
    mode: str
    device: torch.device | None
    target: str
    time_limit: float
    read_bytes: float | None  # None leaves it to the policy
    rules: list[Rule]
    budget: Budget | None
    accept: list[Acceptance]
    accept_in_project: list[Acceptance]  # from [tool.fxguard], unless `accept` is given


def validate(options: Mapping[str, Any]) -> CheckedOptions:
    """Check the options that do not depend on the model."""
    if unknown := set(options) - set(Options.__annotations__):
        raise UsageTypeError(f"unknown argument {min(unknown)!r}: pass any of {', '.join(Options.__annotations__)}")
    from_options.require_usable(options.get("loss"), options.get("step"))
    batch = options.get("batch")
    refuse_a_wrapper(batch)
    requested, epoch = (None, None) if batch is None or is_loader(batch) else batches.parse(batch)
    axes = _axes(options.get("axes"))
    if axes and not is_loader(batch):
        require_small_enough({**({BATCH_AXIS: requested} if requested else {}), **axes})
    if options.get("dims") is not None and options.get("batch_dim") is not None:
        raise UsageError("dims says where the batch is, so it cannot go with batch_dim: leave batch_dim out")
    replicas = None if options.get("replicas") is None else batches.positive(options["replicas"], "replicas")
    mode = _one_of("mode", options.get("mode", "both"), ("both", "train", "eval"))
    device = _device(options.get("device"))
    target = _one_of("target", options.get("target") or _default_target(device), ("cpu", "cuda"))
    seconds = options.get("time_limit", DEFAULT_TIME_LIMIT)
    if isinstance(seconds, bool) or not isinstance(seconds, (int, float)) or not seconds >= 0:
        raise UsageError(f"time_limit must be a number of seconds, zero or more, got {seconds!r}")
    rules = registry.choose(
        options.get("select"), options.get("ignore"), options.get("rules", ()), options.get("settings")
    )
    budget = Budget.parse(options.get("memory"), options.get("optimizer"))
    accept = acceptances.parse(options.get("accept"))
    known = [*registry.installed(), *rules] if accept else []
    for acceptance in accept:
        registry.lookup(acceptance.code, {rule.code: rule for rule in known}.values())
    in_project = _accepted_in_project() if options.get("accept") is None else []
    return CheckedOptions(
        requested=requested,
        epoch=epoch,
        axes=axes,
        replicas=replicas,
        mode=mode,
        device=device,
        target=target,
        time_limit=min(seconds, 1e9),
        read_bytes=_read_bytes(options.get("read")),
        rules=rules,
        budget=budget,
        accept=accept,
        accept_in_project=in_project,
    )


def _read_bytes(read: Any) -> float | None:
    if read is None:
        return None
    if isinstance(read, str) and read.strip().lower() == "all":
        return math.inf
    if amount := bytes_in(read):
        return amount
    raise UsageError(f'read must be "all", or a size with its unit such as "8GiB", got {read!r}')


def _accepted_in_project() -> list[Acceptance]:
    settings = project.find_settings()
    if settings is None:
        return []
    try:
        return acceptances.parse(settings.table.get("accept"))
    except UsageError as error:
        raise UsageError(f"{settings.file}: {error}") from None


def _axes(axes: Any) -> dict[str, SizeSet] | None:
    if axes is None:
        return None
    if not isinstance(axes, Mapping):
        raise UsageTypeError(f'axes must map names to sizes, as in axes={{"side": range(32, 513)}}, got {axes!r}')
    for name in axes:
        if name == BATCH_AXIS:
            raise UsageError("axes names 'batch', which has an option of its own: pass those sizes as batch=")
        if not isinstance(name, str) or not name.isidentifier() or name == "_":
            raise UsageError(f"{name!r} cannot name an axis: pass one word, such as 'side' or 'length'")
    return {name: batches.sizes_from(sizes, f"axes[{name!r}]") for name, sizes in axes.items()}


def _one_of(name: str, value: Any, allowed: tuple[str, ...]) -> str:
    if value not in allowed:
        raise UsageError(f"{name} must be one of {', '.join(map(repr, allowed))}, got {value!r}")
    return str(value)


def _default_target(device: torch.device | None) -> str:
    may_use_cuda = torch.cuda.is_available() if device is None else device.type == "cuda"
    return "cuda" if may_use_cuda and placement.is_nvidias() else "cpu"


def _device(name: str | torch.device | None) -> torch.device | None:
    if name is None:
        return None
    try:
        device = torch.device(name)
    except (RuntimeError, TypeError):
        device = torch.device("meta")
    if device.type not in ("cpu", "cuda", "mps", "xpu"):
        raise UsageError(f'device must be "cpu", "mps", "xpu" or a CUDA device such as "cuda:0", got {name!r}')
    if device.type == "cuda" and (device.index or 0) >= (torch.cuda.device_count() if torch.cuda.is_available() else 0):
        raise UsageError(
            f'device="{name}", but no such CUDA GPU is available: pass device="cpu", with target="cuda" to apply '
            "CUDA's size limits without one"
        )
    return device
