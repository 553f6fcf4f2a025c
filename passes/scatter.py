from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import torch

from fxguard.rules import Case, Fault, Repair, Rule, Run, Site, SizeSet, Study, tree


class Scatter(Rule):
    """DataParallel does not give each replica its own rows and the rest of the inputs whole.

    It cuts every tensor that it finds in tuples, lists and dicts, batched or not, and cannot cut a 0-d one. A list
    with one item per sample, and a dataclass, are not shared out. A short batch makes fewer chunks than there are
    devices; if no keyword input is a tensor, as in `model(x, flag=True)`, the idle replicas are still called, with
    the keywords alone. This applies only with `replicas` above 1. Every size is undecided for a subclass with a
    `scatter` of its own, and for inputs whose shapes do not follow from the size, such as a batch of graphs.

    Not repaired, since it happens before the model is called. Keep constants in the model as buffers, and pass
    options by position.
    """

    code = "FXG307"
    name = "scatter"

    def find(self, study: Study) -> Iterator[Fault]:
        dim = study.batches.dim
        if study.batches.replicas == 1 or study.example.raised or not study.example.calls:
            return
        if dim is None or not (study.inputs.regular or study.inputs.lists):
            what = "the wrapper cuts its inputs in its own way" if dim is None else "the inputs' shapes are irregular"
            reason = f"{what}, so it is not known what each replica gets; ignore {self.code} to take that on trust"
            study.undecided.append((study.sizes, reason))
        if dim is None:
            return
        yield from _idle_replicas(study)
        for path, problem, sizes in _miscut(study, dim):
            suggestion = "keep constants in the model as buffers, and pass batched tensors in tuples or dicts"
            yield _fault(study, sizes, f"DataParallel cannot scatter {tree.input_name(path)}, {problem},", suggestion)


def _fault(study: Study, sizes: SizeSet, message: str, suggestion: str) -> Fault:
    return Fault(Site(""), study.location(), sizes, message, suggestion=suggestion, whole_batch=True)


def _reached(node: Any, path: tree.Path) -> Iterator[tuple[tree.Path, torch.Tensor]]:
    """The tensors that scatter finds."""
    if isinstance(node, torch.Tensor):
        yield path, node
    elif isinstance(node, (tuple, list, dict)):
        for key, item in tree.children(node) or ():
            yield from _reached(item, (*path, key))


def _idle_replicas(study: Study) -> Iterator[Fault]:
    """Inputs with no tensor among them are copied for every device, and torch pads the others to match."""
    batches, (args, kwargs) = study.batches, study.inputs.inputs
    sizes = batches.requested - batches.using_more_than(batches.replicas - 1)
    in_args, in_kwargs = (bool(list(_reached(group, ()))) for group in (args, kwargs))
    if kwargs and in_args and not in_kwargs and _raises(study, lambda given: ((), given[1])):
        message = "DataParallel calls a replica that has no rows, since no keyword input is a tensor,"
        yield _fault(study, sizes, message, "pass the keyword inputs by position")
    if args and in_kwargs and not in_args and _raises(study, lambda given: (given[0], {})):
        message = "DataParallel calls a replica that has no rows, since no positional input is a tensor,"
        yield _fault(study, sizes, message, "pass every input by keyword")


def _miscut(study: Study, dim: int) -> Iterator[tuple[tree.Path, str, SizeSet]]:
    """Each input that a replica does not get as the model expects, what is wrong with it, and at which sizes."""
    example = study.inputs
    every, several = study.batches.requested, study.batches.using_more_than(1)
    tensors = dict(_reached(example.inputs, ()))
    for samples in sorted(example.lists, key=str):
        inside = [path for path in tensors if path[: len(samples)] == samples]
        if inside:  # each item is cut, and the list is not
            yield samples, "a list with one item per sample", every
        elif _matters(study, samples, lambda items: [*items[::-1], *items]):
            yield samples, "a list with one item per sample", several
        for path in inside:
            del tensors[path]
    for path in example.axes:
        if path not in tensors and example.regular:
            yield path, "which is not in a tuple, list or dict", several
    for path, tensor in tensors.items():
        if not -tensor.dim() <= dim < tensor.dim():
            yield path, f"which has no axis {dim} to cut", every
        elif example.regular and example.axes.get(path) != dim % tensor.dim():
            yield path, f"whose axis {dim} is not the batch", _harmed_by_cutting(study, path, tensor, dim)


def _harmed_by_cutting(study: Study, path: tree.Path, tensor: torch.Tensor, dim: int) -> SizeSet:
    """A model may be content with any one chunk, as when the caller has repeated a constant for each replica."""
    replicas = study.batches.replicas
    if any(_matters(study, path, lambda whole: whole.chunk(replicas, dim)[end]) for end in (0, -1)):
        return study.batches.requested
    # torch uses only as many replicas as the shortest input has chunks, and drops the rows of the others.
    return study.batches.using_more_than(len(tensor.chunk(replicas, dim)))


def _trial(study: Study, change: Callable[[tree.Inputs], tree.Inputs]) -> Run:
    return study.trial(Case(study.example.size), [(Site(""), _ChangedInputs(change))])


def _raises(study: Study, change: Callable[[tree.Inputs], tree.Inputs]) -> bool:
    return _trial(study, change).raised


def _matters(study: Study, path: tree.Path, change: Callable[[Any], Any]) -> bool:
    """Whether the model raises or returns something else once the input at `path` is changed."""

    def changed(node: Any, rest: tree.Path = path) -> Any:
        if not rest:
            return change(node)
        items = [(key, changed(item, rest[1:]) if key == rest[0] else item) for key, item in tree.children(node) or ()]
        return tree.rebuild(node, items)

    trial = _trial(study, changed)
    return trial.raised or not trial.same_output(study.example)


class _ChangedInputs(Repair):
    """Calls the model as a replica is called."""

    def __init__(self, change: Callable[[tree.Inputs], tree.Inputs]) -> None:
        self.change = change

    def __call__(self, module: Any, call: Any, /, *args: Any, **kwargs: Any) -> Any:
        args, kwargs = self.change((args, kwargs))
        return call(*args, **kwargs)
