import dataclasses
import json
import math
import re
from html.parser import HTMLParser
from importlib import resources
from pathlib import Path

import pytest

import fxguard
from fxguard import Report, SizeSet, models_zoo
from fxguard.report.model import Difference

NASTY = "<script>x</script> | `a` [b](c) \x1b[31m\n# *d*"
STORED = Path(__file__).parent.parent / "stored"


@pytest.fixture(scope="module")
def report():
    entry = models_zoo.load("dcn")
    return fxguard.transform(entry.model, entry.example, batch=130, mode="train", memory="1GiB", device="cpu")[1]


@pytest.fixture(scope="module")
def nasty(report):
    finding = dataclasses.replace(report.findings[0], module=NASTY, modules=(NASTY,), error=NASTY, code_after=NASTY)
    broken = dataclasses.replace(report.parity[0], outputs=Difference(math.inf, 0.0), note=NASTY)
    return dataclasses.replace(report, model=NASTY, findings=(finding,), parity=(broken,), notes=(NASTY,))


@pytest.mark.slow
def test_json_follows_its_schema_and_loads_back(report, nasty):
    jsonschema = pytest.importorskip("jsonschema")
    schema = json.loads(resources.files("fxguard.report").joinpath("report.schema.json").read_text())
    for one in (report, nasty):
        data = json.loads(one.to_json())
        jsonschema.validate(data, schema)
        assert set(data) == set(schema["properties"]) and set(data["findings"][0]) == set(
            schema["$defs"]["finding"]["properties"]
        )
        assert Report.from_json(one.to_json()) == one


@pytest.mark.parametrize(
    ("text", "words"), [("[]", "not an fxguard"), ("{", "not an fxguard"), ('{"format_version": 99}', "upgrade")]
)
def test_other_json_is_refused(text, words):
    with pytest.raises(fxguard.UsageError, match=words):
        Report.from_json(text)


def test_what_format_1_stored_still_opens():
    stored = Report.from_json((STORED / "report-1.json").read_bytes())
    assert stored.ok and 117 in stored.failing and stored.findings[0].code == "FXG102"


def test_text_fits_80_columns_and_holds_no_control_code(report, nasty):
    verbose = report.render(verbose=True)
    for text in (str(report), verbose, str(nasty)):
        assert max(map(len, text.splitlines())) <= 80 and "\x1b" not in text
    assert "failing before:  above 64 unless a multiple of 64" in verbose and "Parity is broken" in str(nasty)


@pytest.mark.parametrize("format", ["text", "markdown"])
def test_parity_is_left_out_unless_it_fails_or_more_is_asked_for(report, nasty, format):
    table = "(relative error/tolerance)"
    assert "Parity" not in report.render(format)
    assert table in report.render(format, verbose=True) and table in nasty.render(format)


def test_users_text_stays_text_in_markdown(nasty):
    markdown_it = pytest.importorskip("markdown_it")
    text = nasty.render("markdown")
    page = markdown_it.MarkdownIt("commonmark").enable("table").render(text)
    assert "<table>" in page and not re.search("<(script|a|h1|em)\\b", page)
    assert len({len(re.findall(r"(?<!\\)\|", line)) for line in text.splitlines() if line.startswith("|")}) == 1


def test_the_page_is_self_contained_and_users_text_stays_text(nasty):
    tags = []
    parser = HTMLParser()
    parser.handle_starttag = lambda tag, attributes: tags.append((tag, dict(attributes)))
    parser.feed(nasty.render("html"))
    assert {"svg", "pre", "table"} <= {tag for tag, _ in tags}
    assert not [
        tag for tag, attributes in tags if tag in ("script", "link", "img") or {"src", "href"} & set(attributes)
    ]
    assert "<script" not in nasty._repr_html_()


def test_the_page_stays_small_for_a_million_sizes(report):
    failing = SizeSet(range(65, 10**6)) - range(64, 10**6, 64)
    page = dataclasses.replace(report, checked=SizeSet(range(1, 10**6 + 1)), failing=failing).render("html")
    assert len(page) < 40_000 and "1,000,000" in page


def test_sarif_points_at_the_line(report):
    (result,) = json.loads(report.render("sarif"))["runs"][0]["results"]
    place = result["locations"][0]["physicalLocation"]
    assert result["ruleId"] == "FXG102" and place["artifactLocation"]["uri"].endswith("dcn.py")
    assert place["region"]["startLine"] == report.findings[0].location.line


def test_a_failed_write_leaves_the_old_file(report, tmp_path, monkeypatch):
    path = tmp_path / "report.md"
    report.save(path)
    monkeypatch.setattr(Path, "replace", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        report.save(path, "json")
    assert list(tmp_path.iterdir()) == [path] and path.read_text("utf-8").startswith("## fxguard")
