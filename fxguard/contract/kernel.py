"""A kernel as rules see it: an autograd Function, or another library's operator, that can be called alone."""

from __future__ import annotations

import abc
import contextlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from ..core import tree
from ..core.tree import Inputs


@dataclass(frozen=True, eq=False)
class Kernel(abc.ABC):
    """One way in which a model calls a kernel. Arguments go by their path in `(args, kwargs)`."""

    function: Any
    sample: Inputs  # real arguments from a run
    rows: int  # in the sample
    axes: Mapping[tree.Path, int]  # the row axis of each batched argument
    counts: tuple[tree.Path, ...]  # arguments that are the number of rows
    multiples: Mapping[tree.Path, int]  # entries for each row, in an argument or in `("result", *path)`
    result: Any  # with `Value`s for tensors; None if its shapes do not follow the rows
    result_axes: Mapping[tree.Path, int]

    @property
    def name(self) -> str:
        return getattr(self.function, "__name__", type(self.function).__name__)

    @property
    @abc.abstractmethod
    def independent(self) -> bool:
        """Whether a row's result depends on that row alone, and the kernel keeps no state."""

    @abc.abstractmethod
    def arguments(self, index: Sequence[int] | torch.Tensor) -> Inputs:
        """Return fresh arguments whose rows are the sample's rows at `index`."""

    @abc.abstractmethod
    def running(self) -> contextlib.AbstractContextManager[None]:
        """Return the context for any call of the kernel.

        It isolates it, and tells the machine's errors from its own.
        """

    @abc.abstractmethod
    def fails_forward(self, rows: int) -> bool: ...


class Probes(NamedTuple):
    """What a kernel did when it was called alone."""

    failed: dict[int, bool]  # for each number of rows that was tried, and fitted in memory
    reproduced: bool  # it failed on real tensors, and not only on fake ones
