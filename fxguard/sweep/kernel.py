"""Kernels: autograd Functions and other libraries' operators. They never see fake tensors, and are probed alone."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from types import FrameType
from typing import Any

import torch

from ..contract.records import Call, Value
from ..core import private, tree
from ..errors import describe
from ..repair import Site
from ..run import machine, sandbox
from ..run.example import Inputs, take
from ..run.locate import extension_name, is_users, profiled
from ..run.program import progress
from ..run.sandbox import cotangent
from ..sizes import LARGEST, SizeSet
from .survey import UNKNOWN, Clock, Effort, Label, Pattern, survey

WRONG_VALUES = "wrong values"
# Code that uses none of these names cannot tell one row count from another.
_SIZE_WORDS = frozenset({
    "shape", "size", "len", "numel", "nelement", "split", "chunk", "unfold", "view", "reshape", "unflatten", "narrow",
    "tensor_split", "unbind", "numpy", "tolist", "data_ptr", "ops", "range", "enumerate", "zip",
})  # fmt: skip
_PLAIN = (bool, int, float, str, type(None))


@dataclass(frozen=True)
class _Basis:
    index: torch.Tensor  # two different rows, in turn
    parts: list[dict[tree.Path, torch.Tensor]]  # results, and the gradients due to each of the two


@dataclass(eq=False)
class Kernel:
    """One way in which a model calls a kernel, and how to call it at any number of rows."""

    function: Any
    sample: Inputs  # real arguments from a run
    rows: int
    axes: dict[tree.Path, int]  # the row axis of each batched argument, by its path in `(args, kwargs)`
    counts: tuple[tree.Path, ...]  # arguments that are the number of rows
    training: bool
    multiples: dict[tree.Path, int] = field(default_factory=dict)  # entries for each row, in an argument or result
    site: Site | None = None  # set where an argument's contents may set this call apart from others of its shape
    result: Any = None  # with `Value`s for tensors; None if its shapes do not follow the rows
    result_axes: dict[tree.Path, int] = field(default_factory=dict)
    pattern: Pattern = field(default_factory=Pattern)
    errors: dict[int, str] = field(default_factory=dict)  # what happened at each row count that failed
    surveyed: int = 0

    @staticmethod
    def between(function: Any, first: Inputs, second: Inputs, training: bool) -> Kernel | None:
        """Tell batched arguments from others by comparing two calls. None if the rows cannot be varied safely."""
        a, b = dict(tree.leaves(first)), dict(tree.leaves(second))
        if a.keys() != b.keys():
            return None
        axes, counts, pairs = {}, [], {}
        for path, x in a.items():
            y = b[path]
            if isinstance(x, torch.Tensor):
                if not isinstance(y, torch.Tensor) or x.dim() != y.dim():
                    return None
                for axis in (d for d in range(x.dim()) if x.shape[d] != y.shape[d]):
                    if path in axes or len({_last_row_number(x, axis), _last_row_number(y, axis)} - {None}) == 2:
                        return None
                    axes[path] = axis
                    pairs[path] = x.shape[axis], y.shape[axis]
            elif type(x) is int and x != y:
                counts.append(path)
                pairs[path] = x, y
            elif isinstance(x, (*_PLAIN, torch.Size)) and x != y:
                return None
        m, n = min(pairs.values(), default=(0, 0))
        multiples = {path: max(pair) // max(m, n) for path, pair in pairs.items()}
        if any((k * m, k * n) != pairs[p] or (k > 1 and p in counts) for p, k in multiples.items()) or (
            counts and not axes
        ):
            return None
        sample, rows = (first, m) if m >= min(n, 2) else (second, n)
        return Kernel(function, tree.map_tensors(_varied, sample), rows, axes, tuple(counts), training, multiples)

    @property
    def has_hidden_settings(self) -> bool:
        """Whether a step could hide in an argument that is an object, or a small tensor."""
        shared = [leaf for path, leaf in self._leaves.items() if path not in self.axes and not isinstance(leaf, _PLAIN)]
        return any(not isinstance(leaf, torch.Tensor) or leaf.numel() == 1 for leaf in shared)

    def _take(self, tensor: torch.Tensor, path: tree.Path, axis: int, index: torch.Tensor) -> torch.Tensor:
        multiple = self.multiples.get(path, 1)
        return take(tensor, axis, (index[:, None] * multiple + torch.arange(multiple, device="cpu")).flatten())

    @property
    def name(self) -> str:
        return getattr(self.function, "__name__", type(self.function).__name__)

    def learn_shapes(self, results: Sequence[Any], rows: list[int]) -> None:
        """Work out which axes of the result follow the rows, from the results at several row counts."""
        for path, value in tree.leaves(results[0]):
            others = [dict(tree.leaves(result)).get(path) for result in results]
            if not isinstance(value, Value):
                if any(other != value for other in others):
                    return
            elif any(not isinstance(other, Value) or other.rank != value.rank for other in others):
                return
            else:
                for axis in range(value.rank):
                    lengths = [other.shape[axis] for other in others if other]
                    if len(set(lengths)) > 1:
                        multiple = max(lengths) // max(*rows, 1)
                        if lengths != [multiple * n for n in rows] or path in self.result_axes:
                            return
                        self.result_axes[path], self.multiples[("result", *path)] = axis, multiple
        self.result = results[0]

    def rows_in(self, call: Call) -> int | None:
        """The call's row count (0 if this kernel has no rows), or None if it is some other kind of call."""
        mine, theirs = self._leaves, dict(tree.leaves((call.args, call.kwargs)))
        if call.function != self.function or mine.keys() != theirs.keys() or self.site not in (None, call.site):
            return None
        rows = 0
        for path, x in mine.items():
            y = theirs[path]
            if isinstance(x, torch.Tensor):
                axis = self.axes.get(path)
                if not isinstance(y, Value) or y.rank != x.dim() or y.dtype != x.dtype:
                    return None
                if any(m != n for d, (m, n) in enumerate(zip(x.shape, y.shape, strict=True)) if d != axis):
                    return None
                rows = y.shape[axis] if axis is not None and self.multiples[path] == 1 else rows
            elif isinstance(x, _PLAIN) and path not in self.counts and x != y:
                return None
        return rows

    @cached_property
    def _leaves(self) -> dict[tree.Path, Any]:
        return dict(tree.leaves(self.sample))

    def arguments(self, index: Sequence[int] | torch.Tensor) -> Inputs:
        """Fresh arguments whose rows are the sample's rows at `index`."""
        rows = torch.as_tensor(index, dtype=torch.long, device="cpu")

        def build(path: tree.Path, leaf: Any) -> Any:
            if not isinstance(leaf, torch.Tensor):
                return len(rows) if path in self.counts else leaf
            data = (
                self._take(leaf.detach(), path, self.axes[path], rows) if path in self.axes else leaf.detach().clone()
            )
            return data.requires_grad_(self.training and leaf.requires_grad)

        return tree.map_leaves(build, self.sample)

    def running(self) -> contextlib.AbstractContextManager[None]:
        """The context for any call of the kernel. It raises `machine.OutOfMemory` and `machine.DeviceLost`."""
        gpu = next((tensor.device for tensor in tree.tensors(self.sample) if tensor.is_cuda), None)
        return sandbox.running_alone(self.function, gpu)

    def __call__(self, arguments: Inputs) -> Any:
        # A kernel may overwrite its input, which autograd forbids for a leaf.
        args, kwargs = tree.map_tensors(lambda t: t.clone() if t.requires_grad else t, arguments)
        with torch.set_grad_enabled(self.training):
            return getattr(self.function, "apply", self.function)(*args, **kwargs)

    def evaluate(self, index: torch.Tensor, only: int | None = None) -> dict[tree.Path, torch.Tensor]:
        """Results and gradients at these rows. Copies of a row get equal cotangents; with `only`, others get none."""
        with self.running():
            return self._evaluate(index, only)

    def _evaluate(self, index: torch.Tensor, only: int | None) -> dict[tree.Path, torch.Tensor]:
        arguments = self.arguments(index)
        outputs = {("result", *p): t for p, t in tree.leaves(self(arguments)) if isinstance(t, torch.Tensor)}
        live, weights = [], []
        for path, output in outputs.items():
            if output.requires_grad:
                axis = self.result_axes.get(path[1:])
                weight = cotangent(output)
                if axis is not None and output.shape[axis] == len(index) * self.multiples[path]:
                    table = cotangent(
                        output.new_empty([*output.shape[:axis], 2 * self.multiples[path], *output.shape[axis + 1 :]])
                    )
                    if only is not None:
                        for row, part in enumerate(table.chunk(2, axis)):
                            part.mul_(row == only)
                    weight = self._take(table, path, axis, index)
                live.append(output)
                weights.append(weight)
        if live:
            torch.autograd.backward(live, weights)
        gradients = {p: t.grad for p, t in tree.leaves(arguments) if isinstance(t, torch.Tensor) and t.grad is not None}
        return {path: t.detach() for path, t in {**outputs, **gradients}.items()}

    def _cycle(self, rows: int) -> torch.Tensor:
        return torch.arange(rows, device="cpu") % min(self.rows, 2)

    def _follows_rows(self, basis: _Basis, index: torch.Tensor, got: dict[tree.Path, torch.Tensor]) -> bool:
        """Whether each row gave what it gives in the basis, and shared gradients are the sum over rows."""
        present, wanted = basis.index.bincount(), index.bincount(minlength=len(basis.parts))
        for path, first in basis.parts[0].items():
            axis = self.result_axes.get(path[1:]) if path[0] == "result" else self.axes.get(path)
            if axis is None:
                terms = torch.stack([p[path] * (wanted[i] / present[i]).item() for i, p in enumerate(basis.parts)])
                expected, scale = terms.sum(0), terms.abs().sum(0)
            else:
                table = first if path[0] == "result" else torch.stack([part[path] for part in basis.parts]).sum(0)
                expected = scale = self._take(table, path, axis, index)
            if not _close(got.get(path), expected, scale):
                return False
        return True

    @cached_property
    def _basis(self) -> _Basis | None:
        """A batch whose results predict those of its rows in another order and number; None if there is none."""
        tensors = [path for path, leaf in tree.leaves(self.result) if isinstance(leaf, Value)]
        if self.rows < 2 or not tensors or set(tensors) != set(self.result_axes):
            return None

        def holds(basis: _Basis, index: torch.Tensor) -> bool:
            with contextlib.suppress(Exception), machine.watching():
                return self._follows_rows(basis, index, self.evaluate(index))
            return False

        # The example's own row count may be one that loses its tail, and a small one may be refused.
        for rows in dict.fromkeys((2, self.rows, 2 * self.rows)):
            index = self._cycle(rows)
            try:
                basis = _Basis(index, [self.evaluate(index, only=i) for i in range(2)])
            except Exception:
                continue
            informative = any(t.any() for path, t in basis.parts[0].items() if path[0] == "result")
            rearranged = (index.flip(0), torch.zeros_like(index), torch.ones_like(index))
            if informative and all(holds(basis, other) for other in rearranged):
                return basis if any(holds(basis, self._cycle(n)) for n in (1, 2 * rows)) else None
        return None

    @cached_property
    def independent(self) -> bool:
        """Whether a row's result depends on that row alone, and the kernel keeps no state."""
        if self._basis is None:
            return False
        with self.running():
            arguments = self.arguments(self._basis.index)
            self(arguments)
        shared = [
            (t, self._leaves[p])
            for p, t in tree.leaves(arguments)
            if isinstance(t, torch.Tensor) and p not in self.axes
        ]
        return all(torch.equal(after, before) for after, before in shared)

    @cached_property
    def nature(self) -> str:
        """ "compiled", "python", or "oblivious" for Python that never looks at a size."""
        found = {"compiled"} if private.is_foreign_operator(self.function) else set()

        def observe(frame: FrameType, event: str, function: Any) -> None:
            if event == "c_call" and extension_name(frame, function):
                found.add("compiled")
            elif event == "call" and is_users(frame):
                names = set(frame.f_code.co_names)
                found.update(["compiled"] if names & {"ops", "data_ptr", "numpy"} else [])
                found.update(["python"] if names & _SIZE_WORDS else [])
            elif event == "call" and frame.f_globals.get("__name__") == private.OPS_MODULE:
                passed_on = frame.f_back is not None and frame.f_back.f_code.co_name == "__torch_dispatch__"
                found.update([] if passed_on else ["compiled"])

        try:
            with self.running(), profiled(observe):
                self._evaluate(self._cycle(self.rows), None)
        except Exception:
            return "compiled"
        return "compiled" if "compiled" in found else "python" if found else "oblivious"

    def probe(self, rows: int) -> tuple[Label, float]:
        progress.debug("%s alone, %d rows", self.name, rows)
        start, label = time.perf_counter(), None
        try:
            if rows > self.largest_real:
                self._probe_without_data(rows)
            elif not self._is_right(rows):
                label, self.errors[rows] = WRONG_VALUES, f"silently gives wrong values for {rows} rows"
        except machine.OutOfMemory:
            label = UNKNOWN
        except Exception as error:
            if not (rows > self.largest_real and private.is_fake_limitation(error)):
                label, self.errors[rows] = "raises", describe(error)
        return label, time.perf_counter() - start

    def _is_right(self, rows: int) -> bool:
        index = self._cycle(rows)
        got = self.evaluate(index)
        with machine.watching():
            return not self._basis or self._follows_rows(self._basis, index, got)

    def fails_forward(self, rows: int) -> bool:
        try:
            with self.running():
                self(self.arguments(self._cycle(rows)))
        except Exception:
            return True
        return False

    def _probe_without_data(self, rows: int) -> None:
        fakes = private.Fakes()

        def build(path: tree.Path, leaf: Any) -> Any:
            if not isinstance(leaf, torch.Tensor):
                return rows if path in self.counts else leaf
            shape = [rows * self.multiples[path] if d == self.axes.get(path) else n for d, n in enumerate(leaf.shape)]
            return fakes.empty(shape, leaf.dtype, leaf.device).requires_grad_(self.training and leaf.requires_grad)

        arguments = tree.map_leaves(build, self.sample)
        with sandbox.running_alone(self.function, None), fakes.active():
            live = [t for t in tree.tensors(self(arguments)) if t.requires_grad]
            if live:
                torch.autograd.backward(live, [torch.ones_like(t) for t in live])

    @cached_property
    def _hints(self) -> list[int]:
        """A step is often one of the arguments."""
        return [v for p, v in self._leaves.items() if type(v) is int and 2 <= v <= 1024 and p not in self.counts]

    @cached_property
    def largest_real(self) -> int:
        per_row = sum(self._leaves[path].nbytes for path in self.axes) // self.rows + 1
        needed = min(3 * max([64, *self._hints]) + 1, 2**30 // per_row)
        return max(needed, min(2**27 // per_row, LARGEST if self.nature == "compiled" else 1025), self.rows)

    def survey(self, largest: int, clock: Clock) -> None:
        """Make `pattern` speak for every row count up to `largest`."""
        if not self.axes or largest <= self.surveyed:
            return
        if self.nature == "oblivious":
            self.pattern, self.surveyed = Pattern({1: None}, confirmed=True, open_ended=True), 2**63
            return
        known = self.pattern.probes
        probe: Callable[[int], tuple[Label, float]] = lambda n: (known[n], 0.0) if n in known else self.probe(n)  # noqa: E731
        limit = self.largest_real if self.nature == "compiled" else LARGEST
        effort = Effort(
            limit, enough=max([64, *(h for h in self._hints if h <= 512)]) + 1, per_probe=0.25, exhaustive=1.5
        )
        self.surveyed = largest
        self.pattern = survey(SizeSet(range(1, min(largest, LARGEST) + 1)), probe, clock, effort, self._hints)
        failing = [n for n, label in self.pattern.probes.items() if label not in (None, UNKNOWN) and n > 1]
        if failing:  # a step and a limit look alike until the next multiples
            self.survey(3 * min(failing), clock)


def _varied(tensor: torch.Tensor) -> torch.Tensor:
    """Weights that start at zero would hide what a kernel does with them."""
    if not tensor.is_floating_point() or tensor.numel() < 2 or tensor.min() != tensor.max():
        return tensor
    noise = 0.2 * torch.rand(tensor.shape, generator=torch.Generator().manual_seed(0), device="cpu").to(tensor)
    return (tensor.detach() * (1 - noise) + noise / 2).requires_grad_(tensor.requires_grad)


def _last_row_number(tensor: torch.Tensor, axis: int) -> int | None:
    """If the first column counts up from zero, as in regions of interest, its end. Such rows cannot be rearranged."""
    if axis or tensor.dim() > 2 or not tensor.numel() or tensor.dtype == torch.bool or tensor.is_complex():
        return None
    runs = tensor.detach().reshape(len(tensor), -1)[:, 0].unique_consecutive().tolist()
    return len(runs) - 1 if runs == list(range(len(runs))) else None


def _close(got: torch.Tensor | None, expected: torch.Tensor, scale: torch.Tensor) -> bool:
    if got is None or got.shape != expected.shape:
        return False
    if not got.is_floating_point() or not got.numel():
        return torch.equal(got, expected)
    tolerance = (
        max(5e-3 if got.is_cuda else 5e-4, 8 * torch.finfo(got.dtype).eps) * scale.nan_to_num(0, 0, 0).abs().max()
    )
    return bool((((got - expected).abs() <= tolerance) | (got == expected) | (got.isnan() & expected.isnan())).all())
