"""Healthy jobs of several ranks run to their end, whether each step is computed or replayed."""

import pytest

from dry_runs import LONG, REPLAYING, dry_run, line_of, on_ranks, only_error
from fxguard.script.orders import Budgets

pytestmark = pytest.mark.slow

NET = """
    net = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Linear(8, 1))
"""
WRAPPED = """
    model = DDP(net)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)

    def update(loss):
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
"""
SAME_WEIGHTS = """
    own = torch.cat([weight.detach().flatten() for weight in net.parameters()])
    everyone = [torch.empty_like(own) for _ in range(size)]
    dist.all_gather(everyone, own)
    assert all(torch.equal(own, other) for other in everyone)
"""
#: Rank 1 computes steps that rank 0 replays, since each of its batches has a new extreme.
UNLIKE_STEPS = """
    data = torch.randn(320, 4) * (2.0 ** (torch.arange(320) // 40)).view(-1, 1) ** rank
    loader = DataLoader(data, 8)
"""


def assert_healthy(report, ranks=2):
    assert report.ok and not report.notes and not report.findings, (report.verdict, report.findings, report.log)
    assert len(report.ranks) == ranks and report.steps_replayed


def test_ranks_keep_equal_weights_while_one_computes_what_another_replays():
    loop = "for x in loader:\n    update(model(x).square().mean())\n"
    report = dry_run(on_ranks(NET, WRAPPED, UNLIKE_STEPS, loop, SAME_WEIGHTS))
    assert_healthy(report)
    assert report.ranks[1].steps_computed > report.ranks[0].steps_computed
    assert "Ran 2 ranks on gloo" in report.scope


@pytest.mark.parametrize(
    "keywords", ["", "find_unused_parameters=True", "static_graph=True", "gradient_as_bucket_view=True"]
)
def test_computed_gradients_are_those_of_the_whole_batch(keywords):
    script = f"""
        torch.manual_seed(0)
        net = nn.Sequential(nn.Linear(4, 8), nn.SyncBatchNorm(8), nn.Tanh(), nn.Linear(8, 1))
        data = torch.randn(3, 6, 4)
        whole = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Tanh(), nn.Linear(8, 1))
        whole.load_state_dict(net.state_dict())
        model = DDP(net, {keywords})
        for x in data:
            model.zero_grad(), whole.zero_grad()
            (model(x[:1] if rank else x[1:]).square().sum() * size).backward()
            whole(x).square().sum().backward()
            for ours, right in zip(net.parameters(), whole.parameters()):
                torch.testing.assert_close(ours.grad, right.grad, atol=1e-4, rtol=1e-4)
        torch.testing.assert_close(net.state_dict(), whole.state_dict())
    """
    report = dry_run(on_ranks(script), budgets=Budgets())
    assert report.ok and not report.steps_replayed, (report.verdict, report.log)


LOOPS = {
    "accumulation": """
        for step, x in enumerate(loader):
            with model.no_sync() if step % 4 < 3 else torch.enable_grad():
                model(x).mean().backward()
            if step % 4 == 3:
                optimizer.step()
                optimizer.zero_grad()
    """,
    "join": """
        for epoch in range(2):
            with model.join(divide_by_initial_world_size=False):
                for x in DataLoader(data[: 320 - 120 * abs(rank - epoch)], 8):
                    update(model(x).mean())
    """,
    "rank 0 validates alone": """
        for epoch in range(3):
            for x in loader:
                update(model.train()(x).mean())
            if rank == 0:
                with torch.no_grad():
                    scores = [net.eval()(x) for x in loader]
            dist.barrier()
    """,
    "calls that do not block": """
        for x in loader:
            loss = model(x).mean()
            total = loss.detach().clone()
            work = dist.all_reduce(total, async_op=True)
            update(loss)
            work.wait()
    """,
    "a ring of transfers": """
        for x in loader:
            update(model(x).mean())
            got = torch.zeros(2)
            sending = dist.isend(torch.full((2,), rank + 1.0), 1 - rank)
            dist.recv(got, None if rank else 1)
            sending.wait()
            assert got[0] == 2 - rank
    """,
    "a checkpoint that rank 0 writes and all read": """
        for epoch in range(4):
            for x in loader:
                update(model(x).mean())
            if rank == 0:
                torch.save(net.state_dict(), f"{epoch}.pt")
                dist.barrier()
            else:
                dist.barrier()
            net.load_state_dict(torch.load(f"{epoch}.pt"))
            names = [None, None]
            dist.all_gather_object(names, "x" * (rank + epoch))
    """,
    "two wrappers": """
        critic = DDP(nn.Linear(1, 1))
        for x in loader:
            critic(model(x).detach()).mean().backward()
            update(critic(model(x)).mean())
    """,
    "a sharded optimizer": """
        from torch.distributed.optim import ZeroRedundancyOptimizer
        optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam, lr=0.01)
        for x in loader:
            update(model(x).mean())
    """,
    "a compiled wrapper": """
        model = torch.compile(model)
        for x in loader:
            update(model(x).mean())
    """,
}


@pytest.mark.parametrize("loop", LOOPS)
def test_a_healthy_loop_ends(loop):
    report = dry_run(on_ranks(NET, WRAPPED, UNLIKE_STEPS, LOOPS[loop], SAME_WEIGHTS))
    assert report.ok and report.steps_replayed, (report.verdict, report.findings, report.log)
    assert not [note for note in report.notes if "uncompiled" not in note]


MODELS = {
    "SyncBatchNorm": "net = nn.SyncBatchNorm.convert_sync_batchnorm(net)\n",
    "a gather in the forward": """
        from torch.distributed.nn import all_gather

        class Contrast(nn.Linear):
            def forward(self, x):
                own = super().forward(x)
                return own @ torch.cat(all_gather(own)).mean(0)

        net = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), Contrast(4, 4))
    """,
    "a sum in the backward alone": """
        class Shared(torch.autograd.Function):
            forward = staticmethod(lambda ctx, x: x.clone())

            @staticmethod
            def backward(ctx, gradient):
                dist.all_reduce(gradient := gradient.clone())
                return gradient

        class Middle(nn.Linear):
            def forward(self, x):
                return super().forward(Shared.apply(x))

        net = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), Middle(4, 1))
    """,
    "a reentrant checkpoint": """
        from torch.utils.checkpoint import checkpoint

        class Saving(nn.Sequential):
            def forward(self, x):
                return checkpoint(self[1], self[0](x).tanh(), use_reentrant=True)

        net = Saving(nn.Linear(4, 4), nn.Linear(4, 1))
    """,
}


@pytest.mark.parametrize("model", MODELS)
def test_ranks_agree_on_the_collectives_inside_a_model(model):
    loop = "for x in loader:\n    update(model(x).mean())\n"
    report = dry_run(
        on_ranks(NET, MODELS[model], WRAPPED, UNLIKE_STEPS, loop, SAME_WEIGHTS), options={"ignore": ["leak"]}
    )
    assert_healthy(report)


def test_groups_of_some_ranks_go_at_their_own_pace():
    script = """
        group = [dist.new_group([0, 1]), dist.new_group([2])][rank // 2]
        model = DDP(net, process_group=group)
        for x in DataLoader(torch.randn(80 + 40 * (rank // 2), 4), 8):
            model(x).mean().backward()
        dist.barrier()
    """
    report = dry_run(on_ranks(NET, script, ranks=3))
    assert_healthy(report, ranks=3)
    assert report.steps == 15


def test_ranks_read_a_shared_data_set_once_between_them():
    script = """
        class Counted(Dataset):
            reads = 0
            __len__ = lambda self: 400

            def __getitem__(self, index):
                Counted.reads += 1
                return torch.randn(4)

        sampler = torch.utils.data.DistributedSampler(Counted())
        loader = DataLoader(sampler.dataset, 8, sampler=sampler)
        for epoch in range(4):
            sampler.set_epoch(epoch)
            for x in loader:
                update(model(x).mean())
        assert Counted.reads < 250, Counted.reads
    """
    report = dry_run(on_ranks(NET, WRAPPED, script))
    assert_healthy(report)
    assert "Read all 400 samples of loader." in report.scope


def test_a_failure_on_one_rank_is_repaired_on_all():
    loop = """
        for epoch in range(2):
            for x in DataLoader(torch.randn(81 if rank != epoch else 84, 4), 8):
                update(model(x).mean())
    """
    report = dry_run(on_ranks(NET, WRAPPED, loop))
    error = only_error(report)
    assert (error.rule, report.finished) == ("batch-norm", True)
    assert "on rank 1, in the 11th batch" in error.when


def test_a_late_failure_on_one_rank_is_confirmed_with_the_others_computed_too():
    loop = """
        for step, x in enumerate(DataLoader(torch.randn(800, 4), 8)):
            update(model(x).mean())
            if (rank, step) == (1, 90):
                x.view(3, -1)  # fails
    """
    error = only_error(dry_run(on_ranks(NET, WRAPPED, loop), budgets=LONG))
    assert error.location.line == line_of("fails") and "after 90 training steps, on rank 1" in error.when


def test_an_error_that_torchs_reducer_raises_is_found():
    script = """
        from torch.utils.checkpoint import checkpoint

        class Twice(nn.Sequential):
            def forward(self, x):
                for _ in range(2):
                    x = checkpoint(self[1], self[0](x), use_reentrant=True)
                return x

        DDP(Twice(nn.Linear(4, 4), nn.Linear(4, 4)))(torch.randn(8, 4)).mean().backward()
    """
    (error,) = dry_run(on_ranks(script)).errors
    assert "ready only once" in error.error


@pytest.mark.parametrize(
    "line", ["fsdp.FullyShardedDataParallel(net)", "fsdp.fully_shard(net)"], ids=["as a wrapper", "in place"]
)
def test_fsdp_is_undecided(line):
    report = dry_run(on_ranks(NET, f"from torch.distributed import fsdp\n{line}\n"), budgets=REPLAYING)
    assert "with FSDP" in report.undecided and not report.errors


def test_a_rank_that_is_killed_is_no_hang():
    loop = """
        for step, x in enumerate(DataLoader(torch.randn(80, 4), 8)):
            update(model(x).mean())
            if (rank, step) == (1, 5):
                os.kill(os.getpid(), 9)
    """
    report = dry_run(on_ranks(NET, WRAPPED, loop))
    assert "rank 1 was killed" in report.undecided and not report.errors


def test_a_rank_that_fails_before_it_joins_has_its_own_error():
    fails = "def main(rank, size):\n    rank and (__import__('time').sleep(2), open('missing.csv'))  # fails\n"
    (error,) = dry_run(on_ranks(NET).replace("def main(rank, size):\n", fails)).errors
    assert error.location.line == line_of("fails") and "missing.csv" in error.error
