"""The public functions."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import torch
from torch import fx, nn
from torch.fx.passes.infra.pass_base import PassResult

from .core import private
from .diagnose import findings
from .diagnose.advice import with_advice
from .diagnose.job import prepare
from .diagnose.nodes import Nodes
from .diagnose.options import Options
from .diagnose.rounds import diagnose
from .emit.emit import Graphs, emit, emit_in_place
from .errors import UsageError, UsageTypeError
from .report.report import Report
from .run.sandbox import isolated
from .verify.parity import diagnose_and_verify

if TYPE_CHECKING:
    from typing_extensions import Unpack


def check(model: nn.Module, example: Any = None, **options: Unpack[Options]) -> Report:
    """Find the batch sizes at which `model` fails. The model is left as it was.

    `example` is a tensor, a tuple of positional inputs, a mapping of keyword inputs, or a function from a batch size
    to one of those. `batch` is N for every size from 1 to N (default 256), a range, an iterable of sizes, an `Epoch`
    or a DataLoader. docs/api.md has the other options.
    """
    with isolated():
        diagnosis = diagnose(prepare(model, example, options), prove_again=False)
        if diagnosis.lost:
            return findings.after_lost_device(diagnosis, diagnosis.lost, transformed=False)
        return with_advice(findings.build(diagnosis), diagnosis)


def transform(
    model: nn.Module, example: Any = None, *, inplace: bool = False, **options: Unpack[Options]
) -> tuple[Any, Report]:
    """Find the batch sizes at which `model` fails, repair it, and verify the repair. Takes the options of `check`.

    Returns a GraphModule that shares the model's parameters and buffers, and the report. With `inplace`, the model
    itself is repaired and returned, with its class intact.
    """
    if isinstance(model, torch.jit.ScriptModule) or (
        isinstance(model, nn.Module) and private.uncompiled(model) is not model
    ):
        raise UsageTypeError("the model is already compiled: transform the eager model, or use fxguard.compile")
    with isolated():
        job = prepare(model, example, options)
        if job.program(True).is_meta:
            raise UsageError("a repair cannot be verified on the meta device: use fxguard.check, or load the weights")
        diagnosis, parity = diagnose_and_verify(job, inplace)
        if diagnosis.lost:
            report = findings.after_lost_device(diagnosis, diagnosis.lost, transformed=True)
            return (model if inplace else emit(model, [])), report
        plan = [(replace(site, module=job.path_of(site.module)), repair) for site, repair in diagnosis.repairs]
        patched = emit(model, plan, (diagnosis.graphs or Graphs()).moved(job.path_of))
        inner = patched.get_submodule(job.prefix)
        report = with_advice(findings.build(diagnosis, inner, parity), diagnosis)
        if inplace:
            emit_in_place(model, plan)
            return model, report
        nodes = Nodes(diagnosis, inner)
        nodes.annotate(patched)
        return patched, replace(report, notes=(*report.notes, *nodes.notes()))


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
        if report.undecided:  # a pass has no report to say it in
            message = f"fxguard:{rule} left batch {report.undecided} undecided: {report.undecided.reason}"
            warnings.warn(message, RuntimeWarning, stacklevel=2)
        changed = any(finding.fixed for finding in report.findings)
        return PassResult(patched if changed else module, changed)

    run.__name__ = run.__qualname__ = f"fxguard:{rule}"
    return run
