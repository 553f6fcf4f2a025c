"""What says that a finding is known and may stay: a comment on its line, or an entry under `accept`."""

from __future__ import annotations

import fnmatch
import functools
import io
import re
import tokenize
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from ..core.location import Location
from ..errors import UsageError, unknown_key

_KEYS = ("code", "module", "reason")
_COMMENT = re.compile(r"#\s*fxguard\s*:\s*ignore\b\s*(?:\[(?P<codes>[^\]]*)\])?(?P<reason>[^#]*)", re.IGNORECASE)
_EXAMPLE = '{ code = "FXG101", module = "head.*" }'


@dataclass(frozen=True)
class Acceptance:
    code: str  # or the rule's name
    module: str = "*"  # a pattern for the module's path
    reason: str = ""
    comment: Location | None = None  # where it stands, if it is one
    model: str = ""  # the listed model that has it

    def __str__(self) -> str:
        if self.comment:
            return f"the comment at {self.comment}, which accepts {self.code or 'no rule'}"
        inside = "" if self.module == "*" else f" in {self.module}"
        owner = f" for {self.model}" if self.model else ""
        return f"the acceptance of {self.code}{inside}{owner}"

    @property
    def account(self) -> str:
        """Reads well after "accepted:"."""
        how = f"by the comment at {self.comment}" if self.comment else "by the configuration"
        return f"{how} ({self.reason})" if self.reason else how

    def covers(self, rule_names: Iterable[str], module: str) -> bool:
        """A pattern that matches a module covers all that lies inside it."""
        patterns = self.module, f"{self.module}.*"
        is_inside = any(fnmatch.fnmatchcase(module, pattern) for pattern in patterns)
        return is_inside and _plain(self.code) in map(_plain, rule_names)


def parse(entries: Any) -> list[Acceptance]:
    """The value of `accept`: one entry or several, each a table or just a rule."""
    if entries is None:
        return []
    is_one = isinstance(entries, (str, Mapping)) or not isinstance(entries, Iterable)
    return [acceptance for entry in ([entries] if is_one else entries) for acceptance in _entry(entry)]


def _entry(entry: Any) -> list[Acceptance]:
    if isinstance(entry, Acceptance):
        return [entry]
    table = {"code": entry} if isinstance(entry, str) else entry
    if not isinstance(table, Mapping):
        raise UsageError(f"accept holds {entry!r}: write a rule's code, or {_EXAMPLE}")
    for key, value in table.items():
        if key not in _KEYS:
            raise UsageError(f"accept has an {unknown_key(key, _KEYS)}")
        if not isinstance(value, str):
            raise UsageError(f"accept has {value!r} as a {key}: write it as text, as in {_EXAMPLE}")
    codes = _codes(table.get("code", ""))
    if not codes:
        raise UsageError(f"accept has an entry with no code: name the rule, as in {_EXAMPLE}")
    return [Acceptance(code, table.get("module", "*").strip(), table.get("reason", "")) for code in codes]


@functools.lru_cache(maxsize=64)
def comments(file: str, text: str) -> tuple[Acceptance, ...]:
    """Those in a file's text, which must be Python."""
    found = []
    for token in tokenize.generate_tokens(io.StringIO(text).readline):
        if token.type != tokenize.COMMENT:
            continue
        for match in _COMMENT.finditer(token.string):
            reason, place = match["reason"].strip(" \t:-"), Location(file, token.start[0])
            found += [Acceptance(code, reason=reason, comment=place) for code in _codes(match["codes"] or "") or [""]]
    return tuple(found)


def _codes(text: str) -> list[str]:
    return re.findall(r"[\w.-]+", text)


def _plain(name: str) -> str:
    return name.lower().replace("_", "-")
