"""The public functions."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import torch
from torch import fx, nn
from torch.fx.passes.infra.pass_base import PassResult

from .batches import Epoch
from .core import private
from .diagnose import findings
from .diagnose.job import Job, prepare
from .diagnose.options import Options
from .diagnose.rounds import Diagnosis, Key, diagnose
from .emit.emit import emit, emit_in_place
from .errors import UsageError, UsageTypeError, describe
from .report.report import Report
from .run import machine, memory
from .run.sandbox import isolated
from .sizes import LARGEST, SizeSet
from .verify.parity import verify

if TYPE_CHECKING:
    from typing_extensions import Unpack


def check(model: nn.Module, example: Any = None, **options: Unpack[Options]) -> Report:
    """Find the batch sizes at which `model` fails. The model is left as it was.

    `example` is a tensor, a tuple of positional inputs, a mapping of keyword inputs, or a function from a batch size
    to one of those. `batch` is N for every size from 1 to N (default 256), a range, an iterable of sizes, an `Epoch`
    or a DataLoader. docs/api.md has the other options.
    """
    with isolated():
        diagnosis = diagnose(prepare(model, example, options), thorough=False)
        if diagnosis.lost:
            return findings.after_lost_device(diagnosis, diagnosis.lost, transformed=False)
        return _finish(findings.build(diagnosis), diagnosis)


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
        if job.subject(True).is_meta:
            raise UsageError("a repair cannot be verified on the meta device: use fxguard.check, or load the weights")
        withdrawn: dict[Key, str] = {}
        while True:
            diagnosis = diagnose(job, thorough=True, withdrawn=withdrawn)
            try:
                parity, wrong = ([], {}) if diagnosis.lost else verify(diagnosis)
            except machine.DeviceLost as lost:
                diagnosis.lost = lost
            if diagnosis.lost:
                report = findings.after_lost_device(diagnosis, diagnosis.lost, transformed=True)
                return (model if inplace else emit(model, [])), report
            if not wrong:
                break
            withdrawn.update(wrong)
        plan = [(replace(s, module=".".join(filter(None, (job.prefix, s.module)))), r) for s, r in diagnosis.repairs]
        patched = emit(model, plan)
        report = _finish(findings.build(diagnosis, patched, parity, withdrawn), diagnosis)
        if inplace:
            emit_in_place(model, plan)
    return (model if inplace else patched), report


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
    """One rule as a pass for fx's `PassManager`."""

    def run(module: fx.GraphModule) -> PassResult:
        alone = options.copy()
        alone["select"] = [rule]
        patched, report = transform(module, example, **alone)
        changed = any(finding.fixed for finding in report.findings)
        return PassResult(patched if changed else module, changed)

    run.__name__ = run.__qualname__ = f"fxguard:{rule}"
    return run


def _finish(report: Report, diagnosis: Diagnosis) -> Report:
    job = diagnosis.job
    if job.batches.epoch:
        report = replace(report, notes=(*_about_epoch(report, job, job.batches.epoch), *report.notes))
    if job.budget:
        training = bool(job.budget.optimizer) or job.modes == (True,)
        runs = [run for study in diagnosis.rounds[0].studies for run in study.runs]
        compiled = any(
            r.extension or r.needs_data or any(private.is_foreign_operator(c.function) for c in r.calls) for r in runs
        )
        subject = job.subject(training).with_repairs(diagnosis.repairs)
        try:
            report = replace(
                report, memory=memory.estimate(subject, job.budget, not compiled and not job.example.lists)
            )
        except machine.DeviceLost as lost:
            report = replace(report, notes=(*report.notes, f"Memory was not estimated: {lost}. {machine.RESTART}"))
        except (Exception, machine.OutOfMemory) as error:
            report = replace(report, notes=(*report.notes, f"Memory was not estimated: {describe(error)}"))
    return report


def _about_epoch(report: Report, job: Job, epoch: Epoch) -> list[str]:
    """Say which step of the epoch fails, and which nearby batch sizes would need no patch."""
    notes = []
    for position, size in enumerate(epoch.steps):
        step = "The last step of each epoch" if position or size != epoch.batch_size else "Each full step"
        for finding in [f for f in report.findings if f.severity == "error" and size in f.sizes][:1]:
            samples = f"{size} sample{'s' * (size != 1)}{' per rank' * (epoch.ranks > 1)}"
            notes.append(f"{step} has {samples} and fails in {finding.module or report.model} ({finding.location}).")
    if not notes:
        return (
            []
            if report.undecided
            else [f"Every step of the epoch works: {' and '.join(map(str, epoch.steps))} samples."]
        )
    span = range(max(epoch.batch_size - 64, 1), min(epoch.batch_size + 64, LARGEST) + 1)
    steps: Mapping[int, tuple[int, ...]] = {n: replace(epoch, batch_size=n).steps for n in span}
    batches = replace(job.batches, requested=SizeSet(size for sizes in steps.values() for size in sizes), epoch=None)
    diagnosis = diagnose(replace(job, batches=batches, time_limit=job.time_limit / 4), thorough=False)
    if diagnosis.lost:
        return [*notes, f"The search for a safe batch size nearby ended with {diagnosis.lost}. {machine.RESTART}"]
    nearby = findings.build(diagnosis)
    unsafe = nearby.failing | nearby.undecided
    safe = [n for n, sizes in steps.items() if sizes and not unsafe & sizes]
    nearest = [n for n in safe if n < epoch.batch_size][-1:] + [n for n in safe if n > epoch.batch_size][:1]
    if nearest:
        notes.append(f"Nearest batch sizes that are safe with no patch: {' and '.join(map(str, nearest))}.")
    else:
        notes.append("No batch size within 64 of this one is known to be safe with no patch.")
    if len(epoch.steps) == 2 and epoch.steps[0] not in report.failing:
        notes.append("drop_last=True also avoids it.")
    return notes
