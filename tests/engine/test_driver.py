"""What a strategy yields reaches the report, and what it does not finish is undecided."""

import logging
from dataclasses import replace

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

import fxguard
from fxguard.contract.records import Case
from fxguard.core.clock import OutOfTime
from fxguard.isolate.machine import OutOfMemory
from fxguard.sweep import sweep
from fxguard.sweep.entries import Excuse, Part, Unknown
from fxguard.sweep.strategies.strategy import AtStake, Strategy
from support import EXAMPLE, Net, norm_net

SIZES = range(1, 41)
STOPS = {"out of memory": OutOfMemory("full"), "time ran out": OutOfTime(), "own error": KeyError("slip")}


@pytest.fixture
def add_strategy(monkeypatch):
    """Gives a function that puts a strategy last in the sweep of the batch."""

    def add(run, at_stake=AtStake.EVERY_POINT):
        monkeypatch.setattr(sweep, "OF_THE_BATCH", (*sweep.OF_THE_BATCH, Strategy("the test's own", run, at_stake)))

    return add


def check(model=None, **options):
    return fxguard.check(model or nn.Linear(4, 4), EXAMPLE, batch=SIZES, mode="train", **options)


def stopped_by(error):
    def run(runner, known):
        raise error
        yield

    return run


def with_one_stopped(strategies, position, error):
    stopped = replace(strategies[position], run=stopped_by(error))
    return (*strategies[:position], stopped, *strategies[position + 1 :])


@pytest.mark.parametrize("words", STOPS)
@pytest.mark.parametrize("position", range(len(sweep.OF_THE_BATCH)), ids=[each.name for each in sweep.OF_THE_BATCH])
def test_no_strategy_of_the_batch_can_stop_and_leave_the_report_ok(monkeypatch, position, words):
    monkeypatch.setattr(sweep, "OF_THE_BATCH", with_one_stopped(sweep.OF_THE_BATCH, position, STOPS[words]))
    report = check()
    assert not report.ok and not report.failing and words in report.undecided.reason


@pytest.mark.parametrize("error", [OutOfMemory("full"), KeyError("slip")], ids=["memory", "own error"])
@pytest.mark.parametrize("position", range(len(sweep.OF_THE_GRID)))
def test_no_strategy_of_the_grid_can_stop_and_leave_a_failing_point_working(monkeypatch, position, error):
    monkeypatch.setattr(sweep, "OF_THE_GRID", with_one_stopped(sweep.OF_THE_GRID, position, error))
    model = Net(lambda self, x: self.conv(x if x.sum().item() < 1e9 else -x), conv=nn.Conv1d(1, 1, 3))
    options = {"batch": 2, "axes": {"length": 5}, "dims": "batch _ length", "mode": "eval"}
    report = fxguard.check(model, torch.randn(2, 1, 4), **options)
    assert report.verdict(2, length=2) != "works" and report.regions.undecided


def test_the_strategies_after_one_that_has_stopped_still_run(monkeypatch):
    monkeypatch.setattr(sweep, "OF_THE_BATCH", with_one_stopped(sweep.OF_THE_BATCH, 1, OutOfMemory("full")))
    report = check(Net(lambda self, x: x[:30] + x))
    assert list(report.failing) == list(range(31, 41)) and list(report.undecided) == list(range(1, 31))


def test_a_strategy_that_only_extends_runs_leaves_the_sizes_that_ran_decided(add_strategy):
    add_strategy(stopped_by(OutOfTime()), AtStake.UNVERIFIED)
    report = check()
    assert report.undecided == report.checked - report.ran and report.undecided and report.ran


def test_our_own_error_puts_every_size_in_doubt_whatever_was_at_stake(add_strategy):
    add_strategy(stopped_by(KeyError("slip")), AtStake.LEFT)
    assert set(check().undecided) == set(SIZES)


def test_a_part_that_stops_leaves_its_own_points_undecided_and_the_strategy_goes_on(add_strategy):
    def run(runner, known):
        yield Part("one piece", known.at([3]), stopped_by(OutOfMemory("full"))(runner, known))
        yield Unknown(known.at([5]), "it went on")

    add_strategy(run)
    undecided = check().undecided
    assert list(undecided) == [3, 5] and undecided.reason == "one piece ran out of memory (full); it went on"


def test_a_size_that_no_strategy_decides_is_undecided(monkeypatch):
    monkeypatch.setattr(sweep, "OF_THE_BATCH", sweep.OF_THE_BATCH[:1])
    assert set(check().undecided) == set(SIZES) - {1, 4}


def test_a_run_counts_only_once_it_is_yielded(add_strategy):
    def body(self, x):
        return self.fc(x).log() if x[0].equal(EXAMPLE[3]) and x[3:4].equal(EXAMPLE[:1]) else self.fc(x)

    def run(runner, known):
        cover = runner.run(Case(4, rows=(3, 2, 1, 0)))
        if is_yielded:
            yield cover.failing_at(known.at([4, 8]))

    add_strategy(run)
    is_yielded = False
    assert check(Net(body)).ok
    is_yielded = True
    assert list(check(Net(body)).failing) == [4, 8]


def test_entering_a_run_again_takes_back_neither_its_points_nor_its_excuse(add_strategy):
    def run(runner, known):
        one_row = runner.run(Case(1))
        yield Excuse(one_row.trace, known.at([1]), "for the test")
        yield one_row
        yield from (cover.speaking_for(known.points.none) for cover in known.covers)

    add_strategy(run)
    assert check(norm_net(), ignore="batch-norm").ok


@pytest.mark.parametrize("again", [[], [7]])
def test_entering_a_run_again_takes_back_no_failure(add_strategy, again):
    def run(runner, known):
        one_row = runner.run(Case(1))
        yield one_row.failing_at(known.at(again))
        if again:
            yield one_row

    add_strategy(run)
    assert list(check(norm_net(), ignore="batch-norm").failing) == [1, *again]


def test_what_is_no_entry_is_our_own_error(add_strategy):
    add_strategy(lambda runner, known: [None])
    assert "a strategy yielded NoneType" in check().undecided.reason


def test_the_log_says_what_decided_each_size():
    log, handler, lines = logging.getLogger("fxguard.decisions"), logging.Handler(), []
    handler.emit = lambda record: lines.append(record.getMessage())
    log.addHandler(handler)
    log.setLevel(logging.DEBUG)
    try:
        check(Net(lambda self, x: self.fc(x.view(x.size(0), -1))))
    finally:
        log.removeHandler(handler)
        log.setLevel(logging.NOTSET)
    assert lines.count("the first runs: the real run at batch 4 works, and speaks for batch 4 as RAN") == 1
    assert any(line.startswith("the proof from shapes") and line.endswith(" as PROVEN") for line in lines)
    assert any(line.startswith("the proof by rows declines: the model reads a tensor's size") for line in lines)


class Padded(nn.Linear):
    def forward(self, x):
        if x.shape[1] > 50:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return super().forward(x).mean(1)


def padded(samples):
    features, labels = zip(*samples, strict=True)
    return nn.utils.rnn.pad_sequence(features, batch_first=True), torch.tensor(labels)


@pytest.mark.many_cases
@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize("bad_label", [None, 20, 70])
def test_running_out_of_memory_on_one_sample_hides_no_other(bad_label, shuffle):
    data = [(torch.randn(90 if i == 44 else 10, 4), 7 if i == bad_label else i % 3) for i in range(80)]
    loader = DataLoader(data, 8, shuffle=shuffle, collate_fn=padded)
    report = fxguard.check(Padded(4, 3), loader, loss=nn.CrossEntropyLoss(), axes={}, mode="train")
    if bad_label is None:
        assert not report.failing and "the run of sample 44 ran out of memory" in report.undecided.reason
    else:
        assert [finding.sample for finding in report.findings] == [bad_label]
