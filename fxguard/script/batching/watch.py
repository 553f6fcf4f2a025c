"""Put the parts that watch a script's batching together, and give them to the rest of the dry run."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

from torch import nn
from torch.utils.data import DataLoader

from ..inside.model_checks import ModelChecks
from ..inside.switch import Switch
from ..inside.timeline import Pass, Timeline
from .accumulation import Accumulation
from .evaluations import Evaluations
from .findings import ChosenRules
from .printed import PrintedFigures
from .recut import DROPOUTS, RecutPasses


class BatchingWatch:
    def __init__(self, timeline: Timeline, switch: Switch, checks: ModelChecks) -> None:
        rules, recut = ChosenRules(timeline), timeline.orders.recut
        self.evaluations = Evaluations(timeline, switch, checks, rules)
        self.accumulation = Accumulation(timeline, checks, rules)
        self.printed = PrintedFigures(timeline, switch)
        self.recut = RecutPasses(timeline, recut) if recut else None

    def patches(self) -> dict[str, Callable[..., Any]]:
        patches: dict[str, Callable[..., Any]] = {
            "torch.utils.data:DataLoader.__len__": self.evaluations.measuring,
            "accelerate:Accelerator.gather_for_metrics": self.evaluations.gathering,
            "logging:FileHandler.emit": self.printed.logging_to_a_file,
            "torch.utils.tensorboard:SummaryWriter.add_scalar": self.printed.adding_a_scalar,
        }
        if self.recut:
            patches.update({f"torch.nn.functional:{name}": self.recut.without_dropout for name in DROPOUTS})
        return patches

    def begin_pass(self, record: Pass, loader: DataLoader[Any]) -> None:
        self.evaluations.begin(record, loader)

    def batches(self, record: Pass, drawn: Iterator[Any], sampler: Any) -> Iterator[Any]:
        return self.recut.batches(record, drawn, sampler) if self.recut else drawn

    def read(self, record: Pass, samples: int, batch: Any) -> None:
        self.evaluations.read(record, samples, batch)

    def before_computing(self, model: nn.Module) -> None:
        self.evaluations.before_computing(model)
        if self.recut:
            self.recut.before_computing(model)

    def before_backward(self, loss: Any) -> None:
        if self.recut:
            self.recut.before_a_backward()
        self.evaluations.settle()
        self.accumulation.before_backward(loss)

    def finish(self) -> None:
        self.evaluations.settle()
        self.accumulation.finish()
