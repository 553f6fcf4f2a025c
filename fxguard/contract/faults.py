"""What a rule is: it reads a `Study` and yields `Fault`s."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar

from ..core.location import Location
from ..repair import Function, Repair, Site
from ..sizes import SizeSet
from .cover import Cover, Failure
from .edits import Edit
from .records import Call, Kind, Word
from .study import Study

if TYPE_CHECKING:
    import torch


class Evidence(Word):
    """How a fault is known."""

    REPRODUCED = "reproduced"
    PREDICTED = "predicted"  # from shapes
    INFERRED = "inferred"  # from probes at other sizes


@dataclass(eq=False)
class Fault:
    """One cause of trouble at one site. The engine merges faults that differ only in their sizes."""

    site: Site
    location: Location
    sizes: SizeSet
    message: str  # reads well before "at batch 1"
    run: Cover | None = None  # the run that shows it
    repair: Repair | None = None
    suggestion: str = ""
    detail: str = ""
    explains: Sequence[Failure] = ()  # the failures that it causes, which are then not reported again
    warning: bool = False  # worth knowing, but its sizes do not count as failing
    evidence: Evidence | None = None  # by default, what `run` gives
    whole_batch: bool = False  # `sizes` are before the split over replicas
    edits: Sequence[Edit] = ()  # the first that fits the user's source takes the place of `suggestion`
    #: For a fault with no repair that the user has accepted: it lets runs go on past the site, and is never delivered.
    bypass: Repair | None = None

    @staticmethod
    def at(place: Call | Failure, sizes: SizeSet, message: str, **fields: Any) -> Fault:
        """Return a fault at a recorded call, or where a failure surfaced.

        Any field may be given, `site` and `run` too.
        """
        operands = place.inputs if isinstance(place, Call) else place.operands
        detail = f"input {operands[0].spell(place.run.size)}" if operands else ""
        fields = {"site": place.site, "location": place.location, "run": place.run, "detail": detail, **fields}
        return Fault(sizes=sizes, message=message, **fields)


@dataclass
class Rewrite:
    """What the torch.compile backend should do with one node."""

    repair: Repair
    message: str = ""  # if set, the node fails as compiled and this becomes a finding
    warning: bool = False
    #: The repair takes a tensor as its keyword `state`. One is kept for each tensor that arrives at `state_key`.
    state_key: torch.fx.Node | None = None
    new_state: Callable[[], torch.Tensor] | None = field(default=None, repr=False)
    #: Updates the state outside the graph, before each run, so that a checkpoint's recomputation cannot repeat that.
    #: It takes the state and the tensors at `state_key` and at `reads`. The repair gets its result as `state`.
    advance: Callable[..., torch.Tensor] | None = field(default=None, repr=False)
    reads: Sequence[torch.fx.Node] = ()


class Rule:
    """Finds one kind of fault. The docstring is the user's page for it, and dataclass fields are its settings."""

    code: ClassVar[str]
    name: ClassVar[str]
    #: True if `find` is to be given a study of the whole grid too, where other axes are checked.
    any_axis: ClassVar[bool] = False
    #: Functions that raise while Dynamo traces them, each with a stand-in that does not. See docs/compile.md.
    stand_ins: ClassVar[Mapping[Function, Function]] = {}

    def find(self, study: Study) -> Iterable[Fault]:
        raise NotImplementedError

    def rewrite(
        self, node: torch.fx.Node, args: tuple[Any, ...], kwargs: dict[str, Any], target: str
    ) -> Rewrite | None:
        """Look at one node of a graph that is being compiled. `args` and `kwargs` hold its fake tensors."""
        return None

    def measure(self, show: Callable[[str], None]) -> Mapping[str, Any]:
        """Return what `fxguard probe` should write to its file about this machine's GPU.

        `show` prints a line of progress.
        """
        return {}

    @classmethod
    def explanation(cls) -> str:
        return inspect.cleandoc(cls.__doc__ or cls.name)

    @classmethod
    def title(cls) -> str:
        return cls.explanation().splitlines()[0].rstrip(".")


class UnknownFailure(Rule):
    """The model fails at some sizes, for a reason that no rule knows.

    The finding gives the sizes, the module, the line and the error. A failure is an exception in forward or backward,
    a NaN or infinity in an output, a gradient or the model's state, an output whose rank differs from that at other
    sizes, or a write that reaches the model's state at only some sizes. Outputs include arrays, and the tensors inside
    distributions and other objects. State includes parameters, buffers and attributes. An error in
    reading or collating a loader's samples is a failure too.

    Not repaired. It cannot be turned off: a failure whose own rule is ignored is reported here.
    """

    code = "FXG001"
    name = "failure"
    any_axis = True

    def find(self, study: Study) -> Iterable[Fault]:
        for failure in (*study.failures, *study.later_failures):
            is_in_the_step = failure.kind is Kind.RAISES and failure.site.is_outside
            message = "The step raises" if is_in_the_step else _HEADLINES[failure.kind]
            yield Fault.at(failure, failure.sizes, message, explains=[failure])


_HEADLINES = {
    Kind.RAISES: "The model raises",
    Kind.NON_FINITE: "A value is not finite",
    Kind.SHAPE: "An output changes rank",
    Kind.VALUES: "Values are wrong",
    Kind.STATE: "The model's state is overwritten",
    Kind.LOADER: "The loader raises",
}
