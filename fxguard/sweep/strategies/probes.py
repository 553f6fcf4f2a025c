"""Run size by size, and let a pattern speak for the sizes between."""

from __future__ import annotations

import re
from dataclasses import replace

from torch import nn

from ...contract.cover import Basis, Cover
from ...contract.records import Call, Case
from ...core import private
from ...isolate.machine import OutOfMemory
from ...record.counts import counted_lookup, looks_up_a_count
from ...record.real import Samples, run_real
from ...record.recorder import NeedsData
from ..generalise import formulas
from ..ledger import Ledger, label
from ..pattern import UNKNOWN, Effort, Pattern, Probe, find_pattern
from .backward import takes_new_path

_ABOUT_ROWS = re.compile("batch|chunk|group|ghost|split|block|step|rows")  # as the names of settings are


def cover_by_probing(ledger: Ledger, fakeable: bool) -> None:
    """If `fakeable`, sizes that are too large to run for real run on fake tensors."""
    policy, lookup = ledger.policy, _counted_lookup(ledger)
    prober = _Prober(ledger, fakeable and not lookup)  # fake tensors run off no table
    largest = ledger.sizes.last if prober.fakeable else prober.largest_real
    effort = Effort(largest, policy.shown_at, policy.probe_cost, policy.every_size_cost)
    if ledger.example.lists:
        effort = Effort(largest, policy.shown_at_for_lists, policy.probe_cost_for_lists, policy.every_size_cost)
    if lookup:
        effort = effort._replace(shown_at=largest)
    pattern = find_pattern(ledger.sizes, prober.probe, effort, policy, ledger.clock, _hints(ledger), prober.probed)
    reason = "only size-by-size runs can tell, and they ran out of time or memory; raise time_limit"
    if lookup and not pattern.cut_short and pattern.probes.get(largest) in (None, UNKNOWN):
        pattern = replace(pattern, open_ended=False)  # a table ends somewhere, however well the smaller sizes went
        reason = f"{lookup.name}() at {lookup.location} can run off its table, and these sizes are too large to try"
    probed = [cover for _, cover in sorted(prober.probed.items())]
    _learn_late_kernels(ledger, probed)
    _infer(ledger, pattern, probed)
    ledger.give_up(reason)


def _counted_lookup(ledger: Ledger) -> Call | None:
    reference = ledger.runner.cover(ledger.reference)
    size = ledger.policy.second_size(reference.size)
    if not looks_up_a_count(reference) or not ledger.runner.can_run(size):
        return None
    try:
        return counted_lookup(reference, ledger.run(size))
    except OutOfMemory:
        return None


def _hints(ledger: Ledger) -> list[int]:
    """Numbers that may be the size of the pieces that the model cuts its batch into."""
    splits = [call.given("split_size") for call in ledger.reference.calls if call.name == "split"]
    settings = [value for module in ledger.program.model.modules() for value in _batch_settings(module)]
    numbers = [n for n in (*splits, *settings) if type(n) is int and ledger.example.size < n < ledger.sizes.last]
    return list(dict.fromkeys(numbers))[: ledger.policy.most_hints]


def _batch_settings(module: nn.Module) -> list[object]:
    return [value for name, value in private.own_attributes(module) if _ABOUT_ROWS.search(name)]


class _Prober:
    def __init__(self, ledger: Ledger, fakeable: bool) -> None:
        self.ledger, self.runner, self.policy, self.fakeable = ledger, ledger.runner, ledger.policy, fakeable
        self.probed = {cover.size: cover for cover in ledger.covers if not cover.case.rows}
        self.kept_calls = 0
        limits = [self.runner.largest_to_probe()]
        if len(ledger.sizes) <= self.policy.few_sizes:
            limits.append(self.runner.largest_within(self.policy.few_sizes_bytes, ledger.sizes.last))
        if ledger.example.lists:  # a detector's images are large, and with fewer there is no verdict
            limits.append(self.policy.shown_at_for_lists)
        self.largest_real = max(ledger.example.size, *limits)

    def probe(self, size: int) -> Probe:
        if size not in self.probed:
            cover = self.run(size)
            if cover is None:
                return Probe(UNKNOWN, 0.0)
            self.kept_calls += len(cover.trace.calls)
            if self.kept_calls > self.policy.kept_calls and not cover.symptom and size > self.policy.kept_up_to:
                cover = self.runner.forget_calls(cover)
            self.probed[size] = self.ledger.enter(cover)
        return Probe(label(self.probed[size]), self.probed[size].trace.cost)

    def run(self, size: int) -> Cover | None:
        # Fake tensors save memory and arithmetic, but cost more for each call.
        if self.fakeable and not self.runner.can_afford(size):
            try:
                cover = self.runner.run_without_data(size)
                if not self.needs_backward(cover):
                    return cover
            except NeedsData:
                self.fakeable = False
        if size > self.largest_real or self.runner.program.is_meta:
            return None
        try:
            return self.runner.run(Case(size))
        except OutOfMemory:
            return None

    def needs_backward(self, fake: Cover) -> bool:
        if not self.runner.program.training or fake.symptom or fake.size > self.largest_real:
            return False
        real = [trace for trace in self.runner.real.values() if not trace.error]
        return bool(real) and takes_new_path(fake.trace, real)


def _learn_late_kernels(ledger: Ledger, probed: list[Cover]) -> None:
    """A kernel that only some sizes call was not there for the example's runs to learn."""
    usual = {call.site for call in ledger.reference.calls}
    working = [cover.trace for cover in probed if cover.real and not cover.raised]
    late = [trace.case for trace in working if any(c.is_kernel and c.site not in usual for c in trace.calls)]
    if len(late) < 2:
        return
    samples: tuple[Samples, Samples] = {}, {}
    try:
        first, second = (run_real(ledger.program, late[i], samples=samples[i]) for i in range(2))
        ledger.runner.kernels.learn(ledger.program, first, samples[0], second, samples[1])
    except OutOfMemory as error:
        ledger.undecided.append((ledger.sizes, f"probing a kernel ran out of memory ({error})"))


def _infer(ledger: Ledger, pattern: Pattern, probed: list[Cover]) -> None:
    """Let the largest run with each label stand for the sizes that the pattern gives that label."""
    left = ledger.left()
    for outcome in dict.fromkeys(pattern.probes.values()):
        if outcome == UNKNOWN or not (sizes := pattern.labelled(outcome, left)):
            continue
        alike = [cover for cover in probed if label(cover) == outcome]
        *others, speaker = [cover for cover in alike if cover.trace.calls] or alike[:1]
        # One row is often a special case, so it helps to draw a line only where nothing else can.
        traces = [cover.trace for cover in others if cover.size > 1 or len(others) < 2]
        shapes = formulas(speaker.trace, traces, ledger.policy)
        ledger.enter(speaker, speaker.sizes | sizes, basis=Basis.INFERRED, shapes=shapes)
