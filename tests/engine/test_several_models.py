"""A job may have several models, and each gets its repairs."""

import pytest
import torch
import torch.nn.functional as F
from torch import fx, nn

import fxguard
from fxguard.engine.engine import Engine
from fxguard.engine.loop import Loop
from support import EXAMPLE, Net, norm_net, reloaded, same


def gan():
    critic = Net(lambda self, x: self.head(x).squeeze().softmax(1), head=nn.Linear(2, 3))
    return {"generator": norm_net(), "critic": critic}


def gan_step(models, noise):
    return models["critic"](models["generator"](noise)).square().mean()


def test_each_model_gets_its_findings_and_its_repairs():
    models = gan()
    patched, report = fxguard.transform(models, EXAMPLE, step=gan_step, batch=8)
    assert report.ok and report.model == "Sequential and Net"
    assert [(each.module, each.fixed) for each in report.findings] == [("generator.1", True), ("critic", True)]
    assert type(patched) is dict and all(isinstance(model, fx.GraphModule) for model in patched.values())
    assert gan_step(patched, EXAMPLE[:1]).isfinite()
    same(gan_step(patched, EXAMPLE), gan_step(models, EXAMPLE), exact=True)
    with pytest.raises(ValueError, match="more than 1 value"):
        gan_step(models, EXAMPLE[:1])
    assert reloaded(patched["generator"])(EXAMPLE[:1]).isfinite().all()


@pytest.mark.parametrize("kind", [list, tuple])
def test_models_in_order_come_back_in_order_and_can_be_repaired_in_place(kind):
    def step(models, x):
        first, second = models
        return F.mse_loss(first(x), second(x))

    models = kind([norm_net(), norm_net()])
    patched, report = fxguard.transform(models, EXAMPLE, step=step, batch=8, inplace=True)
    assert report.ok and type(patched) is kind and all(a is b for a, b in zip(patched, models, strict=True))
    assert step(models, EXAMPLE[:1]).isfinite()


def test_a_finding_points_at_the_line_that_builds_its_layer():
    student = nn.Sequential(nn.Linear(4, 2), nn.BatchNorm1d(2))
    (finding,) = fxguard.check({"teacher": nn.Linear(4, 2), "student": student}, EXAMPLE, step=distil, batch=2).findings
    assert finding.location.text().strip().startswith("student = ") and finding.columns


def distil(models, x):
    with torch.no_grad():
        target = models["teacher"](x)
    return F.mse_loss(models["student"](x), target)


def test_a_teacher_in_eval_mode_stays_there():
    report = fxguard.check({"teacher": norm_net().eval(), "student": norm_net()}, EXAMPLE, step=distil, batch=8)
    assert [finding.modules for finding in report.findings] == [("student.1",)]


def test_of_models_that_are_all_in_eval_mode_only_those_with_weights_to_train_are_trained():
    models = {"teacher": norm_net().eval().requires_grad_(False), "student": norm_net().eval()}
    report = fxguard.check(models, EXAMPLE, step=distil, batch=8)
    assert [finding.modules for finding in report.findings] == [("student.1",)]
    assert not any(model.training for model in models.values())


@pytest.mark.slow
def test_a_step_with_an_optimizer_for_each_model_that_names_them_itself():
    generator, critic = gan().values()
    optimizers = [torch.optim.Adam(model.parameters()) for model in (generator, critic)]
    before = [weight.clone() for weight in generator.parameters()]

    def step(_, noise):
        for optimizer in optimizers:
            optimizer.zero_grad()
            critic(generator(noise)).square().mean().backward()
            optimizer.step()

    report = fxguard.transform([generator, critic], EXAMPLE, step=step, batch=64)[1]
    assert report.ok and [finding.fixed for finding in report.findings] == [True, True]
    same(list(generator.parameters()), before, exact=True)


@pytest.mark.parametrize(
    ("models", "options", "words"),
    [
        (gan(), {}, "several models need a step"),
        ({}, {"step": gan_step}, "model is an empty dict"),
        ([norm_net(), nn.Linear], {"step": gan_step}, r"model\[1\] must be a torch.nn.Module, got type"),
        ({"a.b": norm_net()}, {"step": gan_step}, "name must be one that a module can have"),
    ],
)
def test_bad_groups_are_refused_with_the_cause(models, options, words):
    with pytest.raises(fxguard.UsageError, match=words):
        fxguard.check(models, EXAMPLE, **options)


def test_the_loops_of_one_engine_share_its_time_limit():
    engine, loop = Engine({"batch": 300}), Loop(Net(lambda self, x: self.fc(x) * x.sum().item()), EXAMPLE)
    assert engine.check(Loop(nn.Linear(4, 4), EXAMPLE)).ok
    engine.clock.left = 0
    assert "time ran out" in engine.check(loop).undecided.reason
