"""Apply changes to the bytes of source files, and show the result as a patch."""

from __future__ import annotations

import difflib
import io
import os
import re
import tokenize
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from ..errors import UsageError
from .model import Change

_LINE_END = re.compile(r"\r\n|\r|\n")


class Revision(NamedTuple):
    """One file's bytes."""

    old: bytes
    new: bytes


class Splice(NamedTuple):
    start: int
    end: int
    text: str


def revise(changes: Iterable[Change], earlier: Mapping[str, Revision] | None = None) -> dict[str, Revision]:
    """The files with the changes made, after any earlier ones. Raises UsageError if one does not fit its file."""
    by_file: dict[str, list[Change]] = {}
    for change in dict.fromkeys(changes):
        by_file.setdefault(os.path.realpath(change.file), []).append(change)
    revisions = dict(earlier or {})
    for file, own in by_file.items():
        if file not in revisions:
            content = Path(file).read_bytes()
            revisions[file] = Revision(content, content)
        revisions[file] = Revision(revisions[file].old, _changed(revisions[file].new, own))
    return revisions


def _changed(content: bytes, changes: list[Change]) -> bytes:
    encoding = _encoding(content)
    text = content.decode(encoding)
    if text.encode(encoding) != content:
        raise UsageError(f"{changes[0].location.short_file} cannot be written back byte for byte in {encoding}")
    made: list[Splice] = []
    for change in changes:
        splices = list(_splices(text, change))
        if any(new.start < old.end and old.start < new.end for new in splices for old in made):
            raise UsageError(f"two edits overlap at {change.location}")
        made += splices
    for start, end, new in sorted(made, reverse=True):
        text = text[:start] + new + text[end:]
    return text.encode(encoding)


def _splices(text: str, change: Change) -> Iterator[Splice]:
    ends = list(_LINE_END.finditer(text))
    line_starts = [0, *(end.end() for end in ends)]
    start = line_starts[min(change.line, len(line_starts)) - 1] + change.column
    line_end = next((end[0] for end in ends if end.start() >= start), "\n")
    old, new = (version.replace("\n", line_end) for version in (change.old, change.new))
    if not text.startswith(old, start):
        raise UsageError(f"{change.location} has changed since it was checked: check again")
    for low, high, piece in differences(old, new):
        yield Splice(start + low, start + high, piece)


def differences(old: str, new: str) -> Iterator[Splice]:
    """Only the characters that differ, so that an expression inside this one can be changed too."""
    for kind, low, high, new_low, new_high in difflib.SequenceMatcher(None, old, new, autojunk=False).get_opcodes():
        if kind != "equal":
            yield Splice(low, high, new[new_low:new_high])


def changed_lines(old: bytes, new: bytes) -> Iterator[int]:
    """Yield the number of each line of the new file that the old one lacks."""
    for kind, _, _, low, high in difflib.SequenceMatcher(None, old.splitlines(), new.splitlines()).get_opcodes():
        if kind != "equal":
            yield from range(low + 1, high + 1)


def unified(revisions: Mapping[str, Revision]) -> str:
    """As `git apply` and `patch -p1` take it, in the working directory."""
    lines = []
    for file, revision in sorted(revisions.items()):
        name = Path(os.path.relpath(file)).as_posix()
        encoding = _encoding(revision.old).removesuffix("-sig")  # a patch has the byte order mark too
        old, new = (io.StringIO(content.decode(encoding), newline="\n").readlines() for content in revision)
        for line in difflib.unified_diff(old, new, f"a/{name}", f"b/{name}"):
            lines.append(line if line.endswith("\n") else f"{line}\n\\ No newline at end of file\n")
    return "".join(lines)


def _encoding(content: bytes) -> str:
    return tokenize.detect_encoding(io.BytesIO(content).readline)[0]
