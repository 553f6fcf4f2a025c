"""The batches that fxguard makes must not fail a model that real batches would not."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence

import fxguard
from support import Net, clean, fails

X = torch.randn(4, 4)
SEQUENCES = torch.randn(4, 6, 4)


def packed(m, x, lengths):
    return m.gru(pack_padded_sequence(x, lengths, batch_first=True))[1][0]


def from_padding(m, tokens):
    return packed(m, m.embed(tokens), (tokens != 0).sum(1))


@pytest.mark.parametrize(
    ("body", "example"),
    [
        (packed, (SEQUENCES, torch.tensor([6, 4, 3, 1]))),
        (packed, (SEQUENCES, [6, 4, 3, 1])),
        (from_padding, torch.tensor([[3, 1, 2], [4, 4, 0], [5, 0, 0]])),
    ],
)
def test_sorted_lengths_stay_sorted(body, example):
    clean(Net(body, gru=nn.GRU(4, 4), embed=nn.Embedding(6, 4)), example, batch=40)


def distances(m, tokens):
    z = m.embed(tokens).mean(1)
    return ((z[:, None] - z).square().sum(-1) + torch.eye(len(z))).sqrt().mean()


def test_rows_that_fxguard_repeats_do_not_fail_a_distance():
    model, tokens = Net(distances, embed=nn.Embedding(50, 4)), torch.arange(12).view(4, 3)
    assert fails(model, (tokens.repeat(2, 1),))
    clean(model, tokens, batch=40)


def test_a_distance_that_fails_for_any_rows_is_still_found():
    model = Net(lambda m, x: (m.fc(x)[:, None] - m.fc(x)).square().sum(-1).sqrt().mean())
    assert fxguard.check(model, X, batch=12, mode="train", device="cpu").failing == fxguard.SizeSet(range(1, 13))


def test_a_model_that_refuses_repeated_rows_is_undecided_and_not_failed():
    def body(m, x, ids):
        if len(ids.unique()) < len(ids):
            raise ValueError("ids must be distinct")
        return m.fc(x)

    report = fxguard.check(Net(body), (X, torch.tensor([7, 2, 9, 4])), batch=12, device="cpu")
    assert not report.failing and list(report.undecided) == list(range(5, 13))
    assert "refuses repeated rows" in report.undecided.reason
    clean(Net(body), lambda size: (torch.randn(size, 4), torch.randperm(size)))


def test_a_fault_that_depends_on_the_data_names_rows_that_show_it():
    model = Net(lambda m, x, label: F.cross_entropy(m.fc(x), label, ignore_index=3))
    example = X, torch.tensor([0, 1, 3, 2])
    report = fxguard.check(model, example, batch=12, mode="train", device="cpu")
    (finding,) = report.findings
    assert set(finding.rows) == {2} and fails(model, tuple(t[list(finding.rows)] for t in example))
    assert "depends on the data" in str(report) and fxguard.Report.from_json(report.to_json()) == report


def test_a_fault_of_the_size_alone_names_no_rows():
    report = fxguard.check(Net(lambda m, x: m.fc(x).std(0)), X, batch=12, device="cpu")
    assert report.findings[0].rows == () and "depends on the data" not in str(report)


def test_rows_that_lie_close_together_do_not_make_a_kernel_matrix_singular():
    def body(m, x):
        z = m.wide(x)
        return torch.linalg.cholesky(torch.exp(-(z[:, None] - z).square().sum(-1))).diagonal().log().sum()

    torch.manual_seed(0)
    model = Net(body, wide=nn.Linear(8, 8))
    assert model(torch.randn(128, 8)).isfinite()
    clean(model, torch.randn(4, 8), batch=[128])
