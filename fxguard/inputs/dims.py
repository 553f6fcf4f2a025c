"""Read `dims`: a word for each dimension of each input, which says where the axes lie."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import torch

from ..core import tree
from ..core.tree import Inputs
from ..errors import UsageError, UsageTypeError
from ..grid import BATCH_AXIS
from .axis_layout import AxisSpan, AxisSpans
from .example import top_level

_STAYS, _ANY_NUMBER = "_", "..."


class Patterns(NamedTuple):
    words: dict[tree.Path, list[str]]  # for each tensor that has a pattern, a word for each dimension
    lengths: dict[str, int]  # of the axes that they name

    @property
    def spans(self) -> AxisSpans:
        return {
            path: {dim: AxisSpan(word) for dim, word in enumerate(words) if word not in (_STAYS, BATCH_AXIS)}
            for path, words in self.words.items()
        }

    @property
    def batch_axes(self) -> dict[tree.Path, int]:
        return {path: words.index(BATCH_AXIS) for path, words in self.words.items() if BATCH_AXIS in words}


def read(dims: Any, inputs: Inputs, axes: Collection[str]) -> Patterns:
    """Parse `dims` for these inputs.

    Raises UsageError unless the patterns fit these inputs, and name just these axes.
    """
    tensors = {path: leaf for path, leaf in tree.leaves(inputs) if isinstance(leaf, torch.Tensor)}
    words: dict[tree.Path, list[str]] = {}
    misfits = []
    for root, pattern in _patterns(dims, inputs).items():
        wanted = _words(pattern, axes)
        for path in (path for path in tensors if path[: len(root)] == root):
            if (spelt := _for_rank(wanted, tensors[path].dim())) is not None:
                words[path] = spelt
            else:
                misfits.append((path, pattern, root))
    lengths = _lengths(words, tensors)
    others = {length for name, length in lengths.items() if name != BATCH_AXIS}
    for path, pattern, root in misfits:
        # One pattern for several tensors may pass over a target, unless that seems to have one of the axes too.
        has_a_match = isinstance(dims, str) or any(other[: len(root)] == root for other in words)
        if not words or not has_a_match or others.intersection(tensors[path].shape[1:]):
            raise UsageError(
                f"dims has {pattern!r} for {tree.input_name(path)}, whose shape is {tuple(tensors[path].shape)}: pass "
                "a word for each dimension, with '...' for any number, and a pattern for each input if they differ"
            )
    for name in axes:
        if name not in lengths:
            raise UsageError(f"no input has the axis {name!r}: name it in dims, or leave it out of axes")
    return Patterns(words, {name: lengths[name] for name in axes})


def _patterns(dims: Any, inputs: Inputs) -> dict[tree.Path, Any]:
    """Return the patterns by the path of the input that each is for.

    A batch that is passed whole has one for each item.
    """
    top = top_level(inputs)
    if isinstance(dims, str):
        return {path: dims for path, _ in top}
    if not isinstance(dims, (Mapping, tuple, list)):
        raise UsageTypeError(f"dims must be a string, or a sequence or mapping of strings, got {dims!r}")
    is_for_the_top = {path[-1] for path, _ in top} >= set(dims) if isinstance(dims, Mapping) else len(dims) == len(top)
    items = tree.children(top[0][1]) if len(top) == 1 else None
    if items and (not is_for_the_top or (isinstance(dims, Mapping) and set(dims) <= set(dict(items)))):
        top = [((*top[0][0], key), item) for key, item in items]
    if not isinstance(dims, Mapping):
        if len(dims) != len(top):
            raise UsageError(f"dims has {len(dims)} patterns for {len(top)} inputs: pass one, or one for each input")
        return {path: pattern for (path, _), pattern in zip(top, dims, strict=True)}
    if unknown := set(dims) - {path[-1] for path, _ in top}:
        raise UsageError(f"dims names {sorted(map(str, unknown))}, which are not among the example's inputs")
    return {path: dims[path[-1]] for path, _ in top if path[-1] in dims}


def _words(pattern: Any, axes: Collection[str]) -> list[str]:
    if pattern is None:
        return [_ANY_NUMBER]
    if not isinstance(pattern, str):
        raise UsageTypeError(f'dims must hold strings such as "batch _ side side", or None, got {pattern!r}')
    words = pattern.replace(",", " ").replace("…", _ANY_NUMBER).split()
    for word in words:
        if word not in (_STAYS, _ANY_NUMBER, BATCH_AXIS, *axes):
            raise UsageError(
                f"dims names {word!r}, which is neither 'batch' nor in axes: pass its sizes, as in "
                f"axes={{{word!r}: range(1, 513)}}, or write _ for a dimension that stays"
            )
    for word in (_ANY_NUMBER, BATCH_AXIS):
        if words.count(word) > 1:
            raise UsageError(f"the pattern {pattern!r} in dims has {word!r} twice: it may stand once")
    return words


def _for_rank(words: list[str], rank: int) -> list[str] | None:
    if _ANY_NUMBER not in words:
        return words if len(words) == rank else None
    at, count = words.index(_ANY_NUMBER), rank - len(words) + 1
    return [*words[:at], *[_STAYS] * count, *words[at + 1 :]] if count >= 0 else None


def _lengths(words: dict[tree.Path, list[str]], tensors: dict[tree.Path, torch.Tensor]) -> dict[str, int]:
    first: dict[str, tuple[int, str]] = {}
    for path, spelt in words.items():
        for dim, word in enumerate(spelt):
            length, place = tensors[path].shape[dim], f"dimension {dim} of {tree.input_name(path)}"
            if word == _STAYS:
                continue
            if not length:
                raise UsageError(f"{place} is the axis {word!r}, and is empty: pass an example that has some length")
            usual, usual_place = first.setdefault(word, (length, place))
            if length != usual:
                raise UsageError(
                    f"dims ties two dimensions as {word!r}, but {usual_place} is {usual} and {place} is {length}: "
                    "pass an example in which they are equal, or give each a name of its own"
                )
    return {word: length for word, (length, _) in first.items()}
