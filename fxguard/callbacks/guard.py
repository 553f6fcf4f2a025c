"""What the guards share: check one loader on every rank, and let all ranks act alike on the result."""

from __future__ import annotations

import logging
import warnings
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

import torch
import torch.distributed as dist
from torch import nn

from ..core import private
from ..core.code import is_users_module
from ..emit.emit import emit_in_place
from ..engine.engine import check_job, transform_job
from ..engine.options import Options, validate
from ..engine.prepare import Length, prepare
from ..errors import UsageError, UsageTypeError, describe
from ..inputs.loader.order import is_loader
from ..isolate.collectives import is_distributed
from ..isolate.sandbox import isolated
from ..repair import Plan
from ..report import words
from ..report.model import fails_anywhere, undecided_anywhere
from ..report.report import Report
from ..steps.stepper import Step

if TYPE_CHECKING:
    from typing_extensions import Unpack

_FROM_THE_TRAINER = ("loss", "step", "example_kwargs", "batch_dim", "replicas")
T = TypeVar("T")
_log = logging.getLogger("fxguard")


class RunWouldFail(RuntimeError):
    """A guard has found that a step of this run fails. `report` says where."""

    def __init__(self, report: Report) -> None:
        super().__init__(report)
        self.report = report

    def __str__(self) -> str:
        return f"fxguard stopped this run before a step that fails.\n\n{self.report}"


class Task(NamedTuple):
    """One loader of a run, with the step that takes its batches."""

    name: str  # reads well after "fxguard did not check"
    loader: Any
    step: Step
    training: bool
    length: Length
    replicas: int = 1


class _Outcome(NamedTuple):
    """Of one rank."""

    report: Report | None = None
    plan: Plan = ()
    obstacle: str = ""  # why there is no report


class Guard:
    def __init__(self, repair: bool = False, **options: Unpack[Options]) -> None:
        """With `repair`, the model is repaired in place. The options are those of `check`."""
        if given := [name for name in _FROM_THE_TRAINER if name in options]:
            raise UsageTypeError(f"a guard takes the model's step and inputs from the trainer: leave {given[0]} out")
        validate(options)
        self.repair, self.options = repair, options
        self.reports: list[Report] = []  # this rank's, one for each loader that was checked
        self._layers_met: set[int] = set()  # a hash for each choice of layers to train

    def forget_layers(self) -> None:
        self._layers_met.clear()

    def trains_other_layers(self, model: nn.Module, goes_by_modes: bool = True) -> bool:
        """Whether the layers that train are not as in any epoch that was checked. Every rank must call this."""
        modes = [
            (path, module.training and goes_by_modes, *_switches(module)) for path, module in model.named_modules()
        ]
        trained = [name for name, weight in model.named_parameters() if weight.requires_grad]
        layers = hash((*modes, *trained))
        is_new = layers not in self._layers_met
        self._layers_met.add(layers)
        return any(_of_all_ranks(is_new))

    def protect(self, model: nn.Module, task: Task, is_early: bool = False, may_change: bool = False) -> bool:
        """Every rank must call this. Returns whether the task is dealt with, which is the same on all of them.

        A task that `is_early` is left for later if it cannot be checked yet, or if its failure may rest on what the run
        has yet to do. `may_change` says that the run will set something that the step reads.
        """
        if self.options.get("mode") == ("eval" if task.training else "train"):
            return True
        model = private.uncompiled(model)
        own = self._outcome(model, task)
        outcomes = _of_all_ranks(own)
        reports = [outcome.report for outcome in outcomes if outcome.report]
        failing = next((report for report in reports if fails_anywhere(report) or not report.parity_holds), None)
        if failing and is_early and (may_change or _fails_whatever_the_batch(failing)):
            return False
        if own.report:
            self.reports.append(own.report)
        if failing:
            raise RunWouldFail(failing)
        if plan := _united([outcome.plan for outcome in outcomes]):
            with torch.inference_mode(False):  # a repair's state must serve in training too
                emit_in_place(model, plan)
        obstacle = next((outcome.obstacle for outcome in outcomes if outcome.obstacle), "")
        if obstacle and is_early:
            return False
        if not is_distributed() or dist.get_rank() == 0:
            _tell(task, reports, obstacle)
        return True

    def _outcome(self, model: nn.Module, task: Task) -> _Outcome:
        """It raises nothing, since the other ranks would wait for ever."""
        if not is_loader(task.loader):
            return _Outcome(
                obstacle=f"its batches come from a {type(task.loader).__name__}, and not from one DataLoader"
            )
        options = self.options.copy()
        options.update({"step": task.step, "mode": "train" if task.training else "eval", "replicas": task.replicas})
        try:
            with isolated():
                job = prepare(model, task.loader, options, task.length)
                if not self.repair:
                    return _Outcome(check_job(job))
                _, report, plan = transform_job(job, model, inplace=True)
                return _Outcome(report, plan or ())
        except Exception as error:
            return _Outcome(obstacle=str(error) if isinstance(error, UsageError) else describe(error))


def _switches(module: nn.Module) -> list[str]:
    """The flags of the user's own that are on, since one may switch a layer in."""
    attributes = private.own_attributes(module) if is_users_module(type(module).__module__) else []
    return [name for name, value in attributes if value is True]


def _fails_whatever_the_batch(report: Report) -> bool:
    """As a model may that has yet to be trained."""
    errors = [finding for finding in report.findings if finding.severity == "error" and not finding.fixed]
    return any(finding.sample is None and not report.checked - finding.sizes for finding in errors)


def _of_all_ranks(own: T) -> list[T]:
    if not is_distributed():
        return [own]
    outcomes = [own] * dist.get_world_size()
    with torch.inference_mode(False):
        dist.all_gather_object(outcomes, own)
    return outcomes


def _united(plans: list[Plan]) -> Plan:
    """Ranks read different samples, so each may have found a fault that the others have not."""
    by_key: dict[Any, Any] = {}
    for plan in plans:
        for site, repair in plan:
            by_key.setdefault((site, type(repair)), (site, repair))
    return list(by_key.values())


def _tell(task: Task, reports: list[Report], obstacle: str) -> None:
    if obstacle:
        warnings.warn(f"fxguard did not check {task.name}: {obstacle}", RuntimeWarning, stacklevel=2)
    if undecided := next(filter(undecided_anywhere, reports), None):
        message = f"fxguard left {task.name} undecided {words.undecided(undecided)}"
        warnings.warn(message, RuntimeWarning, stacklevel=2)
    if with_findings := next((report for report in reports if report.findings), None):
        _log.warning("fxguard checked %s.\n\n%s", task.name, with_findings)
