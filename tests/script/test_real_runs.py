"""`fxguard run` starts the real job, with the repairs of its dry run and with nothing else changed."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
import torch

from dry_runs import write

pytestmark = pytest.mark.slow

PATH = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])


def start(*words, **keywords):
    environment = {**os.environ, "PATH": PATH, "GLOO_SOCKET_IFNAME": "lo", "JOB_MARK": os.getcwd()}
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    return subprocess.Popen(words, env=environment, text=True, **streams, **keywords)


def finish(*words, given=""):
    process = start(*words)
    try:
        out, err = process.communicate(given, 300)
    finally:
        process.kill()
    assert not [
        each for each in psutil.process_iter(["environ"]) if (each.info["environ"] or {}).get("JOB_MARK") == os.getcwd()
    ]
    return process.returncode, out, " ".join(err.split())


def test_two_ranks_whose_last_batch_has_one_row_go_from_a_crash_to_their_end():
    write("""
        import torch.distributed as dist

        dist.init_process_group("gloo")
        torch.manual_seed(0)
        data, net = torch.randn(34, 4), nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(), nn.Linear(8, 1))
        model = nn.parallel.DistributedDataParallel(net)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for x in DataLoader(data, 8, sampler=torch.utils.data.DistributedSampler(data)):
            torch.save((net.state_dict(), torch.get_rng_state()), f"before-{len(x)}-{dist.get_rank()}.pt")
            dist.barrier()
            optimizer.zero_grad()
            model(x).square().mean().backward()
            optimizer.step()
        torch.save(net.state_dict(), f"last-{dist.get_rank()}.pt")
        dist.barrier()
        os._exit(0) if "FXGUARD_DRY_RUN" not in os.environ else None  # gloo's threads may abort Python's shutdown
    """)
    source, job = Path("train.py").read_bytes(), ("torchrun", "--standalone", "--nproc-per-node", "2", "train.py")
    status, _, err = finish(*job)
    assert status == 1 and "more than 1 value per channel" in err
    plain = torch.load("before-1-1.pt")
    Path("before-1-1.pt").unlink()

    status, _, err = finish("fxguard", "run", *job)
    assert status == 0 and "with these repairs: FXG101" in err and "runs without" not in err, err
    torch.testing.assert_close(torch.load("before-1-1.pt"), plain, rtol=0, atol=0)
    first, second = (torch.load(f"last-{rank}.pt", weights_only=True) for rank in (0, 1))
    assert torch.equal(first["0.weight"], second["0.weight"]) and first["0.weight"].isfinite().all()
    assert not torch.equal(first["3.bias"], plain[0]["3.bias"])
    assert Path("train.py").read_bytes() == source


def test_the_job_keeps_its_process_its_streams_its_environment_and_its_signals():
    Path("job.py").write_text(
        "import os, signal, sys\n"
        "if sys.stdin.readline():\n"
        "    print(os.getpid(), [name for name in os.environ if 'FXGUARD' in name], flush=True)\n"
        "    signal.pause()\n"
    )
    with start("fxguard", "run", "job.py") as process:
        process.stdin.write("go\n")
        process.stdin.flush()
        line = process.stdout.readline()
        process.terminate()
        assert (line, process.wait()) == (f"{process.pid} []\n", -signal.SIGTERM)
        assert "The dry run is undecided" in process.stderr.read()


def test_an_error_in_the_loop_has_no_repair_and_the_job_is_not_started():
    write("""
        open("started", "w")
        model = nn.Linear(4, 1)
        torch.cat([model(x).squeeze() for x in DataLoader(torch.randn(9, 4), 4)])
    """)
    status, out, err = finish("fxguard", "run", "train.py")
    assert (status, out) == (1, "") and "dry-run --fix edits it" in err and not Path("started").exists()


def test_a_job_script_that_calls_fxguard_run_can_have_a_dry_run_itself():
    Path("job.sh").write_text("fxguard run job.py\n")
    Path("job.py").write_text("print('JOB', open('trace', 'w').write('x'))\n")
    _, out, _ = finish("fxguard", "dry-run", "job.sh")
    assert out.count("JOB 1") == 1 and not Path("trace").exists()
