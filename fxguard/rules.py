"""Everything needed to write a rule. See docs/writing-a-rule.md."""

from .contract.faults import Fault, Rewrite, Rule
from .contract.records import Call, Case, Failure, Run, Value
from .repair import Repair, Site
from .sweep.study import Study

__all__ = ["Call", "Case", "Failure", "Fault", "Repair", "Rewrite", "Rule", "Run", "Site", "Study", "Value"]
