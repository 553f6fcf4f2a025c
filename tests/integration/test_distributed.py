import os
import subprocess
import sys
from pathlib import Path


def test_two_ranks_stay_in_step_under_ddp_and_fsdp2(tmp_path):
    script = Path(__file__).with_name("ranks.py")
    env = {**os.environ, "OMP_NUM_THREADS": "1", **({"GLOO_SOCKET_IFNAME": "lo"} if sys.platform == "linux" else {})}
    ranks = [subprocess.Popen([sys.executable, script, str(rank), tmp_path / "store"], env=env) for rank in (0, 1)]
    try:
        assert [process.wait(400) for process in ranks] == [0, 0]
    finally:
        for process in ranks:
            process.kill()
