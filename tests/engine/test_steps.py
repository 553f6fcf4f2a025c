"""`loss` and `step`: every rule applies inside them, and only the model is repaired."""

import copy
import inspect

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fxguard
from fxguard.testing import assert_batch_safe
from support import Net, codes, norm_net

X, Y, LABELS = torch.randn(4, 4), torch.randn(4), torch.tensor([0, 1, 0, 1])


def check(model, example=(X, Y), **options):
    return fxguard.check(model, example, **{"batch": 8, "device": "cpu", **options})


def transform(model, example=(X, Y), **options):
    return fxguard.transform(model, example, **{"batch": 8, "device": "cpu", **options})


def line_of(function, text):
    lines, first = inspect.getsourcelines(function)
    return first + next(at for at, line in enumerate(lines) if text in line)


def squeezing_loss(output, target):
    return F.binary_cross_entropy_with_logits(output.squeeze(), target.sigmoid())


def as_step(loss):
    return lambda model, batch: loss(model(*batch[:-1]), batch[-1])


@pytest.mark.parametrize("options", [{"loss": squeezing_loss}, {"step": as_step(squeezing_loss)}], ids=min)
def test_a_fault_in_a_free_function_is_reported_and_remains(options):
    patched, report = transform(nn.Linear(4, 1), **options)
    (finding,) = report.findings
    assert finding.rule == "squeeze" and finding.location.line == line_of(squeezing_loss, "squeeze()")
    assert not finding.fixed and "outside the model" in finding.not_repaired and "squeeze(" in finding.suggestion
    assert list(report.failing) == list(report.remaining) == [1] and not report.ok
    with pytest.raises(ValueError, match="size"):
        squeezing_loss(patched(X[:1]), Y[:1])


def test_the_models_fault_is_repaired_beside_one_in_the_loss():
    model = nn.Sequential(nn.Linear(4, 3), nn.BatchNorm1d(3), nn.Linear(3, 1))
    patched, report = transform(model, loss=squeezing_loss)
    assert {f.rule: f.fixed for f in report.findings} == {"batch-norm": True, "squeeze": False}
    assert list(report.remaining) == [1] and report.parity_holds and patched(X[:1]).shape == (1, 1)


class Scorer(nn.Linear):
    def loss(self, output, target):
        return squeezing_loss(output, target)

    def training_step(self, batch):
        return self.loss(self(batch[0]), batch[1])


@pytest.mark.many_cases
@pytest.mark.parametrize("inplace", [False, True])
@pytest.mark.parametrize("how", ["bound loss", "unbound step", "lambda"])
def test_a_fault_in_a_method_of_the_model_is_repaired(how, inplace):
    model = Scorer(4, 1)
    options = {
        "bound loss": {"loss": model.loss},
        "unbound step": {"step": Scorer.training_step},
        "lambda": {"step": lambda model, batch: model.training_step(batch)},
    }[how]
    want = F.binary_cross_entropy_with_logits(model(X[:1])[:, 0], Y[:1].sigmoid())
    patched, report = transform(model, inplace=inplace, **options)
    assert list(report.failing) == [1] and report.ok, report
    assert torch.equal(patched.training_step((X[:1], Y[:1])), want)


def test_backward_runs_from_the_real_loss():
    def spread(output, target):
        return (output - output.mean(0)).square().sum().sqrt()  # zero for one row, where a root has no gradient

    assert check(nn.Linear(4, 2), X).ok
    report = check(nn.Linear(4, 2), loss=spread)
    assert list(report.failing) == [1] and "gradient" in report.findings[0].error
    assert "through the loss" in report.scope and "a loss outside" not in report.scope


def test_a_step_may_run_its_own_backward_and_optimizer():
    model = norm_net()
    optimizer, before = torch.optim.Adam(model.parameters()), copy.deepcopy(model.state_dict())

    def step(model, batch):
        F.cross_entropy(model(batch[0]), batch[1]).backward()
        optimizer.step()

    assert list(check(model, (X, LABELS), step=step, mode="train").failing) == [1]
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert not optimizer.state and all(weight.grad is None for weight in model.parameters())


def test_gradients_that_a_scaler_expects_to_overflow_are_no_fault():
    model, scaler = nn.Linear(4, 1), torch.amp.GradScaler("cpu", init_scale=2.0**24)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)

    def step(model, batch):
        with torch.autocast("cpu", torch.float16):
            loss = F.mse_loss(model(batch[0])[:, 0], batch[1])
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()

    assert check(model, step=step, mode="train").ok
    step(model, (X, Y))
    assert not model.weight.grad.isfinite().all()


def test_the_memory_estimate_includes_the_loss():
    def wide(output, target):
        return output.repeat(1, 1000).tanh().mean()

    alone, with_loss = (
        check(nn.Linear(4, 4), example, memory="64MiB", mode="train", **options).memory.largest_batch
        for example, options in ((X, {}), ((X, Y), {"loss": wide}))
    )
    assert 0 < 100 * with_loss < alone


def test_a_loaders_batches_follow_the_model_to_the_gpu(gpu):
    loader = torch.utils.data.DataLoader(list(zip(X, LABELS, strict=True)), 3)
    _, report = fxguard.transform(norm_net().to(gpu), loader, loss=nn.CrossEntropyLoss())
    assert list(report.failing) == [1] and report.ok and report.device == str(gpu), report


def test_what_a_step_keeps_is_left_as_it_was():
    seen, teacher = [], norm_net()
    before = copy.deepcopy(teacher.state_dict())

    def step(model, batch):
        seen.append(len(batch))
        return F.mse_loss(model(batch), teacher(batch))

    report = check(nn.Linear(4, 2), X, step=step)
    assert seen == [] and list(report.failing) == [1] and report.findings[0].module_type == "BatchNorm1d"
    torch.testing.assert_close(teacher.state_dict(), before, rtol=0, atol=0)


def test_a_step_is_given_a_mapping_whole():
    def step(model, batch):
        return F.cross_entropy(model(batch["x"]), batch["y"])

    assert list(check(norm_net(), {"x": X, "y": LABELS}, step=step).failing) == [1]


def test_only_the_model_sees_the_chunks_of_replicas():
    def spread_loss(output, target):
        return F.cross_entropy(output, target) + output.std(0).sum()

    report = check(norm_net(), (X, LABELS), loss=spread_loss, replicas=2, batch=range(2, 9))
    assert list(report.failing) == [2, 3] and codes(report) == ["FXG101"] and report.replicas == 2


def test_the_other_entry_points_take_a_loss():
    with pytest.raises(AssertionError, match="squeeze"):
        assert_batch_safe(nn.Linear(4, 1), (X, Y), loss=squeezing_loss, batch=4)
    compiled = fxguard.compile(nn.Linear(4, 1), (X, Y), loss=squeezing_loss, batch=4, backend="eager")
    assert list(compiled.fxguard_report.remaining) == [1]


def test_a_lazy_model_stays_lazy():
    model = nn.Sequential(nn.LazyLinear(2), nn.BatchNorm1d(2))
    assert list(check(model, (X, LABELS), loss=nn.CrossEntropyLoss()).failing) == [1]
    assert model[0].has_uninitialized_params()


def test_a_contrastive_loss_is_nan_for_an_anchor_with_no_partner():
    def contrastive(output, labels, least=0):
        z, itself = F.normalize(output), torch.eye(len(output), dtype=torch.bool)
        partners = ((labels[:, None] == labels) & ~itself).float()
        terms = ((z @ z.T).masked_fill(itself, -1e4).log_softmax(1) * partners).sum(1)
        return -(terms / partners.sum(1).clamp(min=least)).mean()

    report = check(nn.Linear(4, 3), (X, LABELS), loss=contrastive)
    assert 3 in report.failing and report.findings[0].location.line == line_of(contrastive, "terms /")
    assert check(nn.Linear(4, 3), (X, LABELS), loss=lambda *given: contrastive(*given, least=1)).ok


@pytest.mark.parametrize(
    ("example", "options", "words"),
    [
        ((X, Y), {"loss": lambda out, y: out.sum().item()}, "the loss returns a float.*without .item"),
        ((X, Y), {"loss": lambda out, y: None, "mode": "eval"}, "the loss returns None"),
        ((X, Y), {"step": lambda model, batch: None}, "the step returns None"),
        ((X, Y), {"loss": F.mse_loss, "step": as_step(F.mse_loss)}, "pass only step"),
        ({"input": X, "y": Y}, {"loss": F.mse_loss}, "is a mapping: pass step"),
        (X, {"loss": F.mse_loss}, r"pass \(inputs, target\)"),
        ((X, Y), {"loss": nn.MSELoss}, r"pass an instance, MSELoss\(\)"),
        ((X, Y), {"step": lambda batch: 0}, r"called with \(model, batch\)"),
        ((X, Y), {}, "if its last item is a target, pass loss"),
    ],
)
def test_bad_input_names_its_cause(example, options, words):
    with pytest.raises(fxguard.UsageError, match=words):
        check(nn.Linear(4, 1), example, **options)


def test_the_batch_that_crashed_serves_as_the_example():
    assert list(check(norm_net(), X[:1]).failing) == [1]
    pairs = Net(lambda self, x: self.fc(x).view(-1, 2, 4).flatten(0, 1))
    assert list(check(pairs, X[:3]).failing) == [1, 3, 5, 7]


def test_the_other_mode_is_advised_only_where_it_runs():
    def only_in_eval(self, x):
        assert not self.training
        return x

    with pytest.raises(fxguard.UsageError, match='pass mode="eval"'):
        check(Net(only_in_eval), X)
    with pytest.raises(fxguard.UsageError, match="Pass an example") as refusal:
        check(nn.Linear(3, 3), X)
    assert "mode=" not in str(refusal.value)


def test_parity_takes_a_single_row_after_a_full_batch(monkeypatch):
    def stray_rows(report):
        return [entry for entry in report.parity if entry.note == "after a batch of 4"]

    (entry,) = stray_rows(transform(norm_net(), X)[1])
    assert entry.size == 1 and entry.ok and entry.gradients
    monkeypatch.setattr("fxguard.passes.batch_norm.stray.gate", lambda x, age, gradient: x)
    assert "withdrawn" in transform(norm_net(), X)[1].findings[0].not_repaired


def spread(x):
    return x.detach().std(0).mean()


WITH_A_FIGURE = {
    "pair": lambda model, x: (model(x).sum(), spread(x)),
    "mapping": lambda model, x: {"total_loss": model(x).sum(), "spread": model(x).std(0).mean()},
    "number": lambda model, x: (model(x).sum(), float(spread(x))),
}


@pytest.mark.parametrize("name", WITH_A_FIGURE)
def test_a_figure_beside_the_loss_may_be_nan(name):
    report = fxguard.check(nn.Linear(4, 2), torch.randn(4, 4), step=WITH_A_FIGURE[name], batch=3)
    assert report.ok and not report.findings, report
    _, report = fxguard.transform(norm_net(), torch.randn(4, 4), step=WITH_A_FIGURE[name], batch=3)
    assert report.ok and [finding.code for finding in report.findings] == ["FXG101"], report


def test_a_second_loss_may_not_be_nan():
    report = fxguard.check(
        nn.Linear(4, 2), torch.randn(4, 4), step=lambda m, x: (m(x).sum(), m(x).std(0).sum()), batch=3
    )
    assert list(report.failing) == [1]


def test_a_step_that_calls_the_model_by_its_own_name_keeps_its_repair():
    model = norm_net()
    _, report = fxguard.transform(model, torch.randn(4, 4), step=lambda _, x: model(x).square().mean(), batch=4)
    assert report.ok and [finding.fixed for finding in report.findings] == [True]
