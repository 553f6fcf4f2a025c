import pytest
from generator import judge


@pytest.mark.parametrize("seed", range(25))
def test_a_random_model_is_judged_as_running_every_size_would(seed):
    judge(seed)  # asserts the sizes, the repairs and their results
