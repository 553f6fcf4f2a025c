"""A dry run leaves nothing behind: no file, connection, process or scratch folder."""

import os
import select
import signal
import socket
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path

import psutil
import pytest

import projects
from dry_runs import REPLAYING, dry_run, write
from fxguard.confine import landlock
from support import contents_of

pytestmark = pytest.mark.slow

TRAINS = """
    import ctypes, glob, logging, shutil, socket, sqlite3, subprocess, tempfile, threading
    from pathlib import Path
    import numpy as np
    model = nn.Linear(4, 2)
    for _ in range(5):
        model(torch.randn(8, 4)).sum().backward()
"""
DIVERTED = {
    "torch": "torch.save([1], 'old/best.pt')\nassert torch.load('old/best.pt') == [1]",
    "moves": "os.rename('old', 'older')\nos.mkdir('old')\nassert glob.glob('old*/*') == ['older/best.pt']",
    "removal": "shutil.rmtree('old')\nassert not Path('old/best.pt').exists()",
    "modes": "os.chmod('old/best.pt', 0)\nos.truncate('old/best.pt', 1)\nassert os.stat('old/best.pt').st_size == 1",
    "a log": "logging.basicConfig(filename='log', level=0, force=True)\nlogging.info('a')\nassert open('log').read()",
    "a database": "sqlite3.connect('runs.db').execute('create table steps(loss)')",
    "a mapping": "np.memmap('old/best.pt', mode='r+')[:] = 0",
    "a new folder": "os.makedirs('a/b')\nos.chdir('a/b')\nPath('c').touch()\nassert os.listdir() == ['c']",
    "a shell's folder": "os.system('mkdir -p out/a')\ntorch.save([1], 'out/a/best.pt')",
    "a module": "Path('old/made.py').write_text('A = 1')\nsys.path.append('old')\nfrom made import A",
    "a thread": "(t := threading.Thread(target=os.remove, args=['old/best.pt'])).start()\nt.join()",
    "a cache": "os.makedirs(folder := torch.hub.get_dir())\nPath(folder, 'weights').touch()",
    "a worker": """
        class Caching(Dataset):
            __len__ = lambda self: 2

            def __getitem__(self, index):
                Path("old/best.pt").unlink(missing_ok=True)
                return Path(f"old/{index}").write_text("a")

        assert os.path.exists("old/best.pt")
        list(DataLoader(Caching(), num_workers=1))
        assert sorted(os.listdir("old")) == ["0", "1"] and not os.path.exists("old/best.pt")
    """,
}
REFUSED = {
    "a shell": "subprocess.run('echo new > old/best.pt', shell=True, check=True)",
    "a quiet shell": "os.system('cp -r old out')\nfor _ in 'ab':\n    model(torch.ones(4))\ntorch.load('out/best.pt')",
    "compiled code": "assert ctypes.CDLL(None).unlink(b'old/best.pt') == 0, 'Permission denied'",
}


@pytest.fixture
def used(project, monkeypatch):
    projects.write("old/best.pt", "last week")
    (project / "temporary").mkdir()
    for name, value in {"TMPDIR": "temporary", "TORCH_HOME": "torch-home"}.items():
        monkeypatch.setenv(name, str(project / value))
    return project


def unchanged_by(folder, *parts, **fields):
    write(*parts)
    before, mode = contents_of(folder), os.stat("old/best.pt").st_mode
    report = dry_run(**fields)
    assert contents_of(folder) == before and os.stat("old/best.pt").st_mode == mode
    return report


@pytest.mark.parametrize("name", DIVERTED)
def test_a_script_reads_back_what_it_writes_and_none_of_it_stays(used, name):
    report = unchanged_by(used, TRAINS, DIVERTED[name])
    assert report.ok, (report.undecided, report.findings)


@pytest.mark.parametrize("name", REFUSED)
def test_a_write_that_cannot_be_diverted_is_refused_and_is_no_finding(used, name):
    report = unchanged_by(used, TRAINS, REFUSED[name])
    assert not report.findings and "train.py:" in report.undecided


CONNECTIONS = {
    "python": "socket.create_connection(('127.0.0.1', PORT), 5)",
    "caught": "try:\n    socket.create_connection(('localhost', PORT))\nexcept OSError:\n    sys.exit('no server')",
    "a child": "subprocess.run(['bash', '-c', f'echo > /dev/tcp/127.0.0.1/{PORT}'], check=True)",
}


@pytest.mark.parametrize("name", CONNECTIONS)
def test_a_connection_needs_the_flag(name):
    if name == "a child" and landlock.version() < landlock.WITH_TCP:
        pytest.skip("this kernel does not guard connections")
    with socket.create_server(("127.0.0.1", 0)) as server:
        report = dry_run(TRAINS, f"PORT = {server.getsockname()[1]}\n", CONNECTIONS[name])
        assert not select.select([server], [], [], 0)[0]
        assert not report.findings and not report.ok and ("--allow-network" in report.undecided or name == "a child")
        assert dry_run(allows_network=True).ok and select.select([server], [], [], 0)[0]


def test_a_script_that_does_without_its_connection_is_still_judged():
    with socket.create_server(("127.0.0.1", 0)) as server:
        asks = f"import socket\ntry:\n    socket.create_connection({server.getsockname()})\nexcept OSError:\n    pass\n"
        report = dry_run(asks, TRAINS, "model(torch.ones(3))")
    assert report.errors and any("--allow-network" in note for note in report.notes)


def test_a_download_stays_in_its_cache_if_the_network_is_allowed(used):
    assert dry_run(TRAINS, "Path(torch.hub.get_dir(), 'weights').write_text('a')", allows_network=True).ok
    assert Path("torch-home/hub/weights").read_text() == "a"


def test_a_process_of_the_users_gets_no_signal():
    with subprocess.Popen(["sleep", "60"]) as job:
        report = dry_run(TRAINS, f"os.kill({job.pid}, 9)")
        is_alive = job.poll() is None
        job.kill()
    assert is_alive and "sends a signal" in report.undecided


def test_a_group_of_one_rank_works():
    joins = "torch.distributed.init_process_group('gloo', 'tcp://localhost:12355', rank=0, world_size=1)\n"
    wraps = """
        wrapped = nn.parallel.DistributedDataParallel(model)
        for step in range(20):
            wrapped(torch.ones(2 + step // 10, 4)).sum().backward()
    """
    report = dry_run(TRAINS, joins, wraps, budgets=replace(REPLAYING, attempts=1))
    assert report.ok and report.steps_replayed > 10


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupt_leaves_no_process_and_no_scratch_folder(used, number):
    starts = "subprocess.Popen(['setsid', '-f', 'sleep', '600'])"
    Path("train.py").write_text(f"import subprocess, time\n{starts}\nopen('log', 'w')\ntime.sleep(600)\n")
    before = contents_of(used)
    command = subprocess.Popen(
        [sys.executable, "-m", "fxguard", "dry-run", "train.py"],
        stderr=subprocess.PIPE,
        preexec_fn=lambda: signal.signal(number, signal.SIG_DFL),  # a shell's background job ignores Ctrl-C
    )
    while not any(each.name() == "sleep" for each in psutil.Process(command.pid).children()):
        assert command.poll() is None
        time.sleep(0.05)
    started = psutil.Process(command.pid).children(recursive=True)
    command.send_signal(number)
    assert command.communicate()[1] == b"fxguard: interrupted\n" and command.returncode == 130
    assert contents_of(used) == before and not any(each.is_running() for each in started)
