"""What the guards share: check one loader on every rank, and let all ranks act alike on the result."""

from __future__ import annotations

import logging
import warnings
from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple, TypeVar

import torch
import torch.distributed as dist
from torch import nn

from ..core import private
from ..core.code import is_users_module
from ..core.models import as_one_module
from ..emit.emit import emit_in_place
from ..engine.engine import Engine
from ..engine.loop import Loop
from ..engine.options import Options, validate
from ..errors import UsageError, UsageTypeError, describe
from ..inputs.loader.order import is_loader
from ..isolate.collectives import is_distributed
from ..repair import Plan, united
from ..report import words
from ..report.model import fails_anywhere, undecided_anywhere
from ..report.report import Report
from ..script.inside import process as script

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


class _Outcome(NamedTuple):
    """What one rank has found."""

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

    def protect(self, loop: Loop, is_early: bool = False, may_change: bool = False) -> bool:
        """Check or repair one loop, and raise RunWouldFail if it fails on any rank. Every rank must call this.

        Returns whether the loop is dealt with, which is the same on all ranks.

        A loop that `is_early` is left for later if it cannot be checked yet, or if its failure may rest on what the run
        has yet to do. `may_change` says that the run will set something that the step reads.
        """
        if script.current is not None:  # a dry run hands the same models to the engine
            script.current.account.has_own_repairs |= self.repair
            return True
        if self.options.get("mode") == ("eval" if loop.training else "train"):
            return True
        model = private.uncompiled(as_one_module(loop.models))
        own = self._outcome(replace(loop, models=model))
        outcomes = _of_all_ranks(own)
        reports = [outcome.report for outcome in outcomes if outcome.report]
        failing = next((report for report in reports if fails_anywhere(report) or not report.parity_holds), None)
        if failing and is_early and (may_change or _fails_whatever_the_batch(failing)):
            return False
        if own.report:
            self.reports.append(own.report)
        if failing:
            raise RunWouldFail(failing)
        # Ranks read different samples, so they may have found different faults.
        if plan := list(united(outcome.plan for outcome in outcomes).values()):
            with torch.inference_mode(False):  # a repair's state must serve in training too
                emit_in_place(model, plan)
        obstacle = next((outcome.obstacle for outcome in outcomes if outcome.obstacle), "")
        if obstacle and is_early:
            return False
        if not is_distributed() or dist.get_rank() == 0:
            _tell(loop, reports, obstacle)
        return True

    def _outcome(self, loop: Loop) -> _Outcome:
        """Check the loop on this rank. It raises nothing, since the other ranks would wait for ever."""
        if not is_loader(loop.batches):
            source = type(loop.batches).__name__
            return _Outcome(obstacle=f"its batches come from a {source}, and not from one DataLoader")
        try:
            engine = Engine(self.options)
            if not self.repair:
                return _Outcome(engine.check(loop))
            _, report, plan = engine.transform(loop, inplace=True)
            return _Outcome(report, plan or ())
        except Exception as error:
            return _Outcome(obstacle=str(error) if isinstance(error, UsageError) else describe(error))


def _switches(module: nn.Module) -> list[str]:
    """Return the flags of the user's own that are on, since one may switch a layer in."""
    attributes = private.own_attributes(module) if is_users_module(type(module).__module__) else []
    return [name for name, value in attributes if value is True]


def _fails_whatever_the_batch(report: Report) -> bool:
    """Whether some fault strikes at every size, as one may in a model that has yet to be trained."""
    errors = [finding for finding in report.findings if finding.severity == "error" and not finding.fixed]
    return any(finding.sample is None and not report.checked - finding.sizes for finding in errors)


def _of_all_ranks(own: T) -> list[T]:
    if not is_distributed():
        return [own]
    outcomes = [own] * dist.get_world_size()
    with torch.inference_mode(False):
        dist.all_gather_object(outcomes, own)
    return outcomes


def _tell(loop: Loop, reports: list[Report], obstacle: str) -> None:
    if obstacle:
        warnings.warn(f"fxguard did not check {loop.name}: {obstacle}", RuntimeWarning, stacklevel=2)
    if undecided := next(filter(undecided_anywhere, reports), None):
        message = f"fxguard left {loop.name} undecided {words.undecided(undecided)}"
        warnings.warn(message, RuntimeWarning, stacklevel=2)
    if with_findings := next((report for report in reports if report.findings), None):
        _log.warning("fxguard checked %s.\n\n%s", loop.name, with_findings)
