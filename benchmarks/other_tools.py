"""What `torch.export`, Opacus's validator, Lightning's `fast_dev_run` and fxguard say about the same small models.

Needs Lightning and Opacus. docs/other-tools.md has the result.
"""

from __future__ import annotations

import contextlib
import io
import logging
import warnings
from collections.abc import Callable
from importlib import metadata
from typing import Any, NamedTuple

import lightning
import torch
from opacus.validators import ModuleValidator
from tabulate import tabulate
from torch import Tensor, nn
from torch.utils.data import DataLoader

import fxguard
from fxguard import models_zoo
from fxguard.core import tree
from fxguard.errors import describe

LARGEST = 128
NORMS = {"batch_norm": nn.BatchNorm1d, "healthy": nn.LayerNorm}  # any other job is a model of the zoo


class Job(NamedTuple):
    """An epoch of two full batches and a short one."""

    name: str
    batch: int
    last_batch: int

    def build(self) -> tuple[nn.Module, Tensor]:
        if norm := NORMS.get(self.name):
            return nn.Sequential(nn.Linear(8, 16), norm(16), nn.Linear(16, 2)), torch.randn(4, 8)
        entry = models_zoo.load(self.name)
        return entry.model, entry.example


JOBS = [
    Job("batch_norm", 8, 1),
    Job("pspnet", 8, 1),
    Job("pooled_classifier", 8, 1),
    Job("dcn", 128, 117),
    Job("lstm_tagger", 8, 5),
    Job("sentiment", 8, 5),
    Job("healthy", 8, 1),
]


class Training(lightning.LightningModule):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def training_step(self, batch: Tensor, batch_idx: int) -> Tensor:
        return torch.stack([output.mean() for output in tree.tensors(self.model(batch))]).sum()

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), lr=1e-3)


def fit(job: Job, **limit: Any) -> str:
    model, example = job.build()
    rows = [example[number % len(example)] for number in range(2 * job.batch + job.last_batch)]
    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
    lightning.Trainer(accelerator="cpu", **quiet, **limit).fit(Training(model), DataLoader(rows, job.batch))
    return "passes"


def export(job: Job) -> str:
    model, example = job.build()
    torch.export.export(model, (example,), dynamic_shapes=({0: torch.export.Dim("batch", min=1, max=LARGEST)},))
    return "exports"


def validate(job: Job) -> str:
    errors = ModuleValidator.validate(job.build()[0])
    return f"{len(errors)} x {describe(errors[0])}" if errors else "valid"


def check(job: Job) -> str:
    report = fxguard.check(*job.build(), batch=LARGEST, mode="train", device="cpu")
    return "; ".join(dict.fromkeys(f"{finding.code} at {finding.sizes}" for finding in report.findings)) or "safe"


TOOLS: dict[str, Callable[[Job], str]] = {
    "a whole epoch": lambda job: fit(job, max_epochs=1),
    "fast_dev_run": lambda job: fit(job, fast_dev_run=True),
    "torch.export": export,
    "ModuleValidator": validate,
    "fxguard.check": check,
}


def answer(tool: Callable[[Job], str], job: Job) -> str:
    try:
        with contextlib.redirect_stderr(io.StringIO()):  # a failed export prints its graph
            return tool(job)
    except Exception as error:
        return f"raises {type(error).__name__}: {' '.join(str(error).split())}"


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    logging.disable()
    print(", ".join(f"{name} {metadata.version(name)}" for name in ("torch", "lightning", "opacus")))
    for job in JOBS:
        rows = [(name, answer(tool, job)) for name, tool in TOOLS.items()]
        print(f"\n{job.name}, at batch {job.batch} with a last batch of {job.last_batch}")
        print(tabulate(rows, tablefmt="plain", maxcolwidths=[None, 100]), flush=True)
