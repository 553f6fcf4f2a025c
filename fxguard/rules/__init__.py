"""Everything needed to write a rule. See docs/writing-a-rule.md.

The modules in this package hold what the built-in rules share, and any other rule may import them too.
A saved model imports this for its repairs, so nothing here may import the analysis.
"""

from .. import runtime
from ..contract.cover import Cover as Run
from ..contract.cover import Failure
from ..contract.edits import Edit
from ..contract.faults import Evidence, Fault, Rewrite, Rule
from ..contract.kernel import Kernel, Probes
from ..contract.listener import Listener
from ..contract.records import At, Call, Case, Kind, Role, Value
from ..contract.study import Study
from ..contract.written import Written
from ..core import ops, tree
from ..core.formula import Dim
from ..core.location import Location
from ..errors import PatchError, UsageError
from ..repair import Repair, Site
from ..sizes import SizeSet, union

__all__ = [
    "At", "Call", "Case", "Dim", "Edit", "Evidence", "Failure", "Fault", "Kernel", "Kind", "Listener", "Location",
    "PatchError", "Probes", "Repair", "Rewrite", "Role", "Rule", "Run", "Site", "SizeSet", "Study", "UsageError",
    "Value", "Written", "ops", "runtime", "tree", "union",
]  # fmt: skip
