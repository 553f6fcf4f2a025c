"""The axes that vary in a loader's data are swept over the range seen, and no further."""

import pytest
import torch
import torch.nn.functional as F
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader

import fxguard
from fxguard.callbacks.guard import Guard, RunWouldFail, Task
from fxguard.diagnose.job import Length
from fxguard.run.steps import step_of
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


@pytest.mark.parametrize(
    "collate",
    [
        lambda samples: (padded(samples), max(map(len, samples))),
        lambda samples: (padded([sample[: min(map(len, samples))] for sample in samples]), 0),
    ],
    ids=["a number tells the length", "it crops"],
)
def test_batches_that_cannot_be_resized_faithfully_are_not_swept(collate):
    model = Net(lambda net, x, length: x.view(len(x), 4, length or -1))
    report = fxguard.check(model, clips(ONE_IS_ODD, collate, batch_size=2), **EVAL)
    assert report.ok and report.regions is None


def test_the_longest_sample_and_its_length_are_one_finding():
    model = Net(lambda net, x: x + net.table(torch.arange(x.shape[2])).T, table=torch.nn.Embedding(14, 4))
    (finding,) = fxguard.check(model, clips(ONE_IS_ODD), **EVAL).findings
    assert (finding.code, finding.sample, finding.axis, list(finding.sizes)) == ("FXG313", 7, "length", [15, 16])


def test_a_guard_stops_a_run_that_fails_at_another_length():
    model = Net(skip)
    step = step_of(model, None, lambda net, batch: net.fc(net(batch).mT).sum())
    with pytest.raises(RunWouldFail, match="multiple of 2"):
        Guard(device="cpu").protect(model, Task("training", clips(ONE_IS_ODD), step, True, Length()))
