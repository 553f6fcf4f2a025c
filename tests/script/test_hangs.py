"""Ranks that wait for each other in vain are found at once, with where each is."""

import pytest

from dry_runs import LONG, REPLAYING, dry_run, line_of, on_ranks, only_error
from fxguard.script.orders import Budgets

pytestmark = pytest.mark.slow

MODEL = """
    class Heads(nn.Module):
        def __init__(self):
            super().__init__()
            self.main, self.rare = nn.Linear(4, 1), nn.Linear(4, 1)

        def forward(self, x, is_wanted=True):
            return self.main(x), (self.rare(x) if x[0, 0] else x.sum(1))

    model = DDP(Heads())  # wrapper
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    data = torch.ones(400, 4)

    def update(*terms):
        optimizer.zero_grad()
        sum(term.mean() for term in terms).backward()  # backward
        optimizer.step()
"""


def lines(error):
    return [place and place.line for place in (error.location, error.surfaces, error.built)]


@pytest.mark.parametrize("ending", ["dist.barrier()", "dist.destroy_process_group()", "pass"])
def test_uneven_shards(ending):
    loop = f"""
        loader = DataLoader(data[: 400 if rank == 2 else 360], 8)  # loader
        for x in loader:
            update(*model(x))
        {ending}  # end
    """
    error = only_error(dry_run(on_ranks(MODEL, loop, ranks=3), budgets=LONG))
    waits = "barrier" in ending
    assert lines(error) == [line_of("backward"), line_of("end") if waits else None, line_of("loader")]
    others = f"ranks 0-1 wait in barrier at train.py:{line_of('end')}, after" if waits else "ranks 0-1 end after"
    assert error.error == (
        f"{others} 45 training steps; rank 2 waits in the backward of DistributedDataParallel at "
        f"train.py:{line_of('backward')}, after 45 training steps"
    )
    assert "45 on ranks 0-1, 50 on rank 2" in error.suggestion


@pytest.mark.parametrize(
    "call",
    [
        "dist.all_reduce(torch.ones(1))",
        "dist.all_gather_object([0, 0], 1)",
        "dist.recv(torch.ones(1), 1)",
        "dist.all_reduce(torch.ones(1), async_op=True).get_future().then(print).wait()",
    ],
)
def test_a_collective_that_one_rank_makes(call):
    loop = f"""
        for step, x in enumerate(DataLoader(data, 8)):
            update(*model(x))
            if rank == 0 and step == 40:
                {call}  # alone
    """
    error = only_error(dry_run(on_ranks(MODEL, loop), budgets=LONG))
    assert lines(error)[:2] == [line_of("alone"), line_of("backward")]
    assert f"rank 0 waits in {call[5:].partition('(')[0]} at" in error.error


def test_validation_on_one_rank_through_the_wrapper():
    script = """
        model = DDP(nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)))
        for x in DataLoader(torch.randn(800, 4), 8):
            model(x).mean().backward()
        if rank == 0:
            with torch.no_grad():
                model.eval()(x)  # alone
        dist.barrier()
    """
    error = only_error(dry_run(on_ranks(script), budgets=LONG))
    assert line_of("alone") in lines(error) and "the forward of DistributedDataParallel" in error.error


@pytest.mark.parametrize("budgets", [Budgets(), LONG], ids=["computed", "replayed"])
def test_a_sync_batch_norm_in_a_branch(budgets):
    script = """
        class Net(nn.Sequential):
            def forward(self, x):
                y = self[1](self[0](x))
                return self[2](y) if x[0, 0] else y  # branch

        model = DDP(Net(nn.Linear(4, 4), nn.SyncBatchNorm(4), nn.SyncBatchNorm(4)), find_unused_parameters=True)
        data = torch.ones(400, 4)
        data[320] = rank
        for x in DataLoader(data, 8):
            model(x).mean().backward()  # backward
    """
    (error,) = dry_run(on_ranks(script), budgets=budgets).errors
    assert lines(error)[:2] == [line_of("branch"), line_of("backward")]
    assert error.error.count("after 40 training steps") == 2


UNUSED = {
    "in the model": "data[320] = rank\nfor x in DataLoader(data, 8):\n    update(*model(x))\n",
    "in the loss": """
        for step, x in enumerate(DataLoader(data, 8)):
            update(*model(x)[: 2 - (step == 40 and not rank)])
    """,
}


@pytest.mark.parametrize("budgets", [Budgets(), LONG], ids=["computed", "replayed"])
@pytest.mark.parametrize("where", UNUSED)
def test_a_parameter_that_one_ranks_batch_leaves_unused(where, budgets):
    model = MODEL if where == "in the model" else MODEL.replace("if x[0, 0] else x.sum(1)", "")
    (error,) = dry_run(on_ranks(model, UNUSED[where]), budgets=budgets).errors
    assert lines(error)[::2] == [line_of("backward"), line_of("wrapper")]
    assert "on rank 0" in error.suggestion and "rare.weight, rare.bias" in error.suggestion
    assert "rank 1 waits in the backward" in error.error and "after 40 training steps" in error.error


def test_unused_parameters_that_the_wrapper_looks_for_are_healthy():
    report = dry_run(
        on_ranks(MODEL.replace("Heads())", "Heads(), find_unused_parameters=True)"), UNUSED["in the model"])
    )
    assert report.ok and report.steps_replayed and not report.notes


@pytest.mark.parametrize(
    "call",
    [
        "dist.all_gather([torch.empty_like(x) for _ in range(size)], x)",
        "dist.all_reduce(x, async_op=True).wait()",
        "dist.broadcast(x, 0)",
        "dist.all_to_all_single(torch.empty_like(x), x)",
        "dist.recv(x, 0) if rank else dist.send(x, 1)",
    ],
)
def test_unequal_tensors(call):
    loop = f"""
        for x in DataLoader(data[: 398 - 2 * rank], 8):
            update(*model(x))
            {call}  # unequal
    """
    error = only_error(dry_run(on_ranks(MODEL, loop), budgets=LONG))
    assert error.location.line == line_of("unequal") and "unequal tensors" in error.message
    assert "with (4, 4) of float32" in error.error


def test_a_hang_that_made_up_figures_may_cause_is_undecided():
    loop = """
        for step, x in enumerate(DataLoader(data, 8)):
            score, other = model(x)
            update(score, other)
            if step == 45 and score.mean() * 0 + rank:
                dist.barrier()
    """
    report = dry_run(on_ranks(MODEL, loop), budgets=LONG)
    assert not report.errors and "made-up figures decide whether" in report.undecided
    assert dry_run(budgets=REPLAYING).errors  # with all computed, it is the script's
