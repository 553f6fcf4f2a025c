"""A slice of `make fuzz-scripts`."""

import pytest

from fuzz_scripts.judge import judge


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(12))
def test_a_dry_run_meets_the_real_runs_first_failure(seed):
    verdict = judge(seed)
    assert verdict.agrees, verdict
