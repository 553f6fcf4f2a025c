import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest

ENV = {"OMP_NUM_THREADS": "1", **({"GLOO_SOCKET_IFNAME": "lo"} if sys.platform == "linux" else {})}


def run_two_ranks(script, arguments_of, folder):
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        group = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free.getsockname()[1]), "WORLD_SIZE": "2"}
    ranks = []
    try:
        for rank in ("0", "1"):
            env = {**os.environ, **ENV, **group, "RANK": rank, "LOCAL_RANK": rank, "LOCAL_WORLD_SIZE": "2"}
            command = [sys.executable, Path(__file__).with_name(script), *arguments_of(rank)]
            ranks.append(subprocess.Popen(command, env=env, cwd=folder))
        assert [process.wait(400) for process in ranks] == [0, 0]
    finally:
        for process in ranks:
            process.kill()


def test_two_ranks_stay_in_step_under_ddp_and_fsdp2(tmp_path):
    run_two_ranks("ranks.py", lambda rank: [rank, tmp_path / "store"], tmp_path)


@pytest.mark.libraries
@pytest.mark.parametrize("library", ["lightning", "transformers"])
def test_two_guarded_ranks_stop_together_and_get_the_same_repairs(library, tmp_path):
    pytest.importorskip(library)
    run_two_ranks("guarded_ranks.py", lambda rank: [library], tmp_path)
