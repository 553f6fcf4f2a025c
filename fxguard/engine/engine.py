"""The one way into the engine, for `check` and `transform`, the guards and the command line."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

from torch import nn
from torch.utils.data import DataLoader, DistributedSampler

from ..core import models, private
from ..core.clock import Clock
from ..core.policy import Policy
from ..diagnose import findings
from ..diagnose.job import Job
from ..diagnose.nodes import Nodes
from ..diagnose.rounds import Diagnosis, diagnose
from ..emit.emit import Graphs, emit
from ..errors import UsageError, UsageTypeError
from ..isolate import world
from ..isolate.sandbox import isolated
from ..repair import Plan
from ..report.model import Undecided
from ..report.report import Report
from ..sizes import SizeSet
from ..verify.parity import diagnose_and_verify
from . import support
from .advice import with_advice
from .batch_axis import with_other_axis
from .loop import Loop
from .options import DEFAULT_BATCH, Options, validate
from .prepare import Preparation
from .remedies import OtherLoader


class Transformed(NamedTuple):
    models: Any  # in the form of the loop's own
    report: Report
    plan: Plan | None  # with paths in `as_one_module` of the loop's models; None if no repair could be verified


class Engine:
    """Checks loops by one set of options. Its clock starts with its first loop, and all share one `time_limit`."""

    policy = Policy()  # unless it is given another

    def __init__(self, options: Options, policy: Policy | None = None) -> None:
        """Raises UsageError for an option that no model could use."""
        self.options, self.checked = options, validate(options)
        self.policy = policy or self.policy

    @cached_property
    def clock(self) -> Clock:
        return Clock(self.checked.time_limit)

    def check(self, loop: Loop) -> Report:
        """Find where a loop fails. Its models and its data are left as they were."""
        with isolated(), contextlib.ExitStack() as ranks:
            model = models.as_one_module(loop.models)
            try:
                ranks.enter_context(self.among_its_ranks(loop))
                job = self._prepare(model, loop)
            except private.Unavailable as error:
                return self._unchecked(model, error, transformed=False)
            diagnosis = diagnose(job, prove_again=False)
            if diagnosis.lost:
                return _with_missed_features(findings.after_lost_device(diagnosis, diagnosis.lost, transformed=False))
            return _with_missed_features(self._advised(findings.build(diagnosis), diagnosis, model, loop))

    def transform(self, loop: Loop, inplace: bool) -> Transformed:
        """Find, repair and verify. With `inplace` the models are returned as they are, and the plan is for them."""
        with isolated(), contextlib.ExitStack() as ranks:
            model = models.as_one_module(loop.models)
            _refuse_compiled(model)
            try:
                ranks.enter_context(self.among_its_ranks(loop))
                job = self._prepare(model, loop)
            except private.Unavailable as error:
                return Transformed(loop.models, self._unchecked(model, error, transformed=True), None)
            if job.program(training=True).is_meta:
                raise UsageError(
                    "a repair cannot be verified on the meta device: use fxguard.check, or load the weights"
                )
            support.try_features_of_patched_models()
            patched, report, plan = self._transform(job, model, loop, inplace)
            return Transformed(models.like(loop.models, patched), _with_missed_features(report), plan)

    def diagnose(self, loop: Loop) -> Diagnosis:
        """Return a diagnosis that has every repair, for a caller that makes further runs. Call it inside `isolated`."""
        return diagnose(self._prepare(models.as_one_module(loop.models), loop), prove_again=True)

    def among_its_ranks(self, loop: Loop) -> contextlib.AbstractContextManager[None]:
        """Return a context, for use inside `isolated`, in which the model sees as many ranks as its epoch has."""
        loaders = [source for source in (loop.batches, self.options.get("batch")) if isinstance(source, DataLoader)]
        samplers = [getattr(loader.batch_sampler, "sampler", loader.sampler) for loader in loaders]
        counts = [sampler.num_replicas for sampler in samplers if isinstance(sampler, DistributedSampler)]
        return world.of_size(max([*counts, self.checked.epoch.ranks if self.checked.epoch else 1]))

    def _prepare(self, model: nn.Module, loop: Loop) -> Job:
        return Preparation(model, loop, self.options, self.checked, self.policy, self.clock).job()

    def _advised(self, report: Report, diagnosis: Diagnosis, model: nn.Module, loop: Loop) -> Report:
        """Return the report with the advice that further checks have shown to help."""

        def prepare(example: Any, batch_dim: Any) -> Job:
            options: Options = {**self.options, "batch_dim": batch_dim}
            other = replace(loop, batches=example)
            return Preparation(model, other, options, self.checked, self.policy, self.clock).job()

        if self.options.get("batch_dim") is None and self.options.get("dims") is None:
            report = with_other_axis(report, diagnosis, loop.batches, self.options.get("example_kwargs"), prepare)
        return with_advice(report, diagnosis, self.checked.budget, self._other_loaders(model, loop))

    def _other_loaders(self, model: nn.Module, loop: Loop) -> Iterator[OtherLoader]:
        """Yield the job's other loaders that have the same batch size, each after reading a little of it."""
        policy = replace(self.policy, read_bytes=self.policy.other_loader_bytes)
        for other in loop.others():
            if _batch_size(other) == _batch_size(loop) and other.name != loop.name:
                job = None
                with contextlib.suppress(UsageError):
                    job = Preparation(model, other, self.options, self.checked, policy, self.clock).job()
                yield OtherLoader(other.name, job)

    def _transform(self, job: Job, model: nn.Module, loop: Loop, inplace: bool) -> Transformed:
        diagnosis, parity = diagnose_and_verify(job, inplace)
        if diagnosis.lost:
            report = findings.after_lost_device(diagnosis, diagnosis.lost, transformed=True)
            return Transformed(model if inplace else emit(model, []), report, None)
        plan = [(replace(site, module=job.path_of(site.module)), repair) for site, repair in diagnosis.delivered]
        patched = emit(model, plan, (diagnosis.graphs or Graphs()).moved(job.path_of))
        inner = patched.get_submodule(job.prefix)
        report = self._advised(findings.build(diagnosis, inner, parity), diagnosis, model, loop)
        if inplace:
            return Transformed(model, report, plan)
        nodes = Nodes(diagnosis, inner)
        nodes.annotate(patched)
        return Transformed(patched, report.with_asides(nodes.notes()), plan)

    def _unchecked(self, model: nn.Module, error: private.Unavailable, transformed: bool) -> Report:
        """Return the report on a model that this torch does not let fxguard run."""
        sizes = self.checked.requested or SizeSet(range(1, DEFAULT_BATCH + 1))
        undecided, scope = Undecided.of(sizes, str(error)), "Nothing was checked."
        return Report(
            models.name_of(model), sizes, SizeSet(), SizeSet(), undecided, transformed=transformed, scope=scope
        )


def _batch_size(loop: Loop) -> int | None:
    return getattr(getattr(loop.batches, "batch_sampler", None), "batch_size", None)


def _refuse_compiled(model: nn.Module) -> None:
    for path in models.roots_of(model):
        root = model.get_submodule(path) if path else model
        if private.is_scripted(root) or private.uncompiled(root) is not root:
            raise UsageTypeError("the model is already compiled: transform the eager model, or use fxguard.compile")


def _with_missed_features(report: Report) -> Report:
    return replace(report, notes=(*report.notes, *support.notes()))
