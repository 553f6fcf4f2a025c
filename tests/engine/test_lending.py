"""A check leaves the caller's weights, and the memory that they live in, as they were."""

import copy
import ctypes
import gc
import sys
import types
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fxguard
from fxguard.core import private
from fxguard.isolate import weights
from support import Net, Spy, drained, norm_net, repaired, same

X = torch.randn(4, 4)


def test_the_weights_keep_their_memory():
    model = norm_net()
    views = [tensor.numpy() for tensor in model.state_dict().values()]
    repaired(model)
    model(X).square().sum().backward()
    torch.optim.SGD(model.parameters(), 0.1).step()
    assert [t.data_ptr() for t in model.state_dict().values()] == [view.ctypes.data for view in views]


@pytest.mark.filterwarnings("ignore")
def test_quantization_aware_training():
    quantization = torch.ao.quantization
    model = nn.Sequential(quantization.QuantStub(), nn.Linear(4, 4), quantization.DeQuantStub())
    model.qconfig = quantization.get_default_qat_qconfig("fbgemm")
    twin = copy.deepcopy(quantization.prepare_qat(model, inplace=True))
    assert fxguard.check(model, X, batch=3).ok
    same(model(X), twin(X), exact=True)


@pytest.fixture
def lending(monkeypatch):
    """Every weight counts as large."""
    monkeypatch.setattr(weights, "_ALWAYS_COPIED", 0)
    monkeypatch.setattr(weights, "_ALLOWANCE", 0)


def halve(tensor: torch.Tensor) -> None:
    tensor.mul_(0.5)


class WritesInBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.weight = weight
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        ctx.weight.mul_(0.5)
        return grad, None


WRITES = {
    "in place": lambda w, x: w.data.mul_(0.5),
    "through a view": lambda w, x: w.detach().T[0].fill_(3),
    "by index": lambda w, x: w.data.__setitem__(0, 3.0),
    "out": lambda w, x: torch.mul(w.data, 0.5, out=w.data),
    "foreach": lambda w, x: torch._foreach_mul_([w.data], 0.5),
    "max_norm": lambda w, x: F.embedding(torch.tensor([0]), w, max_norm=0.01),
    "running statistics": lambda w, x: F.batch_norm(x.repeat(2, 1), w.data[0], w.data[1], training=True),
    "numpy": lambda w, x: w.detach().numpy().fill(3),
    "dlpack": lambda w, x: np.from_dlpack(w.detach()).fill(3),
    "at one size only": lambda w, x: len(x) == 3 and w.data.mul_(0.5),
    "in a thread": lambda w, x: ThreadPoolExecutor().submit(w.data.mul_, 0.5).result(),
    "in TorchScript": lambda w, x: torch.jit.script(halve)(w.data),
    "in backward": lambda w, x: x.requires_grad and WritesInBackward.apply(x, w.data).sum().backward(retain_graph=True),
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", WRITES)
def test_a_large_weight_is_copied_before_it_is_written_to(lending, name):
    if name == "in TorchScript" and not hasattr(torch.jit, "script"):
        pytest.skip("this torch has no torch.jit.script")
    if name == "dlpack" and not np.from_dlpack(torch.ones(1)).flags.writeable:
        pytest.skip("this torch gives numpy no writable memory")
    log, write = Spy(), WRITES[name]

    def body(m, x):
        write(m.table, m.fc(x))
        if len(x) == 3 and not private.faking():
            log.put(m.table.detach().clone())
        return m.fc(x)

    model = Net(body, table=nn.Parameter(torch.rand(4, 4) + 1))
    twin, before = copy.deepcopy(nn.ParameterList([model.table])), model.table.detach().clone()
    assert fxguard.check(model, X[:3], batch=4, mode="train", ignore=["leak"]).ok
    same(model.table.detach(), before, exact=True)
    write(twin[0], model.fc(X[:3]))
    same(drained(log)[-1], twin[0].detach())  # and the run saw its own write


def test_also_through_numpy_in_the_runs_own_backward(lending):
    def body(m, x):
        y = m.fc(x)
        if y.requires_grad and not private.faking():
            y.register_hook(lambda grad: m.table.detach().numpy().fill(0))
        return y

    model = Net(body, table=nn.Parameter(torch.ones(4, 4)))
    assert fxguard.check(model, X, batch=3).ok and model.table.all()


def test_a_large_weight_is_copied_before_compiled_code_gets_it(lending, monkeypatch):
    """The stand-in for an extension is a C function that writes to memory, as torch cannot see."""

    def body(m, x):
        table = m.table
        if not private.faking():
            sys.getsizeof(table)
            with torch._C.DisableTorchFunction():
                ctypes.memset(table.data_ptr(), 0, table.nbytes)
        return m.fc(x)

    monkeypatch.setattr(fxguard.record.locate, "_TRUSTED", fxguard.record.locate._TRUSTED - {"sys"})
    model = Net(body, table=nn.Parameter(torch.ones(4, 4)))
    assert fxguard.check(model, X, batch=3).ok and model.table.all()


def test_a_large_tensor_that_is_new_for_each_run_ends_the_restarts(lending):
    keep = Spy()  # so that no two have the same address

    def example(size):
        keep.put(cache := types.SimpleNamespace(total=torch.zeros(4)))
        return torch.randn(size, 4), cache

    assert fxguard.check(Net(lambda m, x, cache: m.fc(x) + cache.total.add_(1)), example, batch=2, mode="eval").ok


def test_a_large_weight_that_is_only_read_is_not_copied():
    log = Spy()

    def body(m, x):
        if not private.faking():
            log.put(private.storage_id(m.wide))
        return x @ m.wide.T[:4]

    model = Net(body, wide=nn.Parameter(torch.zeros(5, 2**20)))
    assert fxguard.check(model, X, batch=3).ok and set(drained(log)) == {private.storage_id(model.wide)}
    assert model.wide.grad is None


def test_views_of_one_block_stay_views_of_one_block():
    block = torch.zeros(2, 4)
    model = Net(lambda m, x: m.first.add_(1).sum() / m.whole.sum() * m.fc(x), first=block[0], whole=block)
    assert fxguard.check(model, X[:2], batch=2, mode="eval").ok and not block.any()


def test_runs_leave_nothing_in_autocasts_cache():
    log = Spy()
    model = Net(lambda m, x: log.put(torch.utils.weak.TensorWeakRef(m.fc.weight)) or m.net(m.fc(x)), net=norm_net())
    with torch.autocast("cpu", torch.bfloat16):
        repaired(model)
        gc.collect()
        copies = drained(log)
        assert copies and not any(copy() is not None for copy in copies)
