"""cd tests && python -m fuzz_scripts COUNT [FIRST_SEED]"""

import os
import sys
import tempfile
from collections import Counter

from .judge import judge


def main(count, first=0):
    tally = Counter()
    for seed in range(first, first + count):
        with tempfile.TemporaryDirectory() as folder:
            os.chdir(folder)
            verdict = judge(seed)
            os.chdir(tempfile.gettempdir())
        tally.update(["agree" if verdict.agrees else "differ"] + ["fail for real"] * (verdict.real is not None))
        tally["steps replayed"] += verdict.steps_replayed
        if not verdict.agrees:
            print(f"SEED {seed} {verdict}", flush=True)
    print(f"{count} scripts: {dict(sorted(tally.items()))}")
    return bool(tally["differ"])


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
