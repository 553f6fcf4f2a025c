"""Models whose path a random number chooses."""

from unittest import mock

import torch

import fxguard
from fxguard.sweep.runner import Runner
from support import Net

X = torch.randn(4, 4)


def layer_drop(odds, rest):
    """Dropping its one layer makes no new call, so only the toss itself tells that a path is unseen."""

    def body(net, x):
        torch.rand(x.shape)  # as a dropout does, so that each size meets other numbers
        states = [] if torch.rand(()) > 1 - odds else [net.fc(x)]
        return rest(x, states)

    return Net(body)


def seeds_run(model):
    with mock.patch.object(Runner, "run", autospec=True, side_effect=Runner.run) as run:
        report = fxguard.check(model, X, batch=16, mode="train", device="cpu")
    return report, {call.args[1].seed for call in run.call_args_list}


def test_a_rare_side_of_a_coin_is_waited_for_and_its_failure_leaves_no_size_safe():
    report, _ = seeds_run(layer_drop(0.05, lambda x, states: torch.stack(states).mean(0)))
    assert "non-empty" in report.findings[0].error
    assert list(report.failing) == [1, 4]
    assert report.verdict(batch=10) == "undecided" and "random numbers" in report.undecided.reason


def test_a_healthy_model_is_safe_and_its_scope_names_the_chance():
    report, _ = seeds_run(layer_drop(0.05, lambda x, states: sum(states, x)))
    assert report.ok and "rare random numbers" in report.scope
    assert "random" not in seeds_run(Net(lambda net, x: net.fc(x)))[0].scope


def test_no_seeds_are_spent_on_a_coin_with_one_side():
    _, with_two_sides = seeds_run(layer_drop(0.05, lambda x, states: sum(states, x)))
    _, with_one = seeds_run(layer_drop(0.0, lambda x, states: sum(states, x)))
    assert len(with_one) < len(with_two_sides)
