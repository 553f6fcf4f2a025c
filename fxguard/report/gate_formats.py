"""The report on several models and scripts in each of the five formats."""

from __future__ import annotations

from tabulate import tabulate

from . import dry_run_formats, html, markdown, sarif, text, words
from .gate import PASSES, Gate


def render(gate: Gate, format: str, verbose: bool = False, colour: bool = False) -> str:
    if format == "text":
        return _text(gate, text.Style(colour, verbose)) + "\n"
    if format == "markdown":
        return _markdown(gate, verbose)
    if format == "html":
        return _html(gate, verbose)
    return sarif.render_gate(gate) if format == "sarif" else gate.to_json()


def _text(gate: Gate, style: text.Style) -> str:
    blocks = []
    for entry, report in gate.worth_showing(style.verbose):
        if entry.dry_run:
            blocks.append(dry_run_formats.as_text(entry.dry_run, style, has_heading=True))
        else:
            blocks.append(text.render(report, style.colour, style.verbose, entry.name))
        blocks.append("-" * (text.WIDTH - 2))
    pad = max(len(entry.outcome) for entry in gate.entries) + 2
    rows = []
    for entry in gate.entries:
        outcome = style.paint(entry.outcome, text.GREEN if entry.outcome == PASSES else text.RED)
        row = text.wrap(f"{entry.name}: {entry.verdict}", " " * pad, " " * (pad + 2))
        rows.append(outcome + row[len(entry.outcome) :])
    blocks += ["\n".join(rows), "\n".join(map(text.wrap, words.unmatched(gate.unmatched)))]
    blocks.append(style.paint(gate.verdict, text.GREEN if gate.ok else text.RED))
    return "\n\n".join(filter(None, blocks))


def _markdown(gate: Gate, verbose: bool) -> str:
    escape = markdown.escape
    rows = [[escape(entry.name), entry.outcome, escape(entry.verdict)] for entry in gate.entries]
    table = tabulate(rows, (gate.kinds, "outcome", "verdict"), "github", disable_numparse=True)
    blocks = ["# fxguard", f"**{gate.verdict}**", table, *map(escape, words.unmatched(gate.unmatched))]
    for entry, report in gate.worth_showing(verbose):
        blocks.append(f"## {escape(entry.name)}")
        blocks += (
            dry_run_formats.markdown_body(entry.dry_run, verbose) if entry.dry_run else markdown.body(report, verbose)
        )
    return markdown.joined(blocks)


def _html(gate: Gate, verbose: bool) -> str:
    sections = [
        dry_run_formats.html_section(entry.dry_run, verbose)
        if entry.dry_run
        else html.section_of(entry.name, report, verbose)
        for entry, report in gate.worth_showing(verbose)
    ]
    return html.page(gate.title, gate, sections)
