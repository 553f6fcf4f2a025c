import pickle

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from fxguard import Epoch, SizeSet
from fxguard.batches import Batches, parse
from fxguard.core.clock import Clock
from fxguard.core.policy import Policy
from fxguard.inputs.loader.data import sizes_of
from fxguard.isolate.sandbox import isolated

sets = st.sets(st.integers(1, 300))
seeded = settings(derandomize=True, max_examples=60, deadline=None, database=None)


@seeded
@given(sets, sets)
def test_it_behaves_as_a_set(a, b):
    x, y = SizeSet(a), SizeSet(b)
    assert (list(x | y), list(x & y), list(x - y)) == (sorted(a | b), sorted(a & b), sorted(a - b))
    assert len(x) == len(a) and x == a and [n for n in range(-1, 302) if n in x] == sorted(a)
    assert SizeSet.from_json(x.to_json()) == x


@pytest.mark.parametrize(
    ("sizes", "text"),
    [
        ([], "none"),
        ([1], "1"),
        (range(13, 70, 4), "13, 17, … 69 (every 4th)"),
        ([n for n in range(65, 257) if n % 64], "above 64 unless a multiple of 64"),
        ([1, 2, 3, 4, 5, 7, 10, 13], "1 to 5, 7, 10, 13"),
    ],
)
def test_it_prints_as_a_person_would_say_it(sizes, text):
    assert str(SizeSet(sizes)) == text


@pytest.mark.parametrize("keep", [lambda n: n % 64 > 0, lambda n: n % 7 < 3, lambda n: n != 8])
def test_a_million_sizes_stay_compact(keep):
    values = np.arange(1, 1_000_001)
    sizes = SizeSet(values[keep(values)])
    assert len(str(sizes)) < 200 and len(pickle.dumps(sizes)) < 400
    assert pickle.loads(pickle.dumps(sizes)) == sizes


@pytest.mark.parametrize("replicas", [2, 3, 4, 8])
def test_replicas_get_data_parallels_chunks(replicas):
    batches = Batches(SizeSet(range(1, 70)), replicas)
    chunks = {n: [len(c) for c in torch.empty(n).chunk(replicas)] for n in range(1, 70)}
    for local in (1, 2, 5):
        assert list(batches.containing(SizeSet([local]))) == [n for n in chunks if local in chunks[n]]


@pytest.mark.parametrize("drop_last", [False, True])
@pytest.mark.parametrize("ranks", [1, 3])
def test_an_epoch_has_the_loaders_sizes(drop_last, ranks):
    data = torch.arange(103)
    sampler = torch.utils.data.DistributedSampler(data, ranks, 0)
    loader = torch.utils.data.DataLoader(data, 10, sampler=sampler, drop_last=drop_last)
    with isolated():
        sizes = sizes_of(loader, Policy(), Clock(60)).sizes
    assert sizes == parse(Epoch(103, 10, drop_last, ranks))[0] == {len(batch) for batch in loader}
