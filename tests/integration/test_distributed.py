from pathlib import Path

import pytest

from two_ranks import run_two_ranks

HERE = Path(__file__).parent


@pytest.mark.slow
def test_two_ranks_stay_in_step_under_ddp_and_fsdp2(tmp_path):
    run_two_ranks(HERE / "ranks.py", lambda rank: [rank, tmp_path / "store"], tmp_path)


@pytest.mark.slow
def test_collectives_are_answered_as_the_ranks_would_or_leave_a_failure_undecided(tmp_path):
    run_two_ranks(HERE / "collectives.py", lambda rank: [rank, tmp_path / "store"], tmp_path)


@pytest.mark.libraries
@pytest.mark.parametrize("library", ["lightning", "transformers"])
def test_two_guarded_ranks_stop_together_and_get_the_same_repairs(library, tmp_path):
    pytest.importorskip(library)
    run_two_ranks(HERE / "guarded_ranks.py", lambda rank: [library], tmp_path)


def test_a_rank_that_fails_at_its_last_line_fails_the_job(tmp_path):
    script = tmp_path / "script.py"
    script.write_text("import sys\nassert sys.argv[1] == '0'\n", "utf-8")
    with pytest.raises(AssertionError, match=r"ended with \[0, 1\]"):
        run_two_ranks(script, lambda rank: [rank], tmp_path)


def test_an_abort_after_the_last_line_does_not_fail_the_job(tmp_path):
    script = tmp_path / "script.py"
    script.write_text("import atexit, os\natexit.register(os.abort)\n", "utf-8")
    run_two_ranks(script, lambda rank: [], tmp_path)
