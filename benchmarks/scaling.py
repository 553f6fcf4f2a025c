"""How the work of `check` grows, at a usual size and at ten times that, as ratios within one run. Needs only torch."""

import gc
import runpy
import statistics
import tempfile
import time
import warnings
from pathlib import Path
from unittest import mock

import torch
from tabulate import tabulate
from torch import nn

import fxguard
from fxguard.contract.records import Case
from fxguard.sweep.runner import Runner

WIDTH = 8
TIME_LIMIT = 5
FOLDER = tempfile.TemporaryDirectory()


class Head(nn.Linear):
    def forward(self, x):
        return super().forward(x).squeeze()


class Heads(nn.ModuleList):
    def forward(self, x):
        return [head(x) for head in self]


class Stage(nn.Linear):
    """Raises at batch 1, and so hides the stages after it."""

    def forward(self, x):
        return super().forward(x).squeeze().softmax(1)


class Loop(nn.GRUCell):
    def forward(self, frames):
        state = None
        for frame in frames.unbind(1):
            state = super().forward(frame, state)
        return state


class Pairs(nn.Linear):
    def forward(self, x):
        z = super().forward(x if x.sum() < 1e9 else -x)  # it reads its data, so no symbolic run helps
        return (z[:, None] - z).abs().sum((1, 2))


def heads(count):
    return Heads(Head(WIDTH, 1) for _ in range(count)), torch.randn(4, WIDTH)


def stages(count):
    return nn.Sequential(*(Stage(WIDTH, WIDTH) for _ in range(count))), torch.randn(4, WIDTH)


def stages_of_their_own(count):
    """Each stage has its own line of code, so that no two can be taken for one fault."""
    lines = "".join(f"        x = self[{i}](x).squeeze().softmax(1)\n" for i in range(count))
    path = Path(FOLDER.name, f"stages{count}.py")
    opening = "from torch import nn\nclass Net(nn.ModuleList):\n    def forward(self, x):\n"
    path.write_text(f"{opening}{lines}        return x\n")
    return runpy.run_path(str(path))["Net"](nn.Linear(WIDTH, WIDTH) for _ in range(count)), torch.randn(4, WIDTH)


def loop(steps):
    return Loop(WIDTH, WIDTH), torch.randn(4, steps, WIDTH)


def seconds(model, example, **options):
    gc.collect()
    start = time.perf_counter()
    fxguard.check(model, example, device="cpu", **options)
    return time.perf_counter() - start


def growth():
    rows = []
    for name, build, usual in (
        ("heads", heads, 16),
        ("stages", stages, 4),
        ("stages, each on its own line", stages_of_their_own, 4),
        ("steps of a loop", loop, 300),
    ):
        small, large = (statistics.median(seconds(*build(n)) for _ in range(3)) for n in (usual, 10 * usual))
        rows.append([f"{usual} {name}", small, large, large / small])
    print(tabulate(rows, ["Usual size", "s", "Ten times that, s", "Ratio"], "github", floatfmt=".1f"))


def limit():
    for count in (40, 400):
        taken = seconds(*stages(count), time_limit=TIME_LIMIT)
        print(f"{count} stages, time taken / time_limit of {TIME_LIMIT} s: {taken / TIME_LIMIT:.2f}")


def footprint():
    """The estimate from runs of up to 4 rows, against the bytes that a real run makes."""
    with mock.patch.object(Runner, "run", autospec=True, side_effect=Runner.run) as run:
        fxguard.check(Pairs(WIDTH, WIDTH), torch.randn(4, WIDTH), batch=4, mode="eval", device="cpu")
    runner = run.call_args.args[0]
    estimates = {size: runner.bytes_at(Case(size)) for size in (256, 2560)}
    for size, estimate in estimates.items():
        made = runner.run(Case(size), timed=False).trace.bytes
        print(f"a table of pairs at batch {size}, estimated / made bytes: {estimate / made:.2f}")


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    seconds(*heads(2))  # pays for the imports
    growth()
    limit()
    footprint()
