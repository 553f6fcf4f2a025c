from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch

from fxguard.rules import Call, Evidence, Fault, Kernel, Probes, Repair, Rule, Site, SizeSet, Study
from fxguard.rules.arguments import Key, by_key, call_with
from fxguard.rules.rows import Rows
from fxguard.rules.suspects import rows_of, suspects
from fxguard.rules.writing import in_pieces

from .steps import declared_step, picks_divisor


class TailSplit(Repair):
    summary = "whole steps go in one call and the rest in a second"
    compared_with = "row by row"
    uses_module = False

    def __init__(self, rows: Rows, step: int, argument: Key | None = None, pads: bool = False) -> None:
        self.rows, self.step = rows, step
        self.argument = argument  # holds the step, which may then change after the repair
        self.pads = pads  # the kernel refuses fewer rows than one step, too

    def __call__(self, module: Any, call: Any, /, *args: Any, **kwargs: Any) -> Any:
        given = by_key(args, kwargs)
        rows, step = self.rows.count(given), self.step if self.argument is None else given[self.argument]
        if (rows <= step and not self.pads) or rows % step == 0:
            return call(*args, **kwargs)
        tail = rows % step
        pieces = [call_with(call, self.rows.piece(given, 0, rows - tail))] if rows > step else []
        rest = self.rows.piece(given, rows - tail, tail)
        if not self.pads:
            return self.rows.join([*pieces, call_with(call, rest)])
        for key, axis in self.rows.axes.items():
            entries = torch.arange(step * self.rows.multiples.get(key, 1), device=rest[key].device)
            rest[key] = rest[key].index_select(axis, entries % rest[key].shape[axis])
        padded = call_with(call, {**rest, **dict.fromkeys(self.rows.counts, step)})
        return self.rows.join(
            [*pieces, self.rows.resized(padded, lambda t, axis: t.narrow(axis, 0, t.shape[axis] // step * tail))]
        )

    def reference(self, module: Any, call: Any, /, *args: Any, **kwargs: Any) -> Any:
        return self.rows.one_by_one(call, by_key(args, kwargs), self.step if self.pads else 1)


class SteppedKernel(Rule):
    """A kernel needs its rows to be a multiple of a step.

    Deformable convolutions and attentions unfold `im2col_step` images at a time, and refuse a larger batch that
    leaves a remainder: 117 images with a step of 64. Other kernels fail only in backward, or silently drop the rest.
    fxguard probes each autograd Function and foreign operator alone, so the step may be an argument, an attribute or
    a hidden constant, and the rows may be a multiple of the batch.

    The repair sends whole steps in one call and the rest in a second. It is made only where a test shows the rows to
    be independent. For a kernel that cannot run on this machine, the sizes are predicted from its `im2col_step`.
    """

    code = "FXG102"
    name = "tail-split"
    any_axis = True

    def find(self, study: Study) -> Iterator[Fault]:
        for suspect in suspects(study):
            if found := _step(suspect.probes):
                fields: Any = {"site": suspect.site, "explains": suspect.failures, "evidence": suspect.evidence}
                yield _fault(suspect.failures[0], suspect.sizes, suspect.kernel, *found, **fields)
        yield from self._declared(study)
        if study.grid:  # the rest is about the example's own calls
            return
        failed = {failure.site for failure in study.failures}
        for call in study.example.calls:
            if call.is_kernel and call.site not in failed:
                yield from self._foreseen(study, call)
        if study.target == "cuda" and study.device == "cpu":
            yield from self._on_another_path(study)

    def _declared(self, study: Study) -> Iterator[Fault]:
        """A kernel that cannot be probed, as on the meta device, and raises just where its `im2col_step` says."""
        for failure in study.failures:
            call = failure.call
            if call is None or not call.is_kernel or study.kernel(call):
                continue
            step = declared_step(call)
            if step and not failure.sizes - _with_a_tail(call, step):
                yield Fault.at(
                    call,
                    failure.sizes,
                    _message(call.name, step),
                    explains=[failure],
                    suggestion=_IN_PIECES.format(step),
                )

    def _foreseen(self, study: Study, call: Call) -> Iterator[Fault]:
        kernel = study.kernel(call)
        if call.result is None and not picks_divisor(call) and (step := declared_step(call)):  # it cannot run here
            sizes = _with_a_tail(call, step)
            yield Fault.at(
                call, sizes, _message(call.name, step), evidence=Evidence.PREDICTED, suggestion=_IN_PIECES.format(step)
            )
        elif kernel and kernel.axes and any(value.selected for value in call.inputs):
            probes = study.probe(kernel, max(4 * kernel.rows, _SELECTED_ROWS))
            if found := _step(probes):  # other data may select a number of rows that no run has
                yield _fault(call, study.sizes, kernel, *found, warning=True)

    def _on_another_path(self, study: Study) -> Iterator[Fault]:
        """Some modules call their kernel only on CUDA, and plain torch ops on the CPU."""
        kernels = {call.site.module for call in study.example.calls if call.is_kernel}
        for path, module in study.model.named_modules():
            step = getattr(module, "im2col_step", None)
            if (
                type(step) is int
                and step > 0
                and not any(m == path or m.startswith(f"{path}.") or not path for m in kernels)
            ):
                sizes = study.sizes.above(step) - range(step, study.sizes.last + 1, step)
                message = _message("A kernel that it may call on CUDA", step)
                yield Fault(Site(path), study.location(path), sizes, message, warning=True, suggestion="check on a GPU")


_SELECTED_ROWS = 256  # enough to pass the usual steps several times
_IN_PIECES = "split the call into pieces of {} rows"


def _with_a_tail(call: Call, step: int) -> SizeSet:
    rows = call.inputs[0].shape[0]
    return call.where(lambda at: (at(rows) > step) & (at(rows) % step != 0))


def _message(name: str, step: int) -> str:
    return f"{name} needs whole steps of {step} rows"


def _fault(place: Any, sizes: Any, kernel: Kernel, step: int, pads: bool, **fields: Any) -> Fault:
    rows = rows_of(kernel)
    repair = TailSplit(rows, step, _argument(kernel, step), pads) if rows else None
    suggestion = f"give each call a multiple of {step} rows" if pads else _IN_PIECES.format(step)
    if not rows:
        suggestion = f"its rows depend on each other, so choose sizes that are a multiple of {step}"
    call = place if isinstance(place, Call) else place.call
    edits = [] if pads else in_pieces(call, rows, step, "write {}")
    message = _message(kernel.name, step)
    return Fault.at(place, sizes, message, repair=repair, suggestion=suggestion, edits=edits, **fields)


def _step(probes: Probes) -> tuple[int, bool] | None:
    """The step that accounts for every probe, and whether fewer rows than one step fail too."""
    failed = probes.failed
    first_bad, first_good = (min((n for n in failed if failed[n] is x), default=0) for x in (True, False))
    for step, pads in ((first_bad - 1, False), (first_good, True)):
        expected = {n: (pads or n > step) and n % step != 0 for n in failed} if step > 1 else {}
        if failed == expected and any(failed.values()) and any(n > step and not bad for n, bad in failed.items()):
            return step, pads
    return None


def _argument(kernel: Kernel, step: int) -> Key | None:
    """The argument that sets the step: with one more, a batch of one more works."""
    for key, value in by_key(*kernel.sample).items():
        if type(value) is int and value == step:
            try:
                with kernel.running(), torch.no_grad():
                    given = {**by_key(*kernel.arguments([0] * (step + 1))), key: step + 1}
                    call_with(getattr(kernel.function, "apply", kernel.function), given)
                return key if kernel.fails_forward(step + 1) else None
            except Exception:
                continue
    return None
