"""A mode that raises at every size is not ok, unless the step shows that the job has no such mode."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fxguard
from support import EXAMPLE, Net, norm_net

BATCH = EXAMPLE, torch.tensor([0, 1, 0, 1])


def in_eval(slip):
    return Net(lambda self, x: self.fc(x) if self.training else slip(self.fc(x)))


class Slipping(nn.Linear):
    def forward(self, x):
        logits = super().forward(x)
        return logits if self.training else self.slip(logits)


@pytest.mark.parametrize("options", [{}, {"axes": {"length": 6}, "dims": "batch length _"}], ids=["batch", "grid"])
def test_a_name_that_does_not_exist_fails_everywhere(options):
    model, example = Slipping(4, 4), torch.randn(4, 3, 4)
    model.slip = lambda y: probabilities(y)  # noqa: F821
    checked = fxguard.check(model, example, batch=8, **options)
    for report in (checked, fxguard.transform(model, example, batch=8, **options)[1]):
        assert report.remaining == report.checked and [finding.modes for finding in report.findings] == [("eval",)]
        assert not options or report.regions.remaining == report.regions.checked


class Detector(nn.Linear):
    def forward(self, x, targets=None):
        if self.training and targets is None:
            raise ValueError("targets should not be None in training")
        return super().forward(x)


@pytest.mark.parametrize(
    ("model", "advice"),
    [
        (Detector(4, 4).eval(), 'pass mode="eval" here, and check mode="train"'),
        (in_eval(lambda y: y @ torch.ones(5, 5)), 'pass mode="train" here, and check mode="eval"'),
        (in_eval(lambda y: {}["start_token"]), 'pass mode="train" here, and check mode="eval"'),
        (in_eval(lambda y: y.transpose(1, 2).mean(2)), 'pass mode="train" here, and check mode="eval"'),
    ],
    ids=["targets", "shapes", "key", "ten crops"],
)
def test_a_mode_that_the_example_may_not_suit_is_undecided_and_says_what_to_pass(model, advice):
    report = fxguard.check(model, EXAMPLE, batch=8)
    assert report.undecided == report.checked and not report.failing and advice in report.undecided.reason
    assert fxguard.check(model, EXAMPLE, batch=8, mode="train" if model.training else "eval").ok


def test_the_mode_that_runs_is_still_repaired():
    model = Net(lambda self, x: self.norm(x) if self.training else x @ torch.ones(5, 5), norm=nn.BatchNorm1d(4))
    patched, report = fxguard.transform(model, EXAMPLE, batch=8)
    assert report.findings[0].fixed and report.undecided and patched(EXAMPLE[:1]).isfinite().all()


def training_step(optimizer, after=lambda: None):
    def step(model, batch):
        optimizer.zero_grad()
        loss = F.cross_entropy(model(batch[0]), batch[1])
        loss.backward()
        after()
        optimizer.step()
        return loss.detach()

    return step


OPTIMIZERS = {
    "adam": lambda weights: torch.optim.Adam(weights),
    "sgd": lambda weights: torch.optim.SGD(weights, 0.1, momentum=0.9),
    "adamw": lambda weights: torch.optim.AdamW(weights, foreach=True),
}


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_a_step_with_its_own_backward_is_for_training_alone_and_is_proven_from_shapes(optimizer):
    model = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 2))
    step = training_step(OPTIMIZERS[optimizer](model.parameters()))
    report = fxguard.check(model, BATCH, step=step)
    assert report.ok and report.modes == ("train",) and len(report.ran) < 20 and not report.inferred


def test_clipping_the_gradients_loses_no_proof():
    model = nn.Linear(4, 2)
    step = training_step(torch.optim.Adam(model.parameters()), lambda: nn.utils.clip_grad_norm_(model.parameters(), 1))
    report = fxguard.check(model, BATCH, step=step)
    assert report.ok and len(report.ran) < 20


def test_a_fault_after_the_steps_own_backward_is_found():
    def step(model, batch):
        logits = model(batch[0])
        F.cross_entropy(logits, batch[1]).backward()
        return (logits[:100].argmax(1) == batch[1]).float().mean()

    report = fxguard.check(nn.Linear(4, 2), BATCH, step=step, batch=5000)
    assert list(report.failing) == list(range(101, 5001)) and not report.undecided


def test_a_fault_in_the_steps_own_backward_on_one_path_is_found():
    def body(self, x):
        y = self.fc(x).exp()
        return y.mul_(2) if len(x) > 100 else y

    model = Net(body)
    report = fxguard.check(model, BATCH, step=training_step(torch.optim.SGD(model.parameters(), 0.1)), batch=120)
    assert list(report.failing) == list(range(101, 121))


def test_a_step_that_also_evaluates_is_checked_in_both_modes():
    def step(model, batch):
        loss = F.cross_entropy(model(batch[0]), batch[1])
        if model.training:
            loss.backward()
        return loss

    assert fxguard.check(norm_net(), BATCH, step=step, batch=8).modes == ("train", "eval")


@pytest.mark.parametrize("slip", [lambda y: y.softmax(2), lambda y: y.argmax(1).accuracy()], ids=["torch", "Python"])
def test_a_slip_in_such_a_steps_code_for_eval_is_not_excused(slip):
    def step(model, batch):
        logits = model(batch[0])
        if model.training:
            return F.cross_entropy(logits, batch[1]).backward()
        return slip(logits)

    assert not fxguard.check(nn.Linear(4, 2), BATCH, step=step, batch=8).ok


def test_a_training_step_that_cannot_use_what_the_model_returns_in_eval_is_for_training_alone():
    model = Net(lambda self, x: {"loss": self.fc(x).sum()} if self.training else list(self.fc(x)))
    report = fxguard.check(model, EXAMPLE, step=lambda model, x: model(x)["loss"].backward(), batch=8)
    assert report.ok and report.modes == ("train",)


@pytest.mark.parametrize("skipped", [None, 0.0])
@pytest.mark.parametrize("batch", [16, fxguard.Epoch(96, 16)], ids=["range", "epoch"])
def test_such_a_step_may_skip_a_batch_of_one(skipped, batch):
    def step(model, x):
        if len(x) < 2:
            return skipped
        loss = model(x).sum()
        loss.backward()
        return loss.item()

    report = fxguard.check(norm_net(), EXAMPLE, step=step, batch=batch)
    assert report.ok and report.modes == ("train",)


def test_a_loop_over_the_optimizers_weights_is_part_of_the_proof():
    model = nn.Linear(4, 2)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)

    def step(model, x):
        model(x).sum().backward()
        for weight in optimizer.param_groups[0]["params"]:
            weight.grad.mul_(torch.linspace(0, 1, 512)[torch.arange(len(x))].mean())
        optimizer.step()

    assert list(fxguard.check(model, EXAMPLE, step=step, batch=2000).failing) == list(range(513, 2001))


def test_a_step_whose_backward_is_in_a_closure_is_proven():
    model = nn.Linear(4, 2)
    optimizer = torch.optim.Adam(model.parameters())

    def step(model, x):
        optimizer.step(lambda: model(x).sum().backward())

    report = fxguard.check(model, EXAMPLE, step=step, mode="train")
    assert report.ok and len(report.ran) < 20
