"""Regions in words, as JSON and as a map."""

import json
from importlib import resources
from pathlib import Path

import jsonschema
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import fxguard
from fxguard import Report, SizeSet
from fxguard.grid import Axis, Grid
from fxguard.report import maps
from fxguard.report.region import Region, describe
from grids import SIGNAL, options, signal
from support import EXAMPLE, norm_net

GRID = Grid((Axis("batch", SizeSet(range(1, 65)), 2), Axis("side", SizeSet(range(8, 129)), 64)))
PHRASES = {
    "at batch 1 when side is at most 32": lambda b, s: (b == 1) & (s <= 32),
    "unless side is a multiple of 16": lambda b, s: s % 16 > 0,
    "unless side is a multiple of 16 from 32": lambda b, s: (s % 16 > 0) | (s < 32),
    "at batch 1, and unless side is a multiple of 16": lambda b, s: (b == 1) | (s % 16 > 0),
    "unless side is a multiple of 16, and at batch 1 when side is at most 32": (
        lambda b, s: (s % 16 > 0) | ((b == 1) & (s <= 32))
    ),
    "when side is at least 101": lambda b, s: s > 100,
    "when side is 9": lambda b, s: s == 9,
    "unless side is 28 or 29": lambda b, s: s // 2 != 14,
    "unless side is from 28 to 31": lambda b, s: s // 4 != 7,
    "unless side is a multiple of 8 plus 1": lambda b, s: s % 8 != 1,
    "unless side is a multiple of 16 plus 0 or 15, from 31": lambda b, s: ((s + 1) % 16 > 1) | (s < 31),
    "when batch × side × side is at least 65,536": lambda b, s: b * s * s > 65_535,
    "at every size checked": lambda b, s: True,
    "at 1,549 points, of which the first is batch 1, side 9": lambda b, s: (b + s) % 5 == 0,
}


@pytest.mark.parametrize("words", PHRASES)
def test_a_region_reads_as_a_person_would_say_it(words):
    region = Region(GRID, GRID.points(PHRASES[words](*GRID.coordinates.values())))
    assert describe(region, Region(GRID, GRID.everything)) == words


@settings(max_examples=40, deadline=None, derandomize=True)
@given(st.lists(st.sets(st.integers(1, 30), min_size=1, max_size=5), min_size=2, max_size=3), st.integers(0, 99))
def test_any_region_keeps_its_points_through_json_and_can_be_said(sizes, seed):
    grid = Grid(
        tuple(Axis(name, SizeSet(each), min(each)) for name, each in zip(("batch", "h", "w"), sizes, strict=False))
    )
    region = Region(grid, grid.points(np.random.default_rng(seed).random(grid.shape) < 0.5))
    assert Region.from_json(json.loads(json.dumps(region.to_json()))) == region
    assert [grid.number(grid.point(number)) for number in region.points] == list(region.points)
    assert describe(region, Region(grid, grid.everything)).split(" ")[0] in ("at", "when", "unless", "nowhere")


@pytest.fixture(scope="module")
def report():
    model = nn.Sequential(nn.Conv1d(4, 4, 3, 2), nn.BatchNorm1d(4))
    return fxguard.transform(model, signal(2), dims=SIGNAL, **options(model))[1]


def test_json_holds_the_whole_report_and_keeps_its_schema(report):
    data = json.loads(report.to_json())
    schema = json.loads(resources.files("fxguard.report").joinpath("report.schema.json").read_text("utf-8"))
    jsonschema.validate(data, schema)
    assert data["format_version"] == 2 and not data["ok"] and Report.from_json(report.to_json()) == report


@pytest.mark.parametrize("format", ["text", "markdown", "sarif", "html"])
def test_every_format_names_the_region_and_the_nearest_sizes_that_work(report, format):
    text = " ".join(report.render(format).split())
    assert "Still fails when length is at most 2" in text and "in place of batch 1, length 4: batch 2; length 5" in text


def test_the_map_shows_before_and_after(report):
    before, after = ({(p.state, p.title.partition(": ")[2]) for p in each.patches} for each in maps.maps(report))
    assert before == {("fails", "batch 1, length 1 to 4"), ("fails", "batch 2 to 3, length 1 to 2")}
    assert after == {("fails", "batch 1 to 3, length 1 to 2"), ("repaired", "batch 1, length 3 to 4")}
    assert report.render("html").count('<div class="map">') == 2


def test_a_verdict_is_of_one_point(report):
    assert [report.verdict(batch=1, length=n) for n in (2, 3, 5, 99)] == ["fails", "repaired", "works", "undecided"]
    assert report.verdict() == report.verdict(length=3) == report.verdict(batch=1) == "works"
    with pytest.raises(fxguard.UsageError, match="no axis 'side': pass any of batch, length"):
        report.verdict(side=3)


def test_a_report_with_no_axes_has_verdicts_too():
    report = fxguard.check(norm_net(), EXAMPLE, batch=3, device="cpu")
    assert [report.verdict(batch=size) for size in (1, 2, 4)] == ["fails", "works", "undecided"]
    assert report.findings[0].axis == "batch" and report.regions is None


def test_stored_reports_of_both_versions_give_verdicts():
    stored = Path(__file__).parents[1] / "stored"
    first, second = (Report.from_json((stored / f"report-{version}.json").read_bytes()) for version in (1, 2))
    assert first.verdict(batch=117) == "repaired" and first.findings[0].axis == "batch"
    assert [second.verdict(batch=3, side=side) for side in (16, 17)] == ["works", "fails"] and not second.ok


def test_a_length_of_one_may_stand_beside_the_multiples():
    grid = Grid((GRID.axes[0], Axis("side", SizeSet(range(1, 41)), 8)))
    side = grid.coordinates["side"]
    region = Region(grid, grid.points((side % 4 > 0) & (side > 1)))
    assert describe(region, Region(grid, grid.everything)) == "unless side is 1 or a multiple of 4"
