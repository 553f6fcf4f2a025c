"""Apply a fault's edits to the user's source text, for a suggestion or for `fxguard fix`."""

from __future__ import annotations

import ast
import inspect
import io
import tokenize
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from ..contract import syntax
from ..contract.edits import Edit, Target
from ..contract.faults import Fault
from ..contract.syntax import Expression
from ..core.code import is_users_file
from ..errors import describe
from ..report.model import Change, Finding
from .places import Place

_NOT_FOUND = "the source does not show which call it is"


class Edited(NamedTuple):
    suggestion: str
    changes: tuple[Change, ...] = ()  # only those of a fix
    obstacle: str = ""  # why a fix has none


def apply(fault: Fault, place: Place) -> Edited:
    obstacle = ""
    for edit in fault.edits:
        try:
            changes = _changes(edit, _targets(edit, fault, place))
            suggestion = _in_words(edit, changes, place)
        except Exception as error:  # an edit is advice, so a rule's slip in one spoils no verdict
            reason = str(error) if type(error) is LookupError else f"its rule raised {describe(error)}"
            obstacle = reason if edit.is_fix else obstacle
            continue
        if all(is_users_file(change.file) for change in changes):
            return Edited(suggestion, tuple(changes) if edit.is_fix else ())
        if edit.is_fix:  # it is worth passing on to the library's authors
            return Edited(suggestion, (), "it is in an installed library")
    return Edited(fault.suggestion, (), obstacle)


def without_conflicts(findings: Sequence[Finding]) -> list[Finding]:
    """Return the findings without those edits that would turn one expression into two different things."""
    texts: dict[Change, set[str]] = {}
    for change in (change for finding in findings for change in finding.changes):
        texts.setdefault(replace(change, new=""), set()).add(change.new)

    def settled(finding: Finding) -> Finding:
        for change in finding.changes:
            if len(wanted := texts[replace(change, new="")]) > 1:
                conflict = Edit.conflict(" and ".join(map(_on_one_line, sorted(wanted))))
                return replace(finding, changes=(), not_edited=str(conflict))
        return finding

    return list(map(settled, findings))


def _targets(edit: Edit, fault: Fault, place: Place) -> list[Expression]:
    found: Sequence[Expression | None]
    if edit.target is Target.LAYER:
        found = [place.constructor]
    elif edit.target is Target.RESULTS:
        file = syntax.read(fault.location.file)
        forward = file.function_at(fault.location.line) if file and not place.built else None
        found = [Expression(file, node) for node in syntax.returned(forward)] if file and forward else []
    else:
        call = edit.target
        file = syntax.read(call.location.file)
        name = "apply" if inspect.isclass(call.function) else call.name  # of an autograd Function
        running = file.running_at(call.location, name) if file else None
        if running and isinstance(running.node, ast.Call) and syntax.callee_name(running.node) != name:
            raise LookupError(f"{call.name}() is called from within {syntax.callee_name(running.node) or 'that call'}")
        found = [running]
    if not found or None in found:
        raise LookupError(_NOT_FOUND)
    return list(filter(None, found))


def _changes(edit: Edit, targets: list[Expression]) -> list[Change]:
    changes = [
        Change(target.file.path, target.node.lineno, target.column, target.text, _new_text(edit, target))
        for target in targets
    ]
    if all(change.new == change.old for change in changes):
        raise LookupError(_NOT_FOUND)
    return [change for change in changes if change.new != change.old]


def _new_text(edit: Edit, target: Expression) -> str:
    """Return an edit's text for one expression. It keeps every comment, and can stand wherever the old text could."""
    old, new = target.text, str(edit.write(target.written()))
    if "\n" not in old:
        return new
    if lost := list((Counter(_comments(old)) - Counter(_comments(new))).elements()):
        line = target.file.lines[target.node.lineno - 1]
        line_break = "\n" + line.removesuffix(line.lstrip())
        opening = new[:-1] if new.endswith(")") else f"({new}"
        new = f"{opening}  {line_break.join(lost)}{line_break})"
    return f"({new})" if _stands_alone(old) and not _stands_alone(new) else new


def _comments(text: str) -> list[str]:
    tokens = tokenize.generate_tokens(io.StringIO(f"({text})").readline)
    return [token.string for token in tokens if token.type == tokenize.COMMENT]


def _stands_alone(text: str) -> bool:
    try:
        ast.parse(text, mode="eval")
    except SyntaxError:
        return False
    return True


def _in_words(edit: Edit, changes: Sequence[Change], place: Place) -> str:
    texts = []
    for change in changes:
        lines = range(change.line, change.line + change.old.count("\n") + 1)
        is_here = change.file == place.location.file and place.location.line in lines
        texts.append(f"`{_on_one_line(change.new)}`" + ("" if is_here else f" at {change.location}"))
    return edit.words.replace("{}", " and ".join(texts), 1)


def _on_one_line(text: str) -> str:
    return ast.unparse(ast.parse(f"({text})")) if "\n" in text else text
