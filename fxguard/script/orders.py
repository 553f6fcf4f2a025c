"""What the command tells the script's processes: where they may write, and what they must compute."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import Any

from ..confine.network import OwnPorts
from ..core.location import Location
from ..core.policy import GIB, MIB
from .batching.records import Recut
from .real.parcel import ModelRepairs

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
    update_work: float = 10 * SECOND  # for one update whose loss lies inside the model, to weigh its micro-batches
    recut_work: float = 15 * SECOND  # of the evaluations that are computed again with other cuts, on a CPU
    steps_before_a_recut: int = 20_000
    attempts: int = 8
    share_for_reading: float = 0.4  # of the time limit, so that slow data leaves time for the later epochs

    def for_one_of(self, ranks: int) -> Budgets:
        """Return a rank's share. All ranks together get twice the work of one process, and as many bytes."""
        work = {name: getattr(self, name) * min(2 / ranks, 1) for name in ("free_work", "extremes_work", "shapes_work")}
        data = {name: getattr(self, name) / ranks for name in ("read_bytes", "read_whole_bytes", "revisit_bytes")}
        shares: dict[str, Any] = {**work, **data}
        return replace(self, **shares)


@dataclass(frozen=True)
class Orders:
    """For one attempt at the script. Steps are numbered from 0, in each process."""

    options: dict[str, Any] = field(default_factory=dict)  # for the engine
    budgets: Budgets = Budgets()

    gpus: int | None = None  # that the script is told of, and gets the CPU in place of
    guesses_gpus: bool = False  # that number is a guess, and the user has given none
    is_for_a_real_run: bool = False  # on this machine, which will need the repairs of silent errors too
    edited: dict[str, bytes] = field(default_factory=dict)  # stands in for these files, by their real paths
    edited_lines: frozenset[Location] = frozenset()  # those of the edits that are on trial

    # What earlier attempts have asked for.
    copies: tuple[dict[str, str], ...] = ({},)  # the command is started once with each of these sets of variables
    computed: tuple[tuple[int, range], ...] = ()  # steps that are computed, on real batches, each with their rank
    rank: int = 0  # of the process that holds these orders
    traced: frozenset[int] = frozenset()  # steps in which each call is searched for the first NaN
    repairs: tuple[ModelRepairs, ...] = ()  # that models get when they are first called
    kept_axes: frozenset[tuple[Location, ...]] = frozenset()  # the ways to the loop's squeezes that must keep axes
    recut: Recut | None = None  # if the attempt is only there to compare figures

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
        return any(rank == self.rank and step in stretch for rank, stretch in self.computed)

    def for_rank(self, rank: int, ranks: int) -> Orders:
        return replace(self, rank=rank, budgets=self.budgets.for_one_of(ranks))
