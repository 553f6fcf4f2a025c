"""Decide every point in one mode. A sweep is a list of strategies, and `strategies/strategy.py` says what one is.

The batch is swept first, as a grid of one axis at the example's other lengths. A job with other axes then has its
whole grid swept, by the same runner.
"""

from __future__ import annotations

from ..batches import Batches
from ..contract.cover import Cover
from ..contract.points import Points
from ..inputs.loader.data import Data
from .driver import drive
from .ledger import Ledger
from .result import Sweep
from .runner import Runner
from .strategies import (
    cudnn,
    example,
    excuses,
    grid_probes,
    grid_shapes,
    grid_start,
    lone_kernels,
    own_batches,
    probes,
    rows,
    samples,
    seeds,
    sequences,
    shapes,
)

OF_THE_BATCH = (
    example.STRATEGY,
    rows.STRATEGY,
    shapes.STRATEGY,
    probes.STRATEGY,
    seeds.STRATEGY,
    samples.STRATEGY,
    own_batches.STRATEGY,
    excuses.STRATEGY,
    sequences.STRATEGY,
    lone_kernels.STRATEGY,
    cudnn.STRATEGY,
)
OF_THE_GRID = (grid_start.STRATEGY, grid_shapes.STRATEGY, grid_probes.STRATEGY, lone_kernels.STRATEGY, cudnn.STRATEGY)


def sweep_batch(runner: Runner, batches: Batches, data: Data | None = None) -> Sweep:
    """Decide each batch size that a replica sees. Raises Rejected if the model runs at no size in this mode."""
    points = Points.of_sizes(batches.local)
    return drive(OF_THE_BATCH, runner, Ledger(points, points, batches, data, batch_sweep=None))


def sweep_grid(batch_sweep: Sweep, batches: Batches, points: Points, runnable: Points) -> Sweep:
    """Decide the points of a grid with other axes. There are inputs for the `runnable` ones alone."""
    return drive(OF_THE_GRID, batch_sweep.runner, Ledger(points, runnable, batches, None, batch_sweep))


def failing_everywhere(runner: Runner, batches: Batches, example_run: Cover) -> Sweep:
    """Return the sweep of a program that fails on the example, and is known to do so whatever the size."""
    points = Points.of_sizes(batches.local)
    ledger = Ledger(points, points, batches, None, batch_sweep=None)
    ledger.add(example_run.failing_at(points))
    return ledger.close(runner)
