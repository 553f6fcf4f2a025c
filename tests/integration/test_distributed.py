from pathlib import Path

import pytest

from two_ranks import run_two_ranks

HERE = Path(__file__).parent


def test_two_ranks_stay_in_step_under_ddp_and_fsdp2(tmp_path):
    run_two_ranks(HERE / "ranks.py", lambda rank: [rank, tmp_path / "store"], tmp_path)


@pytest.mark.libraries
@pytest.mark.parametrize("library", ["lightning", "transformers"])
def test_two_guarded_ranks_stop_together_and_get_the_same_repairs(library, tmp_path):
    pytest.importorskip(library)
    run_two_ranks(HERE / "guarded_ranks.py", lambda rank: [library], tmp_path)
