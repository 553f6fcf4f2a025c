"""What `check` finds in a loader itself: in each field and column, in its collate function, and in its own batches."""

import random
from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset, TensorDataset, default_collate

import fxguard
from fxguard.engine.engine import Engine
from support import Net, codes


def check(model, loader, mode="train", **options):
    return fxguard.check(model, loader, device="cpu", mode=mode, **options)


class Columns(nn.ModuleList):
    """Column j has ids below 3 + j, so one that is too large for its own column is no extreme of the table."""

    def __init__(self, count):
        super().__init__(nn.Embedding(3 + column, 2) for column in range(count))

    def forward(self, ids):
        columns = ids.values() if isinstance(ids, dict) else ids.long().unbind(1)
        return sum(table(column) for table, column in zip(self, columns, strict=True))


class Stream(IterableDataset):
    def __init__(self, rows):
        self.rows = rows

    def __iter__(self):
        return iter(self.rows)


FORMS = {
    "a table": lambda ids: ids,
    "floats": lambda ids: ids.float(),
    "arrays": lambda ids: list(ids.numpy()),
    "fields": lambda ids: [{"ids": {f"c{j}": int(id_) for j, id_ in enumerate(row)}} for row in ids[::10]],
    "a stream": lambda ids: Stream(ids[::10]),
}


@pytest.mark.many_cases
@pytest.mark.parametrize("form", FORMS)
def test_each_column_and_field_has_its_extremes_run(form):
    ids = torch.stack([torch.randint(3 + column, (3000,)) for column in range(24)], 1)
    assert check(Columns(24), DataLoader(FORMS[form](ids), 8)).ok
    ids[1770, 17] = 20
    (finding,) = check(Columns(24), DataLoader(FORMS[form](ids), 8)).findings
    assert finding.sample in (1770, 177) and "20" in finding.occasion


@pytest.mark.parametrize(
    "draw",
    [
        lambda: random.choice([4, 8, 12, 14]),
        lambda: 6 if np.random.rand() < 0.01 else 4,
        lambda: 4 + 2 * int(torch.randint(2, ())),
    ],
)
def test_each_draw_of_a_collate_function_is_tried(draw):
    loader = DataLoader(
        torch.randn(32, 4), 8, shuffle=True, collate_fn=lambda rows: torch.stack(rows)[:, :1].repeat(1, draw())
    )
    assert list(check(Net(lambda m, x: m.fc(x.view(len(x), -1, 4))), loader).failing) == [8]
    assert check(Net(lambda m, x: m.fc(x[:, :4])), loader).ok


def by_class(out, y):
    return out[y == 2].mean() + out[y == 0].mean()


@pytest.mark.parametrize("own_batches_cost", [0, 10_000])
def test_the_batches_of_a_fixed_order_are_looked_through(own_batches_cost, monkeypatch):
    monkeypatch.setattr(Engine, "policy", replace(Engine.policy, own_batches_cost=own_batches_cost))
    labels = torch.arange(600) % 3
    loader = DataLoader(TensorDataset(torch.randn(600, 4), labels), 6)
    assert not check(nn.Linear(4, 1), loader, loss=by_class).failing
    labels[420:426] = torch.arange(6) % 2
    finding, *_ = check(nn.Linear(4, 1), loader, loss=by_class).findings
    assert (finding.code, finding.severity) == ("FXG202", "error") and "batch 71 " in finding.occasion


def test_batches_that_are_too_many_leave_such_a_selection_undecided(monkeypatch):
    monkeypatch.setattr(Engine, "policy", replace(Engine.policy, collated_batches=5))
    loader = DataLoader(TensorDataset(torch.randn(600, 4), torch.arange(600) % 3), 6)
    assert "dry-run" in check(nn.Linear(4, 1), loader, loss=by_class).undecided.reason
    assert check(nn.Linear(4, 3), loader, loss=F.cross_entropy).ok


@pytest.mark.parametrize("shuffle", [True, False])
@pytest.mark.parametrize("odd", [(1, 6), (4, 6), (3, 5), (6, 3)])
def test_a_sample_that_cannot_be_stacked_is_named_with_the_shapes(odd, shuffle):
    data = [torch.rand(odd if index == 13 else (3, 6)) for index in range(24)]
    report = check(Net(lambda m, x: m.fc(x.flatten(1)[:, :4])), DataLoader(data, 4, shuffle=shuffle))
    (finding,) = report.findings
    assert finding.sample == 13 and str(odd) in finding.occasion and "(3, 6)" in finding.occasion


def test_samples_that_all_differ_give_a_finding():
    report = check(Net(lambda m, x: m.fc(x[:, :4])), DataLoader([torch.rand(4 + n) for n in range(12)], 4))
    assert list(report.failing) == [4] and report.findings[0].sample is not None


class Prefetcher:
    def __init__(self, loader):
        self.loader = loader

    def __iter__(self):
        return (batch * 2 for batch in self.loader)


class Delegating(Prefetcher):
    def __getattr__(self, name):
        return getattr(self.loader, name)


@pytest.mark.parametrize("wrap", [Prefetcher, Delegating, lambda loader: {"a": loader}])
def test_a_wrapper_is_refused_with_advice(wrap):
    wrapped = wrap(DataLoader(torch.randn(8, 4), 4))
    for example, batch in ((wrapped, None), (torch.randn(4, 4), wrapped)):
        with pytest.raises(fxguard.UsageError, match="DataLoader inside it.*dry-run"):
            check(nn.Linear(4, 4), example, batch=batch)


DATA = torch.randn(179, 4)


@pytest.mark.parametrize(
    ("options", "severity", "words"),
    [
        ({"batch_size": 64, "drop_last": True}, "warning", "leaves out 51 of its 179"),
        ({"batch_size": 256, "drop_last": True}, "error", "no batch"),
        ({"batch_size": 16, "sampler": DistributedSampler(DATA, 8, 0)}, "warning", "counts 5 of its 179"),
    ],
)
def test_an_evaluation_that_misses_or_repeats_samples(options, severity, words):
    report = check(nn.Linear(4, 4), DataLoader(DATA, **options), mode="eval")
    (finding,) = report.findings
    assert (finding.code, finding.severity, report.ok) == ("FXG501", severity, severity == "warning")
    assert words in finding.message and finding.location.file == __file__


def test_training_may_drop_samples_and_evaluation_a_very_few():
    assert not check(nn.Linear(4, 4), DataLoader(DATA, 64, drop_last=True), mode="both").findings
    assert not check(nn.Linear(4, 4), DataLoader(torch.randn(401, 4), 8, drop_last=True), mode="eval").findings


@pytest.mark.parametrize(
    ("collate", "expected"),
    [
        (lambda rows: default_collate(rows).squeeze(), ["FXG502"]),
        (lambda rows: default_collate(rows + rows[: len(rows) % 2]), ["FXG502"]),
        (lambda rows: default_collate(rows * 2), []),
    ],
)
def test_a_collate_function_that_loses_count_at_some_sizes(collate, expected):
    report = check(Net(lambda m, x: m.fc(x.view(-1, 4)).sum()), DataLoader(DATA[:17], 8, collate_fn=collate))
    assert codes(report) == expected and all(list(finding.sizes) == [1] for finding in report.findings)
