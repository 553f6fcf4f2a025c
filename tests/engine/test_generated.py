import pytest
from generator import judge, judge_widely

from fxguard.core.policy import Policy
from fxguard.diagnose import job


@pytest.mark.parametrize("seed", range(25))
def test_a_random_model_is_judged_as_running_every_size_would(seed):
    judge(seed)  # asserts the sizes, the repairs and their results


@pytest.mark.parametrize("seed", range(10, 22))
def test_also_where_few_of_many_sizes_may_run(seed, monkeypatch):
    frugal = Policy(spot_cost=0, largest_size_cost=0, every_size_cost=0, kernel_every_size_cost=0, probe_cost=0)
    monkeypatch.setattr(job, "POLICY", frugal)
    assert len(judge_widely(seed, range(1, 301)).ran) < 75
