"""The work of a call is bounded. It is counted here in runs of the model, and timed in benchmarks/scaling.py."""

from types import SimpleNamespace

import pytest
import torch
from torch import nn

import fxguard
from fxguard.contract.records import Case
from fxguard.core import clock, private
from fxguard.sweep.runner import Runner
from support import Net, Spy, drained

X = torch.randn(4, 4)
RUNS_PAST_THE_LIMIT = 16  # docs/api.md names them


def logged(body, **parts):
    log = Spy()
    return Net(lambda m, x: log.put(None if private.faking() else len(x)) or body(m, x), **parts), log


def steer_by_data(x):
    return 2 if x.sum() > 1e9 else 1


class Squeezing(nn.Linear):
    def forward(self, x):
        return super().forward(x).squeeze().softmax(1)


@pytest.mark.many_cases
@pytest.mark.parametrize("call", [fxguard.check, fxguard.transform])
@pytest.mark.parametrize(
    "body", [lambda m, x: m.chain(x), lambda m, x: m.chain(x * steer_by_data(x))], ids=["faults", "and data"]
)
def test_the_time_limit_bounds_the_whole_call(monkeypatch, call, body):
    """Each fault hides the next, and each run of the model takes one second."""
    model, log = logged(body, chain=nn.Sequential(*(Squeezing(4, 4) for _ in range(30))))
    monkeypatch.setattr(clock, "time", SimpleNamespace(perf_counter=log.qsize))
    result = call(model, X, batch=10_000, mode="train", device="cpu", time_limit=20)
    report = result if call is fxguard.check else result[1]
    assert log.qsize() <= 20 + RUNS_PAST_THE_LIMIT
    assert 1 in report.remaining and not report.ok


def heads(count):
    """One line for each, as a model with many heads has."""
    source = "def body(m, x):\n    return (\n" + "        m.fc(x)[:, :1].squeeze(),\n" * count + "    )"
    exec(compile(source, f"<{count} heads>", "exec"), namespace := {})
    return namespace["body"]


def test_more_faults_side_by_side_take_no_more_runs():
    runs = []
    for count in (2, 16):
        model, log = logged(heads(count))
        assert len(fxguard.check(model, X, batch=8, mode="eval", device="cpu").findings) == count
        runs.append(log.qsize())
    assert runs[1] <= runs[0]


@pytest.mark.parametrize("steer", [lambda x: 1, steer_by_data], ids=["symbolic", "reads its data"])
def test_the_memory_of_a_run_follows_from_its_shapes(monkeypatch, steer):
    runners = set()
    estimate = Runner.bytes_at
    monkeypatch.setattr(Runner, "bytes_at", lambda runner, case: runners.add(runner) or estimate(runner, case))
    model, log = logged(lambda m, x: (m.fc(x)[:, None, :1] * steer(x) * x[:, :1].expand(-1, 64)).sum((1, 2)))
    fxguard.check(model, X, batch=10**5, mode="eval", device="cpu")
    (runner,) = runners
    table = 10_000**2 * 64 * 4
    assert table <= estimate(runner, Case(10_000)) <= 1.1 * table
    assert max(filter(None, drained(log))) ** 2 * 64 * 4 <= 2**28


def test_no_further_path_is_traced_once_time_is_up(monkeypatch):
    """Each run on fake tensors takes a second, and every fourth size starts a new path."""
    log = Spy()

    def body(m, x):
        if private.faking():
            log.put(None)
        return m.fc(x) * next((n for n in range(2, 40, 4) if len(x) < n), 0)

    monkeypatch.setattr(clock, "time", SimpleNamespace(perf_counter=log.qsize))
    report = fxguard.check(Net(body), X, batch=10_000, mode="eval", device="cpu", time_limit=2)
    assert log.qsize() <= 3 and report.undecided
