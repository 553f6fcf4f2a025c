import random

import pytest
import torch
import torch.nn.functional as F

from fuzz import judge, lengths
from fuzz.blocks import Block
from fuzz.judge import judge_mixing, judge_repairs, judge_sizes
from fuzz.lengths import judge_grid
from fuzz.models import Chain
from fxguard.record import shape_rules
from fxguard.sweep.strategies import shapes


class Shares(Block):
    """Its probabilities pass 1 in large batches. No seed stands for it, since each torch draws other functions."""

    def written(self, x, kind):
        share = torch.ones_like(x).sum(0) / 16.5
        return self.fc(x) + F.binary_cross_entropy(share, share)


@pytest.mark.many_cases
@pytest.mark.parametrize("seed", range(20))
def test_a_random_model_is_repaired_to_what_it_means(seed):
    judge_repairs(seed)


@pytest.mark.many_cases
@pytest.mark.parametrize("seed", range(14))
def test_a_random_model_is_judged_as_running_every_size_would(seed):
    verdict = judge_sizes(seed)
    assert verdict.grade == "exact", str(verdict)
    assert len(verdict.report.ran) < 75


@pytest.mark.many_cases
@pytest.mark.parametrize("seed", range(8))
def test_a_random_model_is_judged_over_two_axes_as_running_every_point_would(seed):
    verdict = judge_grid(seed)
    assert verdict.grade == "exact", str(verdict)


@pytest.mark.many_cases
@pytest.mark.parametrize("seed", range(8))
def test_each_kind_of_mixing_is_judged_as_running_every_size_would(seed):
    verdict = judge_mixing(seed)
    assert verdict.grade == "exact", str(verdict)


def test_the_fuzzer_fails_a_wrong_shape_rule(monkeypatch):
    model = torch.nn.Conv1d(6, 6, 5).double()
    monkeypatch.setattr(lengths, "build", lambda seed: (model, 24))
    assert judge_grid(0).grade == "exact"
    monkeypatch.setitem(shape_rules.RULES, "conv1d", lambda given: shape_rules.ResultShape(given.shape))
    assert judge_grid(0).grade == "wrong"


def test_the_fuzzer_fails_an_engine_that_trusts_shapes_alone(monkeypatch):
    def candidates(seed, drawn_share):
        torch.manual_seed(seed)
        rng = random.Random(seed)
        yield Chain([Shares(rng)]).double(), rng

    monkeypatch.setattr(judge, "candidates", candidates)
    verdict = judge_sizes(1)
    assert verdict.wrong and verdict.grade == "exact", str(verdict)
    monkeypatch.setattr(shapes, "examine_values", lambda runner, known, size_class: [])
    assert judge_sizes(1).grade == "wrong"
