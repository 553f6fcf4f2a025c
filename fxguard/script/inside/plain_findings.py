"""Make the finding for a failure of the script as it was met, with no rule to explain it."""

from __future__ import annotations

import re
import textwrap
from typing import TYPE_CHECKING

from ...confine.messages import without_colours
from ...core.code import is_users_file
from ...core.location import Location
from ...errors import describe

if TYPE_CHECKING:
    from ...report.model import Finding

CODE, RULE = "FXG001", "failure"
_LONGEST_ERROR = 400
_FROM_A_WORKER = re.compile(r"^Caught \w+ in (DataLoader worker process|replica|pin memory)")
_TRACEBACK_LINE = re.compile(r'^ *File "(.+)", line (\d+)', re.MULTILINE)


def of_error(error: BaseException, line: Location, when: str, step: int) -> Finding:
    """`line` is the user's innermost in the error's traceback."""
    text, inner = _unwrapped(error)
    message = "The script exits with an error" if isinstance(error, SystemExit) else "The script raises"
    return at(inner or line, message, text, when, step, surfaces=line if inner else None)


def at(line: Location, message: str, error: str, when: str, step: int, surfaces: Location | None = None) -> Finding:
    from ...contract import syntax  # these only now, since they import numpy
    from ...report.model import Finding
    from ...sizes import SizeSet

    file = syntax.read(line.file)
    expression = file.running_at(line) if file else None
    scope = file.scope_around(line.line) if file else None
    return Finding(
        code=CODE,
        rule=RULE,
        message=message,
        module="",
        location=Location(line.file, line.line),
        sizes=SizeSet(),
        detail=getattr(scope, "name", ""),
        error=error,
        surfaces=surfaces and Location(surfaces.file, surfaces.line),
        source=line.lines_around(),
        columns=expression.underlined if expression and expression.line == line.line else None,
        when=when,
        step=step,
    )


def _unwrapped(error: BaseException) -> tuple[str, Location | None]:
    """Return the error's text. One from a loader's worker holds the traceback of the real one, and so its line."""
    text = str(error.args[0]) if len(error.args) == 1 else ""
    if not _FROM_A_WORKER.match(text):
        return _with_its_detail(error), None
    places = [Location(file, int(line)) for file, line in _TRACEBACK_LINE.findall(text) if is_users_file(file)]
    last = next((line for line in text.splitlines()[2:] if line and not line[0].isspace()), describe(error))
    return last, places[-1] if places else None


def _with_its_detail(error: BaseException) -> str:
    """A first line may say little: that of `load_state_dict` ends in a colon, and `torch.load` explains later."""
    first, *rest = [line.strip() for line in without_colours(str(error)).strip().splitlines()] or [""]
    heading = f"{type(error).__name__}: {first}" if first else type(error).__name__
    if cause := next((line for line in rest if re.match(r"\w+ error: ", line)), ""):
        heading = f"{heading.partition('. ')[0]}. {cause}"
    elif first.endswith(":") and rest:
        heading = f"{heading} {rest[0]}"
    return textwrap.shorten(heading, _LONGEST_ERROR, placeholder="...") if len(heading) > _LONGEST_ERROR else heading
