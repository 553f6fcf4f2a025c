"""A Triton kernel in the model's own file. None is launched, so no GPU is needed."""

from queue import SimpleQueue

import pytest
import torch
from torch.utils.data import DataLoader

import fxguard
from support import Net, drained

triton = pytest.importorskip("triton")
tl = pytest.importorskip("triton.language")
UNRELATED = iter(DataLoader(range(4)))  # a kernel holds all the globals of its file


@triton.autotune([triton.Config({"BLOCK": 16}), triton.Config({"BLOCK": 32})], key=[])
@triton.jit
def clear(pointer, BLOCK: tl.constexpr):
    tl.store(pointer + tl.arange(0, BLOCK), 0)


def test_a_kernel_keeps_its_tuning_and_brings_nothing_else_of_its_file():
    tunings = SimpleQueue()

    def body(m, x):
        if () not in clear.cache:  # what a launch does, short of the GPU
            tunings.put(None)
            clear.cache[()] = clear.configs[0]
        return m.fc(x)

    report = fxguard.check(Net(body), torch.randn(4, 4), step=lambda model, x: model(x).sum(), batch=8, device="cpu")
    assert report.ok and len(drained(tunings)) == 1
