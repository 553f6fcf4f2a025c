"""The default path on a machine with a GPU. Each test runs on an imitated machine, and on a real one if present."""

import contextlib
import gc
import subprocess
import sys
import weakref
from queue import SimpleQueue

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pack_sequence

import fxguard
from fxguard.core import private
from fxguard.engine.engine import Engine
from fxguard.engine.loop import Loop
from fxguard.verify import versions
from support import Net, caveats, codes, drained, needs_torch, norm_net

X = torch.randn(4, 4)


def repaired(model, example, **options):
    _, report = fxguard.transform(model, example, batch=6, **options)
    assert list(report.failing) == [1] and report.ok and not any(entry.skipped for entry in report.parity), report
    return report


def parity_devices(report):
    return {entry.device for entry in report.parity}


def test_a_model_stays_on_its_own_gpu(gpu):
    for options in ({}, {"device": "cuda"}):
        report = repaired(norm_net().to(gpu), X.to(gpu), **options)
        assert (report.device, report.target, parity_devices(report)) == (str(gpu), "cuda", {str(gpu)})
        assert not report.inferred and not report.notes


def test_a_cpu_example_follows_its_model(gpu):
    assert repaired(norm_net().to(gpu), X).device == str(gpu)
    assert repaired(norm_net(), X.to(gpu)).device == str(gpu)


def test_a_cpu_model_is_checked_there_and_compared_on_the_gpu_too(gpu):
    report = repaired(norm_net(), X)
    assert (report.device, report.target, parity_devices(report)) == ("cpu", "cuda", {"cpu", "cuda:0"})
    assert "train, cuda:0" in report.render(verbose=True) and "on cpu and cuda:0" in report.render("html")


def test_a_cpu_model_that_makes_cpu_tensors_in_one_mode(gpu):
    model = Net(lambda m, x: m.net(x) + (torch.ones(len(x), 2) if m.training else 0), net=norm_net()).eval()
    report = repaired(model, X)
    assert report.modes == ("eval", "train")
    assert {(entry.mode, entry.device) for entry in report.parity} == {
        ("eval", "cpu"), ("train", "cpu"), ("eval", "cuda:0"),
    }  # fmt: skip
    (note,) = caveats(report)
    assert "training mode ran on the CPU alone" in note and "same device" in note


@pytest.mark.parametrize("only_in_training", [False, True])
def test_a_cpu_model_with_a_kernel_for_cuda_alone_is_moved(gpu, only_in_training):
    def body(m, x):
        if not x.is_cuda and (m.training or not only_in_training):
            raise NotImplementedError("Not implemented on the CPU")
        return m.net(x)

    report = repaired(Net(body, net=norm_net()).eval(), X)
    assert report.device == "cuda:0" and "does not run with the model on the CPU" in report.notes[0]


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.rnn, self.norm = nn.GRU(4, 4, batch_first=True), nn.BatchNorm1d(4)

    def forward(self, x, lengths=None):
        packed = x if lengths is None else pack_padded_sequence(x, lengths, batch_first=True)
        return self.norm(self.rnn(packed)[1][0])


@pytest.mark.many_cases
@pytest.mark.parametrize("on_gpu", [True, False])
@pytest.mark.parametrize("packed", [True, False])
def test_lengths_stay_on_the_cpu(gpu, on_gpu, packed):
    device = gpu if on_gpu else "cpu"
    x, lengths = torch.randn(4, 5, 4).to(device), torch.tensor([5, 4, 2, 1])
    example = pack_sequence([row[:n] for row, n in zip(x, lengths.tolist(), strict=True)]) if packed else (x, lengths)
    report = repaired(Recurrent().to(device), example, mode="train")
    assert any(device.startswith("cuda") for device in parity_devices(report))


def test_a_default_device(gpu):
    torch.set_default_device(gpu)
    try:
        model = Net(lambda m, x: m.net(x) + torch.ones(len(x), 2), net=norm_net())
        assert repaired(model, torch.randn(4, 4)).device == str(gpu)
        assert repaired(model, torch.randn(4, 4), device="cpu").device == "cpu"
        assert torch.ones(1).device == gpu
    finally:
        torch.set_default_device(None)


def test_an_example_function_that_draws_on_the_gpu(gpu):
    model = nn.Sequential(norm_net(), nn.Dropout()).to(gpu)
    before = torch.cuda.get_rng_state_all()
    repaired(model, lambda size: torch.randn(size, 4, device=gpu))
    assert all(map(torch.equal, before, torch.cuda.get_rng_state_all()))


def numbers(x):
    return torch.arange(len(x), device=x.device)


def standardised(m, x):
    y = m.fc(x)[:, 0]
    return ((y - y.mean()) / y.std()).sigmoid()  # NaN for one row


# Each works up to batch 5, or from batch 2.
ASSERTS = {
    "embedding": (lambda m, x: m.fc(x) + m.table(numbers(x)), [6, 7]),
    "embedding_bag": (lambda m, x: F.embedding_bag(numbers(x)[:, None], m.table.weight), [6, 7]),
    "index": (lambda m, x: m.fc(x) - x[torch.tensor([1], device=x.device)], [1]),
    "index after a slice": (lambda m, x: m.table.weight.T[:, numbers(x)].T, [6, 7]),
    "index_put": (lambda m, x: x.new_zeros(5, 4).index_put((numbers(x),), m.fc(x)), [6, 7]),
    "index_select": (lambda m, x: m.table.weight.index_select(0, numbers(x)), [6, 7]),
    "index_add": (lambda m, x: m.table.weight.index_add(0, numbers(x), x), [6, 7]),
    "gather": (lambda m, x: m.table.weight.gather(0, numbers(x)[:, None]), [6, 7]),
    "scatter": (lambda m, x: m.table.weight.scatter(0, numbers(x)[:, None], 1.0), [6, 7]),
    "take": (lambda m, x: m.table.weight.take(4 * numbers(x)), [6, 7]),
    "one_hot": (lambda m, x: F.one_hot(numbers(x), 5) * m.fc(x).sum(), [6, 7]),
    "cross_entropy": (lambda m, x: F.cross_entropy(x @ m.table.weight.T, numbers(x)), [6, 7]),
    "binary_cross_entropy": (lambda m, x: F.binary_cross_entropy(standardised(m, x), x.new_ones(len(x))), [1]),
    "multinomial": (lambda m, x: standardised(m, x).multinomial(1), [1]),
    "bernoulli": (lambda m, x: standardised(m, x).detach().bernoulli(), [1]),
}


@pytest.mark.many_cases
@pytest.mark.parametrize("name", ASSERTS)
def test_a_kernel_that_would_assert_is_never_launched(gpu, name):
    body, failing = ASSERTS[name]
    model = Net(body, table=nn.Embedding(5, 4)).to(gpu)
    _, report = fxguard.transform(model, X.to(gpu), batch=7, mode="train", ignore=["leak"])
    assert list(report.failing) == failing and not report.undecided, report
    assert X.to(gpu).sum().isfinite()


@pytest.mark.parametrize("name", ["cross_entropy", "one_hot"])
def test_nor_in_inference_mode_or_from_a_model_on_the_cpu(gpu, name):
    body, failing = ASSERTS[name]
    inner = Net(torch.inference_mode()(body), table=nn.Embedding(5, 4)).to(gpu)
    report = fxguard.check(Net(lambda m, x: inner(m.fc(x).to(gpu))), X, batch=7, mode="eval")
    assert list(report.failing) == failing and not report.undecided, report


def test_indices_that_are_fine_pass(gpu):
    def body(m, x):
        y, last = m.fc(x), torch.tensor([-1], device=x.device)
        ignored = torch.full((len(x),), -100, device=x.device)
        return (
            y[last],
            y[None][torch.ones(1, dtype=torch.bool, device=x.device), last],
            F.nll_loss(y, ignored, reduction="sum"),
        )

    report = fxguard.check(Net(body).to(gpu), X.to(gpu), batch=5)
    assert report.ok and not report.findings, report


def test_running_out_of_memory_is_no_finding(gpu):
    def body(m, x):
        if len(x) > 5 and not private.faking():
            x.new_empty(2**46)  # more than any machine can address
        return m.fc(x[x[:, 0] > -99])

    report = fxguard.check(Net(body).to(gpu), X.to(gpu), batch=8)
    assert not report.failing and not report.findings and list(report.undecided) == [6, 7, 8]


def test_no_copy_of_a_moved_model_outlives_its_run(gpu):
    log = SimpleQueue()

    def body(m, x):
        log.put(weakref.ref(m.wide))
        return m.fc(x).mean()

    model = Net(body, wide=nn.Parameter(torch.zeros(2**24 + 1), requires_grad=False))
    gc.disable()
    try:
        _, report = fxguard.transform(model, X, batch=2, replicas=2, mode="eval", device=gpu)
        alive = [copy() for copy in drained(log) if copy() is not None and not private.is_plain_fake(copy())]
    finally:
        gc.enable()
    assert report.ok and codes(report) == ["FXG103"] and not alive


@pytest.mark.parametrize(
    "body",
    [
        lambda m, x: F.grid_sample(m.fc(x).view(-1, 1, 2, 2), x.view(-1, 1, 2, 2), align_corners=True),
        lambda m, x: m.cell(m.fc(x)),
        lambda m, x: m.rnn.flatten_parameters() or m.rnn(x[:, None])[0],
    ],
    ids=["grid_sample", "gru_cell", "flatten_parameters"],
)
@pytest.mark.skipif(not torch.backends.cuda.is_built(), reason="fake CUDA tensors need a CUDA build of torch")
def test_ops_with_no_fake_form_on_cuda_are_still_proven(gpu, body):
    with torch.device("meta"):
        model = Net(body, cell=nn.GRUCell(4, 4), rnn=nn.LSTM(4, 4, batch_first=True))
    report = fxguard.check(model, X, batch=1000, mode="eval", device=gpu)
    assert report.ok and not report.inferred, report


@contextlib.contextmanager
def precision(setting):
    """Set TF32 through either of torch's interfaces. `isolated` puts both back."""
    with fxguard.isolate.sandbox.isolated():
        exec(f"torch.backends.{setting}")
        yield


@pytest.mark.many_cases
@pytest.mark.parametrize(
    ("setting", "for_linear", "for_convolution"),
    [
        ("cudnn.allow_tf32 = True", False, True),
        ("cudnn.allow_tf32 = False", False, False),
        ("cuda.matmul.allow_tf32 = True", True, True),
        pytest.param("cudnn.conv.fp32_precision = 'ieee'", False, False, marks=needs_torch("2.9")),
        pytest.param("cuda.matmul.fp32_precision = 'tf32'", True, True, marks=needs_torch("2.9")),
        pytest.param("fp32_precision = 'tf32'", True, True, marks=needs_torch("2.9")),
    ],
)
def test_the_tolerance_follows_the_ops_that_use_tf32(gpu, setting, for_linear, for_convolution):
    convolution = nn.Sequential(nn.Unflatten(1, (4, 1)), nn.Conv1d(4, 4, 1), nn.BatchNorm1d(4))
    for model, uses_tf32 in ((norm_net(), for_linear), (convolution, for_convolution)):
        with precision(setting):
            report = repaired(model.to(gpu), X.to(gpu), mode="train")
        tolerances = {entry.size: entry.outputs.tolerance for entry in report.parity}
        assert (tolerances[1] >= 2**-8) == uses_tf32 and tolerances[4] < 1e-4


@pytest.mark.parametrize(("dtype", "least"), [(torch.bfloat16, 2**-4), (torch.float16, 2**-7)])
def test_the_tolerance_follows_the_type_that_the_model_computes_in(gpu, dtype, least):
    model = Net(lambda m, x: m.net(m.fc(x).to(dtype).float()), net=norm_net())
    report = repaired(model.to(gpu), X.to(gpu), mode="train")
    assert {entry.outputs.tolerance for entry in report.parity} == {least}


def test_a_16_bit_copy_that_is_put_aside_loosens_no_tolerance():
    model = Net(lambda m, x: setattr(m, "last", x.bfloat16()) or m.net(x), net=norm_net())
    assert max(entry.outputs.tolerance for entry in repaired(model, X, mode="train", device="cpu").parity) < 1e-4


def test_an_edit_may_differ_by_the_order_of_a_gpus_sums(gpu):
    def diagnosed(factor, device):
        torch.manual_seed(0)
        model = Net(lambda m, x: m.fc(x) * factor).to(device)
        return Engine({"batch": 4}).diagnose(Loop(model, X.to(device)))

    def difference(factor, device):
        return versions.difference(list(versions.record(diagnosed(1.0, device))), diagnosed(factor, device))

    with fxguard.isolate.sandbox.isolated():
        assert not difference(1 + 2e-7, gpu)
        assert "differ" in difference(1.001, gpu) and "differ" in difference(1 + 2e-7, "cpu")


def test_flattening_an_rnns_weights_is_no_read_of_the_data(monkeypatch):
    monkeypatch.setattr(nn.RNNBase, "flatten_parameters", lambda rnn: rnn.weight_ih_l0.data_ptr() and None)  # as cuDNN
    model = Net(lambda m, x: m.rnn.flatten_parameters() or m.rnn(x[:, None])[0], rnn=nn.GRU(4, 4, batch_first=True))
    report = fxguard.check(model, X, batch=1000, device="cpu")
    assert report.ok and not report.inferred, report


def test_a_replicas_output_on_the_cpu(gpu):
    report = fxguard.check(Net(lambda m, x: (m.fc(x), torch.ones(len(x)))).to(gpu), X.to(gpu), batch=4, replicas=2)
    assert codes(report) == ["FXG306"] and "output[1], which is on the CPU" in report.findings[0].message


@pytest.mark.cuda
def test_initialising_and_losing_a_real_context():
    code = f"""if True:
        import sys
        sys.path[:] = {sys.path!r}
        import torch, fxguard
        from support import Net, norm_net
        from torch.utils._python_dispatch import _disable_current_modes

        x = torch.randn(4, 4)
        assert fxguard.transform(norm_net(), x, batch=4, device="cpu")[1].ok and not torch.cuda.is_initialized()

        def body(m, x):
            if not fxguard.core.private.faking() and len(x) == 1:
                with _disable_current_modes():  # out of the guard's sight, as a kernel of the model's own is
                    x[torch.tensor([9], device=x.device)]
            return m.fc(x)

        report = fxguard.check(Net(body).cuda(), x.cuda(), batch=4)
        assert list(report.failing) == [1] and list(report.undecided) == [2, 3, 4], report
    """
    subprocess.run([sys.executable, "-c", code], check=True)
