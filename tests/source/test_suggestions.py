"""A suggestion is made from the user's own line. Where it is a whole edit, that edit mends the model."""

import re

import pytest
import torch

import fxguard
import fxguard.nn
from fxguard import models_zoo
from projects import forward, imported, needs_columns, write

pytestmark = pytest.mark.usefixtures("project")
X = torch.randn(4, 4, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("x.sum(1).topk(3)", "x.sum(1).topk(min(3, x.sum(1).size(-1)))"),
        ("torch.topk(x, k=3, dim=0)", "torch.topk(x, k=min(3, x.size(0)), dim=0)"),
        ("x.std(0)", "x.std(0, correction=0)"),
        ("x.var(0, unbiased=True)", "x.var(0, unbiased=False)"),
        pytest.param("self.fc(x) - x[:, 0]", "self.fc(x).squeeze(-1) - x[:, 0]", marks=needs_columns),
        ("F.mse_loss(x[:, 0], self.fc(x))", "F.mse_loss(x[:, 0], self.fc(x).squeeze(-1))"),
        ("x.view(4, -1)", "x.view(x.size(0), -1)"),
        ("x.reshape((4, 2, 2))", "x.reshape((x.size(0), 2, 2))"),
        ("F.softmax(x, 0)", "F.softmax(x, -1)"),
        ("x.log_softmax(dim=0)", "x.log_softmax(dim=-1)"),
        (
            "F.batch_norm(x, torch.zeros(4), torch.ones(4), training=True)",
            "F.batch_norm(x, torch.zeros(4), torch.ones(4), training=True and x.numel() > x.size(1))",
        ),
    ],
)
def test_the_suggested_edit_mends_the_line(old, new):
    def check(expression):
        return fxguard.check(imported(forward(f"return {expression}")).Net(), X, batch=6, mode="train", device="cpu")

    finding = check(old).findings[0]
    assert re.findall("`(.*?)`", finding.suggestion) == [new] and not finding.changes
    assert check(new).ok


@pytest.mark.many_cases
@pytest.mark.parametrize(
    ("name", "words"),
    [
        (
            "dcn",
            "`torch.cat([DeformConvFunction.apply(part1, part2, self.weight, self.im2col_step) for part1, part2 in",
        ),
        ("discriminator", "multiple of 4 rows, or handle the rows after `maps[: len(maps) // 4 * 4]`"),
        ("lstm_tagger", "`words.new_zeros(1, words.size(0), 6)`"),
        pytest.param(
            "momentum_queue",
            "`self.queue[torch.arange(start, start + len(key)) % len(self.queue)]`",
            marks=needs_columns,
        ),
        ("sentiment", "`nn.LSTM(width, width, batch_first=True)` at"),
        ("unet", "F.interpolate(x, scale_factor=2), size=skip.shape[2:])"),
        ("video_scan", "`torch.cat([Scan.apply(part) for part in tracks.split("),
        ("window_attention", "use a batch of at most 63"),
    ],
)
def test_a_suggestion_has_the_models_own_names_and_numbers(name, words):
    entry = models_zoo.load(name)
    batch = {"dcn": [65], "unet": 1, "video_scan": [64], "window_attention": 70}.get(name, 12)
    report = fxguard.check(entry.model, entry.example, batch=batch, mode="train", device="cpu", **entry.options)
    assert words in report.findings[0].suggestion


@pytest.mark.parametrize("expression", ["x.softmax(0)", "F.log_softmax(x, dim=0)", "x.cumsum(0)"])
def test_no_axis_is_chosen_among_several(expression):
    model = imported(forward(f"return {expression}")).Net()
    finding = fxguard.check(model, torch.randn(4, 3, 5, 5), batch=6, device="cpu").findings[0]
    assert finding.code == "FXG308" and "-1" not in finding.suggestion


FIXED_STATE = """
class Net(nn.Module):
    def forward({parameters}):
        return {result}

    def state(self, device):
        return torch.zeros(4, 3, device=device)

    def state_for(self, width, x):
        return x.new_zeros(4, width)
"""


@pytest.mark.parametrize(
    ("parameters", "result", "before_x", "edits"),
    [
        ("this, x", "torch.cat([x, torch.zeros(4, 3)], 1)", (), ["torch.zeros(x.size(0), 3)"]),
        ("self, x", "torch.cat([x, self.state_for(3, x)], 1)", (), ["x.new_zeros(x.size(0), width)"]),
        ("self, x", "torch.cat([x, self.state(x.device)], 1)", (), []),
        ("self, scale, x", "torch.cat([x, torch.zeros(4, 3)], 1) * scale", (2.0,), []),
    ],
)
def test_a_batch_size_is_taken_only_from_what_holds_the_batch(parameters, result, before_x, edits):
    model = imported(write("net.py", FIXED_STATE.format(parameters=parameters, result=result))).Net()
    (finding,) = fxguard.check(model, (*before_x, X), batch=6, device="cpu").findings
    assert finding.code == "FXG301" and re.findall("`(.*?)`", finding.suggestion) == edits


def test_a_norm_that_a_constructor_takes_as_an_argument_is_to_be_passed_there():
    class Block(torch.nn.Sequential):
        def __init__(self, norm_layer=torch.nn.BatchNorm1d):
            super().__init__(*map(norm_layer, [4]))

    (finding,) = fxguard.check(Block(), X, batch=4, device="cpu").findings
    assert "norm_layer=fxguard.nn.BatchNorm1d" in finding.suggestion
    assert fxguard.check(Block(norm_layer=fxguard.nn.BatchNorm1d), X, batch=4, device="cpu").ok


def test_a_model_with_no_source_gets_the_suggestion_in_words():
    space = {"nn": torch.nn}
    exec("class Net(nn.Module):\n def forward(self, x): return x.sum(1).topk(3)", space)
    (finding,) = fxguard.check(space["Net"](), X, batch=4, device="cpu").findings
    assert finding.suggestion == "write k=min(3, x.size(-1))" and finding.columns is None
