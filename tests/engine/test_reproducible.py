"""The same input gives the same report on any machine, and no stage changes what an earlier one has settled."""

import dataclasses
import itertools
import time

import pytest
import torch
from torch import nn

import fxguard
from fxguard.contract.cover import Basis
from fxguard.core.clock import Clock
from fxguard.core.policy import Policy
from fxguard.engine.engine import Engine
from fxguard.engine.loop import Loop
from fxguard.isolate.sandbox import isolated
from fxguard.rules import Rule
from fxguard.sweep.kernels.lone_kernel import LoneKernel
from support import Net, codes, norm_net

X = torch.randn(4, 4)
KEEP = torch.tensor([True, True, False, True])


def pause():
    time.sleep(0)


class Stepped(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        pause()
        if len(x) > 10 and len(x) % 10:
            raise RuntimeError("rows do not fill the lanes")
        return x * 2

    @staticmethod
    def backward(ctx, grad):
        return grad * 2


def by_shapes(m, x):
    pause()
    return m.fc(x) / (x.new_ones(x.size(0)).sum() - 7)


def by_data(m, x):
    pause()
    return m.fc(x[x[:, 0] > -99]) / (len(x) - 21)


def by_kernel(m, x):
    return Stepped.apply(m.fc(x))


@pytest.mark.parametrize(
    ("body", "batch", "failing"),
    [(by_shapes, 40, [7]), (by_data, 5000, [21]), (by_kernel, 40, [n for n in range(11, 41) if n % 10])],
)
def test_a_pause_in_the_forward_changes_nothing(body, batch, failing, monkeypatch):
    def report():
        torch.manual_seed(0)
        return fxguard.transform(Net(body), X, batch=batch, mode="train", time_limit=10**5)[1]

    quick = report()
    # The pause moves the clock on rather than sleeping, so that it can be as long as a large model's forward.
    pauses, now = [], time.perf_counter
    monkeypatch.setattr(time, "perf_counter", lambda: now() + 5 * len(pauses))
    monkeypatch.setattr(time, "sleep", pauses.append)
    assert report() == quick and list(quick.failing) == failing and not quick.undecided and pauses


def selecting(m, x, keep):
    picked = x[keep | True]
    return m.fc(picked.view(len(picked), -1))


@pytest.mark.parametrize(
    ("body", "example", "words"),
    [
        (lambda m, x, keep: m.fc(x) * keep[:, None], (X, KEEP), "other choices of rows"),
        (selecting, (X, KEEP), "a rule's own cases"),
        (by_kernel, X, "could not be probed"),
    ],
)
def test_what_the_time_limit_cuts_short_is_undecided(body, example, words):
    assert not fxguard.check(Net(body), example, batch=[4], mode="eval").undecided
    report = fxguard.check(Net(body), example, batch=[4], mode="eval", time_limit=0)
    assert list(report.undecided) == [4] and words in report.undecided.reason


def test_a_proof_from_shapes_needs_no_time():
    assert fxguard.check(nn.Linear(4, 4), X, batch=10**6, time_limit=0).ok


def test_a_rules_probe_that_time_cuts_short_is_undecided(monkeypatch):
    def lanes(x):
        if len(x) > 10 and len(x) % 10:
            raise RuntimeError("rows do not fill the lanes")
        return x * 2

    pattern = LoneKernel.pattern
    monkeypatch.setattr(LoneKernel, "pattern", lambda kernel, rows, clock: pattern(kernel, rows, Clock(0)))
    report = fxguard.check(Net(lambda m, x: lanes(m.fc(x))), X, batch=[4, 11], mode="eval")
    assert list(report.undecided) == [4] and "probing lanes" in report.undecided.reason


def test_a_later_round_leaves_an_earlier_one_as_it_was():
    seen = []

    def snapshot(runs):
        shapes = [[value.spell(run.size) for call in run.calls for value in call.outputs] for run in runs]
        return [(run.sizes, run.basis, run.failure and run.failure.sizes) for run in runs], shapes

    class Watcher(Rule):
        code, name = "ACME1", "watcher"

        def find(self, study):
            seen.append(snapshot(study.runs))
            return []

    def ghost(m, x):
        return torch.cat([m.net(part) for part in x[x[:, 0] > -99].split(4)])

    options = {"batch": 10_000, "mode": "train", "rules": [Watcher]}
    with isolated():
        engine = Engine(options, Policy(probe_cost=200, kept_calls=2000))
        diagnosis = engine.diagnose(Loop(Net(ghost, net=norm_net()), X))
        first, second = (round_.sweeps[0].covers for round_ in diagnosis.rounds)
    assert [snapshot(first), snapshot(second)] == seen and any(cover.basis is Basis.INFERRED for cover in first)
    assert {cover.trace for cover in first} & {cover.trace for cover in second}, "no run was used again"
    assert all(call.run is cover for cover in itertools.chain(first, second) for call in cover.calls)
    failure = next(cover.failure for cover in first if cover.failure)
    for frozen, field in ((failure, "sizes"), (failure.run, "sizes"), (failure.run.trace, "calls")):
        with pytest.raises(dataclasses.FrozenInstanceError):
            setattr(frozen, field, ())


def test_what_one_rule_does_to_its_study_reaches_no_other():
    class Tidy(Rule):
        code, name = "AAA1", "tidy"

        def find(self, study):
            study.failures.clear()
            study.runs.clear()
            return []

    assert codes(fxguard.check(norm_net(), X, batch=4, rules=[Tidy])) == ["FXG101"]
