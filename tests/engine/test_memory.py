"""The search for the largest batch that fits."""

from types import SimpleNamespace

import pytest
import torch
from torch import nn

import fxguard
from fxguard.core.policy import GIB, MIB, Policy
from fxguard.engine.engine import Engine
from fxguard.engine.loop import Loop
from fxguard.isolate.sandbox import isolated
from fxguard.verify import memory


class Pairs(nn.Linear):
    """Its memory grows as the square of the batch."""

    def forward(self, x):
        y = super().forward(x)
        return (y @ y.T).logsumexp(1)


class Reading(nn.Sequential):
    def forward(self, x):
        return super().forward(x if x.abs().max().item() else -x)


def heavy():
    """At small sizes the peak is in the optimizer's step, and hardly grows."""
    return nn.Sequential(nn.Linear(8, 256), nn.ReLU(), nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, 1))


def convolutional():
    return nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.Conv2d(8, 8, 3))


@pytest.mark.many_cases
@pytest.mark.parametrize(
    ("model", "shape", "optimizer"),
    [
        (convolutional(), (3, 32, 32), None),
        (convolutional(), (3, 32, 32), "adam"),
        (Pairs(8, 8), (8,), "adam"),
        (Reading(Pairs(8, 8)), (8,), "adam"),
        (Reading(heavy()), (8,), "adam"),
    ],
)
def test_the_size_that_is_named_fits_and_the_next_does_not(model, shape, optimizer):
    example = torch.randn(2, *shape)
    estimate = fxguard.check(model, example, batch=[2], memory="2MiB", optimizer=optimizer).memory
    with isolated():
        program = Engine({"device": "cpu", "batch": 2}).diagnose(Loop(model, example)).job.program(bool(optimizer))
        fits, spills = (memory.measure(program, estimate.largest_batch + n, optimizer, fake=False).peak for n in (0, 1))
    assert fits <= 2 * MIB < spills and estimate.peak == pytest.approx(fits, rel=0.01)


#: The peaks at the end of the forward and over the whole step.
CURVES = {
    "a line": lambda n: (GIB + 50 * MIB * n, GIB + 60 * MIB * n),
    "a plateau, then a line": lambda n: (GIB + 10 * MIB * n, max(2 * GIB + 1000 * n, GIB + 12 * MIB * n)),
    "a corner that looks like a square": lambda n: (MIB * (89 + 21 * n), MIB * max(446 + n // 2, 309 + 21 * n)),
    "a square": lambda n: (MIB + 4096 * n + 8 * n * n, MIB + 4096 * n + 16 * n * n),
    "a plateau, then a square": lambda n: (GIB + 4096 * n + 8 * n * n, max(2 * GIB, GIB + 4096 * n + 16 * n * n)),
}


def search(monkeypatch, curve, limit, can_fake, calls=lambda size: 10, fails_from=float("inf")):
    """The estimate, and the sizes that it measured."""
    sizes = []

    def measure(program, size, optimizer, fake=True):
        if size >= fails_from:
            raise memory.Unmeasurable
        sizes.append(size)
        forward, peak = curve(size)
        return memory.PeakUsage(peak=peak, calls=calls(size), forward=forward)

    monkeypatch.setattr(memory, "measure", measure)
    program = SimpleNamespace(
        policy=Policy(), example=SimpleNamespace(size=2), clock=SimpleNamespace(left=1), training=True, is_meta=False
    )
    return memory.estimate(program, memory.Budget(limit, "adam"), can_fake), sizes


@pytest.mark.parametrize("curve", CURVES.values(), ids=CURVES)
@pytest.mark.parametrize("limit", [3 * GIB, 80 * GIB])
@pytest.mark.parametrize("can_fake", [True, False])
def test_sizes_too_large_to_run_are_reached_by_the_curve(monkeypatch, curve, limit, can_fake):
    if curve is CURVES["a plateau, then a square"] and limit > 4 * GIB and not can_fake:
        pytest.skip("real runs end before the square shows, as docs/cuda.md says")
    estimate, sizes = search(monkeypatch, curve, limit, can_fake)
    assert curve(estimate.largest_batch)[1] <= limit < curve(estimate.largest_batch + 1)[1]
    assert can_fake or curve(max(sizes))[1] - curve(2)[1] <= 4 * GIB


def test_nothing_fits(monkeypatch):
    estimate, _ = search(monkeypatch, CURVES["a line"], GIB, can_fake=True)
    assert (estimate.largest_batch, estimate.peak) == (0, GIB + 60 * MIB)


@pytest.mark.parametrize("can_fake", [True, False])
def test_a_loop_over_the_rows_is_not_run_far(monkeypatch, can_fake):
    estimate, sizes = search(monkeypatch, lambda n: (1024 * n, 1024 * n), GIB, can_fake, calls=lambda size: 10 * size)
    assert estimate.largest_batch == MIB and max(sizes) == Policy().memory_loop_size


def test_a_plateau_that_cannot_be_left_is_not_taken_to_go_on(monkeypatch):
    curve = CURVES["a plateau, then a line"]
    estimate, _ = search(monkeypatch, curve, 80 * GIB, can_fake=False, fails_from=5)
    assert curve(estimate.largest_batch)[1] == pytest.approx(80 * GIB, rel=0.2)
