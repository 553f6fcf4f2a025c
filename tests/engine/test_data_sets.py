"""A data set is as it was after a check, whatever its `__getitem__` writes, opens or closes."""

import collections
import contextlib
import copy
import multiprocessing
import os
import sqlite3
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset, IterableDataset, Subset, get_worker_info

import fxguard
from fxguard.inputs.loader import child
from support import contents_of, needs_landlock, norm_net, stepping

needs_a_child = pytest.mark.skipif(not child.IS_POSSIBLE, reason="no child is forked here")


@pytest.fixture(params=[pytest.param("child", marks=needs_a_child), "copies"])
def either_way(request, monkeypatch):
    monkeypatch.setattr(child, "IS_POSSIBLE", request.param == "child")


class Rows(Dataset):
    def __init__(self, read, count=9, **parts):
        vars(self).update(parts, read=read, count=count)

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        return self.read(self, index)


def check(dataset, **options):
    report = fxguard.check(norm_net(), DataLoader(dataset, 4, **options), mode="train", device="cpu")
    assert list(report.failing) == [1] and [f.code for f in report.findings] == ["FXG101"], report


def scaled_in_place(data, index):
    row = data.rows[index]
    row /= 255
    assert row.min() == 1, "it has been read twice"
    return torch.as_tensor(row) * torch.arange(4.0) * index


def mapped(folder):
    np.full((9, 4), 255, "float32").tofile(folder / "rows")
    return np.memmap(folder / "rows", "float32", shape=(9, 4))


STORES = {
    "array": lambda _: np.full((9, 4), 255, "float32"),
    "large tensor": lambda _: torch.full((2**21, 4), 255.0),
    "long list": lambda _: [torch.full((4,), 255.0) for _ in range(1100)],
    "shared tensor": lambda _: torch.full((9, 4), 255.0).share_memory_(),
    "shared array": lambda _: np.frombuffer(multiprocessing.RawArray("f", [255] * 36), "float32").reshape(9, 4),
    "mapped file": mapped,
}


@pytest.mark.many_cases
@pytest.mark.parametrize("store", STORES)
def test_a_sample_that_is_changed_in_place_is_read_once_and_stays(store, either_way, tmp_path):
    rows = STORES[store](tmp_path)
    check(Subset(Rows(scaled_in_place, rows=rows), range(9)))
    assert all(row.min() == 255 for row in rows[:9])


class Closing(Rows):
    def __del__(self):
        if self.file:
            self.file.close()


def from_file(data, index):
    data.file = data.file or open(data.path, "rb")  # noqa: SIM115
    data.file.seek(16 * index)
    return torch.frombuffer(bytearray(data.file.read(16)), dtype=torch.float32)


def test_a_file_that_is_opened_on_first_use_stays_closed(either_way, tmp_path):
    torch.randn(9, 4).numpy().tofile(tmp_path / "rows")
    check(data := Closing(from_file, file=None, path=tmp_path / "rows"))
    assert data.file is None


def test_a_file_that_is_open_stays_open_at_its_position(either_way, tmp_path):
    def read_and_close(data, index):
        with data.file or open(data.path, "rb") as data.file:
            row = from_file(data, index)
        data.file = None
        return row

    torch.randn(9, 4).numpy().tofile(tmp_path / "rows")
    with open(tmp_path / "rows", "rb", buffering=0) as file:
        file.seek(4)
        check(Closing(read_and_close, file=file, path=tmp_path / "rows"))
        assert file.tell() == 4


def test_a_cache_on_disk_is_read_back_and_not_kept(either_way, tmp_path):
    def cached(data, index):
        torch.save(torch.randn(4), tmp_path / str(index))
        return torch.load(tmp_path / str(index))

    check(Rows(cached))
    assert not contents_of(tmp_path)


def test_a_cache_in_a_manager_stays_empty(either_way):
    with multiprocessing.get_context("fork").Manager() as manager:
        cache = manager.dict()
        check(Rows(lambda data, index: torch.tensor(data.cache.setdefault(index, [1.0, 2, 3, index])), cache=cache))
        assert not len(cache)


def test_a_data_set_may_use_a_database(either_way, tmp_path):
    script = "pragma journal_mode=wal; create table t (x); insert into t values (2)"
    sqlite3.connect(tmp_path / "db").executescript(script).connection.close()
    before = contents_of(tmp_path)

    def read(data, index):
        with contextlib.closing(sqlite3.connect(tmp_path / "db", isolation_level=None)) as database:
            database.execute("insert into t values (3)")
            return torch.randn(4) * database.execute("select x from t").fetchone()[0]

    check(Rows(read))
    assert contents_of(tmp_path) == before


@needs_a_child
def test_the_child_is_a_worker_to_a_loader_that_has_some():
    def start(number):
        get_worker_info().dataset.scale = 2

    check(Rows(lambda data, _: torch.randn(4) * data.scale + get_worker_info().id), num_workers=2, worker_init_fn=start)


def test_an_archive_of_arrays_is_read(either_way, tmp_path):
    np.savez(tmp_path / "rows", x=np.random.rand(9, 4).astype("float32"))
    with np.load(tmp_path / "rows.npz") as archive:
        check(Rows(lambda data, index: data.archive["x"][index], archive=archive))
        assert archive["x"].shape == (9, 4)


def test_a_stream_and_a_sampler_do_not_shuffle_the_users_data(either_way):
    class Stream(IterableDataset):
        def __iter__(self):
            np.random.shuffle(rows)
            return iter(rows)

    def order():
        np.random.shuffle(data.rows)
        return iter(range(9))

    rows = np.random.rand(9, 4).astype("float32")
    before, data = rows.copy(), Rows(lambda data, index: data.rows[index], rows=rows)
    check(Stream())
    check(data, sampler=type("Sampler", (), {"__iter__": lambda _: order()})())
    assert np.array_equal(rows, before)


def test_samples_that_cannot_leave_a_child_are_read_here():
    class Local(dict):
        pass

    rows = np.full((9, 4), 255, "float32")
    data = Rows(lambda data, index: Local(x=scaled_in_place(data, index)), rows=rows)
    check(data, collate_fn=lambda samples: torch.stack([sample["x"] for sample in samples]))
    assert rows.min() == 255


def test_a_data_set_with_threads_of_its_own_is_read_here():
    with ThreadPoolExecutor(1) as pool:
        pool.submit(int).result()
        check(Rows(lambda data, index: data.pool.submit(torch.randn, 4).result(), pool=pool))


def test_a_sample_that_calls_exit_is_a_finding(either_way):
    data = Rows(lambda data, index: sys.exit("no such image") if index == 5 else torch.randn(4))
    (finding,) = fxguard.check(nn.Linear(4, 2), DataLoader(data, 3)).findings
    assert finding.sample == 5 and "no such image" in finding.error


@needs_a_child
def test_no_child_is_left_and_a_workers_death_is_named():
    check(Rows(lambda data, index: torch.randn(4)))
    dying = Rows(lambda data, index: os.kill(os.getpid(), 9))
    with pytest.raises(fxguard.UsageError, match="kills the process"):
        fxguard.check(nn.Linear(4, 2), DataLoader(dying, 3, num_workers=1))
    with open(f"/proc/self/task/{os.getpid()}/children") as children:
        commands = [open(f"/proc/{pid}/cmdline").read() for pid in children.read().split()]  # noqa: SIM115
    assert all("multiprocessing" in command or "compile_worker" in command for command in commands)


@needs_landlock
def test_the_kernel_refuses_what_a_data_set_writes_in_compiled_code(tmp_path):
    def caching(data, index):
        return torch.from_file(str(tmp_path / "cache"), shared=True, size=4)

    with pytest.raises(fxguard.UsageError, match="lets no compiled code"):
        check(Rows(caching))
    assert not contents_of(tmp_path)


@pytest.mark.parametrize("store", ["array", "large tensor"])
def test_a_step_that_writes_to_its_data_set_writes_to_a_copy(store):
    def reweigh():
        loader.dataset.rows[: len(loader)] *= 2
        loader.dataset.seen.append(1)

    loader = DataLoader(Rows(lambda data, index: torch.randn(4), rows=STORES[store](None), seen=[]), 3)
    report = fxguard.check(nn.Linear(4, 2), loader, step=stepping(reweigh), mode="eval")
    assert not report.failing and loader.dataset.rows.max() == 255 and not loader.dataset.seen, report
    assert "Not isolated" not in str(report)


def as_object_array(samples):
    array = np.empty(len(samples), object)
    array[:] = samples
    return array


CONTAINERS = {
    "list": list,
    "tuple": tuple,
    "deque": lambda samples: collections.deque(samples, maxlen=200),
    "dict": lambda samples: dict(enumerate(samples)),
    "object array": as_object_array,
}


@pytest.mark.parametrize("container", CONTAINERS)
@pytest.mark.parametrize("full", [np.full, torch.full], ids=["arrays", "tensors"])
def test_a_step_that_mines_samples_changes_copies_of_them(container, full):
    def scale(data, index):
        data.samples[index]["pixels"] /= 255
        return data.samples[index]["pixels"]

    def mine():
        assert data[70][0] == 1 and data[70][0] < 1  # each run starts from the real sample, and sees its own write

    samples = [{"pixels": full((4,), 255.0)} for _ in range(100)]
    data = Rows(scale, samples=CONTAINERS[container](samples))
    report = fxguard.check(nn.Linear(4, 2), torch.randn(2, 4), step=stepping(mine), batch=3, mode="eval")
    assert not report.failing and all(sample["pixels"][0] == 255 for sample in samples), report


def test_a_step_finds_what_it_put_in_a_data_set_and_copies_of_the_rest():
    def replay():
        new = {"uses": 0}
        data.samples.insert(0, new)
        for sample in (*data.samples[:3], data.samples.pop(), next(reversed(data.samples)), *data.samples):
            sample["uses"] += 1
        assert data.samples[0] is new and new["uses"] == 2 and type(copy.deepcopy(data.samples)) is list

    data = Rows(None, samples=[{"uses": 0} for _ in range(100)])
    report = fxguard.check(nn.Linear(4, 2), torch.randn(2, 4), step=stepping(replay), batch=3, mode="eval")
    assert not report.failing and data.samples == [{"uses": 0}] * 100, report


def added_in_place(pool, samples):
    alias = pool
    alias += samples
    return pool


@pytest.mark.parametrize(
    ("container", "read"),
    [
        ("dict", lambda samples: dict(samples)[3]),
        ("dict", lambda samples: {**samples}[3]),
        ("dict", lambda samples: (samples | {})[3]),
        ("dict", lambda samples: samples.popitem()[1]),
        ("list", lambda samples: (samples + [])[3]),
        ("list", lambda samples: ([] + samples)[3]),
        ("list", lambda samples: added_in_place([], samples)[3]),
        ("tuple", lambda samples: added_in_place([], samples)[3]),
        ("tuple", lambda samples: (() + samples)[3]),
        ("tuple", lambda samples: (samples * 2)[3]),
    ],
)
def test_a_container_that_a_step_builds_from_a_data_set_holds_copies(container, read):
    def count_a_use():
        read(data.samples)["uses"] += 1

    samples = [{"uses": 0} for _ in range(100)]
    data = Rows(None, samples=CONTAINERS[container](samples))
    report = fxguard.check(nn.Linear(4, 2), torch.randn(2, 4), step=stepping(count_a_use), batch=3, mode="eval")
    assert not report.failing and samples == [{"uses": 0}] * 100, report
