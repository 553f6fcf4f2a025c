"""The repairs of a job, in the form in which they travel. Nothing here imports torch."""

from __future__ import annotations

import base64
import pickle
import zlib
from collections.abc import Sequence
from typing import NamedTuple

from ...core.location import Location

#: It holds the repairs themselves, so that they need no file that someone must remove once the job has ended.
VARIABLE = "FXGUARD_REPAIRS"


class ModelIdentity(NamedTuple):
    """A model as it is when the script first calls it."""

    name: str  # of its class
    digest: str  # of its layers, their shapes, and their source
    line: Location | None  # the user's, that makes the call


class ModelRepairs(NamedTuple):
    model: ModelIdentity
    plan: bytes  # pickled
    summaries: tuple[str, ...]  # a line for each repaired finding
    script: str  # the file name of the script that has needed them
    rank: int | None  # and its rank, if it had one


def pack(repairs: Sequence[ModelRepairs]) -> str:
    return base64.b64encode(zlib.compress(pickle.dumps(tuple(repairs)))).decode()


def unpack(text: str) -> tuple[ModelRepairs, ...]:
    return pickle.loads(zlib.decompress(base64.b64decode(text)))
