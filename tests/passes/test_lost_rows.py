import pytest
import torch

import fxguard
from support import Net, clean, hold

X = torch.randn(4, 4)
ODD = range(1, 13, 2)


def pairs(m, x):
    z = m.fc(x)
    return sum((a * b).sum() for a, b in zip(z[::2], z[1::2], strict=False)) + m.fc.bias.sum()


FAULTS = {
    "a slice": (range(9, 13), lambda m, x: m.fc(x)[:8]),
    "a slice, after a ranking of features": (range(9, 13), lambda m, x: m.fc(x).topk(2).values[:8].tanh()),
    "a fixed number of pieces": (range(9, 13), lambda m, x: torch.cat([m.fc(piece) for piece in x.split(4)[:2]])),
    "in a model that reads its data": (range(9, 13), lambda m, x: m.fc(x)[:8] if x.isfinite().all() else x),
    "before the data is read": (range(9, 13), lambda m, x: m.fc(x)[:8] * x.abs().max().item()),
    "after a selection": (range(9, 13), lambda m, x: (x[x > 0].sum() + m.fc(x))[:8]),
    "a zip of halves": (ODD, pairs),
    "a view into halves": (ODD, lambda m, x: m.fc(x).view(2, -1).prod(0).sum()),
}


@pytest.mark.parametrize("name", FAULTS)
def test_lost_rows_are_reported_at_exactly_their_sizes(name):
    failing, body = FAULTS[name]
    _, report = hold(Net(body), X, "FXG309", failing, repaired=False)
    assert {finding.location.file for finding in report.findings} == {__file__}


def test_a_list_needs_an_item_for_each_sample():
    model = Net(lambda m, x: [m.fc(row) for row, _ in zip(x, range(6), strict=False)])
    hold(model, X, "FXG309", range(7, 13), repaired=False)


def test_they_are_found_at_sizes_that_are_never_run():
    report = fxguard.check(Net(lambda m, x: m.fc(x)[:5000]), X, batch=100_000, device="cpu")
    assert report.failing == fxguard.SizeSet(range(5001, 100_001))


@pytest.mark.parametrize(
    "body",
    [
        lambda m, x: m.fc(x)[x[:, 0] > 0],
        lambda m, x: m.fc(x)[m.fc(x)[:, 0].argsort()[:8]],
        lambda m, x: m.fc(x).topk(min(8, len(x)), dim=0).values,
        lambda m, x: m.fc(x).mean(0),
        lambda m, x: m.fc(x).repeat_interleave(3, 0),
        lambda m, x: m.fc(x)[1:] - m.fc(x)[:-1],
        lambda m, x: torch.stack([m.fc(row) for row in x]),
    ],
)
def test_rows_that_are_chosen_or_all_there_are_not_reported(body):
    clean(Net(body), X)


def halves_and_whole(m, x):
    z, half = m.fc(x), len(x) // 2
    return (z[:half] * z[half : 2 * half]).sum() + z.sum()


@pytest.mark.parametrize(
    ("code", "body"), [("FXG309", lambda m, x: (m.fc(x), m.fc(x)[:8])), ("FXG303", halves_and_whole)]
)
def test_rows_that_still_have_another_use_are_a_warning(code, body):
    report = fxguard.check(Net(body), X, batch=12, device="cpu")
    assert report.ok and [(f.code, f.severity) for f in report.findings] == [(code, "warning")]


def test_rows_that_a_selection_counts_are_a_warning():
    x = torch.arange(8.0)[:, None].repeat(1, 4)
    report = fxguard.check(Net(lambda m, x: m.fc(x)[: len(x[:, 0].unique())]), x, batch=12, device="cpu")
    assert report.ok and [(f.code, f.severity) for f in report.findings] == [("FXG309", "warning")]


def test_padding_that_stays_in_the_output_gets_advice_of_its_own():
    def padded(m, x):
        return m.fc(torch.cat([x, x.new_zeros(-len(x) % 4, 4)]))

    (finding,) = fxguard.check(Net(padded), X, batch=12, device="cpu").findings
    assert finding.code == "FXG309" and "cut the padding off" in finding.suggestion
    assert "write" not in finding.suggestion  # cut where it is made, the padding would never reach the layer


def test_an_output_that_comes_from_one_sample_is_a_warning():
    sequences = torch.randn(4, 5, 4)
    (finding,) = fxguard.check(Net(lambda m, x: m.fc(x.tanh()[-1])), sequences, batch=12, device="cpu").findings
    assert (finding.code, finding.severity, list(finding.sizes)) == ("FXG309", "warning", list(range(2, 13)))
    clean(Net(lambda m, x: m.fc(x.tanh()[:, -1])), sequences)
    clean(Net(lambda m, x: (m.fc(x).mean(), x.tanh()[0])), sequences)


@pytest.mark.parametrize("group", [2, 7, 32])
def test_rows_past_the_last_whole_group_are_lost_though_no_size_that_runs_has_whole_groups(use_policy, group):
    use_policy(spot_cost=0, largest_size_cost=0)
    model = Net(lambda m, x: x + m.fc(x)[: len(x) // group * group].sum(0))
    report = fxguard.check(model, torch.randn(3, 4), batch=99, mode="eval")
    assert list(report.failing) == [size for size in range(1, 100) if size % group]
