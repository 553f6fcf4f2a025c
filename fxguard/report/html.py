"""The report as one self-contained page."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from importlib import resources

import numpy as np

from ..grid import BATCH_AXIS
from ..sizes import SizeSet
from . import words
from .cells import Side, runs
from .maps import maps
from .model import Difference, Results

_MOST_COLUMNS, _SINGLE_COLUMNS, _WIDE_COLUMNS = 257, 16, 111
_ROWS, _TICKS = 24, 7


@dataclass(frozen=True)
class _Span:
    """Neighbouring columns of the picture that look alike."""

    start: int
    width: int
    state: str  # "fails", "some", "warning", "undecided" or "repaired"
    title: str


def render(report: Results) -> str:
    import jinja2

    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    template = environment.from_string(resources.files(__package__).joinpath("page.html.jinja").read_text("utf-8"))
    strip = Side.of(BATCH_AXIS, report.checked, _MOST_COLUMNS, _SINGLE_COLUMNS, _WIDE_COLUMNS)
    drawn = list(maps(report))
    sides = [side for each in drawn for side in (each.rows, each.columns)] or [strip]
    return template.render(
        report=report, words=words, columns=max(len(strip), 1), pictures=[] if drawn else _pictures(report, strip),
        maps=drawn, ticks=strip.ticks(_TICKS), is_binned=any(side.is_binned for side in sides), share=_share,
    )  # fmt: skip


def _pictures(report: Results, side: Side) -> list[tuple[str, list[tuple[str, list[_Span]]]]]:
    modules: dict[str, dict[str, SizeSet]] = {}
    for finding in report.findings:
        state = "warning" if finding.severity == "warning" else "fails"
        for name in finding.modules:
            name = name or report.model
            layers = modules.setdefault(name if name in modules or len(modules) < _ROWS else "(others)", {})
            for key in (state, "repaired" if finding.fixed else f"still {state}"):
                layers[key] = layers.get(key, SizeSet()) | finding.sizes

    def row(**layers: SizeSet | None) -> list[_Span]:
        return [span for state, sizes in layers.items() if sizes for span in _spans(state, sizes, side)]

    before = [("whole model", row(undecided=report.undecided, fails=report.failing))]
    before += [(name, row(warning=m.get("warning"), fails=m.get("fails"))) for name, m in modules.items()]
    after = [
        (
            "whole model",
            row(undecided=report.undecided, repaired=report.failing - report.remaining, fails=report.remaining),
        )
    ]
    for name, m in modules.items():
        after.append(
            (name, row(repaired=m.get("repaired"), warning=m.get("still warning"), fails=m.get("still fails")))
        )
    return [("Before", before), ("After", after)] if report.transformed else [("Modules against batch sizes", before)]


def _spans(state: str, sizes: SizeSet, side: Side) -> Iterator[_Span]:
    hits = np.concatenate([[0], np.cumsum(np.isin(side.sizes, sizes.array()))])
    counts, widths = np.diff(hits[side.edges]), np.diff(side.edges)
    for fill, start, stop in runs((counts > 0).astype(int) + (counts == widths)):
        if fill:
            low, high = side.edges[start], side.edges[stop]
            share = "" if fill == 2 else f" ({hits[high] - hits[low]} of {high - low} sizes)"
            title = f"{state}: {side.extent(start, stop)}{share}"
            yield _Span(start, stop - start, state if fill == 2 else f"{state} some", title)


def _share(part: Difference) -> float:
    """The bar's length in percent: a log scale that reaches the tolerance, from four decades below it, at 80."""
    if not part.error:
        return 0.0
    ratio = part.error / part.tolerance if part.tolerance else math.inf
    return min(max(80 + 20 * math.log10(ratio), 2.0), 100.0)
