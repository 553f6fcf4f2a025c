"""A job for a cluster runs here with all its ranks, or is refused with what to try."""

import json
from pathlib import Path

import pytest

import projects
from dry_runs import dry_run, on_ranks, write
from fxguard.core.policy import GIB
from fxguard.errors import UsageError
from fxguard.script import command
from fxguard.script.ranks import limits, nodes

GATHERS = """
    import torch.distributed as dist

    dist.init_process_group("nccl"{})
    places = [None] * dist.get_world_size()
    dist.all_gather_object(places, [os.environ.get(name) for name in ("LOCAL_RANK", "GROUP_RANK")] + sys.argv[1:])
    assert places == {}, places
    nn.parallel.DistributedDataParallel(nn.Linear(1, 1).cuda())(torch.ones(1)).backward()
"""


@pytest.mark.slow
def test_torchrun_starts_the_ranks_of_every_node():
    write(GATHERS.format("", [[local, node, f"--local-rank={local}"] for node in "01" for local in "01"]))
    launch = "-m torch.distributed.launch --nnodes 2 --nproc-per-node 2 --node-rank 1 --master-addr node0.invalid"
    status, out, err = projects.run(f"dry-run -f json {launch} train.py", is_fresh=True)
    assert (status, len(json.loads(out)["ranks"])) == (0, 4), out + err


@pytest.mark.slow
def test_one_of_a_schedulers_tasks_brings_the_others(monkeypatch):
    given = {"SLURM_PROCID": "2", "LOCAL_RANK": "0", "GROUP_RANK": "1", "SLURM_NTASKS_PER_NODE": "2"}
    for name, value in given.items():
        monkeypatch.setenv(name, value)
    joins = ", 'file:///cluster/meeting', rank=int(os.environ['SLURM_PROCID']), world_size=4"
    report = dry_run(GATHERS.format(joins, [[local, node] for node in "01" for local in "01"]))
    assert report.ok and len(report.ranks) == 4, report.verdict


@pytest.mark.slow
def test_a_node_whose_rank_is_an_argument_is_undecided():
    report = dry_run(GATHERS.format(", 'tcp://node0:23456', rank=0, world_size=2", []))
    assert "both take rank 0" in report.undecided and "with & and wait" in report.undecided


@pytest.mark.slow
def test_a_store_of_the_scripts_own_stays_on_this_machine():
    script = """
        store = dist.TCPStore("node7.invalid", 29501, size, rank == 0)
        store.set(str(rank), "here")
        assert store.get(str(1 - rank)) == b"here"
        nn.Linear(1, 1)(torch.ones(1)), dist.barrier()
    """
    report = dry_run(on_ranks(script))
    assert report.ok, report.verdict


@pytest.mark.slow
def test_too_many_ranks_are_refused_before_one_starts():
    report = dry_run(on_ranks("print('started')\n", ranks=limits.MOST_RANKS + 1))
    assert f"at most {limits.MOST_RANKS}. Try fewer" in report.undecided and "started" not in report.log


def test_ranks_must_fit_in_memory(monkeypatch):
    monkeypatch.setattr(limits, "free_memory", lambda: 4 * GIB)
    assert not limits.obstacle(8) and not limits.obstacle(16, started=8) and not limits.shortage()
    assert "16 ranks need at least 6.2 GiB of memory, and 4.0 are free" in limits.obstacle(16)
    monkeypatch.setattr(limits, "free_memory", lambda: GIB // 10)
    assert "Try fewer ranks" in limits.shortage()


def test_a_command_for_each_node_keeps_its_local_ranks():
    copies = nodes.variables_of_copies(4, 8, {"SLURM_NODEID": "1"})
    assert copies == tuple({"SLURM_NODEID": node, "NODE_RANK": node, "MASTER_PORT": "29500"} for node in "01")


def test_a_schedulers_command_is_refused():
    with pytest.raises(UsageError, match="srun would start work on other machines"):
        command.resolve(["srun", "python", "train.py"])


def test_a_job_script_cannot_reach_the_scheduler(project):
    (project / "bin").mkdir()
    Path("bin/srun").write_text("#!/bin/sh\necho SUBMITTED\n")
    Path("bin/srun").chmod(0o755)
    Path("job.sbatch").write_text("srun python train.py\n")
    status, out, _ = projects.run("dry-run job.sbatch", PATH=f"{project / 'bin'}:/usr/bin:/bin")
    assert status == 3 and "calls srun" in out and "SUBMITTED" not in out
