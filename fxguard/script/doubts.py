"""Judge a failure that could not be met again with nothing skipped: may the skipping be its cause?

The weights of a dry run stay untrained, however many of the last steps are computed. So an error counts only if it is
about shapes, types and the like, or if no made-up figure reaches its line.
"""

from __future__ import annotations

import ast
import re

from ..confine import messages
from .account import Cause, SkippedWork, Stop
from .figures import Figures

#: Errors that no value of a float can cause.
_OF_THE_STRUCTURE = re.compile(
    r"^(AttributeError|TypeError|NameError|ImportError|ModuleNotFoundError|\w*PicklingError|NotImplementedError)"
    r"|state_dict|size|shape|dimension|\b0-d|dtype|scalar type|device|graph|require[s_ ]+grad|inplace operation"
    r"|Target .* out of bounds|index out of range in self|Class values must|Tried to step|Unknown format code"
    r"|finished reduction|ready only once",
    re.IGNORECASE,
)
#: Unless they are about something that was never set or is empty, which a figure can decide.
_OF_SOMETHING_MISSING = re.compile(r"\bNone(Type)?\b|empty|size 0|zero-size|0 elements|numel\(\) == 0|\[0[],]|\(0,")
_UNBOUND = re.compile(r"^(NameError|UnboundLocalError).*?'(\w+)'")


def about(stop: Stop) -> str:
    """Return why the failure may be of the dry run's making, to follow "since", or nothing if it is the script's."""
    plain = stop.plain
    assert plain is not None
    if stop.cause is Cause.NOT_FINITE:
        return "untrained weights may be its cause" if stop.needs_training else ""
    if stop.cause is Cause.HANGS:
        return _about_a_hang(stop)
    figures = _figures(stop.skipped, [line.file for line in (plain.location, plain.surfaces) if line])
    if is_about_a_file(stop) and (write := figures.unmade_write(stop.skipped.saved_at)):
        return f"made-up figures decide whether {write} writes its file"
    statement = figures.statement_at(plain.location)
    if statement is None:
        return "" if _is_of_the_structure(plain.error) else "it may follow from made-up figures"
    if unbound := _UNBOUND.match(plain.error):
        return f"made-up figures decide whether {unbound[2]} is set" if unbound[2] in figures.chosen else ""
    is_meant = isinstance(statement, (ast.Raise, ast.Assert)) or plain.error.startswith("SystemExit")
    if is_meant and figures.is_steered(statement):
        return "made-up figures decide whether that line runs"
    if not figures.uses(statement) or (not is_meant and _is_of_the_structure(plain.error)):
        return ""
    if _misses_a_written_key(plain.error, statement) and not figures.uses(statement, figures.chosen):
        return ""
    return "that line works on made-up figures"


def _about_a_hang(stop: Stop) -> str:
    """The ranks' made-up figures differ where their real ones might agree, so none may decide where a rank goes."""
    if stop.skipped.is_in_this_step:
        return "that step was replayed, and could not be tried again"
    figures = _figures(stop.skipped, [line.file for line in stop.waits_at])
    for line in stop.waits_at:
        if (statement := figures.statement_at(line)) and figures.is_steered(statement):
            return f"made-up figures decide whether {line} runs"
    line_left = figures.early_end((ast.Break, ast.Continue))
    return f"made-up figures decide whether a rank leaves its loop at {line_left}" if line_left else ""


def _figures(skipped: SkippedWork, files: list[str]) -> Figures:
    """On a real batch, earlier replayed ones live on only in what has gathered their values."""
    figures = Figures(skipped.made_up_at | skipped.stale_batches_at, files)
    if skipped.is_on_a_real_batch:
        figures.names = Figures(skipped.made_up_at, files).names | figures.gathered
    return figures


def is_about_a_file(stop: Stop) -> bool:
    return messages.tells_of_a_missing_file(stop.finding.error)


def _is_of_the_structure(error: str) -> bool:
    return bool(_OF_THE_STRUCTURE.search(error)) and not _OF_SOMETHING_MISSING.search(error)


def _misses_a_written_key(error: str, statement: ast.stmt) -> bool:
    """As in `metrics["val_acc"]`, where the key is the user's own text, and no sample's id."""
    texts = (node.value for node in ast.walk(statement) if isinstance(node, ast.Constant))
    return any(error == f"KeyError: {text!r}" for text in texts if isinstance(text, str))
