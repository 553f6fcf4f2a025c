"""Turn the user's example into inputs of any batch size."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
from torch.nn.utils.rnn import PackedSequence, pack_sequence, unpack_sequence

from ..contract.records import Case
from ..core import tree
from ..core.tree import Inputs, input_name
from ..core.wording import counted
from ..errors import UsageError, UsageTypeError, describe
from ..isolate import machine, settings
from . import sorted_rows
from .axis_layout import AxisLayout
from .perturbed_row import perturbed

PLAIN = (torch.Tensor, bool, int, float, str, type(None), torch.Size, torch.dtype, torch.device)
_MOVES = (0.005, 0.05)  # the least and the most of the way to the mean, for a variant of a row
_PERTURBED_MOVE = 0.5


@dataclass(frozen=True)
class Example:
    """One batch of inputs, and where its samples lie."""

    inputs: Inputs
    size: int
    axes: Mapping[tree.Path, int]  # the batch axis of each batched tensor
    lists: frozenset[tree.Path] = frozenset()  # lists with one item per sample
    function: Callable[..., Inputs] | None = None  # takes the size
    regular: bool = True  # whether each shape follows from the size alone, as that of a packed sequence does not
    left_out: str = ""  # names an input that is taken as unbatched because its length differs
    of_samples: Callable[[Sequence[Any], int], Inputs] | None = None  # of a loader, by their indices and a seed
    first_samples: tuple[Any, ...] = ()  # those of a loader's first batch, unless it shuffles
    mixes_rows: bool = True  # whether any choice of its rows is a batch that the job may meet
    axis_layout: AxisLayout | None = None  # if other axes are checked too

    def at(self, size: int, rows: Sequence[int] | None = None) -> Inputs:
        """Return fresh inputs of this size, made of the given rows, as `Case` numbers them, or of the rows in turn."""
        if self.function is not None and rows is None:
            return fresh(self.function(size))
        numbers = torch.arange(size, device="cpu") if rows is None else torch.tensor(rows, device="cpu")
        if self._sorted_inputs:
            numbers = numbers[(numbers.clamp(min=0) % self.size).argsort(stable=True)]
        index = numbers.clamp(min=0) % self.size

        def visit(node: Any, path: tree.Path) -> Any:
            if path in self.lists:
                return type(node)(tree.map_tensors(_fresh, node[i]) for i in index.tolist())
            if path in self.axes and isinstance(node, PackedSequence):
                return _take_sequences(node, index.tolist())
            if path in self.axes:
                data = take(node.detach(), self.axes[path], index, _shares(numbers, self.size))
                if path == self._largest_input:
                    _perturb(data, node.detach(), self.axes[path], numbers == Case.STRANGER)
                is_key = path in self._sorted_inputs and node.numel() == self.size
                return _fresh(node, sorted_rows.sorted_like(data, node) if is_key else data)
            items = tree.children(node)
            if items is None:
                return _fresh(node) if isinstance(node, torch.Tensor) else node
            return tree.rebuild(node, [(key, visit(item, (*path, key))) for key, item in items])

        return visit(self.inputs, ())

    @property
    def can_be_symbolic(self) -> bool:
        return self.regular and not self.lists

    def repeats_rows(self, case: Case) -> bool:
        if case.rows is None:
            return self.function is None and case.size > self.size
        return len({max(row, 0) % self.size for row in case.rows}) < len(case.rows)

    @cached_property
    def _largest_input(self) -> tree.Path | None:
        """The batched tensor that most likely holds the samples themselves, and not their labels or masks."""
        leaves = tree.leaves(self.inputs, whole=PackedSequence)
        batched = {path: leaf for path, leaf in leaves if path in self.axes and isinstance(leaf, torch.Tensor)}
        wide = [path for path, leaf in batched.items() if leaf.numel() > self.size and not _is_a_mask(leaf)]
        return max(wide or batched, key=lambda path: batched[path].numel(), default=None)

    @cached_property
    def _sorted_inputs(self) -> set[tree.Path]:
        """Those that the example's rows are sorted by. Every other batch keeps that order."""
        found = set()
        for path, leaf in tree.leaves(self.inputs, whole=PackedSequence):
            if (
                path in self.axes
                and isinstance(leaf, torch.Tensor)
                and sorted_rows.is_sorted_tensor(leaf, self.axes[path])
            ):
                found.add(path)
        return found | {path for path in self.lists if sorted_rows.is_sorted_list(tree.at(self.inputs, path))}


def _is_a_mask(tensor: torch.Tensor) -> bool:
    if tensor.is_meta or tensor.is_nested or tensor.layout != torch.strided:
        return False
    zeros, ones = tensor == 0, tensor == 1
    return bool(zeros.any() and ones.any() and (zeros | ones).all())


def _shares(numbers: torch.Tensor, rows: int) -> torch.Tensor | None:
    """Return how far each row moves toward the mean.

    A variant's number decides that, and the example's own rows stay.
    """
    is_perturbed = numbers == Case.STRANGER
    if int(numbers.max()) < rows and not is_perturbed.any():
        return None
    draws = torch.rand(int(numbers.max()) + 2, generator=torch.Generator().manual_seed(0), device="cpu")
    least, most = _MOVES
    return torch.where(is_perturbed, _PERTURBED_MOVE, (least + (most - least) * draws[numbers]) * (numbers >= rows))


def _perturb(data: torch.Tensor, original: torch.Tensor, axis: int, is_perturbed: torch.Tensor) -> None:
    """Overwrite the perturbed rows in `data` if they still equal row 0."""
    if is_perturbed.any() and data.layout == torch.strided and not data.is_meta:
        rows, first = data.movedim(axis, 0), original.select(axis, 0)
        if torch.equal(rows[is_perturbed][0], first):
            rows[is_perturbed] = perturbed(first)


def may_be_lengths(tensor: torch.Tensor) -> bool:
    return tensor.device.type == "cpu" and tensor.dim() == 1 and tensor.dtype in (torch.int32, torch.int64)


def fresh(inputs: Inputs) -> Inputs:
    return tree.map_tensors(_fresh, inputs)


def _take_sequences(packed: PackedSequence, index: list[int]) -> PackedSequence:
    with torch.device("cpu"):  # torch makes the lengths with no device
        sequences = unpack_sequence(packed._replace(data=_fresh(packed.data)))
        return pack_sequence([sequences[i] for i in index], enforce_sorted=False)


def _fresh(tensor: torch.Tensor, data: torch.Tensor | None = None) -> torch.Tensor:
    """Return new data as an input that needs a gradient if the old tensor does.

    Models may write to their inputs, even those that need a gradient.
    """
    data = tensor.detach().clone() if data is None else data
    return data.requires_grad_().clone() if tensor.requires_grad else data


def take(tensor: torch.Tensor, axis: int, index: torch.Tensor, share: torch.Tensor | None = None) -> torch.Tensor:
    """Return the rows of `tensor` at `index`, in the same memory layout.

    Equal rows hide faults that mix rows, so each may move by its `share` toward the mean. That keeps ranges and sums.
    Whole numbers stay as they are, since they may be labels or markers.
    """
    rows = tensor.index_select(axis, index.to(tensor.device))
    if share is not None and tensor.is_floating_point() and not tensor.is_meta:
        share = share.to(rows).view([-1 if d == axis else 1 for d in range(rows.dim())])
        moved = rows + share * (tensor.mean() - rows)
        rows = torch.where((rows != rows.round()) & moved.isfinite(), moved, rows)
    if tensor.dim() == 4 and not tensor.is_contiguous() and tensor.is_contiguous(memory_format=torch.channels_last):
        return rows.contiguous(memory_format=torch.channels_last)
    return rows


def examples_from(
    example: Any, example_kwargs: Any, batch_dim: Any, sizes: Sequence[int], wrapper_dim: int | None = None
) -> list[Example]:
    """Return the ways to read the example, likeliest first. A function is read at each of `sizes`.

    `wrapper_dim` is the axis that a DataParallel around the model cuts, and so the default for `batch_dim`.
    """
    if example_kwargs is not None and not isinstance(example_kwargs, Mapping):
        raise UsageTypeError(f"example_kwargs must be a mapping, got {type(example_kwargs).__name__}")
    if is_function(example):
        return _from_function(example, example_kwargs, batch_dim, sizes)
    inputs = _normalise(example, example_kwargs)
    if batch_dim is None and wrapper_dim:
        batch_dim = wrapper_dim
    if batch_dim is not None:
        return [from_axes(inputs, _spread(batch_dim, inputs), lists=False)]
    axes = {path: 0 for path, leaf in tree.leaves(inputs, whole=PackedSequence) if _has_rows(leaf)}
    found = [from_axes(inputs, axes, lists=True, strict=False)]
    if found[0].lists and axes:  # a list of tensors may hold samples, or batches at several scales
        found.append(from_axes(inputs, axes, lists=False, strict=False))
    return found


def is_function(example: Any) -> bool:
    if not callable(example) or isinstance(example, (torch.Tensor, Mapping)) or hasattr(example, "__len__"):
        return False
    if isinstance(example, torch.nn.Module):
        raise UsageTypeError("the example is a module: pass the model first and its inputs second")
    return True


def _has_rows(leaf: Any) -> bool:
    return isinstance(leaf, PackedSequence) or (isinstance(leaf, torch.Tensor) and leaf.dim() > 0)


def _normalise(example: Any, extra: Mapping[str, Any] | None) -> Inputs:
    extra = dict(extra or {})
    if isinstance(example, Mapping):
        return (), {**example, **extra}
    if example is None:
        return (), extra
    return (tuple(example) if type(example) is tuple else (example,)), extra


def top_level(inputs: Inputs) -> list[tuple[tree.Path, Any]]:
    return [((0, i), v) for i, v in enumerate(inputs[0])] + [((1, k), v) for k, v in inputs[1].items()]


def _spread(batch_dim: Any, inputs: Inputs) -> dict[tree.Path, Any]:
    """Return the axis asked for at each tensor or per-sample list."""
    top = top_level(inputs)
    if isinstance(batch_dim, Mapping):
        unknown = set(batch_dim) - {path[1] for path, _ in top}
        if unknown:
            raise UsageError(f"batch_dim names {sorted(map(str, unknown))}, which are not among the example's inputs")
        wanted = [batch_dim.get(path[1], 0) for path, _ in top]
    elif isinstance(batch_dim, (tuple, list)):
        if len(batch_dim) != len(top):
            raise UsageError(f"batch_dim has {len(batch_dim)} values for {len(top)} inputs: pass one, or one per input")
        wanted = list(batch_dim)
    else:
        wanted = [batch_dim] * len(top)
    axes: dict[tree.Path, Any] = {}
    for (root, value), axis in zip(top, wanted, strict=True):
        if axis is not None and type(axis) is not int:
            raise UsageTypeError(f"batch_dim must hold integers or None, got {axis!r}")
        for path, leaf in tree.leaves(value, root, whole=PackedSequence):
            if axis is None or not _has_rows(leaf):
                continue
            if isinstance(leaf, PackedSequence):
                axes[path] = 0
                continue
            if not -leaf.dim() <= axis < leaf.dim():
                raise UsageError(
                    f"batch_dim is {axis} but {input_name(path)} has shape {tuple(leaf.shape)}: pass one value per "
                    "input, with None for an input that has no batch axis"
                )
            axes[path] = axis % leaf.dim()
    return axes


def from_axes(inputs: Inputs, axes: dict[tree.Path, int], lists: bool, strict: bool = True) -> Example:
    lengths: dict[tree.Path, int] = {}

    def visit(node: Any, path: tree.Path) -> None:
        if path in axes:
            lengths[path] = int(node.batch_sizes[0]) if isinstance(node, PackedSequence) else node.shape[axes[path]]
            return
        if len(path) > 1 and type(node) is list and node and (lists or not tree.tensors(node)) and not strict:
            lengths[path] = len(node)
            if len(node) == next(iter(lengths.values())):
                return
        for key, item in tree.children(node) or ():
            visit(item, (*path, key))

    visit(inputs, ())
    if not lengths:
        raise UsageError(
            "the example has no input with a batch axis: pass a tensor, a tuple or mapping of inputs, or a function "
            "that makes the inputs for a given batch size"
        )
    size = next(iter(lengths.values()))
    if strict and len(set(lengths.values())) > 1:
        found = ", ".join(f"{input_name(path)} has {n}" for path, n in lengths.items())
        raise UsageError(
            f"the inputs have no common batch axis ({found}): "
            "pass batch_dim with one value per input, and None for an input that is not batched"
        )
    if not size:
        raise UsageError("the example's batch is empty: pass an example with at least one sample")
    batched = [path for path, length in lengths.items() if length == size]
    left_out = next(
        (f"{input_name(p)} has {counted(n, 'row')}, not {size}" for p, n in lengths.items() if n != size), ""
    )
    lists_found = frozenset(set(batched) - set(axes))
    is_packed = any(isinstance(leaf, PackedSequence) for _, leaf in tree.leaves(inputs, whole=PackedSequence))
    axes = {path: axes[path] for path in batched if path in axes}
    return Example(inputs, size, axes, lists_found, regular=not is_packed, left_out=left_out)


def _from_function(function: Any, extra: Any, batch_dim: Any, sizes: Sequence[int]) -> list[Example]:
    def make(size: int, /, **lengths: int) -> Inputs:
        try:
            with settings.generators_restored(), machine.watching():
                settings.seed(size)
                return _normalise(function(size, **lengths), extra)
        except machine.failures() as error:
            machine.raise_unless_users(error)
            given = "".join(f", {name}={length}" for name, length in lengths.items())
            raise UsageError(f"the example function failed for batch size {size}{given}: {describe(error)}") from error

    found = from_maker(make, make(2), make(3), ((size, make(size)) for size in sizes))
    if batch_dim is not None:
        raise UsageError("batch_dim does not apply to an example function, whose batch axes are found by calling it")
    return found


def from_maker(
    make: Callable[[int], Inputs], of_two: Inputs, of_three: Inputs, batches: Iterable[tuple[int, Inputs]]
) -> list[Example]:
    """Return an example for each of `batches`.

    Lengths can equal the size by chance, so a batch axis must follow two sizes.
    """
    small, large = dict(tree.leaves(of_two)), dict(tree.leaves(of_three))
    axes, regular = {}, small.keys() <= large.keys()
    for path, a in small.items():
        b = large.get(path)
        if isinstance(a, torch.Tensor) and isinstance(b, torch.Tensor):
            changes = [(d, m, n) for d, (m, n) in enumerate(zip(a.shape, b.shape, strict=False)) if m != n]
            if [change[1:] for change in changes] == [(2, 3)]:
                axes[path] = changes[0][0]
            elif changes:
                regular = False
        elif not isinstance(a, PLAIN) or not tree.same(a, b):
            regular = False
    if regular and not axes and small.keys() == large.keys():
        raise UsageError("the example function returns the same shapes for every batch size: make it use its argument")
    found = [Example(inputs, size, axes if regular else {}, function=make, regular=regular) for size, inputs in batches]
    return found if small.keys() == large.keys() else [_with_lists(example, small, large) for example in found]


def _with_lists(example: Example, small: dict[tree.Path, Any], large: dict[tree.Path, Any]) -> Example:
    grown = {path[: i + 1] for path in large.keys() - small.keys() for i in range(len(path))}
    items = grown - {path[: i + 1] for path in small for i in range(len(path))}
    lists = frozenset(path[:-1] for path in items if path[:-1] not in items and path[-1] == 2)
    return replace(example, lists=lists, regular=example.regular and bool(lists))
