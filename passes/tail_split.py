from __future__ import annotations

import inspect
from collections.abc import Iterator
from typing import Any

import torch

from fxguard.rules import Call, Fault, Repair, Rule, Site, Study
from fxguard.sizes import SizeSet
from fxguard.sweep.kernel import Kernel

from .shared.arguments import Key, by_key, call_with
from .shared.kernels import outcomes, suspects
from .shared.rows import Rows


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

    def find(self, study: Study) -> Iterator[Fault]:
        for suspect in suspects(study):
            if found := _step(suspect.kernel):
                fault = _fault(suspect.failures[0], suspect.sizes, suspect.kernel, *found)
                fault.site, fault.explains, fault.evidence = suspect.site, suspect.failures, suspect.evidence
                yield fault
        yield from self._declared(study)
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
                    call, failure.sizes, _message(call.name, step), explains=[failure], suggestion=_SUGGESTION
                )

    def _foreseen(self, study: Study, call: Call) -> Iterator[Fault]:
        kernel = study.kernel(call)
        if call.result is None and not picks_divisor(call) and (step := declared_step(call)):  # it cannot run here
            sizes = _with_a_tail(call, step)
            yield Fault.at(call, sizes, _message(call.name, step), evidence="predicted", suggestion=_SUGGESTION)
        elif kernel and kernel.axes and any(value.selected for value in call.inputs):
            kernel.survey(max(4 * kernel.rows, 256), study.spare_time())
            if found := _step(kernel):  # other data may select a number of rows that no run has
                fault = _fault(call, study.sizes, kernel, *found)
                fault.warning = True
                yield fault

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


_SUGGESTION = "set drop_last=True with a batch size that is a multiple of the step, or split the call"


def _with_a_tail(call: Call, step: int) -> SizeSet:
    rows = call.inputs[0].shape[0]
    return call.where(lambda at: (at(rows) > step) & (at(rows) % step != 0))


def _message(name: str, step: int) -> str:
    return f"{name} needs whole steps of {step} rows"


def _fault(place: Any, sizes: Any, kernel: Kernel, step: int, pads: bool) -> Fault:
    rows = Rows.of(kernel)
    repair = TailSplit(rows, step, _argument(kernel, step), pads) if rows else None
    suggestion = (
        _SUGGESTION if rows else "its rows depend on each other, so choose sizes that are a multiple of the step"
    )
    return Fault.at(place, sizes, _message(kernel.name, step), repair=repair, suggestion=suggestion)


def _step(kernel: Kernel) -> tuple[int, bool] | None:
    """The step that accounts for every probe, and whether fewer rows than one step fail too."""
    failed = outcomes(kernel)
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


def picks_divisor(call: Call) -> bool:
    """Whether the kernel lowers its step to a divisor of the rows, as detectron2's does, and so takes any number."""
    return hasattr(call.function, "_cal_im2col_step")


def declared_step(call: Call) -> int | None:
    """The call's `im2col_step`, which is what every deformable library names it."""
    try:
        names = list(inspect.signature(call.function.forward).parameters.values())
    except (AttributeError, TypeError, ValueError):
        return None
    has_context = bool(names) and names[0].name in ("ctx", "context", "self")
    for position, parameter in enumerate(names[has_context:]):
        if parameter.name == "im2col_step":
            step = call.argument(position, parameter.name, parameter.default)
            return step if type(step) is int and step > 0 else None
    return None
