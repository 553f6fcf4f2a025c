"""Time fxguard beside what a user would do instead, as ratios within one run. Needs torchvision."""

import statistics
import subprocess
import sys
import tempfile
import warnings
from pathlib import Path

import torch
from tabulate import tabulate
from timing import Work, medians, paired
from torch import Tensor, nn
from torchvision.models import get_model

import fxguard
from fxguard.core import tree

MODELS = {"resnet50": {}, "vit_b_16": {}, "deeplabv3_resnet50": {"weights_backbone": None}, "mobilenet_v3_large": {}}
SMALL_MODELS = """
from torch import nn

def layers():
    return nn.Sequential(nn.Linear(8, 16), nn.BatchNorm1d(16), nn.ReLU(), nn.Linear(16, 2))

class AsksForItsSize(nn.Linear):
    def forward(self, x):
        return super().forward(x.view(x.size(0), -1))

def asks():
    return nn.Sequential(AsksForItsSize(8, 8), layers())
"""


def check(model: nn.Module, x: Tensor, batch: int = 10**6) -> None:
    fxguard.check(model, x, batch=batch, mode="train", device="cpu")


def export(model: nn.Module, x: Tensor) -> None:
    torch.export.export(model, (x,), dynamic_shapes=({0: torch.export.Dim.AUTO},))


def step(model: nn.Module, x: Tensor) -> None:
    torch.stack([output.mean() for output in tree.tensors(model(x))]).sum().backward()
    model.zero_grad()


def bare_runs(model: nn.Module, x: Tensor) -> None:
    """The real runs of `check` with nothing of fxguard's around them: the example's forward, and a step on one row."""
    model(x)
    try:
        step(model, x[:1])
    except ValueError:  # BatchNorm's; eval mode stands in for the repaired model
        step(model.eval(), x[:1])
        model.train()


def sweep_row(name: str) -> dict[str, float]:
    def works() -> dict[str, Work]:
        model, x = get_model(name, **MODELS[name]), torch.randn(2, 3, 224, 224)
        return {
            "check": lambda: check(model, x),
            "transform": lambda: fxguard.transform(model, x, device="cpu"),
            "export": lambda: export(model, x),
            "step": lambda: step(model, x),
            "bare runs": lambda: bare_runs(model, x),
        }

    times = medians(works)
    ratios = {f"{work} / export": times[work] / times["export"] for work in ("check", "transform", "bare runs")}
    return {**{f"{work}, s": each for work, each in times.items()}, **ratios}


def sweeps() -> None:
    rows = {name: sweep_row(name) for name in MODELS}
    print(tabulate([{"Model": name, **row} for name, row in rows.items()], "keys", "github", floatfmt=".2f"))
    for column in ("check / export", "transform / export", "bare runs / export"):
        print(f"geometric mean of {column}: {statistics.geometric_mean(row[column] for row in rows.values()):.2f}")


def scaling() -> None:
    model, x = get_model("resnet50"), torch.randn(2, 3, 224, 224)
    times = medians(lambda: {"wide": lambda: check(model, x), "narrow": lambda: check(model, x, 64)})
    print(f"a million sizes / 64 sizes: {times['wide'] / times['narrow']:.2f}")

    def blocks(count: int) -> Work:
        layers = [layer for _ in range(count) for layer in (nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Tanh())]
        return lambda: check(nn.Sequential(*layers), torch.randn(8, 8))

    times = medians(lambda: {"shallow": blocks(30), "deep": blocks(300)})
    print(f"ten times the layers, each with a fault: {times['deep'] / times['shallow']:.1f} times the time")


def command_line() -> None:
    def python(*arguments: str) -> Work:
        return lambda: subprocess.run([sys.executable, *arguments], cwd=folder, capture_output=True, check=False)

    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "small.py").write_text(SMALL_MODELS)
        works = {
            "import torch": python("-c", "import torch"),
            "a model of stock layers": python("-m", "fxguard", "check", "small.py:layers", "--input", "8"),
            "a model that asks for its size": python("-m", "fxguard", "check", "small.py:asks", "--input", "8"),
            "importing torch's symbolic shapes": python("-c", "import torch._dynamo, os; os._exit(0)"),
        }
        times = medians(lambda: works, repeats=5)
    for name, each in times.items():
        print(f"{name}: {each:.1f} s, {each / times['import torch']:.2f} times the import")


def overhead() -> None:
    model = get_model("resnet18")
    patched, _ = fxguard.transform(model, torch.randn(2, 3, 32, 32), batch=8, device="cpu")
    tiny, usual = torch.randn(2, 3, 32, 32), torch.randn(32, 3, 32, 32)
    print(f"patched / original forward at batch 2: {paired(lambda: patched(tiny), lambda: model(tiny), 300):.3f}")
    ratio = paired(lambda: step(patched, usual), lambda: step(model, usual), 50)
    print(f"patched / original step at batch 32: {ratio:.3f}")

    softmax, hidden = nn.AdaptiveLogSoftmaxWithLoss(512, 50_000, [2000, 10_000]), torch.randn(512, 512)
    zipf = (50_000 ** torch.rand(512)).long().clamp(max=49_999)
    masked, _ = fxguard.transform(
        softmax, (hidden, zipf), batch=[512], mode="train", device="cpu", settings={"FXG104.zero_gradients": True}
    )
    for name, target in (("Zipf targets", zipf), ("the last cluster empty", zipf.clamp(max=9999))):

        def train(module: nn.Module) -> None:
            module.zero_grad()
            module(hidden, target).loss.backward()

        print(f"masked / stock softmax, {name}: {paired(lambda: train(masked), lambda: train(softmax), 30):.2f}")


PARTS = {part.__name__: part for part in (sweeps, scaling, command_line, overhead)}

if __name__ == "__main__":
    warnings.simplefilter("ignore")
    for warm_up in (check, export):  # both sides pay for their imports here
        warm_up(get_model("resnet18"), torch.randn(2, 3, 64, 64))
    for chosen in sys.argv[1:] or PARTS:
        PARTS[chosen]()
