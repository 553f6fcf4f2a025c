"""What the command tells the script's processes: where they may write, and what they must compute."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from ..confine.network import OwnPorts
from ..core.location import Location
from ..core.policy import GIB, MIB

#: The variable that names the file of the orders.
VARIABLE = "FXGUARD_DRY_RUN"
#: Work is estimated from the calls that are made and their shapes. So many units take one CPU core about a second.
SECOND = 1_000_000


@dataclass(frozen=True)
class Budgets:
    """Every budget of a dry run. All but the last count work or bytes, so a busy machine gives the same report."""

    free_work: float = 4 * SECOND  # the script's start is computed whether it is new or not, and a small script whole
    extremes_work: float = 8 * SECOND  # past this, only a value that passes a table's length or doubles is new
    shapes_work: float = 60 * SECOND  # past this, a batch of a new shape is run only if it is the longest or shortest
    read_bytes: float = GIB  # of each loader
    read_whole_bytes: float = 8 * GIB  # a data set that is no larger is read to its end all the same
    revisit_bytes: float = GIB  # of each loader, for the first batch of each later pass
    kept_pass_bytes: float = 64 * MIB  # of each loader, for the real ids and labels of a pass that does not train
    checks: int = 12  # by the engine, of models that have not failed
    sizes_checked: int = 4  # of each model in each mode
    whole_work: float = 60 * SECOND  # if all that was skipped is no more, a failure is confirmed with nothing skipped
    training_stretch_work: float = 5 * SECOND  # or else with this much computed before it
    scoring_stretch_work: float = 30 * SECOND  # more in a pass that does not train, since a metric needs all of it
    attempts: int = 8
    share_for_reading: float = 0.4  # of the time limit, so that slow data leaves time for the later epochs


@dataclass(frozen=True)
class Orders:
    """For one attempt at the script. Steps are numbered from 0, in each process."""

    options: dict[str, Any] = field(default_factory=dict)  # for the engine
    budgets: Budgets = Budgets()

    # What earlier attempts have asked for.
    computed: tuple[range, ...] = ()  # steps that are computed, on real batches
    traced: frozenset[int] = frozenset()  # steps in which each call is searched for the first NaN
    repaired: frozenset[int] = frozenset()  # steps whose models get the engine's repairs
    kept_axes: frozenset[Location] = frozenset()  # the loop's own squeezes that must keep their axes

    # Confinement.
    folder: str = ""
    kept_caches: tuple[str, ...] = ()
    ports: OwnPorts | None = None  # None allows the network
    is_guarded: bool = False
    users_temporary_folder: str = ""

    # By `time.time`, which all processes share.
    deadline: float = 0.0
    end_of_reading: float = 0.0  # after this, only the batches that replay cannot do without are read

    def computes(self, step: int) -> bool:
        return any(step in stretch for stretch in self.computed)
