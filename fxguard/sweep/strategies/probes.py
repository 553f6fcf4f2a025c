"""Where shapes prove nothing, run the model size by size, and let a pattern speak for the sizes between."""

from __future__ import annotations

import re
from collections.abc import Generator, Iterator
from dataclasses import replace

from torch import nn

from ...contract.cover import Basis, Cover
from ...contract.records import Call, Case
from ...core import private
from ...core.shortcuts import Declined
from ...record.counts import counted_lookup, looks_up_a_count
from ...record.real import Samples, run_real
from ...record.recorder import NeedsData
from ..entries import Entry, Part, Unknown
from ..generalise import formulas
from ..ledger import Known, label
from ..pattern import UNKNOWN, Effort, Pattern, Probe, find_pattern
from ..runner import Runner
from .backward import takes_new_path
from .strategy import AtStake, Strategy

_ABOUT_ROWS = re.compile("batch|chunk|group|ghost|split|block|step|rows")  # as the names of settings are


def probe_sizes(runner: Runner, known: Known) -> Iterator[Entry]:
    """Decide the sizes by runs and inference, unless the proof from shapes has decided them."""
    proven = {proof.trace for proof in runner.proofs}
    if known.fails_for_some_rows_everywhere:
        yield Declined("every size fails already")
    elif any(cover.trace in proven for cover in known.covers):
        yield Declined("shapes have decided every size")
    elif runner.program.is_meta and known.needs_real_runs and not runner.example.lists:
        raise NeedsData(known.needs_real_runs)
    else:
        yield from _probe(runner, known)


def _probe(runner: Runner, known: Known) -> Iterator[Entry]:
    lookup = yield from _counted_lookup(runner)
    can_fake = not known.needs_real_runs and (runner.example.regular or runner.program.is_meta)
    prober = _SizeProber(runner, known, can_fake and not lookup)  # fake tensors run off no table
    effort = _effort(runner, known.sizes.last if prober.can_fake else prober.largest_real, bool(lookup))
    hints = _hints(runner, known)
    pattern = find_pattern(known.sizes, prober.probe, effort, runner.policy, runner.clock, hints, prober.probed)
    yield from prober.probed.values()
    reason = "only size-by-size runs can tell, and they ran out of time or memory; raise time_limit"
    if lookup and not pattern.cut_short and pattern.probes.get(effort.largest) in (None, UNKNOWN):
        pattern = replace(pattern, open_ended=False)  # a table ends somewhere, however well the smaller sizes went
        reason = f"{lookup.name}() at {lookup.location} can run off its table, and these sizes are too large to try"
    probed = [cover for _, cover in sorted(prober.probed.items())]
    yield Part("probing a kernel", known.points, _learn_late_kernels(runner, probed))
    yield from _infer(runner, known, pattern, probed)
    yield Unknown(known.left - known.undecided, reason)


def _counted_lookup(runner: Runner) -> Generator[Entry, None, Call | None]:
    """Return a call that looks up a count of the rows in a table, as `cross_entropy(logits, arange(B))` does."""
    reference = runner.cover(runner.reference)
    case = Case(runner.policy.second_size(reference.size))
    other = runner.try_run(case) if looks_up_a_count(reference) and runner.can_run(case) else None
    if other is None:
        return None
    yield other
    return counted_lookup(reference, other)


def _effort(runner: Runner, largest: int, must_reach_the_end: bool) -> Effort:
    policy = runner.policy
    effort = Effort(largest, policy.shown_at, policy.probe_cost, policy.every_size_cost)
    if runner.example.lists:
        effort = effort._replace(shown_at=policy.shown_at_for_lists, probe_cost=policy.probe_cost_for_lists)
    return effort._replace(shown_at=largest) if must_reach_the_end else effort


def _hints(runner: Runner, known: Known) -> list[int]:
    """Return the numbers in the model that may be the size of the pieces that it cuts its batch into."""
    splits = [call.given("split_size") for call in runner.reference.calls if call.name == "split"]
    settings = [value for module in runner.program.model.modules() for value in _batch_settings(module)]
    numbers = [n for n in (*splits, *settings) if type(n) is int and runner.example.size < n < known.sizes.last]
    return list(dict.fromkeys(numbers))[: runner.policy.most_hints]


def _batch_settings(module: nn.Module) -> list[object]:
    return [value for name, value in private.own_attributes(module) if _ABOUT_ROWS.search(name)]


class _SizeProber:
    """Runs the sizes that the search for a pattern asks for, and keeps each run."""

    def __init__(self, runner: Runner, known: Known, can_fake: bool) -> None:
        """With `can_fake`, sizes that are too large to run for real run on fake tensors."""
        self.runner, self.policy, self.can_fake = runner, runner.policy, can_fake
        self.probed = {cover.size: cover for cover in known.covers if cover.case.is_plain}
        self.kept_calls = 0
        limits = [runner.largest_to_probe()]
        if len(known.sizes) <= self.policy.few_sizes:
            limits.append(runner.largest_within(self.policy.few_sizes_bytes, known.sizes.last))
        if runner.example.lists:  # a detector's images are large, and with fewer there is no verdict
            limits.append(self.policy.shown_at_for_lists)
        self.largest_real = max(runner.example.size, *limits)

    def probe(self, size: int) -> Probe:
        if size not in self.probed:
            cover = self._run(Case(size))
            if cover is None:
                return Probe(UNKNOWN, 0.0)
            self.kept_calls += len(cover.trace.calls)
            if self.kept_calls > self.policy.kept_calls and not cover.symptom and size > self.policy.kept_up_to:
                cover = self.runner.forget_calls(cover)
            self.probed[size] = cover
        return Probe(label(self.probed[size]), self.probed[size].trace.cost)

    def _run(self, case: Case) -> Cover | None:
        """Run one size, or return None if it cannot be run. Fake tensors save memory, but cost more for each call."""
        if self.can_fake and not self.runner.can_afford(case):
            try:
                cover = self.runner.run_without_data(case)
                if not self._needs_backward(cover):
                    return cover
            except NeedsData:
                self.can_fake = False
        if case.size > self.largest_real or self.runner.program.is_meta:
            return None
        return self.runner.try_run(case)

    def _needs_backward(self, fake: Cover) -> bool:
        """Whether a run on fake tensors has taken a path whose backward no real run has tried, and one could."""
        has_backward = self.runner.program.training or fake.trace.ran_own_backward
        if not has_backward or fake.symptom or fake.size > self.largest_real:
            return False
        real = [trace for trace in self.runner.at_example_lengths() if trace.real and not trace.error]
        return bool(real) and takes_new_path(fake.trace, real)


def _learn_late_kernels(runner: Runner, probed: list[Cover]) -> Iterator[Entry]:
    """Learn the kernels that only some sizes call. They were not there for the example's runs to learn."""
    usual = {call.site for call in runner.reference.calls}
    working = [cover.trace for cover in probed if cover.real and not cover.raised]
    late = [trace.case for trace in working if any(c.is_kernel and c.site not in usual for c in trace.calls)]
    if len(late) < 2:
        yield Declined("no two probes call a kernel that the example does not")
        return
    arguments: tuple[Samples, Samples] = {}, {}
    first, second = (run_real(runner.program, late[i], samples=arguments[i]) for i in range(2))
    runner.kernels.learn(runner.program, first, arguments[0], second, arguments[1])


def _infer(runner: Runner, known: Known, pattern: Pattern, probed: list[Cover]) -> Iterator[Entry]:
    """Let the largest run with each label stand for the sizes that the pattern gives that label."""
    left = known.left.sizes
    for outcome in dict.fromkeys(pattern.probes.values()):
        if outcome == UNKNOWN or not (sizes := pattern.labelled(outcome, left)):
            continue
        alike = [cover for cover in probed if label(cover) == outcome]
        *others, representative = [cover for cover in alike if cover.trace.calls] or alike[:1]
        # One row is often a special case, so it helps to fit a formula only where nothing else can.
        traces = [cover.trace for cover in others if cover.size > 1 or len(others) < 2]
        shapes = formulas(representative.trace, traces, runner.policy)
        yield replace(representative, points=known.at(sizes), basis=Basis.INFERRED, shapes=shapes)


STRATEGY = Strategy("size-by-size runs", probe_sizes, AtStake.UNVERIFIED)
