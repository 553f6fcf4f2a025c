"""Logs get nothing from a run, and no symbolic size reaches an object of the user's."""

import logging
import queue
import threading

import pytest
import torch
from torch import nn

import fxguard
from support import Net, contents_of, drained, stepping

X = torch.randn(4, 4)


@pytest.fixture
def messages():
    found, handler = [], logging.Handler()
    handler.emit = lambda record: found.append(record.getMessage())
    logging.root.addHandler(handler)
    yield found
    logging.root.removeHandler(handler)


def sizes_to(take):
    return Net(lambda model, x: take(x.shape[0]) or model.fc(x))


def test_a_log_gets_nothing_from_runs_and_all_from_another_thread(messages):
    def log(size):
        logging.getLogger("train").warning("%d rows", size)
        logged.wait()

    logged = threading.Event()
    other = threading.Timer(0.05, lambda: logging.getLogger("train").warning("real") or logged.set())
    other.start()
    assert fxguard.check(sizes_to(log), X, batch=900).ok and messages == ["real"]


def test_a_step_does_not_set_up_the_users_logging(tmp_path, monkeypatch):
    def set_up():
        logging.info("first")
        logging.getLogger("lazy").addHandler(logging.FileHandler(tmp_path / "log"))
        logging.getLogger("lazy").handlers[0].setLevel(logging.INFO)

    monkeypatch.setattr(logging.root, "handlers", [])
    assert fxguard.check(nn.Linear(4, 2), X, step=stepping(set_up), batch=2).ok
    assert not logging.root.handlers and not logging.getLogger("lazy").handlers and not contents_of(tmp_path)


def test_a_logger_under_fxguards_name_shows_the_real_runs(messages):
    report = fxguard.check(sizes_to(lambda size: logging.getLogger("fxguard.watch").warning("%s", size)), X, batch=900)
    assert not report.inferred and set(messages) == set(map(str, report.ran))


def test_a_simple_queue_shows_the_real_runs():
    seen = queue.SimpleQueue()
    report = fxguard.check(sizes_to(seen.put), X, batch=900)
    assert not report.inferred and set(drained(seen)) == set(report.ran)


def test_a_hook_for_every_module_keeps_nothing():
    sizes = []
    with nn.modules.module.register_module_forward_hook(lambda module, args, output: sizes.append(output.shape[0])):
        assert fxguard.check(sizes_to(lambda size: None), X, batch=900).ok
    assert not sizes


SIZES = []


@pytest.mark.parametrize("writes", [False, True])
def test_a_global_that_another_thread_uses_gets_nothing(writes):
    def read():
        is_over.wait()
        return len(SIZES)

    def write():
        is_over.wait()
        SIZES.append("real")

    is_over = threading.Event()
    SIZES.clear()
    (thread := threading.Thread(target=write if writes else read)).start()
    report = fxguard.check(Net(lambda model, x: SIZES.append(x.shape[0]) or model.fc(x)), X, batch=3, mode="eval")
    is_over.set()
    thread.join()
    assert ["real"] * writes == SIZES and ("SIZES" in report.undecided.reason if writes else report.ok), report
