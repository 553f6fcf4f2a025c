"""Advice has been tried, or it is not given. These tests follow it, and see that it holds."""

import re
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.utils.data import ConcatDataset, DataLoader, Dataset, Subset

import fxguard
from fxguard import Epoch, models_zoo
from fxguard.inputs.loader.sample_files import files_of
from support import EXAMPLE, Net, norm_net


def advised_sizes(report):
    named = re.search(r"a batch size of (.*?) for", " ".join(report.notes))
    return list(map(int, named[1].split(" or "))) if named else []


def zoo(name):
    entry = models_zoo.load(name)
    return entry.model, entry.example


@pytest.mark.parametrize(
    ("job", "options"),
    [
        (lambda: (norm_net(), EXAMPLE), {"batch": Epoch(33, 1)}),
        (lambda: (norm_net(), EXAMPLE), {"batch": 8}),
        (lambda: zoo("discriminator"), {"batch": Epoch(100, 6, drop_last=True)}),
        (lambda: zoo("discriminator"), {"batch": Epoch(101, 6)}),
        (lambda: zoo("dcn"), {"batch": Epoch(1000, 70, drop_last=True)}),
        (lambda: zoo("lstm_tagger"), {"batch": Epoch(33, 8), "mode": "eval"}),
        (lambda: zoo("feature_extractor"), {"batch": Epoch(9, 3), "replicas": 4, "example_kwargs": {"features": True}}),
    ],
)
def test_drop_last_is_not_advised_where_it_is_set_or_cannot_help(job, options):
    report = fxguard.check(*job(), **options)
    assert report.failing and "drop_last" not in report.to_json().partition('"explanations"')[0]


def test_the_advice_on_an_epoch_holds():
    report = fxguard.check(norm_net(), EXAMPLE, batch=Epoch(33, 8))
    assert "drop_last=True" in str(report) and advised_sizes(report) == [7, 9]
    for epoch in (Epoch(33, 8, drop_last=True), Epoch(33, 7), Epoch(33, 9)):
        assert fxguard.check(norm_net(), EXAMPLE, batch=epoch).ok


@pytest.mark.parametrize(
    "body",
    [
        lambda m, x: x.view(-1, 8).softmax(1).view(-1, 4),
        lambda m, x: m.wide(x.view(-1, 8)).view(len(x), -1),
        lambda m, x: m.norm(x).cumsum(0),
        lambda m, x: x @ x,
    ],
)
def test_no_size_is_advised_at_which_samples_mix(body):
    model = Net(body, wide=nn.Linear(8, 4), norm=nn.BatchNorm1d(4))
    for epoch in (Epoch(36, 7), Epoch(37, 4)):
        report = fxguard.check(model, EXAMPLE, batch=epoch)
        assert report.failing and set(advised_sizes(report)) <= {1} and "drop_last" not in str(report)


def test_samples_that_share_a_row_are_a_warning_and_groups_are_none():
    (packed,) = fxguard.check(Net(lambda m, x: x.view(-1, 8).softmax(1).view(-1, 4)), EXAMPLE, batch=[2, 4]).findings
    assert (packed.code, packed.severity, list(packed.sizes)) == ("FXG303", "warning", [2, 4])
    for body in (lambda m, x: x.view(-1, 2, 4).mean(1), lambda m, x: x.view(-1, 2), lambda m, x: x.view(-1, 4)):
        assert not fxguard.check(Net(body), EXAMPLE, batch=[2, 4]).findings


@pytest.mark.parametrize("batch_size", [16, 300])
def test_a_far_size_is_advised_if_no_near_one_works(batch_size):
    report = fxguard.check(Net(lambda m, x: m.fc(x.view(1, 4))), EXAMPLE[:1], batch=Epoch(1000, batch_size))
    assert advised_sizes(report) == [1]


class Positions(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Parameter(torch.randn(7, 1, 4))

    def forward(self, x):
        return (x + self.table).mean(0)


def recurrent(body):
    return Net(body, rnn=nn.GRU(4, 4))


STEPS = torch.randn(7, 3, 4)
TIME_FIRST = {
    "every step": (recurrent(lambda m, x: m.rnn(x)[0]), STEPS, {}, 1),
    "the last step": (recurrent(lambda m, x: m.fc(m.rnn(x)[0][-1])), STEPS, {}, 1),
    "a state": (recurrent(lambda m, x, state: m.rnn(x, state)), (STEPS, torch.randn(1, 3, 4)), {}, 1),
    "a table": (Positions(), STEPS, {}, 1),
    "a target": (Positions(), (STEPS, torch.tensor([0, 1, 2])), {"loss": F.cross_entropy}, [1, 0]),
}


@pytest.mark.parametrize("name", TIME_FIRST)
def test_a_time_first_model_is_told_so_first(name):
    model, example, options, batch_dim = TIME_FIRST[name]
    report = fxguard.check(model, example, batch=9, **options)
    assert str(report).startswith("The model is healthy if its batch is on axis 1")
    assert f"batch_dim={batch_dim} " in report.other_batch_axis
    assert all(each.suggestion.startswith("if the batch is on axis 0") for each in report.findings if each.suggestion)
    assert not fxguard.check(model, example, batch=9, batch_dim=batch_dim, **options).findings


def test_an_example_function_is_tried_with_time_first():
    report = fxguard.check(Positions(), lambda size: torch.randn(size, 7, 4), batch=9)
    assert "give the inputs that shape" in report.other_batch_axis


@pytest.mark.parametrize(
    ("model", "example", "options"),
    [
        (*zoo("sentiment"), {}),
        (*zoo("lstm_tagger"), {}),
        (nn.Sequential(nn.Linear(4, 4), nn.Softmax(0)), EXAMPLE, {}),
        (Net(lambda m, x: x.sum(1).topk(6).values), torch.randn(6, 4), {}),
        (recurrent(lambda m, x: m.rnn(x)[0]), STEPS, {"batch_dim": 0}),
    ],
)
def test_another_axis_is_not_advised_unless_it_helps(model, example, options):
    report = fxguard.check(model, example, batch=9, **options)
    assert report.failing and "axis 1" not in str(report) and not report.other_batch_axis


class Encoder(nn.Module):
    def encode(self, x):
        return x


@pytest.mark.parametrize("model", [Encoder(), nn.ModuleDict({"a": nn.Linear(4, 2)}), nn.ModuleList([Encoder()])])
def test_a_model_with_no_forward_is_told_so(model):
    with pytest.raises(fxguard.UsageError, match=f"^{type(model).__name__} has no forward: pass step="):
        fxguard.check(model, EXAMPLE)


def test_a_model_that_needs_a_process_group_is_told_what_runs():
    model = Net(lambda m, x: m.fc(x) / dist.get_world_size())
    with pytest.raises(fxguard.UsageError, match=r"needs a process group.* pass batch=Epoch\(.*ranks=N\)"):
        fxguard.check(model, EXAMPLE)
    assert fxguard.check(model, EXAMPLE, batch=Epoch(16, 4, ranks=2)).ok
    with pytest.raises(fxguard.UsageError, match="needs a process group.* check it after init_process_group"):
        fxguard.check(Net(lambda m, x: x.view(dist.get_world_size(), 1000)), EXAMPLE)


class Photos(Dataset):
    def __init__(self, **held):
        vars(self).update(held)

    def __len__(self):
        return 20

    def __getitem__(self, index):
        return torch.ones(4), 7 if index == 13 else index % 2


NAMES = [f"photos/{number}.png" for number in range(20)]


def test_a_bad_sample_is_named_by_its_file():
    data = Subset(Photos(samples=[(name, 0) for name in NAMES]), range(10, 20))
    report = fxguard.check(nn.Linear(4, 2), DataLoader(data, 4), loss=F.cross_entropy)
    assert (report.findings[0].sample, report.findings[0].sample_files) == (3, ("photos/13.png",))
    assert "the sample's file: photos/13.png" in str(report)


@pytest.mark.parametrize(
    ("data", "files"),
    [
        (Photos(paths=list(map(Path, NAMES)), labels=[0] * 20), ("photos/13.png",)),
        (Photos(images=np.array(NAMES), masks=[f"{n}.npy" for n in range(20)]), ("photos/13.png", "13.npy")),
        (Photos(rows=[{"label": 1, "file": name} for name in NAMES]), ("photos/13.png",)),
        (Photos(inner=Photos(files=NAMES)), ("photos/13.png",)),
        (ConcatDataset([Subset(Photos(), range(10)), Photos(files=NAMES)]), ("photos/3.png",)),
        (Photos(texts=["It costs 3.50", "The end."] * 10), ()),
        (Photos(files=NAMES[:10]), ()),
        (Photos(files=NAMES, order=np.arange(20)[::-1]), ()),
    ],
)
def test_a_file_is_named_only_where_it_is_certain(data, files):
    assert files_of(data, 13) == files
