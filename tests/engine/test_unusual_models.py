"""Modules that are ordinary to their authors, and unusual to a tool that watches them."""

import collections
import dataclasses
import enum
import functools
import types

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import fxguard
from support import Net, codes, needs_script, norm_net

X = torch.randn(4, 4)
Pair = collections.namedtuple("Pair", "a b")


class Colour(enum.Enum):
    RED = 1


class NoEquality:
    __hash__ = None

    def __eq__(self, other):
        raise TypeError("not comparable")


class Scale(torch.autograd.Function):
    """Takes anything beside its tensor, and hands it back."""

    @staticmethod
    def forward(ctx, x, extra):
        return x.view(len(x), -1) * 2, extra

    @staticmethod
    def backward(ctx, grad, _):
        return grad * 2, None


class Tagged(torch.Tensor):
    pass


@dataclasses.dataclass(frozen=True)
class Checked:
    value: torch.Tensor

    def __post_init__(self):
        assert isinstance(self.value, torch.Tensor)


class OnlyTensors(list):
    def __init__(self, items):
        assert all(isinstance(item, torch.Tensor) for item in items)
        super().__init__(items)


def assigned(y, index):
    y = y.clone()
    y[index] = 0
    return y


def with_cycle(y):
    result = {"y": y}
    result["all"] = result
    return result


def gradient_of(y):
    with torch.enable_grad():
        y = y if y.requires_grad else y.requires_grad_()
        return torch.autograd.grad(y.sin().sum(), y, create_graph=True)[0]


def recovering(y):
    try:
        return y.view(7, 9)
    except RuntimeError:
        return y


# Each takes a batch of four features, at any size.
ENDINGS = {
    "numpy index": lambda y: y[:, np.arange(4)[::-1].copy()],
    "numpy rows": lambda y: y[np.arange(len(y))],
    "numpy mask": lambda y: y[:, np.array([True, False, True, True])],
    "numpy pair of indices": lambda y: y[np.zeros(2, int), np.array([1, 2])],
    "numpy assignment": lambda y: assigned(y, (slice(None), np.array([0, 2]))),
    "numpy numbers": lambda y: y.view(np.int64(-1), np.int32(4))[:, np.int64(1) :] * np.float32(2),
    "numpy operand": lambda y: y.detach() * np.arange(4),
    "numpy result": lambda y: y.detach().numpy(),
    "list index": lambda y: y[:, [3, 1]][[0]],
    "range index": lambda y: y[range(len(y)), :],
    "tensor as a bound": lambda y: y[:, : torch.tensor(2)].unfold(1, torch.tensor(1), torch.tensor(1)),
    "tensor as an axis": lambda y: y[:, :, None].squeeze(torch.tensor(2)),
    "tensor as a length": lambda y: y.view(torch.tensor(-1), torch.tensor(4)),
    "keywords only": lambda y: torch.squeeze(input=torch.chunk(input=y, chunks=2, dim=1)[0][..., None], dim=-1),
    "nonzero by keyword": lambda y: y + len(torch.nonzero(input=torch.ones(2))),
    "view as a type": lambda y: y.detach().view(torch.int32),
    "kernel given an array": lambda y: Scale.apply(y, np.arange(3))[0],
    "kernel given no equality": lambda y: Scale.apply(y, NoEquality())[0],
    "kernel given a dict": lambda y: Scale.apply(y, {"colour": Colour.RED, "rows": len(y)})[0],
    "kernel given a number or None": lambda y: Scale.apply(y, len(y) if len(y) == 4 else None)[0],
    "generator": lambda y: y + torch.randn(y.shape, generator=torch.Generator().manual_seed(0)),
    "complex": lambda y: torch.fft.rfft(y),
    "sparse": lambda y: torch.sparse.mm(torch.eye(4).to_sparse(), y.T).T,
    "sparse result": lambda y: y.to_sparse(),
    "sparse mask": lambda y: (y > 0).to_sparse().to_dense() * y,
    "csr": lambda y: (torch.eye(4).to_sparse_csr() @ y.T).T,
    "nested": lambda y: torch.nested.as_nested_tensor(list(y)).to_padded_tensor(0.0),
    "jagged": lambda y: torch.nested.as_nested_tensor(list(y[..., None]), layout=torch.jagged).sin().values(),
    "quantised": lambda y: torch.quantize_per_tensor(y.detach(), 0.1, 0, torch.qint8),
    "eight bits": lambda y: y.detach().to(torch.float8_e4m3fn),
    "subclass": lambda y: y.as_subclass(Tagged).sin(),
    "vmap": lambda y: torch.vmap(lambda row: torch.where(row > 0, row, row.sin()))(y),
    "jacobian": lambda y: torch.vmap(torch.func.jacrev(torch.sin))(y),
    "autograd inside": gradient_of,
    "checkpoint": lambda y: checkpoint(torch.sin, y, use_reentrant=False),
    "distribution": lambda y: torch.distributions.Normal(y, 1.0).log_prob(y * 2),
    "caught error": recovering,
    "printing": lambda y: (y, f"{y} {y.sum():.2f}"),
    "named tuple": lambda y: Pair(y, y.max(1)),
    "checking dataclass": Checked,
    "checking list": lambda y: OnlyTensors([y]),
    "read-only mapping": lambda y: types.MappingProxyType({"y": y}),
    "odd keys": lambda y: {Colour.RED: y, (1, 2): None, 3: {y.dtype}},
    "object": lambda y: types.SimpleNamespace(y=y),
    "lazy results": lambda y: (row for row in [y]),
    "nothing": lambda y: None,
    "shape": lambda y: y.shape,
    "zero width": lambda y: F.pad(y[:, :0], (1, 1)),
}


class Shell(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4))

    def forward(self, x):
        return self.net(x)


class ByCall(Shell):
    def __call__(self, x):
        return self.net(x)


class Static(Shell):
    class Double(nn.Module):
        @staticmethod
        def forward(x):
            return x * 2

    def forward(self, x):
        return self.Double()(self.net(x))


class Partial(Shell):
    def scaled(self, x, scale):
        return self.net(x) * scale

    forward = functools.partialmethod(scaled, scale=2)


class ByProperty(Shell):
    @property
    def forward(self):
        return self.net


class Equal(Shell):
    def __eq__(self, other):
        return isinstance(other, Equal)

    def __hash__(self):
        return 0


class Empty(Shell):
    def __len__(self):
        return 0


class Delegating(Shell):
    def __getattr__(self, name):
        try:
            return super().__getattr__(name)
        except AttributeError:
            return getattr(super().__getattr__("net"), name)


class Growing(Shell):
    def forward(self, x):
        if not hasattr(self, "late"):
            self.late = nn.BatchNorm1d(4).train(self.training)
        return self.late(x)


class Stubborn(Shell):
    def train(self, mode=True):
        super().train(mode)  # and returns nothing


class Slotted(Shell):
    __slots__ = ("scale",)

    def __init__(self):
        super().__init__()
        self.scale = 2

    def forward(self, x):
        return self.net(x) * self.scale


class Abstract(Shell, collections.abc.Sized):
    def __len__(self):
        return 1


@dataclasses.dataclass(eq=False)
class Declared(Shell):
    width: int = 4

    def __post_init__(self):
        Shell.__init__(self)


def with_own_forward():
    model = Shell()
    model.forward = functools.partial(Shell.forward, model)
    return model


def shared_twice():
    layer = nn.BatchNorm1d(4)
    return nn.Sequential(layer, nn.Tanh(), layer)


def with_hooks():
    model = Shell()
    model.register_forward_hook(lambda module, args, kwargs, output: output * 2, with_kwargs=True)
    model.net.register_full_backward_hook(lambda module, grad_in, grad_out: None)
    return model


MODELS = {
    **{cls.__name__: cls for cls in (ByCall, Static, Partial, ByProperty, Equal, Empty, Delegating, Growing)},
    **{cls.__name__: cls for cls in (Stubborn, Slotted, Abstract, Declared)},
    **{build.__name__: build for build in (with_own_forward, shared_twice, with_hooks)},
    "lazy": lambda: nn.Sequential(nn.LazyLinear(4), nn.LazyBatchNorm1d()),
    "weight norm": lambda: nn.Sequential(nn.utils.parametrizations.weight_norm(nn.Linear(4, 4)), nn.BatchNorm1d(4)),
    "scripted root": lambda: torch.jit.script(norm_net()),
    "scripted child": lambda: nn.Sequential(nn.Tanh(), torch.jit.script(norm_net())),
    "scripted leaf": lambda: nn.Sequential(nn.Tanh(), torch.jit.script(nn.BatchNorm1d(4))),
    "traced": lambda: torch.fx.symbolic_trace(norm_net()),
}


def assert_fails_at_one_alone(model):
    report = fxguard.check(model, X, batch=6)
    assert list(report.failing) == [1] and not report.undecided and not report.notes, report
    return report


@pytest.mark.many_cases
@pytest.mark.parametrize("name", ENDINGS)
def test_an_unusual_call_hides_no_fault_and_makes_none(name):
    report = assert_fails_at_one_alone(Net(lambda m, x: ENDINGS[name](m.norm(m.fc(x))), norm=nn.BatchNorm1d(4)))
    assert codes(report) == ["FXG101"], report


@pytest.mark.many_cases
@pytest.mark.parametrize("name", [pytest.param(n, marks=needs_script if "scripted" in n else ()) for n in MODELS])
def test_an_unusual_class_hides_no_fault_and_makes_none(name):
    assert_fails_at_one_alone(MODELS[name]())


def test_an_output_that_holds_itself_decides_nothing():
    report = fxguard.check(Net(lambda m, x: with_cycle(m.fc(x))), X, batch=6)
    assert not report.findings and report.undecided == report.checked and "own error" in report.undecided.reason


class Meter(nn.Module):
    """As in torchmetrics, the instance wraps its own method, which no repair can then be put in."""

    def __init__(self, body):
        super().__init__()
        update, self.body = self.update, body
        self.update = functools.wraps(update)(lambda *args: update(*args))

    def update(self, *args):
        return self.body(*args)

    def forward(self, *args):
        return self.update(*args)


def same_shapes(a, b):
    if a.shape != b.shape:
        raise ValueError("the shapes differ")


def test_a_failure_in_a_wrapped_method_is_traced_to_its_cause():
    model = Net(lambda m, x: m.meter(y := m.fc(x)[:, :1].squeeze(), x[:, 0]) or y, meter=Meter(same_shapes))
    _, report = fxguard.transform(model, X, batch=4)
    assert codes(report) == ["FXG201"] and list(report.failing) == [1] and report.ok, report


def test_a_squeeze_that_cannot_be_tried_is_not_called_harmless():
    report = fxguard.check(Meter(lambda x: x[..., None].squeeze().softmax(0).sum()), X, batch=4)
    assert list(report.undecided) == [1] and "squeeze" in report.undecided.reason and not report.notes, report


@pytest.mark.libraries
@pytest.mark.parametrize("name", ["MeanSquaredError", "MeanAbsoluteError", "CosineSimilarity"])
def test_a_torchmetrics_metric(name):
    metric = getattr(pytest.importorskip("torchmetrics"), name)()
    assert_fails_at_one_alone(Net(lambda m, x: m.metric(m.norm(x), x), norm=nn.BatchNorm1d(4), metric=metric))
