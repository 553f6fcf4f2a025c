"""The report for a pull request."""

from __future__ import annotations

import re

from tabulate import tabulate

from . import words
from .model import Results


def render(report: Results) -> str:
    blocks = [
        f"## fxguard: {_escape(report.model)}",
        f"**{_escape(words.verdict(report))}** {_escape(words.scope(report))}",
    ]
    blocks.append("\n".join(f"- {name.capitalize()}: {_escape(text)}" for name, text in words.summary(report)))
    blocks += map(_escape, report.notes)
    for finding in report.findings:
        label = finding.code + " (warning)" * (finding.severity == "warning")
        blocks.append(f"### {_escape(label)} {_escape(words.headline(finding, report))}")
        blocks.append(f"{_escape(str(finding.location))}: {_escape(words.place(finding, report))}")
        if code := words.printable(dict(finding.source).get(finding.location.line, "").strip()):
            blocks.append(_fenced(code, "python"))
        blocks.append(
            "\n".join(f"- {name.capitalize()}: {_escape(text)}" for name, text in words.remarks(finding, report))
        )
        if lines := words.changed_lines(finding):
            blocks.append(_fenced("\n".join(lines), "diff"))
    if report.parity:
        rows = [list(map(_escape, row)) for row in words.parity_rows(report)]
        blocks.append(f"### Parity on {_escape(report.device)} (relative error/tolerance)")
        blocks.append(tabulate(rows, words.PARITY_HEADERS, "github", disable_numparse=True))
    return "\n\n".join(filter(None, blocks)) + "\n"


def _fenced(code: str, language: str) -> str:
    fence = "`" * max(3, 1 + max(map(len, re.findall("`+", code)), default=0))
    return f"{fence}{language}\n{code}\n{fence}"


def _escape(text: str) -> str:
    """No markup, table cell, HTML, mention or link comes out of a user's text."""
    text = words.printable(text).replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")
    return re.sub(r"([\\`*\[\]|#~$!]|(?<![^\W_])_|_(?![^\W_])|:(?=//))", r"\\\1", text).replace("@", "@&#8203;")
