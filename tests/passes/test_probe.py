"""`fxguard probe`, and the GPU's tests of the limits, as far as a CPU can run them."""

import runpy
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

import fxguard
from fxguard.passes.cuda_limit import measure
from fxguard.rules import limits
from support import Net

GPU_TESTS = runpy.run_path(str(Path(__file__).parents[1] / "cuda" / "test_limits.py"))


def gpu_with(limits, memory=float("inf")):
    """Attempts on a GPU that takes this much of the quantity, for each shape."""

    def run(shape, rows):
        amount = measure.SHAPES[shape].amount(rows)
        if amount > limits[shape]:
            return measure.FAILS
        return measure.OUT_OF_MEMORY if amount > memory else measure.WORKS

    return run


@pytest.mark.many_cases
@pytest.mark.parametrize("shape", measure.SHAPES)
def test_a_probe_crosses_its_limit_at_the_size_that_the_rule_predicts(shape):
    case = measure.SHAPES[shape]
    limit = limits.table()[case.limit]
    edge = case.most_rows(limit.most)
    model = Net(lambda m, x: case.op(x * m.scale), scale=nn.Parameter(torch.ones(()))).to("meta")
    report = fxguard.check(
        model,
        measure.make_input(case, 2, "meta"),
        batch=[edge, edge + 1],
        mode="train" if case.backward else "eval",
        device="cpu",
        target="cuda",
    )
    assert [(f.message, list(f.sizes)) for f in report.findings] == [(limit.message, [edge + 1])], report


def test_a_limit_on_a_product_has_shapes_with_other_factors():
    for name, limit in limits.table().items():
        if limit.of not in ("rows", "heads", "channels") or name.startswith("grid"):
            assert len({case.row for case in measure.SHAPES.values() if case.limit == name}) > 1, name


@pytest.mark.parametrize(
    ("first", "second", "found"), [(1000, 400, 400), (10**9, 1000, 1000), (1500, 1700, 1500), (10**9, 10**9, None)]
)
def test_the_lowest_shape_sets_the_limit(first, second, found):
    assert measure.measure("eigvalsh", 1000, gpu_with({"eigvalsh": first, "eigvalsh.2": second})) == found


@pytest.mark.parametrize(("real", "memory"), [(800, 300), (10**9, 1000), (10**9, 1500), (10**9, 1)])
def test_running_out_of_memory_gives_no_number(real, memory):
    assert "out of memory" in measure.measure("reflect-1d", 1000, gpu_with({"reflect-1d": real}, memory))


@pytest.mark.parametrize(("first", "found"), [(400, 400), (10**9, "out of memory at 500 rows of eigvalsh.2")])
def test_one_shape_can_lower_a_limit_but_not_lift_it(first, found):
    def run(shape, rows):
        return gpu_with({shape: first})(shape, rows) if shape == "eigvalsh" else measure.OUT_OF_MEMORY

    assert measure.measure("eigvalsh", 1000, run) == found


@pytest.mark.parametrize(
    ("error", "outcome"),
    [
        (torch.OutOfMemoryError(), "out of memory"),
        (RuntimeError("CUDA error: out of memory"), "out of memory"),
        (RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`"), "out of memory"),
        (RuntimeError("cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED"), "out of memory"),
        (RuntimeError("CUDA error: invalid argument"), "fails"),
    ],
)
def test_an_attempt_tells_memory_from_a_limit(error, outcome):
    def op(x):
        raise error

    assert measure.attempt(measure.ProbeCall("any", op, (3,)), 4, "cpu") == outcome


def test_an_attempt_sees_rows_that_are_silently_wrong():
    case = measure.ProbeCall("any", lambda x: x * (torch.arange(len(x)) < 5)[:, None], (3,))
    assert [measure.attempt(case, rows, "cpu") for rows in (5, 7)] == ["works", "fails"]


def test_the_child_gets_this_process_s_import_path(tmp_path, monkeypatch):
    (tmp_path / "only_on_my_path.py").write_text("print('[\"works\"]')")
    monkeypatch.setattr(measure, "__name__", "only_on_my_path")
    assert measure.in_new_process("eigvalsh", [2], "cpu")[0].startswith("not measured (exit status 1")
    monkeypatch.setattr(sys, "path", [*sys.path, str(tmp_path)])
    assert measure.in_new_process("eigvalsh", [2], "cpu") == ["works"]


def lowered(shape):
    case = measure.SHAPES[shape]
    return {case.limit: case.amount(3)}


@pytest.mark.slow
def test_the_gpu_s_test_of_an_edge_can_run_in_a_child():
    with pytest.raises(pytest.xfail.Exception, match="take 4 rows"):
        GPU_TESTS["check_edge"]("cdist-backward-distances", "cpu", lowered("cdist-backward-distances"))


@pytest.mark.parametrize("outcomes", [("works", "out of memory"), ("out of memory", "fails"), ("fails", "fails")])
def test_the_gpu_s_test_of_an_edge_passes_only_on_an_edge(outcomes, monkeypatch):
    answers = iter(["works", "fails", *outcomes])
    monkeypatch.setattr(measure, "attempt", lambda *_: next(answers))
    GPU_TESTS["check_edge"]("reflect-1d", "cpu")
    with pytest.raises(AssertionError, match="rows"):
        GPU_TESTS["check_edge"]("reflect-1d", "cpu")


def test_the_gpu_s_test_of_a_repair_does_not_pass_out_of_memory(monkeypatch):
    monkeypatch.setattr(measure, "attempt", lambda *_: measure.OUT_OF_MEMORY)
    with pytest.raises(AssertionError, match="out of memory"):
        GPU_TESTS["check_repair"]("reflect-1d", "cpu", lowered("reflect-1d"))
