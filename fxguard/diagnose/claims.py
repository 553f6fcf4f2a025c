"""Ask each rule for its faults, and settle which rule speaks for each failure."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

from ..batches import Batches
from ..contract.cover import Cover, Failure
from ..contract.edits import Edit
from ..contract.faults import Evidence, Fault, Rule, UnknownFailure
from ..contract.points import BATCH_GRID, NO_POINTS, Points
from ..contract.study import Study
from ..core.clock import OutOfTime
from ..core.location import Location
from ..errors import describe
from ..isolate import machine
from ..record.recorder import NeedsData
from ..repair import Repair, Site
from ..sizes import SizeSet, union
from ..source.acceptances import Acceptance
from ..sweep.entries import Unknown
from .space import Space

T = TypeVar("T")
Key = tuple[Site, type[Repair]]
_FIELD_TYPES = {
    "site": Site, "location": Location, "message": str, "suggestion": str, "detail": str, "run": Cover | None,
    "repair": Repair | None, "bypass": Repair | None,
}  # fmt: skip


@dataclass(frozen=True, eq=False)
class Claim:
    """A rule's fault in one mode, as the engine has taken it in."""

    rule: Rule
    fault: Fault  # the engine's own copy, with only the failures that this rule speaks for
    training: bool
    sizes: SizeSet  # as requested, before any split over replicas
    obstacle: str = ""  # why its repair was not made
    points: Points = NO_POINTS  # the requested ones, where other axes are checked too
    in_grid: bool = False  # it is from a study of the grid, so the fault's own sets hold points
    accepted: tuple[Acceptance, ...] = ()  # the user's

    @property
    def key(self) -> Key | None:
        return (self.fault.site, type(self.fault.repair)) if self.fault.repair else None


@dataclass(frozen=True)
class RuleResults:
    """What the rules made of one round's sweeps."""

    claims: tuple[Claim, ...]
    undecided: tuple[Unknown, ...]  # the sweeps' and the rules', in points that one replica sees
    errors: tuple[str, ...]  # of rules that raised, and of fxguard while it served them
    unchecked: tuple[str, ...]  # what rules could not look at


def apply_rules(
    rules: Sequence[Rule], open_studies: Callable[[], list[Study]], space: Space | None = None
) -> RuleResults:
    """Give each rule a fresh study of each mode, and collect its faults. `space` is given for studies of the grid.

    This is the boundary around rules: whatever one raises becomes an error or undecided points, and stops no other.
    """
    grid = space.local_grid if space else BATCH_GRID
    faults: dict[bool, list[tuple[Rule, Fault]]] = {}
    undecided, errors, unchecked = [], [], list[str]()
    for rule in (*rules, UnknownFailure()):
        for study in open_studies():
            found: list[Fault] = []
            try:
                with machine.watching():
                    _ask(rule, study, found)
                    undecided += [(SizeSet(sizes), str(reason)) for sizes, reason in study.undecided]
                    unchecked += map(str, study.unchecked)
            except (machine.OutOfMemory, OutOfTime) as error:
                undecided.append((study.sizes, machine.reason(error, f"a run for {rule.code}")))
            except NeedsData as reason:  # a model on the meta device
                undecided.append((study.sizes, f"a run for {rule.code} needs real tensors, since {reason}"))
            except machine.OwnError as error:
                errors.append(machine.reason(error, f"a run for {rule.code}"))
            except (KeyboardInterrupt, machine.DeviceLost):
                raise
            except BaseException as error:  # also `sys.exit`
                errors.append(f"the rule {rule.code} ({rule.name}) raised {describe(error)}")
            faults.setdefault(study.training, []).extend((rule, fault) for fault in found if fault.sizes)
    claims = [claim for training in faults for claim in _claims(faults[training], training, study.batches, space)]
    unknown = [Unknown(Points(grid, numbers), why) for numbers, why in undecided]
    return RuleResults(tuple(claims), _once_each(unknown), _once_each(errors), _once_each(unchecked))


def _once_each(items: Iterable[T]) -> tuple[T, ...]:
    return tuple(dict.fromkeys(items))


def _ask(rule: Rule, study: Study, found: list[Fault]) -> None:
    """Add the rule's faults to `found`, also those that it yields before it raises."""
    yielded: list[Fault] = []
    try:
        yielded.extend(rule.find(study))
    finally:  # only now, since a rule may assign to a fault that it has yielded
        found.extend(map(_taken_in, yielded))


def _taken_in(fault: Fault) -> Fault:
    """Return a copy of what a rule yielded. Raises now, while the rule can be named, for a bad field."""
    if not isinstance(fault, Fault):
        raise TypeError(f"it yielded {type(fault).__name__}, which is no Fault")
    for name, kind in _FIELD_TYPES.items():
        if not isinstance(getattr(fault, name), kind):
            raise TypeError(f"its fault has {type(getattr(fault, name)).__name__} as its {name}")
    explains = tuple(fault.explains)
    if not all(isinstance(failure, Failure) for failure in explains):
        raise TypeError("its fault explains something that is no Failure")
    if not all(isinstance(edit, Edit) for edit in fault.edits):
        raise TypeError("its fault has an edit that is no Edit")
    evidence = Evidence(fault.evidence) if fault.evidence else None
    return replace(fault, sizes=SizeSet(fault.sizes), explains=explains, evidence=evidence)


def _claims(faults: list[tuple[Rule, Fault]], training: bool, batches: Batches, space: Space | None) -> Iterator[Claim]:
    """Yield a claim for each fault. Of the rules that explain one failure, one with a repair gets it, or the first."""
    owners: dict[Failure, Rule] = {}
    for rule, fault in sorted(faults, key=lambda pair: pair[1].repair is None):
        if fault.explains and not fault.warning:
            own = [failure for failure in fault.explains if owners.setdefault(failure, rule) is rule]
            if own:
                local = fault.sizes | union(failure.sizes for failure in own)
            else:
                local = fault.sizes - union(failure.sizes for failure in fault.explains)
            fault = replace(fault, sizes=local, explains=own)
        if space is not None:
            if points := space.containing(Points(space.local_grid, fault.sizes)):
                yield Claim(rule, fault, training, space.at_example_lengths(points).sizes, points=points, in_grid=True)
        elif sizes := fault.sizes if fault.whole_batch else batches.containing(fault.sizes):
            yield Claim(rule, fault, training, sizes)
