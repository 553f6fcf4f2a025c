from collections import namedtuple
from dataclasses import dataclass

import pytest
import torch

import fxguard
from fxguard.core import tree
from support import Net, clean, hold

X = torch.randn(4, 4)
KEEP = torch.tensor([True, False, False, False])
Pair = namedtuple("Pair", "loss count")


def test_scalars_anywhere_come_out_1d_with_one_dtype():
    def body(m, x, keep):
        loss = m.fc(x[keep]).mean() if keep.any() else 0
        return [x, {"pair": Pair(loss, int(keep.sum())), "flag": bool(keep.any())}]

    def right(m, x, keep):
        loss = (m.fc(x).mean(1) * keep).sum(0, keepdim=True) / keep.sum()
        return x, loss, keep.sum(0, keepdim=True), keep.any(0, keepdim=True)

    patched, _ = hold(Net(body), (X, KEEP), "FXG103", range(1, 13), right=right, replicas=2)
    for dtype in (torch.float32, torch.float64):
        replicas = [patched.to(dtype)(X[i : i + 2].to(dtype), KEEP[i : i + 2]) for i in (0, 2)]
        for output in replicas:
            assert type(output[1]["pair"]) is Pair
            assert [(t.shape, t.dtype) for t in tree.tensors(output[1])] == [
                ((1,), d) for d in (dtype, torch.int64, torch.bool)
            ]


def test_a_loss_that_is_zero_only_in_eval():
    patched, report = fxguard.transform(
        Net(lambda m, x: (x, m.fc(x).mean() if m.training else 0)), X, batch=4, replicas=2
    )
    assert report.ok and patched.eval()(X)[1].dtype == torch.float32


def test_one_device_gathers_nothing():
    clean(Net(lambda m, x: (m.fc(x).mean(), 0, "name")), X)


@dataclass
class Result:
    scores: torch.Tensor


@pytest.mark.parametrize(
    ("body", "first"),
    [
        (lambda m, x: Result(m.fc(x)), 1),
        (lambda m, x: (m.fc(x), "name"), 1),
        (lambda m, x: m.fc(x).T, 2),
        (lambda m, x: list(m.fc(x)), 2),
    ],
)
def test_what_data_parallel_cannot_gather_is_reported(body, first):
    hold(Net(body), X, "FXG306", range(first, 13), repaired=False, replicas=2)


def test_what_it_can_gather_is_not():
    clean(Net(lambda m, x: {"a": [m.fc(x), None], "b": Pair(x, x.mean(0, keepdim=True))}), X, replicas=3)
