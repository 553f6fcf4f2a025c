"""Garbage is finalised where it belongs: the caller's for real, and a run's own in scratch space."""

import gc
import os
import signal
import tempfile

import pytest
import torch
from torch import nn

import fxguard
from fxguard.confine import garbage
from support import contents_of, stepping

X = torch.randn(4, 4)


class Garbage:
    """Only the collector frees it, since it refers to itself."""

    def __init__(self, deed):
        self.deed, self.itself = deed, self

    def __del__(self):
        self.deed()


@pytest.fixture(autouse=True, params=[True, False], ids=["frozen", "not frozen"])
def is_frozen(request):
    """The caller may have frozen its objects, as these tests have. Nothing is collected by chance."""
    if not request.param:
        gc.unfreeze()
    gc.disable()
    yield request.param
    gc.enable()
    gc.freeze()


def check(deed):
    return fxguard.check(nn.Linear(4, 2), X, step=stepping(deed), batch=3)


def test_the_callers_garbage_may_do_what_a_run_may_not():
    Garbage(lambda: os.kill(os.getpid(), signal.SIGCONT))
    assert check(gc.collect).ok


def test_what_the_callers_garbage_writes_is_not_lost(tmp_path):
    Garbage(lambda: (tmp_path / "results").write_text("real"))
    check(gc.collect)
    gc.collect()
    assert contents_of(tmp_path) == {"results": b"real"}


def test_the_callers_temporary_folder_is_really_removed(tmp_path):
    Garbage(tempfile.TemporaryDirectory(dir=tmp_path).cleanup)
    check(gc.collect)
    gc.collect()
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("call", [fxguard.check, fxguard.transform])
@pytest.mark.parametrize("is_kept", [False, True])
def test_the_garbage_of_a_run_writes_nothing(tmp_path, call, is_kept):
    def step(model, x):
        logger = Garbage(lambda: (tmp_path / "results").write_text("made up"))
        model.logger = logger if is_kept else None
        return model(x).sum()

    call(nn.Sequential(nn.Linear(4, 2), nn.BatchNorm1d(2)), X, step=step, batch=3)
    gc.collect()
    assert not contents_of(tmp_path)


def test_a_program_that_only_checks_has_its_garbage_collected_and_its_freeze_kept(is_frozen, monkeypatch):
    monkeypatch.setattr(garbage, "_seconds_in_rooms", 0.0)
    monkeypatch.setattr(garbage, "_SECONDS_FOR_EACH_COLLECTION", 1e-6)
    finalised = []
    Garbage(lambda: finalised.append(True))
    for _ in range(2):
        check(bool)
    assert finalised and (gc.get_freeze_count() > 1000) == is_frozen


def test_quick_checks_do_not_pay_for_collecting_a_whole_process(is_frozen, monkeypatch):
    monkeypatch.setattr(garbage, "_SECONDS_FOR_EACH_COLLECTION", float("inf"))
    finalised = []
    Garbage(lambda: finalised.append(True))
    for _ in range(5):
        check(bool)
    assert bool(finalised) == is_frozen  # with a freeze, a collection is quick
