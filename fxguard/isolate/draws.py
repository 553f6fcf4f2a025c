"""Tell which generators of random numbers some code uses, and find the seeds that make their first draws extreme."""

from __future__ import annotations

import enum
import functools
import random
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch

KINDS = (random.Random, np.random.RandomState, np.random.Generator)
_SEEDS = range(1, 1001)  # so a side of a coin with a chance of a few in a thousand is among them
_WORDS = 8  # of each stream. A float takes two of Python's and of numpy's, and a small whole number one.


class Stream(enum.Enum):
    """Generators of one kind give the same numbers for one seed."""

    PYTHON = enum.auto()
    NUMPY = enum.auto()
    NUMPY_GENERATOR = enum.auto()
    TORCH = enum.auto()


class DrawWatch:
    """Watches the global generators of Python and numpy from now on, and these others."""

    def __init__(self, own: Iterable[Any] = ()) -> None:
        self.generators = [random, np.random, *own]
        self.states = list(map(_state, self.generators))

    def used(self) -> frozenset[Stream]:
        pairs = zip(self.generators, self.states, strict=True)
        return frozenset(_stream(generator) for generator, state in pairs if _state(generator) != state)


def reseed(generators: Iterable[Any], seed: int) -> None:
    for generator in generators:
        if isinstance(generator, np.random.Generator):
            generator.bit_generator.state = type(generator.bit_generator)(seed).state
        else:
            generator.seed(seed)


@functools.cache
def extreme_seeds(stream: Stream) -> list[int]:
    """Return, for each of the stream's first draws, the seed that makes it lowest and the one that makes it highest."""
    draws = np.array([_first_draws(stream, seed) for seed in _SEEDS])
    rows = np.stack([draws.argmin(0), draws.argmax(0)], 1).flatten()
    return list(dict.fromkeys(_SEEDS[row] for row in rows))


def _first_draws(stream: Stream, seed: int) -> Sequence[float]:
    if stream is Stream.PYTHON:
        generator = random.Random(seed)
        return [generator.getrandbits(32) for _ in range(_WORDS)]
    if stream is Stream.NUMPY:
        return np.random.RandomState(seed).randint(2**32, size=_WORDS, dtype=np.uint32).tolist()
    if stream is Stream.NUMPY_GENERATOR:
        return np.random.default_rng(seed).random(_WORDS // 2).tolist()
    return torch.rand(_WORDS // 2, generator=torch.Generator().manual_seed(seed), device="cpu").tolist()


def _stream(generator: Any) -> Stream:
    if isinstance(generator, np.random.Generator):
        return Stream.NUMPY_GENERATOR
    return Stream.PYTHON if generator is random or isinstance(generator, random.Random) else Stream.NUMPY


def _state(generator: Any) -> Any:
    stream = _stream(generator)
    if stream is Stream.PYTHON:
        return generator.getstate()
    state = generator.get_state(legacy=False) if stream is Stream.NUMPY else generator.bit_generator.state
    return {key: np.asarray(part).tobytes() if np.ndim(part) else part for key, part in state["state"].items()}
