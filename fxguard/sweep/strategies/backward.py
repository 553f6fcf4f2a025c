"""For the strategy of shapes: run backward on each path that the code takes, since a symbolic run has none."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from ...contract.cover import Cover
from ...contract.records import Case, Trace
from ...record.fake_backward import error_in_backward
from ...record.recorder import NeedsData
from ..entries import Entry, Hidden, Inferred, Unknown
from ..ledger import Known
from ..runner import Runner
from .size_class import SizeClass

_FIRST_SYMBOLIC_SIZE = 2


def examine_backward(runner: Runner, known: Known, size_class: SizeClass) -> Iterator[Entry]:
    """Find any failure that a class has in backward. Raises NeedsData if only real runs can tell at which sizes."""
    symbolic = size_class.cover
    has_backward = runner.program.training or symbolic.trace.ran_own_backward
    if not has_backward or not symbolic.points or symbolic.symptom:
        return
    for size in _sizes_to_run(runner, known, size_class):
        if cover := runner.try_run(Case(size)):
            yield cover
    if real := size_class.real_runs(known):
        yield from _raised_on_the_whole_path(runner, symbolic, real)
    elif any(call.is_kernel for call in symbolic.trace.calls):
        yield Inferred(symbolic.points)  # each kernel's own backward is probed alone
    else:
        yield from _backward_on_fakes(runner, symbolic)


def _sizes_to_run(runner: Runner, known: Known, size_class: SizeClass) -> list[int]:
    """Return a size on the path if none has run. At its first, two lengths may be equal by chance, so add one."""
    sizes, edge = size_class.cover.sizes, size_class.on_its_path.first
    ran = {cover.size for cover in size_class.real_runs(known)}
    wanted = [] if ran else [sizes.first]
    if edge > _FIRST_SYMBOLIC_SIZE and ran.union(wanted) == {edge} and sizes.above(edge):
        wanted.append(sizes.above(edge).first)
    return [size for size in wanted if runner.can_run(Case(size))]


def _raised_on_the_whole_path(runner: Runner, symbolic: Cover, real: list[Cover]) -> Iterator[Entry]:
    """Extend an error in backward to the class, if each real run on the path has one.

    torch's own ops that raise in backward, as for a tensor that was overwritten, do so at every size of a path.
    """
    errors = [cover.symptom for cover in real]
    if errors[0] is None or not all(error and error.in_backward and error.call is None for error in errors):
        return
    if runner.can_afford(symbolic.points.last):
        raise NeedsData("it raises in backward")
    yield Hidden(symbolic.trace, replace(errors[0], operands=()), symbolic.points, inferred=True)


def _backward_on_fakes(runner: Runner, symbolic: Cover) -> Iterator[Entry]:
    """Try the backward of a class whose sizes are all too large to run."""
    try:
        error = error_in_backward(runner.program, symbolic.sizes.first)
    except NeedsData as reason:
        yield Unknown(symbolic.points, f"their backward is too large to run, and {reason}")
        return
    if error:
        yield Hidden(symbolic.trace, error, symbolic.points, inferred=True)


def takes_new_path(trace: Trace, others: list[Trace]) -> bool:
    """Whether none of the other runs made calls at the same sites."""
    sites = {call.site for call in trace.calls}
    return all(sites != {call.site for call in other.calls} for other in others)
