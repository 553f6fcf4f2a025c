"""Run the command line in forked processes, from a server that has imported torch once.

The command and its worker are still two processes of their own, so crashes, hangs and the kernel's guard are real.
"""

import multiprocessing
import os
import signal
import sys
import tempfile
from pathlib import Path

IS_POSSIBLE = sys.platform == "linux"


PRELOADED = [
    "torch._dynamo", "torch.export._trace", "fxguard.cli.editing", "fxguard.cli.main", "fxguard.script.dry_run",
    "fxguard.script.inside.session", "pytest",
]  # fmt: skip


def server():
    forks = multiprocessing.get_context("forkserver")
    forks.set_forkserver_preload(PRELOADED)
    return forks


def run(words, folder):
    """Return the exit status, standard output and standard error."""
    forks = server()
    with tempfile.TemporaryDirectory() as streams:
        paths = [Path(streams, name) for name in ("out", "err")]
        process = forks.Process(target=command, args=(words, os.path.abspath(folder), dict(os.environ), paths))
        process.start()
        process.join()
        return process.exitcode, *(path.read_bytes() for path in paths)


def command(words, folder, environment, paths):
    from fxguard.cli import main, supervisor

    os.chdir(folder)
    os.environ.clear()
    os.environ.update(environment)
    sys.dont_write_bytecode = "PYTHONDONTWRITEBYTECODE" in environment
    for descriptor, path in enumerate(paths, 1):
        os.dup2(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND), descriptor)
    supervisor.start_worker = Worker
    main.main(words, "fxguard")


class Worker:
    """Has as much of `Popen` as the supervisor uses."""

    def __init__(self, scratch, save):
        from fxguard.cli import worker

        (requests, to_worker), (from_worker, messages) = os.pipe(), os.pipe()
        sys.stdout.flush()
        self.status, self.pid = None, os.fork()
        if not self.pid:
            try:
                os.dup2(requests, 0)
                os.dup2(messages, 1)
                for descriptor in (requests, to_worker, from_worker, messages):
                    os.close(descriptor)
                worker.main(scratch, save)
            finally:
                os._exit(0)
        os.close(requests)
        os.close(messages)
        self.stdin, self.stdout = os.fdopen(to_worker, "wb"), os.fdopen(from_worker, "rb")

    def kill(self):
        if self.status is None:
            os.kill(self.pid, signal.SIGKILL)

    def wait(self):
        if self.status is None:
            self.status = os.waitstatus_to_exitcode(os.waitpid(self.pid, 0)[1])
        return self.status
