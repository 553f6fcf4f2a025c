"""The input_forms in which an example, or a loader's batch, may be meant as a model's inputs."""

from __future__ import annotations

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import nn

from ..core import tree
from ..core.policy import Policy
from ..core.tree import Inputs
from ..errors import UsageError
from ..steps.from_options import LossStep
from ..steps.stepper import Step
from .example import Example, examples_from, from_maker, is_function
from .loader.data import Data
from .loader.samples import LoaderRaised

Adapter = Callable[[Any], Inputs]


class InputForm(NamedTuple):
    examples: list[Example]  # one way to pass the inputs, with each guess at where their samples lie
    note: str = ""
    adapter: Adapter | None = None  # gives the inputs for a loader's batch


def of_example(
    example: Any, options: Mapping[str, Any], step: Step | None, sizes: Sequence[int], wrapper_dim: int | None
) -> list[InputForm]:
    """Return the ways to pass an example to the model, likeliest first. A function is read at each of `sizes`."""

    def read(example: Any) -> list[Example]:
        return examples_from(example, options.get("example_kwargs"), options.get("batch_dim"), sizes, wrapper_dim)

    is_collated = type(example) is list and not all(isinstance(item, Mapping) for item in example)
    if step is None:
        found = []
        try:
            found.append(InputForm(read(example)))
        except UsageError:
            if not is_collated:
                raise
        if is_collated:  # as a loader yields it
            with contextlib.suppress(UsageError) if found else contextlib.nullcontext():
                found.append(InputForm(read(tuple(example))))
        return found
    if isinstance(step, LossStep):
        if is_function(example):
            return [InputForm(read(lambda size, /, **lengths: _with_target(example(size, **lengths))))]
        return [InputForm(read(_with_target(example)))]
    if options.get("example_kwargs"):
        raise UsageError("a step is given the example whole, so it takes no example_kwargs: put them in the example")
    if is_function(example):
        return [InputForm(read(lambda size, /, **lengths: (example(size, **lengths),)))]
    if not (is_collated or type(example) is tuple or isinstance(example, Mapping)):
        return [InputForm(read((example,)))]
    return [InputForm([_as_one_input(spread, example) for spread in read(tuple(example) if is_collated else example)])]


def _with_target(batch: Any) -> tuple[Any, ...]:
    if isinstance(batch, Mapping):
        raise UsageError(
            "loss takes its target from the last item of the batch, and this batch is a mapping: pass step, as in "
            'step=lambda model, batch: loss(model(batch["x"]), batch["y"])'
        )
    if not isinstance(batch, (tuple, list)) or len(batch) < 2:
        raise UsageError(
            f"loss takes its target from the last item of the batch, and this batch is one {type(batch).__name__}: "
            "pass (inputs, target), or pass step=lambda model, batch: ... in place of loss"
        )
    return tuple(batch)


def _as_one_input(spread: Example, batch: Any) -> Example:
    def moved(path: tree.Path) -> tree.Path:
        return (0, 0, *path[1:])

    axes = {moved(path): axis for path, axis in spread.axes.items()}
    return replace(spread, inputs=((batch,), {}), axes=axes, lists=frozenset(map(moved, spread.lists)))


def of_data(
    data: Data, model: nn.Module, options: Mapping[str, Any], step: Step | None, policy: Policy
) -> list[InputForm]:
    if options.get("batch_dim") is not None:
        raise UsageError("batch_dim does not apply to a loader, whose batch axes are found by collating: leave it out")
    extra = dict(options.get("example_kwargs") or {})
    if extra and step and not isinstance(step, LossStep):
        raise UsageError("a step is given the batch whole, so it takes no example_kwargs: pass them inside the step")
    size, batch = _first_batch(data, policy)
    if isinstance(step, LossStep):
        adapters: list[tuple[Adapter, str]] = [(lambda batch: (_with_target(batch), {}), "")]
    else:
        adapters = [(_whole, "")] if step else list(_adapters(batch, model))
    adapters = [(functools.partial(_with_keywords, adapter, extra), note) for adapter, note in adapters]
    return [InputForm([_example(data, size, adapter)], note, adapter) for adapter, note in adapters]


def _with_keywords(adapter: Adapter, extra: dict[str, Any], batch: Any) -> Inputs:
    args, kwargs = adapter(batch)
    return args, {**kwargs, **extra}


def _first_batch(data: Data, policy: Policy) -> tuple[int, Any]:
    """Return the example: a few ordinary samples, or a whole batch if the sampler or collate function needs one."""
    usual = len(data.order.batches[0]) if data.order.batches else data.order.sizes.last
    if not data.has_own_batch(usual):
        with contextlib.suppress(LoaderRaised):
            size = min(usual, policy.loader_example_size)
            return size, data.samples.batch(data.ordinary(size))
    return usual, data.samples.batch(data.ordinary(usual))


def _whole(batch: Any) -> Inputs:
    return (batch,), {}


def _adapters(batch: Any, model: nn.Module) -> Iterator[tuple[Adapter, str]]:
    """Yield the ways to turn a loader's batch into the model's inputs.

    A list is the positional inputs and a mapping the keywords. Failing that, the model may want it whole.
    """
    if isinstance(batch, Mapping) and all(isinstance(key, str) for key in batch):
        yield (lambda batch: ((), dict(batch))), ""
        yield _whole, ""
        taken = [key for key in batch if key in _parameters(model)]
        if 0 < len(taken) < len(batch):
            note = _left_out(", ".join(repr(key) for key in batch if key not in taken))
            yield (lambda batch: ((), {key: batch[key] for key in taken})), note
    elif isinstance(batch, (tuple, list)):
        yield (lambda batch: (tuple(batch), {})), ""
        yield _whole, ""
        for count in range(len(batch) - 1, 0, -1):
            note = _left_out("its last item" if count == len(batch) - 1 else f"its last {len(batch) - count} items")
            yield (lambda batch, count=count: (tuple(batch[:count]), {})), note  # type: ignore[misc]
    else:
        yield _whole, ""


def _left_out(what: str) -> str:
    return f"The model does not take the whole batch, so it ran without {what}. Pass loss or step to check the rest."


def _parameters(model: nn.Module) -> list[str]:
    try:
        return list(inspect.signature(model.forward).parameters)
    except (TypeError, ValueError):  # a scripted module's is compiled
        return []


def _example(data: Data, size: int, adapter: Adapter) -> Example:
    def of_samples(samples: Sequence[Any], seed: int = 0) -> Inputs:
        return adapter(data.samples.batch(samples, seed))

    def make(size: int) -> Inputs:
        try:
            return of_samples(data.ordinary(size))
        except LoaderRaised:  # a finding if the loader yields this size; the sweep needs others too
            if not example.axes:
                raise
            return replace(example, function=None).at(size)

    # Batches of one and the same sample differ only in their batch axes.
    inputs = of_samples(data.ordinary(size))
    try:
        small, large = (of_samples([data.pool[0]] * count) for count in (2, 3))
        example = from_maker(make, small, large, [(size, inputs)])[0]
    except UsageError:  # the collate function takes only some sizes
        rows = {path: 0 for path, leaf in tree.leaves(inputs) if isinstance(leaf, torch.Tensor) and leaf.dim()}
        axes = {path: 0 for path in rows if len(tree.at(inputs, path)) == size}
        example = Example(inputs, size, axes, function=make, regular=False)
    first = tuple(data.order.batches[0]) if data.order.batches and not data.order.is_free else ()
    mixes_rows = data.order.is_free and not data.is_ragged
    return replace(example, of_samples=of_samples, first_samples=first, mixes_rows=mixes_rows)
