"""Leaks that only large batches have. The oracle is the same layer on the whole batch."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import fxguard
from support import Net, clean

PIECE, LARGEST = 8, 30
X = torch.randn(4, 4)


def joined_in_turn(m, x):
    padded = F.pad(x, (0, 0, 0, -len(x) % PIECE))
    return torch.stack([m.fc(piece) for piece in padded.split(PIECE)], 1).flatten(0, 1)[: len(x)]


def tail_left_zero(m, x):
    out = x.new_zeros(len(x), 4)
    for start in range(0, max(len(x) - PIECE + 1, 1), PIECE):
        out[start : start + PIECE] = m.fc(x[start : start + PIECE])
    return out


def softmax_in_pieces(m, x):
    return torch.cat([m.fc(piece).softmax(0) for piece in x.split(PIECE)]) if len(x) > PIECE else m.fc(x)


@pytest.mark.many_cases
@pytest.mark.parametrize("body", [joined_in_turn, tail_left_zero, softmax_in_pieces])
def test_the_sizes_are_those_at_which_the_output_is_wrong(body):
    model = Net(body)
    batches = [torch.randn(size, 4) for size in range(1, LARGEST + 1)]
    wrong = [len(x) for x in batches if not torch.allclose(model(x), model.fc(x), atol=1e-5)]
    report = fxguard.check(model, X, batch=LARGEST, device="cpu")
    assert wrong and list(report.failing) == wrong
    assert [finding.code for finding in report.findings if finding.severity == "error"] == ["FXG308"]


def test_one_named_size_is_enough():
    assert list(fxguard.check(Net(joined_in_turn), X, batch=[13], device="cpu").failing) == [13]


@pytest.mark.many_cases
@pytest.mark.parametrize(
    "for_a_piece",
    [
        lambda z: z,
        lambda z: z - z.mean(0),
        lambda z: (z @ z.T).softmax(1) @ z,
        lambda z: z + torch.randn_like(z),
        lambda z: z + float(np.random.rand()),
        lambda z: F.dropout(z, 0.5),
    ],
)
def test_pieces_that_are_joined_rightly_may_mix_on_purpose(for_a_piece):
    clean(Net(lambda m, x: torch.cat([for_a_piece(m.fc(piece)) for piece in x.split(PIECE)])), X)
