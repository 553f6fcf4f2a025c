"""A loader gives the example, the sizes that it really yields, and the samples most likely to fail."""

import itertools
import logging
import random
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import (
    DataLoader,
    DistributedSampler,
    IterableDataset,
    TensorDataset,
    WeightedRandomSampler,
    get_worker_info,
)

import fxguard
from fxguard.inputs.loader import child
from support import Net, caveats, norm_net

LOSS = nn.CrossEntropyLoss(ignore_index=255)


def check(model, loader, **options):
    return fxguard.check(model, loader, device="cpu", **options)


def labelled(count):
    return TensorDataset(torch.randn(count, 4), torch.arange(count) % 2)


class Keywords(nn.Linear):
    def forward(self, x, scale):
        return super().forward(x) * scale[:, None]


@pytest.mark.parametrize(
    ("model", "samples"),
    [
        (nn.Linear(4, 2), torch.randn(10, 4)),
        (Keywords(4, 2), TensorDataset(torch.randn(10, 4), torch.randn(10))),
        (Keywords(4, 2), [{"x": torch.randn(4), "scale": torch.randn(())} for _ in range(10)]),
        (Net(lambda self, batch: self.fc(batch["x"])), [{"x": torch.randn(4), "name": "a"} for _ in range(10)]),
    ],
    ids=["tensor", "list", "keywords", "mapping whole"],
)
def test_batches_work_as_the_loader_yields_them(model, samples):
    report = check(model, DataLoader(samples, 4))
    assert report.ok and list(report.checked) == [2, 4], report
    assert "Read all 10 of the loader's samples" in report.scope


def test_labels_that_the_model_does_not_take_are_left_out_with_a_note():
    report = check(norm_net(), DataLoader(labelled(9), 4))
    assert list(report.failing) == [1] and any("without its last item" in note for note in report.notes)
    assert "a loss outside the model" in report.scope


def test_a_repair_holds_for_a_whole_epoch():
    loader = DataLoader(labelled(9), 4, shuffle=True)
    patched, report = fxguard.transform(norm_net(), loader, loss=LOSS, device="cpu")
    assert list(report.failing) == [1] and report.ok
    assert all(LOSS(patched(x), y).isfinite() for x, y in loader)


class Reader(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.places = nn.Embedding(50, 4), nn.Embedding(512, 4)

    def forward(self, tokens):
        x = self.words(tokens) + self.places(torch.arange(tokens.shape[1]))
        return F.avg_pool1d(x.transpose(1, 2), 3).mean(2)


def padded(rows):
    return nn.utils.rnn.pad_sequence(rows, batch_first=True)


@pytest.mark.many_cases
@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize(
    ("odd", "words"),
    [(torch.arange(602) % 50, "length 602"), (torch.tensor([1, 50, 2, 3, 4, 5]), "50"), (-torch.arange(6), "-5")],
    ids=["long", "token", "negative"],
)
def test_a_finding_names_the_sample(odd, words, shuffle):
    documents = [torch.randint(50, (5 + n % 20,)) for n in range(200)]
    assert check(Reader(), DataLoader(documents, 8, shuffle, collate_fn=padded), mode="train").ok
    documents[131] = odd
    report = check(Reader(), DataLoader(documents, 8, shuffle, collate_fn=padded), mode="train")
    (finding,) = report.findings
    assert list(report.failing) == [8] and finding.sample == 131 and words in finding.occasion, report
    assert "sample 131" in str(report) and fxguard.Report.from_json(report.to_json()) == report


def test_a_short_sample_fails_only_where_it_can_be_alone():
    documents = [torch.randint(50, (5 + n % 20,)) for n in range(41)]
    documents[7] = documents[7][:2]
    assert check(Reader(), DataLoader(documents, 8, collate_fn=padded)).ok
    report = check(Reader(), DataLoader(documents, 8, shuffle=True, collate_fn=padded))
    assert list(report.failing) == [1] and report.findings[0].sample == 7


@pytest.mark.parametrize(("tile", "shuffle", "failing"), [(8, False, [1]), (3, False, []), (3, True, [1])])
def test_an_unlabelled_tile_fails_where_it_is_alone(tile, shuffle, failing):
    masks = torch.randint(3, (9, 4, 4))
    masks[tile] = 255
    report = check(nn.Conv2d(3, 3, 1), DataLoader(TensorDataset(torch.randn(9, 3, 4, 4), masks), 4, shuffle), loss=LOSS)
    assert list(report.failing) == failing and [f.sample for f in report.findings] == [tile] * len(failing), report


def test_a_label_past_the_last_class_is_found():
    data = labelled(100)
    data.tensors[1][57] = 2
    assert [f.sample for f in check(nn.Linear(4, 2), DataLoader(data, 10), loss=LOSS).findings] == [57]


def test_the_sample_to_blame_need_not_be_the_one_that_its_batch_was_chosen_for():
    data = TensorDataset(torch.rand(40, 4), torch.arange(40) % 2)
    data.tensors[0][20], data.tensors[0][23, 0] = 9 + torch.rand(4), 0.5
    model = Net(lambda self, x: self.fc(x) * 0 / (x[:, :1] - 0.5))
    assert [f.sample for f in check(model, DataLoader(data, 10), loss=LOSS, mode="train").findings] == [23]


def test_a_sample_that_cannot_be_read_is_a_finding():
    class Damaged(TensorDataset):
        def __getitem__(self, index):
            if index == 13:
                raise OSError("truncated file")
            return super().__getitem__(index)

    (finding,) = check(nn.Linear(4, 2), DataLoader(Damaged(torch.randn(20, 4)), 4)).findings
    assert finding.sample == 13 and "truncated file" in finding.error and finding.location.file == __file__


def test_a_sample_of_another_shape_fails_the_collate_function():
    samples = [torch.randn(3, 4) for _ in range(20)]
    samples[11] = torch.randn(5, 4)
    (finding,) = check(nn.Linear(4, 2), DataLoader(samples, 4)).findings
    assert finding.sample == 11 and finding.message == "The loader raises"


ODD = {
    "None": None,
    "no label": {"x": torch.randn(2, 4), "y": None},
    "no key": {"x": torch.randn(2, 4)},
    "transposed": {"x": torch.randn(4, 2), "y": 0},
    "double": {"x": torch.randn(2, 4).double(), "y": 0},
}


@pytest.mark.many_cases
@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize("odd", ODD)
def test_a_sample_that_is_made_up_unlike_the_others_is_found(odd, shuffle):
    samples = [{"x": torch.randn(2, 4), "y": n % 2} for n in range(64)]
    samples[43] = ODD[odd]
    report = check(nn.Linear(4, 2), DataLoader(samples, 8, shuffle), step=lambda m, b: LOSS(m(b["x"]).mean(1), b["y"]))
    assert [finding.sample for finding in report.findings] == [43], report


def test_a_bad_label_does_not_hide_behind_the_ignored_one():
    masks = torch.randint(3, (64, 6))
    masks[:, 0], masks[43, 3] = 255, 3
    loader = DataLoader(TensorDataset(torch.randn(64, 2, 6), masks), 8, shuffle=True)
    assert [finding.sample for finding in check(nn.Conv1d(2, 3, 1), loader, loss=LOSS).findings] == [43]


def test_the_longest_text_is_found_before_it_is_tokenised():
    def step(model, texts):
        return model(padded([torch.tensor([ord(letter) % 50 for letter in text]) for text in texts])).sum()

    texts = ["word " * (200 if n == 43 else 2 + n % 5) for n in range(64)]
    assert [finding.sample for finding in check(Reader(), DataLoader(texts, 8, True), step=step).findings] == [43]


def test_every_sample_that_a_weighted_sampler_can_draw_is_read():
    data, weights = labelled(100), torch.ones(100)
    data.tensors[1][[5, 6]], weights[5], weights[6] = torch.tensor([9, 2]), 0, 1e-4
    loader = DataLoader(data, 8, sampler=WeightedRandomSampler(weights, 16))
    assert [finding.sample for finding in check(nn.Linear(4, 2), loader, loss=LOSS).findings] == [6]


@pytest.mark.many_cases
@pytest.mark.parametrize(("count", "every", "failing"), [(640, 2, []), (643, 2, [3]), (640, 20, [64])])
def test_a_batch_of_one_class_counts_only_where_chance_makes_one(count, every, failing):
    def ranking(output, labels):
        return (output[:, 0] * labels).sum() / labels.sum()

    labels = (torch.arange(count) % every == 2 % every).long()
    loader = DataLoader(TensorDataset(torch.randn(count, 4), labels), 64, shuffle=True)
    assert list(check(nn.Linear(4, 1), loader, loss=ranking, mode="train").failing) == failing


def test_a_collate_function_and_a_transform_are_left_as_they_were():
    class Noisy:
        def __init__(self):
            self.generator = torch.Generator().manual_seed(0)

        def __call__(self, rows):
            return torch.stack([row.add_(torch.rand((), generator=self.generator)) for row in rows])

    class Transformed(TensorDataset):
        def __getitem__(self, index):
            self.transform([torch.zeros(1)])
            return self.tensors[0][index]

    data, collate = Transformed(torch.zeros(10, 4)), Noisy()
    data.transform = Noisy()
    assert check(nn.Linear(4, 2), DataLoader(data, 4, collate_fn=collate)).ok and not data.tensors[0].any()
    for used in (collate, data.transform):
        assert torch.equal(used.generator.get_state(), Noisy().generator.get_state())


def test_reading_is_bounded_and_shows_progress(monkeypatch):
    monkeypatch.setattr(child, "_TOLD_EVERY", 0)
    lines, logger = [], logging.getLogger("fxguard.progress")
    monkeypatch.setattr(logger, "debug", lambda text, *values, **_: lines.append(text % values))
    report = check(nn.Linear(4, 2), DataLoader(torch.randn(5000, 4), 8), read="4000KiB")
    assert "Read 250 of the loader's 5,000 samples" in report.scope and "read 200 of 5000 samples" in lines


class Stream(IterableDataset):
    def __init__(self, count):
        self.count = count

    def __iter__(self):
        worker = get_worker_info()
        numbers = range(self.count) if self.count else itertools.count()
        return (torch.randn(4) for n in numbers if worker is None or n % worker.num_workers == worker.id)


class Budgeted:
    """A batch sampler whose sizes are random."""

    def __init__(self):
        self.random = random.Random(1)

    def __iter__(self):
        return (list(range(self.random.randint(2, 6))) for _ in range(10))


class Miscounting:
    def __len__(self):
        return 16

    def __iter__(self):
        return iter(range(17))


ROWS = torch.randn(34, 4)
LOADERS = {
    "stream": lambda: DataLoader(Stream(34), 8),
    "workers": lambda: DataLoader(Stream(34), 8, num_workers=2, multiprocessing_context="fork"),
    "dropping": lambda: DataLoader(ROWS, 8, drop_last=True),
    "rank": lambda: DataLoader(ROWS, 8, sampler=DistributedSampler(ROWS, 4, 1)),
    "miscounted": lambda: DataLoader(ROWS, 8, sampler=Miscounting()),
    "listed": lambda: DataLoader(ROWS, batch_sampler=[[0, 1, 2], [3], [4, 5]]),
    "random": lambda: DataLoader(ROWS, batch_sampler=Budgeted()),
    "seeded": lambda: DataLoader(ROWS, 8, shuffle=True, generator=torch.Generator().manual_seed(0)),
}


@pytest.mark.many_cases
@pytest.mark.parametrize("name", LOADERS)
def test_the_sizes_are_those_that_the_loader_yields_and_it_is_left_as_it_was(name):
    def epochs(loader):
        torch.manual_seed(1)
        return [batch for _ in range(1 if name == "workers" else 5) for batch in loader]

    loader, untouched = LOADERS[name](), epochs(LOADERS[name]())
    sizes = {len(batch) for batch in untouched}
    report = check(norm_net(), loader, mode="train")
    assert set(report.checked) == sizes and set(report.failing) == sizes & {1}
    assert set(fxguard.check(nn.Linear(4, 2), ROWS[:4], batch=loader, mode="eval").checked) == sizes
    torch.testing.assert_close(epochs(loader), untouched, rtol=0, atol=0)


def test_an_endless_stream_may_end_in_any_size():
    report = check(nn.Linear(4, 2), DataLoader(Stream(None), 8), read="1600KiB")
    assert list(report.checked) == list(range(1, 9)) and "not read to its end" in caveats(report)[0]
    assert "the loader's first 104 samples" in report.scope


def test_a_one_shot_sampler_is_refused_and_not_used_up():
    loader = DataLoader(ROWS, batch_sampler=([n, n + 1] for n in range(5)))
    with pytest.raises(fxguard.UsageError, match="cannot be known: its sampler can be read only once"):
        check(nn.Linear(4, 2), loader)
    assert len(list(loader)) == 5


def test_what_a_stream_draws_on_is_not_used_up():
    class Chained(IterableDataset):
        def __init__(self, *sources):
            self.sources = {"train": sources}

        def __iter__(self):
            return itertools.chain(*self.sources["train"])

    copyable, one_shot = DataLoader(Chained(iter(list(ROWS))), 8), DataLoader(Chained(row for row in ROWS), 8)
    assert list(check(nn.Linear(4, 2), copyable).checked) == [2, 8]
    with pytest.raises(fxguard.UsageError, match="can be read only once"):
        check(nn.Linear(4, 2), one_shot)
    assert len(list(copyable)) == len(list(one_shot)) == 5


def test_a_step_that_draws_on_another_loader_is_refused():
    other = iter(DataLoader(ROWS, 8))
    with pytest.raises(fxguard.UsageError, match="iterator of another loader"):
        check(nn.Linear(4, 2), DataLoader(ROWS, 8), step=lambda model, batch: model(next(other)).sum())
    assert len(list(other)) == 5


@pytest.mark.parametrize(
    ("loader", "options", "words"),
    [
        (DataLoader([], 4), {}, "the loader is empty"),
        (DataLoader(ROWS[:3], 4, drop_last=True), {}, "drop_last=True drops its 3 samples"),
        (DataLoader(ROWS, None), {}, "does not batch its samples"),
        (DataLoader([{"x": ROWS[0], "y": 0}], 1), {"loss": LOSS}, "is a mapping: pass step"),
        (DataLoader(ROWS, 4), {"batch_dim": 1}, "batch_dim does not apply to a loader"),
        (DataLoader(torch.randn(8, 3), 4), {}, "rejects the loader's batch.*Pass loss, or step"),
    ],
)
def test_a_bad_loader_names_its_cause(loader, options, words):
    with pytest.raises(fxguard.UsageError, match=words):
        check(nn.Linear(4, 2), loader, **options)


def test_a_stream_that_breaks_off_gives_no_sizes():
    class Broken(IterableDataset):
        def __iter__(self):
            yield from ROWS[:16]
            raise OSError("shard 2 is missing")

    with pytest.raises(fxguard.UsageError, match="after 16 samples: OSError: shard 2 is missing"):
        check(nn.Linear(4, 2), ROWS[:4], batch=DataLoader(Broken(), 8))


def test_batches_are_drawn_from_a_loader_that_one_rank_shares_out():
    def ranking(output, labels):
        return (output[:, 0] * labels).sum() / labels.sum()

    loader = DataLoader(labelled(640), 64)
    loader.slice_fn, loader.state = None, SimpleNamespace(num_processes=2)  # as accelerate's dispatcher has
    report = check(nn.Linear(4, 1), loader, loss=ranking, mode="train")
    assert 3 in report.failing and 64 not in report.failing and not report.undecided


class WholeBatches(torch.utils.data.Dataset):
    """Its `__getitems__` gives a batch, which torch hands to the collate function as it is."""

    def __init__(self, wrap):
        self.wrap, self.x, self.y = wrap, torch.randn(65, 4), torch.zeros(65, dtype=torch.long)

    def __len__(self):
        return 65

    def __getitems__(self, indices):
        return self.wrap(self.x[indices], self.y[indices])


class InIncreasingOrder(WholeBatches):
    def __getitems__(self, indices):
        if indices != sorted(set(indices)):  # as h5py
            raise TypeError("Indexing elements must be in increasing order")
        return super().__getitems__(indices)


WHOLE_BATCHES = {
    "a pair": (lambda x, y: (x, y), lambda batch: batch),
    "a list of two columns": (lambda x, y: [x, y], lambda batch: batch),
    "a list of one": (lambda x, y: [(x, y)], lambda batch: batch[0]),
    "a mapping": (lambda x, y: {"x": x, "y": y}, lambda batch: (batch["x"], batch["y"])),
    "a list of samples": (lambda x, y: list(zip(x, y, strict=True)), None),
}


@pytest.mark.many_cases
@pytest.mark.parametrize("name", WHOLE_BATCHES)
@pytest.mark.parametrize("kind", [WholeBatches, InIncreasingOrder])
def test_a_data_set_that_fetches_whole_batches_is_read_as_torch_reads_it(name, kind):
    wrap, collate = WHOLE_BATCHES[name]
    loader = DataLoader(data := kind(wrap), 16, collate_fn=collate)
    assert list(fxguard.check(norm_net(), loader, loss=nn.CrossEntropyLoss(), device="cpu").failing) == [1]
    data.y[40] = 9
    report = fxguard.check(nn.Linear(4, 2), loader, loss=nn.CrossEntropyLoss(), device="cpu")
    assert [finding.sample for finding in report.findings] == [40], report


@pytest.mark.many_cases
@pytest.mark.parametrize(("share", "size"), [(0.33, 32), (0.8, 32), (0.33, 4)])
@pytest.mark.parametrize("shuffle", [True, False])
@pytest.mark.parametrize("seed", range(3))
def test_a_loader_full_of_bad_labels_has_a_finding_and_is_not_refused(share, size, shuffle, seed):
    labels = 1 + (torch.rand(70, generator=torch.Generator().manual_seed(seed)) < share).long()
    loader = DataLoader(TensorDataset(torch.randn(70, 4), labels), size, shuffle, drop_last=True)
    report = fxguard.check(norm_net(), loader, loss=nn.CrossEntropyLoss(), device="cpu", mode="train")
    assert list(report.failing) == [size] and all("out of bounds" in f.error for f in report.findings), report
