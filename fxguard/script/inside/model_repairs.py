"""Give each model the repairs of earlier attempts when the script first calls it, as the real job would get them."""

from __future__ import annotations

import contextlib
import os
import pickle
import sys
import weakref
from typing import TYPE_CHECKING

from torch import nn

from ...core import private
from ...errors import PatchError
from ..real.delivery import deliver, identity_of
from ..real.parcel import ModelIdentity, ModelRepairs
from .timeline import Timeline

if TYPE_CHECKING:
    from ...repair import Plan
    from ...report.report import Report


class RepairLog:
    def __init__(self, timeline: Timeline) -> None:
        self.timeline = timeline
        self._identities: dict[int, ModelIdentity] = {}  # by a model's id

    def at_first_call(self, module: nn.Module) -> None:
        model = private.uncompiled(module)
        if id(model) in self._identities:
            return
        identity = self._identities[id(model)] = identity_of(model)
        weakref.finalize(model, self._identities.pop, id(model), None).atexit = False
        with contextlib.suppress(PatchError):  # the failure will come again, and the report says why
            if deliver(model, identity, self.timeline.orders.repairs):
                self.timeline.account.repaired.add(identity.digest)

    def identity(self, model: nn.Module) -> ModelIdentity:
        return self._identities[id(model)]

    def parcel(self, model: nn.Module, plan: Plan, report: Report) -> ModelRepairs:
        """Return a verified plan in the form in which another process can apply it."""
        summaries = (f"{each.code} at {each.location}: {each.repair}" for each in report.findings if each.fixed)
        account, script = self.timeline.account, os.path.basename(sys.argv[0])
        rank = account.rank if account.ranks else None
        return ModelRepairs(self.identity(model), pickle.dumps(list(plan)), tuple(summaries), script, rank)
