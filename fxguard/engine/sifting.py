"""Find samples that work, in a loader so full of bad ones that its first batches all fail."""

from __future__ import annotations

import itertools
from dataclasses import replace
from typing import Any

from ..contract.records import Case
from ..inputs.loader.data import Data, Pick
from ..inputs.loader.samples import LoaderRaised
from ..record.program import Program


def with_working_samples_first(program: Program, data: Data) -> Data | None:
    """Return the data with an example that works, or None if the example's failure is not that of single samples.

    Labels that start at 1 are the usual case. With no batch that works, the loader would be refused as unusable.
    """
    if program.is_meta or not program.try_forward()[1]:
        return None
    working: list[Any] = []
    failing: list[Any] = []
    for index in itertools.islice(data.pool, program.policy.sifted_samples):
        (working if _works_alone(program, index) else failing).append(index)
        is_hopeless = not working and len(failing) >= program.policy.hopeless_samples
        if len(working) >= program.example.size or is_hopeless or program.clock.left <= 0:
            break
    if not working or not failing:
        return None
    pool = [*working, *(index for index in data.pool if index not in working)]
    # A small batch of ordinary samples now holds none that fails, and no measure may have picked one.
    pick = Pick(f"sample {failing[0]} shows it", tuple(failing), data.order.batch_with(failing[0]))
    return replace(data, pool=pool, picks=[*data.picks, pick])


def _works_alone(program: Program, index: Any) -> bool:
    """Whether a batch of the example's size works, if it holds this sample and no other."""
    size = program.example.size
    try:
        return not program.try_forward(Case(size, samples=(index,) * size))[1]
    except LoaderRaised:
        return False
