import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import fxguard
from support import Net, clean, hold, norm_net, same

X = torch.randn(4, 4)


def norm(cls=nn.BatchNorm1d, **options):
    layer = cls(4, **options)
    for tensor in (*layer.parameters(), *(b for b in layer.buffers() if b.dim())):
        tensor.data.uniform_(0.5, 2)
    return layer


def frozen(n, x):
    return (x - n.running_mean.clone()) / (n.running_var + n.eps).sqrt() * n.weight + n.bias


def by_running_statistics(m, x):
    return frozen(m.norm, m.fc(x))


class OwnForward(nn.BatchNorm1d):
    def forward(self, x):
        self.num_batches_tracked += 1
        return F.batch_norm(
            x, self.running_mean, self.running_var, bias=self.bias, weight=self.weight, training=self.training
        )


class CallsSuper(nn.BatchNorm1d):
    def forward(self, x):
        return super().forward(x.unsqueeze(2)).squeeze(2)


class SpeltOut(nn.BatchNorm1d):
    def forward(self, x):
        mean, var = self.running_mean, self.running_var
        if self.training:
            mean, var = x.mean(0), x.var(0, correction=0)
            self.running_mean.lerp_(mean.detach(), 0.1)
            self.running_var.lerp_(var.detach() * len(x) / (len(x) - 1), 0.1)
        return (x - mean) / (var + self.eps).sqrt() * self.weight + self.bias


class LowLevel(nn.BatchNorm1d):
    def forward(self, x):
        return torch.batch_norm(
            x, self.weight, self.bias, self.running_mean, self.running_var, True, 0.1, self.eps, False
        )


@pytest.mark.many_cases
@pytest.mark.parametrize("cls", [nn.BatchNorm1d, nn.SyncBatchNorm, OwnForward, CallsSuper, LowLevel, SpeltOut])
def test_one_value_uses_the_running_statistics_and_leaves_them(cls):
    model = Net(lambda m, x: m.norm(m.fc(x)), norm=norm(cls))
    patched, _ = hold(model, X, "FXG101", [1], right=by_running_statistics)
    before = [b.clone() for b in model.buffers()]
    patched(X[:1])
    same(list(model.buffers()), before, exact=True)


@pytest.mark.slow
def test_chunks_of_a_ghost_batch_norm():
    model = Net(lambda m, x: torch.cat([m.norm(part) for part in m.fc(x).split(4)]), norm=norm())

    def right(m, x):
        *full, last = m.fc(x).split(4)
        results = [m.norm(part) for part in full]
        return torch.cat([*results, frozen(m.norm, last.detach() if full else last)])  # a stray row's gradient stops

    hold(model, X, "FXG101", range(1, 61, 4), right=right, batch=60)


def test_every_site_is_found_and_grouped_but_not_a_guarded_one():
    model = Net(
        lambda m, x: m.last(m.guarded(x) if len(x := m.first(m.fc(x))) > 1 else x),
        first=norm(),
        guarded=norm(),
        last=norm(),
    )
    _, report = hold(model, X, "FXG101", [1], right=lambda m, x: frozen(m.last, frozen(m.first, m.fc(x))))
    assert [f.modules for f in report.findings] == [("first", "last")]


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("layer", [norm(track_running_stats=False), nn.GroupNorm(4, 4)])
def test_with_no_statistics_the_result_is_the_bias(layer, training):
    model = Net(lambda m, x: m.norm(m.fc(x)), norm=layer).train(training)
    patched, _ = hold(model, X, "FXG101", [1], right=lambda m, x: m.norm.bias.repeat(1, 1))
    same(patched(X[:1])[0], layer.bias)


class Fused(torch.autograd.Function):
    """Has no training flag, and divides Python numbers."""

    @staticmethod
    def forward(ctx, spread, centre, x, shift, gain):
        var, mean = torch.var_mean(x, 0, correction=0)
        spread.lerp_(var * (len(x) / (len(x) - 1)), 0.1)
        centre.lerp_(mean, 0.1)
        ctx.save_for_backward(x, shift, gain)
        return F.elu(F.batch_norm(x, None, None, gain.abs() + 1e-5, shift, True))

    @staticmethod
    def backward(ctx, grad):
        x, shift, gain = leaves = [t.detach().requires_grad_() for t in ctx.saved_tensors]
        with torch.enable_grad():
            return (
                None,
                None,
                *torch.autograd.grad(F.elu(F.batch_norm(x, None, None, gain.abs() + 1e-5, shift, True)), leaves, grad),
            )


def checked_first(*args):
    if len(args[2]) == 1:
        raise ValueError("a single sample per channel")
    return Fused.apply(*args)


@pytest.mark.parametrize("call", [Fused.apply, checked_first])
def test_a_fused_kernel_keeps_its_scale_and_activation(call):
    model = Net(
        lambda m, x: call(m.norm.running_var, m.norm.running_mean, m.fc(x), m.norm.bias, m.norm.weight), norm=norm()
    )
    model.norm.weight.data[::2] *= -1
    model.norm.bias.data -= 1.5

    def right(m, x):
        n = m.norm
        return F.elu((m.fc(x) - n.running_mean) / (n.running_var + 1e-5).sqrt() * (n.weight.abs() + 1e-5) + n.bias)

    hold(model, X, "FXG101", [1], right=right)


def gradient_passes(patched, run):
    patched.zero_grad()
    run(patched, X[:1].clone().requires_grad_()).sum().backward()
    return bool(patched[0].weight.grad.any())


@pytest.mark.parametrize("reentrant", [None, False, True])
@pytest.mark.parametrize(
    ("setting", "expected"), [("auto", [True] + [False] * 8 + [True]), ("pass", [True] * 10), ("stop", [False] * 10)]
)
def test_a_stray_value_gets_zero_gradient_for_eight_calls(setting, expected, reentrant):
    patched, _ = fxguard.transform(norm_net(), X, batch=2, mode="train", settings={"batch-norm.gradient": setting})

    def run(model, x):
        return model(x) if reentrant is None else checkpoint(model, x, use_reentrant=reentrant)

    seen = [gradient_passes(patched, run)]
    patched(X)
    fxguard.check(patched, X, batch=1)
    assert seen + [gradient_passes(patched, run) for _ in range(9)] == expected


def test_two_values_per_channel_are_fine():
    clean(Net(lambda m, x: m.norm(m.fc(x).view(-1, 2, 2)), norm=nn.BatchNorm1d(2)), X)
    clean(norm_net(), X, batch=range(2, 9))
