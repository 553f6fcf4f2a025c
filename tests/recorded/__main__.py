"""cd tests && python -m recorded zoo|fuzz: write that file of reports anew."""

import os
import sys
import warnings
from pathlib import Path

import torch

import fxguard
from fuzz.judge import judge_repairs, judge_sizes
from fuzz.lengths import judge_grid
from fxguard import models_zoo

HERE = Path(__file__).parent
SEEDS, REPAIR_EVERY, GRID_EVERY = 200, 5, 4


def spell(title, report):
    """The text of a report, after the sets of sizes that the text leaves out."""
    lines = [f"==== {title}", f"ran {report.ran}; inferred {report.inferred}; undecided {report.undecided}"]
    if report.regions:
        lines.append(f"points inferred: {report.regions.inferred}; undecided: {report.regions.undecided}")
    if report.parity:
        lines.append("parity at " + ", ".join(f"{entry.mode} {entry.size}" for entry in report.parity))
    return "\n".join([*lines, report.render(verbose=True)]) + "\n"


def zoo():
    for name in models_zoo.names():
        entry = models_zoo.load(name)
        yield spell(f"check {name}", fxguard.check(entry.model, entry.example, device="cpu", **entry.options))
        patched, report = fxguard.transform(entry.model, entry.example, batch=70, device="cpu", **entry.options)
        yield spell(f"transform {name}", report)
        for node in patched.graph.nodes:
            if facts := node.meta.get("fxguard"):
                yield f"node {node.name}: {facts}\n"


def fuzz():
    for seed in range(SEEDS):
        yield spell(f"sizes {seed}", judge_sizes(seed).report)
        if seed % GRID_EVERY == 0:
            yield spell(f"grid {seed}", judge_grid(seed).report)
        if seed % REPAIR_EVERY == 0:
            yield spell(f"repairs {seed}", judge_repairs(seed))


warnings.simplefilter("ignore")
torch.set_num_threads(1)
os.chdir(HERE.parents[1])  # reports name files from the working directory
name = sys.argv[1]
(HERE / f"{name}.txt").write_text("".join({"zoo": zoo, "fuzz": fuzz}[name]()), "utf-8")
