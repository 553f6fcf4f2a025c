"""Call a kernel alone, at any number of rows. A symbolic run of the model never calls one, so only this can tell."""

from __future__ import annotations

import contextlib
import enum
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from types import FrameType
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from ...contract.kernel import Kernel
from ...contract.records import Call, Kind, Value, values_in
from ...core import private, tree
from ...core.clock import Clock
from ...core.code import is_model_code
from ...core.policy import Policy
from ...core.progress import progress
from ...core.tree import Inputs
from ...core.wording import counted
from ...errors import describe
from ...inputs.example import take
from ...isolate import machine, sandbox
from ...record.locate import extension_name, profiled
from ...record.step import cotangent
from ...repair import Site
from ...sizes import LARGEST, SizeSet
from ..pattern import UNKNOWN, Effort, Label, Pattern, Probe, find_pattern
from .tail import ignores_last_row

# Code that uses none of these names cannot tell one row count from another.
_SIZE_WORDS = frozenset({
    "shape", "size", "len", "numel", "nelement", "split", "chunk", "unfold", "view", "reshape", "unflatten", "narrow",
    "tensor_split", "unbind", "numpy", "tolist", "data_ptr", "ops", "range", "enumerate", "zip",
})  # fmt: skip
_COMPILED_WORDS = frozenset({"ops", "data_ptr", "numpy"})
PLAIN = (bool, int, float, str, type(None))


class _Nature(enum.Enum):
    COMPILED = enum.auto()
    PYTHON = enum.auto()
    OBLIVIOUS = enum.auto()  # Python that never looks at a size


class _KernelError(Exception):
    """The kernel itself raised, and not the code here that makes its arguments and looks at its results."""


@contextlib.contextmanager
def _kernels_own() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        machine.raise_if_machines(error)
        raise _KernelError(describe(error)) from error


class _Tally(TorchFunctionMode):
    """Counts what a probe costs."""

    calls = bytes = 0

    def __torch_function__(self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor):
            self.calls += 1
            self.bytes += result.numel() * result.element_size()
        return result


@dataclass(frozen=True)
class _TwoRows:
    index: torch.Tensor  # two different rows, in turn
    parts: list[dict[tree.Path, torch.Tensor]]  # results, and the gradients due to each of the two


@dataclass(frozen=True, eq=False)
class LoneKernel(Kernel):
    """The engine's side of a `Kernel`."""

    training: bool
    policy: Policy
    site: Site | None  # set where an argument's contents may set this call apart from others of its shape
    # The same rows always give the same answer, so these only save time.
    _probes: dict[int, Probe] = field(default_factory=dict)
    _patterns: dict[int, Pattern] = field(default_factory=dict)
    errors: dict[int, str] = field(default_factory=dict)  # what happened at each row count that failed

    def _take(self, tensor: torch.Tensor, path: tree.Path, axis: int, index: torch.Tensor) -> torch.Tensor:
        multiple = self.multiples.get(path, 1)
        return take(tensor, axis, (index[:, None] * multiple + torch.arange(multiple, device="cpu")).flatten())

    def rows_in(self, call: Call) -> int | None:
        """Return the call's row count (0 if this kernel has no rows), or None if it is some other kind of call."""
        mine, theirs = self._leaves, dict(tree.leaves((call.args, call.kwargs)))
        if (
            not tree.same(call.function, self.function)
            or mine.keys() != theirs.keys()
            or self.site not in (None, call.site)
        ):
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
            elif isinstance(x, PLAIN) and path not in self.counts and not tree.same(x, y):
                return None
        return rows

    @cached_property
    def _leaves(self) -> dict[tree.Path, Any]:
        return dict(tree.leaves(self.sample))

    def arguments(self, index: Sequence[int] | torch.Tensor) -> Inputs:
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
        gpu = next((tensor.device for tensor in tree.tensors(self.sample) if tensor.is_cuda), None)
        return sandbox.running_alone(self.function, gpu)

    def __call__(self, arguments: Inputs) -> Any:
        # A kernel may overwrite its input, which autograd forbids for a leaf.
        args, kwargs = tree.map_tensors(lambda t: t.clone() if t.requires_grad else t, arguments)
        with torch.set_grad_enabled(self.training), _kernels_own():
            return getattr(self.function, "apply", self.function)(*args, **kwargs)

    def evaluate(self, index: torch.Tensor, only: int | None = None) -> dict[tree.Path, torch.Tensor]:
        """Return results and gradients at these rows. Copies of a row get equal cotangents, or none but `only`."""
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
            with _kernels_own():
                torch.autograd.backward(live, weights)
        gradients = {p: t.grad for p, t in tree.leaves(arguments) if isinstance(t, torch.Tensor) and t.grad is not None}
        return {path: t.detach() for path, t in {**outputs, **gradients}.items()}

    def _cycle(self, rows: int) -> torch.Tensor:
        return torch.arange(rows, device="cpu") % min(self.rows, 2)

    def _follows_rows(self, basis: _TwoRows, index: torch.Tensor, got: dict[tree.Path, torch.Tensor]) -> bool:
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
    def _two_rows(self) -> _TwoRows | None:
        """A batch whose results predict those of its rows in another order and number; None if there is none."""
        tensors = [path for path, _ in values_in(self.result)]
        if self.rows < 2 or not tensors or set(tensors) != set(self.result_axes):
            return None

        def holds(basis: _TwoRows, index: torch.Tensor) -> bool:
            with contextlib.suppress(Exception), machine.watching():
                return self._follows_rows(basis, index, self.evaluate(index))
            return False

        # The example's own row count may be one that loses its tail, and a small one may be refused.
        for rows in dict.fromkeys((2, self.rows, 2 * self.rows)):
            index = self._cycle(rows)
            try:
                basis = _TwoRows(index, [self.evaluate(index, only=i) for i in range(2)])
            except _KernelError:
                continue
            informative = any(t.any() for path, t in basis.parts[0].items() if path[0] == "result")
            rearranged = (index.flip(0), torch.zeros_like(index), torch.ones_like(index))
            if informative and all(holds(basis, other) for other in rearranged):
                return basis if any(holds(basis, self._cycle(n)) for n in (1, 2 * rows)) else None
        return None

    @cached_property
    def independent(self) -> bool:
        if self._two_rows is None:
            return False
        with self.running():
            arguments = self.arguments(self._two_rows.index)
            self(arguments)
        shared = [
            (t, self._leaves[p])
            for p, t in tree.leaves(arguments)
            if isinstance(t, torch.Tensor) and p not in self.axes
        ]
        return all(torch.equal(after, before) for after, before in shared)

    @cached_property
    def _nature(self) -> _Nature:
        """What kind of code the kernel runs, as a profiler sees in one call of it."""
        found = {_Nature.COMPILED} if private.is_foreign_operator(self.function) else set()

        def observe(frame: FrameType, event: str, function: Any) -> None:
            if event == "c_call" and extension_name(frame, function):
                found.add(_Nature.COMPILED)
            elif event == "call" and is_model_code(frame):
                if _COMPILED_WORDS.intersection(frame.f_code.co_names):
                    found.add(_Nature.COMPILED)
                if _SIZE_WORDS.intersection(frame.f_code.co_names):
                    found.add(_Nature.PYTHON)
            elif event == "call" and frame.f_globals.get("__name__") == private.OPS_MODULE:
                passed_on = frame.f_back is not None and frame.f_back.f_code.co_name == "__torch_dispatch__"
                if not passed_on:
                    found.add(_Nature.COMPILED)

        try:
            with self.running(), profiled(observe):
                self._evaluate(self._cycle(self.rows), None)
        except _KernelError:
            return _Nature.COMPILED
        return next((nature for nature in _Nature if nature in found), _Nature.OBLIVIOUS)

    def probe(self, rows: int) -> Probe:
        """Call the kernel with so many rows. The label of the result is the `Kind` of any failure."""
        if rows not in self._probes:
            progress.debug("%s alone, %d rows", self.name, rows)
            tally = _Tally()
            label = self._label(rows, tally)
            calls = tally.calls / self.policy.unrecorded_calls
            cost = self.policy.fake_cost(calls)
            if rows <= self.largest_real:
                factor = self.policy.compiled_factor if self._nature is _Nature.COMPILED else 1
                cost = self.policy.cost(calls, factor * tally.bytes, backward=self.training)
            self._probes[rows] = Probe(label, cost)
        return self._probes[rows]

    def _label(self, rows: int, tally: _Tally) -> Label:
        try:
            if rows > self.largest_real:
                self._probe_without_data(rows, tally)
            elif not self._is_right(rows, tally):
                self.errors[rows] = f"silently gives wrong values for {counted(rows, 'row')}"
                return Kind.VALUES
        except (machine.OutOfMemory, private.Unavailable):
            return UNKNOWN
        except _KernelError as error:
            if not (rows > self.largest_real and private.is_fake_limitation(error.__cause__ or error)):
                self.errors[rows] = str(error)
                return Kind.RAISES
        return None

    def _is_right(self, rows: int, tally: _Tally) -> bool:
        """Whether the results at so many rows follow from those of two rows, or at least heed the last row."""
        index = self._cycle(rows)
        with tally:
            got = self.evaluate(index)
        with machine.watching():
            if self._two_rows:
                return self._follows_rows(self._two_rows, index, got)
            return not (self._heeds_last_row and rows > 1 and ignores_last_row(self, self.__call__, rows))

    @cached_property
    def _heeds_last_row(self) -> bool:
        """Whether the last row counts at some number of rows. The example's own number may be one that drops it."""
        if self.rows <= 1:
            return False
        for rows in dict.fromkeys((self.rows, 2 * self.rows, self.policy.shown_at - 1)):
            with contextlib.suppress(_KernelError):
                if not ignores_last_row(self, self.__call__, rows):
                    return True
        return False

    def fails_forward(self, rows: int) -> bool:
        try:
            with self.running():
                self(self.arguments(self._cycle(rows)))
        except _KernelError:
            return True
        return False

    def _probe_without_data(self, rows: int, tally: _Tally) -> None:
        fakes = private.Fakes()

        def build(path: tree.Path, leaf: Any) -> Any:
            if not isinstance(leaf, torch.Tensor):
                return rows if path in self.counts else leaf
            shape = [rows * self.multiples[path] if d == self.axes.get(path) else n for d, n in enumerate(leaf.shape)]
            return fakes.empty(shape, leaf.dtype, leaf.device).requires_grad_(self.training and leaf.requires_grad)

        arguments = tree.map_leaves(build, self.sample)
        with sandbox.running_alone(self.function, None), fakes.active(), tally:
            live = [t for t in tree.tensors(self(arguments)) if t.requires_grad]
            if live:
                with _kernels_own():
                    torch.autograd.backward(live, [torch.ones_like(t) for t in live])

    @cached_property
    def _hints(self) -> list[int]:
        """The whole-number arguments that may be the size of the blocks that the kernel works in."""
        numbers = [v for path, v in self._leaves.items() if type(v) is int and path not in self.counts]
        return [n for n in numbers if 2 <= n <= self.policy.largest_step]

    @cached_property
    def largest_real(self) -> int:
        """The most rows that it is given as real tensors: enough to show a few blocks, and more if that is cheap."""
        policy = self.policy
        per_row = sum(self._leaves[path].nbytes for path in self.axes) // self.rows + 1
        step = max([policy.shown_at - 1, *self._hints])
        needed = min(policy.steps_shown * step + 1, policy.kernel_needed_bytes // per_row)
        optional = policy.kernel_optional_bytes // per_row
        if self._nature is not _Nature.COMPILED:
            optional = min(optional, policy.optional_size)
        return max(needed, min(optional, LARGEST), self.rows)

    def pattern(self, largest: int, clock: Clock) -> Pattern:
        """Return what the kernel does at every row count up to `largest`."""
        policy = self.policy
        if not self.axes or self._nature is _Nature.OBLIVIOUS:
            return Pattern({1: None}, confirmed=True, open_ended=True)
        pattern = self._patterns.get(largest)
        if pattern is None or pattern.cut_short:
            limit = self.largest_real if self._nature is _Nature.COMPILED else LARGEST
            shown_at = max([policy.shown_at, *(n + 1 for n in self._hints if n <= policy.largest_awaited_step)])
            effort = Effort(limit, shown_at, policy.kernel_probe_cost, policy.kernel_every_size_cost)
            sizes = SizeSet(range(1, min(largest, LARGEST) + 1))
            pattern = self._patterns[largest] = find_pattern(sizes, self.probe, effort, policy, clock, self._hints)
        failing = [n for n, label in pattern.probes.items() if isinstance(label, Kind) and n > 1]
        further = policy.steps_shown * min(failing, default=0)
        return self.pattern(further, clock) if further > largest and not pattern.cut_short else pattern


def _close(got: torch.Tensor | None, expected: torch.Tensor, scale: torch.Tensor) -> bool:
    if got is None or got.shape != expected.shape:
        return False
    if not got.is_floating_point() or not got.numel():
        return torch.equal(got, expected)
    tolerance = (
        max(5e-3 if got.is_cuda else 5e-4, 8 * torch.finfo(got.dtype).eps) * scale.nan_to_num(0, 0, 0).abs().max()
    )
    return bool((((got - expected).abs() <= tolerance) | (got == expected) | (got.isnan() & expected.isnan())).all())
