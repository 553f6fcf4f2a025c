"""Give each form of an example its other axes: by `dims`, or by the keywords of an example function."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import Any, TypeVar

import torch

from ..core import tree
from ..core.tree import Inputs
from ..errors import UsageError
from ..sizes import SizeSet
from . import dims as patterns
from .axis_layout import AxisLayout, AxisSpan
from .example import PLAIN, Example, fresh, from_axes, is_function
from .forms import Adapter, InputForm
from .loader.lengths import Varying
from .resize import Resizer

T = TypeVar("T")
U = TypeVar("U")
Axes = Mapping[str, SizeSet]

#: Lengths at which most models work. An example function is tried at the first few of them that are asked for.
_LIKELY = (64, 224, 128, 256, 32, 16, 512, 384, 1024, 4096, 16000)
_MOST_LIKELY = 5


def takes_lengths(example: Any, axes: Axes) -> bool:
    """Whether the example is a function with a keyword for each axis."""
    if not axes or not is_function(example):
        return False
    try:
        inspect.signature(example).bind(2, **dict.fromkeys(axes, 2))
    except (TypeError, ValueError):
        return False
    return True


def by_keywords(function: Any, axes: Axes, dims: Any, read: Callable[[Any], list[InputForm]]) -> list[InputForm]:
    """Return a form for each choice of lengths that the function might be meant to have."""

    def at(lengths: dict[str, int]) -> InputForm:
        form = read(functools.partial(function, **lengths))[0]
        example = form.examples[0]
        if dims is not None:
            patterns.read(dims, example.inputs, axes)
        axis_layout = _found_by_calling(example, lengths, axes)
        return form._replace(examples=[replace(each, axis_layout=axis_layout) for each in form.examples])

    return _those_that_fit(at, likely_lengths(function, axes))


def likely_lengths(function: Any, axes: Axes) -> list[dict[str, int]]:
    """Return the function's own defaults if it has them."""
    parameters = inspect.signature(function).parameters
    choices = []
    for name, sizes in axes.items():
        default = parameters[name].default if name in parameters else None
        values = sizes.array()
        roundest = int(values[(values & -values).argmax()])
        likely = [*[length for length in _LIKELY if length in sizes][:_MOST_LIKELY], roundest, sizes.last, sizes.first]
        choices.append([default] if type(default) is int and default > 0 else list(dict.fromkeys(likely)))
    turns = range(max(map(len, choices)))
    return [{name: each[min(turn, len(each) - 1)] for name, each in zip(axes, choices, strict=True)} for turn in turns]


def _found_by_calling(example: Example, lengths: dict[str, int], axes: Axes) -> AxisLayout:
    function = example.function
    assert function is not None
    usual = dict(tree.leaves(function(2)))
    spans: dict[tree.Path, dict[int, AxisSpan]] = {}
    regular = True
    for name, sizes in axes.items():
        length = lengths[name]
        others = {sizes.first, sizes.above(sizes.first).first, sizes.above(length).first, sizes.last} - {0, length}
        calls = {other: dict(tree.leaves(function(2, **{name: other}))) for other in sorted(others)}
        changed = [path for path in usual if any(_differs(usual[path], made.get(path)) for made in calls.values())]
        regular &= len(calls) > 1 and all(made.keys() == usual.keys() for made in calls.values())
        if calls and regular and not changed:
            raise UsageError(f"no input has the axis {name!r}: the example function gives the same shapes for each")
        for path in changed:
            found = _spans(name, {length: usual[path], **{n: made.get(path) for n, made in calls.items()}})
            regular &= found is not None and not found.keys() & spans.get(path, {}).keys()
            spans.setdefault(path, {}).update(found or {})
    return AxisLayout(lengths, spans, lambda size, lengths: fresh(function(size, **lengths)), regular)


def _differs(a: Any, b: Any) -> bool:
    if isinstance(a, torch.Tensor) and isinstance(b, torch.Tensor):
        return a.shape != b.shape
    return not isinstance(a, PLAIN) or not tree.same(a, b)


def _spans(name: str, by_length: dict[int, Any]) -> dict[int, AxisSpan] | None:
    """Return the lengths of a tensor that follow an axis. None unless each is a linear function of it."""
    tensors = list(by_length.values())
    if not all(isinstance(tensor, torch.Tensor) and tensor.dim() == tensors[0].dim() for tensor in tensors):
        return None
    (x0, first), (x1, second) = list(by_length.items())[:2]
    found = {}
    for dim in range(first.dim()):
        scale = (second.shape[dim] - first.shape[dim]) // (x1 - x0)
        span = AxisSpan(name, scale, first.shape[dim] - scale * x0)
        if any(tensor.shape[dim] != span.at({name: length}) for length, tensor in by_length.items()):
            return None
        if scale:
            found[dim] = span
    return found


def by_dims(forms: list[InputForm], axes: Axes, dims: Any, has_target: bool) -> list[InputForm]:
    """Return the input forms with the axes that `dims` gives them. If `has_target`, the last input goes to a loss."""
    if dims is None and axes:
        name = next(iter(axes))
        raise UsageError(
            f"no input is known to have the axis {name!r}: say where it lies, as in dims='batch {name}', or pass a "
            f"function that is called as example(batch, {name}=n)"
        )

    def with_dims(form: InputForm) -> InputForm:
        lay_out = functools.partial(_laid_out, axes=axes, dims=dims, has_target=has_target)
        return form._replace(examples=_those_that_fit(lay_out, form.examples))

    return forms if dims is None else _those_that_fit(with_dims, forms)


def _laid_out(example: Example, axes: Axes, dims: Any, has_target: bool) -> Example:
    layout = patterns.read(dims, example.inputs, axes)
    if layout.batch_axes and example.function is None:
        example = _with_batch_axes(example, layout)
    for path, dim in layout.batch_axes.items():
        if example.regular and example.axes.get(path) != dim:
            raise UsageError(f"dims puts the batch on dimension {dim} of {tree.input_name(path)}, which stays the same")
    if not axes:
        return example
    for path, dim in example.axes.items():
        if dim in layout.spans.get(path, {}):
            raise UsageError(f"dims does not say where the batch of {tree.input_name(path)} is: write 'batch' there")
    resizer = Resizer(example.inputs, layout.spans, [(0, len(example.inputs[0]) - 1)] if has_target else [])

    def make(size: int, lengths: Mapping[str, int]) -> Inputs:
        inputs = example.at(size)
        return resizer.resized(inputs, patterns.read(dims, inputs, axes).spans, lengths)

    return replace(example, axis_layout=AxisLayout(layout.lengths, layout.spans, make, resizes=True))


def _with_batch_axes(example: Example, layout: patterns.Patterns) -> Example:
    """Return the example with the batch axes that the patterns name.

    An input with no pattern is read as it would be with no `dims`.
    """
    first, dim = next(iter(layout.batch_axes.items()))
    size, axes = tree.at(example.inputs, first).shape[dim], layout.batch_axes
    for path, leaf in tree.leaves(example.inputs):
        if path not in layout.words and isinstance(leaf, torch.Tensor) and leaf.shape[:1] == (size,):
            axes[path] = 0
    lists = example.lists if example.size == size else ()
    lists = frozenset(samples for samples in lists if not any(path[: len(samples)] == samples for path in layout.words))
    axes = {path: dim for path, dim in axes.items() if not any(path[: len(samples)] == samples for samples in lists)}
    return replace(from_axes(example.inputs, axes, lists=False), lists=lists)


def _those_that_fit(convert: Callable[[T], U], choices: Iterable[T]) -> list[U]:
    """Convert each choice, and return those that raise no UsageError.

    If none is left, the first one's error is raised.
    """
    found, errors = [], []
    for choice in choices:
        try:
            found.append(convert(choice))
        except UsageError as error:
            errors.append(error)
    if not found:
        raise errors[0]
    return found


def by_data(forms: list[InputForm], varying: Varying, resizes: bool) -> list[InputForm]:
    """Return the input forms with the axes that vary in a loader's data.

    A form keeps its lengths if the inputs are irregular, or if the model is not given every axis. `resizes` says that
    lengths which no sample has are to be run too.
    """
    batch = varying.batch_near(2, {name: sizes.first for name, sizes in varying.sizes.items()})
    tensors = dict(tree.leaves(batch))

    def stretched(example: Example, adapter: Adapter) -> Example:
        paths = {id(leaf): path for path, leaf in tree.leaves(adapter(batch))}
        spans: dict[tree.Path, dict[int, AxisSpan]] = {}
        lengths = {}
        for name, places in varying.places.items():
            for path, dim in ((paths[id(tensors[path])], dim) for path, dim in places if id(tensors[path]) in paths):
                spans.setdefault(path, {})[dim] = AxisSpan(name)
                lengths[name] = tree.at(example.inputs, path).shape[dim]
        if not example.can_be_symbolic or len(lengths) < len(varying.places) or not all(lengths.values()):
            return example

        def make(size: int, lengths: Mapping[str, int]) -> Inputs:
            inputs = adapter(varying.batch_near(size, lengths))
            return Resizer(inputs, spans).resized(inputs, spans, lengths)

        return replace(example, axis_layout=AxisLayout(lengths, spans, make, varying.is_regular, resizes))

    return [each._replace(examples=[stretched(each.examples[0], each.adapter)]) for each in forms if each.adapter]
