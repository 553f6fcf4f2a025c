"""The machine's own failures, imitated: memory that runs out, and a CUDA context that is lost."""

from queue import SimpleQueue

import pytest
import torch

import fxguard
import pretend_gpu
from fxguard.core import private
from support import Net, codes, drained, norm_net

X = torch.randn(4, 4)
NO_MEMORY = [
    torch.OutOfMemoryError("CUDA out of memory"),
    MemoryError(),
    RuntimeError("DefaultCPUAllocator: can't allocate memory"),
    RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`"),
    RuntimeError("cuFFT error: CUFFT_ALLOC_FAILED"),
    RuntimeError("Triton Error [CUDA]: out of memory"),
    RuntimeError("CUDA driver error: out of memory"),
    RuntimeError("HIP error: out of memory"),
    RuntimeError("cuMemAlloc failed: CUDA_ERROR_OUT_OF_MEMORY"),
    RuntimeError("MIOpen Error: miopenStatusAllocFailed"),
]
# How torch 2.10 to 2.12 end the message of any CUDA call that fails.
HINT = "\nCompile with `TORCH_USE_CUDA_DSA` to enable device-side assertions.\n"
NO_ENGINE = RuntimeError("GET was unable to find an engine to execute this computation")


def failing_from(size, error, then=lambda m, x: m.fc(x)):
    def body(m, x):
        if not private.faking() and len(x) >= size:
            raise type(error)(*error.args)
        return then(m, x)

    return Net(body, net=norm_net())


@pytest.mark.parametrize("error", NO_MEMORY, ids=repr)
@pytest.mark.parametrize("call", [fxguard.check, lambda *a, **k: fxguard.transform(*a, **k)[1]])
def test_an_example_that_does_not_fit_decides_nothing(error, call):
    report = call(failing_from(4, error), X, batch=8, memory="1GiB")
    assert not report.findings and report.undecided == report.checked and "memory" in report.undecided.reason


def test_nor_does_an_error_that_the_model_raises_for_it():
    def body(m, x):
        try:
            raise torch.OutOfMemoryError
        except RuntimeError:
            raise ValueError("use a smaller batch")  # noqa: B904

    report = fxguard.check(Net(body), X, batch=8)
    assert not report.findings and report.undecided == report.checked


@pytest.mark.default_policy
def test_an_optional_run_that_does_not_fit_leaves_the_proof():
    report = fxguard.check(failing_from(6, NO_MEMORY[0]), X, batch=100)
    assert report.ok and not report.findings and report.ran.last == 5


def test_a_rules_own_run_that_does_not_fit_decides_nothing():
    class Hungry(fxguard.rules.Rule):
        code, name = "ACME1", "hungry"

        def find(self, study):
            study.run(fxguard.rules.Case(50))
            return []

    report = fxguard.check(failing_from(50, NO_MEMORY[0]), X, batch=8, rules=[Hungry])
    assert not report.failing and report.undecided == report.checked and "ACME1" in report.undecided.reason


def kernel(error):
    class Kernel(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            if x.data_ptr() and len(x) > 40:
                raise type(error)(*error.args)
            return x * 2

        @staticmethod
        def backward(ctx, grad):
            return grad * 2

    return Net(lambda m, x: Kernel.apply(m.fc(x)))


@pytest.mark.parametrize("batch", [100, 2000])
def test_a_kernel_that_runs_out_of_memory_has_no_limit(batch):
    report = fxguard.check(kernel(NO_MEMORY[0]), X, batch=batch, mode="train")
    assert not report.findings and list(report.undecided) == list(range(41, batch + 1))


@pytest.mark.parametrize("words", ["invalid argument", "invalid configuration argument", "too many resources"])
def test_an_ordinary_cuda_error_is_a_finding_and_is_repaired(words):
    _, report = fxguard.transform(kernel(RuntimeError(f"CUDA error: {words}{HINT}")), X, batch=64, mode="train")
    assert report.ok and codes(report) == ["FXG402"] and list(report.failing) == list(range(41, 65)), report


def test_the_hint_does_not_turn_memory_into_a_lost_context_or_hide_a_real_assert():
    report = fxguard.check(kernel(RuntimeError(f"CUDA error: out of memory{HINT}")), X, batch=64, mode="train")
    assert not report.findings and list(report.undecided) == list(range(41, 65)) and not report.notes
    report = fxguard.check(failing_from(5, RuntimeError(pretend_gpu.STICKY + HINT)), X, batch=8)
    assert "restart this process" in report.notes[-1]


def test_a_models_own_words_about_memory_are_a_finding():
    report = fxguard.check(failing_from(6, ValueError("the queue is out of memory slots")), X, batch=8)
    assert list(report.failing) == [6, 7, 8]


@pytest.mark.default_policy
def test_a_size_for_which_cudnn_has_no_engine_is_undecided_though_shapes_prove_it():
    report = fxguard.check(failing_from(6, NO_ENGINE), X, batch=100)
    assert not report.findings and list(report.undecided) == list(range(6, 101)), report
    assert "cuDNN found no kernel" in report.undecided.reason


def test_so_is_a_length():
    def body(m, x):
        if not private.faking() and x.size(1) < 3:
            raise RuntimeError(*NO_ENGINE.args)
        return m.fc(x)

    report = fxguard.check(Net(body), torch.randn(2, 5, 4), batch=4, dims="batch length _", axes={"length": 9})
    assert not report.findings and report.verdict(batch=2, length=1) == "undecided", report


def test_a_context_that_stays_broken_is_lost_whatever_the_words(monkeypatch):
    monkeypatch.setattr(pretend_gpu, "STICKY", "CUDA error: an error that has no name yet")
    with pretend_gpu.machine() as machine:
        report = fxguard.check(spoiling(machine, lambda x: len(x) == 3, SimpleQueue()).cuda().eval(), X.cuda(), batch=6)
    assert list(report.undecided) == [1, 2, 4, 5, 6] and "restart this process" in report.notes[-1]


def spoiling(machine, when, log):
    """A model with a kernel of its own, whose error surfaces only at some later call."""
    state = SimpleQueue()  # a way to reach the machine that runs do not copy
    state.put(machine)

    def body(m, x):
        y = m.net(x)
        if not private.faking():
            state.put(real := state.get())
            log.put(real.spoilt)
            real.spoilt |= when(x)
        return y

    return Net(body, net=norm_net())


@pytest.mark.parametrize("inplace", [None, False, True])
def test_a_lost_context_ends_the_work_and_says_so(inplace):
    log = SimpleQueue()
    with pretend_gpu.machine() as machine:
        model, x = spoiling(machine, lambda x: len(x) == 3, log).cuda().eval(), X.cuda()
        if inplace is None:
            report = fxguard.check(model, x, batch=6)
        else:
            patched, report = fxguard.transform(model, x, batch=6, inplace=inplace)
            assert (patched is model) == inplace and report.transformed
        with pytest.raises(fxguard.UsageError, match="device-side assert.*restart this process"):
            fxguard.check(model, x, batch=6)
    assert list(report.remaining) == [3] and list(report.undecided) == [1, 2, 4, 5, 6] and codes(report) == ["FXG001"]
    assert "restart this process" in report.notes[-1] and not any(drained(log))
    assert fxguard.Report.from_json(report.to_json()) == report


def test_a_context_lost_in_parity_keeps_the_findings_and_makes_no_repair():
    with pretend_gpu.machine() as machine:
        model = spoiling(machine, lambda x: x.is_cuda and len(x) == 2, SimpleQueue())
        patched, report = fxguard.transform(model, X, batch=6, mode="train")
    assert codes(report) == ["FXG001", "FXG101"] and list(report.remaining) == [1, 2] and report.undecided
    with pytest.raises(ValueError, match="more than 1 value"):
        patched(X[:1])


def test_a_context_lost_in_a_kernel_probe_blames_no_size():
    report = fxguard.check(kernel(RuntimeError("CUDA error: an illegal memory access was encountered")), X, batch=10**5)
    assert not report.failing and report.undecided == report.checked and "restart" in report.notes[-1]


def test_the_cpu_alone_never_initialises_cuda():
    with pretend_gpu.machine() as machine:
        assert fxguard.transform(norm_net(), lambda n: torch.randn(n, 4), batch=4, device="cpu", memory="1GiB")[1].ok
        assert fxguard.check(norm_net(), X, batch=4).target == "cuda"
        assert not machine.initialised
