"""Hold fxguard's answer for one seed against the oracle's."""

import copy
from dataclasses import dataclass
from unittest import mock

import fxguard
from fxguard import SizeSet
from fxguard.core.policy import Policy
from fxguard.engine.engine import Engine
from support import same, step

from .blocks import AcrossSamples
from .drawn import Drawn
from .models import blocks, candidates, inputs, mended, mixing
from .oracle import example_size, shares, wrong_sizes

FEW, MANY = range(1, 13), range(1, 301)
#: It runs no size that it can do without, so that proofs and patterns must speak for most.
FRUGAL = Policy(spot_cost=0, largest_size_cost=0, every_size_cost=0, kernel_every_size_cost=0, probe_cost=0)
#: These judge what the author meant. A drawn call means nothing, so the oracle cannot say that they are wrong there.
ABOUT_INTENT = {"FXG204", "FXG301", "FXG303", "FXG304", "FXG305", "FXG309"}


@dataclass
class Verdict:
    """Each set holds requested sizes."""

    wrong: SizeSet  # by the oracle
    report: fxguard.Report
    story: str

    @property
    def missed(self):
        return self.wrong - self.report.failing - self.report.undecided

    @property
    def alarms(self):
        unexplained = self.report.failing - self.wrong
        for finding in self.report.findings:
            if finding.code in ABOUT_INTENT and finding.module_type == Drawn.__name__:
                unexplained -= finding.sizes
        return unexplained

    @property
    def grade(self):
        """An inference may be wrong, since the report marks it as one. A run or a proof may not."""
        if self.missed and not self.alarms and admits_a_leak_unchecked(self.report, self.story):
            return "undecided in part"
        if (self.missed | self.alarms) - self.report.inferred:
            return "wrong"
        if self.missed or self.alarms:
            return "called safe by inference" if self.report.ok else "wrong at inferred sizes"
        return "undecided in part" if self.report.undecided else "exact"

    def __str__(self):
        return f"{self.grade}: missed {self.missed}, alarms {self.alarms}, truth {self.wrong}\n{self.story}"


def admits_a_leak_unchecked(report, story):
    return AcrossSamples.__name__ in story and "whether samples leak" in report.scope


def build(seed, drawn_share):
    for model, rng in candidates(seed, drawn_share):
        if size := example_size(model, FEW):
            return model, size, rng
    raise AssertionError


def story(seed, model, size, report):
    parts = [f"{type(block).__name__}({block.extra_repr() or block.n})" for block in blocks(model)]
    return f"seed {seed}, example {size}, {', '.join(parts)}\n{report}"


def judge_sizes(seed):
    """`check`, over many sizes, in both modes, and on up to four replicas."""
    model, size, rng = build(seed, drawn_share=0.55)
    replicas = rng.choice([1, 1, 2, 3, 4])
    with mock.patch.object(Engine, "policy", FRUGAL):
        report = fxguard.check(model, inputs(size), batch=MANY, replicas=replicas, device="cpu")
    local = sorted({rows for batch in MANY for rows in shares(batch, replicas)})
    wrong = set()
    for mode, training in (("train", True), ("eval", False)):
        in_mode = wrong_sizes(model, training, local, size)
        if mode in report.modes or in_mode != set(local):  # a mode may be left out only if it never works
            wrong |= in_mode
    wrong = SizeSet(batch for batch in MANY if wrong & shares(batch, replicas))
    return Verdict(wrong, report, story(seed, model, size, report))


def judge_mixing(seed):
    """`check`, on a model that may mix its samples. A sort is wrong only for some data, so more is tried."""
    model = mixing(seed)
    size, mode = example_size(model, FEW), "train" if model.training else "eval"
    report = fxguard.check(model, inputs(size), batch=FEW, mode=mode, device="cpu")
    wrong = set().union(*(wrong_sizes(model, model.training, FEW, example) for example in FEW[2:]))
    return Verdict(SizeSet(wrong), report, story(seed, model, size, report))


def judge_repairs(seed):
    """Raises AssertionError unless `transform` repairs what can be repaired, and rightly. Returns the report."""
    model, size, _ = build(seed, drawn_share=0)
    mode = "train" if model.training else "eval"
    patched, report = fxguard.transform(model, inputs(size), batch=FEW, mode=mode, device="cpu")
    wrong = wrong_sizes(model, model.training, FEW, size)
    left = wrong_sizes(mended(model, lambda block: block.repairable), model.training, FEW, size)
    told = story(seed, model, size, report)
    if admits_a_leak_unchecked(report, told):
        model = mended(model, lambda block: isinstance(block, AcrossSamples))
        assert set(report.failing) >= wrong_sizes(model, model.training, FEW, size), told
        return report
    assert set(report.failing) == wrong, f"should fail at {sorted(wrong)}: {told}"
    assert set(report.remaining) == left, f"should remain at {sorted(left)}: {told}"
    assert report.parity_holds and not report.undecided, told
    for size in set(FEW) - left:
        same(step(copy.deepcopy(patched), inputs(size))[:2], step(mended(model), inputs(size))[:2])
    return report
