"""The process that runs models, so that the command survives one that hangs or kills the interpreter."""

from __future__ import annotations

import contextlib
import gc
import importlib
import json
import logging
import os
import pickle
import sys
import traceback
from typing import Any

from ..errors import UsageError, describe
from .request import Edits, Request, Send


def main(scratch: str, save: str) -> None:
    """Read each `Request` from what was standard input, and write JSON messages to what was standard output.

    It writes only in the folder `scratch`, and to the file `save` if that is named.
    """
    requests, channel = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "w", encoding="ascii")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)  # a model that asks for input gets none
    os.dup2(2, 1)  # the model's prints, from Python or from C, go to standard error
    sys.stdout = sys.stderr
    sys.argv[1:] = []

    def send(kind: str, **fields: Any) -> None:
        print(json.dumps({"kind": kind, **fields}), file=channel, flush=True)

    progress = logging.getLogger("fxguard.progress")
    progress.addHandler(_ProgressSender(send))
    progress.setLevel(logging.DEBUG)
    progress.propagate = False
    with contextlib.suppress(EOFError, KeyboardInterrupt):
        _import_torch()
        _guard_files(scratch, save)
        while True:
            _answer(pickle.load(requests), send)
            gc.collect()  # the next model may need this one's memory


def _import_torch() -> None:
    """An import makes many objects and no garbage, so collections meanwhile are a tenth of its time for nothing."""
    gc.disable()
    with contextlib.suppress(Exception):  # the first request will report it
        importlib.import_module("fxguard.cli.serving")
    gc.freeze()
    gc.enable()


def _guard_files(scratch: str, save: str) -> None:
    with contextlib.suppress(ImportError):  # of torch, which the first request will report
        from ..confine import kernel

        kernel.take_over_process(scratch, [save] if save else [])


class _ProgressSender(logging.Handler):
    def __init__(self, send: Send) -> None:
        super().__init__()
        self.send = send

    def emit(self, record: logging.LogRecord) -> None:
        size, lengths = getattr(record, "size", None), getattr(record, "lengths", ())
        self.send("progress", text=record.getMessage(), size=size, lengths=lengths)


def _answer(request: Request, send: Send) -> None:
    try:
        from . import editing, serving  # and with them torch

        stock = serving.torchs_own()
        if request.fix:
            (report, edits), unsaved = editing.fix(request, send), ""
        else:
            (report, unsaved), edits = serving.check(request, send), Edits()
        is_spoilt = serving.is_spoilt(stock)
        send("report", report=report.to_json(), unsaved=unsaved, edits=edits.to_json(), is_spoilt=is_spoilt)
    except KeyboardInterrupt:
        send("interrupted")
    except Exception as error:
        if request.debug:
            traceback.print_exc()
        is_usage = isinstance(error, UsageError)
        send("usage" if is_usage else "crash", text=str(error) if is_usage else describe(error), is_spoilt=True)
