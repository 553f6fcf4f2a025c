import functools
import itertools

import pytest
import torch
import torch.nn.functional as F

import fxguard
from support import Net, clean, codes, hold, same, step

X, MIXED, FULL = torch.randn(4, 4), torch.tensor([1, 0, 1, 0]), torch.ones(4, dtype=torch.long)
EVERY = range(1, 13)


def masked_mean(m, x, k):
    return (m.fc(x)[:, 0] * k).sum() / k.sum().clamp(min=1)


def picked_sum(m, x, k):
    return (m.fc(x) * k[:, None]).sum()


def stabilised(m, x, k):
    y = m.fc(x[k == 1])
    return (y - y.max()).exp().sum()


def masked_squares(m, x, k):
    return ((m.fc(x) - x).square().mean(1) * k).sum() / k.sum().clamp(min=1)


def masked_entropy(m, x, k):
    return -(m.fc(x).log_softmax(1)[:, 0] * k).sum() / k.sum().clamp(min=1)


def masked_stabilised(m, x, k):
    y = m.fc(x)
    return ((y - y.masked_fill(k[:, None] == 0, -9).max()).exp() * k[:, None]).sum()


CASES = {
    "view": (lambda m, x, k: m.fc(x[k == 1].view(int(k.sum()), -1)).sum(), picked_sum),
    "flat view": (lambda m, x, k: m.fc(x.masked_select(k[:, None] == 1).reshape((int(k.sum()), -1))).sum(), picked_sum),
    "mean": (lambda m, x, k: torch.mean(m.fc(x)[k == 1, 0]), masked_mean),
    "sum over count": (lambda m, x, k: (m.fc(x)[:, 0] * k).sum() / k.sum(), masked_mean),
    "sum over len": (lambda m, x, k: m.fc(x)[k == 1, 0].sum() / len(x[k == 1]), masked_mean),
    "loss": (lambda m, x, k: F.mse_loss(m.fc(x[k == 1]), x[k == 1]), masked_squares),
    "ignored targets": (lambda m, x, k: F.cross_entropy(m.fc(x), k - 1, ignore_index=-1), masked_entropy),
    "max": (stabilised, masked_stabilised),
}


@pytest.mark.many_cases
@pytest.mark.parametrize("name", CASES)
def test_a_fault_that_the_examples_rows_show_fails_at_every_size(name):
    body, right = CASES[name]
    model = Net(body)
    patched, _ = hold(model, (X, MIXED), "FXG202", EVERY, right=right)
    same(step(patched, (X, MIXED * 0))[:2], step(model, (X, MIXED * 0), functools.partial(right, model))[:2])
    assert patched(X, MIXED * 0) == 0


@pytest.mark.parametrize("name", ["mean", "loss", "max"])
def test_a_fault_that_only_forcing_shows_is_a_repaired_warning(name):
    patched, report = hold(Net(CASES[name][0]), (X, FULL), "FXG202", [], right=CASES[name][1])
    assert report.findings[0].severity == "warning" and patched(X, FULL * 0) == 0


def test_a_maximum_or_a_mean_that_serves_as_a_feature_is_only_reported():
    hold(Net(lambda m, x, k: x * m.fc(x[k == 1]).mean()), (X, MIXED), "FXG202", EVERY, repaired=False)
    hold(Net(lambda m, x, k: m.fc(x[k == 1]).max(0).values), (X, MIXED), "FXG202", EVERY, repaired=False)


def by_slots(base, term):
    losses = base.new_zeros(2)
    losses[0] = term
    losses[0] *= 3
    losses[1] = base
    return losses.sum(), losses.detach()


def in_place(base, term):
    total = torch.zeros(1)
    total += term
    total += base
    return total


def running(m, base, term):
    m.level.mul_(0.9).add_(0.1 * term.detach())
    return base + term


def running_in_python(m, base, term):
    m.recent = 0.1 * term.item()
    return base + term


def keeps_the_total(m, total):
    m.cycle = []
    m.cycle.append(m.cycle)
    m.last = total.item()
    return total


def kept_and_returned(m, base, term):
    number = term.item()
    m.recent = 0.1 * number
    return base + term, number


def kept(m, base, term):
    m.total = 0 + term.detach()
    return base + term


# Each is given the model, another loss, and a mean over the selected rows.
TERMS = {
    "weighted": lambda m, base, term: base + 0.3 * term,
    "negated": lambda m, base, term: (2 * base - term) / 2,
    "a learnt weight": lambda m, base, term: base + term * m.fc.bias[0].exp(),
    "squared": lambda m, base, term: base + term.square().abs(),
    "stacked": lambda m, base, term: torch.stack([base, term]).sum(),
    "Python's sum": lambda m, base, term: sum([term, base]),
    "also logged": lambda m, base, term: {"loss": base + term, "part": term.detach(), "number": term.item()},
    "clamped": lambda m, base, term: base + term.clamp(max=10),
    "the total is kept": lambda m, base, term: keeps_the_total(m, base + term),
    "among named losses": lambda m, base, term: {"loss_a": base, "loss_b": term},
    "in slots": lambda m, base, term: by_slots(base, term),
    "in place": lambda m, base, term: in_place(base, term),
}
NOT_TERMS = {
    "under a log": lambda m, base, term: base - (term.abs() + 1e-8).log(),
    "from one": lambda m, base, term: base + (1 - term),
    "from one, later": lambda m, base, term: 1 - torch.stack([base, term]).mean(),
    "from a sum with one": lambda m, base, term: base + 1 - term,
    "a gap": lambda m, base, term: term - base,
    "a variance": lambda m, base, term: 2 * base - term**2,
    "a measurement beside the loss": lambda m, base, term: {"loss": base, "iou": term},
    "kept and returned": kept_and_returned,
    "from ones": lambda m, base, term: torch.ones_like(term) - term,
    "a distance": lambda m, base, term: (base - term).square(),
    "a factor": lambda m, base, term: base * term,
    "a divisor": lambda m, base, term: base / (term + base),
    "a sigmoid": lambda m, base, term: base + term.sigmoid(),
    "a feature": lambda m, base, term: m.fc.bias + term,
    "a feature too": lambda m, base, term: (base + term, (m.fc.bias + term).detach()),
    "a feature in eval": lambda m, base, term: base + term if m.training else m.fc.bias + term,
    "a vector of features": lambda m, base, term: torch.stack([base, term]),
    "only logged": lambda m, base, term: (base, term.detach()),
    "a running statistic": running,
    "a running statistic in Python": running_in_python,
    "kept": kept,
}
MEANS = {
    "mean": lambda y, k: y[k == 1].mean(),
    "ratio": lambda y, k: (y[:, 0] * k).sum() / k.sum(),
    "loss": lambda y, k: F.cross_entropy(y, k - 1, ignore_index=-1),
}


def using(use, mean):
    model = Net(lambda m, x, k: use(m, m.fc(x).square().mean(), mean(m.fc(x), k)))
    model.register_buffer("level", torch.ones(()))
    return model


@pytest.mark.many_cases
@pytest.mark.parametrize(("use", "mean"), list(zip(TERMS, itertools.cycle(MEANS))))
def test_a_term_of_a_loss_drops_out(use, mean):
    patched, report = fxguard.transform(using(TERMS[use], MEANS[mean]), (X, MIXED), batch=4)
    assert report.ok and report.failing and codes(report) == ["FXG202"], report
    base = patched.fc(X).square().mean()
    same(patched(X, MIXED * 0), TERMS[use](patched, base, torch.zeros(())))


@pytest.mark.many_cases
@pytest.mark.parametrize("mean", MEANS)
@pytest.mark.parametrize("use", NOT_TERMS)
def test_where_zero_is_not_neutral_it_is_only_reported(use, mean):
    _, report = fxguard.transform(using(NOT_TERMS[use], MEANS[mean]), (X, MIXED), batch=4)
    assert codes(report) == ["FXG202"] and not any(f.fixed or f.repair for f in report.findings), report
    assert report.remaining == report.checked


@pytest.mark.parametrize(
    "measure", [lambda y, k: (y.argmax(1) == 0)[k == 1].float().mean(), torch.no_grad()(MEANS["ratio"])]
)
def test_a_measurement_is_only_reported(measure):
    hold(using(lambda m, base, term: (base, term), measure), (X, MIXED), "FXG202", EVERY, repaired=False)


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


@pytest.mark.parametrize(
    ("count", "warns"), [(lambda mask: mask.sum(), True), (lambda mask: mask.sum().clamp(min=1), False)]
)
def test_a_division_by_the_count_of_a_multiplied_mask_is_a_warning(count, warns):
    def body(m, x):
        mask = (x > 0).float()
        return (m.fc(x) * mask).sum() / count(mask)

    x = torch.tensor([[1.0, -1, 2, -2]]).repeat(4, 1) * torch.arange(1, 5)[:, None]  # no row is without a hit
    report = fxguard.check(Net(body), x, batch=12, device="cpu")
    assert report.ok and [(f.code, f.severity) for f in report.findings] == [("FXG202", "warning")] * warns
