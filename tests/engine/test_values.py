"""What shapes cannot prove: calls that fail on their values, backward, and all that a step leaves behind."""

import dataclasses
from queue import SimpleQueue

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fxguard
from fuzz.blocks import launch
from fxguard import SizeSet
from fxguard.core import private
from fxguard.core.policy import Policy
from fxguard.engine.engine import Engine
from support import Net, clean, codes, drained, fails, rows

X = torch.randn(4, 4)


def check(model, example=X, **options):
    return fxguard.check(model, example, **{"mode": "train", "device": "cpu", **options})


def heavy(body):
    """Each row makes 8 MiB, so that only the smallest batches are run."""
    return Net(lambda m, x: body(m, x + x[:, :1].expand(-1, 2**21).mean(1, keepdim=True)), wide=nn.Linear(4, 128))


@pytest.mark.many_cases
@pytest.mark.parametrize(
    "body",
    [
        lambda m, x: F.cross_entropy(m.wide(x), torch.arange(len(x))),
        lambda m, x: m.wide(x)[torch.arange(len(x)), torch.arange(len(x))],
        lambda m, x: m.wide(x).gather(1, torch.arange(len(x))[:, None]),
        lambda m, x: m.wide(x) * F.one_hot(torch.arange(len(x)), 128),
    ],
)
def test_an_index_that_counts_the_rows_runs_off_its_table_at_exactly_its_sizes(body):
    model = Net(body, wide=nn.Linear(4, 128))
    report = check(model, batch=100_000)
    assert report.failing == SizeSet(range(129, 100_001)) and not report.undecided
    assert fails(model, rows(X, 129)) and not fails(model, rows(X, 128))


def test_the_call_is_tried_alone_where_the_model_is_too_large():
    report = check(heavy(lambda m, x: F.cross_entropy(m.wide(x), torch.arange(len(x)) // 8)), batch=2000)
    assert report.failing == SizeSet(range(1025, 2001)) and report.ran.last < 64


def test_an_index_that_stays_in_its_table_is_proven():
    report = check(Net(lambda m, x: F.cross_entropy(m.fc(x) @ x.T, torch.arange(len(x)))), batch=100_000)
    assert report.ok and not report.inferred


def reading(index):
    """It reads its data, so it is run size by size. Each row makes 2 MiB, so that large batches are costly."""

    def body(m, x):
        x = x + x[:, :1].expand(-1, 2**19).mean(1, keepdim=True)
        return F.cross_entropy(m.wide(x), index(x)) * max(x.abs().max().item(), 1)

    return Net(body, wide=nn.Linear(4, 128))


@pytest.fixture
def short_climb(monkeypatch):
    monkeypatch.setattr(Engine, "policy", Policy(probe_cost=0, every_size_cost=0))


def test_a_count_of_rows_runs_off_its_table_in_a_model_that_reads_its_data(short_climb):
    report = check(reading(lambda x: torch.arange(len(x))), batch=2000)
    assert report.failing == SizeSet(range(129, 2001)) and not report.undecided


def test_a_table_that_no_run_reaches_the_end_of_leaves_larger_sizes_undecided(short_climb):
    report = check(reading(lambda x: torch.arange(len(x)) // 8), batch=2000)
    assert not report.failing and report.undecided == SizeSet(range(258, 2001))
    assert "cross_entropy() at" in str(report)


@pytest.mark.parametrize(
    "index",
    [
        lambda x: x.argmax(1),
        lambda x: x.argsort(1)[torch.arange(len(x)), 0],
        lambda x: torch.arange(4)[:1].expand(len(x)),
    ],
)
def test_an_index_that_counts_no_rows_needs_no_large_run(short_climb, index):
    report = check(reading(index), batch=2000)
    assert report.ok and report.ran.last < 129


def whitened(m, x):
    z = m.wide(x) - m.wide(x).mean(0)
    return torch.linalg.cholesky(z.T @ z / len(z) - 1e-4 * torch.eye(24))


def test_a_cholesky_fails_on_an_epochs_last_batch():
    model, x = Net(whitened, wide=nn.Linear(48, 24)), torch.randn(64, 48)
    report = check(model, x, batch=fxguard.Epoch(64 * 3 + 20, 64))
    assert list(report.failing) == [20] and fails(model, (x[:20],)) and not fails(model, (x,))


def test_sizes_that_a_fragile_call_was_not_run_at_are_inferred():
    report = check(heavy(lambda m, x: torch.linalg.inv(x.T @ x + torch.eye(4))), batch=2000)
    assert report.ok and report.inferred == report.checked - report.ran


def test_a_sum_that_overflows_is_found_between_the_sizes_that_work_and_the_largest():
    model = Net(lambda m, x: (m.fc(x).tanh() * 1e-3 + 1).sum(0).exp())
    report = check(model, batch=300)
    assert list(report.failing) == [n for n in range(1, 301) if fails(model, rows(X, n))] != []


@pytest.mark.parametrize(
    "grow",
    [
        lambda h, n: torch.special.chebyshev_polynomial_t(h + 2, n),
        lambda h, n: torch.special.legendre_polynomial_p(h + 2, n),
        lambda h, n: torch.special.i0(h + n),
        lambda h, n: torch.arcsin(h + n / 100.5),
        lambda h, n: torch.nanquantile(h, (h + 1).sum() / 100.5),
    ],
)
def test_a_function_that_outgrows_its_range_with_the_batch_is_not_proven(monkeypatch, grow):
    monkeypatch.setattr(Engine, "policy", Policy(spot_cost=0, largest_size_cost=0))
    model = Net(lambda m, x: m.fc(x) + grow(x[:, :1].tanh() * 1e-4, x.size(0)))
    report = check(model, batch=300)
    assert list(report.failing) == [n for n in range(1, 301) if fails(model, rows(X, n))] != []


def test_a_few_named_sizes_are_all_really_run():
    log = SimpleQueue()
    model = Net(lambda m, x: (private.faking() or log.put(len(x)), m.fc(x))[1])
    report = check(model, batch=[37, 1500, 5000])
    assert {37, 1500, 5000} <= set(drained(log)) and "3 run, 0 proven" in report.scope


def overwritten_when_large(m, x):
    y = m.fc(x).sigmoid()
    return y.mul_(2) if len(x) > 100 else y * 2


@pytest.mark.parametrize("make", [Net, heavy])
def test_backward_runs_on_each_path(make):
    report = check(make(overwritten_when_large), batch=600)
    assert report.failing == SizeSet(range(101, 601)) and "in backward" in report.findings[0].error
    assert "def forward" in report.findings[0].location.text()


def test_a_backward_that_works_only_at_the_first_size_of_a_path_is_found():
    """`scatter_add` takes a source that is longer than its index, and its backward does not."""
    model = heavy(lambda m, x: x[:, 0].scatter_add(0, torch.arange(4), m.fc(x)[:, 0]))
    assert check(model, batch=40).failing == SizeSet(range(1, 41)) - [4]


@pytest.mark.parametrize(
    "body",
    [
        lambda m, x: m.fc(x).sigmoid().mul_(2) if len(x) > 4 else m.fc(x),
        lambda m, x: x * x[:, 0].scatter_add(0, torch.arange(min(len(x), 4)), m.fc(x)[:, 0])[:, None],
        lambda m, x: m.fc(x).exp().relu_() if len(x) > 4 else m.fc(x),
    ],
)
def test_a_backward_that_fails_only_behind_a_repair_leaves_no_size_called_safe(use_policy, body):
    """The first sizes of the path end at the kernel, so the original's backward does not run on it."""
    use_policy(spot_cost=0, largest_size_cost=0, every_size_cost=0, kernel_every_size_cost=0, probe_cost=0)
    model = Net(lambda m, x: launch(body(m, x), n=4, fault="step"))
    report = check(model, X[:3], batch=40, select=["FXG102"])
    assert fails(model, rows(X, 8)) and (report.failing | report.undecided) == SizeSet(range(5, 41))


def test_a_gradient_that_overflows_before_the_output_does_sets_the_boundary():
    model = Net(lambda m, x: (m.fc(x)[:, 0] * 1e-4).sigmoid().prod().log())

    def works(size):
        (gradient,) = torch.autograd.grad(model(X[torch.arange(size) % 4]), model.fc.weight)
        return gradient.isfinite().all()

    first = next(size for size in range(1, 257) if not works(size))
    assert abs(check(model, batch=256).failing.first - first) <= 1


def test_a_mode_that_fails_at_small_sizes_has_a_finding():
    model = Net(lambda m, x: m.fc(x) if m.training else m.fc(x).topk(10, dim=0).values.sum())
    report = fxguard.check(model, X, batch=32, device="cpu")
    assert list(report.failing) == list(range(1, 10)) and set(report.modes) == {"train", "eval"}


class Plain:
    def __init__(self, scale):
        self.inner = {"scale": scale}


@dataclasses.dataclass
class Record:
    scale: torch.Tensor


@pytest.mark.parametrize(
    "wrap",
    [
        lambda t: torch.distributions.Normal(torch.zeros(4), t, validate_args=False),
        lambda t: torch.distributions.Independent(torch.distributions.Normal(t, 1, validate_args=False), 1),
        lambda t: t.detach().numpy(),
        lambda t: torch.complex(t, t),
        lambda t: t.sum().item(),
        Plain,
        Record,
    ],
)
def test_a_nan_is_found_in_any_kind_of_output(wrap):
    assert list(check(Net(lambda m, x: wrap(m.fc(x).std(0))), batch=8).failing) == [1]


def to_frozen_parameter(m, spread):
    m.frozen.data.copy_(spread)


def to_attribute(m, spread):
    m.kept = spread


def to_list(m, spread):
    m.history.append(spread.mean().item())


@pytest.mark.parametrize("store", [to_frozen_parameter, to_attribute, to_list])
def test_a_nan_is_found_in_any_kind_of_state(store):
    model = Net(lambda m, x: store(m, x.std(0)) or m.fc(x), kept=torch.ones(4), history=[])
    model.frozen = nn.Parameter(torch.ones(4), requires_grad=False)
    assert list(check(model, batch=8).failing) == [1]
    assert model.frozen.eq(1).all() and model.kept.eq(1).all() and not model.history


def test_an_attribute_that_always_holds_nan_is_not_a_fault():
    clean(Net(lambda m, x: setattr(m, "best", torch.tensor(torch.nan)) or m.fc(x)), X)


def test_state_that_only_one_row_overwrites_is_found():
    model = Net(lambda m, x: m.fc(m.start.expand(len(x), 4).contiguous().add_(x)))
    model.register_buffer("start", torch.zeros(1, 4))
    report = check(model, batch=8)
    assert list(report.failing) == [1] and codes(report) == ["FXG001"] and "buffer start" in report.findings[0].error
    assert not model.start.any()
