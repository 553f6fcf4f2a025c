"""The table of limits against a real GPU. tests/passes/test_probe.py runs the two checks on the CPU."""

import runpy
from dataclasses import replace

import pytest
import torch
from torch import nn

import fxguard
from fxguard.passes import _limits, _probes, probe
from support import Net

pytestmark = pytest.mark.cuda

# "batch-norm-cudnn" is a report that did not reproduce.
SHAPES = [name for name in probe.SHAPES if name != "batch-norm-cudnn"]
FIRST_SHAPES = [name for name in SHAPES if name in probe.PROBES]
# fxguard puts no repair inside its own modules, so the models call a copy of the probes that is loaded as a user's.
USER_SHAPES = runpy.run_path(_probes.__file__, run_name="user_probes")["SHAPES"]


@pytest.fixture(autouse=True)
def free_memory():
    """Some probes need most of the GPU, and some need it in another process."""
    torch.cuda.empty_cache()


def check_edge(shape, device, limits=None):
    """The op works at the last size under its limit, and fails at the next."""
    case = probe.SHAPES[shape]
    limit = _limits.table(limits)[case.limit]
    sizes = [case.most_rows(limit.most), case.most_rows(limit.most) + 1]
    if case.spoils_context:
        under, over = probe.in_new_process(shape, sizes, device)
    else:
        under, over = (probe.attempt(case, size, device) for size in sizes)
    assert under == probe.WORKS, f"{under} at {sizes[0]} rows"
    as_measured = limit.basis == "measured" and shape in probe.PROBES and torch.__version__.startswith("2.11.")
    if over == probe.WORKS and not as_measured:
        pytest.xfail(f"this GPU and torch take {sizes[1]} rows; the limit was {limit.source}")
    assert over == probe.FAILS, f"{over} at {sizes[1]} rows"


def check_repair(shape, device, limits=None):
    """The first size past the limit is found, and works once it is repaired."""
    case = USER_SHAPES[shape]
    size = case.most_rows(_limits.table(limits)[case.limit].most) + 1
    # fxguard may run the original at the failing size, which must not spoil the context for the tests to come.
    studied_on = "cpu" if case.spoils_context else device
    # A weight for each element of a row: the gradient of a single one is a sum that mostly cancels.
    scale = nn.Parameter(torch.ones_like(probe.make_input(case, 1, studied_on)))
    model = Net(lambda m, x: case.op(x * m.scale), scale=scale).to(studied_on).train(case.backward)
    patched, report = fxguard.transform(
        model,
        probe.make_input(case, 2, studied_on),
        batch=[2, size],
        mode="train" if case.backward else "eval",
        device=studied_on,
        target="cuda",
        settings={"cuda-limit.limits": limits, "large-batch-norm.limits": limits},
    )
    # Not `failing`: on a GPU that prefers cuDNN, flash attention's limit is a warning.
    assert [(list(finding.sizes), finding.fixed) for finding in report.findings] == [([size], True)], report
    assert report.ok and report.parity_holds, report
    outcome = probe.attempt(replace(case, op=patched.to(device)), size, device)
    assert outcome == probe.WORKS, f"{outcome} at {size} rows"


@pytest.mark.parametrize("shape", SHAPES)
def test_each_limit_is_where_the_table_says(shape):
    check_edge(shape, "cuda")


@pytest.mark.parametrize("shape", FIRST_SHAPES)
def test_each_limit_is_found_and_repaired(shape):
    check_repair(shape, "cuda")
