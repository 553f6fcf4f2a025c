"""A check leaves the caller's model and process as they were, whatever the model does."""

import collections
import copy
import ctypes
import functools
import gc
import itertools
import random
import sys
import threading
import types
import warnings
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from queue import SimpleQueue

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fxguard
from fxguard import models_zoo
from fxguard.core import private
from fxguard.run import settings, weights
from support import Net, drained, norm_net, same

X = torch.randn(4, 4)


def repaired(model, example=X):
    """A run that saw another's state would differ from it, and parity would withdraw the repair."""
    patched, report = fxguard.transform(model, example, batch=3, device="cpu")
    assert list(report.failing) == [1] and report.ok, report
    return patched, report


@dataclass(slots=True)
class Slotted:
    count: int = 0


class Forgetful:
    def __init__(self):
        self.inner = types.SimpleNamespace(deeper=types.SimpleNamespace(count=0), lock=threading.Lock())

    def __getstate__(self):
        raise TypeError("it cannot be pickled")


class Attributes(dict):
    def __init__(self, count):
        super().__init__(count=count)
        self.__dict__ = self


def with_count(holder, count=0):
    holder.count = count
    return holder


def count_up(holder):
    holder.count += 1
    return holder.count


# Each makes some state, and draws a number from it that changes it.
STATES = {
    "torch generator": (lambda: torch.Generator().manual_seed(1), lambda g: torch.rand((), generator=g).item()),
    "numpy generator": (lambda: np.random.default_rng(1), lambda g: g.random()),
    "numpy state": (lambda: np.random.RandomState(1), lambda g: g.rand()),
    "python generator": (lambda: random.Random(1), lambda g: g.random()),
    "array": (lambda: np.zeros(1), lambda a: np.add(a, 1, out=a)[0]),
    "bytes": (bytearray, lambda b: b.append(1) or len(b)),
    "counter": (collections.Counter, lambda c: c.update("a") or c["a"]),
    "deque": (lambda: collections.deque(maxlen=99), lambda d: d.append(1) or len(d)),
    "namespace": (lambda: types.SimpleNamespace(count=0), count_up),
    "slots": (Slotted, count_up),
    "dict with attributes": (lambda: Attributes(0), count_up),
    "thread-local": (lambda: with_count(threading.local()), count_up),
    "on a tensor": (lambda: with_count(torch.zeros(1), Slotted()), lambda t: count_up(t.count)),
    "in an array of objects": (lambda: np.array([Slotted()]), lambda a: count_up(a[0])),
    "cached function": (lambda: functools.cache(lambda: Slotted()), lambda f: count_up(f())),
    "deep in an object": (Forgetful, lambda f: count_up(f.inner.deeper)),
    "iterator": (lambda: iter(range(999)), next),
    "a list's method": (lambda: list(range(999)).pop, lambda pop: pop()),
    "default argument": (lambda: lambda seen=[]: seen.append(1) or len(seen), lambda f: f()),
    "tensor in a closure": (lambda: (lambda t: lambda: t.add_(1).item())(torch.zeros(())), lambda f: f()),
}


@pytest.mark.parametrize("name", STATES)
def test_state_of_any_type_is_isolated(name):
    make, draw = STATES[name]
    model = Net(lambda m, x: m.net(x) * draw(m.state), net=norm_net(), state=make())
    _, report = repaired(model)
    assert draw(model.state) == draw(make()) and not report.notes


class Perceptual:
    def __init__(self):
        self.nets = {"main": [norm_net()]}


def test_networks_in_helpers_and_parameters_in_closures_get_no_gradient():
    scale, helper = nn.Parameter(torch.ones(2)), Perceptual()
    report = fxguard.check(Net(lambda m, x: m.helper.nets["main"][0](x) * scale, helper=helper), X, batch=3)
    (net,) = helper.nets["main"]
    assert list(report.failing) == [1] and scale.grad is None
    assert net[1].num_batches_tracked == 0 and net[0].weight.grad is None


STEPS, LOG, TEACHER = 0, [], norm_net()


class ByName(nn.Module):
    calls, cache = 0, {}

    def forward(self, x, seen=[]):  # noqa: B006
        global STEPS
        STEPS += 1
        ByName.calls += 1
        ByName.last = x
        self.cache[len(self.cache)] = x
        seen.append(x)
        return Logged.apply(TEACHER(x))


class Logged(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        LOG.append(len(x))
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return grad


def test_globals_class_attributes_and_defaults_are_isolated():
    teacher = TEACHER
    assert list(fxguard.check(ByName(), X, batch=30).failing) == [1]
    assert (STEPS, LOG, ByName.calls, ByName.cache, ByName.forward.__defaults__) == (0, [], 0, {}, ([],))
    assert not hasattr(ByName, "last") and TEACHER is teacher
    assert teacher[1].num_batches_tracked == 0 and teacher[0].weight.grad is None


TICKS = [0]


def test_a_global_that_another_thread_writes_to_is_named_and_loses_nothing():
    started, stop, own = threading.Event(), threading.Event(), [0]

    def tick():
        while not stop.wait(0.001):
            TICKS[0] += 1
            own[0] += 1
            started.set()

    thread = threading.Thread(target=tick)
    thread.start()
    started.wait()
    try:
        report = fxguard.check(Net(lambda m, x: m.fc(x) * len(TICKS)), X, batch=8)
    finally:
        stop.set()
        thread.join()
    assert own == TICKS and "TICKS (a global that another thread uses)" in report.notes[0]


def test_a_method_that_forward_never_reaches_is_left_out():
    class Trained(nn.Linear):
        def fit(self):
            return next(batches)

    batches = (n for n in range(3))
    assert not fxguard.check(Trained(4, 4), X, batch=2).notes


@pytest.mark.filterwarnings("ignore")
def test_scripted_and_compiled_submodules():
    graphs = SimpleQueue()
    compiled = torch.compile(
        Net(lambda m, x: m.net(x.sin()), net=norm_net()), backend=lambda graph, inputs: graphs.put(graph) or graph
    )
    scripted = torch.jit.script(nn.Linear(4, 4))
    report = fxguard.check(nn.Sequential(scripted, compiled), X, batch=3)
    assert list(report.failing) == [1] and scripted.weight.grad is None and not drained(graphs)


def test_a_forward_that_deep_copies_a_tensor():
    report = fxguard.check(Net(lambda m, x: m.fc(x) + copy.deepcopy(torch.tensor(1.0))), X, batch=10**4)
    gc.collect()
    assert report.ok and not report.inferred


def test_an_object_among_the_inputs_is_isolated():
    cache = types.SimpleNamespace(count=0)
    repaired(Net(lambda m, x, cache: m.net(x) * count_up(cache), net=norm_net()), (X, cache))
    assert cache.count == 0


TAPS = {}


def tapped(way):
    """A hook fills a dict, and forward reads it."""
    net, taps = norm_net(), TAPS if way == "global" else {}
    hooks = {
        "closure": lambda module, args, out: taps.update({module: out}),
        "default": lambda module, args, out, taps=taps: taps.update({module: out}),
        "global": lambda module, args, out: TAPS.update({module: out}),
    }
    net[1].register_forward_hook(hooks[way])
    return Net(lambda m, x: (m.net(x), m.taps[m.net[1]]), net=net, taps=taps)


@pytest.mark.parametrize("way", ["closure", "default", "global"])
def test_a_hook_that_fills_a_dict_goes_on_working(way):
    model = tapped(way)
    patched, _ = repaired(model)
    assert not model.taps and patched(X[:1])[1].shape == (1, 6)
    model.taps.clear()


def test_what_cannot_be_isolated_is_named():
    helper = types.SimpleNamespace(ticks=(n for n in itertools.count()), lock=threading.Lock())
    (note,) = fxguard.check(nn.Sequential(Net(lambda m, x: x, helper=helper)), X, batch=2).notes
    assert note.endswith(": 0.helper.ticks (generator).")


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
    log, write = SimpleQueue(), WRITES[name]

    def body(m, x):
        write(m.table, m.fc(x))
        if len(x) == 3 and not private.faking():
            log.put(m.table.detach().clone())
        return m.fc(x)

    model = Net(body, table=nn.Parameter(torch.rand(4, 4) + 1))
    twin, before = copy.deepcopy(nn.ParameterList([model.table])), model.table.detach().clone()
    assert fxguard.check(model, X[:3], batch=4, mode="train").ok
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

    monkeypatch.setattr(fxguard.run.locate, "_TRUSTED", fxguard.run.locate._TRUSTED - {"sys"})
    model = Net(body, table=nn.Parameter(torch.ones(4, 4)))
    assert fxguard.check(model, X, batch=3).ok and model.table.all()


def test_a_large_tensor_that_is_new_for_each_run_ends_the_restarts(lending):
    keep = SimpleQueue()  # so that no two have the same address

    def example(size):
        keep.put(cache := types.SimpleNamespace(total=torch.zeros(4)))
        return torch.randn(size, 4), cache

    assert fxguard.check(Net(lambda m, x, cache: m.fc(x) + cache.total.add_(1)), example, batch=2, mode="eval").ok


def test_a_large_weight_that_is_only_read_is_not_copied():
    log = SimpleQueue()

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
    log = SimpleQueue()
    model = Net(lambda m, x: log.put(torch.utils.weak.TensorWeakRef(m.fc.weight)) or m.net(m.fc(x)), net=norm_net())
    with torch.autocast("cpu", torch.bfloat16):
        repaired(model)
        gc.collect()
        copies = drained(log)
        assert copies and not any(copy() is not None for copy in copies)


CHANGES = [
    "torch.set_default_dtype(torch.float64)",
    "torch.set_default_device('meta')",
    "torch.set_num_threads(2)",
    "torch.use_deterministic_algorithms(True, warn_only=True)",
    "torch.set_float32_matmul_precision('medium')",
    "torch.backends.cudnn.allow_tf32 = False",
    "torch.backends.cuda.matmul.allow_tf32 = True",
    "torch.backends.fp32_precision = 'ieee'",
    "torch.backends.cudnn.conv.fp32_precision = 'ieee'",
    "torch.backends.cuda.enable_flash_sdp(False)",
    "torch.backends.mkldnn.enabled = False",
    "torch.backends.mha.set_fastpath_enabled(False)",
    "torch.autograd.set_detect_anomaly(True)",
    "torch.set_flush_denormal(True)",
    "torch.set_printoptions(precision=1)",
    "torch.set_autocast_enabled('cpu', True)",
]


def observed():
    backends = torch.backends
    return (
        repr(torch.tensor([1 / 3])), torch.tensor(1e-40).item(), torch.get_default_dtype(), torch.get_num_threads(),
        torch.are_deterministic_algorithms_enabled(), torch.get_float32_matmul_precision(), backends.cudnn.allow_tf32,
        backends.cuda.matmul.allow_tf32, backends.fp32_precision, backends.cudnn.conv.fp32_precision,
        backends.cuda.flash_sdp_enabled(), backends.mkldnn.enabled, backends.mha.get_fastpath_enabled(),
        torch.is_anomaly_enabled(), torch.is_autocast_enabled("cpu"),
    )  # fmt: skip


@pytest.mark.parametrize("change", CHANGES)
def test_torchs_settings_are_put_back_after_each_run(change):
    def body(m, x):
        y = m.fc(x) + torch.ones(4)
        exec(change)
        return y

    before = observed()
    with settings.restored():  # only so that a failure here does not spread to other tests
        assert fxguard.check(Net(body), X, batch=3, mode="eval").ok
        assert observed() == before


def test_a_default_device_reaches_nothing_that_fxguard_makes():
    entries = [models_zoo.load(name) for name in ("point_cloud", "pooled_classifier", "experts")]
    with torch.device("meta"):
        for entry in entries:
            assert fxguard.transform(entry.model, entry.example, batch=20, **entry.options)[1].ok


def test_calls_that_overlap_in_threads_give_their_usual_reports():
    models = [nn.Sequential(*(nn.Sequential(nn.Dropout(), nn.BatchNorm1d(4)) for _ in range(n))) for n in (1, 2, 3)]
    filters, reports = list(warnings.filters), SimpleQueue()
    threads = [threading.Thread(target=lambda m=m: reports.put(fxguard.transform(m, X)[1].ok)) for m in models]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert drained(reports) == [True] * 3 and warnings.filters == filters
