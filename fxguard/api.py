"""The public functions."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch import fx, nn
from torch.fx.passes.infra.pass_base import PassResult

from .core import private
from .emit.emit import emit_in_place
from .engine.engine import check_job, transform_job, unchecked
from .engine.options import Options
from .engine.prepare import prepare
from .errors import UsageTypeError
from .isolate.sandbox import isolated
from .report import words
from .report.model import undecided_anywhere
from .report.report import Report

if TYPE_CHECKING:
    from typing_extensions import Unpack


def check(model: nn.Module, example: Any = None, **options: Unpack[Options]) -> Report:
    """Find the batch sizes at which `model` fails. The model is left as it was.

    `example` is a DataLoader, a tensor, a tuple of positional inputs, a mapping of keyword inputs, or a function from a
    batch size to such inputs. `batch` is N for every size from 1 to N (default 256, or the loader's own sizes), a
    range, an iterable of sizes, an `Epoch` or a DataLoader. `loss` or `step` brings in the rest of a training step.
    `axes` and `dims` add other axes, such as an image's side. docs/api.md has the other options.
    """
    with isolated():
        try:
            job = prepare(model, example, options)
        except private.Unavailable as error:
            return unchecked(model, options, error, transformed=False)
        return check_job(job)


def transform(
    model: nn.Module, example: Any = None, *, inplace: bool = False, **options: Unpack[Options]
) -> tuple[Any, Report]:
    """Find the batch sizes at which `model` fails, repair it, and verify the repair. Takes the options of `check`.

    Returns a GraphModule that shares the model's parameters and buffers, and the report. With `inplace`, the model
    itself is repaired and returned, with its class intact.
    """
    if private.is_scripted(model) or (isinstance(model, nn.Module) and private.uncompiled(model) is not model):
        raise UsageTypeError("the model is already compiled: transform the eager model, or use fxguard.compile")
    with isolated():
        try:
            job = prepare(model, example, options)
        except private.Unavailable as error:
            return model, unchecked(model, options, error, transformed=True)
        patched, report, plan = transform_job(job, model, inplace)
        if inplace and plan is not None:
            emit_in_place(model, plan)
        return patched, report


def compile(model: nn.Module, example: Any = None, **options: Any) -> Any:
    """`transform`, then `torch.compile`. Options that `transform` does not have go to `torch.compile`.

    `mode` goes to whichever of the two knows its value. The report is the result's `fxguard_report`.
    """
    ours: Any = {key: options.pop(key) for key in list(options) if key in (*Options.__annotations__, "inplace")}
    if ours.get("mode", "both") not in ("both", "train", "eval"):
        options["mode"] = ours.pop("mode")
    if unknown := set(options) - {"fullgraph", "dynamic", "backend", "mode", "options", "disable"}:
        raise UsageTypeError(f"unknown argument {min(unknown)!r}: pass options of fxguard.transform or torch.compile")
    patched, report = transform(model, example, **ours)
    compiled = torch.compile(patched, **options)
    vars(compiled)["fxguard_report"] = report
    return compiled


def as_pass(rule: str, example: Any = None, **options: Unpack[Options]) -> Callable[[fx.GraphModule], PassResult]:
    """One rule as a pass for fx's `PassManager`. It changes only the nodes that it repairs, in a copy of the graph."""

    def run(module: fx.GraphModule) -> PassResult:
        alone = options.copy()
        alone["select"] = [rule]
        patched, report = transform(module, example, **alone)
        if undecided_anywhere(report):  # a pass has no report to say it in
            warnings.warn(
                f"fxguard:{rule} left the model undecided {words.undecided(report)}", RuntimeWarning, stacklevel=2
            )
        changed = any(finding.fixed for finding in report.findings)
        return PassResult(patched if changed else module, changed)

    run.__name__ = run.__qualname__ = f"fxguard:{rule}"
    return run
