"""Tell from three runs whose values each slice of a tensor holds.

The batches are (a, b, b, ...), (a, a, a, ...) and (b, b, b, ...). In a tensor that keeps its samples apart, each slice
along the batch axis is in the first run as it is in the second, or as in the third. That holds in any layout. Only a
projection of each slice is kept, so the runs need little more memory than a forward.
"""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fxguard.rules import Call, Listener, Role, runtime, tree

#: Relative. Healthy models give exactly 0 on the CPU, and kernels that round a last row apart give about 1e-7.
_TOLERANCES = {torch.float64: 1e-10, torch.float16: 4e-3, torch.bfloat16: 3e-2}
_USUAL_TOLERANCE = 2e-5
_PLAINLY = 2e-3  # more than rounding adds up to in one call


class Profile(NamedTuple):
    """A number for each slice along one axis, and by how much rounding may change it."""

    values: Tensor
    slack: Tensor
    least_slack: Tensor  # for a slice that the same kernels have made in the same place
    plain_change: Tensor


class Profiles(Listener):
    """Of each tensor as a call is given it, by (key, position), and of each output, by its path."""

    def __init__(self, of_outputs_alone: bool) -> None:
        self.of_outputs_alone = of_outputs_alone
        self.found: dict[Hashable, tuple[torch.Size, list[Profile]]] = {}

    def before(self, call: Call, inputs: list[Tensor]) -> None:
        for position, (value, tensor) in enumerate(zip(call.inputs, inputs, strict=False)):
            if value.role is not Role.PARAMETER and not self.of_outputs_alone:
                self._note((call.key, position), tensor)

    def returned(self, results: Mapping[tree.Path, Tensor]) -> None:
        for path, tensor in results.items():
            self._note(path, tensor)

    def _note(self, place: Hashable, tensor: Tensor) -> None:
        if tensor.layout != torch.strided or tensor.is_nested or tensor.is_quantized or not tensor.numel():
            return
        if not runtime.has_storage(tensor):  # inside `vmap` it has no values of its own
            return
        try:
            data = _squashed(tensor)
        except RuntimeError:  # of a type with no arithmetic
            return
        tolerance = _TOLERANCES.get(tensor.dtype, _USUAL_TOLERANCE)
        self.found[place] = tensor.shape, [_profile(data, axis, tolerance) for axis in range(data.dim())]


def _squashed(tensor: Tensor) -> Tensor:
    """So that the huge numbers of a mask do not drown the others."""
    data = torch.atleast_1d(tensor.detach())
    data = data.real + data.imag if data.is_complex() else data
    return data.to("cpu", torch.float64).nan_to_num().asinh()


def _profile(data: Tensor, axis: int, tolerance: float) -> Profile:
    slices = data.movedim(axis, 0).reshape(data.shape[axis], -1)
    weights = np.random.default_rng(0).standard_normal(slices.shape[1])  # `vmap` refuses torch's draws
    norms = slices.norm(dim=1)
    slacks = tolerance, min(tolerance, _USUAL_TOLERANCE), max(tolerance, _PLAINLY)
    return Profile(slices @ torch.from_numpy(weights), *(slack * norms for slack in slacks))


@dataclass(frozen=True)
class Owners:
    """For each slice along one axis of one tensor."""

    like_a: Tensor  # it is as in the batch of all a
    like_b: Tensor
    among_a: Profile  # in that batch
    size: int
    are_plainly_mixed: bool  # some slice is far from what it is in either

    @property
    def of_a(self) -> Tensor:
        return self.like_a & ~self.like_b

    @property
    def of_b(self) -> Tensor:
        return self.like_b & ~self.like_a

    @property
    def has_one_owner(self) -> bool:
        return bool(self.like_a.all() or self.like_b.all())

    @property
    def are_apart(self) -> bool:
        """Whether each slice depends on one sample, and not on the row that the sample is in."""
        return bool((self.like_a | self.like_b).all()) and not self._depend_on_row()

    @property
    def are_moved(self) -> bool:
        """Whether each sample has one slice, and that is in another's place."""
        return len(self.like_a) == self.size and self.are_apart and bool(self.of_a[1:].any() or self.of_b[0])

    @property
    def are_in_place(self) -> bool:
        return len(self.like_a) == self.size and self.are_apart and bool(self.of_a[0])

    @property
    def are_in_blocks(self) -> bool:
        """Whether each sample has several slices, which lie together, as `repeat_interleave` leaves them."""
        count, places = len(self.like_a) // self.size, self.of_a.nonzero()
        return count > 1 and bool(len(places) and (places < count).all() and not self.of_b[:count].any())

    @property
    def are_in_turn(self) -> bool:
        """Whether each sample has several slices, and the samples take turns, as `repeat` leaves them.

        Two masks may differ at so few slices that both orders fit. That is no sign of this one.
        """
        if self.are_in_blocks:
            return False
        places = self.of_a.nonzero()
        return bool(len(places) > 1 and (places % self.size == 0).all() and not self.of_b[:: self.size].any())

    def _depend_on_row(self) -> bool:
        values, slack = self.among_a.values, self.among_a.slack
        if len(values) == self.size:  # a's one slice may not stand in for others either
            return bool(self.of_a.sum() > 1 or ((values - values[0]).abs() > slack.max()).any())
        if self.of_a.any() and self.of_b.any():
            return not _all_among(values[self.of_b], slack[self.of_b], values[self.of_a])
        if self.of_a.any() or self.of_b.any() or len(values) % self.size:
            return False
        in_blocks, in_turn = values.view(self.size, -1), values.view(-1, self.size).T
        return not any(((rows - rows[0]).abs() <= slack.max()).all() for rows in (in_blocks, in_turn))


def _all_among(values: Tensor, slack: Tensor, others: Tensor) -> bool:
    others = others.sort().values
    first, after = torch.searchsorted(others, values - slack), torch.searchsorted(others, values + slack, right=True)
    return bool((first < after).all())


def owners(runs: Sequence[Profiles], place: Hashable, axis: int, size: int, is_exact: bool) -> Owners | None:
    """`runs` are of the mixed batch, of all a and of all b. None if the tensor has not the same shape in them.

    `is_exact` says that a sample gets the same bits in each run that has it in the same row.
    """
    entries = [run.found[place] for run in runs if place in run.found]
    if len(entries) < len(runs) or len({shape for shape, _ in entries}) > 1:
        return None
    mixed, all_a, all_b = (profiles[axis] for _, profiles in entries)
    slack = mixed.least_slack if is_exact else mixed.slack
    like_a, like_b = ((mixed.values - other.values).abs() <= slack for other in (all_a, all_b))
    distance = torch.minimum((mixed.values - all_a.values).abs(), (mixed.values - all_b.values).abs())
    return Owners(like_a, like_b, all_a, size, bool((distance > mixed.plain_change).any()))
