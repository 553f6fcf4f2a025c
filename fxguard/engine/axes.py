"""Settle the axes that a job has besides the batch, and their sizes."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ..batches import Batches
from ..contract.points import Points
from ..core.policy import Policy
from ..diagnose.space import Space
from ..errors import UsageError
from ..grid import BATCH_AXIS, Axis, Grid
from ..inputs import forms, other_axes
from ..inputs.example import Example
from ..inputs.forms import InputForm
from ..inputs.loader.data import Data
from ..inputs.loader.lengths import Varying, varying
from ..inputs.loader.samples import LoaderRaised
from ..sizes import LARGEST, SizeSet
from ..steps.stepper import Step


@dataclass(frozen=True)
class OtherAxes:
    """The ways to read the example, with the sizes of their other axes."""

    input_forms: list[InputForm]
    sizes: Mapping[str, SizeSet]
    varying: Varying | None = None  # if those sizes are a loader's own

    def space(self, example: Example, batches: Batches, policy: Policy) -> Space | None:
        """Return the points to check, or None with no other axis. The example's own lengths are always among them."""
        if example.axis_layout is None and self.sizes and self.varying is None:
            raise UsageError(
                f"the loader's batches cannot be given another {next(iter(self.sizes))!r} by themselves: pass dims too"
            )
        if example.axis_layout is None:
            return None
        others = [
            Axis(name, self.sizes[name] | [length], length) for name, length in example.axis_layout.lengths.items()
        ]
        grid = Grid((Axis(BATCH_AXIS, batches.requested, example.size), *others))
        if self.varying is None:
            return Space(batches, Points.all_of(grid), Points.all_of(grid))
        points = self.varying.reachable(grid, policy)
        runnable, usual = points & self.varying.real(grid), grid.at_example_lengths
        return Space(batches, Points(grid, points | usual), Points(grid, runnable | usual))


def axes_of_example(
    example: Any,
    options: Mapping[str, Any],
    axes: Mapping[str, SizeSet],
    step: Step | None,
    sizes: Sequence[int],
    wrapper_dim: int | None,
) -> OtherAxes:
    """Return the ways to read an example, with the axes that the options name. See `forms.of_example`."""
    read = functools.partial(forms.of_example, options=options, step=step, sizes=sizes, wrapper_dim=wrapper_dim)
    if other_axes.takes_lengths(example, axes):
        return OtherAxes(other_axes.by_keywords(example, axes, options.get("dims"), read), axes)
    return OtherAxes(
        other_axes.by_dims(read(example), axes, options.get("dims"), options.get("loss") is not None), axes
    )


def axes_of_data(
    input_forms: list[InputForm],
    data: Data,
    options: Mapping[str, Any],
    axes: Mapping[str, SizeSet] | None,
    batch_sizes: int,
    policy: Policy,
) -> OtherAxes:
    """Return the axes of a loader's batches. With no `dims`, they are the lengths that vary in its data.

    `batch_sizes` is the number of batch sizes to be checked. Unless `axes` asks for it, too large a grid is left out.
    """
    dims = options.get("dims")
    found = None if dims is not None or axes == {} else varying(data, policy)
    if found and (unknown := set(axes or ()) - set(found.places)):
        raise UsageError(
            f"no input is known to have the axis {min(unknown)!r}: pass dims to say where it lies, or one of the "
            f"loader's own axes, which are {', '.join(found.places)}"
        )
    if found is None:
        return OtherAxes(other_axes.by_dims(input_forms, axes or {}, dims, options.get("loss") is not None), axes or {})
    sizes = {**found.sizes, **(axes or {})}
    if axes or batch_sizes * math.prod(len(each) + 1 for each in sizes.values()) <= LARGEST:
        with contextlib.nullcontext() if axes else contextlib.suppress(LoaderRaised):
            return OtherAxes(other_axes.by_data(input_forms, found, resizes=bool(axes)), sizes, None if axes else found)
    return OtherAxes(input_forms, {})
