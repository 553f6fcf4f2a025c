"""The report as SARIF 2.1.0, for code scanning."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any
from urllib.parse import quote

from ..core.location import Location
from ..version import __version__
from . import words
from .model import Finding, Results, undecided_anywhere


def render(report: Results) -> str:
    rules = {
        f.code: {"id": f.code, "name": f.rule, "help": {"text": f"Run: fxguard explain {f.code}"}}
        for f in report.findings
    }
    notices = [f"Undecided {words.undecided(report)}"] if undecided_anywhere(report) else []
    notices += ["Parity is broken."] * (not report.parity_holds) + list(report.notes)
    run = {
        "tool": {"driver": {"name": "fxguard", "version": __version__, "rules": list(rules.values())}},
        "invocations": [{
            "executionSuccessful": not undecided_anywhere(report) and report.parity_holds,
            "toolExecutionNotifications": [{"message": _message(text)} for text in notices],
        }],
        "properties": {"verdict": words.verdict(report), "scope": words.scope(report)},
        "results": [_result(finding, report) for finding in report.findings],
    }  # fmt: skip
    schema = "https://json.schemastore.org/sarif-2.1.0.json"
    return json.dumps({"$schema": schema, "version": "2.1.0", "runs": [run]}, indent=2) + "\n"


def _result(finding: Finding, report: Results) -> dict[str, Any]:
    lines = [words.headline(finding, report), words.place(finding, report)]
    lines += [f"{name}: {text}" for name, text in words.remarks(finding, report)]
    modules = [{"fullyQualifiedName": name or report.model, "kind": "module"} for name in finding.modules]
    return {
        "ruleId": finding.code,
        "level": "note" if finding.fixed else finding.severity,
        "message": _message("\n".join(lines)),
        "locations": [{**_place(finding.location), "logicalLocations": modules}],
        "relatedLocations": [_place(finding.surfaces)] if finding.surfaces else [],
        "properties": {
            "sizes": str(finding.sizes),
            "axis": finding.axis,
            "evidence": finding.evidence,
            "fixed": finding.fixed,
        },
    }


def _message(text: str) -> dict[str, str]:
    return {"text": text.replace("](", "] (")}  # SARIF reads [a](b) as a link


def _place(location: Location) -> dict[str, Any]:
    path = Path(location.file)
    inside = path.is_relative_to(Path.cwd())
    uri = (
        path.as_uri()
        if path.is_absolute() and not inside
        else quote((path.relative_to(Path.cwd()) if inside else path).as_posix())
    )
    return {"physicalLocation": {"artifactLocation": {"uri": uri}, "region": {"startLine": max(location.line, 1)}}}
