import pytest
import torch
import torch.nn.functional as F

import fxguard
from support import Net, clean, codes, hold, same

X, MIXED, FULL = torch.randn(4, 4), torch.tensor([1, 0, 1, 0]), torch.ones(4, dtype=torch.long)
EVERY = range(1, 13)


def masked_mean(m, x, k):
    return (m.fc(x)[:, 0] * k).sum() / k.sum().clamp(min=1)


def picked_sum(m, x, k):
    return (m.fc(x) * k[:, None]).sum()


def stabilised(m, x, k):
    y = m.fc(x[k == 1])
    return (y - y.max()).exp().sum()


CASES = {
    "view": (lambda m, x, k: m.fc(x[k == 1].view(int(k.sum()), -1)).sum(), picked_sum),
    "flat view": (lambda m, x, k: m.fc(x.masked_select(k[:, None] == 1).reshape((int(k.sum()), -1))).sum(), picked_sum),
    "mean": (lambda m, x, k: torch.mean(m.fc(x)[k == 1, 0]), masked_mean),
    "sum over count": (lambda m, x, k: (m.fc(x)[:, 0] * k).sum() / k.sum(), masked_mean),
    "sum over len": (lambda m, x, k: m.fc(x)[k == 1, 0].sum() / len(x[k == 1]), masked_mean),
    "loss": (lambda m, x, k: F.mse_loss(m.fc(x[k == 1]), x[k == 1]), None),
    "ignored targets": (lambda m, x, k: F.cross_entropy(m.fc(x), k - 1, ignore_index=-1), None),
    "max": (stabilised, None),
}


@pytest.mark.parametrize("name", CASES)
def test_a_fault_that_the_examples_rows_show_fails_at_every_size(name):
    body, right = CASES[name]
    patched, _ = hold(Net(body), (X, MIXED), "FXG202", EVERY, right=right)
    assert patched(X, MIXED * 0) == 0


@pytest.mark.parametrize("name", ["mean", "loss", "max"])
def test_a_fault_that_only_forcing_shows_is_a_repaired_warning(name):
    patched, report = hold(Net(CASES[name][0]), (X, FULL), "FXG202", [])
    assert report.findings[0].severity == "warning" and patched(X, FULL * 0) == 0


def test_a_maximum_or_a_mean_that_serves_as_a_feature_is_only_reported():
    hold(Net(lambda m, x, k: x * m.fc(x[k == 1]).mean()), (X, MIXED), "FXG202", EVERY, repaired=False)
    hold(Net(lambda m, x, k: m.fc(x[k == 1]).max(0).values), (X, MIXED), "FXG202", EVERY, repaired=False)


@pytest.mark.parametrize("k", [MIXED, FULL])
@pytest.mark.parametrize(
    "body",
    [
        lambda m, x, k: m.fc(x[k == 1]).mean() if (k == 1).any() else x.sum(),
        lambda m, x, k: m.fc(x[k > 0]).mean() if k.sum() > 0 else x.sum(),
        lambda m, x, k: sum(m.fc(x[k == c]).mean() for c in k.unique()),
        lambda m, x, k: m.fc(x[k == k.max()]).mean(),
        lambda m, x, k: m.fc(x[k == 1]).sum(),
        lambda m, x, k: m.fc(x.index_select(0, k.nonzero().squeeze())).sum(),
    ],
)
def test_code_that_guards_gets_no_finding(body, k):
    clean(Net(body), (X, k), batch=6)


def scatter_back(m, x, k):
    index = k.nonzero().squeeze()
    return x.index_add(0, index, m.fc(x[index])) if len(index) else x


def test_one_hit_keeps_a_1d_index():
    hold(Net(scatter_back), (X, MIXED), "FXG203", EVERY, right=lambda m, x, k: x + m.fc(x) * k[:, None])


def test_one_hit_is_found_by_forcing_too():
    model = Net(scatter_back)
    patched, report = fxguard.transform(model, (X, FULL), batch=range(2, 6))
    assert codes(report) == ["FXG203"] and not report.failing and report.findings[0].fixed
    same(patched(X, torch.tensor([0, 0, 1, 0]))[2], X[2] + model.fc(X[2]))
