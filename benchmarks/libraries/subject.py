"""A model to judge, with its inputs and the sizes to hold it at."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import nn

Inputs = tuple[Any, ...] | dict[str, Any]

EXAMPLE_BATCH = 2
LARGEST_BATCH = 16
SMALL_SIDE = 64  # above this, batches cost too much on one core to go that far
LARGEST_BATCH_OF_LARGE_IMAGES = 4
SIDES_BELOW, SIDES_ABOVE = 33, 8  # from the example's; most networks round their sides at multiples of 32


class NotBuilt(Exception):
    """The model cannot be made small, or does not run on the example."""


class Point(NamedTuple):
    batch: int
    length: int

    def __str__(self) -> str:
        return f"{self.batch}x{self.length}"


@dataclass(frozen=True)
class Subject:
    member: str  # what was built, in the library's words
    model: nn.Module
    make: Callable[[int, int], Inputs]  # from a batch size and a length
    length: int  # the example's
    axis: str = ""  # empty if only the batch varies
    lengths: range = range(0)
    boundaries: tuple[int, ...] = ()  # lengths that the configuration names
    dims: Any = None  # where the axes lie; without it, fxguard gets an example function
    largest_batch: int = LARGEST_BATCH

    @property
    def example(self) -> Point:
        return Point(EXAMPLE_BATCH, self.length)

    def with_batch_alone(self) -> Subject:
        return replace(self, axis="")

    def inputs(self, point: Point) -> Inputs:
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(1000 * point.batch + point.length)
            return self.make(*point)


def of_images(
    member: str, model: nn.Module, make: Callable[[int, int], Inputs], side: int, dims: Any, named: Iterable[int] = ()
) -> Subject:
    sides = range(max(1, side - SIDES_BELOW), side + SIDES_ABOVE + 1)
    largest = LARGEST_BATCH if side <= SMALL_SIDE else LARGEST_BATCH_OF_LARGE_IMAGES
    return Subject(member, model, make, side, "side", sides, (side, *named), dims, largest)


def images(batch: int, side: int) -> Inputs:
    return (torch.randn(batch, 3, side, side),)


def weights(model: nn.Module) -> int:
    return sum(parameter.numel() for parameter in model.parameters())


def brief(error: BaseException) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())[:200]}"
