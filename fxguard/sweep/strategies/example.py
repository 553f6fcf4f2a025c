"""The runs that all others depend on: the example, one row, and enough sizes to tell what follows the batch."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Generator, Iterator
from dataclasses import replace

from ...contract.cover import Basis, Cover
from ...contract.records import Case, Symptom
from ...core import tree
from ...inputs.example import Example
from ...record.recorder import NeedsData
from ..entries import Entry, Excuse, Unknown
from ..generalise import formulas
from ..ledger import Known, label
from ..runner import Runner
from .backward import takes_new_path
from .strategy import AtStake, Strategy

# Each library words this in its own way, as in "Not compiled with CPU support".
_NO_CPU_KERNEL = re.compile(r"cuda|gpu|cpu", re.IGNORECASE)
_ABOUT_A_DTYPE = re.compile(r"dtype|scalar type|not implemented for '|Input type")
_ENOUGH_SIZES = 3


class Rejected(Exception):
    """In this mode the model fails on the example, and at each other size that was tried."""

    def __init__(self, covers: list[Cover]) -> None:
        """The first of the runs is the example's. Its own error may only hide the one that most sizes have."""
        self.cover = covers[0]
        counts = Counter(map(label, covers))
        commonest = max(covers, key=lambda cover: counts[label(cover)]).symptom
        assert commonest is not None
        self.error = commonest


def run_the_example(runner: Runner, known: Known) -> Iterator[Entry]:
    """Run the example and one row, give the runner its reference, and learn the model's kernels.

    It sets no reference if the model cannot run on this machine. Raises Rejected if it can run at no size.
    """
    try:
        first = _first_run(runner, known)
    except NeedsData as reason:  # on the meta device; the rules can still read the calls up to there
        if reason.trace:
            yield runner.cover(reason.trace).speaking_for(known.points.none)
        raise
    yield first
    if first.symptom and runner.program.device.type == "cpu" and _lacks_cpu_kernel(first, first.symptom):
        yield from _give_up_on_kernel(runner, known, first, first.symptom)
        return
    working = (yield from _first_that_works(runner, known, first)) if first.raised else first
    if working.size == 1:  # one row is a special case, and so a poor reference
        second = runner.run(Case(2), thorough=True, timed=False)
        yield second
        working = working if second.raised else second
    runner.reference = working.trace
    for cover in known.covers:  # only now can their silent failures be told
        yield runner.cover(cover.trace)
    yield from _run_one_row(runner, known)
    yield from _learn_kernels(runner)


def _first_run(runner: Runner, known: Known) -> Cover:
    """Run the example. A long backward is left to the run of one row, unless that cannot stand in for it."""
    case = Case(runner.example.size)
    first = runner.run(case, thorough=True, brief=case.size > 1 and 1 in known.sizes, timed=False)
    if first.trace.skipped_backward and _needs_own_backward(first, runner.run(Case(1), timed=False)):
        return runner.run(case, thorough=True, timed=False)
    return first


def _needs_own_backward(example: Cover, one_row: Cover) -> bool:
    """Whether one row takes another path, or goes wrong in backward, where only the example can clear the size."""
    if one_row.trace.non_finite or (one_row.symptom and one_row.symptom.in_backward):
        return True
    return not one_row.symptom and takes_new_path(example.trace, [one_row.trace])


def _first_that_works(runner: Runner, known: Known, first: Cover) -> Generator[Entry, None, Cover]:
    """Try other sizes, and return a run that does not raise. People often bring the very batch that crashed."""
    policy, spent, misleading = runner.policy, 0.0, _sizes_that_hide_a_mismatch(runner.example)
    failed = [first]
    for size in dict.fromkeys((*policy.other_sizes, known.sizes.first, known.sizes.last)):
        is_small = size <= policy.small_batch
        is_affordable = spent < policy.other_sizes_cost and runner.can_run(Case(size))
        if size == first.size or size in misleading or not (is_small or is_affordable):
            continue
        if cover := runner.try_run(Case(size), thorough=True, timed=not is_small):
            yield cover
            if not cover.raised:
                return cover
            spent += cover.trace.cost
            failed.append(cover)
            if not is_small and _is_about_a_type(failed):
                break
    raise Rejected(failed)


def _is_about_a_type(failed: list[Cover]) -> bool:
    """Whether several sizes have the same error about a dtype, which no other size will mend."""
    messages = [cover.symptom.message for cover in failed if cover.symptom]
    return messages.count(messages[-1]) >= _ENOUGH_SIZES and bool(_ABOUT_A_DTYPE.search(messages[-1]))


def _sizes_that_hide_a_mismatch(example: Example) -> set[int]:
    """Return the sizes at which inputs of unequal lengths fit together by chance: each other's, and one row."""
    if not example.left_out:
        return set()
    return {1, *(len(tensor) for tensor in tree.tensors(example.inputs) if tensor.dim() and not tensor.is_nested)}


def _run_one_row(runner: Runner, known: Known) -> Iterator[Entry]:
    """Run a batch of one, which no proof covers. If it fails, run two rows as well, for the rules to compare."""
    if 1 in known.sizes:
        one_row = runner.run(Case(1), timed=False)
        yield one_row
        if one_row.symptom and 2 in known.sizes:
            yield runner.run(Case(2), timed=False)


def _learn_kernels(runner: Runner) -> Iterator[Entry]:
    """Run a second size if the model calls kernels. Comparing the two runs shows where each kernel's rows lie."""
    first, policy, n = runner.reference, runner.policy, runner.reference.size
    arguments = runner.kernel_arguments.get(first, {})
    # One more sample of a list is probed in any case, and twice as many may not fit in memory.
    second = n + 1 if runner.example.lists and n <= policy.small_batch else policy.second_size(n)
    for size in filter(None, dict.fromkeys((second, n + 1, n - 1, n // 2, 2 * n, 1))):
        if all(runner.kernels.of(first.by_key[key]) for key in arguments):
            break
        if other := runner.try_run(Case(size), thorough=True):
            yield other
            theirs = runner.kernel_arguments.get(other.trace, {})
            runner.kernels.learn(runner.program, first, arguments, other.trace, theirs)
            if not other.raised:
                break
    runner.kernel_arguments.clear()


def _lacks_cpu_kernel(cover: Cover, error: Symptom) -> bool:
    """Whether the example failed only because a kernel has no implementation for the CPU."""
    in_kernel = (error.call and error.call.is_kernel) or cover.trace.extension
    return bool(in_kernel and (error.error_type is NotImplementedError or _NO_CPU_KERNEL.search(error.message)))


def _give_up_on_kernel(runner: Runner, known: Known, first: Cover, error: Symptom) -> Iterator[Entry]:
    """Leave every size undecided, but give the calls up to the kernel formulas, from which rules can still predict."""
    others = [runner.run(Case(first.size + more), timed=False) for more in (1, 2)]
    yield from (cover.speaking_for(known.points.none) for cover in others)
    shapes = formulas(first.trace, [cover.trace for cover in others], runner.policy)
    yield replace(first, points=known.points, basis=Basis.INFERRED, shapes=shapes)
    yield Excuse(first.trace, known.points, "this machine lacks the kernel")
    name = error.call.name if error.call else first.trace.extension
    yield Unknown(known.points, f"{name} cannot run on this machine ({error.message}); check where it can")


STRATEGY = Strategy("the first runs", run_the_example, AtStake.UNVERIFIED)
