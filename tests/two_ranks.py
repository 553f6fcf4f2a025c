"""Run a script as both ranks of a gloo job."""

import os
import runpy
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
            command = [sys.executable, __file__, script, *arguments_of(rank)]
            ranks.append(subprocess.Popen(command, env=env, cwd=folder))
        statuses = [process.wait(400) for process in ranks]
        assert statuses == [0, 0], f"the ranks ended with {statuses}"
    finally:
        for process in ranks:
            process.kill()


def run_as_rank():
    """Run the script, and skip Python's shutdown if it reached its end.

    Gloo's threads outlive `destroy_process_group()` while anything refers to the group, as default arguments in
    `torch.distributed.nn` do. One that asks for the GIL during the shutdown aborts a process that has done its work.
    """
    del sys.argv[0]
    runpy.run_path(sys.argv[0], run_name="__main__")
    sys.stdout.flush()
    os._exit(0)


if __name__ == "__main__":
    run_as_rank()
