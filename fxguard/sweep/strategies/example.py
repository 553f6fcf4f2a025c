"""The runs that all others depend on: the example, one row, and enough sizes to tell what follows the batch."""

from __future__ import annotations

import contextlib
import re

from ...contract.cover import Basis, Cover
from ...contract.records import Case, Symptom
from ...core import tree
from ...inputs.example import Example
from ...isolate.machine import OutOfMemory
from ...sizes import SizeSet
from ..generalise import formulas
from ..ledger import Ledger
from .backward import takes_new_path

# Each library words this in its own way, as in "Not compiled with CPU support".
_NO_CPU_KERNEL = re.compile(r"cuda|gpu|cpu", re.IGNORECASE)


class Rejected(Exception):
    """The model does not run on the example in this mode."""

    def __init__(self, cover: Cover) -> None:
        self.cover = cover


def anchor(ledger: Ledger) -> bool:
    """Give the runner its reference. Returns False if the model cannot run on this machine.

    Raises Rejected if the model fails on the example, and at other sizes too.
    """
    runner, size = ledger.runner, ledger.example.size
    first = ledger.run(size, thorough=True, brief=size > 1 and 1 in ledger.sizes, timed=False)
    if first.trace.skipped_backward and _needs_own_backward(first, runner.run(Case(1), timed=False)):
        del runner.real[first.case], ledger.by_trace[first.trace]  # the example must show whether the size is to blame
        first = ledger.run(size, thorough=True, timed=False)
    if first.symptom and ledger.program.device.type == "cpu" and _lacks_kernel(first, first.symptom):
        _give_up_on_kernel(ledger, first, first.symptom)
        return False
    working = first
    if first.raised:
        working = _first_that_works(ledger, first)
        if working.raised:
            raise Rejected(first)
    second = ledger.run(2, thorough=True, timed=False) if working.size == 1 else working
    runner.reference = (working if second.raised else second).trace
    for cover in ledger.covers:  # only now can their silent failures be told
        ledger.enter(runner.cover(cover.trace))
    if 1 in ledger.sizes and ledger.run(1, timed=False).symptom and 2 in ledger.sizes:
        ledger.run(2, timed=False)
    _learn_kernels(ledger)
    return True


def _first_that_works(ledger: Ledger, first: Cover) -> Cover:
    """A run that shows that the mode can run at all; failing that, `first`."""
    policy, spent, by_chance = ledger.policy, 0.0, _sizes_that_hide_a_mismatch(ledger.example)
    for size in dict.fromkeys((*policy.other_sizes, ledger.sizes.first, ledger.sizes.last)):
        is_small = size <= policy.small_batch
        is_affordable = spent < policy.other_sizes_cost and ledger.runner.can_run(size)
        if size == first.size or size in by_chance or not (is_small or is_affordable):
            continue
        with contextlib.suppress(OutOfMemory):
            cover = ledger.run(size, thorough=True, timed=not is_small)
            if not cover.raised:
                return cover
            spent += cover.trace.cost
    return first


def _sizes_that_hide_a_mismatch(example: Example) -> set[int]:
    """Inputs of unequal lengths fit together at another's length, and at one row, which broadcasts."""
    if not example.left_out:
        return set()
    return {1, *(len(tensor) for tensor in tree.tensors(example.inputs) if tensor.dim() and not tensor.is_nested)}


def _needs_own_backward(example: Cover, one_row: Cover) -> bool:
    if one_row.trace.non_finite or (one_row.symptom and one_row.symptom.in_backward):
        return True
    return not one_row.symptom and takes_new_path(example.trace, [one_row.trace])


def _learn_kernels(ledger: Ledger) -> None:
    runner, first, n = ledger.runner, ledger.reference, ledger.reference.size
    samples = runner.samples.get(first, {})
    # One more sample of a list is probed in any case, and twice as many may not fit in memory.
    second = n + 1 if ledger.example.lists and n <= ledger.policy.small_batch else ledger.policy.second_size(n)
    for size in dict.fromkeys((second, n + 1, n - 1, n // 2, 2 * n, 1)):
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
    others = [ledger.enter(ledger.runner.run(Case(first.size + n), timed=False), ()).trace for n in (1, 2)]
    shapes = formulas(first.trace, others, ledger.policy)
    ledger.enter(first, ledger.sizes, basis=Basis.INFERRED, fails_at=SizeSet(), shapes=shapes)
    name = error.call.name if error.call else first.trace.extension
    ledger.undecided.append((ledger.sizes, f"{name} cannot run on this machine ({error.message}); check where it can"))
