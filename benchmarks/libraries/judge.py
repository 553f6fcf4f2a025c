"""Transform one model, and hold the report and the patched model against eager runs."""

from __future__ import annotations

import copy
import dataclasses
import time
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

import fxguard

from . import oracle, points
from .results import Outcome, Row
from .subject import EXAMPLE_BATCH, Point, Subject

#: Rules whose faults may raise nothing, make no NaN and keep every rank, so that the oracle cannot see them.
SILENT_RULES = {"FXG201", "FXG204", "FXG305", "FXG308", "FXG309", "FXG311", "FXG316"}
LEAK = "FXG308"

Problem = tuple[Outcome, str]


def judge(name: str, subject: Subject, time_limit: float) -> Row:
    untouched = dataclasses.replace(subject, model=copy.deepcopy(subject.model))
    start = time.perf_counter()
    patched, report = transform(subject, time_limit)
    seconds = time.perf_counter() - start
    before, after = untouched.model.state_dict(), subject.model.state_dict()
    if before.keys() != after.keys() or not all(torch.equal(before[key], after[key]) for key in before):
        return Row(name, Outcome.WRONG_REPAIR, subject.member, ["wrong repair, the original was changed"])
    return dataclasses.replace(hold(name, untouched, patched, report), transform_seconds=round(seconds, 1))


def transform(subject: Subject, time_limit: float) -> tuple[nn.Module, fxguard.Report]:
    def example(batch: int) -> Any:
        return subject.inputs(Point(batch, subject.length))

    options: dict[str, Any] = {"batch": subject.largest_batch, "device": "cpu", "time_limit": time_limit}
    if subject.axis:
        options |= {"axes": {subject.axis: subject.lengths}, "dims": subject.dims}
    return fxguard.transform(subject.model.train(), example(EXAMPLE_BATCH) if subject.dims else example, **options)


def hold(name: str, subject: Subject, patched: nn.Module, report: fxguard.Report) -> Row:
    def verdict(point: Point) -> str:
        return report.verdict(**_named(subject, point))

    example = oracle.example_steps(subject)
    truth = {point: oracle.failure(subject, subject.model, point, example) for point in points.choose(subject, verdict)}
    truth = {point: error for point, error in truth.items() if oracle.OUT_OF_MEMORY not in error}
    problems: list[Problem] = []
    for point, error in truth.items():
        said = verdict(point)
        if said == "works" and error:
            problems.append((Outcome.MISS, f"{point}: {error}"))
        elif said in ("fails", "repaired") and not error:
            codes = _codes_at(subject, report, point)
            if codes & SILENT_RULES:
                problems.append((Outcome.SILENT, f"{point}: {' '.join(sorted(codes))}"))
            elif not oracle.failure_by_chance(subject, point):
                problems.append((Outcome.FALSE_ALARM, f"{point}: {' '.join(sorted(codes))}"))
        if said == "repaired" and (left := oracle.failure(subject, patched, point, example)):
            problems.append((Outcome.WRONG_REPAIR, f"{point}: {left}"))
    working = [point for point, error in truth.items() if not error and verdict(point) == "works"]
    problems += _changed_outputs(subject, patched, working, example)
    reports_a_leak = any(finding.code == LEAK for finding in report.findings)
    if not reports_a_leak and False in example and oracle.mixes_samples(subject, example[False]):
        problems.append((Outcome.SILENT, "samples mix in evaluation, and no leak is reported"))
    if undecided := report.regions.undecided if report.regions else report.undecided:
        reason = report.regions.reason if report.regions else report.undecided.reason
        problems.append((Outcome.UNDECIDED, f"{len(undecided)} points: {reason or report.undecided.reason}"))
    problems.sort(key=lambda problem: list(Outcome).index(problem[0]))
    return Row(
        name,
        problems[0][0] if problems else Outcome.EXACT,
        subject.member,
        problems=[f"{outcome.value}, {text}" for outcome, text in problems],
        findings=sorted({_spell(finding) for finding in report.findings}),
        failures={str(point): error for point, error in truth.items() if error},
        points=sum(verdict(point) != "undecided" for point in truth),
    )


def _changed_outputs(
    subject: Subject, patched: nn.Module, working: list[Point], example: Mapping[bool, oracle.Step]
) -> list[Problem]:
    """The patched model must equal the original bit for bit, at the example and at the first other point that works."""
    problems = []
    for point in [subject.example, *[point for point in working if point != subject.example][:1]]:
        inputs = subject.inputs(point)
        for training, usual in example.items():
            expected = usual if point == subject.example else oracle.step(subject.model, inputs, training)
            if not oracle.step(patched, inputs, training).equals(expected):
                repeats = oracle.step(subject.model, inputs, training).equals(expected)
                outcome = Outcome.WRONG_REPAIR if repeats else Outcome.SILENT
                problems.append((outcome, f"{point}: {'the patched model' if repeats else 'each run'} differs"))
    return problems


def _named(subject: Subject, point: Point) -> dict[str, int]:
    return {"batch": point.batch, subject.axis: point.length} if subject.axis else {"batch": point.batch}


def _codes_at(subject: Subject, report: fxguard.Report, point: Point) -> set[str]:
    return {
        finding.code
        for finding in report.findings
        if finding.severity != "warning"
        and (_named(subject, point) in finding.region if finding.region else point.batch in finding.sizes)
    }


def _spell(finding: fxguard.Finding) -> str:
    kind = "repaired" if finding.fixed else finding.severity
    place = f"{finding.location.file.rpartition('site-packages/')[2]}:{finding.location.line}"
    return f"{finding.code} {kind} {place} {finding.message}"
