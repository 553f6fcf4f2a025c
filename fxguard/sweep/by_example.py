"""The runs that all others depend on: the example, one row, and enough sizes to tell what follows the batch."""

from __future__ import annotations

import contextlib
import re

from ..contract.cover import Basis, Cover
from ..contract.records import Case, Symptom
from ..run.machine import OutOfMemory
from ..sizes import SizeSet
from .generalise import formulas
from .ledger import Ledger

# Each library words this in its own way, as in "Not compiled with CPU support".
_NO_CPU_KERNEL = re.compile(r"cuda|gpu|cpu", re.IGNORECASE)
_SMALL_SIZES = (2, 4, 1)  # tried in a mode that rejects the example


class Rejected(Exception):
    """The model does not run on the example in this mode."""

    def __init__(self, cover: Cover) -> None:
        self.cover = cover


def anchor(ledger: Ledger, required: bool) -> bool:
    """Give the runner its reference. Returns False if the model cannot run on this machine.

    Raises Rejected if the model fails on the example, and unless the mode is `required`, at all small sizes too.
    """
    runner, size = ledger.runner, ledger.example.size
    first = ledger.run(size, thorough=True, brief=size > 1 and 1 in ledger.sizes)
    if first.trace.skipped_backward and _fails_in_backward(runner.run(Case(1))):
        del runner.real[first.case], ledger.by_trace[first.trace]  # the example must show whether the size is to blame
        first = ledger.run(size, thorough=True)
    if first.symptom and ledger.program.device.type == "cpu" and _lacks_kernel(first, first.symptom):
        _give_up_on_kernel(ledger, first, first.symptom)
        return False
    working = first
    if first.raised:
        others = (ledger.run(n, thorough=True) for n in _SMALL_SIZES if n != size and not required)
        working = next((cover for cover in others if not cover.raised), first)
        if working is first:
            raise Rejected(first)
    second = ledger.run(2, thorough=True) if working.size == 1 else working
    runner.reference = (working if second.raised else second).trace
    for cover in ledger.covers:  # only now can their silent failures be told
        ledger.enter(runner.cover(cover.trace))
    _learn_kernels(ledger)
    if 1 in ledger.sizes and ledger.run(1).symptom and 2 in ledger.sizes:
        ledger.run(2)
    return True


def _fails_in_backward(cover: Cover) -> bool:
    return bool(cover.trace.non_finite or (cover.symptom and cover.symptom.in_backward))


def _learn_kernels(ledger: Ledger) -> None:
    runner, first, n = ledger.runner, ledger.reference, ledger.reference.size
    samples = runner.samples.get(first, {})
    for size in dict.fromkeys((ledger.policy.second_size(n), n + 1, n - 1, n // 2, 2 * n, 1)):
        if size and not all(runner.kernels.of(first.by_key[key]) for key in samples):
            with contextlib.suppress(OutOfMemory):  # a smaller size serves as well
                other = ledger.run(size, thorough=True)
                runner.kernels.learn(ledger.program, first, samples, other.trace, runner.samples.get(other.trace, {}))
                if not other.raised:
                    break
    runner.samples.clear()


def _lacks_kernel(cover: Cover, error: Symptom) -> bool:
    """Whether the example failed only because a kernel has no implementation for the CPU."""
    in_kernel = (error.call and error.call.is_kernel) or cover.trace.extension
    return bool(in_kernel and (error.error_type is NotImplementedError or _NO_CPU_KERNEL.search(error.message)))


def _give_up_on_kernel(ledger: Ledger, first: Cover, error: Symptom) -> None:
    """Nothing is decided, but rules can still predict from the calls up to the kernel."""
    others = [ledger.enter(ledger.runner.run(Case(first.size + n)), ()).trace for n in (1, 2)]
    shapes = formulas(first.trace, others, ledger.policy)
    ledger.enter(first, ledger.sizes, basis=Basis.INFERRED, fails_at=SizeSet(), shapes=shapes)
    name = error.call.name if error.call else first.trace.extension
    ledger.undecided.append((ledger.sizes, f"{name} cannot run on this machine ({error.message}); check where it can"))
