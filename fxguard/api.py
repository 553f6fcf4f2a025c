"""The public functions."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch import fx, nn
from torch.fx.passes.infra.pass_base import PassResult

from .core.models import Models, as_one_module
from .emit.emit import emit_in_place
from .engine.engine import Engine
from .engine.loop import Loop
from .engine.options import Options
from .errors import UsageTypeError
from .isolate.sandbox import isolated
from .report import words
from .report.model import undecided_anywhere
from .report.report import Report

if TYPE_CHECKING:
    from typing_extensions import Unpack


def check(model: Models, example: Any = None, **options: Unpack[Options]) -> Report:
    """Find the batch sizes at which `model` fails. The model is left as it was.

    `example` is a DataLoader, a tensor, a tuple of positional inputs, a mapping of keyword inputs, or a function from a
    batch size to such inputs. `batch` is N for every size from 1 to N (default 256, or the loader's own sizes), a
    range, an iterable of sizes, an `Epoch` or a DataLoader. `loss` or `step` brings in the rest of a training step.
    `axes` and `dims` add other axes, such as an image's side. `model` may be a dict or a list of several models,
    which `step` then uses together. docs/api.md has the other options.
    """
    return Engine(options).check(Loop(model, example))


def transform(
    model: Models, example: Any = None, *, inplace: bool = False, **options: Unpack[Options]
) -> tuple[Any, Report]:
    """Find the batch sizes at which `model` fails, repair it, and verify the repair. Takes the options of `check`.

    Returns a GraphModule that shares the model's parameters and buffers, and the report. With `inplace`, the model
    itself is repaired and returned, with its class intact. Several models come back as they were given, in a dict or
    a list.
    """
    patched, report, plan = Engine(options).transform(Loop(model, example), inplace)
    if inplace and plan is not None:
        with isolated():
            emit_in_place(as_one_module(model), plan)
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
    if not isinstance(model, nn.Module) and isinstance(model, (dict, list, tuple)):
        raise UsageTypeError(
            "fxguard.compile takes one model: transform several, and pass each result to torch.compile"
        )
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
