"""An epoch on several ranks has its collectives answered for that many, with or without a process group."""

import threading

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler

import fxguard
from fxguard.core import private

X = torch.randn(4, 3)


@pytest.fixture(params=["no group", "a group of one"], autouse=True)
def group(request):
    if request.param == "no group":
        yield
        assert not dist.is_initialized()
        return
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield
    size = dist.get_world_size()
    dist.destroy_process_group()
    assert size == 1


def by_list(own):
    parts = [torch.empty_like(own) for _ in range(dist.get_world_size())]
    dist.all_gather(parts, own)
    return sum(map(len, parts))


def by_sum(own):
    count = torch.tensor(len(own))
    dist.all_reduce(count)
    return int(count)


def by_objects(own):
    counts = [None] * dist.get_world_size()
    dist.all_gather_object(counts, len(own))
    return sum(counts)


class Bank(nn.Linear):
    """The rows of all ranks together must divide 32."""

    def __init__(self, count):
        super().__init__(3, 2)
        self.count = count

    def forward(self, x):
        own = super().forward(x)
        rows = self.count(own.detach()) if dist.is_initialized() else len(own)
        return own + torch.ones(32).view(-1, rows).mean()


@pytest.mark.parametrize("count", [by_list, by_sum, by_objects])
def test_the_number_of_ranks_decides(count):
    two, three = (fxguard.check(Bank(count), X, batch=fxguard.Epoch(120, 4, True, ranks)) for ranks in (2, 3))
    assert two.ok and list(three.failing) == [4] and "as one of 3 ranks" in three.scope


def test_a_distributed_sampler_says_how_many_there_are():
    data = torch.randn(120, 3)
    loader = DataLoader(data, 4, sampler=DistributedSampler(data, num_replicas=3, rank=0))
    assert list(fxguard.check(Bank(by_list), loader).failing) == [4]


def test_a_model_that_has_kept_the_real_size_is_undecided():
    def by_a_kept_size(own):
        dist.all_gather([torch.empty_like(own)], own)
        return len(own)

    report = fxguard.check(Bank(by_a_kept_size), X, batch=fxguard.Epoch(120, 4, True, 3))
    assert not report.failing and "has kept the world size" in report.undecided.reason


def test_other_threads_see_what_is_real():
    from fxguard.isolate import sandbox, world

    seen, may_look, was_real = [], threading.Event(), dist.is_initialized()
    thread = threading.Thread(
        target=lambda: may_look.wait() and seen.append(dist.is_initialized() and dist.get_world_size())
    )
    thread.start()
    with sandbox.isolated(), world.of_size(3):
        may_look.set()
        thread.join()
        assert dist.get_world_size() == 3
    assert seen == [was_real]


def test_a_torch_that_does_not_allow_it_leaves_the_check_undecided(monkeypatch):
    monkeypatch.setitem(vars(private.ENLARGING_THE_WORLD), "fault", "it has no such name")
    report = fxguard.check(Bank(by_list), X, batch=fxguard.Epoch(120, 4, True, 3))
    assert private.ENLARGING_THE_WORLD.loss in report.undecided.reason
