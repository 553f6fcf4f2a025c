"""The axes that vary in a loader's data are swept over the range seen, and no further."""

import pytest
import torch
import torch.nn.functional as F
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader

import fxguard
from fxguard.callbacks.guard import Guard, RunWouldFail
from fxguard.engine.loop import Loop
from fxguard.steps.from_options import step_of
from grids import verdict_line
from support import Net

EVAL = {"mode": "eval", "device": "cpu"}


def padded(samples):
    return pad_sequence(samples, batch_first=True).mT


def clips(lengths, collate=padded, **options):
    generator = torch.Generator().manual_seed(0)
    return DataLoader([torch.randn(n, 4, generator=generator) for n in lengths], collate_fn=collate, **options)


def skip(net, x):
    return x + F.interpolate(F.avg_pool1d(x, 2), scale_factor=2)


#: The shortest, the longest and the ordinary ones are even.
ONE_IS_ODD = [4, 6, 8, 8, 10, 13, 14, 16]


def test_a_length_between_the_extremes_is_found():
    report = fxguard.check(Net(skip), clips(ONE_IS_ODD), **EVAL)
    assert verdict_line(report) == "Fails unless length is a multiple of 2." and report.findings[0].code == "FXG312"
    assert report.verdict(batch=1, length=13) == "fails" and report.verdict(batch=1, length=17) == "undecided"


def test_empty_axes_leave_the_lengths_alone():
    report = fxguard.check(Net(skip), clips(ONE_IS_ODD), axes={}, **EVAL)
    assert report.ok and report.regions is None


def test_the_sweep_keeps_the_steps_of_the_data():
    report = fxguard.check(Net(skip), clips([4, 6, 8, 8, 16]), **EVAL)
    assert report.ok and list(report.regions.checked.sizes("length")) == [4, 6, 8, 10, 12, 14, 16]


def test_axes_widen_a_loader_s_own():
    report = fxguard.check(Net(skip), clips([4, 6, 8, 8, 16]), axes={"length": 20}, **EVAL)
    assert [report.verdict(length=n) for n in (2, 19, 20)] == ["works", "fails", "works"]


@pytest.mark.parametrize("shuffle", [False, True])
def test_a_large_batch_is_never_as_short_as_the_shortest_sample(shuffle):
    loader = clips([1, *range(5, 36)], batch_size=16, shuffle=shuffle)
    report = fxguard.check(Net(lambda net, x: x.std(2)), loader, **EVAL)
    assert (
        report.ok
        and report.verdict(batch=16, length=1) == "undecided"
        and report.verdict(batch=16, length=35) == "works"
    )


def test_several_axes_vary_together_only_as_they_do_in_the_data():
    def pairs(samples):
        return padded(samples), padded([sample[::2] for sample in samples])

    model = Net(lambda net, wave, frames: F.avg_pool1d(wave, 2, ceil_mode=True) + frames)
    report = fxguard.check(model, clips(ONE_IS_ODD, pairs), **EVAL)
    assert report.ok and report.verdict(length=13, length2=7) == "works"
    assert report.verdict(length=13, length2=2) == "undecided"


def test_padding_joins_the_lengths_of_several_samples():
    def upright_and_lying(samples):
        height, width = (max(sample.shape[dim] for sample in samples) for dim in (1, 2))
        return torch.stack([F.pad(each, (0, width - each.shape[2], 0, height - each.shape[1])) for each in samples])

    images = [torch.rand(1, *shape) for shape in [(4, 4)] * 20 + [(4, 6), (6, 4)]]
    loader = DataLoader(images, batch_size=2, shuffle=True, collate_fn=upright_and_lying)
    report = fxguard.check(Net(lambda net, x: x.flatten(1) + torch.zeros(30)[: x[0].numel()]), loader, **EVAL)
    assert report.verdict(batch=2, height=6, width=6) == "fails" and report.verdict(height=6, width=4) == "works"


def test_a_length_that_no_sample_has_fails_nothing_by_itself():
    model = Net(lambda net, x: x + torch.zeros(2 ** (int(x.shape[2]) - 1).bit_length()))
    report = fxguard.check(model, clips([8, 16, 32, 32, 64]), **EVAL)
    assert report.ok and [report.verdict(length=n) for n in (16, 24)] == ["works", "undecided"]


def test_every_batch_that_runs_is_one_of_the_loader_s_own_samples():
    def with_a_mark(net, x):
        assert (x[:, 0] == 99).sum() == len(x)
        return x

    samples = [torch.cat([torch.rand(n // 2, 4), torch.full((1, 4), 99.0), torch.rand(n // 2, 4)]) for n in (2, 4, 20)]
    assert fxguard.check(Net(with_a_mark), DataLoader(samples, collate_fn=padded), **EVAL).ok


def test_a_number_that_tells_the_length_is_right_in_each_batch():
    model = Net(lambda net, x, length: skip(net, x.view(len(x), 4, length)))
    report = fxguard.check(model, clips(ONE_IS_ODD, lambda each: (padded(each), max(map(len, each)))), **EVAL)
    assert verdict_line(report) == "Fails when length is 13."


def test_a_loader_that_crops_is_not_swept():
    loader = clips(ONE_IS_ODD, lambda each: padded([sample[: min(map(len, each))] for sample in each]), batch_size=2)
    assert fxguard.check(Net(skip), loader, **EVAL).regions is None


def test_the_longest_sample_and_its_length_are_one_finding():
    model = Net(lambda net, x: x + net.table(torch.arange(x.shape[2])).T, table=torch.nn.Embedding(14, 4))
    (finding,) = fxguard.check(model, clips(ONE_IS_ODD), **EVAL).findings
    assert (finding.code, finding.sample, finding.axis, list(finding.sizes)) == ("FXG313", 7, "length", [15, 16])


def test_a_guard_stops_a_run_that_fails_at_another_length():
    model = Net(skip)
    step = step_of(model, None, lambda net, batch: net.fc(net(batch).mT).sum())
    with pytest.raises(RunWouldFail, match="multiple of 2"):
        Guard(device="cpu").protect(Loop(model, clips(ONE_IS_ODD), step, training=True))


def test_an_axis_that_the_loader_lacks_is_named_beside_its_own():
    with pytest.raises(fxguard.UsageError, match="the axis 'time'.* which are length"):
        fxguard.check(Net(skip), clips(ONE_IS_ODD), axes={"time": 20}, **EVAL)


def test_an_axis_that_was_asked_for_is_never_passed_over():
    loader = clips(ONE_IS_ODD, lambda each: (padded(each), [len(sample) for sample in each]))
    with pytest.raises(fxguard.UsageError, match="another 'length' by themselves"):
        fxguard.check(Net(lambda net, x, lengths: x), loader, axes={"length": 20}, **EVAL)
