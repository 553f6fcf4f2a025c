import pytest

from fxguard import SizeSet
from fxguard.core.clock import Clock
from fxguard.core.policy import Policy
from fxguard.sweep.pattern import UNKNOWN, Effort, Probe, find_pattern

SIZES = SizeSet(range(1, 20_001))
PATTERNS = {
    "none": lambda n: False,
    "one": lambda n: n == 1,
    "step 64": lambda n: n > 64 and n % 64 > 0,
    "step 10": lambda n: n > 10 and n % 10 > 0,
    "step 48": lambda n: n > 48 and n % 48 > 0,
    "limit": lambda n: n > 777,
    "floor": lambda n: n < 6,
    "ghost": lambda n: n == 1 or (n > 12 and n % 4 == 1),
    "odd": lambda n: n % 2 == 1,
    "fixed": lambda n: n != 8,
}


class Countdown(Clock):
    """Allows so many probes, however long they take."""

    def allows(self, cost):
        self.limit -= 1
        return self.limit >= 0


def run(fails, probes=1000):
    effort = Effort(largest=4097, shown_at=65, probe_cost=100, every_size_cost=10)
    return find_pattern(SIZES, lambda n: Probe("bad" if fails(n) else None, 1), effort, Policy(), Countdown(probes))


@pytest.mark.parametrize("name", PATTERNS)
def test_a_pattern_is_inferred_from_few_probes(name):
    pattern = run(PATTERNS[name])
    assert list(pattern.labelled("bad", SIZES)) == list(filter(PATTERNS[name], SIZES))
    assert not pattern.labelled(UNKNOWN, SIZES) and len(pattern.probes) < 150


@pytest.mark.parametrize("probes", [0, 10, 40])
def test_nothing_is_inferred_once_time_is_up(probes):
    pattern = run(PATTERNS["step 64"], probes)
    assert pattern.cut_short and len(pattern.probes) == probes
    assert pattern.labelled(UNKNOWN, SIZES) == SIZES - pattern.probes


def test_failures_with_no_pattern_stay_undecided():
    pattern = run(lambda n: hash((n, 7)) % 3 == 0)
    assert pattern.labelled(UNKNOWN, SIZES) == SIZES - pattern.probes
