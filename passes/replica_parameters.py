from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Any

from fxguard.rules import Case, Fault, Repair, Rule, Site, Study, runtime


class ReplicaParameters(Rule):
    """A forward asks for `parameters()`, which is empty on a DataParallel replica.

    A replica holds its weights as plain tensors. `next(self.parameters()).device` raises there, and a penalty that is
    summed over them is silently zero. This applies only with `replicas` above 1.

    Not repaired. Take the device from an input, name the weight, or use DistributedDataParallel.
    """

    code = "FXG310"
    name = "replica-parameters"

    def find(self, study: Study) -> Iterator[Fault]:
        example = study.example
        if study.batches.replicas == 1 or example.failure or not example.calls or not study.can_repair(Site("")):
            return
        trial = study.trial(Case(example.size), [(Site(""), _AsReplica())])
        if trial.raised or (not trial.same_output(example) and _is_repeatable(study)):
            failure = trial.failure if trial.raised else None
            owner = study.module(failure.site.module if failure else "")
            weight = next((name for name, _ in owner.named_parameters()), "weight")
            weight = re.sub(r"\.(\d+)", r"[\1]", f"self.{weight}")
            yield Fault(
                failure.site if failure else Site(""),
                failure.location if failure else study.location(),
                study.batches.requested,
                f"The forward {'raises' if failure else 'differs'} on a replica, where parameters() is empty,",
                run=trial,
                detail=failure.message if failure else "",
                suggestion=f"name a weight, such as {weight}, take an input's device, or use DistributedDataParallel",
                whole_batch=True,
            )


def _is_repeatable(study: Study) -> bool:
    return study.trial(Case(study.example.size), []).same_output(study.example)


class _AsReplica(Repair):
    """Turns the parameters of a run's copy into plain attributes, as `replicate` does."""

    def __call__(self, module: Any, call: Any, /, *args: Any, **kwargs: Any) -> Any:
        for layer in module.modules():
            if not runtime.is_scripted(layer):
                for name, parameter in list(layer.named_parameters(recurse=False, remove_duplicate=False)):
                    delattr(layer, name)
                    setattr(layer, name, parameter.clone())
        return call(*args, **kwargs)
