"""The report for a pull request."""

from __future__ import annotations

import re

from tabulate import tabulate

from . import groups, words
from .model import Results


def render(report: Results, verbose: bool = False) -> str:
    return joined([f"## fxguard: {escape(report.model)}", *body(report, verbose)])


def body(report: Results, verbose: bool) -> list[str]:
    scope = words.scope(report) if verbose else words.short_scope(report)
    blocks = [
        escape(report.other_batch_axis),
        f"**{escape(words.verdict(report, is_short=not verbose))}** {escape(scope)}",
    ]
    if verbose:
        blocks.append(_listed(words.summary(report)))
    blocks += map(escape, words.notes(report) if verbose else words.short_notes(report))
    for group in groups.of(report, verbose):
        blocks += finding_group(group, report, verbose)
    if report.parity and (verbose or not report.parity_holds):
        rows = [list(map(escape, row)) for row in words.parity_rows(report)]
        blocks.append(f"### Parity on {escape(report.device)} (relative error/tolerance)")
        blocks.append(tabulate(rows, words.PARITY_HEADERS, "github", disable_numparse=True))
    return blocks


def finding_group(group: groups.Group, report: Results, verbose: bool) -> list[str]:
    finding = group.first
    blocks = [f"### {escape(words.label(finding))} {escape(group.headline)}"]
    blocks.append(escape(": ".join(filter(None, (words.lead(finding), words.place(finding, report, verbose))))))
    before, call, after = words.code(finding)
    if call or after:
        underline = " " * len(before) + "^" * len(call)
        blocks.append(fenced(f"{before}{call}{after}\n{underline}".rstrip(), "python"))
    blocks.append(_listed([*words.remarks(finding, report), *(("also at", other) for other in group.others)]))
    if verbose and (lines := words.changed_lines(finding)):
        blocks.append(fenced("\n".join(lines), "diff"))
    return blocks


def _listed(rows: list[tuple[str, str]]) -> str:
    return "\n".join(f"- {name.capitalize()}: {escape(text)}" for name, text in rows)


def joined(blocks: list[str]) -> str:
    return "\n\n".join(filter(None, blocks)) + "\n"


def fenced(code: str, language: str) -> str:
    fence = "`" * max(3, 1 + max(map(len, re.findall("`+", code)), default=0))
    return f"{fence}{language}\n{code}\n{fence}"


def escape(text: str) -> str:
    """No markup, table cell, HTML, mention or link comes out of a user's text."""
    text = words.printable(text).replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")
    return re.sub(r"([\\`*\[\]|#~$!]|(?<![^\W_])_|_(?![^\W_])|:(?=//))", r"\\\1", text).replace("@", "@&#8203;")
