"""The report of a dry run, in each format."""

import json
from dataclasses import replace
from importlib import resources
from pathlib import Path

import jsonschema
import pytest
import referencing

import fxguard
from fxguard.report import dry_run_formats
from fxguard.script.account import Spans

STORED = Path(__file__).parents[1] / "stored"
REPORT = fxguard.DryRunReport.from_json((STORED / "dry-run-1.json").read_bytes())


def schema(name):
    return json.loads(resources.files("fxguard.report").joinpath(name).read_text("utf-8"))


@pytest.mark.parametrize("name", ["dry-run-1.json", "dry-run-1-ranks.json"])
def test_a_stored_report_opens_whole_and_fits_the_schema(name):
    text = (STORED / name).read_bytes()
    report = fxguard.DryRunReport.from_json(text)
    stored, written = json.loads(text), json.loads(report.to_json())
    findings = [{"sample_files": [], **finding} for finding in stored["findings"]]
    with_later_fields = {"ranks": [], "short_scope": "", **stored, "findings": findings}
    assert {**written, "fxguard_version": ""} == {**with_later_fields, "fxguard_version": ""} and report.errors
    other = referencing.Resource.from_contents(schema("report.schema.json"))
    registry = referencing.Registry().with_resource("report.schema.json", other)
    validator = jsonschema.Draft202012Validator(schema("dry_run.schema.json"), registry=registry)
    validator.validate(written)
    assert set(written) == set(validator.schema["properties"])
    assert not validator.is_valid({**written, "findings": [{"code": "FXG001"}]})


def test_each_reader_names_the_other_kind_of_report():
    with pytest.raises(fxguard.UsageError, match="DryRunReport reads it"):
        fxguard.Report.from_json(REPORT.to_json())
    with pytest.raises(fxguard.UsageError, match="not the report of a dry run"):
        fxguard.DryRunReport.from_json((STORED / "report-2.json").read_bytes())
    with pytest.raises(fxguard.UsageError, match="upgrade fxguard"):
        fxguard.DryRunReport.from_json(REPORT.to_json().replace('"format_version": 1', '"format_version": 2'))


@pytest.mark.parametrize("format", ["text", "markdown", "sarif", "html"])
def test_each_format_has_the_verdict_the_scope_and_when(format):
    text = " ".join(dry_run_formats.render(REPORT, format).replace("\\", "").split())
    assert all(part in text for part in (REPORT.verdict, REPORT.scope[:25], REPORT.findings[0].when))


@pytest.mark.parametrize("format", ["text", "markdown", "html"])
def test_the_scripts_text_stays_text(format):
    evil = "<script>\x1b[2J```"
    feeds = tuple(replace(feed, name=evil) for feed in REPORT.feeds)
    text = dry_run_formats.render(replace(REPORT, command=evil, log_end=evil, notes=(evil,), feeds=feeds), format)
    assert "\x1b" not in text.replace("\x1b[2J", "" if format == "html" else "\x1b")
    assert text.count("<script>") == {"text": 2, "markdown": 1, "html": 0}[format]
    assert format != "markdown" or "````text\n<script>" in text


def test_the_page_draws_each_pass_the_computed_steps_and_the_fault():
    page = dry_run_formats.render(REPORT, "html")
    assert page.count('<rect class="trains') == REPORT.feeds[0].passes > 1
    assert page.count('<rect class="computed') == len(REPORT.computed) and page.count('<rect class="fails') == 1


def test_the_spans_of_a_long_job_stay_few_and_cover_every_step():
    spans = Spans()
    for step in range(0, 30_000, 3):
        spans.add(step)
    assert len(spans.items) <= 400
    assert all(any(first <= step < end for first, end in spans.items) for step in range(0, 30_000, 999))
