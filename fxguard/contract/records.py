"""What one run of a model did: its calls, their shapes, and how it ended."""

from __future__ import annotations

import contextlib
import enum
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar

import torch

from ..core import ops, tree
from ..core.formula import Dim
from ..core.location import Location
from ..grid import Lengths
from ..repair import Repair, Site
from ..sizes import SizeSet

if TYPE_CHECKING:
    from .cover import Cover

#: Gives a length at every size that a run stands for, as a numpy array or a plain number.
At = Callable[[int], Any]
CallKey = tuple[Site, str, int]


class Word(str, enum.Enum):
    """An enum whose members equal their text, and print as it."""

    def __str__(self) -> str:
        return str(self.value)


class Role(Word):
    """Where a tensor comes from."""

    INPUT = "input"
    PARAMETER = "parameter"
    BUFFER = "buffer"
    ATTRIBUTE = "attribute"  # any other that was there before the run
    RESULT = "result"


class Kind(Word):
    """How a run goes wrong."""

    RAISES = "raises"
    NON_FINITE = "non-finite"
    SHAPE = "shape"
    VALUES = "values"
    STATE = "state"
    LOADER = "loader"  # it could not make the batch, so the model never ran


class Product(str):
    """Names something that a step leaves behind: "output[0]", "buffer norm.running_var"."""

    role: Role
    module: str

    def __new__(cls, name: str, role: Role, module: str = "") -> Product:
        product = super().__new__(cls, name)
        product.role, product.module = role, module
        return product


@dataclass(eq=False)
class Value(tree.Leaf):
    """A tensor as one run saw it. A length that follows the batch, or another axis, is a `Dim`."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    source: Call | None = None
    role: Role = Role.RESULT
    path: str = ""  # of an input, a parameter or a buffer: "0", "fc.weight"
    strides: tuple[int | None, ...] = ()  # None for one that follows the batch
    selected: bool = False  # its number of rows comes from a selection, and so depends on values
    users: list[Call] = field(default_factory=list, repr=False)
    data: torch.Tensor | None = field(default=None, repr=False)  # in the example's run, for masks
    device: torch.device | None = None
    requires_grad: bool | None = None  # None where the run tracks no gradients: on fake tensors, or in a checkpoint

    @property
    def name(self) -> str:
        """For a tensor that no call made: "input 0", "buffer mask", "parameter fc.weight"."""
        return "" if self.role is Role.RESULT else f"{self.role} {self.path}".strip()

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def channels_last(self) -> bool:
        return self.rank in (4, 5) and self.strides[1:2] == (1,) and self.shape[1] > 1 and max(self.shape[2:]) > 1

    @property
    def is_empty(self) -> bool:
        return 0 in self.shape

    def makers(self) -> list[Call]:
        """Return its source and the calls whose results reach that, latest first. Empty if no call made it."""
        return [self.source, *self.source.ancestors()] if self.source else []

    def spell(self, size: int) -> str:
        """Return the shape, with B for a first axis that is as long as the batch."""
        lengths = [str(n.formula if isinstance(n, Dim) else n) for n in self.shape]
        if lengths and lengths[0] == str(size):
            lengths[0] = "B"
        return f"({lengths[0]},)" if self.rank == 1 else f"({', '.join(lengths)})"


@dataclass(eq=False)
class Call:
    """One call of a torch function or a kernel. Tensors in its arguments and result are replaced by `Value`s."""

    function: Any  # for an autograd Function, its class
    name: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    site: Site
    location: Location
    run: Cover = field(init=False, repr=False)  # only a cover's calls have one; those of a bare trace do not
    inputs: list[Value] = field(default_factory=list, repr=False)
    outputs: list[Value] = field(default_factory=list, repr=False)
    result: Any = field(default=None, repr=False)
    occurrence: int = 0  # among this run's calls of the same name at the same site
    is_kernel: bool = False  # an autograd Function, or an operator from outside torch
    by_repair: bool = False  # a repair made it, in place of the model's own call
    in_place: bool = False  # it returned its first argument
    overwrites: str = ""  # in a real run, the state whose memory it wrote to: "buffer start"
    non_finite: bool = False  # set only in a run that watches values
    autocast: torch.dtype | None = None  # the type that autocast was casting to, on the device of its first tensor

    @property
    def key(self) -> CallKey:
        """The same in every run that makes this call."""
        return self.site, self.name, self.occurrence

    def argument(self, position: int, name: str, default: Any = None) -> Any:
        """Return the argument at this position, or else the one that was passed under this name."""
        return self.args[position] if position < len(self.args) else self.kwargs.get(name, default)

    def given(self, parameter: str, default: Any = None) -> Any:
        """Return the argument for a parameter that `ops.PARAMETERS` names for this op, however it was passed."""
        return ops.argument(self.name, parameter, self.args, self.kwargs, default)

    def where(self, condition: Callable[[At], Any]) -> SizeSet:
        """Return the run's sizes at which a condition holds: `call.where(lambda at: at(x.shape[0]) > 64)`."""
        return self.run.where(condition)

    @property
    def selects(self) -> bool:
        """Whether the number of rows that the call picks depends on values."""
        if self.name in ("__getitem__", "__setitem__"):
            return any(isinstance(i, Value) and i.dtype == torch.bool for _, i in tree.leaves(self.args[1]))
        return self.name in ops.SELECTIONS or (self.name == "where" and len(self.args) + len(self.kwargs) == 1)

    @property
    def can_fail_on_values(self) -> bool:
        """Whether the call may raise for some floats or counts, with shapes that it accepts."""
        return ops.plain_name(self.name) in ops.RAISING_ON_VALUES

    def ancestors(self) -> list[Call]:
        """Return the calls whose results reach this one, latest first."""
        return self.run.reached_from([self], backwards=True)[1:]

    def descendants(self) -> list[Call]:
        return self.run.reached_from([self])[1:]


@dataclass(frozen=True)
class Case:
    """All that sets one run of a program apart from another, and so the key under which a run is kept."""

    #: In `rows`: a sample with the labels and masks of row 0, whose values are far from that row's.
    STRANGER: ClassVar[int] = -1

    size: int
    #: Which rows of the example fill the batch. With n rows there, n + i is a variant of row i, and so is 2n + i.
    rows: tuple[int, ...] | None = None
    force: Callable[[], contextlib.AbstractContextManager[Any]] | None = None  # alters an intermediate value
    seed: int = 0
    note: str = field(default="", compare=False)  # says what `force` does, or why `samples` were chosen
    samples: tuple[Any, ...] | None = None  # the loader's samples that fill the batch
    suspect: Any = field(default=None, compare=False)  # the one among them that they were chosen for
    before: tuple[int, ...] = ()  # the sizes of the steps that the same copy takes first
    lengths: Lengths = ()  # of the other axes, unless they are the example's

    @property
    def is_plain(self) -> bool:
        """Whether this is one step on ordinary data, so that its point says all about it."""
        return self == Case(self.size, lengths=self.lengths)


@dataclass(frozen=True, eq=False)
class Symptom:
    """What went wrong in one run, and where it surfaced."""

    kind: Kind
    message: str
    site: Site
    location: Location
    call: Call | None = None
    operands: Sequence[Value] = ()  # the call's, or the raising function's local tensors
    error_type: type[BaseException] | None = None
    in_backward: bool = False
    raised_by: type[Repair] | None = None  # a repair whose own code raised, rather than the call that it wraps


@dataclass(frozen=True, eq=False, repr=False)
class Trace:
    """One forward, with backward in training. It says nothing about any size but its own."""

    case: Case
    training: bool
    real: bool
    calls: tuple[Call, ...] = ()
    reads: tuple[Call, ...] = ()  # calls that let values steer shapes or Python
    output: Any = None
    results: Mapping[tree.Path, Value] = field(default_factory=dict)  # its tensors and arrays, also inside objects
    error: Symptom | None = None
    non_finite: Mapping[Product, bool] = field(default_factory=dict)  # True for NaN, and False for infinity
    stored_nans: Sequence[Any] = ()  # Values and floats left in the attributes
    digest: Sequence[torch.Tensor] = ()  # a sample of each output's values
    extension: str | None = None  # compiled code that the run called, if it was thorough enough to see that
    needs_data: bool = False  # it did something that fake tensors must not or cannot
    namespaces: Sequence[dict[str, Any]] = ()  # the globals of the user's code
    thorough: bool = False  # it looked for compiled code, and kept its masks
    streams: frozenset[Any] = frozenset()  # the generators of Python and numpy that it used, as `draws.Stream`s
    skipped_backward: bool = False  # it left out its backward
    read_a_size: bool = False  # its Python code looked at more of an activation than its rank and type
    changed_state: tuple[str, ...] = ()  # in a thorough run, the state that it changed and that a later step may read
    bytes: int = 0  # of the tensors that it made
    cost: float = 0.0  # see Policy

    @property
    def size(self) -> int:
        return self.case.size

    @property
    def drew_in_python(self) -> bool:
        """Whether it used the random numbers of Python or numpy."""
        return bool(self.streams)

    @property
    def ran_own_backward(self) -> bool:
        """Whether the user's step called `backward` itself."""
        return any(call.name == "backward" for call in self.calls)

    @cached_property
    def by_key(self) -> dict[CallKey, Call]:
        return {call.key: call for call in self.calls}


def values_in(node: Any) -> Iterator[tuple[tree.Path, Value]]:
    return ((path, leaf) for path, leaf in tree.leaves(node) if isinstance(leaf, Value))
