"""The report as one self-contained page."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from importlib import resources
from typing import Any

import numpy as np

from ..core.wording import counted
from ..grid import BATCH_AXIS
from ..sizes import SizeSet
from . import groups, words
from .cells import Fill, Side, fills, runs
from .gate import Gate
from .maps import maps
from .model import Difference, Finding, Results

_MOST_COLUMNS, _SINGLE_COLUMNS, _WIDE_COLUMNS = 257, 16, 111
_ROWS, _TICKS = 24, 7
_AT_TOLERANCE, _PER_DECADE, _SHORTEST_BAR = 80, 20, 2.0  # percent of the room for a parity bar


@dataclass(frozen=True)
class _Span:
    """Neighbouring columns of the picture that look alike."""

    start: int
    width: int
    state: str  # "fails", "some", "warning", "accepted", "undecided" or "repaired"
    title: str


def render(report: Results, verbose: bool = False) -> str:
    return page(report.model, None, [section_of(report.model, report, verbose)])


def page(title: str, gate: Gate | None, sections: list[dict[str, Any]]) -> str:
    import jinja2

    environment = jinja2.Environment(
        loader=jinja2.FunctionLoader(lambda name: resources.files(__package__).joinpath(name).read_text("utf-8")),
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True,
    )  # fmt: skip
    template = environment.get_template("page.html.jinja")
    return template.render(title=title, gate=gate, sections=sections, words=words, counted=counted, share=_share)


def section_of(name: str, report: Results, verbose: bool) -> dict[str, Any]:
    """What report.html.jinja is given."""
    strip = Side.of(BATCH_AXIS, report.checked, _MOST_COLUMNS, _SINGLE_COLUMNS, _WIDE_COLUMNS)
    drawn = list(maps(report))
    sides = [side for each in drawn for side in (each.rows, each.columns)] or [strip]
    return {
        "template": "report.html.jinja",
        "name": name,
        "report": report,
        "groups": groups.of(report, verbose),
        "shows_parity": verbose or not report.parity_holds,
        "columns": max(len(strip), 1),
        "pictures": [] if drawn else _pictures(report, strip),
        "maps": drawn,
        "ticks": strip.ticks(_TICKS),
        "is_binned": any(side.is_binned for side in sides),
    }


def _pictures(report: Results, side: Side) -> list[tuple[str, list[tuple[str, list[_Span]]]]]:
    modules: dict[str, dict[str, SizeSet]] = {}
    for finding in report.findings:
        state = state_of(finding)
        for name in finding.modules:
            name = name or report.model
            layers = modules.setdefault(name if name in modules or len(modules) < _ROWS else "(others)", {})
            for key in (state, "repaired" if finding.fixed else f"still {state}"):
                layers[key] = layers.get(key, SizeSet()) | finding.sizes

    def row(**layers: SizeSet | None) -> list[_Span]:
        return [span for state, sizes in layers.items() if sizes for span in _spans(state, sizes, side)]

    whole = {"accepted": report.accepted, "undecided": report.undecided}
    before = [("whole model", row(**whole, fails=report.failing))]
    after = [("whole model", row(**whole, repaired=report.failing - report.remaining, fails=report.remaining))]
    for name, sets in modules.items():
        accepted = sets.get("accepted")
        before.append((name, row(accepted=accepted, warning=sets.get("warning"), fails=sets.get("fails"))))
        left = {"warning": sets.get("still warning"), "fails": sets.get("still fails")}
        after.append((name, row(accepted=accepted, repaired=sets.get("repaired"), **left)))
    return [("Before", before), ("After", after)] if report.transformed else [("Modules against batch sizes", before)]


def state_of(finding: Finding) -> str:
    if finding.severity == "warning":
        return "warning"
    return "accepted" if finding.is_excused else "fails"


def _spans(state: str, sizes: SizeSet, side: Side) -> Iterator[_Span]:
    hits = np.concatenate([[0], np.cumsum(np.isin(side.sizes, sizes.array()))])
    counts, widths = np.diff(hits[side.edges]), np.diff(side.edges)
    for fill, start, stop in runs(fills(counts, widths)):
        if fill == Fill.ALL:
            yield _Span(start, stop - start, state, f"{state}: {side.extent(start, stop)}")
        elif fill == Fill.SOME:
            low, high = side.edges[start], side.edges[stop]
            share = f"{hits[high] - hits[low]} of {high - low} sizes"
            yield _Span(start, stop - start, f"{state} some", f"{state}: {side.extent(start, stop)} ({share})")


def _share(part: Difference) -> float:
    """The bar's length in percent: the error over the tolerance, on a log scale."""
    if not part.error:
        return 0.0
    ratio = part.error / part.tolerance if part.tolerance else math.inf
    return min(max(_AT_TOLERANCE + _PER_DECADE * math.log10(ratio), _SHORTEST_BAR), 100.0)
