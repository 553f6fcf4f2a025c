from unittest import mock

import pytest
import torch
from torch import nn

import fxguard
from fxguard.engine.engine import Engine
from fxguard.engine.loop import Loop
from fxguard.isolate.sandbox import isolated
from fxguard.passes.squeeze import edits
from support import Net, clean, hold

X = torch.randn(4, 4)


@pytest.mark.parametrize(
    ("body", "right"),
    [
        (lambda m, x: m.fc(x)[:, None, :, None].squeeze().softmax(1), lambda m, x: m.fc(x).softmax(1)),
        (lambda m, x: torch.squeeze(m.fc(x)[:, :1]), lambda m, x: m.fc(x)[:, 0]),
        (lambda m, x: m.fc(x).squeeze(0).flip(0).view(-1, 4), lambda m, x: m.fc(x).flip(0)),
    ],
    ids=["raises", "shape", "values"],
)
def test_the_batch_axis_is_kept(body, right):
    hold(Net(body), X, "FXG201", [1], right=right)


def test_a_replica_with_one_row():
    model, failing = Net(lambda m, x: m.fc(x)[:, :1].squeeze()), [1, 2, 3, 4, 5, 7, 10, 13]
    hold(model, X, "FXG201", failing, right=lambda m, x: m.fc(x)[:, 0], batch=16, replicas=4)


@pytest.mark.parametrize(
    "body",
    [
        lambda m, x: m.fc(x)[:, :1].squeeze(1),
        lambda m, x: m.fc(x)[:, :1].squeeze().sum(),
        lambda m, x: torch.atleast_2d(m.fc(x)[..., None].squeeze()),
    ],
)
def test_a_harmless_squeeze_is_left_alone(body):
    clean(Net(body), X)


def test_the_edit_of_a_line_is_worked_out_once_however_many_modules_run_it():
    class Head(nn.Linear):
        def forward(self, x):
            return super().forward(x).squeeze()

    model = Net(lambda net, x: [head(x) for head in net.heads], heads=nn.ModuleList(Head(4, 1) for _ in range(8)))
    with mock.patch.object(edits, "instances", wraps=edits.instances) as instances:
        report = fxguard.check(model, torch.randn(4, 4), batch=4, mode="eval", device="cpu")
    assert "squeeze(-1)" in report.findings[0].suggestion and len(report.findings[0].modules) == 8
    assert instances.call_count == 1


def on_two_lines(m, x):
    hidden = m.fc(x)[None].squeeze()
    return hidden[..., :1].squeeze()


def on_three_lines(m, x):
    pooled = torch.squeeze(x[..., None, None])
    hidden = m.fc(pooled).unsqueeze(-1).squeeze()
    return hidden.sum(-1, keepdim=True).squeeze()


@pytest.mark.parametrize(
    ("body", "right"),
    [
        (on_two_lines, lambda m, x: m.fc(x)[:, 0]),
        (on_three_lines, lambda m, x: m.fc(x).sum(1)),
        (lambda m, x: m.fc(x)[:, None].squeeze().squeeze().softmax(1), lambda m, x: m.fc(x).softmax(1)),
        (lambda m, x: m.fc(x.squeeze(0)).squeeze(0).flip(0).view(-1, 4), lambda m, x: m.fc(x).flip(0)),
    ],
    ids=["two lines", "three lines", "raises", "values"],
)
def test_squeezes_in_a_row_are_all_repaired(body, right):
    hold(Net(body), X, "FXG201", [1], right=right)


class Stage(nn.Linear):
    def forward(self, x):
        return super().forward(x).squeeze().softmax(1)


def rounds_and_findings(model):
    with isolated():
        diagnosis = Engine({"batch": 4, "mode": "eval"}).diagnose(Loop(model, torch.randn(4, 4)))
    return len(diagnosis.rounds), [(claim.fault.site.module, claim.fault.location.line) for claim in diagnosis.claims]


def test_a_chain_of_squeezes_that_hide_each_other_takes_one_round_to_find():
    rounds, found = rounds_and_findings(nn.Sequential(*(Stage(4, 4) for _ in range(6))))
    assert rounds == 2 and [module for module, _ in found] == list("012345")


def test_so_does_a_chain_on_lines_of_their_own():
    def body(m, x):
        x = m.fc(x).squeeze().softmax(1)
        x = m.fc(x).squeeze().relu().flatten(1)
        return m.fc(x).squeeze().sum(1)

    rounds, found = rounds_and_findings(Net(body))
    assert rounds == 2 and len(set(found)) == 3


def test_a_harmless_squeeze_behind_a_harmful_one_is_left_alone():
    def body(m, x):
        x = m.fc(x).squeeze().softmax(1)
        x = m.fc(x).squeeze()
        x = x[None] if x.dim() == 1 else x
        return m.fc(x).squeeze().softmax(1)

    first = body.__code__.co_firstlineno
    assert [line - first for _, line in rounds_and_findings(Net(body))[1]] == [1, 4]
