"""Each fault of a length is explained, with its axis and an edit, and its near misses are not."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fxguard
from grids import SIGNAL, checked, image, options, signal
from support import Net, codes

TABLE = {"table": nn.Embedding(16, 4)}
FAULTS = {
    "a skip that is added": (
        lambda net, x: x + F.interpolate(F.avg_pool1d(x, 3, ceil_mode=True), scale_factor=3)[..., : x.shape[2] + 2],
        "FXG312", [n for n in range(2, 25) if n % 3], "multiple of 3",
    ),
    "a lookup of positions": (
        lambda net, x: x + net.table(torch.arange(x.shape[2])).T, "FXG313", range(17, 25), "cut the length to 16",
    ),
    "positions that are summed from a mask": (
        lambda net, x: x.mT + net.table((x[:, 0] < 99).cumsum(1)), "FXG313", range(16, 25), "cut the length to 15",
    ),
    "a slice of a table": (
        lambda net, x: x + net.table.weight[: x.shape[2]].T, "FXG313", range(17, 25), "cut the length to 16",
    ),
    "a pooling window": (lambda net, x: F.max_pool1d(x, 5), "FXG314", range(1, 5), "at least 5"),
    "reflected padding": (lambda net, x: F.pad(x, (3, 3), "reflect"), "FXG314", range(1, 4), "at least 4"),
    "one frame in InstanceNorm": (lambda net, x: F.instance_norm(x[..., ::3]), "FXG315", range(1, 4), "at least 4"),
    "windows": (lambda net, x: x.unflatten(2, (-1, 4)), "FXG317", [n for n in range(1, 25) if n % 4], "multiple of 4"),
    "the deviation of one frame": (lambda net, x: x[..., ::4].std(2), "FXG302", range(1, 5), "pad the length"),
    "the best frames": (lambda net, x: x.topk(6).values, "FXG304", range(1, 6), "min(6"),
}  # fmt: skip


@pytest.mark.many_cases
@pytest.mark.parametrize("name", FAULTS)
def test_a_fault_is_explained(name):
    body, code, lengths, edit = FAULTS[name]
    report = checked(Net(body, **TABLE).eval())
    (finding,) = [finding for finding in report.findings if finding.severity == "error"]
    assert (finding.code, finding.axis, list(finding.sizes)) == (code, "length", list(lengths)), report
    assert edit in finding.suggestion and finding.location.file == __file__ and not report.regions.undecided


def test_a_fault_of_the_batch_is_not_put_down_to_a_length():
    model = Net(lambda net, x: torch.cat([x, x[:2]], 1)).eval()
    assert codes(checked(model)) == ["FXG001"]


def codec(net, x):
    return F.interpolate(F.avg_pool1d(x, 4), scale_factor=4)


@pytest.mark.parametrize("usual", [12, 13])
def test_an_output_that_is_shorter_at_some_lengths_is_a_warning(usual):
    model = Net(codec).eval()
    report = fxguard.check(model, signal(2, usual), dims=SIGNAL, **options(model, axes={"length": range(4, 25)}))
    (finding,) = report.findings
    assert (finding.code, finding.severity, finding.axis) == ("FXG316", "warning", "length") and report.ok
    assert list(finding.sizes) == [n for n in range(4, 25) if n % 4]


@pytest.mark.parametrize(("kept", "warnings"), [(slice(-6, None), 0), (slice(6), 1)], ids=["last", "first"])
def test_a_window_of_the_last_positions_is_meant_to_be_shorter(kept, warnings):
    assert len(checked(Net(lambda net, x: x[:, :, kept]).eval()).findings) == warnings


@pytest.mark.parametrize(
    "body",
    [
        lambda net, x: x.mean(2),  # 4 features, as at a length of 4
        lambda net, x: F.avg_pool1d(x, 2, ceil_mode=True),
        lambda net, x: codec(net, F.pad(x, (0, -x.shape[2] % 4)))[..., : x.shape[2]],
    ],
    ids=["never", "half", "always"],
)
def test_an_output_that_is_never_or_always_as_long_is_not_reported(body):
    assert not checked(Net(body).eval()).findings


def test_a_width_is_not_held_against_the_height():
    report = checked(nn.Conv2d(4, 4, 1).eval(), image, "batch _ height width", axes={"height": 9, "width": 9}, batch=1)
    assert not report.findings


def test_positions_that_are_an_input_meet_the_table_s_end():
    def make(batch, length=12):
        return signal(batch, length), torch.arange(2, length + 2).expand(batch, length)

    model = Net(lambda net, x, positions: x + net.table(positions).mT, **TABLE).eval()
    (finding,) = checked(model, make, (SIGNAL, "batch length")).findings
    assert (finding.code, finding.sizes.first) == ("FXG313", 15)
