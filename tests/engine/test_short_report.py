"""The short text tells each cause once, and hides nothing that limits the verdict."""

import dataclasses

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import fxguard
from fxguard import models_zoo
from fxguard.report.model import Parity, Undecided
from fxguard.sizes import SizeSet
from support import EXAMPLE, Net, norm_net


def flat(text):
    return " ".join(str(text).split())


def three_norms(model, x):
    x = model.a(x)
    x = model.b(x)
    return model.c(x)


def two_squeezes(model, x):
    first = model.fc(x)[:, :1].squeeze()
    second = model.fc(x)[:, :1, None].squeeze()
    return first, second


def two_errors(model, x):
    if len(x) == 2 and model.training:
        return x.sum(5)
    if len(x) == 2:
        return x.view(7)
    return x


def test_one_cause_in_three_places_is_told_once():
    report = fxguard.check(Net(three_norms, **{name: nn.BatchNorm1d(4) for name in "abc"}), EXAMPLE, batch=4)
    assert len(report.findings) == 3 and str(report).count("FXG101") == 1
    assert all(f"{name} (BatchNorm1d)" in flat(report) for name in "abc")
    assert report.render(verbose=True).count("FXG101") == 3


def test_each_place_keeps_its_own_edit():
    report = fxguard.check(Net(two_squeezes), EXAMPLE, batch=4)
    assert str(report).count("FXG201") == 1 and len(report.findings) == 2
    assert all(finding.suggestion in flat(report) for finding in report.findings)


def test_errors_that_no_rule_explains_are_not_taken_for_one():
    assert str(fxguard.check(Net(two_errors), EXAMPLE, batch=4)).count("FXG001") == 2


def test_a_long_set_of_sizes_is_spelt_once():
    entry = models_zoo.load("dcn")
    assert flat(fxguard.check(entry.model, entry.example, batch=200)).count("unless a multiple of 64") == 1


@pytest.mark.parametrize("format", ["text", "markdown"])
def test_details_are_for_verbose_output(format):
    report = fxguard.transform(norm_net(), EXAMPLE, batch=8)[1]
    details = ["node ", "safe_batch_norm(", "Parity", "proven from shapes"]
    assert not [each for each in details if each in flat(report.render(format))]
    assert all(each in flat(report.render(format, verbose=True)) for each in details)
    assert all(each in flat(report.render("html")) for each in details)


@pytest.mark.parametrize(
    ("options", "limit"),
    [
        ({"mode": "eval"}, "training mode"),
        ({"ignore": ["leak"]}, "what only FXG308 would find"),
        ({"target": "cuda", "device": "cpu"}, "on cpu with CUDA's limits predicted"),
        ({"memory": "1MiB"}, "Memory estimate: up to batch"),
    ],
)
def test_what_is_special_about_a_check_is_said(options, limit):
    assert limit in flat(fxguard.check(nn.Linear(4, 2), EXAMPLE, batch=4, **options))


def test_undecided_sizes_have_their_reason_beside_a_failure_too():
    undecided = Undecided.of(SizeSet([3]), "time ran out")
    for model in (nn.Linear(4, 2), norm_net()):
        report = dataclasses.replace(fxguard.check(model, EXAMPLE, batch=4), undecided=undecided)
        assert flat(report).count("Undecided at batch 3: time ran out.") == 1


def test_a_comparison_that_was_skipped_is_said():
    report = fxguard.transform(norm_net(), EXAMPLE, batch=4)[1]
    skipped = Parity(3, "train", "cpu", "the original", note="skipped for want of memory")
    assert "Parity at batch 3 was skipped" in flat(dataclasses.replace(report, parity=(*report.parity, skipped)))


def test_a_healthy_epoch_has_no_note_in_the_short_text():
    report = fxguard.check(nn.Linear(4, 2), DataLoader(TensorDataset(torch.randn(9, 4)), 4))
    assert report.notes and report.notes[0] not in flat(report) and report.notes[0] in flat(report.render(verbose=True))
    assert fxguard.Report.from_json(report.to_json()).render() == report.render()


def test_the_original_is_advised_only_where_nothing_was_repaired():
    def verdict(model):
        return flat(fxguard.transform(model, EXAMPLE, batch=4)[1]).rpartition("Not checked")[2]

    assert "the original will do" in verdict(nn.Linear(4, 2))
    assert "keep the original" in verdict(Net(lambda m, x: x.topk(3, 0).values))
    assert "original" not in verdict(norm_net())
