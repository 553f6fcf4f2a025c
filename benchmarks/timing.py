"""How the speed benchmarks take a time."""

import gc
import statistics
import time
from collections.abc import Callable

Work = Callable[[], object]
REPEATS = 3


def seconds(work: Work) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def medians(make_works: Callable[[], dict[str, Work]], repeats: int = REPEATS) -> dict[str, float]:
    """The works take turns, so that a slow minute falls on all alike. Each round gets new ones from `make_works`."""
    times: dict[str, list[float]] = {}
    for _ in range(repeats):
        for name, work in make_works().items():
            gc.collect()  # none pays for another's garbage
            times.setdefault(name, []).append(seconds(work))
    return {name: statistics.median(each) for name, each in times.items()}


def paired(first: Work, second: Work, repeats: int) -> float:
    """The median ratio of two short works."""
    return statistics.median(seconds(first) / seconds(second) for _ in range(repeats))
