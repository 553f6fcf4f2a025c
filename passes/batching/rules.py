from __future__ import annotations

from collections.abc import Iterable, Iterator

from fxguard.rules import Evidence, Fault, Rule, Site, SizeSet, Study


class MiscountedEvaluation(Rule):
    """Evaluation drops samples, repeats them across ranks, or has no batch at all.

    `drop_last=True` leaves the last samples out of the score, and all of them if there are fewer than a batch. A
    `DistributedSampler` pads the data set with repeats, or with its own `drop_last` cuts it short.

    No batch is an error. The others are warnings, from 0.5% of the samples. A dry run allows for a second pass over the
    rest, and for code that cuts the repeats. `check` looks only at a loader that it checks in eval mode alone.

    Not repaired, since a score would change that may already have been published.
    """

    code = "FXG501"
    name = "evaluation"

    def find(self, study: Study) -> Iterator[Fault]:
        coverage = study.loader.coverage
        if coverage and coverage.matters and not any(mode.training for mode in study.modes):
            yield Fault(
                Site("", None),
                study.loader.line or study.location(),
                study.batches.requested,
                coverage.message,
                suggestion=coverage.suggestion,
                warning=coverage.given > 0,
                evidence=Evidence.REPRODUCED,
                whole_batch=True,
            )


class CollatedRows(Rule):
    """A collate function gives another number of rows than it has samples, at some sizes only.

    A bare `squeeze()` turns the features of one sample into rows, and code that pairs samples loses the last of an odd
    batch. What counts is a field with the same number of rows for each sample in most batches, and not in those of some
    size. It is a warning.

    Not repaired.
    """

    code = "FXG502"
    name = "collated-rows"

    def find(self, study: Study) -> Iterator[Fault]:
        for odd in study.loader.odd_batches[:1]:
            yield Fault(
                Site("", None),
                study.loader.collate or study.location(),
                SizeSet(each.samples for each in study.loader.odd_batches),
                odd.message,
                suggestion=odd.suggestion,
                warning=True,
                evidence=Evidence.REPRODUCED,
                whole_batch=True,
            )


class _OfAScript(Rule):
    """Only a dry run can see its faults, and `script/batching/` looks for them."""

    def find(self, study: Study) -> Iterable[Fault]:
        return ()


class BatchedFigure(_OfAScript):
    """A reported figure changes when the same samples are cut into other batches.

    The usual causes are a mean of batch means, a ratio that is taken for each batch, padding that reaches a sample's
    result, and BatchNorm left in training mode. A dry run evaluates again with the same weights, samples, order and
    number of batches, but other cuts, and compares what the script prints or logs after the pass. A change of 1% or
    more is a warning. A figure that varies by itself, as a time does, is left out. A loop whose sum is divided by the
    data set's length also runs on half as many batches.

    Not repaired.
    """

    code = "FXG503"
    name = "batched-figure"


class UnevenAccumulation(_OfAScript):
    """Gradient accumulation weighs tokens or samples unequally, or leaves an epoch's last micro-batches out.

    A mean over each micro-batch gives all of them one weight, however many tokens or samples each holds. A dry run
    measures the weight of each item in an update, and warns if 2% of all weight is misplaced. A test such as
    `(i + 1) % steps == 0` makes no update for the last micro-batches of an epoch. That is a warning from 1% of them.

    Not repaired.
    """

    code = "FXG504"
    name = "accumulation"
