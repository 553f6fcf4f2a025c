"""Train with the BatchNorm repair (FXG101) and with `drop_last=True`, and compare. Needs scikit-learn for its data.

docs/batch-norm.md credits the data sets and has the figures.
"""

from __future__ import annotations

import statistics
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from scipy import stats
from sklearn import datasets
from tabulate import tabulate
from torch import Tensor, nn

import fxguard

BATCH, EPOCHS, SEEDS = 32, 10, 20
TRAINING_SHARE = 0.75
#: Training at batch 1 takes 32 times the steps for each epoch, so it gets fewer, and a lower learning rate.
SINGLE_EPOCHS, SINGLE_SEEDS, SINGLE_RATE = 2, 5, 0.1

OPTIMIZERS: dict[str, Callable[[nn.Module, float], torch.optim.Optimizer]] = {
    "Adam": lambda model, scale: torch.optim.Adam(model.parameters(), 3e-3 * scale),
    "SGD": lambda model, scale: torch.optim.SGD(model.parameters(), 3e-2 * scale, momentum=0.9),
}


@dataclass(frozen=True)
class Task:
    name: str
    inputs: Tensor
    labels: Tensor
    build: Callable[[], nn.Module]
    is_standardised: bool = True
    seeds: int = SEEDS


@dataclass(frozen=True)
class Result:
    accuracy: float  # on the held-out rows, in percent, just after the last step
    stray_ratios: list[float]  # for each epoch: the norm of the stray row's gradient over the full batches' median


def tumours() -> Task:
    def build() -> nn.Module:
        return nn.Sequential(
            *(nn.Linear(30, 64), nn.BatchNorm1d(64), nn.ReLU()),
            *(nn.Linear(64, 64), nn.BatchNorm1d(64), nn.ReLU()),
            nn.Linear(64, 2),
        )

    inputs, labels = datasets.load_breast_cancer(return_X_y=True)
    return Task("breast cancer", torch.tensor(inputs).float(), torch.tensor(labels), build)


def digits() -> Task:
    def build() -> nn.Module:
        return nn.Sequential(
            *(nn.Conv2d(1, 16, 3, padding=1), nn.ReLU(), nn.Conv2d(16, 32, 3, stride=2), nn.ReLU()),
            *(nn.Conv2d(32, 32, 3), nn.BatchNorm2d(32), nn.ReLU()),  # the image is one pixel by now
            *(nn.Flatten(), nn.Linear(32, 10)),
        )

    inputs, labels = datasets.load_digits(return_X_y=True)
    return Task("digits", torch.tensor(inputs).float().view(-1, 1, 8, 8), torch.tensor(labels), build)


def faint_digits() -> Task:
    """Pixels from 0 to 1, and not standardised. Here a stray row's gradient can undo the training."""
    task = digits()
    return replace(task, name="digits, 0 to 1", inputs=task.inputs / 16, is_standardised=False, seeds=10)


def standardised(inputs: Tensor, training: Tensor) -> Tensor:
    """Each feature of a table, or the one channel of the images, by the statistics of the training rows."""
    axes = 0 if inputs.dim() == 2 else None
    return (inputs - inputs[training].mean(axes)) / inputs[training].std(axes)


def train(task: Task, optimizer_name: str, seed: int, gradient: str | None, batch: int = BATCH) -> Result:
    """With `gradient=None` the model is not repaired, and the last batch is dropped.

    The seed sets the split, the first weights and the order of the rows, so runs with one seed differ in nothing else.
    """
    torch.manual_seed(seed)
    count = int(TRAINING_SHARE * len(task.inputs)) // BATCH * BATCH + 1  # every epoch ends in one row
    training, held_out = torch.randperm(len(task.inputs)).tensor_split([count])
    inputs = standardised(task.inputs, training) if task.is_standardised else task.inputs
    model = task.build()
    if gradient is not None:
        settings = {"batch-norm.gradient": gradient}
        model, report = fxguard.transform(model, inputs[:2], batch=2, mode="train", device="cpu", settings=settings)
        assert report.ok, report
    optimizer = OPTIMIZERS[optimizer_name](model, SINGLE_RATE if batch == 1 else 1)

    stray_ratios = []
    for _ in range(SINGLE_EPOCHS if batch == 1 else EPOCHS):
        batches = training[torch.randperm(count)].split(batch)
        norms = []
        for rows in batches[:-1] if gradient is None else batches:
            optimizer.zero_grad()
            F.cross_entropy(model(inputs[rows]), task.labels[rows]).backward()
            norms.append(float(nn.utils.get_total_norm([p.grad for p in model.parameters()])))
            optimizer.step()
        stray_ratios.append(norms[-1] / statistics.median(norms[:-1]))
    with torch.no_grad():
        is_right = model.eval()(inputs[held_out]).argmax(1) == task.labels[held_out]
    return Result(100 * float(is_right.float().mean()), stray_ratios)


def spread(results: list[Result]) -> str:
    accuracies = [result.accuracy for result in results]
    return f"{statistics.mean(accuracies):.1f} ± {statistics.stdev(accuracies):.1f}"


def paired_difference(results: list[Result], baseline: list[Result]) -> str:
    """The mean over the seeds, with its 95% confidence interval."""
    test = stats.ttest_rel([r.accuracy for r in results], [r.accuracy for r in baseline])
    low, high = test.confidence_interval()
    return f"{(low + high) / 2:+.1f} ({low:+.1f} to {high:+.1f})"


def stray_rows(task: Task, optimizer: str) -> list[list[str]]:
    dropped = [train(task, optimizer, seed, None) for seed in range(task.seeds)]
    rows = [[task.name, optimizer, "drop_last", spread(dropped), f"{min(r.accuracy for r in dropped):.1f}", "", ""]]
    for gradient in ("auto", "pass"):
        results = [train(task, optimizer, seed, gradient) for seed in range(task.seeds)]
        worst = min(result.accuracy for result in results)
        largest = statistics.median(max(result.stray_ratios) for result in results)
        difference = paired_difference(results, dropped)
        rows.append([task.name, optimizer, gradient, spread(results), f"{worst:.1f}", difference, f"{largest:.0f}"])
    return rows


def single_rows(task: Task, optimizer: str) -> list[str]:
    cells = [task.name, optimizer]
    for gradient in ("auto", "stop"):
        cells.append(spread([train(task, optimizer, seed, gradient, batch=1) for seed in range(SINGLE_SEEDS)]))
    return cells


def show(title: str, headers: list[str], rows: list[list[str]]) -> None:
    print(title, tabulate(rows, headers, "github", disable_numparse=True), sep="\n", end="\n\n", flush=True)


if __name__ == "__main__":
    torch.set_num_threads(1)
    tasks = tumours(), digits()
    show(
        f"Batch {BATCH} with a last batch of one",
        ["Data", "Optimizer", "Last row", "Accuracy", "Worst seed", "Against drop_last", "Largest stray gradient"],
        [row for task in (*tasks, faint_digits()) for optimizer in OPTIMIZERS for row in stray_rows(task, optimizer)],
    )
    show(
        f"Batch 1 throughout, {SINGLE_SEEDS} seeds",
        ["Data", "Optimizer", "auto", "stop"],
        [single_rows(task, optimizer) for task in tasks for optimizer in OPTIMIZERS],
    )
