"""Make dry runs, and real runs to hold them against, in processes forked from a server that has imported torch once.

The script still has a process of its own under the kernel's guard. Only Python's start-up is imitated, which saves
seconds for each run. tests/script/test_starting.py has the real one.
"""

import atexit
import contextlib
import multiprocessing
import os
import random
import subprocess
import sys
import tempfile
import textwrap
import time
import traceback
import types
from dataclasses import replace
from pathlib import Path

import forked_cli
from fxguard.script.orders import Budgets

HEADER = (
    "import os, sys, torch\nimport torch.nn.functional as F\nfrom torch import nn\n"
    "from torch.utils.data import DataLoader, Dataset, IterableDataset, TensorDataset\n"
)
#: Nothing is computed that is not new, as in a job of hours.
REPLAYING = Budgets(free_work=0)
#: And a failure cannot be tried again with everything computed.
LONG = replace(REPLAYING, whole_work=0, training_stretch_work=2000)
#: The start of a script with a model, and a function that trains it.
NET = """
    model = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 1))
    optimizer = torch.optim.Adam(model.parameters())

    def update(loss):
        optimizer.zero_grad()
        loss.backward()  # backward
        optimizer.step()
"""


def write(*parts, name="train.py"):
    Path(name).write_text(HEADER + "".join(textwrap.dedent(part).lstrip("\n") for part in parts), "utf-8")


def on_ranks(*parts, ranks=2, backend="gloo"):
    """Return a script that runs these parts on forked ranks, which start in no time. They have `rank` and `size`."""
    body = textwrap.indent("".join(textwrap.dedent(part).lstrip("\n") for part in parts), "    ")
    return (
        "import torch.distributed as dist\nfrom torch.nn.parallel import DistributedDataParallel as DDP\n\n"
        "def main(rank, size):\n"
        f"    dist.init_process_group({backend!r}, 'tcp://node7:29500', rank=rank, world_size=size)\n"
        f"    torch.manual_seed(rank)\n{body}\n"
        f"torch.multiprocessing.start_processes(main, ({ranks},), {ranks}, start_method='fork')\n"
    )


def line_of(mark, name="train.py"):
    (number,) = [n for n, line in enumerate(Path(name).read_text("utf-8").splitlines(), 1) if f"# {mark}" in line]
    return number


def only_error(report):
    (error,) = report.errors
    assert report.steps_replayed, "nothing was replayed, so this shows nothing about replay"
    return error


def dry_run(*parts, words=("train.py",), budgets=REPLAYING, **fields):
    """Write the script, if there are parts, and return its report. Raises UsageError as the real one does."""
    if parts:
        write(*parts)
    return _in_a_fork(_investigate, list(words), {"budgets": budgets, "time_limit": 60, **fields})[0]


def fixed(words=("train.py",)):
    """Return the edits that `--fix` would write."""
    return _in_a_fork(_fix, list(words))


def repaired_run(then=None, **fields):
    """Make the dry run of `fxguard run`, and then the real run with its repairs. `then` is new text for the script.

    Returns the report, what `real_run` would, and what fxguard has said meanwhile.
    """
    fields = {"budgets": REPLAYING, "time_limit": 60, "is_for_a_real_run": True, **fields}
    report, repairs = _in_a_fork(_investigate, ["train.py"], fields)
    if then is not None:
        Path("train.py").write_text(then)
    return report, *_in_a_fork(_repaired_run, repairs)


def real_run(name="train.py"):
    """Run a script for real. Returns None, the line at which it raises, or "NaN" after an update from one.

    If it raises between a NaN loss and its update, both are returned, since either may be called the first failure.
    """
    return _in_a_fork(_real_run, name)


def _in_a_fork(function, *args):
    forks = forked_cli.server()
    ours, theirs = forks.Pipe(duplex=False)
    process = forks.Process(target=_answer, args=(theirs, os.getcwd(), dict(os.environ), function, args))
    process.start()
    theirs.close()
    answer = ours.recv()
    process.join()
    if isinstance(answer, Exception):
        raise answer
    return answer


def _answer(pipe, folder, environment, function, args):
    import torch

    os.chdir(folder)
    os.environ.clear()
    os.environ.update(environment)
    torch.set_num_threads(1)
    multiprocessing.set_start_method("fork", force=True)
    try:
        pipe.send(function(*args))
    except Exception as error:
        pipe.send(error)


def _request(words, fields):
    from fxguard.script import dry_run, following, processes

    processes.start, following._POLLING, following._TO_JOIN = ForkedScript, 0.02, 1
    return dry_run.DryRunRequest(words, **fields)


def _investigate(words, fields):
    from fxguard.script.dry_run import investigate

    return investigate(_request(words, fields))[:2]


def _fix(words):
    from fxguard.script.fix import fix

    return fix(_request(words, {"budgets": REPLAYING, "time_limit": 60}), lambda *_: None)


def _repaired_run(repairs):
    from fxguard.script.real import parcel, start

    with tempfile.TemporaryFile("w+") as said:
        os.dup2(said.fileno(), 2)
        os.environ[parcel.VARIABLE] = parcel.pack(repairs)
        atexit._clear()
        _hide_this_file()
        start.begin()
        outcome = _real_run("train.py")
        atexit._run_exitfuncs()
        said.seek(0)
        return outcome, "".join(line for line in said if line.startswith("fxguard:"))


def _hide_this_file():
    from fxguard.script.inside import stack

    owner = stack.owner_of_path
    stack.owner_of_path = lambda file: stack.Owner.PYTHON if file == __file__ else owner(file)


class _TrainedOnNan(BaseException):
    pass


def _real_run(name):
    import numpy as np
    import torch
    from torch.optim.optimizer import register_optimizer_step_post_hook

    backward, bad_losses = torch.Tensor.backward, []

    def watched_backward(loss, *args, **kwargs):
        if not loss.isfinite().all():
            bad_losses.append(loss)
        return backward(loss, *args, **kwargs)

    def look(optimizer, *_):
        if bad_losses or any(weight.isnan().any() for group in optimizer.param_groups for weight in group["params"]):
            raise _TrainedOnNan

    torch.Tensor.backward = watched_backward
    register_optimizer_step_post_hook(look)
    for seed in (random.seed, np.random.seed, torch.manual_seed):
        seed(0)
    try:
        with contextlib.redirect_stdout(None):
            _run_as_main([name])
    except _TrainedOnNan:
        return "NaN"
    except Exception as error:
        line = [each.lineno for each in traceback.extract_tb(error.__traceback__) if each.filename.endswith(name)][-1]
        return ("NaN", line) if bad_losses else line
    return None


def _run_as_main(words):
    path = os.path.abspath(words[0])
    main = sys.modules["__main__"] = types.ModuleType("__main__")
    main.__file__, sys.argv = path, words
    sys.path.insert(0, os.path.dirname(path))
    sys.audit("cpython.run_file", path)
    exec(compile(Path(path).read_bytes(), path, "exec"), vars(main))


class ForkedScript:
    """Has as much of `Popen` as an attempt uses."""

    def __init__(self, command, environment, log, orders):
        from fxguard.script import processes

        with processes.ruleset(orders) if orders.is_guarded else contextlib.nullcontext() as rules:
            self.status, self.pid = None, os.fork()
            if not self.pid:
                os.setsid()
                os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
                os.dup2(log.fileno(), 1)
                os.dup2(log.fileno(), 2)
                os.environ.update(environment)
                processes.bind(rules)
                os._exit(_as_python_would(command[1:]))

    def kill(self):
        if self.status is None:
            os.kill(self.pid, 9)

    def wait(self, seconds=None):
        end = time.monotonic() + (seconds or 0)
        while self.status is None:
            pid, status = os.waitpid(self.pid, 0 if seconds is None else os.WNOHANG)
            if pid:
                self.status = os.waitstatus_to_exitcode(status)
            elif time.monotonic() > end:
                raise subprocess.TimeoutExpired("script", seconds)
            else:
                time.sleep(0.005)
        return self.status


def _as_python_would(words):
    from fxguard.script.inside import start

    sys.stdout, sys.stderr = (open(number, "w", buffering=1, closefd=False) for number in (1, 2))  # noqa: SIM115
    sys.stdin = open(0, closefd=False)  # noqa: SIM115
    _hide_this_file()
    atexit._clear()
    multiprocessing.current_process()._config.pop("tempdir", None)  # the server's, which the guard forbids
    status = 0
    try:
        start.begin()
        _run_as_main(words)
    except SystemExit as error:
        status = error.code if isinstance(error.code, int) else int(error.code is not None)
        print("" if isinstance(error.code, (int, type(None))) else error.code, file=sys.stderr)
    except BaseException as error:
        sys.audit("sys.excepthook", sys.excepthook, type(error), error, error.__traceback__)
        traceback.print_exception(error)
        status = 1
    atexit._run_exitfuncs()
    return status
