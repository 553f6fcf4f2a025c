"""Code behind a coin of Python's or numpy's, behind a count of steps, or behind a list of past batches."""

import collections
import random
from queue import SimpleQueue

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fxguard
from fxguard import Epoch
from support import EXAMPLE, Net, codes, drained, rows


def check(model, batch, **options):
    return fxguard.check(model, EXAMPLE, batch=batch, mode="train", device="cpu", **options)


COINS = {
    "python": lambda m: random.random() < 0.01,
    "the high side": lambda m: np.random.rand() > 0.99,
    "a second coin": lambda m: (random.random(), random.randrange(50))[1] == 0,
    "the model's own generator": lambda m: m.rng.random() < 0.02,
    "its own of python's": lambda m: m.own.random() < 0.02,
    "torch": lambda m: torch.rand(()) < 0.005,
}


@pytest.mark.many_cases
@pytest.mark.parametrize("coin", COINS)
def test_the_rare_side_of_a_coin_meets_each_size(coin):
    def with_rare(rare):
        def body(m, x):
            return m.fc(rare(x) if COINS[coin](m) else x)

        return Net(body, rng=np.random.default_rng(0), own=random.Random(0))

    assert list(check(with_rare(lambda x: x.view(2, -1, 4).flip(0).flatten(0, 1)), [2, 4, 5]).failing) == [5]
    assert check(with_rare(lambda x: -x), [2, 4, 5]).ok


def first_failure(model, epoch, most=3000):
    sizes = [size for size, count in epoch.runs for _ in range(count)]
    for step in range(most):
        try:
            model(*rows(EXAMPLE, sizes[step % len(sizes)]))
        except RuntimeError:
            return f"step {step % len(sizes) + 1} of epoch {step // len(sizes) + 1}"
    return None


class Logging(nn.Linear):
    def __init__(self, kind):
        super().__init__(4, 4)
        self.kind, self.steps, self.every = kind, 0, 37
        self.register_buffer("count", torch.tensor(0))

    def is_due(self):
        if self.kind == "every 50th":
            return self.steps % 50 == 0
        if self.kind == "a setting":
            return self.steps % self.every == 1
        if self.kind == "a buffer":
            return self.count.item() % 30 == 0
        if self.kind == "after a warm-up":
            return (self.steps > 400 and self.steps % 25 == 0) or self.steps == 900  # the warm-up is not the largest
        return self.steps == 70

    def forward(self, x):
        self.steps += 1
        self.count += 1
        if self.is_due():
            x[:4].view(2, 2, 4)
        return super().forward(x)


@pytest.mark.many_cases
@pytest.mark.parametrize("kind", ["every 50th", "a setting", "a buffer", "after a warm-up", "once"])
def test_the_short_batch_meets_code_behind_a_count(kind):
    epoch = Epoch(6 * 4 + 3, 4)
    report = check(Logging(kind), epoch)
    assert list(report.failing) == [3] and first_failure(Logging(kind), epoch) in report.findings[0].occasion


class Trainer:
    def __init__(self, kind):
        self.kind, self.steps, self.past = kind, 0, []

    def step(self, model, x):
        self.steps += 1
        self.past.append(x)
        if self.kind == "a count" and self.steps % 25 == 0:
            x.view(4, 4)
        if self.kind == "a list" and len(self.past) == 20:
            torch.stack(self.past)
        if self.kind == "the first step" and self.steps == 1:
            x.view(4, 4)
        return model(x).sum()


@pytest.mark.parametrize(("kind", "found"), [("a count", ["FXG311"]), ("a list", ["FXG311"]), ("the first step", [])])
def test_the_state_of_a_step_that_is_a_method(kind, found):
    assert codes(check(nn.Linear(4, 4), Epoch(6 * 4 + 3, 4), step=Trainer(kind).step)) == found


class ManyNumbers(nn.Linear):
    """Only the last of the numbers that its count is tested against leads to other calls."""

    def __init__(self):
        super().__init__(4, 4)
        self.steps = 0

    def forward(self, x):
        self.steps += 1
        steps = self.steps
        is_quiet = steps < 2 or steps < 3 or steps < 4 or steps < 5 or steps < 6 or steps < 7 or steps < 8 or steps < 9
        if not is_quiet and not steps < 10 and steps == 700:
            x[:4].view(2, 2, 4)
        return super().forward(x)


def test_each_number_that_a_count_is_tested_against_is_tried():
    assert list(check(ManyNumbers(), Epoch(6 * 4 + 3, 4)).failing) == [3]


def test_numbers_that_the_budget_leaves_untried_are_not_called_safe(use_policy):
    use_policy(least_simulated_steps=8, simulation_cost=1)
    report = check(ManyNumbers(), Epoch(6 * 4 + 3, 4))
    assert 3 in report.undecided and not report.ok


def test_the_state_behind_a_method_that_the_model_keeps():
    def model(kind):
        return Net(lambda m, x: m.callback(m.fc, x), callback=Trainer(kind).step)

    assert codes(check(model("a count"), Epoch(6 * 4 + 3, 4))) == ["FXG311"]
    assert check(model("nothing"), Epoch(6 * 4 + 3, 4)).ok


def test_a_rare_side_that_fails_leaves_the_sizes_that_did_not_meet_it_undecided():
    report = check(Net(lambda m, x: m.fc(x.view(2, -1, 4) if random.random() < 0.1 else x).view(-1, 4)), range(2, 40))
    assert (report.verdict(batch=3), report.verdict(batch=4), report.verdict(batch=21)) == (
        "fails",
        "works",
        "undecided",
    )


def test_a_count_that_the_short_batch_never_meets():
    epoch = Epoch(4 * 4 + 3, 4)
    model = Logging("every 50th")
    model.steps = 1
    assert check(model, epoch).ok and not first_failure(model, epoch)


class Remembering(nn.Linear):
    def __init__(self, kind, join):
        super().__init__(4, 4)
        self.kind, self.join = kind, join
        self.past = collections.deque(maxlen=30) if kind == "a window" else []

    def forward(self, x):
        out = super().forward(x)
        self.past.append(out.detach())
        if len(self.past) >= 30:
            self.join(list(self.past)[-30:]).mean()
            if self.kind == "cleared":
                self.past.clear()
            elif self.kind == "popped":
                self.past.pop(0)
        return out


@pytest.mark.many_cases
@pytest.mark.parametrize("kind", ["a window", "cleared", "popped", "growing"])
def test_a_list_of_past_batches(kind):
    epoch = Epoch(40 * 4 + 3, 4)
    report = check(Remembering(kind, torch.stack), epoch)
    assert (
        codes(report) == ["FXG311"]
        and first_failure(Remembering(kind, torch.stack), epoch) in report.findings[0].occasion
    )
    assert check(Remembering(kind, torch.cat), epoch).ok


@pytest.mark.parametrize(("entries", "severity"), [(50, "warning"), (49, "error")])
@pytest.mark.parametrize("table", [np.linspace, torch.linspace])
def test_a_table_of_rates_may_end_with_the_run(table, entries, severity):
    rates, done = table(1, 0, entries), 0

    def step(model, x):
        nonlocal done
        done += 1
        return model(x).sum() * rates[done - 1]

    (finding,) = check(nn.Linear(4, 4), Epoch(20, 4), step=step).findings
    assert (finding.code, finding.severity) == ("FXG311", severity)


def in_pieces(model, x):
    for piece in x.split(3):
        model(piece).sum().backward()


def by_slices(model, x):
    return sum(model(x[start : start + 3]).sum() for start in range(0, len(x), 3))


def only_with_enough(model, x):
    if len(x) >= 6:
        model(x).sum().backward()


@pytest.mark.parametrize("step", [in_pieces, by_slices, only_with_enough])
def test_steps_that_go_their_own_way_are_healthy(step):
    report = check(nn.Linear(4, 4), 12, step=step)
    assert report.ok and not report.findings, report


@pytest.mark.parametrize("resize", [lambda noise, x: noise.resize_(x.shape), torch.Tensor.resize_as_])
def test_a_scratch_buffer_may_be_resized(resize):
    model = Net(lambda m, x: m.fc(x + resize(m.noise, x).normal_()))
    model.register_buffer("noise", torch.zeros(4, 4))
    assert check(model, 8).ok and model.noise.shape == (4, 4)


def test_an_error_at_every_size_is_named_at_once():
    sizes = SimpleQueue()

    def loss(out, labels):
        sizes.put(len(out))
        return F.cross_entropy(out, labels)

    model, example = nn.Sequential(nn.BatchNorm1d(4)), (EXAMPLE[:1], torch.zeros(1, dtype=torch.int16))
    with pytest.raises(fxguard.UsageError, match="Short"):
        fxguard.check(model, example, loss=loss)
    assert max(drained(sizes)) == 8
