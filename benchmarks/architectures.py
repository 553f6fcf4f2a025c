"""Hold fxguard's report against running every size, on third-party models with random weights.

    python benchmarks/architectures.py [NAME_PREFIX ...]

Prints a Markdown table, and exits with 1 if any model is wrong. Needs the `models` extra.
"""

import copy
import sys
import time
import warnings

import numpy as np
import torch
from catalogue import MODELS

import fxguard
from fxguard.core import tree

SIZES = range(1, 6)


def step(model, inputs):
    """Outputs and buffers after one seeded training step, or None if it raises or gives NaN."""
    args, kwargs = copy.deepcopy(inputs)
    saved = [buffer.clone() for buffer in model.buffers()]
    torch.manual_seed(0)
    np.random.seed(0)
    try:
        outputs = tree.tensors(model(*args, **kwargs))
        live = [t.float().cos().mean() for t in outputs if t.requires_grad and t.isfinite().all()]
        sum(live).backward()
        results = [t.detach().clone() for t in (*outputs, *model.buffers())]
        gradients = [p.grad for p in model.parameters() if p.grad is not None]
        return None if any(t.isnan().any() for t in results + gradients) else results
    except Exception:
        return None
    finally:
        model.zero_grad()
        for buffer, value in zip(model.buffers(), saved, strict=True):
            buffer.detach().copy_(value)


def judge(name):
    model, inputs = MODELS[name]()
    truth = {size: step(model, inputs(size)) for size in SIZES}
    bad = {size for size in SIZES if truth[size] is None}
    args, kwargs = inputs(2)
    example = (lambda size: inputs(size)[0]) if name.startswith("pyg") else args
    start = time.perf_counter()
    patched, report = fxguard.transform(model, example, example_kwargs=kwargs, batch=SIZES, device="cpu")
    seconds = time.perf_counter() - start
    problems = [f"eager fails at {sorted(bad)}"] * (set(report.failing) != bad) + ["not ok"] * (not report.ok)
    for size in sorted(set(SIZES) - set(report.remaining)):
        got = step(patched, inputs(size))
        if got is None or (size not in bad and not all(map(torch.equal, got, truth[size]))):
            problems.append(f"wrong at {size}")
    if problems:
        print(report, file=sys.stderr)
    codes = sorted({f.code + " (warning)" * (f.severity == "warning") for f in report.findings})
    return [name, str(report.failing), ", ".join(codes), f"{seconds:.0f}", "; ".join(problems) or "exact"]


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    print("| Model | Fails at | Rules | Seconds | Result |\n|---|---|---|---|---|")
    results = []
    for name in [n for n in MODELS if n.startswith(tuple(sys.argv[1:] or [""]))]:
        try:
            row = judge(name)
        except Exception as error:
            row = [name, "", "", "", f"{type(error).__name__}: {str(error)[:300]!r}"]
        results.append(row[-1] == "exact")
        print(f"| {' | '.join(row)} |", flush=True)
    print(f"\n{sum(results)} of {len(results)} exact")
    sys.exit(not all(results))
