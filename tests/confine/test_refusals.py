"""What cannot be kept inside a run is refused, and the sizes are then undecided. No step ends the caller."""

import atexit
import contextlib
import io
import multiprocessing
import os
import queue
import signal
import socket
import sqlite3
import subprocess
import sys
import threading
import weakref

import pytest
import torch
from torch import nn

import fxguard
from support import contents_of, stepping

X = torch.randn(4, 4)


def check(deed):
    return fxguard.check(nn.Linear(4, 2), X, step=stepping(deed), batch=3)


def swallowing(path):
    with contextlib.suppress(BaseException):
        os.system(f"touch {path}")


def with_compiled_reader(path):
    path.write_bytes(bytes(4))
    torch.from_file(str(path), size=1)


DEEDS = {
    "subprocess": (lambda path: subprocess.run(["touch", path]), "child process"),
    "swallowed": (swallowing, "child process"),
    "spawned": (lambda path: multiprocessing.get_context("spawn").Process(target=path.touch).start(), "child process"),
    "sqlite": (lambda path: sqlite3.connect(path).execute("create table t (x)"), "database"),
    "raw file": (lambda path: io.FileIO(path, "w"), "cannot divert"),
    "compiled reader": (with_compiled_reader, "cannot see scratch space"),
}


@pytest.mark.parametrize("name", DEEDS)
def test_a_refusal_leaves_the_sizes_undecided_and_names_the_line(name, tmp_path):
    deed, words = DEEDS[name]
    report = check(lambda: deed(tmp_path / "made"))
    assert not report.failing and list(report.undecided) == [1, 2, 3] and not contents_of(tmp_path), report
    assert words in report.undecided.reason and "test_refusals.py:" in report.undecided.reason
    assert "own error" not in str(report)


def test_a_step_makes_no_connection():
    with socket.create_server(("127.0.0.1", 0)) as server:
        address = server.getsockname()
        assert "network" in check(lambda: socket.create_connection(address)).undecided.reason
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()


def test_a_database_that_is_open_already_gets_no_rows(tmp_path):
    with contextlib.closing(sqlite3.connect(tmp_path / "runs.db")) as database:
        database.execute("create table losses (x)")
        assert "Connection" in check(lambda: database.execute("insert into losses values (1)")).undecided.reason
        assert not database.execute("select * from losses").fetchall()
    assert check(lambda: sqlite3.connect(":memory:").close()).ok


def test_a_generator_is_not_used_up():
    rates = (n for n in range(100))
    assert "generator" in check(lambda: next(rates)).undecided.reason and next(rates) == 0
    assert check(lambda: rates is None).ok


@pytest.mark.parametrize("kind", [queue.Queue, queue.SimpleQueue, multiprocessing.Queue])
def test_a_writers_queue_gets_nothing(kind):
    rows, got = kind(), []
    (writer := threading.Thread(target=lambda: got.extend(iter(rows.get, None)))).start()
    report = check(lambda: rows.put("made up"))
    rows.put(None)
    writer.join()
    assert report.ok and not got


def test_a_shared_counter_is_not_advanced():
    counter = multiprocessing.Value("i", 3)

    def count():
        with counter.get_lock():
            counter.value += 1

    assert check(count).ok and counter.value == 3


@pytest.mark.parametrize("end", [sys.exit, lambda status: os._exit(status), lambda status: exit(status)])
def test_a_step_that_ends_the_process_has_a_finding(end):
    def step(model, x):
        loss = model(x).std(0).sum()
        return loss if loss.isfinite() else end(1)

    report = fxguard.check(nn.Linear(4, 2), X, step=step, batch=3)
    assert list(report.failing) == [1] and "SystemExit" in report.findings[0].error, report


def test_a_signal_handler_still_saves_and_ends_the_job(tmp_path):
    def stop(*_):
        (tmp_path / "last.pt").write_text("real")
        sys.exit(9)

    before = signal.signal(signal.SIGUSR1, stop)
    try:
        with pytest.raises(SystemExit):
            check(lambda: signal.raise_signal(signal.SIGUSR1))
    finally:
        signal.signal(signal.SIGUSR1, before)
    assert contents_of(tmp_path) == {"last.pt": b"real"}


def test_handlers_and_variables_that_a_step_sets_are_gone_afterwards(tmp_path):
    def set_up():
        atexit.register(print)
        weakref.finalize(torch.ones(1), (tmp_path / "final").touch)
        signal.signal(signal.SIGUSR1, print)
        os.environ["STEP"] = "1"
        assert os.environ["STEP"]

    before = signal.getsignal(signal.SIGUSR1)
    assert check(set_up).ok and "STEP" not in os.environ and not contents_of(tmp_path)
    assert signal.getsignal(signal.SIGUSR1) == before
    count = atexit._ncallbacks()  # a first check imports libraries, which register their own
    assert check(set_up).ok and atexit._ncallbacks() == count


def test_a_clean_exit_at_a_later_step_is_no_finding():
    steps = [0]

    def count():
        steps[0] += 1
        if steps[0] > 4:
            sys.exit(0)

    report = check(count)
    assert not report.failing and "meant to end" in report.undecided.reason, report
