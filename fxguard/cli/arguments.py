"""From the values of one model's flags to its request."""

from __future__ import annotations

from typing import Any

from ..errors import UsageError
from . import notation
from .request import Request

_AS_THEY_ARE = ("weights", "weights_key", "example_size", "loader", "loss", "step", "timeout", "debug")


def request(flags: dict[str, Any], repair: bool) -> Request:
    _require_references(flags)
    if not _is_reference(flags["model"]):
        raise UsageError(
            f"cannot read {flags['model']!r} as a model: write package.module:name, file.py:name or zoo:NAME"
        )
    if flags.get("meta") and flags["weights"]:
        raise UsageError("--meta builds a model with no weights, so it cannot take --weights")
    if flags["weights_key"] and not flags["weights"]:
        raise UsageError("--weights-key names a part of a checkpoint: pass --weights too")
    options = {
        key: flags[key]
        for key in ("mode", "device", "target", "time_limit", "read", "memory", "optimizer")
        if flags[key] is not None
    }
    options.update(about_rules(flags))
    if flags["batch_dim"] is not None and not flags["inputs"]:
        options["batch_dim"] = flags["batch_dim"]
    inputs = notation.inputs(list(flags["inputs"]), flags["batch_dim"])
    options.update({**_batch(flags), **_axes(flags, inputs)})
    return Request(
        model=flags["model"],
        repair=repair,
        inputs=inputs,
        arguments=list(map(notation.assignment, flags["arguments"])),
        rules=list(flags["rules"]),
        options=options,
        meta=flags.get("meta", False),
        inplace=flags.get("inplace", False),
        **{name: flags[name] for name in _AS_THEY_ARE},
    )


def about_rules(flags: dict[str, Any]) -> dict[str, Any]:
    """Return the options that choose the rules and their settings."""
    options: dict[str, Any] = {}
    for key in ("select", "ignore"):
        if flags[key]:
            options[key] = [name for text in flags[key] for name in text.split(",")]
    settings = dict(map(notation.assignment, flags["settings"]))
    if None in settings:
        raise UsageError(
            f"cannot read --set {settings[None]!r}: write RULE.SETTING=VALUE, as in batch-norm.gradient=stop"
        )
    return {**options, "settings": settings}


def _is_reference(text: str) -> bool:
    where, _, name = text.rpartition(":")
    return bool(where and name)


def _require_references(flags: dict[str, Any]) -> None:
    for flag in ("loader", "loss", "step"):
        if flags[flag] is not None and not _is_reference(flags[flag]):
            raise UsageError(f"cannot read --{flag} {flags[flag]!r}: write package.module:name or file.py:name")
    if flags["loader"] and (flags["inputs"] or flags["example_size"]):
        raise UsageError("--loader gives the example, so it cannot go with --input or --example-size")


def _batch(flags: dict[str, Any]) -> dict[str, Any]:
    from ..batches import Epoch, parse
    from ..sizes import SizeSet, union

    sizes = None if flags["batch"] is None else notation.sizes(flags["batch"])
    options: dict[str, Any] = {"replicas": flags["replicas"]} if flags["replicas"] else {}
    if flags["distributed"]:
        options["replicas"] = 1
    if flags["dataset_size"]:
        if not isinstance(sizes, int):
            raise UsageError("--dataset-size needs the run's one batch size: pass --batch, such as --batch 128")
        ranks = (flags["replicas"] or 1) if flags["distributed"] else 1
        options["batch"] = Epoch(flags["dataset_size"], sizes, flags["drop_last"], ranks)
    elif flags["drop_last"]:
        raise UsageError("--drop-last describes an epoch: pass --dataset-size too")
    elif sizes is not None:
        options["batch"] = sizes if isinstance(sizes, int) else union(map(SizeSet, sizes))
    parse(options.get("batch", 1))
    return options


def _axes(flags: dict[str, Any], inputs: list[notation.InputSpec]) -> dict[str, Any]:
    from ..sizes import SizeSet, union

    options: dict[str, Any] = {}
    if axes := notation.axes(list(flags["axes"]), inputs):
        options["axes"] = {name: n if isinstance(n, int) else union(map(SizeSet, n)) for name, n in axes.items()}
    if flags["dims"] and inputs:
        raise UsageError("--dims cannot go with --input: write the axis into the shape, as in Bx3xSxS")
    if dims := flags["dims"]:
        options["dims"] = dims if len(dims) > 1 else dims[0]
    return options
