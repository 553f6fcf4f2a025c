"""The report for a terminal."""

from __future__ import annotations

import textwrap
from collections.abc import Sequence
from typing import NamedTuple

from rich.cells import cell_len
from tabulate import tabulate

from . import groups, words
from .model import Finding, Results

WIDTH = 80
_GUTTER = "   |  "
_CUT = "..."
GREEN, RED, YELLOW = "1;32", "1;31", "1;33"


class Style(NamedTuple):
    colour: bool = False
    verbose: bool = False

    def paint(self, text: str, colour: str) -> str:
        return f"\033[{colour}m{text}\033[0m" if self.colour else text


def render(report: Results, colour: bool = False, verbose: bool = False, name: str = "") -> str:
    """`name` gives a heading, for a report that stands among others."""
    style = Style(colour, verbose)
    blocks = [wrap(f"{name or report.model}: {words.setting(report)}") if verbose else wrap(name)]
    blocks.append(wrap(report.other_batch_axis))
    blocks += [finding_group(group, report, style) for group in groups.of(report, verbose)]
    if report.parity and (verbose or not report.parity_holds):
        blocks.append(_parity_table(report))
    if verbose:
        pad = max(len(name) for name, _ in words.summary(report)) + 2
        blocks.append("\n".join(wrap(text, f"{name}:".ljust(pad), " " * pad) for name, text in words.summary(report)))
    notes = words.notes(report) if verbose else words.short_notes(report)
    scope = words.scope(report) if verbose else words.short_scope(report)
    return "\n\n".join(
        filter(None, [*blocks, ending(notes, scope, words.verdict(report, not verbose), report.ok, style)])
    )


def ending(notes: Sequence[str], scope: str, verdict: str, is_ok: bool, style: Style) -> str:
    """Return what follows the findings. The verdict comes last, where the eye lands."""
    last = "\n".join(filter(None, (wrap(scope), style.paint(wrap(verdict), GREEN if is_ok else RED))))
    return "\n\n".join(filter(None, ("\n".join(map(wrap, notes)), last)))


def finding_group(group: groups.Group, report: Results, style: Style) -> str:
    finding = group.first
    label = words.label(finding)
    colour = _colour_of(finding)
    lines = [style.paint(label, colour) + wrap(f"{label} {group.headline}")[len(label) :]]
    place = "  ".join(filter(None, (words.lead(finding), words.place(finding, report, style.verbose))))
    lines.append(wrap(place, "  --> ", " " * 6))
    lines += _code(finding, colour, style)
    lines += [wrap(f"{name}: {text}", "  ", "    ") for name, text in words.remarks(finding, report)]
    if style.verbose:
        lines += [wrap(line, "    ", " " * 8) for line in words.changed_lines(finding)]
    lines += [wrap(f"also at: {other}", "  ", "    ") for other in group.others]
    return "\n".join(lines)


def _colour_of(finding: Finding) -> str:
    if finding.fixed:
        return GREEN
    return YELLOW if finding.is_excused or finding.severity == "warning" else RED


def _code(finding: Finding, colour: str, style: Style) -> list[str]:
    """The line with its faulty call underlined. A line that is too long loses what lies farthest from the call."""
    before, call, after = words.code(finding)
    room = WIDTH - len(_GUTTER)
    if len(before + call) > room - len(_CUT) and before:
        kept = max(room - len(call) - 2 * len(_CUT), 0)
        before = _CUT + before[len(before) - kept :]
    line = before + call + after
    if len(line) > room:
        line = line[: room - len(_CUT)] + _CUT
        call = call[: room - len(_CUT) - len(before)]
    underline = " " * cell_len(before) + style.paint("^" * cell_len(call), colour)
    return [_GUTTER + text for text in (line, underline if call else "") if text]


def _parity_table(report: Results) -> str:
    rows = [[words.printable(cell) for cell in row] for row in words.parity_rows(report)]
    widths = [12 if report.regions else None, None, 20, None, None, None, None]
    headers = [*words.PARITY_HEADERS[:2], "against", *words.PARITY_HEADERS[3:-1], ""]
    table = tabulate(rows, headers, disable_numparse=True, maxcolwidths=widths)
    return f"Parity on {report.device} (relative error/tolerance)\n{table}"


def wrap(text: str, first: str = "", rest: str = "  ") -> str:
    # Two columns are spare, for an ellipsis that a narrow code page spells with three dots.
    return textwrap.fill(
        words.printable(text), WIDTH - 2, initial_indent=first, subsequent_indent=rest, break_on_hyphens=False
    )
