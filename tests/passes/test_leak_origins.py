"""Mixing that no shape gives away. The oracle is to run the samples one at a time, at every size."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fxguard
from support import Net, clean, codes

TOKENS, LARGEST = 5, 9


def batch(size):
    draws = torch.Generator().manual_seed(size)
    lengths = torch.randperm(50, generator=draws)[:size] if size != 4 else torch.tensor([3, 9, 1, 5])
    return torch.randn(size, TOKENS, 4, generator=draws), lengths


def wrong_sizes(model):
    def is_wrong(x, n):
        try:
            return not torch.allclose(
                model(x, n), torch.cat([model(*row) for row in zip(x[:, None], n[:, None], strict=True)]), atol=1e-5
            )
        except (RuntimeError, IndexError):
            return True

    return [
        size
        for size in range(1, LARGEST + 1)
        if any(is_wrong(x, k) for x, n in [batch(size)] for k in (n, -n, n.roll(1)))
    ]


def weights(m, x):
    return m.fc(x)[..., 0].softmax(1)


def picked(m, x, stride):
    return m.fc(x).flatten(0, 1)[torch.arange(len(x)) * stride + x[..., 0].argmax(1) % 2]


def spread(m, x, stride):
    places = (torch.arange(len(x))[:, None] * stride + torch.arange(TOKENS)).flatten()
    return x.new_zeros(len(x) * TOKENS, 4).index_add(0, places, m.fc(x).flatten(0, 1)).view_as(x)


def in_order(m, x, n, back):
    order = n.argsort(descending=True)
    return back(m.fc(x[order]), order)


def by_numpy(m, x, n, back):
    order = np.argsort(n.numpy())
    return back(m.fc(x[torch.from_numpy(order)]), order)


def stepping(m, rows):
    state, states = 0, []
    for row in rows:
        state = (m.fc(row) + state).tanh()
        states.append(state)
    return torch.stack(states)


#: Each has its fault, its healthy twin, and a word of its finding.
PAIRS = {
    "matmul": (
        lambda m, x, n: (weights(m, x) @ x).sum(1),
        lambda m, x, n: (weights(m, x)[:, None] @ x).sum(1),
        "matmul",
    ),
    "matmul and a mean": (
        lambda m, x, n: m.fc(torch.matmul(weights(m, x), x).mean(0)).log_softmax(1),
        lambda m, x, n: m.fc(torch.bmm(weights(m, x)[:, None], x).mean(1)).log_softmax(1),
        "matmul",
    ),
    "einsum": (
        lambda m, x, n: torch.einsum("bt,ctd->bd", weights(m, x), x),
        lambda m, x, n: torch.einsum("bt,btd->bd", weights(m, x), x),
        "einsum",
    ),
    "expand": (
        lambda m, x, n: x * m.fc(x).mean(1).expand_as(x),
        lambda m, x, n: x * m.fc(x).mean(1, keepdim=True).expand_as(x),
        "expand",
    ),
    "expand to a shape": (
        lambda m, x, n: x + m.fc(x[:, 0]).expand(len(x), TOKENS, 4),
        lambda m, x, n: x + m.fc(x[:, 0])[:, None].expand(len(x), TOKENS, 4),
        "expand",
    ),
    "a stride of the batch": (lambda m, x, n: picked(m, x, len(x)), lambda m, x, n: picked(m, x, TOKENS), "index"),
    "a stride of the width": (lambda m, x, n: picked(m, x, 4), lambda m, x, n: picked(m, x, TOKENS), "index"),
    "a stride in a write": (lambda m, x, n: spread(m, x, len(x)), lambda m, x, n: spread(m, x, TOKENS), "index"),
    "sorted": (
        lambda m, x, n: in_order(m, x, n, lambda out, order: out),
        lambda m, x, n: in_order(m, x, n, lambda out, order: out[order.argsort()]),
        "sorted",
    ),
    "sorted beside a skip": (
        lambda m, x, n: in_order(m, x, n, lambda out, order: out + x),
        lambda m, x, n: in_order(m, x, n, lambda out, order: torch.empty_like(out).index_copy(0, order, out) + x),
        "sorted",
    ),
    "sorted by numpy": (
        lambda m, x, n: by_numpy(m, x, n, lambda out, order: out),
        lambda m, x, n: by_numpy(m, x, n, lambda out, order: out[np.argsort(order)]),
        "sorted",
    ),
    "sorted by Python": (
        lambda m, x, n: m.fc(x[sorted(range(len(x)), key=lambda row: int(n[row]))]),
        lambda m, x, n: m.fc(x[sorted(range(len(x)), key=lambda row: 0 * int(n[row]))]),
        "sorted",
    ),
    "a norm over the whole batch": (
        lambda m, x, n: F.layer_norm(m.fc(x), x.shape),
        lambda m, x, n: F.layer_norm(m.fc(x), x.shape[1:]),
        "layer_norm",
    ),
    "a loop along the batch": (
        lambda m, x, n: stepping(m, x),
        lambda m, x, n: stepping(m, x.transpose(0, 1)).transpose(0, 1),
        "mixes",
    ),
}


@pytest.mark.many_cases
@pytest.mark.parametrize("name", PAIRS)
def test_the_failing_sizes_are_the_wrong_ones(name):
    faulty, healthy, word = PAIRS[name]
    example = batch(TOKENS if "expand" in name else 4)
    report = fxguard.check(model := Net(faulty), example, batch=LARGEST, mode="eval", device="cpu")
    assert list(report.failing) == wrong_sizes(model) != [], report
    (leak,) = [finding for finding in report.findings if finding.code == "FXG308"]
    assert word in leak.message and leak.location.file == __file__
    clean(Net(healthy), example)
    assert not wrong_sizes(Net(healthy))


@pytest.mark.parametrize("is_put_back", [False, True])
def test_sequences_that_are_sorted_to_be_packed(is_put_back):
    def body(m, x, n):
        lengths, order = (n % TOKENS + 1).sort(descending=True)
        state = m.rnn(nn.utils.rnn.pack_padded_sequence(x[order], lengths, batch_first=True))[1][0]
        return m.fc(state[order.argsort()] if is_put_back else state)

    report = fxguard.check(Net(body, rnn=nn.GRU(4, 4, batch_first=True)), batch(4), batch=6, device="cpu")
    assert codes(report) == ["FXG308"] * (not is_put_back), report


@pytest.mark.parametrize(
    "body",
    [
        lambda m, x, n: torch.cat([m.fc(x[n < 4]), -x[n >= 4]]),
        lambda m, x, n: m.fc(x).flatten(0, 1)[torch.arange(len(x)) * (n % 4).max() + n % 4],
    ],
    ids=["experts that are joined in their own order", "a stride of the longest"],
)
def test_an_order_or_a_stride_that_the_data_decides(body):
    assert "FXG308" in codes(fxguard.check(Net(body), batch(4), batch=6, mode="eval", device="cpu"))


def test_an_order_that_is_applied_twice_is_not_undone():
    model = Net(lambda m, x, n: in_order(m, x, n, lambda out, order: out[order]))
    assert codes(fxguard.check(model, batch(4), batch=6, device="cpu")) == ["FXG308"]


def in_groups(m, x, n):
    pairs = m.fc(x[: len(x) // 2 * 2]).view(-1, 2, TOKENS, 4)
    return torch.cat([(pairs - pairs.mean(1, keepdim=True)).flatten(0, 1), x[len(x) // 2 * 2 :]])


def hard_negatives(m, x, n):
    z = m.fc(x[:, 0])
    return z * z[(z @ z.T).topk(1, largest=False).indices[:, 0]]


MEANT = {
    "the order is returned": lambda m, x, n: in_order(m, x, n, lambda out, order: (out, order)),
    "the labels come back sorted too": lambda m, x, n: in_order(m, x, n, lambda out, order: (out, n[order])),
    "sorted scores": lambda m, x, n: m.fc(x).mean((1, 2)).sort().values,
    "shifted negatives": lambda m, x, n: m.fc(x) * x.roll(1, 0),
    "negatives by an index": lambda m, x, n: m.fc(x) * x[(torch.arange(len(x)) + 1) % len(x)],
    "negatives by slices": lambda m, x, n: m.fc(x) * torch.cat([x[1:], x[:1]]),
    "positives and negatives": lambda m, x, n: m.fc(x).repeat(2, 1, 1) * torch.cat([x, x.flip(0)]),
    "a fixed shift after a read": lambda m, x, n: m.fc(x)[[*range(1, len(x)), 0]] * (n.sum().item() > -1),
    "hard negatives": hard_negatives,
    "a shuffle by numpy": lambda m, x, n: m.fc(x) + x[np.random.permutation(len(x))],
    "a shuffle by sorted noise": lambda m, x, n: m.fc(x)[torch.rand(len(x)).argsort()],
    "noise from numpy": lambda m, x, n: m.fc(x + torch.tensor(np.random.randn(*x.shape)).float()),
    "a distribution": lambda m, x, n: torch.distributions.Normal(m.fc(x), 1).sample(),
    "a scale by the largest value": lambda m, x, n: m.fc(x) / x.abs().max(),
    "a scale through Python": lambda m, x, n: m.fc(x) / x.abs().max().item(),
    "a statistic through numpy": lambda m, x, n: m.fc(x - torch.from_numpy(x.numpy().mean(0))),
    "groups": in_groups,
    "attention among the samples": lambda m, x, n: torch.cdist(x[:, 0], x[:, 1]).softmax(1) @ m.fc(x[:, 0]),
    "late interaction": lambda m, x, n: F.cross_entropy(
        (m.fc(x[:, 0]) @ x.permute(0, 2, 1)).amax(2), torch.arange(len(x)), reduction="none"
    ),
    "prototypes": lambda m, x, n: x[:, 0] @ x.new_zeros(2, 4).index_add(0, n % 2, m.fc(x[:, 0])).T,
    "the number of each row": lambda m, x, n: torch.cat([torch.arange(len(x))[:, None], m.fc(x[:, 0])], 1),
    "the best of the batch": lambda m, x, n: m.fc(x) * (x >= x.flatten().topk(3).values[-1]),
}


@pytest.mark.many_cases
@pytest.mark.parametrize("name", MEANT)
def test_deliberate_mixing_is_not_reported(name):
    report = fxguard.check(Net(MEANT[name]), batch(4), batch=range(2, 7), mode="eval", device="cpu")
    assert "FXG308" not in codes(report) and report.ok, report


def test_faint_mixing_is_not_blamed_on_the_call_that_makes_it_show():
    def body(m, x, n):
        return (60 * (x + 0.004 * x.mean(0))).sin()

    x, n = batch(4)
    assert not fxguard.check(Net(body), (x.bfloat16(), n), batch=4, mode="eval", device="cpu").findings


def test_a_statistic_on_another_branch_hides_no_leak():
    model = Net(lambda m, x, n: (weights(m, x) @ x).sum(1) + (x - x.mean(0))[:, 0])
    assert codes(fxguard.check(model, batch(4), batch=6, device="cpu")) == ["FXG308"]


def test_a_step_may_sort_its_batch():
    def step(model, batch):
        order = batch[1].argsort()
        return F.cross_entropy(model(batch[0][order]).mean(1), batch[1][order] % 4)

    assert not fxguard.check(nn.Linear(4, 4), batch(4), step=step, batch=6, device="cpu").findings


@pytest.mark.parametrize(
    "body",
    [
        lambda m, x: m.fc(x).view(1, -1),
        lambda m, x: m.fc(x).reshape(1, -1).sigmoid(),
        lambda m, x: m.fc(x).view(1, -1, 2),
    ],
)
@pytest.mark.parametrize("rows", [1, 3])
def test_samples_that_are_joined_into_one_row(body, rows):
    report = fxguard.check(Net(body), torch.randn(rows, 4), batch=6, device="cpu")
    assert list(report.failing) == [2, 3, 4, 5, 6], report


@pytest.mark.parametrize(
    "body", [lambda m, x: m.fc(x).view(1, -1, 4), lambda m, x: m.fc(x).view(1, -1).relu().view(-1, 4)]
)
def test_a_first_axis_of_one_that_joins_nothing(body):
    clean(Net(body), torch.randn(3, 4))


WEIGHTED = {
    "a column of errors": lambda out, y, w: ((out - y.unsqueeze(1)) ** 2 * w).mean(),
    "a column of losses": lambda out, y, w: (
        F.binary_cross_entropy_with_logits(out, y[:, None], reduction="none") * w
    ).sum(),
    "a column of weights": lambda out, y, w: (w.view(-1, 1) * (out[:, 0] - y).abs()).mean(),
}


@pytest.mark.parametrize("name", WEIGHTED)
def test_sample_weights_against_a_column(name):
    def step(model, batch):
        return WEIGHTED[name](model(batch[0]), *batch[1:])

    example = torch.randn(4, 4), torch.rand(4), torch.rand(4)
    report = fxguard.check(nn.Linear(4, 1), example, step=step, batch=5, device="cpu")
    assert codes(report) == ["FXG305"] and list(report.failing) == [2, 3, 4, 5]


@pytest.mark.parametrize(("keys", "is_put_back"), [([1, 0, 2], False), ([0, 2, 1], False), ([0, 2, 1], True)])
def test_a_sort_is_found_in_an_example_whose_lengths_keep_its_rows_in_order(keys, is_put_back):
    def body(m, x, lengths):
        order = x[:, 0].argsort()
        return m.fc(x[order])[order.argsort()] if is_put_back else m.fc(x[order])

    x = torch.tensor([[0.0, 1, 2, 3], [1, 0, 3, 2], [2, 3, 0, 1]])[keys]
    report = fxguard.check(Net(body), (x, torch.tensor([2, 2, 1])), batch=6, device="cpu")
    assert codes(report) == ([] if is_put_back else ["FXG308"])


def test_an_expand_is_blamed_however_alike_the_rows_are():
    model = Net(lambda m, x: x * x[:, 0].expand(len(x), 3, 4)).double()
    x = 1 + 1e-6 * torch.arange(36, dtype=torch.float64).view(3, 3, 4)
    report = fxguard.check(model, x, batch=[1, 3], device="cpu")
    assert codes(report) == ["FXG308"] and report.findings[0].message.startswith("expand()")
