"""Tell how a script's process has ended, and whether the script is to blame."""

from __future__ import annotations

import atexit
import bdb
import builtins
import functools
import multiprocessing.process
import os
import re
import sys
from collections.abc import Iterator
from dataclasses import replace
from types import FrameType
from typing import Any, NoReturn, Protocol

from ... import confine
from ...confine import audit_events, messages, network
from ...core.code import Owner
from ...core.location import Location
from ...errors import describe
from ..account import Cause, Stop
from . import plain_findings, stack
from .process import ScriptProcess

_OUT_OF_MEMORY = re.compile(r"out of memory|can't allocate memory|unable to allocate|MemoryError", re.I)
_DRY_RUNS_FOLDER = os.path.dirname(os.path.dirname(__file__)) + os.sep
#: How the stand-ins hand a call to what they stand in for. Keep to these names in a new one.
_PASSING_ON = re.compile(r"\b(original|function|func|execute|self\.(reader|sampler|loader))\b|self\.sampler_name")
_IMITATED = "is_imitated_by_fxguard"


def imitated(error: Exception) -> Exception:
    """Mark an error that a stand-in raises because the real thing would."""
    setattr(error, _IMITATED, True)
    return error


class Witness(Protocol):
    """What has watched the script since it imported torch."""

    def stop_for_want_of_a_gpu(self, error: BaseException, line: Location) -> Stop | None: ...

    def stop_at(self, error: BaseException, line: Location) -> Stop: ...

    def holds_memory(self) -> bool: ...

    def finish(self) -> None: ...


class Ending:
    def __init__(self, process: ScriptProcess) -> None:
        self.process = process
        self.witness: Witness | None = None
        self._exit: tuple[BaseException, list[Location]] | None = None  # of the last `sys.exit` that meant failure
        self._finished_in = 0  # the id of a process

    def listen(self) -> None:
        """Python announces an uncaught error by an audit event, whatever hook the script has set for it."""
        audit_events.listen(["sys.excepthook"], lambda _, args: self.raised(args[2]))
        atexit.register(self.finish)
        original = sys.exit

        @functools.wraps(original)
        def exit(code: Any = None) -> NoReturn:
            self._note_exit(code, sys._getframe(1))
            original(code)

        sys.exit = exit
        vars(builtins).update(exit=exit, quit=exit)
        self._listen_to_children()

    def _listen_to_children(self) -> None:
        """`multiprocessing` catches the error of a child, and a forked child runs nothing at its exit."""
        original = multiprocessing.process.BaseProcess.run

        @functools.wraps(original)
        def run(child: multiprocessing.process.BaseProcess) -> None:
            try:
                original(child)
            except BaseException as error:
                if self.process.is_forked and not child.daemon and not self.process.account.has_called_a_model:
                    self.process.adopt()  # it may be a rank that has yet to join
                if not isinstance(error, SystemExit):
                    self.raised(error)
                self.finish()
                raise
            if self.process.account.ranks:
                self.finish()

        multiprocessing.process.BaseProcess.run = run  # type: ignore[method-assign, assignment]

    def _note_exit(self, code: Any, caller: FrameType) -> None:
        """A script may catch an error only to print it and exit. Then that error is the failure."""
        handled = sys.exc_info()[1]
        if code in (None, 0):
            self._exit = None
        elif not isinstance(handled, SystemExit) or self._exit is None:  # or it passes an earlier exit on
            is_a_librarys = stack.owner_of(caller.f_code) not in (Owner.USER, Owner.TORCH)
            is_parsing = is_a_librarys and not self.process.account.has_called_a_model
            error = handled if isinstance(handled, Exception) and not is_parsing else SystemExit(code)
            self._exit = error, stack.users_lines(caller)

    def raised(self, error: BaseException) -> None:
        if self.process.is_forked:
            return
        self.process.account.stop = self._stop_for(error, [])
        _hide_our_frames(error)
        self.process.report()

    def finish(self) -> None:
        account = self.process.account
        if self.process.is_forked or self._finished_in == os.getpid():
            return
        self._finished_in = os.getpid()
        account.lost_sight_of_functions = not self.process.functions.stop()
        room = confine.current()
        if account.stop is None and self._exit:
            account.stop = replace(self._stop_for(*self._exit), is_an_exit=True)
        if account.stop is None and room and room.refusal:  # a thread of the script's has died of it
            account.stop = Stop(Cause.UNDECIDED, room.refusal)
        if account.stop is None and self.witness:
            self.witness.finish()
        self.process.report()
        self.process.leave_ranks(account.stop is not None)

    def _stop_for(self, error: BaseException, exit_lines: list[Location]) -> Stop:
        lines = stack.lines_of(error, Owner.USER) or exit_lines[:1] or stack.lines_of(error, *Owner)
        line = lines[-1] if lines else Location(sys.argv[0], 1)
        if reason := self._why_undecided(error, line):
            return Stop(Cause.UNDECIDED, reason)
        if self.witness and (stop := self.witness.stop_for_want_of_a_gpu(error, line)):
            return stop
        if not self.process.account.has_called_a_model and (reason := _why_it_cannot_start(error, lines)):
            return Stop(Cause.USAGE, reason)
        if self.witness:
            return self.witness.stop_at(error, line)
        return Stop(Cause.RAISES, plain=plain_findings.of_error(error, line, "before its first step", 0))

    def _why_undecided(self, error: BaseException, line: Location) -> str:
        """Return why the error may be the dry run's doing, or nothing."""
        process, text = self.process, describe(error)
        try:
            for each in _chain(error):
                if isinstance(each, confine.Refused):
                    return str(each)
                confine.refuse_if_caused_here(each)
        except confine.Refused as refusal:
            return str(refusal)
        if not hasattr(error, _IMITATED) and (own := _own_line(error)):
            return f"fxguard has an error of its own at {own}, which is no fault of the script's ({text})"
        if process.withheld:
            return f"the script {process.withheld} ({text}, at {line})"
        if any(network.REFUSAL in str(each) for each in _chain(error)):
            return f"the script needs a connection at {line}: pass --allow-network to allow that"
        is_about_a_file = messages.tells_of_a_missing_file(text) or messages.tells_of_a_denial(text)
        if process.program and (process.account.has_called_a_model or is_about_a_file):
            return f"the script {process.program}, and then fails ({text}, at {line})"
        if _waits_for_input(error, line):
            return f"the script waits for input at {line}, and a dry run gives it none"
        if _OUT_OF_MEMORY.search(text) and self.witness and self.witness.holds_memory():
            return f"memory ran out at {line}, where fxguard held some of its own ({text})"
        if isinstance(error, KeyboardInterrupt):
            return "the script was interrupted"
        return ""


def _chain(error: BaseException | None) -> Iterator[BaseException]:
    """Yield the error and those that led to it."""
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        yield error
        error = error.__cause__ or error.__context__


def _own_line(error: BaseException) -> Location | None:
    """Return the line of the dry run's own that has raised, unless that line only passes the script's call on."""
    for entry in reversed(stack.traceback_entries(error.__traceback__)):
        if stack.owner_of(entry.tb_frame.f_code) not in (Owner.TORCH, Owner.PYTHON):
            line = Location(entry.tb_frame.f_code.co_filename, entry.tb_lineno)
            return line if line.file.startswith(_DRY_RUNS_FOLDER) and not _PASSING_ON.search(line.text()) else None
    return None


def _waits_for_input(error: BaseException, line: Location) -> bool:
    is_from_input = isinstance(error, EOFError) and "reading a line" in str(error)
    return is_from_input or isinstance(error, bdb.BdbQuit) or bool(re.search(r"\b(stdin|getpass)\b", line.text()))


def _why_it_cannot_start(error: BaseException, lines: list[Location]) -> str:
    """For a script that has called no model. Returns nothing if this is a failure like any other."""
    if isinstance(error, SyntaxError) and error.filename:
        return f"{Location(error.filename, error.lineno or 1)} has a syntax error: {error.msg}"
    if isinstance(error, SystemExit):
        return "the script exits before it calls a model"
    if isinstance(error, (IndexError, ValueError)) and lines and re.search(r"\bargv\b", lines[-1].text()):
        return f"the script cannot read its arguments at {lines[-1]} ({describe(error)})"
    if type(error).__module__.startswith("hydra.") and not _is_from_users_function(error):
        return f"the script refuses its arguments ({describe(error)})"
    return ""


def _is_from_users_function(error: BaseException) -> bool:
    entries = stack.traceback_entries(error.__traceback__)
    return any(stack.is_users(entry.tb_frame) and entry.tb_frame.f_code.co_name != "<module>" for entry in entries)


def _hide_our_frames(error: BaseException) -> None:
    """So that the traceback in the log is the one that the real run would print."""
    entries = stack.traceback_entries(error.__traceback__)
    kept = entries[:1] + [each for each in entries[1:] if stack.owner_of(each.tb_frame.f_code) is not Owner.FXGUARD]
    for entry, following in zip(kept, [*kept[1:], None], strict=False):
        entry.tb_next = following
