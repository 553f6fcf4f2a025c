"""What pyplot does in a room: it draws on figures of the room's own, and shows none of them.

pyplot keeps one table of figures for the process, and is not meant for several threads. So that table is exchanged when
the room first uses it.
"""

from __future__ import annotations

import sys
from typing import Any

from .files import Call
from .room import Room, inside
from .stand_ins import Replacement

_HOME = "matplotlib._pylab_helpers"


def _use_own_figures(room: Room, original: Call, *args: Any, **kwargs: Any) -> Any:
    if not room.has_own_figures and not room.is_left:
        room.has_own_figures = True
        registry = sys.modules[_HOME].Gcf
        room.leaving.callback(setattr, registry, "figs", registry.figs)
        room.leaving.callback(_close_figures, room, registry)
        registry.figs = type(registry.figs)()
    with inside(room):
        return original(*args, **kwargs)


def _close_figures(room: Room, registry: Any) -> None:
    with inside(room):
        registry.destroy_all()


def _show_nothing(room: Room, original: Call, *args: Any, **kwargs: Any) -> None:
    """A window would wait to be closed, and a notebook would get a made-up figure from each run."""


REPLACEMENTS: dict[str, Replacement] = {
    rf"{_HOME}:Gcf/(get|has|_?set|destroy|draw)\w*": _use_own_figures,
    "matplotlib.pyplot:get_fignums": _use_own_figures,
    "matplotlib.pyplot:show|pause": _show_nothing,
}
