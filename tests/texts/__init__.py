"""The text that a user reads for each rule. The `.txt` files here hold it, and `make texts` writes them anew."""

import contextlib
import functools
import os
import tempfile
from pathlib import Path

import torch
from torch import nn

import fxguard
from dry_runs import dry_run
from fxguard import models_zoo
from fxguard.report import dry_run_formats
from fxguard.script.orders import Budgets

HERE = Path(__file__).parent


class Pairs(nn.Linear):
    def forward(self, x):
        return super().forward(x) if len(x) != 5 else x.sum(2)


class TimeFirst(nn.LSTM):
    def forward(self, x):
        return super().forward(x)[0]


def of_the_zoo(name):
    entry = models_zoo.load(name)
    return fxguard.check(entry.model, entry.example, batch=70, device="cpu", **entry.options)


def healthy():
    return fxguard.transform(nn.Linear(4, 2), torch.randn(4, 4), device="cpu")[1]


def repaired():
    model = nn.Sequential(nn.Linear(4, 3), nn.BatchNorm1d(3))
    return fxguard.transform(model, torch.randn(4, 4), batch=fxguard.Epoch(33, 8), device="cpu")[1]


def unexplained():
    return fxguard.check(Pairs(4, 2), torch.randn(4, 4), batch=8, device="cpu")


def time_first():
    return fxguard.check(TimeFirst(4, 2), torch.randn(7, 3, 4), batch=8, device="cpu")


def large_batch_norm():
    model = nn.Sequential(nn.BatchNorm1d(2)).half()
    return fxguard.check(model, torch.randn(4, 2, 3).half(), batch=10**6, mode="train", device="cpu", target="cuda")


class Deformable(nn.Module):
    def __init__(self):
        from torchvision.ops import DeformConv2d

        super().__init__()
        self.conv = DeformConv2d(2, 2, 3, padding=1)

    def forward(self, x):
        return self.conv(x, x.repeat(1, 9, 1, 1))


def divisor_cliff():
    return fxguard.check(Deformable(), torch.randn(2, 2, 3, 3), batch=[64, 67], mode="train", device="cpu")


START = """
    torch.manual_seed(0)
    model = nn.Linear(4, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    data = TensorDataset(torch.randn(33, 4), torch.linspace(0, 4, 33)[:, None])
"""
SCRIPTS = {
    "dry-run-healthy": """
        loader = DataLoader(data, 8)
        for x, y in loader:
            F.mse_loss(model(x), y).backward()
            optimizer.step(), optimizer.zero_grad()
    """,
    "dry-run-crash": """
        def export():
            torch.save(model, "model.pt")

        model = nn.Sequential(model, nn.BatchNorm1d(1))
        train_loader = DataLoader(data, 8)
        for x, y in train_loader:
            F.mse_loss(model(x), y).backward()
            optimizer.step(), optimizer.zero_grad()
    """,
    "FXG501": """
        val_loader = DataLoader(data, 8, drop_last=True)
        for x, _ in val_loader:
            model(x)
    """,
    "FXG502": """
        def collate(samples):
            return torch.stack([x for x, _ in samples]).squeeze()

        loader = DataLoader(data, 8, collate_fn=collate)
        for x in loader:
            model(x)
    """,
    "FXG503": """
        loader, total = DataLoader(data, 16), 0.0
        for x, y in loader:
            total += F.mse_loss(model(x), y).item()
        print(f"loss {total / len(loader):.1f}")
    """,
    "FXG504": """
        loader = DataLoader(data, 3)
        for step, (x, y) in enumerate(loader):
            F.mse_loss(model(x), y).backward()
            if step % 4 == 3:
                optimizer.step(), optimizer.zero_grad()
    """,
}
#: The first model of the zoo stands for its rule.
MODELS = {models_zoo.load(name).code: functools.partial(of_the_zoo, name) for name in reversed(models_zoo.names())}
MODELS |= {"FXG001": unexplained, "FXG403": large_batch_norm, "FXG404": divisor_cliff}
MODELS |= {"healthy": healthy, "repaired": repaired, "time-first": time_first}


@contextlib.contextmanager
def in_folder(folder):
    start = os.getcwd()
    os.chdir(folder)
    try:
        yield
    finally:
        os.chdir(start)


def text_of(name):
    """Reports name files from the working directory."""
    torch.manual_seed(0)
    if name in MODELS:
        with in_folder(HERE.parents[1]):
            return MODELS[name]().render()
    with tempfile.TemporaryDirectory() as folder, in_folder(folder):
        report = dry_run(START, SCRIPTS[name], budgets=Budgets())
        return dry_run_formats.render(report, "text")
