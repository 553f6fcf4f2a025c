"""Each repair class in a wrong variant: one that computes wrongly, and one that a rule chose wrongly."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fxguard
from fxguard import models_zoo
from fxguard.core import tree
from fxguard.core.policy import Policy
from fxguard.diagnose import claims, rounds
from fxguard.engine.engine import Engine
from fxguard.passes.empty_selection import rule
from fxguard.sweep.kernels.lone_kernel import LoneKernel
from fxguard.verify import parity
from stored_models import TidiedColumns, columns
from support import Net, norm_net, repair_classes

X, SOME = torch.randn(4, 4), torch.tensor([1, 0, 1, 0])
CLASSES = repair_classes()
BY_LENGTH = {"batch": 2, "axes": {"length": 3}, "dims": ("batch length", "batch _")}


class SpeltOut(nn.BatchNorm1d):
    shift_in_eval = 0.0

    def forward(self, x):
        mean, var = self.running_mean, self.running_var
        if self.training:
            mean, var = x.mean(0), x.var(0)
            self.running_mean.lerp_(mean.detach(), 0.1)
            self.running_var.lerp_(var.detach(), 0.1)
        y = (x - mean) / (var + self.eps).sqrt() * self.weight + self.bias
        return y if self.training else y + self.shift_in_eval


def kernel(refuses, compute=lambda x: x * 2):
    class Kernel(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            if refuses(len(x)):
                raise RuntimeError("refused")
            return compute(x)

        @staticmethod
        def backward(ctx, grad):
            return grad * 2

    return Kernel.apply


needs_rows = kernel(lambda n: not n)


def zoo(name, **options):
    entry = models_zoo.load(name)
    return entry.model, entry.example, {**entry.options, **options}


def with_kernel(call, **options):
    return Net(lambda m, x: call(m.fc(x))), X, options


def selecting(body):
    return Net(lambda m, x, k: body(m, m.fc(x), k == 1)), (X, SOME), {}


def limited(body, setting, **parts):
    return Net(body, **parts), X, {"target": "cuda", "settings": setting}


def deformable():
    conv = pytest.importorskip("torchvision.ops").DeformConv2d(2, 2, 3, padding=1)
    options = {"batch": [67], "settings": {"divisor-cliff.split": True}}
    return Net(lambda m, x: m.conv(x, x.repeat(1, 9, 1, 1)), conv=conv), torch.randn(2, 2, 3, 3), options


def rows(count):
    return lambda x, *_: len(x) == count


def shifted(t):
    return t + 0.1 if t.is_floating_point() else t


def reversed_rows(t):
    return t.flip(0)


def wider(t):
    return t.new_zeros(0, t.shape[1] + 1)


# A model that needs the repair, when the wrong variant strays, and how. It strays only where the original is no guide.
CASES = {
    "SafeBatchNorm": (lambda: (norm_net(), X, {}), rows(1), shifted),
    "SafeNormModule": (lambda: (nn.Sequential(nn.Linear(4, 4), SpeltOut(4)), X, {}), rows(1), shifted),
    "SafeGroupNorm": (lambda: (nn.GroupNorm(4, 4), X, {}), rows(1), shifted),
    "SafeFusedNorm": (lambda: zoo("pspnet", batch=2), rows(1), shifted),
    "TailSplit": (lambda: with_kernel(kernel(lambda n: n > 4 and n % 4)), rows(5), shifted),
    "FastTail": (deformable, rows(67), shifted),
    "SplitKernel": (lambda: with_kernel(kernel(lambda n: n > 4)), rows(5), shifted),
    "ScalarsTo1d": (lambda: (Net(lambda m, x: (m.fc(x).mean(), 5)), X, {"replicas": 4}), rows(1), shifted),
    "MaskedAdaptiveSoftmax": (lambda: zoo("language_model"), lambda *_: True, shifted),
    "KeepAxes": (lambda: (Net(lambda m, x: m.fc(x)[..., None].squeeze()), X, {}), rows(1), shifted),
    "KeepAxesInTurn": (
        lambda: (TidiedColumns(), columns(2), BY_LENGTH),
        lambda *xs: xs[0].shape[1] == 1,
        reversed_rows,
    ),
    "CrossAlong": (lambda: zoo("face_normals"), rows(3), torch.neg),
    "EmptyView": (lambda: selecting(lambda m, y, k: y[k].view(int(k.sum()), -1)), rows(0), wider),
    "EmptyMean": (lambda: selecting(lambda m, y, k: y[k].mean()), rows(0), shifted),
    "EmptyLoss": (lambda: selecting(lambda m, y, k: F.l1_loss(y[k], y[k] * 0)), rows(0), shifted),
    "EmptyRatio": (lambda: selecting(lambda m, y, k: y[k].sum() / k.sum()), lambda _, count: count == 0, shifted),
    "EmptyExtreme": (lambda: selecting(lambda m, y, k: y[k] - y[k].amax(0)), rows(0), lambda t: t[None, None]),
    "NoRows": (lambda: selecting(lambda m, y, k: needs_rows(y[k])), rows(0), wider),
    "SplitRows": (
        lambda: limited(lambda m, x: F.pad(m.fc(x)[:, None], (1, 1), "reflect"), {"FXG401.limits": {"reflect-1d": 5}}),
        rows(6),
        shifted,
    ),
    "WideBatchNorm": (
        lambda: limited(
            lambda m, x: m.norm(m.fc(x).view(-1, 2, 2).half()),
            {"FXG403.limits": {"batch-norm-rows": 5}},
            norm=nn.BatchNorm1d(2),
        ),
        rows(6),
        shifted,
    ),
}


def transform(model, example, options):
    return fxguard.transform(model, example, **{"batch": 12, "mode": "train", "device": "cpu", **options})


def repairs(patched):
    return {type(r).__name__ for module in patched.modules() for r in fxguard.emit.patch.repairs_in(module)}


def assert_withdrawn(name, *arguments):
    patched, report = transform(*arguments)
    assert name not in repairs(patched) and any("withdrawn" in f.not_repaired for f in report.findings), report


def test_every_repair_class_has_a_case():
    assert set(CASES) == set(CLASSES)


@pytest.mark.many_cases
@pytest.mark.parametrize("name", CASES)
def test_wrong_arithmetic_is_withdrawn(name, monkeypatch):
    build, strays, spoil = CASES[name]
    patched, report = transform(*build())
    assert name in repairs(patched) and report.ok, report
    right = CLASSES[name].__call__
    verify_truly = parity.verify

    def wrong(self, module, call, /, *args, **kwargs):
        result = right(self, module, call, *args, **kwargs)
        return tree.map_tensors(spoil, result) if strays(*args) else result

    def verify(*args):  # some rules try their repair themselves, and would decline it before parity could
        with monkeypatch.context() as patch:
            patch.setattr(CLASSES[name], "__call__", wrong)
            return verify_truly(*args)

    monkeypatch.setattr(parity, "verify", verify)
    assert_withdrawn(name, *build())


def swapped(roles):
    return replace(roles, mean=roles.var, var=roles.mean)


# The arithmetic stays right. What changes is a setting that the rule gave the repair.
CHOICES = {
    "KeepAxes": lambda r: setattr(r, "kept", {3: (0, 2)}),
    "CrossAlong": lambda r: setattr(r, "skipped", (5,)),
    "EmptyView": lambda r: setattr(r, "length", 7),
    "ScalarsTo1d": lambda r: setattr(r, "kinds", dict.fromkeys(r.kinds, "bool")),
    "SafeFusedNorm": lambda r: setattr(r, "roles", swapped(r.roles)),
    "TailSplit": lambda r: setattr(r, "rows", replace(r.rows, results=(1,))),
}


@pytest.mark.many_cases
@pytest.mark.parametrize("name", CHOICES)
def test_a_wrong_setting_is_withdrawn(name, monkeypatch):
    def misled(*args):
        results = claims.apply_rules(*args)
        for claim in results.claims:
            if type(claim.fault.repair) is CLASSES[name]:
                CHOICES[name](claim.fault.repair)
        return results

    monkeypatch.setattr(rounds, "apply_rules", misled)
    assert_withdrawn(name, *CASES[name][0]())


def test_an_eval_path_that_is_not_the_running_statistics_is_withdrawn():
    layer = SpeltOut(4)
    layer.shift_in_eval = 1.0
    assert_withdrawn("SafeNormModule", nn.Sequential(nn.Linear(4, 4), layer), X, {})


@pytest.mark.parametrize(
    ("name", "refuses"), [("TailSplit", lambda n: n > 4 and n % 4), ("SplitKernel", lambda n: n > 4)]
)
def test_splitting_rows_that_depend_on_each_other_is_withdrawn(name, refuses, monkeypatch):
    monkeypatch.setattr(LoneKernel, "independent", True)
    assert_withdrawn(name, *with_kernel(kernel(refuses, lambda x: x.cumsum(0))))


def test_that_also_where_the_limit_is_too_large_to_run(monkeypatch):
    monkeypatch.setattr(LoneKernel, "independent", True)
    monkeypatch.setattr(Engine, "policy", Policy(parity_bytes=0))
    assert_withdrawn("SplitKernel", *with_kernel(kernel(lambda n: n > 5000, lambda x: x.cumsum(0)), batch=6000))


@pytest.mark.parametrize(
    "body",
    [
        lambda m, y, k: y[k].max().clamp(min=5),
        lambda m, y, k: y[y[k].sum(1).argmax()],
        lambda m, y, k: y[y[k].sum(1).min(0).indices],
    ],
    ids=["under a threshold", "argmax", "indices"],
)
def test_an_extreme_that_reaches_an_output(body, monkeypatch):
    assert not repairs(transform(*selecting(body))[0])
    monkeypatch.setattr(rule, "_has_no_effect", lambda *_: True)
    assert_withdrawn("EmptyExtreme", *selecting(body))


def test_no_rows_for_a_kernel_that_sums_over_rows_is_withdrawn(monkeypatch):
    monkeypatch.setattr(rule, "_keeps_rows", lambda *_: True)
    call = kernel(lambda n: not n, lambda x: x.sum(0))
    model, example, _ = selecting(lambda m, y, k: call(y[k]))
    assert_withdrawn("NoRows", model, example, {"mode": "eval"})


def test_no_rows_for_a_kernel_that_keeps_statistics_is_withdrawn():
    class Tracking(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, top):
            top.lerp_(x.max(), 0.1)
            return x * 2

    model, example, _ = selecting(lambda m, y, k: Tracking.apply(y[k], m.top))
    model.register_buffer("top", torch.ones(()))
    assert_withdrawn("NoRows", model, example, {"mode": "eval"})


def test_a_right_repair_is_kept_though_the_size_before_its_first_was_not_asked_for():
    model, example, options = CASES["WideBatchNorm"][0]()
    patched, report = transform(model, example, {**options, "batch": [2, 90], "mode": "train"})
    assert "WideBatchNorm" in repairs(patched) and report.ok, report
