"""A job: a loop after `engine/prepare.py` has settled everything about it that the rounds need."""

from __future__ import annotations

from dataclasses import dataclass

from torch import nn

from ..batches import Batches
from ..contract.faults import Rule
from ..contract.loader import LoaderFacts
from ..core.clock import Clock
from ..core.location import Location
from ..core.policy import Policy
from ..inputs.example import Example
from ..inputs.loader.data import Data
from ..inputs.placement import Placement
from ..record.program import Program
from ..repair import OUTSIDE, Repair, Site
from ..steps.stepper import Stepper
from .accepting import Accepting
from .places import Places
from .space import Space


@dataclass(frozen=True, kw_only=True)
class Job:
    name: str  # in the report
    model: nn.Module  # inside any parallel wrapper
    stepper: Stepper | None  # that model with its loss or step
    prefix: str  # its path within the caller's model
    example: Example
    data: Data | None  # if the example is a loader
    loader: LoaderFacts
    batches: Batches
    space: Space | None  # if other axes are checked too
    modes: tuple[bool, ...]  # `training` for each mode; the example must run in the first
    placement: Placement
    parity_on_gpu: bool  # the model is on the CPU, and a GPU is at hand
    target: str
    rules: list[Rule]
    clock: Clock  # runs from the start of the call
    policy: Policy
    origin: Location | None
    places: Places
    accepting: Accepting | None  # None counts every fault
    notes: tuple[str, ...]
    errors: tuple[str, ...]  # fxguard's own, while it settled this
    installed: frozenset[tuple[Site, type[Repair]]]  # the repairs that the model already has
    written: set[int]  # see Program

    @property
    def subject(self) -> nn.Module:
        """What a run calls."""
        return self.model if self.stepper is None else self.stepper

    @property
    def replicas(self) -> int:
        """A step sees the whole batch, so there `batches` has one replica, and the stepper has the rest."""
        return self.stepper.spread.replicas if self.stepper and self.stepper.spread else self.batches.replicas

    @property
    def has_replicas(self) -> bool:
        return has_replicas(self.model, self.replicas)

    def path_of(self, module: str) -> str:
        """Return the path that one of this model's modules has in the caller's."""
        return ".".join(filter(None, (self.prefix, module)))

    def module_at(self, site: Site) -> str:
        """Return the path of a site's module as a finding gives it."""
        return OUTSIDE if site.is_outside else self.path_of(site.module)

    def program(self, training: bool) -> Program:
        return Program(
            self.subject, self.example, training, self.placement, self.policy, self.origin,
            shares_statistics=self.batches.shares_statistics, written=self.written, clock=self.clock,
        )  # fmt: skip


def has_replicas(model: nn.Module, replicas: int) -> bool:
    """Whether DataParallel replicates the model, or a part of it."""
    return replicas > 1 or any(isinstance(module, nn.DataParallel) for module in model.modules())
