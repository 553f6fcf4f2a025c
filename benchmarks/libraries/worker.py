"""Judge one model in a forked process, so that a hang, a crash or a lack of memory is only a row."""

from __future__ import annotations

import dataclasses
import multiprocessing
import resource
import time
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection

import torch

from .judge import judge
from .results import Outcome, Row
from .subject import NotBuilt, Subject, brief

MOST_BYTES = 7 * 2**30
BUILD_SECONDS = 60
SECONDS_BEYOND_LIMIT = 150  # for what may pass `time_limit`, and for the eager runs


def run(name: str, build: Callable[[], Subject], time_limit: float) -> Row:
    start = time.perf_counter()
    context = multiprocessing.get_context("fork")  # importing the libraries takes longer than most models do
    receiver, sender = context.Pipe(duplex=False)
    process = context.Process(target=_work, args=(name, build, time_limit, sender))
    process.start()
    sender.close()
    row = Row(name, Outcome.NOT_BUILT)
    try:
        row = _receive(receiver, BUILD_SECONDS, row)
        if not row.problems:
            row = _receive(receiver, time_limit + SECONDS_BEYOND_LIMIT, row)
    finally:
        process.kill()
        process.join()
    return dataclasses.replace(row, seconds=round(time.perf_counter() - start, 1))


def _receive(receiver: Connection, seconds: float, otherwise: Row) -> Row:
    try:
        if receiver.poll(seconds):
            return receiver.recv()
        problem = f"no answer in {seconds:.0f} s"
    except EOFError:
        problem = "the process died"
    return dataclasses.replace(otherwise, problems=[f"{otherwise.outcome.value}, {problem}"])


def _work(name: str, build: Callable[[], Subject], time_limit: float, sender: Connection) -> None:
    """Once the model is built, send the row that stands if nothing more is heard. Then send the real one."""
    resource.setrlimit(resource.RLIMIT_DATA, (MOST_BYTES, MOST_BYTES))
    torch.manual_seed(0)
    try:
        subject = build()
    except Exception as error:
        reason = str(error) if isinstance(error, NotBuilt) else brief(error)
        sender.send(Row(name, Outcome.NOT_BUILT, problems=[f"not built, {reason}"]))
        return
    crashed = Row(name, Outcome.CRASH, subject.member)
    sender.send(crashed)
    try:
        sender.send(judge(name, subject, time_limit))
    except Exception as error:
        sender.send(dataclasses.replace(crashed, problems=[f"crash, {brief(error)}", traceback.format_exc()]))
