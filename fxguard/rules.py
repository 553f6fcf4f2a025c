"""Everything needed to write a rule. See docs/writing-a-rule.md."""

from .repair import Repair, Site
from .rule import Fault, Rewrite, Rule
from .sweep.study import Study
from .trace.record import Call, Case, Failure, Run, Value

__all__ = ["Call", "Case", "Failure", "Fault", "Repair", "Rewrite", "Rule", "Run", "Site", "Study", "Value"]
