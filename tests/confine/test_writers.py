"""What a step writes can be read back in its run, and reaches none of the user's files."""

import bz2
import contextlib
import csv
import gc
import gzip
import io
import os
import pickle
import queue
import sys
import tempfile
import threading
import zipfile
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.pool import ThreadPool
from os import remove
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn, save
from torch.distributed import checkpoint

import fxguard
from fxguard.confine import overlay
from fxguard.isolate import channels
from support import contents_of, norm_net, stepping

X = torch.randn(4, 4)


def with_torch(path):
    torch.save({"x": torch.ones(2)}, path)
    assert torch.load(path, mmap=True)["x"].shape == (2,)


def by_an_imported_name(path):
    save([1], f=str(path))
    assert torch.load(path) == [1]
    remove(path)
    assert not path.exists()


def with_numpy(path):
    np.arange(3.0).tofile(path)
    np.save(path.with_name("more.npy"), np.fromfile(path))
    assert np.load(path.with_name("more.npy")).sum() == 3
    np.savetxt(path, [7])
    assert np.loadtxt(path) == 7


def atomically(path):
    with tempfile.NamedTemporaryFile(dir=path.parent, delete=False) as file:
        pickle.dump("new", file)
    path.rename(path.with_suffix(".old"))
    os.replace(file.name, path)
    assert pickle.loads(path.read_bytes()) == "new" and path.with_suffix(".old").read_bytes() == b"last week"


def from_the_temporary_folder(path):
    with tempfile.TemporaryDirectory() as folder, tempfile.NamedTemporaryFile(dir=path.parent):
        Path(folder, "new").write_text("new")
        os.replace(Path(folder, "new"), path)
    assert path.read_text() == "new"


def in_a_new_folder(path):
    (path.parent / "epoch").mkdir()  # which would raise if an earlier run's were still there
    with bz2.open(path.parent / "epoch" / "a", "wt") as file, zipfile.ZipFile(path, "w") as archive:
        file.write("new")
        archive.writestr("a", "new")
    assert sorted(os.listdir(path.parent)) == ["best.pt", "epoch"]


def in_a_thread(path):
    thread = threading.Thread(target=torch.save, args=("new", path))
    thread.start()
    thread.join()
    assert torch.load(path) == "new"


POOL = ThreadPoolExecutor(1)


def in_a_pool(path):
    POOL.submit(path.write_text, "new").result()
    assert path.read_text() == "new"


def in_a_new_pool(path):
    with ThreadPool(2) as pool:
        pool.map(path.write_text, ["new"])
    assert path.read_text() == "new"


def as_a_distributed_checkpoint(path):
    writer = checkpoint.FileSystemWriter(path.parent / "shards", thread_count=2)
    checkpoint.save({"x": torch.ones(2), "y": torch.ones(3)}, storage_writer=writer)


def with_safetensors(path):
    library = pytest.importorskip("safetensors.torch")
    library.save_file({"x": torch.ones(2)}, path)
    assert library.load_file(path)["x"].sum() == 2


def with_h5py(path):
    h5py = pytest.importorskip("h5py")
    for mode in ("w", "a"):
        with h5py.File(path, mode) as file:
            file[mode] = [1]
    with h5py.File(path) as file:
        assert sorted(file) == ["a", "w"]


def beside_an_archive(path, archives=[]):  # noqa: B006
    np.savez(path.with_suffix(".npz"), x=[1])
    archives[:] = [np.load(path.with_suffix(".npz"))]
    assert archives[0]["x"] == [1]


WRITERS = [
    with_torch, by_an_imported_name, with_numpy, atomically, from_the_temporary_folder, in_a_new_folder, in_a_thread,
    in_a_pool, in_a_new_pool, as_a_distributed_checkpoint, beside_an_archive,
    *(pytest.param(write, marks=pytest.mark.libraries) for write in (with_safetensors, with_h5py)),
]  # fmt: skip


@pytest.mark.many_cases
@pytest.mark.parametrize("write", WRITERS)
def test_a_step_reads_back_what_it_writes_and_the_file_stays(write, tmp_path):
    (path := tmp_path / "best.pt").write_bytes(b"last week")
    _, report = fxguard.transform(norm_net(), X, step=stepping(lambda: write(path)), batch=3, mode="train")
    assert report.ok and list(report.failing) == [1], report
    assert contents_of(tmp_path) == {"best.pt": b"last week"}


def test_a_pools_thread_serves_the_user_afterwards(tmp_path):
    with ThreadPoolExecutor(1) as pool:
        fxguard.check(nn.Linear(4, 2), X, step=stepping(lambda: pool.submit(int).result()), batch=2)
        pool.submit((tmp_path / "real").write_text, "real").result()
    assert contents_of(tmp_path) == {"real": b"real"}


def test_a_thread_that_outlives_the_check_stays_confined(tmp_path):
    may_write, threads = threading.Event(), set(threading.enumerate())

    def save_later():
        threading.Thread(target=lambda: may_write.wait(60) and torch.save(1, tmp_path / "late"), daemon=True).start()

    fxguard.check(nn.Linear(4, 2), X, step=stepping(save_later), batch=2, mode="eval")
    late = set(threading.enumerate()) - threads
    may_write.set()
    for thread in late:
        thread.join()
    assert late and not contents_of(tmp_path) and type(open) is type(len)


def test_an_example_function_is_confined_too(tmp_path):
    def example(size):
        torch.save(torch.randn(size, 4), tmp_path / "example.pt")
        return torch.load(tmp_path / "example.pt")

    assert fxguard.check(nn.Linear(4, 2), example, batch=3).ok and not contents_of(tmp_path)


OPEN_FILES = {
    "text": (lambda path: open(path, "a"), lambda file: lambda: print("row", file=file, flush=True)),  # noqa: SIM115
    "a method": (lambda path: open(path, "w"), lambda file: (lambda write: lambda: write("row" * 9000))(file.write)),  # noqa: SIM115
    "csv": (lambda path: open(path, "w"), lambda file: (lambda rows: lambda: rows.writerow([1]))(csv.writer(file))),  # noqa: SIM115
    "numpy": (lambda path: open(path, "wb"), lambda file: lambda: np.save(file, np.ones(3))),  # noqa: SIM115
    "torch": (lambda path: open(path, "wb"), lambda file: lambda: torch.save(1, file)),  # noqa: SIM115
    "rewound": (lambda path: open(path, "w+"), lambda file: lambda: (file.truncate(0), file.seek(0), file.write("x"))),  # noqa: SIM115
    "descriptor": (lambda path: open(path, "wb", 0), lambda file: (lambda n: lambda: os.write(n, b"x"))(file.fileno())),  # noqa: SIM115
    "gzip": (lambda path: gzip.GzipFile(path, "wb", mtime=0), lambda file: lambda: file.write(b"row")),
}


@pytest.mark.parametrize("name", OPEN_FILES)
def test_a_file_that_is_open_already_gets_only_the_users_writes(name, tmp_path):
    def written(is_checked):
        opener, writer = OPEN_FILES[name]
        with opener(tmp_path / "rows") as file:
            write = writer(file)
            write()
            if is_checked:
                assert fxguard.check(nn.Linear(4, 2), X, step=stepping(write), batch=3).ok
            write()
        content = (tmp_path / "rows").read_bytes()
        (tmp_path / "rows").unlink()
        return content

    assert written(True) == written(False)


@pytest.mark.slow
def test_a_file_that_was_open_when_the_job_froze_the_collector_gets_only_the_users_writes(tmp_path):
    with open(tmp_path / "rows", "w") as file:
        gc.freeze()  # as jobs do before they fork a loader's workers
        frozen = gc.get_freeze_count()
        assert fxguard.check(nn.Linear(4, 2), X, step=stepping(lambda: file.write("made up")), batch=3).ok
        assert gc.get_freeze_count() <= frozen
        file.write("real")
    assert (tmp_path / "rows").read_text() == "real"


def test_a_step_reads_back_an_open_file_and_cannot_close_it(tmp_path):
    def write():
        file.write("made up\n")
        file.close()
        assert (tmp_path / "rows").read_text() == "real\nmade up\n"

    with open(tmp_path / "rows", "w") as file:
        file.write("real\n")
        assert fxguard.check(nn.Linear(4, 2), X, step=stepping(write), batch=3).ok and not file.closed


def test_a_file_that_a_step_reads_keeps_its_position(tmp_path):
    (tmp_path / "rates").write_text("1\n2\n")
    with open(tmp_path / "rates") as file:
        assert fxguard.check(nn.Linear(4, 2), X, step=stepping(lambda: int(next(file))), batch=3).ok
        assert file.read() == "1\n2\n"


def test_standard_output_shows_real_runs_and_its_log_file_gets_nothing(tmp_path, monkeypatch):
    class Tee:
        def write(self, text):
            return shown.write(text) + log.write(text)

        def flush(self):
            log.flush()

    shown = io.StringIO()
    with open(tmp_path / "log", "w") as log:
        monkeypatch.setattr(sys, "stdout", Tee())
        report = fxguard.check(nn.Linear(4, 2), X, step=lambda m, x: print(x.shape[0]) or m(x).sum(), batch=900)
    assert report.ok and not report.inferred and contents_of(tmp_path) == {"log": b""}
    assert shown.getvalue() and all(map(str.isdigit, shown.getvalue().split()))


@pytest.mark.parametrize("largest_copy", [4, overlay.LARGEST_COPY])
@pytest.mark.parametrize("is_open", [False, True])
def test_a_mapped_array_is_not_written_through(largest_copy, is_open, tmp_path, monkeypatch):
    for module in (overlay, channels, fxguard.confine.libraries):
        monkeypatch.setattr(module, "LARGEST_COPY", largest_copy)
    np.arange(8.0).tofile(tmp_path / "scores")
    scores = np.memmap(tmp_path / "scores", float)[2:] if is_open else None

    def write():
        own = scores if is_open else np.memmap(tmp_path / "scores", float)[2:]
        own[0] = own[1] + 4.5
        assert own[0] == 7.5

    report = fxguard.check(nn.Linear(4, 2), X, step=stepping(write), batch=3)
    assert report.ok and np.fromfile(tmp_path / "scores").tolist() == list(range(8)), report


def test_another_thread_goes_on_writing_to_the_same_file(tmp_path):
    turn, done = threading.Semaphore(0), threading.Semaphore(0)
    count, is_over = [0], threading.Event()

    def work():
        while turn.acquire() and not is_over.is_set():
            count[0] += 1
            file.write("real\n")
            (tmp_path / "count").write_text(str(count[0]))
            done.release()

    def write():
        file.write("made up\n")
        turn.release()
        done.acquire()

    with open(tmp_path / "rows", "w") as file:
        (thread := threading.Thread(target=work)).start()
        fxguard.check(nn.Linear(4, 2), X, step=stepping(write), batch=3)
        is_over.set()
        turn.release()
        thread.join()
    assert count[0] and contents_of(tmp_path) == {"rows": b"real\n" * count[0], "count": str(count[0]).encode()}


def test_a_compilers_cache_is_really_written(tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    fxguard.check(nn.Linear(4, 2), X, step=stepping(lambda: (tmp_path / "kernel").write_text("built")), batch=2)
    assert contents_of(tmp_path) == {"kernel": b"built"}


def test_a_compiler_may_start_a_process_and_write_anywhere(tmp_path):
    compiler = {"__name__": "triton.runtime.build"}
    source = "import subprocess, sys\ndef build(path): subprocess.run([sys.executable, '-V']); open(path, 'w').close()"
    exec(compile(source, "/site-packages/triton/runtime/build.py", "exec"), compiler)
    report = fxguard.check(nn.Linear(4, 2), X, step=stepping(lambda: compiler["build"](tmp_path / "so")), batch=2)
    assert report.ok and contents_of(tmp_path) == {"so": b""}


def test_a_runs_own_writer_ends_with_it(tmp_path):
    def start_writing():
        jobs = queue.Queue()
        threading.Thread(
            target=lambda: [(tmp_path / name).touch() for name in iter(jobs.get, None)], daemon=True
        ).start()
        jobs.put("made up")

    threads = set(threading.enumerate())
    assert fxguard.check(nn.Linear(4, 2), X, step=stepping(start_writing), batch=2, mode="eval").ok
    for thread in set(threading.enumerate()) - threads:
        thread.join(10)
    assert set(threading.enumerate()) == threads and not contents_of(tmp_path)


def test_standard_output_that_is_the_users_file_gets_nothing(tmp_path):
    with open(tmp_path / "log", "w") as log, contextlib.redirect_stdout(log):
        fxguard.check(nn.Linear(4, 2), X, step=stepping(print), batch=2)
    assert contents_of(tmp_path) == {"log": b""}


@pytest.mark.filterwarnings("error::pytest.PytestUnhandledThreadExceptionWarning")
def test_a_thread_is_given_no_fake_tensor(tmp_path):
    def step(model, x):
        threading.Thread(target=torch.save, args=(output := model(x), tmp_path / "last.pt")).start()
        return output.sum()

    assert fxguard.check(nn.Linear(4, 2), X, step=step, batch=12, mode="eval").ok
