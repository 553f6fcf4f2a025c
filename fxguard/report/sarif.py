"""Reports as SARIF 2.1.0, in the form that GitHub's code scanning needs. docs/gate.md has the reasons."""

from __future__ import annotations

import hashlib
import json
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from urllib.parse import quote

from ..core.code import is_users_file
from ..core.location import Location
from ..core.project import repository_root
from ..version import __version__
from . import diff, words
from .gate import Entry, Gate
from .model import Change, Finding, Results, undecided_anywhere

_SCHEMA = "https://json.schemastore.org/sarif-2.1.0.json"
_LONGEST_DESCRIPTION = 1024  # GitHub's limit
_REGION = ("startLine", "startColumn", "endLine", "endColumn")
_ROOT = "%SRCROOT%"


def render(report: Results) -> str:
    properties = {"verdict": words.verdict(report), "scope": words.scope(report)}
    return log(Gate.of([Entry(report.model, report)]), properties)


def render_gate(gate: Gate) -> str:
    models = [{"model": entry.name, "verdict": entry.verdict, "scope": entry.scope} for entry in gate.entries]
    return log(gate, {"verdict": gate.verdict, "models": models})


def log(gate: Gate, properties: dict[str, Any]) -> str:
    notices = list(_notices(gate))
    reports = [entry.report for entry in gate.entries if entry.report]
    rules = {finding.code: _rule(finding, report) for report in reports for finding in report.findings}
    run = {
        "tool": {"driver": {"name": "fxguard", "version": __version__, "rules": list(rules.values())}},
        # GitHub turns away every result of an unsuccessful run, so what is undecided is only a notification.
        "invocations": [{"executionSuccessful": bool(reports), "toolExecutionNotifications": notices}],
        "columnKind": "unicodeCodePoints",
        "properties": properties,
        "results": _results(gate, repository_root().resolve()),
    }
    return json.dumps({"$schema": _SCHEMA, "version": "2.1.0", "runs": [run]}, indent=2) + "\n"


def _rule(finding: Finding, report: Results) -> dict[str, Any]:
    page = dict(report.explanations).get(finding.code) or finding.message
    paragraphs = [" ".join(paragraph.split()) for paragraph in page.split("\n\n")]
    return {
        "id": finding.code,
        "name": finding.rule,
        "shortDescription": {"text": paragraphs[0][:_LONGEST_DESCRIPTION]},
        "fullDescription": {"text": " ".join(paragraphs[:2])[:_LONGEST_DESCRIPTION]},
        "help": {"text": page, "markdown": page},
        "defaultConfiguration": {"level": "error"},
    }


def notice(level: str, text: str) -> dict[str, Any]:
    return {"level": level, "message": _message(text)}


def _notices(gate: Gate) -> Iterator[dict[str, Any]]:
    for entry in gate.entries:
        report, name = entry.report, f"{entry.name}: " if len(gate.entries) > 1 else ""
        if report is None:
            yield notice("error", f"{name}{entry.error}")
            continue
        if entry.dry_run and entry.dry_run.undecided:
            yield notice("warning", f"{name}Undecided: {entry.dry_run.undecided}.")
        yield from (notice("note", f"{name}{note}") for note in (entry.dry_run.notes if entry.dry_run else ()))
        if undecided_anywhere(report):
            yield notice("warning", f"{name}Undecided {words.undecided(report)}")
        if not report.parity_holds:
            yield notice("error", f"{name}Parity is broken.")
        yield from (notice("note", f"{name}{note}") for note in report.notes)
        for finding in report.findings:
            if finding.accepted:
                yield notice("note", f"{name}{finding.code} at {finding.location} is accepted {finding.accepted}.")
    yield from (notice("warning", text) for text in words.unmatched(gate.unmatched))


def _results(gate: Gate, root: Path) -> list[dict[str, Any]]:
    """A fault that several models share is one result, which names them all."""
    merged: dict[object, dict[str, Any]] = {}
    seen = Counter[str]()
    for entry in gate.entries:
        for finding in _alerts(entry):
            anchor = _anchor(finding, entry, root)
            key = anchor, finding.location, finding.code, finding.message, finding.sizes, _level(finding)
            if key not in merged:
                digest = _digest(finding, _artifact(anchor.file, root)["uri"])
                seen[digest] += 1
                fingerprints = {"primaryLocationLineHash": f"{digest}:{seen[digest]}"}
                merged[key] = {**_result(finding, entry, anchor, root), "partialFingerprints": fingerprints}
            merged[key]["properties"]["models"].append(entry.name)
    return list(merged.values())


def _alerts(entry: Entry) -> list[Finding]:
    """GitHub ignores SARIF's suppressions, so as a result an accepted finding would stay an open alert."""
    return [finding for finding in entry.report.findings if not finding.accepted] if entry.report else []


def _anchor(finding: Finding, entry: Entry, root: Path) -> Location:
    """GitHub shows an alert only in a file of the repository."""
    places = filter(None, (finding.location, finding.built, entry.listed_at))
    return next((place for place in places if _is_in_repository(place.file, root)), finding.location)


def _digest(finding: Finding, uri: str) -> str:
    """Of what stays the same when lines move, the code is indented anew, or other sizes are checked."""
    before, call, _ = words.code(finding)
    identity = [finding.code, uri, finding.module, "".join((before + call).split())]
    return hashlib.sha256(json.dumps(identity).encode()).hexdigest()[:16]


def _level(finding: Finding) -> str:
    return "note" if finding.fixed else finding.severity


def _result(finding: Finding, entry: Entry, anchor: Location, root: Path) -> dict[str, Any]:
    report = entry.report
    assert report is not None
    lines = [words.headline(finding, report), words.place(finding, report)]
    if anchor != finding.location:
        lines.append(f"in: {finding.location}")
    lines += [f"{name}: {text}" for name, text in words.remarks(finding, report)]
    modules = [{"fullyQualifiedName": name or report.model, "kind": "module"} for name in finding.modules]
    columns = finding.columns if anchor == finding.location else None
    others = dict.fromkeys(filter(None, (finding.location, finding.surfaces, finding.built)))
    result: dict[str, Any] = {
        "ruleId": finding.code,
        "level": _level(finding),
        "message": _message("\n".join(lines)),
        "locations": [{**_place(anchor, root, columns), "logicalLocations": modules}],
        "relatedLocations": [_place(place, root) for place in others if place != anchor],
        "properties": {
            "sizes": str(finding.sizes),
            "axis": finding.axis,
            "evidence": finding.evidence,
            "fixed": finding.fixed,
            "models": [],
        },
    }
    if finding.changes:
        result["fixes"] = [{"description": _message(finding.suggestion), "artifactChanges": _changes(finding, root)}]
    return result


def _changes(finding: Finding, root: Path) -> list[dict[str, Any]]:
    by_file: dict[str, list[dict[str, Any]]] = {}
    for change in finding.changes:
        by_file.setdefault(change.file, []).extend(_replacements(change))
    return [{"artifactLocation": _artifact(file, root), "replacements": parts} for file, parts in by_file.items()]


def _replacements(change: Change) -> Iterator[dict[str, Any]]:
    def position(offset: int) -> tuple[int, int]:
        lines = (" " * change.column + change.old[:offset]).split("\n")
        return change.line + len(lines) - 1, len(lines[-1]) + 1

    for start, end, text in diff.differences(change.old, change.new):
        region = dict(zip(_REGION, (*position(start), *position(end)), strict=True))
        yield {"deletedRegion": region, "insertedContent": {"text": text}}


def _message(text: str) -> dict[str, str]:
    return {"text": text.replace("](", "] (")}  # SARIF reads [a](b) as a link


def _place(location: Location, root: Path, columns: tuple[int, int] | None = None) -> dict[str, Any]:
    region = {"startLine": max(location.line, 1)}
    if columns:
        region.update(startColumn=columns[0] + 1, endLine=location.line, endColumn=columns[1] + 1)
    return {"physicalLocation": {"artifactLocation": _artifact(location.file, root), "region": region}}


def _is_in_repository(file: str, root: Path) -> bool:
    return not file.startswith("<") and Path(file).resolve().is_relative_to(root) and is_users_file(file)


def _artifact(file: str, root: Path) -> dict[str, str]:
    if _is_in_repository(file, root):
        return {"uri": quote(Path(file).resolve().relative_to(root).as_posix()), "uriBaseId": _ROOT}
    return {"uri": Path(file).as_uri() if Path(file).is_absolute() else quote(file)}
