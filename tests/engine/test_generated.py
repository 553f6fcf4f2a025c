import pytest

from fuzz.judge import judge_repairs, judge_sizes


@pytest.mark.parametrize("seed", range(20))
def test_a_random_model_is_repaired_to_what_it_means(seed):
    judge_repairs(seed)


@pytest.mark.parametrize("seed", range(14))
def test_a_random_model_is_judged_as_running_every_size_would(seed):
    verdict = judge_sizes(seed)
    assert verdict.grade == "exact", str(verdict)
    assert len(verdict.report.ran) < 75
