"""A report says what it has shown, by what means, and what it has not looked at."""

import dataclasses
import json
import re
from pathlib import Path

import pytest
import torch
from torch import nn

import fxguard
from support import Net, norm_net

X = torch.randn(4, 4)
STORED = Path(__file__).parent.parent / "stored"


def check(model, example=X, **options):
    return fxguard.check(model, example, **{"device": "cpu", **options})


def counts(report):
    found = re.findall(r"([\d,]+) (run|proven|inferred|undecided)", report.scope)
    return {ground: int(count.replace(",", "")) for count, ground in found}


def reads_its_data(m, x):
    return x if x.sum() > 1e9 else m.fc(x)


def test_it_names_the_modes_the_shapes_and_what_was_left_out():
    model = Net(lambda m, x, ids, scale: m.fc(x).transpose(0, 1) * scale + ids[:, None, None])
    example = torch.randn(7, 3, 4), torch.tensor([2, 0, 1]), torch.ones(4)
    scope = check(model, example, batch_dim=(1, 0, None), batch=9, mode="eval", ignore=["FXG101"]).scope
    assert "batch 1 to 9 in eval mode on cpu, with inputs (7, B, 4), (B,), (4,)" in scope
    left_out = scope.partition("Not checked:")[2]
    assert all(words in left_out for words in ("loss", "other input lengths", "training mode", "CUDA", "FXG101"))
    assert "training" not in check(nn.Linear(4, 4), target="cuda").scope.partition("Not checked:")[2]


def test_each_size_is_counted_once_under_its_ground():
    proven = check(nn.Linear(4, 4), batch=10_000)
    assert counts(proven) == {"run": len(proven.ran), "proven": 10_000 - len(proven.ran), "inferred": 0}
    inferred = check(Net(reads_its_data), batch=10_000)
    assert counts(inferred) == {"run": len(inferred.ran), "proven": 0, "inferred": 10_000 - len(inferred.ran)}
    cut_short = check(Net(reads_its_data), batch=10_000, time_limit=0)
    assert counts(cut_short)["undecided"] == len(cut_short.undecided) and sum(counts(cut_short).values()) == 10_000


def test_the_verdict_says_how_much_of_it_is_inference():
    report = check(Net(reads_its_data), batch=10_000)
    assert str(report).endswith(f"though {len(report.inferred):,} of them only by inference.")
    assert str(check(nn.Linear(4, 4))).endswith("Safe at every size checked.")


def test_a_size_on_replicas_counts_as_run_only_if_each_share_was():
    report = check(nn.Linear(4, 4), batch=4000, replicas=4)
    shares = {n: {len(share) for share in torch.arange(n).chunk(4)} for n in range(1, 4001)}
    assert counts(report)["run"] == sum(sizes <= set(report.ran) for sizes in shares.values())


@pytest.mark.parametrize("form", ["text", "markdown", "json", "sarif", "html"])
def test_every_format_has_it(form):
    report = dataclasses.replace(check(norm_net(), batch=4), scope="Everything", short_scope="Every")
    assert "Every" in report.render(form) and "Everything" in report.render(form, verbose=True)


def test_a_stored_report_without_one_opens_and_claims_no_more():
    text = (STORED / "report-1.json").read_text("utf-8")
    assert "scope" not in json.loads(text)
    report = fxguard.Report.from_json(text)
    assert not report.scope and "Not checked" not in report.render("markdown") and report.findings[0].rows == ()


def test_an_epoch_works_only_if_its_steps_were_run():
    epoch = fxguard.Epoch(1000, 64)
    assert "The forward works at every step" in check(nn.Linear(4, 4), batch=epoch).notes[0]
    (note,) = check(nn.Linear(4, 4, device="meta"), batch=epoch).notes
    assert "Every step" not in note and "Batch 40, 64 was not run" in note


def test_the_backend_names_the_rules_that_it_could_not_run():
    assert "Nothing was checked" in fxguard.backend_report().scope
    torch.compile(Net(lambda m, x: m.fc(x).std(0)), backend="fxguard", options={"backend": "eager"})(X)
    report = fxguard.backend_report()
    ran, _, not_run = report.scope.partition("Not checked:")
    assert "FXG101" in ran and "FXG101" not in not_run and "FXG302" in not_run and "FXG308" in not_run
    assert "Safe" not in str(report)
