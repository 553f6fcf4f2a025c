"""How much of a loader is read, and what the verdict says of the rest."""

import tracemalloc

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset, IterableDataset, TensorDataset

import fxguard
from fxguard.core.clock import Clock
from fxguard.core.policy import Policy
from fxguard.core.shortcuts import Shortcut
from fxguard.inputs.loader import data as loaders
from fxguard.inputs.loader.indexed import reading_order
from fxguard.isolate.sandbox import isolated
from fxguard.report import words


def check(dataset, shuffle=True, **options):
    loader = DataLoader(dataset, 8, shuffle=shuffle)
    return fxguard.check(nn.Linear(4, 3), loader, loss=nn.CrossEntropyLoss(), mode="train", **options)


def verdict(report):
    """The text ends with it."""
    assert " ".join(str(report).split()).endswith(words.verdict(report, is_short=True))
    return words.verdict(report, is_short=True)


def table(count, bad=None):
    labels = torch.arange(count) % 3
    if bad is not None:
        labels[bad] = 3
    return TensorDataset(torch.randn(count, 4), labels)


def last_read(count):
    return list(reading_order(range(count), Policy().drawn_samples))[-1]


def test_a_large_table_is_read_whole():
    bad = last_read(52_000)
    report = check(table(52_000, bad))
    assert [finding.sample for finding in report.findings] == [bad] and report.samples_read == 52_000


@pytest.mark.parametrize("read", ["1MiB", 2**20, " 1 mib "])
def test_where_the_budget_ends_first_the_verdict_gives_the_share_and_does_not_say_safe(read):
    report = check(table(400, last_read(400)), read=read)
    assert report.ok and (report.samples_read, report.samples) == (64, 400)
    assert verdict(report) == (
        "No fault was found at any size checked, but only 64 of the loader's 400 samples (16%) were read."
    )
    assert str(fxguard.Report.from_json(report.to_json())) == str(report)
    assert all("(16%) were read" in report.render(format) for format in ("markdown", "html"))


def test_a_repaired_model_is_not_called_safe_either():
    loader, model = DataLoader(table(401), 8), nn.Sequential(nn.Linear(4, 3), nn.BatchNorm1d(3))
    _, report = fxguard.transform(model, loader, loss=nn.CrossEntropyLoss(), mode="train", read="1MiB")
    assert report.ok and verdict(report).startswith("Repaired: no fault is left") and "safe" not in verdict(report)


def test_an_option_reads_everything(use_policy):
    use_policy(read_bytes=2**20)
    dataset = table(400, last_read(400))
    assert check(dataset).ok and not check(dataset, read="all").ok
    assert verdict(check(table(400), read="all")) == "Safe at every size checked."


class Endless(IterableDataset):
    def __iter__(self):
        while True:
            yield torch.randn(4), 1


def test_a_stream_that_was_not_read_to_its_end_is_not_called_safe():
    report = check(Endless(), shuffle=False, read="1MiB")
    assert report.ok and verdict(report).endswith("but only the loader's first 64 samples were read.")


@pytest.mark.parametrize(("dataset", "shuffle"), [(table(400), True), (table(400), False), (Endless(), False)])
def test_samples_that_the_clock_left_unread_are_undecided(use_policy, dataset, shuffle):
    use_policy(reading_time_share=0)
    report = check(dataset, shuffle)
    assert report.undecided == report.checked and "time ran out for reading the data" in report.undecided.reason


def test_a_late_clock_does_not_matter_where_every_sample_was_read(use_policy):
    use_policy(reading_time_share=0)
    assert check(table(64)).ok


@pytest.mark.parametrize("read", ["everything", "1000", 0, -5, True, 1.5])
def test_a_bad_budget_is_refused(read):
    with pytest.raises(fxguard.UsageError, match='read must be "all", or a size'):
        check(table(8), read=read)


class Windows(Dataset):
    def __len__(self):
        return 40_000_003

    def __getitem__(self, index):
        return torch.arange(4.0) + index % 7, 3 if index == len(self) - 1 else index % 3


def test_an_unshuffled_loader_costs_no_memory_for_each_batch(use_policy):
    use_policy(drawn_samples=100)
    tracemalloc.start()
    try:
        report = check(Windows(), shuffle=False, read="1MiB")
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 50 * 2**20 and list(report.failing) == [3] and report.findings[0].sample == 40_000_002


ODD_ROWS = {
    "nan": lambda x, y: (np.full(4, np.nan, np.float32), y),
    "uniform": lambda x, y: (np.zeros(4, np.float32), y),
    "large": lambda x, y: (x * 1e6, y),
    "hidden by an ignore_index": lambda x, y: (x, -1),
    "longer": lambda x, y: (np.ones(5, np.float32), y),
    "double": lambda x, y: (x.astype(np.float64), y),
    "a float label": lambda x, y: (x, 1.0),
    "no label": lambda x, y: (x, None),
    "a third part": lambda x, y: (x, y, 0),
}


@pytest.mark.many_cases
@pytest.mark.parametrize("odd", ODD_ROWS)
def test_reading_in_blocks_picks_the_same_samples(odd):
    random = np.random.default_rng(0)
    rows = [(random.normal(size=4).astype(np.float32), i % 3 if i % 50 else -100) for i in range(300)]
    at = last_read(300)
    rows[at] = ODD_ROWS[odd](*rows[at])

    def picks(shortcuts):
        policy = Policy(samples_before_blocks=32, shortcuts=shortcuts)
        with isolated():
            return loaders.read(DataLoader(rows, 8, shuffle=True), None, policy, Clock(100)).picks

    in_blocks = picks(frozenset(Shortcut))
    assert in_blocks == picks(frozenset()) and any(pick.is_about(at) for pick in in_blocks)
