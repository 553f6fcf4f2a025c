"""One of two gloo ranks, of which only rank 1 meets the fault. Usage: ranks.py RANK STORE_FILE"""

import datetime
import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.nn.functional import all_gather
from torch.nn.parallel import DistributedDataParallel

import fxguard
from fxguard import models_zoo
from fxguard.core import private

rank = int(sys.argv[1])
dist.init_process_group("gloo", f"file://{sys.argv[2]}", datetime.timedelta(seconds=120), world_size=2, rank=rank)


def sharded(model):
    return fully_shard(model, mesh=init_device_mesh("cpu", (2,)))


def norm_net():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 6), nn.BatchNorm1d(6), nn.Linear(6, 2)), (torch.randn(4, 4),)


def zoo(name):
    return lambda: (models_zoo.load(name).model, models_zoo.load(name).example)


WRAPPERS = [(None, DistributedDataParallel), (DistributedDataParallel, None)]
if torch.__version__ >= "2.7":  # before that, FSDP2 does not run on the CPU
    WRAPPERS.append((None, sharded))
for build in (norm_net, zoo("language_model"), zoo("adaptive_softmax")):
    for before, after in WRAPPERS:
        model, example = build()
        patched, report = fxguard.transform(
            before(model) if before else model, example, batch=4, mode="train", device="cpu"
        )
        assert report.ok and report.findings[0].fixed, report
        patched = after(patched) if after else patched
        assert private.is_sharded(patched) == (after is sharded)
        optimizer = torch.optim.SGD(patched.parameters(), 0.05)
        for step in range(4):
            optimizer.zero_grad()
            patched(*(t[: 1 if rank and step % 2 else None] for t in example)).square().mean().backward()
            assert all(p.grad is not None for p in patched.parameters())
            optimizer.step()
        weights = torch.cat(
            [(p.full_tensor() if after is sharded else p).detach().flatten() for p in patched.parameters()]
        )
        both = [torch.empty_like(weights) for _ in range(2)]
        dist.all_gather(both, weights)
        assert torch.equal(*both) and weights.isfinite().all()

synchronised = nn.SyncBatchNorm.convert_sync_batchnorm(norm_net()[0])
assert rank or not fxguard.check(synchronised, torch.randn(4, 4), batch=4, device="cpu").findings


def gathering_loss(output, target):
    """Its backward scatters. Only rank 0 runs it, and gets the same gradient each time, or parity would fail."""
    return (output @ torch.cat(all_gather(output)).T).logsumexp(1).mean()


if rank == 0:
    _, report = fxguard.transform(norm_net()[0], (torch.randn(4, 4),) * 2, loss=gathering_loss, batch=4, device="cpu")
    assert list(report.failing) == [1] and report.ok, report
dist.barrier()
dist.destroy_process_group()
