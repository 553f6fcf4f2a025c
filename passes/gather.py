from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from fxguard import tree
from fxguard.rules import Fault, Rule, Run, Site, Study, Value
from fxguard.trace.formula import Dim


class Gather(Rule):
    """A model on replicas returns something that DataParallel cannot gather, or silently mangles.

    A dataclass or an array raises. A string becomes the text `<map object at ...>`. A tensor with its batch on axis
    1, such as an RNN's state, is joined along axis 0, or raises when the chunks are unequal. A list with one item per
    sample is zipped rather than joined. None from the first replica hides what the others return. This applies only
    with `replicas` above 1.

    Not repaired, since the caller expects that type. Return tensors with the batch first, in tuples or dicts.
    """

    code = "FXG306"
    name = "gather"

    def find(self, study: Study) -> Iterator[Fault]:
        if study.batches.replicas == 1:
            return
        runs = [run for run in study.runs if not run.failure]
        seen: dict[tree.Path, list[tuple[Run, Any]]] = {}
        for run in runs:
            for path, node in _nodes(run.output, ()):
                seen.setdefault(path, []).append((run, node))
        every = study.batches.requested
        for path, nodes in seen.items():
            if problem := _always_wrong(nodes[0][1]):
                sizes = every
            elif problem := _wrong_between_replicas(nodes):
                sizes = every.above(1)
            else:
                continue
            source = getattr(nodes[0][1], "source", None)
            yield Fault(
                source.site if source else Site(""),
                source.location if source else study.location(),
                sizes,
                f"DataParallel cannot gather {tree.spell('output', path)}, {problem},",
                suggestion="return tensors with the batch first, in tuples or dicts",
                whole_batch=True,
            )


def _nodes(node: Any, path: tree.Path) -> Iterator[tuple[tree.Path, Any]]:
    yield path, node
    for key, item in () if _always_wrong(node) else tree.children(node) or ():
        yield from _nodes(item, (*path, key))


def _always_wrong(node: Any) -> str:
    if node is None or isinstance(node, (Value, bool, int, float, torch.SymFloat)):
        return ""
    if (
        isinstance(node, (tuple, list, Mapping))
        and not isinstance(node, torch.Size)
        and not hasattr(node, "default_factory")
    ):
        return ""
    return "which is a dataclass" if dataclasses.is_dataclass(node) else f"which is of type {type(node).__name__}"


def _wrong_between_replicas(nodes: list[tuple[Run, Any]]) -> str:
    values = [node for _, node in nodes]
    if any(value is None for value in values) and any(value is not None for value in values):
        return "which is None for some rows only"
    if len({len(value) for value in values if isinstance(value, (tuple, list, Mapping))}) > 1:
        return "whose length changes with the rows"
    shapes = [value.shape for value in values if isinstance(value, Value)]
    for axis, lengths in enumerate(zip(*shapes, strict=False)):
        if axis and (len(set(lengths)) > 1 or any(isinstance(n, Dim) for n in lengths)):
            return f"whose axis {axis} follows the batch"
    return ""
