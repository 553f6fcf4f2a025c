"""Make the findings of the rules about batching."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING, Any

from ...core.location import Location
from ..inside import plain_findings
from .records import Moment

if TYPE_CHECKING:
    from ...report.model import Finding
    from ..inside.timeline import Timeline

EVALUATION, COLLATED_ROWS, FIGURE, ACCUMULATION = "FXG501", "FXG502", "FXG503", "FXG504"
#: As the rules have them. The command's process cannot ask those, since that would import torch.
NAMES = {
    EVALUATION: "evaluation",
    COLLATED_ROWS: "collated-rows",
    FIGURE: "batched-figure",
    ACCUMULATION: "accumulation",
}


def warning(code: str, line: Location, message: str, moment: Moment, **fields: Any) -> Finding:
    plain = plain_findings.at(line, message, "", *moment)
    surfaces = fields.pop("surfaces", None)
    surfaces = Location(surfaces.file, surfaces.line) if surfaces and surfaces != line else None
    return replace(plain, **{"code": code, "rule": NAMES[code], "severity": "warning", "surfaces": surfaces, **fields})


class ChosenRules:
    """In the script's process. The command takes a rule whose page is in the account as chosen."""

    def __init__(self, timeline: Timeline) -> None:
        self.account, self.options = timeline.account, timeline.orders.options
        self._is_known = False

    def __contains__(self, code: str) -> bool:
        if not self._is_known:
            from ...diagnose import registry  # only now, since that imports every rule

            rules = registry.choose(
                self.options.get("select"), self.options.get("ignore"), self.options.get("rules") or ()
            )
            self.account.explanations.update({rule.code: rule.explanation() for rule in rules if rule.code in NAMES})
            self._is_known = True
        return code in self.account.explanations
