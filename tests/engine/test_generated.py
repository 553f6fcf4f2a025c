import pytest

from fuzz.judge import judge_repairs, judge_sizes
from fxguard.sweep import by_guards

FAILS_ON_VALUES = 124  # a seed whose probabilities pass 1 in large batches


@pytest.mark.parametrize("seed", range(20))
def test_a_random_model_is_repaired_to_what_it_means(seed):
    judge_repairs(seed)


@pytest.mark.parametrize("seed", range(14))
def test_a_random_model_is_judged_as_running_every_size_would(seed):
    verdict = judge_sizes(seed)
    assert verdict.grade == "exact", str(verdict)
    assert len(verdict.report.ran) < 75


def test_the_fuzzer_fails_an_engine_that_trusts_shapes_alone(monkeypatch):
    assert judge_sizes(FAILS_ON_VALUES).grade == "exact"
    monkeypatch.setattr(by_guards, "examine_values", lambda ledger, symbolic: [])
    assert judge_sizes(FAILS_ON_VALUES).grade == "wrong"
