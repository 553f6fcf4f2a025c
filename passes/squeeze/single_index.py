from __future__ import annotations

from collections.abc import Iterator

from fxguard.rules import Fault, Rule, Study

from .axes import squeezes_index
from .harm import harmful_squeezes


class SingleIndex(Rule):
    """`nonzero().squeeze()` gives a 0-d index when there is exactly one hit.

    With none or several hits the index is 1-d. With one, `len(index)` raises and `x[index]` loses its row axis. This
    depends on the data, so it counts at every size if some choice of the example's rows shows it. If it shows only
    when the mask is forced, it is a warning. An index that only goes to `index_select` is fine, and not reported.

    The repair keeps the index 1-d, and `fxguard fix` writes `squeeze(1)`.
    """

    code = "FXG203"
    name = "single-index"

    def find(self, study: Study) -> Iterator[Fault]:
        message = "nonzero().squeeze() gives a 0-d index for exactly one hit"
        return harmful_squeezes(study, squeezes_index, message, "write squeeze(1)")
