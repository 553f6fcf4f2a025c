"""The classes of the models in `stored/repairs-*.pt`. A repair is tied to the calls in a forward, so never edit one."""

import torch
import torch.nn.functional as F
from torch import nn


class SpeltOutNorm(nn.BatchNorm1d):
    def forward(self, x):
        mean, var = self.running_mean, self.running_var
        if self.training:
            mean, var = x.mean(0), x.var(0)
            self.running_mean.lerp_(mean.detach(), 0.1)
            self.running_var.lerp_(var.detach(), 0.1)
        return (x - mean) / (var + self.eps).sqrt() * self.weight + self.bias


class _Fused(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight, mean, var):
        ctx.save_for_backward(x, weight)
        return F.batch_norm(x, mean, var, weight, None, True).relu()

    @staticmethod
    def backward(ctx, grad):
        with torch.enable_grad():
            x, weight = (t.detach().requires_grad_() for t in ctx.saved_tensors)
            y = F.batch_norm(x, None, None, weight, None, True).relu()
        return *torch.autograd.grad(y, (x, weight), grad), None, None


class FusedNorm(nn.BatchNorm1d):
    def forward(self, x):
        return _Fused.apply(x, self.weight, self.running_mean, self.running_var)


class _Doubling(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, refusal):
        rows = len(x)
        if {"step": rows > 4 and rows % 4, "limit": rows > 4, "empty": not rows}[refusal]:
            raise RuntimeError(f"cannot take {rows} rows")
        return x * 2

    @staticmethod
    def backward(ctx, grad):
        return grad * 2, None


class Stepped(nn.Linear):
    def forward(self, x):
        return _Doubling.apply(F.linear(x, self.weight), "step")


class Limited(nn.Linear):
    def forward(self, x):
        return _Doubling.apply(F.linear(x, self.weight), "limit")


class NeedsRows(nn.Linear):
    def forward(self, x, keep):
        return _Doubling.apply(F.linear(x, self.weight)[keep == 1], "empty")


class Scalars(nn.Linear):
    def forward(self, x):
        return F.linear(x, self.weight).mean(), 5


def pooled(x):
    return x[..., None].squeeze()


class Squeezing(nn.Linear):
    def forward(self, x):
        return pooled(super().forward(x))


class Crossing(nn.Linear):
    def forward(self, x):
        return torch.cross(F.linear(x, self.weight), x[:, :3])


class Viewing(nn.Linear):
    def forward(self, x, keep):
        return F.linear(x, self.weight)[keep == 1].view(int(keep.sum()), -1)


class MeanLoss(nn.Linear):
    def forward(self, x, keep):
        return F.linear(x, self.weight)[keep == 1].mean()


class L1Loss(nn.Linear):
    def forward(self, x, keep):
        return F.l1_loss(F.linear(x, self.weight)[keep == 1], x[keep == 1])


class RatioLoss(nn.Linear):
    def forward(self, x, keep):
        return F.linear(x, self.weight)[keep == 1].sum() / keep.sum()


class Centred(nn.Linear):
    def forward(self, x, keep):
        y = F.linear(x, self.weight)[keep == 1]
        return y - y.amax(0)


class Padding(nn.Linear):
    def forward(self, x):
        return F.pad(F.linear(x, self.weight)[:, None], (1, 1), "reflect")


class HalfNorm(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc, self.norm = nn.Linear(4, 4), nn.BatchNorm1d(2)

    def forward(self, x):
        return self.norm(self.fc(x).view(-1, 2, 2).half())


class DivisorKernel(torch.autograd.Function):
    """Has the marks of detectron2's deformable convolution, which lowers its step to a divisor of the batch."""

    @staticmethod
    def _cal_im2col_step(rows, step):
        return max(n for n in range(1, step + 1) if rows % n == 0)

    @staticmethod
    def forward(ctx, x, im2col_step=32):
        return torch.cat([part * 2 for part in x.split(DivisorKernel._cal_im2col_step(len(x), im2col_step))])

    @staticmethod
    def backward(ctx, grad):
        return grad * 2, None


class Dividing(nn.Linear):
    def forward(self, x):
        return DivisorKernel.apply(F.linear(x, self.weight), 32)


class TidiedColumns(nn.Module):
    def __init__(self):
        super().__init__()
        self.items, self.shops = nn.Embedding(5, 3), nn.Embedding(5, 3)

    def tidy(self, *columns):
        return [column.squeeze() for column in columns]

    def forward(self, *columns):
        items, shop, *_ = self.tidy(*columns)
        return self.items(items).cumsum(1)[:, -1, :] + self.shops(shop)


def columns(batch, length=6):
    generator = torch.Generator().manual_seed(length)
    return torch.randint(5, (batch, length), generator=generator), torch.randint(5, (batch, 1), generator=generator)


class Normalised(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc, self.norm = nn.Linear(4, 4), nn.BatchNorm1d(4)

    def forward(self, x):
        left, right = self.fc(x).chunk(2, 1)
        return self.norm(torch.cat([right, left], 1))


class RestoresItself(Normalised):
    def __setstate__(self, state):
        super().__setstate__(state)


class ReducesItself(Normalised):
    def __reduce__(self):
        return ReducesItself, (), self.__dict__


class CopiesItself(Normalised):
    def __deepcopy__(self, memo):
        twin = CopiesItself()
        twin.load_state_dict(self.state_dict())
        return twin


def doubling_hook(module, inputs, output):
    return 2 * output


class HookByModule:
    """Knows its module by identity, as a hook that looks up a layer's name does."""

    def __init__(self, module):
        self.factors = {module: 3}

    def __call__(self, module, inputs, output):
        return self.factors[module] * output


class OwnNorm(nn.BatchNorm1d):
    def forward(self, x):
        return F.batch_norm(x, self.running_mean, self.running_var, self.weight, self.bias, self.training)
