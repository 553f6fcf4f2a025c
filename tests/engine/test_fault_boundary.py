"""An error in a rule, in a repair or in fxguard itself is never the model's failure, and never leaves a size safe."""

import sys

import pytest
import torch
from torch import nn

import fxguard
from fxguard.core import private
from fxguard.errors import PatchError
from fxguard.isolate import copier
from fxguard.passes.batch_norm.repairs import SafeBatchNorm
from fxguard.record import finite, locate, recorder, step, symbolic
from fxguard.rules import Case, Fault, Repair, Rule, Site
from fxguard.sweep.kernels import lone_kernel
from fxguard.verify import closeness
from support import Net, codes, norm_net

X = torch.randn(4, 4)


def rule_that(find):
    return type("Broken", (Rule,), {"code": "ACME9", "name": "broken", "find": lambda self, study: find(study)})


def bug(*args, **kwargs):
    raise IndexError("a bug")


def warning(study, **fields):
    fields = {"site": Site(""), "location": study.location(), "sizes": study.sizes, "message": "Odd", **fields}
    return Fault(**fields, warning=True)


def part_way(study):
    yield warning(study)
    bug()


RULES = {
    "raises": (bug, "IndexError: a bug"),
    "raises part-way": (part_way, "IndexError: a bug"),
    "exits": (lambda study: sys.exit(2), "SystemExit"),
    "returns nothing": (lambda study: None, "TypeError"),
    "yields no fault": (lambda study: ["a fault"], "no Fault"),
    "gives no site": (lambda study: [warning(study, site="net")], "str as its site"),
    "gives no sizes": (lambda study: [warning(study, sizes=3)], "TypeError"),
    "gives a class as its repair": (lambda study: [warning(study, repair=Repair)], "type as its repair"),
    "explains no failure": (lambda study: [warning(study, explains=[None])], "no Failure"),
    "makes up evidence": (lambda study: [warning(study, evidence="hearsay")], "hearsay"),
    "tries a repair nowhere": (lambda study: study.trial(Case(2), [(Site("", None), Repair())]), "PatchError"),
}


@pytest.mark.many_cases
@pytest.mark.parametrize("name", RULES)
def test_a_broken_rule_is_named_and_the_others_still_speak(name):
    find, words = RULES[name]
    for verb in (fxguard.check, lambda *args, **options: fxguard.transform(*args, **options)[1]):
        report = verb(norm_net(), X, batch=4, rules=[rule_that(find)])
        assert codes(report) == (["ACME9", "FXG101"] if find is part_way else ["FXG101"])
        assert list(report.failing) == [1] and report.undecided == report.checked - report.remaining
        assert "ACME9" in report.undecided.reason and words in report.undecided.reason and not report.ok


def test_it_is_named_also_where_every_size_fails():
    assert "ACME9" in str(fxguard.check(norm_net(), X, batch=[1], rules=[rule_that(bug)]))


def test_a_rule_that_raises_only_before_the_repair_still_decides_nothing():
    rule = rule_that(lambda study: bug() if study.failures else [])
    _, report = fxguard.transform(norm_net(), X, batch=4, rules=[rule])
    assert not report.remaining and report.undecided == report.checked


def test_ctrl_c_in_a_rule_passes():
    def interrupted(study):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        fxguard.check(norm_net(), X, batch=4, rules=[rule_that(interrupted)])


class Double(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.view(len(x), -1) * 2

    @staticmethod
    def backward(ctx, grad):
        return grad * 2


def plain(m, x):
    return Double.apply(m.fc(x))


def catching(m, x):
    try:
        return plain(m, x)
    except Exception as error:
        raise ValueError("the model's own words") from error


def swallowing(m, x):
    try:
        return plain(m, x)
    except BaseException:
        return x


PARTS = {
    "recorder, before a call": (recorder, "_autocast_type"),
    "recorder, after a call": (recorder.Recorder, "_end"),
    "recorder, on the inputs": (recorder.Recorder, "_register"),
    "recorder, as it starts": (private, "watching_functions"),
    "profiler": (recorder, "extension_name"),
    "locator": (locate.Locator, "place"),
    "symbolic invoker": (symbolic.Invoker, "__call__"),
    "fake tensors": (private.Fakes, "like"),
    "copier": (copier.Copier, "_module"),
    "backward": (step, "cotangent"),
    "search for NaN": (finite, "non_finite"),
    "kernel's arguments": (lone_kernel.LoneKernel, "arguments"),
}


@pytest.mark.parametrize("body", [plain, catching, swallowing])
@pytest.mark.parametrize("part", PARTS)
def test_a_bug_of_ours_is_called_ours(part, body, monkeypatch):
    monkeypatch.setattr(*PARTS[part], bug)
    report = fxguard.check(Net(body), X, batch=4)
    assert not report.findings and not report.failing and report.undecided == report.checked
    assert "fxguard's own error (IndexError: a bug)" in report.undecided.reason


def test_also_in_a_run_that_a_rule_asks_for(monkeypatch):
    def find(study):
        monkeypatch.setattr(recorder, "_autocast_type", bug)
        study.run(Case(99))
        return []

    report = fxguard.check(nn.Linear(4, 4), X, batch=4, mode="eval", rules=[rule_that(find)])
    assert report.undecided == report.checked and "a run for ACME9 ended in fxguard's own" in report.undecided.reason


def test_so_is_a_repair_that_turns_out_not_to_fit():
    class Misfit(Repair):
        def __call__(self, module, call, /, *args):
            raise PatchError("the code has changed")

    rule = rule_that(lambda study: [study.trial(Case(2), [(Site(""), Misfit())])])
    assert "own error (PatchError" in fxguard.check(nn.Linear(4, 4), X, batch=4, rules=[rule]).undecided.reason


def test_a_bug_in_parity_lets_no_repair_through(monkeypatch):
    monkeypatch.setattr(closeness, "error", bug)
    patched, report = fxguard.transform(norm_net(), X, batch=4)
    assert list(report.remaining) == [1] and "fxguard's own error" in report.findings[0].not_repaired
    assert list(report.undecided) == [2, 3, 4]
    with pytest.raises(ValueError, match="more than 1 value"):
        patched(X[:1])


@pytest.mark.parametrize("broken_at", [1, 4, 37])
@pytest.mark.parametrize("mistake", [bug, lambda x: x.view(5, 7, 11)], ids=["in Python", "in a call of its own"])
def test_a_repair_that_raises_is_withdrawn_and_is_not_the_models_failure(broken_at, mistake, monkeypatch):
    right = SafeBatchNorm.__call__

    def __call__(self, module, call, x, *args):
        return mistake(x) if x.shape[0] == broken_at else right(self, module, call, x, *args)

    monkeypatch.setattr(SafeBatchNorm, "__call__", __call__)
    _, report = fxguard.transform(norm_net(), X, batch=40, mode="train")
    (finding,) = report.findings
    assert finding.code == "FXG101" and "withdrawn" in finding.not_repaired and list(report.remaining) == [1]
    assert codes(fxguard.check(norm_net(), X, batch=40, mode="train")) == ["FXG101"]


@pytest.mark.parametrize("refusal", [ValueError, RuntimeError])
def test_the_models_own_error_that_passes_through_a_repair_is_still_the_models(refusal, monkeypatch):
    right = torch.batch_norm

    def batch_norm(x, *args):
        if x.shape[0] == 3:
            raise refusal("not three")
        return right(x, *args)

    monkeypatch.setattr(torch, "batch_norm", batch_norm)
    _, report = fxguard.transform(norm_net(), X, batch=4, mode="train")
    found = {finding.code: (list(finding.sizes), finding.fixed) for finding in report.findings}
    assert found == {
        "FXG101": ([1], True),
        "FXG001": ([3], False),
    }
