"""A check leaves the state that the caller's model can reach as it was, whatever the model does."""

import collections
import copy
import functools
import gc
import hashlib
import random
import sys
import threading
import types
from dataclasses import dataclass
from queue import SimpleQueue

import numpy as np
import pytest
import torch
from torch import nn

import fxguard
from fxguard.core.code import is_users_module
from support import Net, caveats, drained, needs_script, norm_net, repaired

X = torch.randn(4, 4)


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


@pytest.mark.many_cases
@pytest.mark.parametrize("name", STATES)
def test_state_of_any_type_is_isolated(name):
    make, draw = STATES[name]
    model = Net(lambda m, x: m.net(x) * draw(m.state), net=norm_net(), state=make())
    _, report = repaired(model)
    assert draw(model.state) == draw(make()) and not caveats(report)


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


@pytest.mark.slow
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
@needs_script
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
    helper = types.SimpleNamespace(ticks=hashlib.md5(), lock=threading.Lock())
    (note,) = fxguard.check(nn.Sequential(Net(lambda m, x: x, helper=helper)), X, batch=2).notes
    assert note.endswith(": 0.helper.ticks (HASH).")


def test_a_library_that_was_installed_into_a_folder_is_not_the_users_code(tmp_path, monkeypatch):
    for name in ("installed_there", "written_there"):
        (tmp_path / f"{name}.py").write_text("")
    (tmp_path / "installed_there-1.dist-info").mkdir()
    (tmp_path / "installed_there-1.dist-info" / "RECORD").write_text("installed_there.py,,\n")
    for name in ("installed_there", "written_there"):
        monkeypatch.setitem(sys.modules, name, types.SimpleNamespace(__file__=str(tmp_path / f"{name}.py")))
    assert not is_users_module("installed_there") and is_users_module("written_there")
