"""What logs do in a room: nothing."""

from __future__ import annotations

import logging
import sys
from typing import Any

from . import callers
from .files import Call
from .room import Room, inside
from .stand_ins import Replacement, replace_method


def silence(room: Room) -> None:
    """Also keep the room from printing, for a run whose values are not real."""
    room.is_fake = True
    for stream in (sys.stdout, sys.stderr):
        if hasattr(stream, "__dict__"):
            replace_method(stream, "write", _print)


def _print(room: Room, original: Call, text: str) -> Any:
    with inside(room):  # the stream may be the user's own, which also writes to a file
        return len(text) if room.is_fake else original(text)


def _handle(room: Room, original: Call, logger: logging.Logger, record: logging.LogRecord) -> None:
    if f"{logger.name}.".startswith("fxguard.") and not room.is_fake:
        original(logger, record)


def _note_logger(room: Room, logger: logging.Logger) -> None:
    """Have the logger put back as it is. Even `logging.info` gives a handler to a root that has none."""
    if logger not in room.loggers and not callers.is_machinery():
        room.loggers.add(logger)
        state = {**vars(logger), "handlers": list(logger.handlers), "filters": list(logger.filters)}
        room.leaving.callback(_put_back, logger, state)


def _put_back(logger: logging.Logger, state: dict[str, Any]) -> None:
    vars(logger).update({name: state[name] for name in ("handlers", "filters", "propagate", "disabled")})
    logger.setLevel(state["level"])


def _change_logger(room: Room, original: Call, logger: logging.Logger, *args: Any, **kwargs: Any) -> None:
    _note_logger(room, logger)
    original(logger, *args, **kwargs)


def _get_logger(room: Room, original: Call, *args: Any, **kwargs: Any) -> logging.Logger:
    logger = original(*args, **kwargs)
    _note_logger(room, logger)
    return logger


def _keep_open(room: Room, original: Call, handler: logging.Handler) -> None:
    """The real job goes on writing to it."""


REPLACEMENTS: dict[str, Replacement] = {
    "logging:Logger/handle": _handle,
    "logging:Logger/addHandler|removeHandler|setLevel": _change_logger,
    "logging:getLogger": _get_logger,
    "logging:FileHandler/close": _keep_open,
}
