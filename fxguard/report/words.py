"""The sentences and tables that every format shares."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from ..batches import runs_of, share_read
from ..core.wording import counted
from ..grid import spell_point
from ..repair import OUTSIDE
from ..sizes import SizeSet
from .model import (
    IN_OUTLINE,
    Difference,
    Finding,
    MemoryEstimate,
    Parity,
    Regions,
    Results,
    accepted_anywhere,
    fails_anywhere,
    undecided_anywhere,
)
from .region import Region, describe

PARITY_HEADERS = ("batch", "mode", "compared with", "outputs", "gradients", "buffers", "result")
_MOST_ROWS = 12
_MOST_MODULES = 6  # besides the first
_LONGEST_REPEATED = 24  # characters of a set of sizes; a longer one is spelt once
_MOST_RUNS = 5  # of equal sizes, in a sequence


def at(sizes: SizeSet, checked: SizeSet) -> str:
    if len(sizes) > 1 and sizes == checked:
        return "at every size checked"
    text = str(sizes)
    return f"at sizes {text}" if text.startswith("above") else f"at batch {text}"


def headline(finding: Finding, report: Results) -> str:
    if finding.region and report.regions:
        among = report.regions.checked.points
        if finding.severity == "warning":  # where the model fails, there is nothing to warn of
            among = among - report.regions.failing.points | finding.region.points
        return f"{finding.message} {describe(finding.region, Region(finding.region.grid, among))}"
    return f"{finding.message} {at(finding.sizes, report.checked)}" if finding.sizes else finding.message


def _anywhere(report: Results, field: str) -> str:
    """Where one of the report's sets lies. A fault of a loader's sample may count for a batch size and no point."""
    region = getattr(report.regions, field, None)
    if region and report.regions:
        return describe(region, report.regions.checked)
    return at(getattr(report, field), report.checked)


def undecided(report: Results) -> str:
    """Where and why, as in "at batch 3: time ran out"."""
    reason = report.regions.reason if report.regions and report.regions.undecided else report.undecided.reason
    return f"{_anywhere(report, 'undecided')}: {reason}"


def _nearest(finding: Finding, regions: Regions) -> str:
    """From the finding's point that is most like the example, along each axis."""
    assert finding.region is not None
    grid = regions.checked.grid
    bad = regions.failing if finding.fixed else regions.remaining
    working = regions.checked.points - bad.points - regions.undecided.points - finding.region.points
    start = grid.nearest(finding.region.points, grid.example_point)
    found = []
    for name in grid.names:
        sizes = grid.sizes_on(name, working & grid.along(name, start))
        if nearest := [size for size in (sizes.up_to(start[name]).last, sizes.above(start[name]).first) if size]:
            found.append(f"{name} {' or '.join(map(str, nearest))}")
    return f"in place of {spell_point(start)}: {'; '.join(found)}" if found else ""


def label(finding: Finding) -> str:
    if finding.is_excused:
        return f"{finding.code} accepted:"
    return f"{finding.code} warning:" if finding.severity == "warning" else finding.code


def modules(finding: Finding, report: Results) -> str:
    text = _module_name(finding.module) or report.model
    if finding.module and finding.module_type:
        text += f" ({finding.module_type})"
    return f"{text} and {len(finding.modules) - 1} more" if len(finding.modules) > 1 else text


def _module_name(path: str) -> str:
    """The child of a Sequential has only a number for a name."""
    if path == OUTSIDE:
        return "outside the model"
    return f"layer {path}" if path[:1].isdigit() else path


def place(finding: Finding, report: Results, verbose: bool = False) -> str:
    """Return the module, what it was given, and the mode unless the fault is in each one that was checked."""
    parts = [modules(finding, report), f"node {finding.node}" if verbose and finding.node else "", finding.detail]
    if finding.modes and (verbose or set(finding.modes) != set(report.modes)):
        parts.append("in " + " and ".join("training" if mode == "train" else mode for mode in finding.modes))
    return ", ".join(filter(None, parts))


def lead(finding: Finding) -> str:
    """What stands before `place`."""
    return str(finding.location) if finding.at_its_line else ""


def code(finding: Finding) -> tuple[str, str, str]:
    """The finding's line: what comes before the faulty call, the call, and the rest."""
    line = dict(finding.source).get(finding.location.line, "")
    start, end = finding.columns or (0, 0)
    before, call, after = line[:start].lstrip(), line[start:end], line[end:].rstrip()
    return printable(before), printable(call), printable(after if call else after.lstrip())


def remarks(finding: Finding, report: Results) -> list[tuple[str, str]]:
    """The labelled lines under a finding."""
    lines = [] if finding.at_its_line else [("reached from", str(finding.location))]
    if finding.built and finding.built != finding.location and f" at {finding.built}" not in finding.suggestion:
        lines.append(("built at", str(finding.built)))
    lines += [("surfaces at", str(finding.surfaces or "")), ("error", finding.error), ("when", finding.when)]
    if len(finding.modules) > 1:
        lines.append(("also in", _cut_short(list(map(_module_name, finding.modules[1:])), _MOST_MODULES)))
    if finding.sequence:
        lines.append(("steps", "; ".join(filter(None, (_sequence(finding.sequence), finding.occasion)))))
    else:
        lines.append(("depends on the data", finding.occasion or _rows(finding.rows)))
    lines.append(("the sample's file", " and ".join(finding.sample_files)))
    if finding.region and report.regions:
        lines.append(("nearest that work", _nearest(finding, report.regions)))
    evidence = {"predicted": "predicted from shapes", "inferred": "inferred from probes"}
    lines.append(("evidence", evidence.get(finding.evidence, "")))
    if finding.fixed:
        lines.append(("repaired", finding.repair or "by another repair"))
    elif finding.not_repaired:  # a dry run that offers an edit need not explain why it has no other way
        lines.append(("not repaired", "" if finding.when and finding.changes else finding.not_repaired))
    elif finding.repair and not report.transformed:
        lines.append(("fxguard run repairs it" if finding.when else "can be repaired", finding.repair))
    if finding.is_excused:
        lines.append(("accepted", finding.accepted))
    elif finding.changes and not finding.accepted:
        command = "fxguard dry-run --fix" if finding.when else "fxguard fix"
        lines.append(("suggestion", f"{finding.suggestion}; {command} makes that edit"))
    elif not finding.fixed:
        lines += [("suggestion", finding.suggestion), ("not edited", finding.not_edited)]
    return [(name, text) for name, text in lines if text]


def _sequence(sizes: tuple[int, ...]) -> str:
    parts = [f"{size} ({count:,} times)" if count > 1 else str(size) for size, count in runs_of(sizes)]
    if len(parts) > _MOST_RUNS:
        parts[_MOST_RUNS - 2 :] = [f"so on for {len(sizes):,} steps in all"]
    return f"a fresh model shows it on batches of {', then '.join(parts)}"


def _rows(rows: tuple[int, ...]) -> str:
    if len(rows) < 2:
        return f"row {rows[0]} of the example shows it" if rows else ""
    if len(set(rows)) == 1:
        return f"a batch of {len(rows)} rows like row {rows[0]} of the example shows it"
    return f"a batch of the example's rows {_cut_short(rows, _MOST_ROWS)} shows it"


def _cut_short(items: Sequence[object], most: int) -> str:
    shown = ", ".join(map(str, items[:most]))
    return f"{shown}, …" if len(items) > most else shown


def changed_lines(finding: Finding) -> list[str]:
    """As a diff has them."""
    before, after = finding.code_before.splitlines(), finding.code_after.splitlines()
    removed = [f"- {line}" for line in before if line not in after]
    added = [f"+ {line}" for line in after if line not in before]
    return list(map(printable, removed + added))


def notes(report: Results) -> list[str]:
    return [*report.notes, *unmatched(report.unmatched)]


def short_notes(report: Results) -> list[str]:
    """Return the notes that limit the verdict or say what to do, and whatever else of the kind the verdict lacks."""
    lines = [note for note in notes(report) if note not in report.asides]
    if report.memory:
        lines.append(f"Memory estimate: {_memory(report.memory)}.")
    lines += _skipped_comparisons(report)
    if undecided_anywhere(report) and (fails_anywhere(report) or not report.parity_holds):
        lines.append(f"Undecided {undecided(report)}.")
    return lines


def unmatched(acceptances: Iterable[str]) -> list[str]:
    return [f"No finding matches {acceptance}." for acceptance in acceptances]


def scope(report: Results) -> str:
    return report.scope or f"Checked {setting(report)}."


def short_scope(report: Results) -> str:
    return report.short_scope or scope(report)


def setting(report: Results) -> str:
    others = report.regions.checked.grid.axes[1:] if report.regions else ()
    sizes = " by ".join((f"batch {report.checked}", *(f"{axis.name} {axis.sizes}" for axis in others)))
    parts = [sizes, " and ".join(report.modes), f"on {report.device}"]
    if report.replicas > 1:
        parts.append(f"{report.replicas} replicas")
    if not report.device.startswith(report.target):
        parts.append(f"limits of {report.target}")
    return ", ".join(filter(None, parts))


def summary(report: Results) -> list[tuple[str, str]]:
    def spelt(field: str) -> str:
        return _anywhere(report, field) if getattr(report.regions, field, None) else str(getattr(report, field))

    rows = [("failing", spelt("failing"))]
    if report.transformed:
        rows = [("failing before", spelt("failing")), ("failing after", spelt("remaining"))]
    if accepted_anywhere(report):
        rows.append(("accepted", spelt("accepted")))
    if undecided_anywhere(report):
        rows.append(
            ("undecided", undecided(report) if report.regions else f"{report.undecided}: {report.undecided.reason}")
        )
    if report.inferred and not report.regions:
        rows += [("inferred", str(report.inferred)), ("really run", str(report.ran))]
    if report.memory:
        rows.append(("memory estimate", _memory(report.memory)))
    return rows


def _memory(memory: MemoryEstimate) -> str:
    fits = f"up to batch {memory.largest_batch} fits" if memory.largest_batch else "not even batch 1 fits"
    return f"{fits} in {_bytes(memory.limit)} for {memory.workload}, with a peak of {_bytes(memory.peak)}"


def verdict(report: Results, is_short: bool = False) -> str:
    """Return the report's last sentence. That of the short text stands right below the findings, and has no summary."""
    outcome = _outcome(report, is_short)
    if not report.transformed or not report.modes or any(finding.fixed for finding in report.findings):
        return outcome
    return f"Nothing was repaired, so {'the original will do' if report.ok else 'keep the original'}. {outcome}"


def _failure(report: Results, is_short: bool) -> str:
    where = _anywhere(report, "remaining")
    headlines = {headline(finding, report) for finding in report.findings}
    if is_short and len(where) > _LONGEST_REPEATED and len(headlines) == 1 and headlines.pop().endswith(where):
        where = "at those sizes"
    doubt = ", if the batch is on axis 0" if report.other_batch_axis else ""
    return f"{'Still fails' if report.transformed else 'Fails'} {where}{doubt}."


def _outcome(report: Results, is_short: bool) -> str:
    if fails_anywhere(report):
        return _failure(report, is_short)
    if not report.parity_holds:
        return "Parity is broken: do not use the patched model."
    if undecided_anywhere(report):
        return f"Undecided {undecided(report) if is_short else _anywhere(report, 'undecided')}."
    if not report.modes:  # the backend's, which never runs the model
        return "Repaired what was found in the graphs." if report.failing else "Nothing was found in the graphs."
    sets = report.regions or report
    is_repaired = bool(report.failing or sets.failing)
    doubt = f", though {len(sets.inferred):,} of them only by inference" if sets.inferred else ""
    outcome = "Repaired: safe" if is_repaired else "Safe"
    where = "at every size checked"
    if report.samples_read and report.samples_read != report.samples:
        outcome = "Repaired: no fault is left" if is_repaired else "No fault was found"
        where = "at any size checked"
        doubt += f", but only {share_read(report.samples_read, report.samples)} were read"
    if warnings := sum(each.severity == "warning" and not (each.fixed or each.accepted) for each in report.findings):
        doubt += f", with {counted(warnings, 'warning')}"
    if accepted_anywhere(report):
        return f"Accepted findings fail {_anywhere(report, 'accepted')}. Otherwise {outcome.lower()}{doubt}."
    return f"{outcome} {where}{doubt}."


def parity_summary(report: Results) -> str:
    """For a table in which nothing failed."""
    compared = [entry for entry in report.parity if not entry.skipped]
    parts = [part for entry in compared for part in (entry.outputs, entry.gradients, entry.buffers) if part]
    worst = max(parts, key=lambda part: part.error / part.tolerance if part.error else 0, default=None)
    sentences = []
    if worst is not None:
        devices = " and ".join(dict.fromkeys(entry.device for entry in compared))
        against = "; ".join(dict.fromkeys(entry.against for entry in compared))
        sizes = SizeSet(entry.size for entry in compared)
        sentences.append(f"Parity holds on {devices} in {counted(len(compared), 'comparison')}, at batch {sizes}.")
        sentences.append(f"Compared with: {against}.")
        sentences.append(f"Largest error/tolerance: {_difference(worst)}." if worst.error else "All are exact.")
    if outlined := sum(entry.note.endswith(IN_OUTLINE) for entry in compared):
        sentences.append(f"In {outlined} of them the calls were compared, and only the repairs were computed.")
    return " ".join([*sentences, *_skipped_comparisons(report)])


def _skipped_comparisons(report: Results) -> list[str]:
    skipped: dict[str, list[int]] = {}
    for entry in report.parity:
        if entry.skipped:
            skipped.setdefault(entry.note, []).append(entry.size)
    return [f"Parity at batch {SizeSet(sizes)} was {note}." for note, sizes in skipped.items()]


def parity_rows(report: Results) -> list[tuple[str, ...]]:
    return [_parity_row(entry, report.device) for entry in report.parity]


def _parity_row(entry: Parity, usual_device: str) -> tuple[str, ...]:
    lengths = [f"{name} {length}" for name, length in entry.lengths]
    mode = entry.mode if entry.device == usual_device else f"{entry.mode}, {entry.device}"
    if entry.skipped:
        against, result = entry.note, "skip"
    else:
        against, result = "; ".join(filter(None, (entry.against, entry.note))), "ok" if entry.ok else "FAIL"
    differences = map(_difference, (entry.outputs, entry.gradients, entry.buffers))
    return ", ".join([str(entry.size), *lengths]), mode, against, *differences, result


def _difference(part: Difference | None) -> str:
    if part is None:
        return "-"
    if not part.error:
        return "exact"
    return f"{part.error:.0e}/{part.tolerance:.0e}".replace("e-0", "e-").replace("0e+00", "0")


def _bytes(count: int) -> str:
    return f"{count / 2**30:.3g} GiB" if count >= 2**30 else f"{count / 2**20:.4g} MiB"


def printable(text: str) -> str:
    """Users' text with control characters spelt out, so that it cannot steer a terminal or break a line."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)
