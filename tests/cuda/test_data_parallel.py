"""Verdicts against torch's own DataParallel: with its copies made on the CPU, and on a real GPU if there is one."""

import gc
import weakref
from dataclasses import dataclass
from queue import SimpleQueue

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import cpu_data_parallel
import fxguard
from support import Net, clean, codes, drained, norm_net

SIZES = range(1, 13)


@pytest.fixture(params=["on the CPU", pytest.param("real", marks=pytest.mark.cuda)])
def parallel(request):
    """Wraps a model. The inputs stay on the CPU, as a wrapper allows."""
    if request.param == "real":
        yield lambda model, replicas, dim=0: nn.DataParallel(model.cuda(), [0] * replicas, dim=dim)
    else:
        with cpu_data_parallel.imitated():
            yield cpu_data_parallel.wrap


class Takes(nn.Module):
    def __init__(self, body):
        super().__init__()
        self.fc, self.body = nn.Linear(4, 4), body

    def forward(self, x, other=None):
        return self.body(self.fc(x), other)


@dataclass
class Extra:
    shift: torch.Tensor


def really_fails(wrapper, make, axis=0):
    """Where it raises, or returns another number of rows."""
    failing = []
    for size in SIZES:
        args, kwargs = make(size)
        try:
            output = wrapper(*args, **kwargs)
        except (RuntimeError, TypeError, IndexError, ValueError):
            output = None
        if output is None or (axis is not None and output.size(axis) != size):
            failing.append(size)
    return failing


def rows(n):
    return torch.randn(n, 4)


UNBATCHED = {"batch_dim": (0, None)}
SCATTERED = {
    "a flag by keyword": (lambda y, o: y, lambda n: ((rows(n),), {"other": True}), {}, [1, 2, 3, 5, 6, 9]),
    "a flag by position": (lambda y, o: y, lambda n: ((rows(n), True), {}), {}, []),
    "only keywords": (lambda y, o: y, lambda n: ((), {"x": rows(n), "other": True}), {}, []),
    "a tensor by keyword": (lambda y, o: y + o, lambda n: ((rows(n),), {"other": rows(n)}), {}, []),
    "a 0-d input": (lambda y, o: y * o, lambda n: ((rows(n), torch.tensor(2.0)), {}), {}, SIZES),
    "a matrix": (lambda y, o: y @ o, lambda n: ((rows(n), torch.eye(4)), {}), UNBATCHED, SIZES),
    "one row for all": (lambda y, o: y + o, lambda n: ((rows(n), torch.ones(1, 4)), {}), UNBATCHED, SIZES[1:]),
    "a copy for each": (lambda y, o: y @ o[0], lambda n: ((rows(n), torch.eye(4).repeat(4, 1, 1)), {}), UNBATCHED, []),
    "a dataclass": (lambda y, o: y + o.shift.to(y), lambda n: ((rows(n), Extra(rows(n))), {}), {}, SIZES[1:]),
    "a list of numbers": (
        lambda y, o: y + y.new_tensor(o)[:, None], lambda n: ((rows(n), list(range(n))), {}), {}, SIZES[1:],
    ),
    "a list that is ignored": (lambda y, o: y, lambda n: ((rows(n), ["name"] * n), {}), {}, []),
}  # fmt: skip


@pytest.mark.parametrize("name", SCATTERED)
def test_what_scatter_does_to_the_inputs(parallel, name):
    body, make, options, failing = SCATTERED[name]
    wrapper, (args, kwargs) = parallel(Takes(body), 4), make(8)
    report = fxguard.check(wrapper, args, example_kwargs=kwargs, batch=SIZES, **options)
    assert list(report.failing) == really_fails(wrapper, make) == list(failing), report
    assert codes(report) == (["FXG307"] if failing else [])


def time_first(n):
    return (torch.randn(5, n, 4),), {}


@pytest.mark.parametrize("example", [time_first(4)[0], lambda n: time_first(n)[0]], ids=["tensor", "function"])
def test_along_axis_1(parallel, example):
    wrapper = parallel(Takes(lambda y, o: y), 2, dim=1)
    assert fxguard.check(wrapper, example, batch=SIZES).ok and not really_fails(wrapper, time_first, axis=1)


@pytest.mark.parametrize("body", [lambda y, o: y.transpose(0, 1), lambda y, o: y.mean((0, 2))])
def test_along_axis_1_an_output_with_its_batch_first_fails(parallel, body):
    report = fxguard.check(parallel(Takes(body), 2, dim=1), time_first(4)[0], batch=SIZES)
    assert codes(report) == ["FXG306"] and 3 in report.failing


def test_along_axis_1_a_scalar_is_repaired(parallel):
    wrapper = parallel(Takes(lambda y, o: y.mean()), 2, dim=1)
    patched, report = fxguard.transform(wrapper, time_first(4)[0], batch=SIZES)
    assert list(report.failing) == really_fails(wrapper, time_first, axis=None) == list(SIZES) and report.ok
    assert not really_fails(patched, time_first, axis=None) and patched(*time_first(4)[0]).shape == (1, 2)


def test_a_wrapper_inside_the_model(parallel):
    model = nn.Sequential(parallel(norm_net(), 3), nn.Tanh())
    patched, report = fxguard.transform(model, rows(6), batch=SIZES, mode="train")
    make = lambda n: ((rows(n),), {})  # noqa: E731
    assert list(report.failing) == really_fails(model, make) == [1, 2, 3, 5, 7]
    assert [(f.code, f.module, f.fixed) for f in report.findings] == [("FXG101", "0.module.1", True)]
    assert report.ok and not really_fails(patched, make)


@pytest.mark.parametrize("inplace", [False, True])
def test_replicas_are_freed_without_the_garbage_collector(parallel, inplace):
    log = SimpleQueue()

    def body(m, x):
        log.put(weakref.ref(m.fc.weight))
        return m.net(m.fc(x)).mean()

    patched, report = fxguard.transform(parallel(Net(body, net=norm_net()), 4), rows(8), batch=8, inplace=inplace)
    assert codes(report) == ["FXG101", "FXG103"] and report.ok
    drained(log)
    gc.disable()
    try:
        patched(rows(7)).mean().backward()
        copies = drained(log)
        assert len(copies) == 4 and not any(copy() is not None for copy in copies[1:])
    finally:
        gc.enable()


def sent_to_the_cpu(m, x):
    y = m.fc(x).to("cpu")
    y = y.tanh()
    return y * 2


def follows_its_input(m, x):
    mask = torch.ones(len(x))
    return mask.cuda() if x.is_cuda else mask


def made_with_no_device(m, x):
    mask = torch.ones(len(x))
    mask = mask.flip(0)
    return mask * 2


@pytest.mark.parametrize(
    ("body", "target", "fails"),
    [
        (lambda m, x: m.fc(x).argmax(1).cpu(), "cpu", True),
        (sent_to_the_cpu, "cpu", True),
        (made_with_no_device, "cuda", True),
        (lambda m, x: torch.ones(len(x), device=x.device), "cuda", False),
        (lambda m, x: torch.ones(len(x)).to(m.where), "cuda", False),
        (lambda m, x: m.fc(x).cpu().to(x.device), "cuda", False),
        (lambda m, x: m.fc(x).cpu().type_as(x), "cuda", False),
        (lambda m, x: torch.ones(len(x)).type(x.type()), "cpu", False),
        (follows_its_input, "cuda", False),
    ],
)
def test_an_output_on_the_cpu_is_foreseen_from_a_run_on_the_cpu(body, target, fails):
    report = fxguard.check(Net(body, where="cpu"), rows(4), batch=4, replicas=2, device="cpu", target=target)
    assert codes(report) == (["FXG306"] if fails else [])


class Synchronised(nn.BatchNorm1d):
    """Has the mark of Synchronized-BatchNorm-PyTorch's layers, which count over all replicas once they are told to."""

    _is_parallel = False

    def forward(self, x):
        return F.batch_norm(x, self.running_mean, self.running_var, self.weight, self.bias, self.training)


def test_a_norm_that_counts_over_all_replicas():
    _, report = fxguard.transform(Synchronised(4), rows(4), batch=16, replicas=4, device="cpu")
    assert codes(report) == ["FXG101"] and list(report.failing) == list(report.remaining) == [1]
    clean(Synchronised(4), rows(4)[..., None].repeat(1, 1, 2), replicas=4)
    never_told = cpu_data_parallel.wrap(Synchronised(4), 4)
    assert list(fxguard.check(never_told, rows(4), batch=16, device="cpu").failing) == [1, 2, 3, 4, 5, 7, 10, 13]
