"""The table of limits against a real GPU. tests/passes/test_probe.py runs the two checks on the CPU."""

import runpy
from dataclasses import replace

import pytest
import torch
from torch import nn

import fxguard
from fxguard.passes.cuda_limit import measure, probe_calls
from fxguard.rules import limits
from support import Net

# "batch-norm-cudnn" is a report that did not reproduce.
SHAPES = [name for name in measure.SHAPES if name != "batch-norm-cudnn"]
FIRST_SHAPES = [name for name in SHAPES if name in measure.PROBES]
# fxguard puts no repair inside its own modules, so the models call a copy of the probes that is loaded as a user's.
USER_SHAPES = runpy.run_path(probe_calls.__file__, run_name="user_probes")["SHAPES"]


@pytest.fixture(autouse=True)
def free_memory():
    """Some probes need most of the GPU, and some need it in another process."""
    torch.cuda.empty_cache()


def check_edge(shape, device, lowered=None):
    """The op works at the last size under its limit, and fails at the next."""
    case = measure.SHAPES[shape]
    limit = limits.table(lowered)[case.limit]
    sizes = [case.most_rows(limit.most), case.most_rows(limit.most) + 1]
    if case.spoils_context:
        under, over = measure.in_new_process(shape, sizes, device)
    else:
        under, over = (measure.attempt(case, size, device) for size in sizes)
    assert under == measure.WORKS, f"{under} at {sizes[0]} rows"
    as_measured = limit.basis == "measured" and shape in measure.PROBES and torch.__version__.startswith("2.11.")
    if over == measure.WORKS and not as_measured:
        pytest.xfail(f"this GPU and torch take {sizes[1]} rows; the limit was {limit.source}")
    assert over == measure.FAILS, f"{over} at {sizes[1]} rows"


def lowered_for_a_cpu(shape, monkeypatch):
    """A limit that three rows reach. Images get a smaller side, at which they take a CPU less time."""
    case = USER_SHAPES[shape]
    if case.dtype == torch.float16 and len(case.row) == 3:
        channels, side, _ = case.row
        small = replace(case, row=(channels, 8, 8))
        result = small.op(measure.make_input(small, 1, "cpu"))
        elements = channels * 64 if case.elements == channels * side**2 else result.numel()
        case = replace(small, elements=elements)
        monkeypatch.setitem(USER_SHAPES, shape, case)
    return {case.limit: case.amount(3)}


def check_repair(shape, device, lowered=None):
    """The first size past the limit is found, and works once it is repaired."""
    case = USER_SHAPES[shape]
    size = case.most_rows(limits.table(lowered)[case.limit].most) + 1
    # fxguard may run the original at the failing size, which must not spoil the context for the tests to come.
    studied_on = "cpu" if case.spoils_context else device
    # A weight for each element of a row: the gradient of a single one is a sum that mostly cancels.
    scale = nn.Parameter(torch.ones_like(measure.make_input(case, 1, studied_on)))
    model = Net(lambda m, x: case.op(x * m.scale), scale=scale).to(studied_on).train(case.backward)
    patched, report = fxguard.transform(
        model,
        measure.make_input(case, 2, studied_on),
        batch=[2, size],
        mode="train" if case.backward else "eval",
        device=studied_on,
        target="cuda",
        settings={"cuda-limit.limits": lowered, "large-batch-norm.limits": lowered},
    )
    # Not `failing`: on a GPU that prefers cuDNN, flash attention's limit is a warning.
    assert [(list(finding.sizes), finding.fixed) for finding in report.findings] == [([size], True)], report
    assert report.ok and report.parity_holds, report
    outcome = measure.attempt(replace(case, op=patched.to(device)), size, device)
    assert outcome == measure.WORKS, f"{outcome} at {size} rows"


@pytest.mark.cuda
@pytest.mark.parametrize("shape", SHAPES)
def test_each_limit_is_where_the_table_says(shape):
    check_edge(shape, "cuda")


@pytest.mark.many_cases
@pytest.mark.skipif(not torch.backends.cuda.is_built(), reason="fake CUDA tensors need a CUDA build of torch")
@pytest.mark.parametrize("shape", FIRST_SHAPES)
def test_each_limit_is_found_and_repaired(shape, gpu, request, monkeypatch):
    if request.node.get_closest_marker("cuda"):
        check_repair(shape, "cuda")
    else:  # the imitated machine has no limit, and no room to reach one
        check_repair(shape, "cuda", lowered_for_a_cpu(shape, monkeypatch))
