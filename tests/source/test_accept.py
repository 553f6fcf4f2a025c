"""An accepted finding fails nothing, and hides nothing."""

import pytest
import torch
from torch import nn

import fxguard
from fxguard import Report, UsageError
from projects import forward, imported, write
from support import Net, codes

pytestmark = pytest.mark.usefixtures("project")
X = torch.randn(4, 4, generator=torch.Generator().manual_seed(0))
OPTIONS = {"batch": 8, "device": "cpu"}


def check(*lines, **options):
    return fxguard.check(imported(forward(*lines)).Net(), X, **{**OPTIONS, **options})


def two_heads():
    return Net(lambda m, x: m.head(m.neck(x)), neck=nn.BatchNorm1d(4), head=nn.Sequential(nn.BatchNorm1d(4)))


@pytest.mark.parametrize(
    "comment",
    ["# fxguard: ignore[FXG304]", "#FXGUARD:ignore[ fxg101, top_k ]", "# noqa: E501  # fxguard: ignore[top-k] known"],
)
def test_a_comment_accepts_its_finding(comment):
    report = check(f"return (x @ x.T).topk(3).values.mean(1)  {comment}")
    (finding,) = report.findings
    assert report.ok and not report.failing and list(report.accepted) == [1, 2] and "net.py:12" in finding.accepted
    assert [report.verdict(batch=size) for size in (2, 3)] == ["fails", "works"]
    assert "FXG304 accepted:" in str(report) and "Safe at every size" not in str(report)
    assert Report.from_json(report.to_json()) == report


@pytest.mark.parametrize(
    "lines",
    [
        ["return x.sum(1).topk(3).values  # fxguard: ignore[FXG101]"],
        ["return x.sum(1).topk(3).values  # fxguard: ignore"],
        ["x = x + 1  # fxguard: ignore[FXG304]", "return x.sum(1).topk(3).values"],
    ],
)
def test_a_comment_that_matches_nothing_is_mentioned_and_accepts_nothing(lines):
    report = check(*lines)
    assert list(report.failing) == [1, 2] and "No finding matches the comment at net.py:12" in str(report)


def test_a_string_is_no_comment():
    report = check("return x.sum(1).topk(3).values, '# fxguard: ignore[FXG304]'")
    assert not report.ok and not report.unmatched


def test_a_comment_may_follow_the_closing_bracket():
    assert check("return x.sum(1).topk(", "    3,", ")  # fxguard: ignore[FXG304]").ok


def test_a_comment_of_another_model_is_not_mentioned():
    path = forward("return x")
    path.write_text(path.read_text() + "\n\ndef other(x):\n    return x.topk(3)  # fxguard: ignore[FXG304]\n")
    assert fxguard.check(imported(path).Net(), X, **OPTIONS).unmatched == ()


@pytest.mark.parametrize(
    "call", [fxguard.check, lambda *a, **k: fxguard.transform(*a, **k)[1]], ids=["check", "transform"]
)
@pytest.mark.parametrize(
    ("accepted", "behind"),
    [
        ("top = x.sum(1).topk(3).values  # fxguard: ignore[FXG304]", "FXG302"),
        ("top = x.var(0)  # fxguard: ignore[FXG302]", "FXG302"),
        ("top = self.fc(x).squeeze().softmax(-1)[0]  # fxguard: ignore[FXG201, FXG308]", "FXG302"),
    ],
)
def test_what_lies_behind_an_accepted_finding_is_checked(accepted, behind, call):
    report = call(imported(forward(accepted, "return x.std(0) * top.sum()")).Net(), X, **OPTIONS)
    assert list(report.remaining) == [1] and not report.undecided
    assert [(f.code, f.location.line) for f in report.findings if not f.accepted] == [(behind, 13)]


def test_a_stand_in_is_never_delivered():
    model = imported(forward("return x.sum(1).topk(3).values * 2  # fxguard: ignore[FXG304]")).Net()
    patched, report = fxguard.transform(model, X, **OPTIONS)
    assert report.ok and list(report.accepted) == [1, 2] and not report.findings[0].fixed
    with pytest.raises(RuntimeError, match="out of range"):
        patched(X[:2])


def test_what_cannot_run_behind_an_accepted_finding_is_undecided():
    report = check("pairs = x.view(-1, 2, 4)  # fxguard: ignore[FXG303]", "return pairs.sum(1)")
    assert not report.ok and not report.failing and list(report.undecided) == [1, 3, 5, 7]
    assert "accepted FXG303 at net.py:12" in report.undecided.reason
    assert check("return x.view(-1, 2, 4)  # fxguard: ignore[FXG303]").ok
    assert check("y = x[1]  # fxguard: ignore[FXG001]", "return y, 1 / (len(x) - 1)").undecided


def test_an_acceptance_is_for_its_modules_alone():
    report = fxguard.check(two_heads(), X, accept={"code": "FXG101", "module": "head.*"}, **OPTIONS)
    assert {f.module: bool(f.accepted) for f in report.findings} == {"neck": False, "head.0": True} and not report.ok
    report = fxguard.check(two_heads(), X, accept={"code": "FXG101", "module": "neck"}, **OPTIONS)
    assert list(report.failing) == [1], "the second layer lies behind the accepted one"
    accept = [{"code": "batch-norm", "module": name} for name in ("neck", "head", "tail")]
    report = fxguard.check(two_heads(), X, accept=accept, **OPTIONS)
    assert report.ok and report.unmatched == ("the acceptance of batch-norm in tail",)


def test_an_accepted_finding_is_still_repaired():
    patched, report = fxguard.transform(two_heads(), X, accept="FXG101", **OPTIONS)
    assert report.verdict(batch=1) == "repaired" and not report.accepted and patched(X[:1]).shape == (1, 4)


def test_the_projects_acceptances_count_in_python_too():
    write("pyproject.toml", '[tool.fxguard]\naccept = [{ code = "FXG101", reason = "drop_last" }, "FXG304"]')
    report = fxguard.testing.assert_batch_safe(two_heads(), X, **OPTIONS)
    assert report.findings[0].accepted == "by the configuration (drop_last)" and not report.unmatched
    assert not fxguard.check(two_heads(), X, accept=[], **OPTIONS).ok


def test_another_tools_broken_file_is_left_alone():
    write("pyproject.toml", "[tool.other")
    assert codes(fxguard.check(two_heads(), X, **OPTIONS)) == ["FXG101"]


def test_an_accepted_finding_on_another_axis():
    model = imported(forward("return x.topk(3).values.exp()  # fxguard: ignore[FXG304]")).Net()
    report = fxguard.check(model, X, dims="batch n", axes={"n": 6}, **OPTIONS)
    assert report.ok and [report.verdict(n=n) for n in (2, 3)] == ["fails", "works"]
    assert Report.from_json(report.to_json()) == report and 'class="accepted"' in report.render("html")


def test_advice_on_an_epoch_calls_no_accepted_size_safe():
    report = fxguard.check(two_heads(), X, batch=fxguard.Epoch(13, 4), accept="FXG101", device="cpu")
    assert report.notes[1].endswith("or a batch size of 5 for this data set.")


@pytest.mark.parametrize(
    ("accept", "words"),
    [
        ("FXG999", "unknown rule"),
        ([{"code": "FXG101", "modul": "a"}], "nearest is 'module'"),
        ([{}], "no code"),
        (7, "holds 7"),
    ],
)
def test_a_bad_acceptance_names_its_cause(accept, words):
    with pytest.raises(UsageError, match=words):
        fxguard.check(two_heads(), X, accept=accept)
