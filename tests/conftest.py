import gc
import sys
from collections import Counter

import pytest
import torch

import fxguard
import pretend_gpu
from fxguard.cli import importing
from fxguard.core.policy import Policy
from fxguard.engine.engine import Engine

QUICK_CASE_EVERY = 5
WORTH_FREEZING = 15_000  # objects
QUICK = Policy(
    spot_sizes=(2, 3),
    largest_size_cost=100,
    optional_bytes=2**22,
    probe_cost=2000,
    every_size_cost=4000,
    kernel_probe_cost=500,
    kernel_every_size_cost=2500,
    kernel_optional_bytes=2**22,
    sequence_every_size_cost=10_000,
    nearby_batch_sizes=4,
    nearby_every_size_cost=0,
)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def few_optional_runs(request, monkeypatch):
    """Most tests are about something other than the runs that only confirm a proof or a pattern, and make few."""
    if not request.node.get_closest_marker("default_policy"):
        monkeypatch.setattr(Engine, "policy", QUICK)


@pytest.fixture(autouse=True)
def empty_backend_report():
    """The backend keeps its findings for the whole process."""
    fxguard.backend_report(clear=True)


@pytest.fixture
def project(tmp_path, monkeypatch):
    """An empty working directory."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    for name in ("_first_packages", "_left_behind", "_patched"):  # as in a new worker
        monkeypatch.setattr(importing, name, set())
    return tmp_path


@pytest.fixture
def use_policy(monkeypatch):
    """Gives a function that changes these budgets of the default policy, for the rest of the test."""
    return lambda **budgets: monkeypatch.setattr(Engine, "policy", Policy(**budgets))


@pytest.fixture(params=["pretend", pytest.param("real", marks=pytest.mark.cuda)])
def gpu(request):
    """The last GPU of a machine that has some, so that code which assumes the first one shows."""
    if request.param == "real":
        yield torch.device("cuda", torch.cuda.device_count() - 1)
    else:
        with pretend_gpu.machine():
            yield torch.device("cuda", 1)


def pytest_configure():
    torch.set_num_threads(1)  # the models are tiny, and threads only get in each other's way


def pytest_collectstart():
    torch.manual_seed(0)  # for the tensors that a test module draws when it is imported


def pytest_addoption(parser):
    parser.addoption("--few-cases", action="store_true", help="of a test with `many_cases`, run only the quick cases")


@pytest.hookimpl(tryfirst=True)  # before `-m` chooses
def pytest_collection_modifyitems(config, items):
    cases, further = Counter(), set()
    for item in items:
        if item.get_closest_marker("many_cases") and not item.get_closest_marker("cuda"):
            if cases[item.function] % QUICK_CASE_EVERY:
                item.add_marker(pytest.mark.slow)
                further.add(item)
            cases[item.function] += 1
        if item.get_closest_marker("cuda") and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="needs a CUDA GPU"))
    if config.getoption("--few-cases"):
        config.hook.pytest_deselected(items=list(further))
        items[:] = [item for item in items if item not in further]


def pytest_collection_finish():
    """Spare every later collection of garbage the million objects that torch and the tests have imported."""
    import torch._dynamo  # noqa: F401  # the largest of torch's late imports

    gc.freeze()
    gc.set_threshold(20_000)  # a check makes many small objects, and few cycles


def pytest_runtest_logfinish():
    """Do the same for what the tests import and cache as they run, since each check collects the garbage twice."""
    if len(gc.get_objects()) > WORTH_FREEZING:
        gc.collect()
        if len(gc.get_objects()) > WORTH_FREEZING:
            gc.freeze()
