"""Run a script as both ranks of a gloo job."""

import os
import socket
import subprocess
import sys

ENV = {"OMP_NUM_THREADS": "1", **({"GLOO_SOCKET_IFNAME": "lo"} if sys.platform == "linux" else {})}


def run_two_ranks(script, arguments_of, folder):
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        group = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free.getsockname()[1]), "WORLD_SIZE": "2"}
    ranks = []
    try:
        for rank in ("0", "1"):
            env = {**os.environ, **ENV, **group, "RANK": rank, "LOCAL_RANK": rank, "LOCAL_WORLD_SIZE": "2"}
            command = [sys.executable, script, *arguments_of(rank)]
            ranks.append(subprocess.Popen(command, env=env, cwd=folder))
        assert [process.wait(400) for process in ranks] == [0, 0]
    finally:
        for process in ranks:
            process.kill()
