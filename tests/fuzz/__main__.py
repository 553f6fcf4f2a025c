"""cd tests && python -m fuzz COUNT [FIRST_SEED]"""

import sys
import warnings
from collections import Counter

import torch

from .judge import judge_mixing, judge_repairs, judge_sizes
from .lengths import judge_grid

REPAIR_EVERY, GRID_EVERY, MIXING_EVERY = 5, 4, 3  # seeds

warnings.simplefilter("ignore")
torch.set_num_threads(1)
count, first = int(sys.argv[1]), int((sys.argv[2:] or [0])[0])
tally = Counter()
for seed in range(first, first + count):
    verdict = judge_sizes(seed)
    tally.update([verdict.grade] + ["with a fault"] * bool(verdict.wrong))
    tally["sizes really run"] += len(verdict.report.ran)
    if verdict.grade != "exact":
        print(f"SEED {seed} {verdict}\n", flush=True)
    for kind, every, judge in (("grids", GRID_EVERY, judge_grid), ("mixing", MIXING_EVERY, judge_mixing)):
        if seed % every == 0:
            verdict = judge(seed)
            tally[f"{kind} {verdict.grade}"] += 1
            if verdict.grade != "exact":
                print(f"SEED {seed} {kind} {verdict}\n", flush=True)
    if seed % REPAIR_EVERY == 0:
        try:
            judge_repairs(seed)
            tally["right repairs"] += 1
        except AssertionError as error:
            tally["wrong repairs"] += 1
            print(f"SEED {seed} wrong repair: {error}\n", flush=True)
print(f"{count} models: {dict(sorted(tally.items()))}")
sys.exit(bool(tally["wrong"] or tally["wrong repairs"] or tally["grids wrong"] or tally["mixing wrong"]))
