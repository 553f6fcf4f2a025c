"""`axes` and `dims`: their forms, their errors, and inputs that stay valid at other lengths."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fxguard
from fxguard.inputs.axis_layout import AxisSpan
from fxguard.inputs.resize import Resizer
from grids import SIGNAL, image, signal
from support import Net

SMALL = {"batch": 2, "axes": {"length": range(1, 9)}, "mode": "eval", "device": "cpu"}
CONV = nn.Conv1d(4, 4, 3)


def too_short(report):
    return list(report.regions.failing.sizes("length"))


@pytest.mark.parametrize(
    ("example", "changes", "words"),
    [
        (signal(2), {"dims": "batch _ time"}, "'time', which is neither 'batch' nor in axes"),
        (signal(2), {"dims": "batch length"}, r"'batch length' for input 0, whose shape is \(2, 4, 12\)"),
        (signal(2), {"dims": "batch length length"}, "dimension 1 of input 0 is 4 and dimension 2 of input 0 is 12"),
        (signal(2), {"dims": "batch _ _"}, "no input has the axis 'length'"),
        (signal(2), {"dims": "length _ _"}, "does not say where the batch of input 0 is"),
        (signal(2), {}, "no input is known to have the axis 'length'"),
        (signal(2), {"dims": [SIGNAL, SIGNAL]}, "2 patterns for 1 inputs"),
        (signal(2), {"dims": {"mask": SIGNAL}}, r"dims names \['mask'\]"),
        (signal(2), {"dims": "... batch ..."}, "'...' twice"),
        (signal(2), {"dims": 3}, "dims must be a string"),
        (signal(2), {"dims": SIGNAL, "batch_dim": 0}, "cannot go with batch_dim"),
        (signal(2), {"axes": range(9)}, "axes must map names to sizes"),
        (signal(2), {"axes": {"batch": 4}}, "pass those sizes as batch="),
        (signal(2), {"axes": {"my axis": 4}}, "'my axis' cannot name an axis"),
        (signal(2), {"axes": {"length": range(9)}}, r"each size in axes\['length'\] must be positive"),
        (signal(2), {"axes": {"length": []}}, r"axes\['length'\]=\[\] is empty"),
        (signal(2), {"axes": {"length": "1-9"}}, r"axes\['length'\] must be a number"),
        (signal(2), {"axes": {"length": 10**6}, "batch": 100}, "100,000,000 points .* limit of 16,777,216"),
        (signal(2), {"axes": {"length": 10**6}, "batch": None}, "256 of batch by 1,000,000 of length"),
        ((signal(2), torch.ones(2, 12)), {"dims": SIGNAL}, r"input 1, whose shape is \(2, 12\)"),
        (lambda batch, length: signal(batch), {}, "no input has the axis 'length'"),
        (lambda batch, length: signal(batch, length)[:, :, [3]], {}, "failed for batch size 2, length=1"),
    ],
)
def test_bad_input_gets_an_error_that_names_it(example, changes, words):
    with pytest.raises(fxguard.UsageError, match=words):
        fxguard.check(CONV, example, **{**SMALL, **changes})


@pytest.mark.parametrize(
    ("example", "dims"),
    [
        (signal(2), "batch ... length"),
        (signal(2), "... length"),
        (signal(2), ["batch, _, length"]),
        ({"input": signal(2)}, {"input": SIGNAL}),
        (lambda batch: signal(batch), SIGNAL),
        (lambda batch, length: signal(batch, length), None),
        (lambda batch, **lengths: signal(batch, lengths["length"]), SIGNAL),
    ],
)
def test_each_form_gives_the_same_result(example, dims):
    assert too_short(fxguard.check(CONV, example, dims=dims, **SMALL)) == [1, 2]


def test_dims_says_where_the_batch_is():
    model = Net(lambda net, x: CONV(x.permute(1, 2, 0)))
    report = fxguard.check(model, signal(2).permute(2, 0, 1), dims="length batch _", **SMALL)
    assert too_short(report) == [1, 2] and "(length, B, 4)" in report.scope


def test_a_function_is_tried_at_lengths_until_the_model_takes_one():
    model = nn.Sequential(nn.Flatten(), nn.Linear(4 * 32, 1))
    report = fxguard.check(model, lambda batch, length: signal(batch, length), **{**SMALL, "axes": {"length": 70}})
    assert [n for n in range(1, 71) if report.verdict(length=n) == "works"] == [32]


def test_a_loss_and_a_step_take_a_pattern_for_each_item():
    batch, dims = (signal(2), torch.randint(4, (2, 12))), (SIGNAL, "batch length")
    model = nn.Conv1d(4, 4, 3, padding=1, padding_mode="reflect")
    by_loss = fxguard.check(model, batch, loss=F.cross_entropy, dims=dims, **SMALL)
    by_step = fxguard.check(model, batch, step=lambda net, xy: F.cross_entropy(net(xy[0]), xy[1]), dims=dims, **SMALL)
    assert too_short(by_loss) == too_short(by_step) == [1]


def test_one_pattern_passes_over_a_target():
    model = nn.Sequential(CONV, nn.AdaptiveAvgPool1d(1), nn.Flatten())
    report = fxguard.check(model, (signal(2), torch.tensor([0, 3])), loss=F.cross_entropy, dims=SIGNAL, **SMALL)
    assert too_short(report) == [1, 2]


def test_a_list_of_samples_is_resized_item_by_item():
    model = Net(lambda net, images: torch.stack([F.max_pool2d(each, 3).mean() for each in images]))
    report = fxguard.check(model, list(image(2)), dims="_ length length", **SMALL)
    assert too_short(report) == [1, 2]


def test_the_other_ways_in_take_axes():
    with pytest.raises(AssertionError, match="when length is at most 2"):
        fxguard.testing.assert_batch_safe(CONV, signal(2), dims=SIGNAL, **SMALL)
    model, options = nn.Sequential(nn.BatchNorm1d(4)), {**SMALL, "mode": "train", "dims": SIGNAL}
    assert fxguard.compile(model, signal(2), backend="eager", **options)(signal(1, 1)).isfinite().all()
    result = fxguard.as_pass("batch-norm", signal(2), **options)(torch.fx.symbolic_trace(model))
    assert result.modified and result.graph_module(signal(1, 1)).isfinite().all()


def at_length(length, *tensors, following):
    spans = {(0, position): {1: AxisSpan("length")} for position in following}
    return Resizer((tensors, {}), spans).resized((tensors, {}), spans, {"length": length})[0]


@pytest.mark.parametrize("length", [1, 2, 5, 40])
@pytest.mark.parametrize("side", ["right", "left"])
def test_tokens_masks_labels_and_lengths_stay_valid(length, side):
    lengths = torch.tensor([12, 3, 7])
    mask = (torch.arange(12) < lengths[:, None]).long()
    tokens = (torch.arange(36).view(3, 12) % 9 + 1) * mask
    labels = tokens.masked_fill(torch.arange(12) != 1, -100)
    given = [each.flip(1) if side == "left" else each for each in (tokens, mask, labels)]
    positions, answers = torch.arange(12).expand(3, 12), torch.tensor([0, 11, 4])
    made = at_length(length, *given, positions, lengths, answers, following=range(4))
    tokens, mask, labels, positions, lengths, answers = made
    assert tokens.shape == (3, length) and torch.equal(tokens > 0, mask > 0) and mask.any(1).all()
    assert (labels >= 0).any(1).all() and labels.max() <= 9
    assert torch.equal(positions[2], torch.arange(length))
    assert lengths.max() == length and lengths.min() >= 1 and 0 <= answers.min() <= answers.max() < length


def test_repeated_values_differ_and_keep_their_range():
    x = torch.rand(2, 3, generator=torch.Generator().manual_seed(0))
    (longer,) = at_length(30, x, following=[0])
    assert (longer[:, 1:] != longer[:, :-1]).all() and x.min() <= longer.min() <= longer.max() <= x.max()


def test_positions_are_counted_again_from_their_own_start():
    tokens, positions = torch.randint(3, 9, (2, 6)), torch.tensor([[2, 3, 4, 1, 1, 1], [2, 3, 4, 5, 6, 7]])
    assert at_length(9, tokens, positions, following=[0, 1])[1].tolist() == [list(range(2, 11))] * 2


def test_tokens_that_happen_to_count_stay_in_the_vocabulary():
    assert at_length(30, torch.arange(6).expand(2, 6), torch.ones(2, 6), following=[0, 1])[0].max() == 5


@pytest.mark.parametrize("length", [3, 4, 7, 30])
def test_each_row_keeps_its_one_end_mark(length):
    tokens = torch.tensor([[5, 5, 2, 0, 0, 0, 0, 0], [6, 7, 7, 6, 7, 6, 7, 2]])
    assert (at_length(length, tokens, following=[0])[0] == 2).sum(1).tolist() == [1, 1]


@pytest.mark.parametrize("lengths", [torch.tensor([[3], [6]]), torch.tensor([3.0, 6.0])], ids=["a column", "floats"])
def test_the_rows_lengths_are_scaled_in_any_form(lengths):
    assert torch.equal(at_length(12, torch.rand(2, 6), lengths, following=[0])[1], 2 * lengths)


def test_each_tensor_of_lengths_follows_its_own_axis():
    inputs = (torch.rand(2, 9), torch.rand(2, 6), torch.tensor([9, 3]), torch.tensor([6, 3])), {}
    spans = {(0, 0): {1: AxisSpan("source")}, (0, 1): {1: AxisSpan("target")}}
    made = Resizer(inputs, spans).resized(inputs, spans, {"source": 6, "target": 12})[0]
    assert made[2].tolist() == [6, 2] and made[3].tolist() == [12, 6]


def test_a_target_is_never_taken_for_lengths():
    model = nn.Sequential(nn.AdaptiveAvgPool1d(1), nn.Flatten())
    batch = (signal(2, 3), torch.tensor([1, 3]))
    assert fxguard.check(model, batch, loss=F.cross_entropy, dims=SIGNAL, **SMALL).ok


def test_the_place_of_each_row_s_last_frame_stays_within_it():
    model = Net(lambda net, x, last: x[torch.arange(len(x)), :, last])
    assert fxguard.check(model, (signal(2, 8), torch.tensor([7, 5])), dims=SIGNAL, **SMALL).ok


def test_an_unexplained_failure_of_resized_numbers_says_who_made_them():
    model = Net(lambda net, x, frames: F.avg_pool1d(x, 2).unbind(2)[int(frames.max()) - 1])
    report = fxguard.check(model, (signal(2, 8), torch.tensor([4, 2])), dims=SIGNAL, **SMALL)
    assert not report.ok and "the example's, resized" in report.notes[-1]
