"""The process that runs the model, so that the command survives a model that hangs or kills the interpreter."""

from __future__ import annotations

import json
import logging
import os
import pickle
import sys
import traceback
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from ..errors import ExampleRejected, UsageError, describe
from .request import Request

Send = Callable[..., None]


def main() -> None:
    """Read a `Request` from standard input, and write JSON messages to what was standard output."""
    channel = os.fdopen(os.dup(1), "w", encoding="ascii")
    os.dup2(2, 1)  # the model's prints, from Python or from C, go to standard error
    sys.stdout = sys.stderr

    def send(kind: str, **fields: Any) -> None:
        print(json.dumps({"kind": kind, **fields}), file=channel, flush=True)

    request: Request = pickle.load(sys.stdin.buffer)
    sys.argv[1:] = []
    try:
        _work(request, send)
    except KeyboardInterrupt:
        send("interrupted")
    except Exception as error:
        if request.debug:
            traceback.print_exc()
        text = str(error) if isinstance(error, UsageError) else describe(error)
        send("usage" if isinstance(error, UsageError) else "crash", text=text)


class _Progress(logging.Handler):
    def __init__(self, send: Send) -> None:
        super().__init__()
        self.send = send

    def emit(self, record: logging.LogRecord) -> None:
        size, lengths = getattr(record, "size", None), getattr(record, "lengths", ())
        self.send("progress", text=record.getMessage(), size=size, lengths=lengths)


def _work(request: Request, send: Send) -> None:
    import torch

    from .. import api
    from ..diagnose.options import validate
    from ..run.locate import blaming, definition
    from ..run.program import progress
    from . import sources

    options: Any = dict(request.options, rules=[sources.attribute(reference) for reference in request.rules])
    options.update(sources.step_options(request))
    validate(options)  # before the model is built, which may take minutes
    loaded = sources.load(request)
    options = {**loaded.options, **options}
    place = definition(type(loaded.model).forward, loaded.origin)
    send(
        "built",
        model=type(loaded.model).__name__,
        file=place.file,
        line=place.line,
        replicas=options.get("replicas", 1),
    )
    progress.addHandler(_Progress(send))
    progress.setLevel(logging.DEBUG)
    progress.propagate = False
    try:
        with blaming(loaded.origin):
            if request.repair:
                patched, report = api.transform(loaded.model, loaded.example, inplace=request.inplace, **options)
            else:
                report = api.check(loaded.model, loaded.example, **options)
    except ExampleRejected as error:
        raise UsageError(f"{error}{_about_shapes(request)}") from error
    send("finishing")
    if request.inputs:
        report = replace(report, notes=(*report.notes, f"Inputs: {'; '.join(map(str, request.inputs))}."))
    if request.save and report.parity_holds:
        try:
            torch.save(patched, request.save)
        except Exception as error:
            send("unsaved", text=f"the patched model cannot be saved: {describe(error)}")
    send("report", report=report.to_json())


def _about_shapes(request: Request) -> str:
    text = f" The inputs were {'; '.join(map(str, request.inputs))}." if request.inputs else ""
    for spec in [s for s in request.inputs if not s.marked and len(s.shape) > 2][:1]:
        lengths = [str(n) for n in spec.shape if n is not None]
        text += (
            f" A shape without B is one sample, and the batch axis is added to it: if the {lengths[0]} in "
            f"{spec.text!r} is already the batch, write {'x'.join(['B', *lengths[1:]])}."
        )
    return text
