"""The report of a dry run in each of the five formats."""

from __future__ import annotations

from typing import Any, NamedTuple

from . import groups, html, markdown, sarif, text, words
from .dry_run import DryRunReport
from .gate import Entry, Gate

_WIDTH = 1000  # of the timeline, in its own units
_THINNEST = 2  # so that one step among a million can be seen
_TICKS = 5


def render(report: DryRunReport, format: str, verbose: bool = False, colour: bool = False) -> str:
    if format == "text":
        return as_text(report, text.Style(colour, verbose), has_heading=verbose) + "\n"
    if format == "markdown":
        return markdown.joined(
            [f"## fxguard: dry run of {markdown.escape(report.command)}", *markdown_body(report, verbose)]
        )
    if format == "html":
        return html.page(f"dry run of {report.command}", None, [html_section(report, verbose)])
    return _sarif(report) if format == "sarif" else report.to_json()


def _output(report: DryRunReport, verbose: bool) -> tuple[str, list[str]]:
    """Return a heading and the lines of the script's own output. A failure with a finding needs none of them twice."""
    doubt = ", whose figures are made up" if report.steps_replayed else ""
    if verbose:
        return f"The script's output{doubt}:", report.log.splitlines()
    return f"The end of the script's output{doubt}:", report.log_end.splitlines()


def as_text(report: DryRunReport, style: text.Style, has_heading: bool) -> str:
    results, (heading, lines) = report.as_results(), _output(report, style.verbose)
    blocks = [text.wrap(f"Dry run of {report.command}")] if has_heading else []
    if lines:
        blocks.append("\n".join([heading, *(f"  | {words.printable(line.expandtabs())}" for line in lines)]))
    blocks += [text.finding_group(group, results, style) for group in groups.of(results, style.verbose)]
    blocks.append(text.ending(report.notes, _scope(report, style.verbose), report.verdict, report.ok, style))
    return "\n\n".join(filter(None, blocks))


def _scope(report: DryRunReport, verbose: bool) -> str:
    return report.scope if verbose else report.short_scope or report.scope


def markdown_body(report: DryRunReport, verbose: bool) -> list[str]:
    results, escape, (heading, lines) = report.as_results(), markdown.escape, _output(report, verbose)
    blocks = [f"**{escape(report.verdict)}** {escape(_scope(report, verbose))}"]
    blocks += map(escape, report.notes)
    for group in groups.of(results, verbose):
        blocks += markdown.finding_group(group, results, verbose)
    if lines:
        blocks += [heading, markdown.fenced("\n".join(map(words.printable, lines)), "text")]
    return blocks


def _sarif(report: DryRunReport) -> str:
    gate = Gate.of([entry_of(report)])
    return sarif.log(gate, {"verdict": report.verdict, "scope": report.scope})


def entry_of(report: DryRunReport) -> Entry:
    return Entry(report.command, report.as_results(), is_a_script=True, dry_run=report)


class _Bar(NamedTuple):
    x: float
    width: float
    kind: str  # a class of the page's
    title: str


def html_section(report: DryRunReport, verbose: bool) -> dict[str, Any]:
    results, (heading, lines) = report.as_results(), _output(report, verbose)
    return {
        "template": "dry_run.html.jinja",
        "run": report,
        "report": results,
        "groups": groups.of(results, verbose),
        "rows": _timeline(report),
        "ticks": _ticks(report.steps),
        "width": _WIDTH,
        "output": (heading, [words.printable(line.expandtabs()) for line in lines]),
    }


def _timeline(report: DryRunReport) -> list[tuple[str, list[_Bar]]]:
    """Return each row's name with its bars: one row for each loader, one for the computed steps, one for the faults."""

    def bar(first: int, end: int, kind: str, title: str) -> _Bar:
        width = max(_WIDTH * (end - first) / report.steps, _THINNEST)
        steps = f"step {end:,}" if end - first == 1 else f"steps {first + 1:,} to {end:,}"
        return _Bar(
            round(min(_WIDTH * first / report.steps, _WIDTH - width), 2), round(width, 2), kind, f"{title}: {steps}"
        )

    if not report.steps:
        return []
    rows = []
    for feed in (feed for feed in report.feeds if feed.steps):
        kind, is_each_a_pass = "trains" if feed.trains else "scores", len(feed.spans) == feed.passes
        titles = [f"pass {n + 1:,}" if is_each_a_pass else feed.name for n in range(len(feed.spans))]
        bars = [bar(*span, f"{kind} odd" if n % 2 else kind, titles[n]) for n, span in enumerate(feed.spans)]
        rows.append((feed.name, bars))
    rows.append(("computed", [bar(*span, "computed", "computed") for span in report.computed]))
    faults = []
    for finding in report.findings:
        step = min(finding.step or 0, report.steps - 1)
        mark = bar(step, step + 1, html.state_of(finding), f"{finding.code} at {finding.location}")
        faults.append(mark._replace(x=min(mark.x, _WIDTH - 3 * _THINNEST), width=3 * _THINNEST))
    return [*rows, ("faults", faults)] if faults else rows


def _ticks(steps: int) -> list[tuple[float, str]]:
    """Return round numbers of steps, each with its place in percent."""
    units = (factor * 10**power for power in range(20) for factor in (1, 2, 5))
    unit = next(unit for unit in units if steps / unit <= _TICKS + 2)
    return [(100 * step / steps, f"{step:,}") for step in range(0, steps + 1, unit)] if steps else []
