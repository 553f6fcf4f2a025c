"""FXG311, against real sequences of steps."""

import copy
import functools
import itertools
from dataclasses import replace

import pytest
import torch
from torch import nn

import fxguard
from fxguard import Epoch
from fxguard.engine.engine import Engine
from fxguard.sweep.strategies import sequences
from support import EXAMPLE, Net, clean, codes, rows

SEEN = 0


def check(model, batch=12, **options):
    return fxguard.check(model, EXAMPLE, batch=batch, device="cpu", mode="train", **options)


def first_failure(model, sizes):
    """The number of steps that a fresh copy survives, or None."""
    model = copy.deepcopy(model)
    for count, size in enumerate(sizes):
        try:
            output = model(*rows(EXAMPLE, size))
            output.sum().backward()
        except (RuntimeError, IndexError, AssertionError):
            return count
        if len(output) != size or not output.isfinite().all():
            return count
    return None


class Queue(nn.Linear):
    def __init__(self, length, cursor=0, wraps=False):
        super().__init__(4, 4)
        self.register_buffer("keys", torch.zeros(length, 4))
        self.cursor, self.wraps = cursor, wraps

    def forward(self, x):
        y, start = super().forward(x), int(self.cursor) % len(self.keys)
        fitting = min(len(x), len(self.keys) - start) if self.wraps else len(x)
        self.keys[start : start + fitting] = y[:fitting].detach()
        self.advance(len(x))
        return y

    def advance(self, count):
        self.cursor = (self.cursor + count) % len(self.keys)


class Counting(Queue):
    """Its count never comes round, though the place that it writes to does."""

    def advance(self, count):
        self.cursor += count


@pytest.mark.parametrize("cls", [Queue, Counting])
@pytest.mark.parametrize("cursor", [0, torch.tensor(0), torch.zeros(1)], ids=["int", "tensor", "float"])
def test_a_queue_fails_at_the_sizes_that_do_not_divide_it(cls, cursor):
    model = cls(60, copy.deepcopy(cursor))
    report = check(model, batch=range(3, 10))
    assert list(report.failing) == [7, 8, 9] and codes(report) == ["FXG311"] and not report.undecided, report
    sequence = report.findings[0].sequence
    assert first_failure(model, sequence) == len(sequence) - 1 and report.findings[0].evidence == "reproduced"
    assert model.cursor == 0 and not model.keys.any()


@pytest.mark.parametrize("cls", [Queue, Counting])
def test_a_queue_that_wraps_is_safe(cls):
    clean(cls(60, wraps=True), EXAMPLE, batch=[4, 7], mode="train")


def test_a_pattern_speaks_for_sizes_with_gaps_between_them(monkeypatch):
    monkeypatch.setattr(Engine, "policy", replace(Engine.policy, sequence_every_size_cost=0, size_patience=0))
    report = check(Queue(200, wraps=True), range(6, 100, 6))
    assert report.ok and report.inferred, report


def test_sizes_that_each_divide_a_queue_fail_when_they_are_mixed():
    report = check(Queue(60), batch=[3, 4])
    assert report.failing and first_failure(Queue(60), report.findings[0].sequence) is not None


@pytest.mark.parametrize(
    ("length", "epoch"),
    [
        (20, Epoch(40, 8)),
        (48, Epoch(32, 8)),
        (48, Epoch(29, 8)),
        (40, Epoch(40, 16)),
        (16, Epoch(403, 4)),
        (96, Epoch(9, 8)),
    ],
)
def test_an_epoch_fails_at_the_step_that_the_report_names(length, epoch):
    steps = [size for size, count in epoch.runs for _ in range(count)]
    truth, report = first_failure(Queue(length), steps * 40), check(Queue(length), epoch)
    assert report.ok == (truth is None), report
    if truth is not None:
        when = f"step {truth % len(steps) + 1} of epoch {truth // len(steps) + 1}"
        assert when in report.findings[0].occasion and any(when in note for note in report.notes), report
        is_avoided = first_failure(Queue(length), [epoch.batch_size] * 200) is None
        assert any("drop_last=True" in note for note in report.notes) == is_avoided


def test_a_long_queue_is_not_walked_step_by_step(monkeypatch):
    taken = []
    monkeypatch.setattr("fxguard.record.program.Program.announce", lambda self, size, *_: taken.append(size))
    report = check(Queue(65_536), Epoch(1_000_003, 4, drop_last=True))
    assert report.ok and not report.inferred and len(taken) < 100
    (finding,) = check(Queue(65_536), Epoch(600_000, 6)).findings
    assert finding.sequence == (6,) * (65_536 // 6 + 1) and finding.evidence == "inferred"


@pytest.mark.parametrize("cls", [Queue, Counting])
def test_a_queue_that_outlasts_many_epochs_is_followed_to_its_end(cls, monkeypatch):
    monkeypatch.setattr(
        Engine, "policy", replace(Engine.policy, simulation_cost=0, epoch_patience=0)
    )  # as for a large model
    truth = first_failure(cls(4096), [8, 8, 8, 8, 8, 8, 3] * 400)  # its first three laps end flush
    (finding,) = check(cls(4096), Epoch(51, 8)).findings
    assert len(finding.sequence) == truth + 1 and f"of epoch {truth // 7 + 1}" in finding.occasion
    report = check(cls(4096, wraps=True), Epoch(51, 8))
    assert report.ok and list(report.inferred) == [3, 8], report


def carrying(self, x):
    y = self.fc(x + self.kept)
    self.kept = y.detach()
    return y


def test_a_kept_row_for_each_sample_meets_a_batch_of_another_size():
    model = Net(carrying, kept=0)
    assert check(model, Epoch(12, 4)).ok
    for samples, words in ((14, "RuntimeError"), (13, "4 rows for a batch of 1")):
        (finding,) = check(model, Epoch(samples, 4)).findings
        assert words in finding.error and "step 4 of epoch 1" in finding.occasion and "kept" in finding.detail
        assert finding.location.line == carrying.__code__.co_firstlineno + 1
        assert first_failure(model, finding.sequence) is not None


def test_a_step_that_resets_the_state_is_safe():
    def step(model, batch):
        model.kept = 0
        return model(batch).sum()

    clean(Net(carrying, kept=0), EXAMPLE, step=step)


def test_a_cache_fails_only_if_a_larger_batch_follows_the_first():
    def cached(self, x):
        self.ones = torch.ones(len(x), 1) if self.ones is None else self.ones
        return self.fc(x) * self.ones[: len(x)].view(len(x), 1)

    assert check(Net(cached, ones=None), Epoch(14, 4)).ok
    report = check(Net(cached, ones=None))
    assert 12 in report.failing and first_failure(Net(cached, ones=None), report.findings[0].sequence) == 1


def test_a_cache_that_the_first_batchs_length_has_sized_meets_a_longer_sample():
    def placed(self, x):
        self.places = torch.arange(x.shape[1]) if self.places is None else self.places
        return (self.fc(x) + self.places[: x.shape[1], None]).mean(1)

    def report(lengths):
        pad = functools.partial(nn.utils.rnn.pad_sequence, batch_first=True)
        loader = torch.utils.data.DataLoader([torch.randn(n, 4) for n in lengths], 4, collate_fn=pad)
        return fxguard.check(Net(placed, places=None), loader, device="cpu")

    assert report(range(20, 4, -1)).ok
    assert [(f.sample, f.sequence) for f in report([5] * 15 + [20]).findings] == [(15, (4, 4))]


def test_a_layer_that_sets_itself_up_never_meets_the_last_batch_first():
    def normalising(self, x):
        self.scale = x.std(0) if self.scale is None else self.scale
        return self.fc(x / self.scale)

    assert check(Net(normalising, scale=None), Epoch(9, 4)).ok
    assert list(check(Net(normalising, scale=None), [1, 4]).failing) == [1]


class Slotted:
    __slots__ = ("at",)


@pytest.mark.parametrize("holder", ["slot", "parameter", "one of many"])
def test_a_cursor_is_found_wherever_it_is_kept(holder):
    def writing(self, x):
        at = self.own.at if holder == "slot" else self.own
        self.keys[int(at[-1]) : int(at[-1]) + len(x)] = x
        at[-1] = (at[-1] + len(x)) % len(self.keys)
        return self.fc(x)

    slotted = Slotted()
    slotted.at = [0]
    cursors = torch.zeros(40, dtype=torch.long)
    own = {"slot": slotted, "parameter": nn.Parameter(cursors[:1], False), "one of many": cursors}[holder]
    assert list(check(Net(writing, own=own, keys=torch.zeros(20, 4)), [8]).failing) == [8]


@pytest.mark.parametrize("is_late", [lambda n: n > 100, lambda n: n % 16 == 0], ids=["warm-up", "periodic"])
def test_later_code_is_followed_until_it_meets_the_short_batch(is_late):
    def counting(self, x):
        self.steps += 1
        return self.fc(x) + (x.std(0) if is_late(self.steps) else 0)

    (finding,) = check(Net(counting, steps=0), Epoch(17, 4)).findings
    assert len(finding.sequence) == first_failure(Net(counting, steps=0), [4, 4, 4, 4, 1] * 30) + 1
    assert finding.message == "Code that waits for a later step fails"


def test_a_kept_graph_fails_the_second_backward():
    def averaging(self, x):
        self.mean = 0.9 * self.mean + self.fc(x).square().mean(0)
        return x * self.mean

    report = check(Net(averaging, mean=torch.zeros(4)), batch=4)
    assert list(report.failing) == [1, 2, 3, 4] and "detach" in report.findings[0].suggestion


@pytest.mark.parametrize("is_late", [lambda n: n > 700, lambda n: n % 6 == 0], ids=["warm-up", "periodic"])
@pytest.mark.parametrize(
    "late", [lambda y: y + y.topk(3, 0)[0].sum(), lambda y: y / (len(y) > 2) * 0], ids=["raises", "NaN"]
)
def test_code_that_only_later_steps_run_is_reached(is_late, late):
    def counting(self, x):
        self.steps += 1
        return late(self.fc(x)) if is_late(self.steps) else self.fc(x)

    report = check(Net(counting, steps=0), batch=4)
    assert list(report.failing) == [1, 2], report
    assert len(report.findings[0].sequence) == next(filter(is_late, itertools.count(1)))


def test_a_cursor_in_a_global_is_followed_and_left_as_it_was():
    def placed(self, x):
        global SEEN
        SEEN += len(x)
        return self.fc(x) + self.table[SEEN]

    assert len(check(Net(placed, table=torch.zeros(1000)), [4]).findings[0].sequence) == 250 and SEEN == 0


def test_counters_and_kept_results_are_no_fault():
    def busy(self, x):
        self.steps, self.last = self.steps + 1, self.fc(x)
        self.log.append(self.last.detach())
        self.history = torch.cat([self.history, self.last.detach()])
        return self.last * min(self.steps / 100, 1.0) + self.steps

    report = check(Net(busy, steps=0, log=[], history=torch.zeros(0, 4)), batch=256)
    assert report.ok and not report.inferred, report


def test_running_statistics_cost_no_sequence(monkeypatch):
    monkeypatch.delattr(sequences, "classify_state")
    normed = nn.utils.parametrizations.spectral_norm(nn.Linear(4, 4))
    clean(nn.Sequential(normed, nn.BatchNorm1d(4, momentum=None)), EXAMPLE, batch=range(2, 9))


def test_state_that_neither_fails_nor_repeats_is_undecided(monkeypatch):
    def attending(self, x):
        self.past = torch.cat([self.past, x])
        return self.fc(x) + self.past.mean(0)

    monkeypatch.setattr(Engine, "policy", replace(Engine.policy, simulation_cost=1000))
    report = check(Net(attending, past=torch.zeros(0, 4)), batch=[4])
    assert list(report.undecided) == [4] and "neither failed nor repeated" in report.undecided.reason


def test_an_ignored_rule_leaves_the_failure():
    report = check(Queue(20), batch=[8], ignore="carried-state")
    assert codes(report) == ["FXG001"] and report.findings[0].sequence == (8, 8, 8)
    assert "batches of 8 (3 times)" in str(report)
