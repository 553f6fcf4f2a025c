"""The report for a terminal."""

from __future__ import annotations

import textwrap

from tabulate import tabulate

from . import words
from .model import Results

WIDTH = 80


def render(report: Results, colour: bool = False) -> str:
    def paint(text: str, style: str) -> str:
        return f"\033[{style}m{text}\033[0m" if colour else text

    blocks = [_wrap(f"{report.model}: {words.setting(report)}", "", "  ")]
    for finding in report.findings:
        label = finding.code + " warning:" * (finding.severity == "warning")
        head = _wrap(f"{label} {words.headline(finding, report)}", "", "  ")
        lines = [
            paint(label, "1;32" if finding.fixed else "1;31" if finding.severity == "error" else "1;33")
            + head[len(label) :]
        ]
        lines.append(_wrap(f"{finding.location}  {words.place(finding, report)}", "  --> ", "      "))
        code = dict(finding.source).get(finding.location.line, "").strip()
        lines += [textwrap.shorten(words.printable(code), WIDTH - 6, placeholder=" ...").join(("   |  ", ""))] * bool(
            code
        )
        lines += [_wrap(f"{name}: {text}", "  ", "    ") for name, text in words.remarks(finding, report)]
        lines += [_wrap(line, "    ", "        ") for line in words.changed_lines(finding)]
        blocks.append("\n".join(lines))
    if report.parity:
        rows = [[words.printable(cell) for cell in row] for row in words.parity_rows(report)]
        widths = [12 if report.regions else None, None, 20, None, None, None, None]
        headers = [*words.PARITY_HEADERS[:2], "against", *words.PARITY_HEADERS[3:-1], ""]
        table = tabulate(rows, headers, disable_numparse=True, maxcolwidths=widths)
        blocks.append(f"Parity on {report.device} (relative error/tolerance)\n{table}")
    pad = max(len(name) for name, _ in words.summary(report)) + 2
    blocks.append("\n".join(_wrap(text, f"{name}:".ljust(pad), " " * pad) for name, text in words.summary(report)))
    blocks += ["\n".join(_wrap(note, "", "  ") for note in report.notes)] * bool(report.notes)
    blocks += [_wrap(report.scope, "", "  ")] * bool(report.scope)
    blocks.append(paint(_wrap(words.verdict(report), "", "  "), "1;32" if report.ok else "1;31"))
    return "\n\n".join(blocks)


def _wrap(text: str, first: str, rest: str) -> str:
    # Two columns are spare, for an ellipsis that a narrow code page spells with three dots.
    return textwrap.fill(
        words.printable(text), WIDTH - 2, initial_indent=first, subsequent_indent=rest, break_on_hyphens=False
    )
