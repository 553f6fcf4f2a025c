"""Put the parts of a dry run together, once the script has imported torch."""

from __future__ import annotations

import os
from typing import Any, NoReturn

import torch

from ...core import private
from ...core.location import Location
from ...errors import describe
from ..account import Cause, Stop
from ..batching.watch import BatchingWatch
from ..no_gpu import failures, for_accelerate, parallel
from ..no_gpu.machine import AbsentGpus
from ..ranks import patches as ranks
from ..replay.checkpoints import CheckpointReplay
from ..replay.loaders import LoaderReplay
from ..replay.modules import ModuleReplay
from ..replay.updates import UpdateReplay
from . import call_checks, patches
from .blaming import Blame
from .finite import FiniteWatch, SpoiltBackward
from .loop_calls import LoopCalls
from .model_checks import ModelChecks
from .model_repairs import RepairLog
from .process import ScriptProcess
from .switch import Switch
from .timeline import ScriptStep, Timeline
from .torch_calls import TorchCalls


class Session:
    def __init__(self, process: ScriptProcess) -> None:
        self.process = process
        switch = self.switch = Switch()
        timeline = self.timeline = Timeline(process)
        self.gpus = AbsentGpus(process, switch)
        self.modules = ModuleReplay(timeline, switch, torch.nn.Module.__call__)
        self.repairs = RepairLog(timeline)
        self.loop, self.checks = LoopCalls(timeline), ModelChecks(timeline, self.repairs)
        self.batching = BatchingWatch(timeline, switch, self.checks)
        self.loaders = LoaderReplay(timeline, switch, self.modules, self.batching)
        self.finite = FiniteWatch(timeline, self._halt_at_value)
        self.blame = Blame(timeline, self.loop, self.checks, self.loaders)
        self.modules.before_computing = self._before_computing
        timeline.at_end_of_computed_step.append(self._look_at_losses)
        self.modules.at_first_call = self._at_first_call
        self.calls = TorchCalls(timeline, switch, self.modules, self.loop, self.finite, self.batching)
        switch.handler = self.calls.handle

    @staticmethod
    def start(process: ScriptProcess) -> Session:
        if not private.REPLAYING.works:
            process.halt(Stop(Cause.UNDECIDED, private.REPLAYING.account))
        session = Session(process)
        timeline, switch = session.timeline, session.switch
        updates = UpdateReplay(
            timeline, switch, session.finite, session.modules.gradients, session.batching.accumulation
        )
        checkpoints = CheckpointReplay(timeline, switch, session.modules.bodies)
        patches.apply(timeline, switch, session.modules, session.loaders, updates, checkpoints, session.checks)
        for own in (session.gpus.patches(), parallel.patches(session.gpus), for_accelerate.patches(session.gpus)):
            patches.put_in_place(own)
        patches.put_in_place(ranks.of(session.modules, session.gpus))
        patches.put_in_place(session.batching.patches())
        session.batching.printed.tap_streams()
        switch.__enter__()
        os.register_at_fork(after_in_child=switch.leave)
        return session

    def stop_for_want_of_a_gpu(self, error: BaseException, line: Location) -> Stop | None:
        return failures.stop_for(self.gpus, error, line)

    def stop_at(self, error: BaseException, line: Location) -> Stop:
        with self.switch.off():
            self.modules.watch = None
            try:
                self.batching.evaluations.settle()
                return self.blame.for_error(error, line)
            except Exception as own:
                reason = f"the script fails at {line} ({describe(error)}), and so does fxguard ({describe(own)})"
                return Stop(Cause.UNDECIDED, reason)

    def holds_memory(self) -> bool:
        return bool(self.modules.lender.ready or self.modules.gradients.kept)

    def finish(self) -> None:
        """The script has reached its end."""
        with self.switch.off():
            self.timeline.end_step()
            self.batching.finish()
        if self.modules.last_error and self.process.account.stop is None:
            error, line = self.modules.last_error
            reason = f"the script catches an error of its model at {line}, and calls no model after that ({error})"
            self.process.account.stop = Stop(Cause.UNDECIDED, reason)

    def _before_computing(
        self, model: torch.nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], is_new: bool
    ) -> None:
        self.checks.before_computing(model, args, kwargs, is_new)
        self.batching.before_computing(model)

    def _at_first_call(self, model: torch.nn.Module) -> None:
        self.repairs.at_first_call(model)
        if self.calls.edited_lines:
            self.calls.edited_lines.observed.add_model(model)

    def _look_at_losses(self, step: ScriptStep) -> None:
        while self.loop.broadcasting:
            if finding := call_checks.explain_broadcast(self.loop.broadcasting.pop(), self.checks):
                self.checks.report(finding)

    def _halt_at_value(self, spoilt: SpoiltBackward) -> NoReturn:
        with self.switch.off():
            self.process.halt(self.blame.for_value(spoilt, self.finite.origin))
