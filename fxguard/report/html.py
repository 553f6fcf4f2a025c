"""The report as one self-contained page."""

from __future__ import annotations

import itertools
import math
from dataclasses import dataclass
from importlib import resources

import numpy as np

from ..sizes import Array, SizeSet
from . import words
from .maps import maps
from .model import Difference, Results

_COLUMNS, _ROWS = 128, 24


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
    checked = report.checked.array()
    edges, drawn = _edges(len(checked)), list(maps(report))
    pictures = [] if drawn else _pictures(report, checked, edges)
    is_binned = any(len(side) < len(side.sizes) for each in drawn for side in (each.rows, each.columns))
    return template.render(
        report=report, words=words, columns=max(len(edges) - 1, 1), pictures=pictures, maps=drawn,
        ticks=_ticks(checked, edges), is_binned=is_binned if drawn else len(edges) <= len(checked), share=_share,
    )  # fmt: skip


def _edges(count: int) -> Array:
    """Positions among the checked sizes at which columns start. Small sizes get one each; later columns widen."""
    if count <= 2 * _COLUMNS + 1:
        return np.arange(count + 1)
    return np.unique(np.concatenate([np.arange(16), np.geomspace(16, count, _COLUMNS - 16).round().astype(int)]))


def _pictures(report: Results, checked: Array, edges: Array) -> list[tuple[str, list[tuple[str, list[_Span]]]]]:
    modules: dict[str, dict[str, SizeSet]] = {}
    for finding in report.findings:
        state = "warning" if finding.severity == "warning" else "fails"
        for name in finding.modules:
            name = name or report.model
            layers = modules.setdefault(name if name in modules or len(modules) < _ROWS else "(others)", {})
            for key in (state, "repaired" if finding.fixed else f"still {state}"):
                layers[key] = layers.get(key, SizeSet()) | finding.sizes

    def row(**layers: SizeSet | None) -> list[_Span]:
        return [span for state, sizes in layers.items() if sizes for span in _spans(state, sizes, checked, edges)]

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


def _spans(state: str, sizes: SizeSet, checked: Array, edges: Array) -> list[_Span]:
    hits = np.concatenate([[0], np.cumsum(np.isin(checked, sizes.array()))])
    counts, widths = np.diff(hits[edges]), np.diff(edges)
    spans, start = [], 0
    for fill, group in itertools.groupby((counts > 0).astype(int) + (counts == widths)):
        width = len(list(group))
        if fill:
            low, high = edges[start], edges[start + width]
            extent = str(checked[low]) if high - low == 1 else f"{checked[low]} to {checked[high - 1]}"
            share = "" if fill == 2 else f" ({hits[high] - hits[low]} of {high - low} sizes)"
            spans.append(
                _Span(start, width, state if fill == 2 else f"{state} some", f"{state}: batch {extent}{share}")
            )
        start += width
    return spans


def _ticks(checked: Array, edges: Array) -> list[tuple[float, str]]:
    """Labels, each with its position in percent."""
    columns = len(edges) - 1
    chosen = np.unique(np.linspace(0, columns - 1, min(columns, 7)).round().astype(int)).tolist() if columns else []
    return [(100 * (c + 0.5) / columns, f"{checked[-1] if c == columns - 1 else checked[edges[c]]:,}") for c in chosen]


def _share(part: Difference) -> float:
    """The bar's length in percent: a log scale that reaches the tolerance, from four decades below it, at 80."""
    if not part.error:
        return 0.0
    ratio = part.error / part.tolerance if part.tolerance else math.inf
    return min(max(80 + 20 * math.log10(ratio), 2.0), 100.0)
