import pytest

from fxguard import SizeSet
from fxguard.sweep.survey import UNKNOWN, Clock, Effort, survey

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


def run(fails, seconds=100.0):
    return survey(SIZES, lambda n: ("bad" if fails(n) else None, 0.1), Clock(seconds), Effort(4097, 65, 10.0, 1.0))


@pytest.mark.parametrize("name", PATTERNS)
def test_a_pattern_is_inferred_from_few_probes(name):
    pattern = run(PATTERNS[name])
    assert list(pattern.labelled("bad", SIZES)) == list(filter(PATTERNS[name], SIZES))
    assert not pattern.labelled(UNKNOWN, SIZES) and len(pattern.probes) < 150


def test_nothing_is_inferred_once_time_is_up():
    pattern = run(PATTERNS["step 64"], seconds=1.0)
    assert pattern.labelled(None, SIZES).last < 64 and 65 in pattern.labelled(UNKNOWN, SIZES)


def test_failures_with_no_pattern_stay_undecided():
    pattern = run(lambda n: hash((n, 7)) % 3 == 0)
    assert pattern.labelled(UNKNOWN, SIZES) == SIZES - pattern.probes
