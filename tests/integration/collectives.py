"""One of two gloo ranks, which compares a check's answers with the real ones. Usage: collectives.py RANK STORE_FILE"""

import datetime
import sys

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import fxguard
from fxguard.isolate import collectives, sandbox

rank = int(sys.argv[1])
dist.init_process_group("gloo", f"file://{sys.argv[2]}", datetime.timedelta(seconds=120), world_size=2, rank=rank)
X = torch.randn(4, 4)


def answers():
    found = [torch.tensor([3.0, 4.0]) for _ in range(4)]
    for tensor, operation in zip(found, ("SUM", "PRODUCT", "MAX", "MIN"), strict=True):
        dist.all_reduce(tensor, getattr(dist.ReduceOp, operation))
    slots = torch.zeros(4, 2)
    slots[2 * rank : 2 * rank + 2] = 5
    dist.all_reduce(slots)
    total = torch.ones(2)
    dist.reduce(total, 0)
    return [*found, slots, total if rank == 0 else None]


real = answers()
with sandbox.isolated(), collectives.answered_alone():
    torch.testing.assert_close(answers(), real)


def shares_a_width(model, x):
    width = torch.tensor(4 if rank == 0 else -1)
    dist.broadcast(width, 0)
    return model(x[:, : int(width)]).sum()


def shares_a_scale(model, x):
    scale = torch.full((), 1.0 - rank)
    dist.broadcast(scale, 0)
    return (model(x) * scale / scale).sum()


def shares_an_object(model, x):
    settings = [None if rank else {"scale": 2}]
    dist.broadcast_object_list(settings, src=0)
    return model(x).sum() * settings[0]["scale"]


def shuffles(model, x):
    order = torch.randperm(len(x))
    dist.broadcast(order, 0)
    dist.broadcast_object_list([1])
    return model(x[order]).sum()


for step in (shares_a_width, shares_a_scale, shares_an_object):
    report = fxguard.check(nn.Linear(4, 2), X, step=step, batch=3)
    assert not report.failing and ("only another rank" in report.undecided.reason if rank else report.ok), report
report = fxguard.check(nn.BatchNorm1d(4), X, step=shuffles, batch=3, mode="train")
assert list(report.failing) == [1] and not report.undecided, report

wrapped = DistributedDataParallel(nn.Linear(4, 2))
if rank:  # it would wait for ever in a real collective
    assert fxguard.check(wrapped, X, step=lambda _, x: wrapped(x).sum(), batch=3).ok
    report = fxguard.check(
        nn.Linear(4, 2), X, step=lambda m, x: functional.all_reduce(m(x), "sum", dist.group.WORLD).sum()
    )
    assert "functional collective" in report.undecided.reason, report
wrapped(X).sum().backward()

if torch.__version__ >= "2.7":
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    with pytest.raises(fxguard.UsageError, match="sharded"):
        fxguard.transform(fully_shard(nn.Linear(4, 2), mesh=init_device_mesh("cpu", (2,))), X)
dist.barrier()
dist.destroy_process_group()
