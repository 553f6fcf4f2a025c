import math
import time

import pytest
import torch
from torch import nn

import fxguard
from fxguard.core import private
from fxguard.core.formula import BATCH, fit
from support import Net, Spy, clean, drained, fails, norm_net, rows

X = torch.randn(4, 4)


def refuse(size):
    raise ValueError(f"cannot do {size}")


@pytest.mark.parametrize(
    "body",
    [
        lambda m, x: refuse(0) if len(x) == 37 else m.fc(x),
        lambda m, x: refuse(0) if int(x.size(0)) % 9 == 7 else m.fc(x),
        lambda m, x: refuse(0) if x.sum().item() > 1e9 or x.shape[0] in (23, 41) else m.fc(x),
        lambda m, x: m.fc(x)[2],
        lambda m, x: m.fc(x)[torch.tensor([0, 3])],
        lambda m, x: x + m.table(torch.arange(len(x))).mean(0),
        lambda m, x: m.fc(x) / (len(x) - 1),
        lambda m, x: m.fc(x) * math.log(x.size(0) - 1),
    ],
)
def test_a_failure_that_no_rule_knows_is_found_at_exactly_its_sizes(body):
    model = Net(body, table=nn.Embedding(30, 4))
    report = fxguard.check(model, X, batch=48, mode="train")
    assert list(report.failing) == [n for n in range(1, 49) if fails(model, rows(X, n))] != []
    (finding,) = [finding for finding in report.findings if finding.severity == "error"]
    assert finding.code == "FXG001" and not report.undecided
    assert finding.location.file == __file__ and finding.error and not finding.fixed


def test_a_million_sizes_take_few_runs_and_no_large_tensor():
    log = Spy()

    def body(model, x):
        log.put(None if private.faking() else len(x))
        return refuse(0) if len(x) > 900_000 else model.fc(x).view(len(x), 2, 2)

    report = fxguard.check(Net(body), X, batch=10**6, mode="train")
    assert report.failing == fxguard.SizeSet(range(900_001, 10**6 + 1)) and not report.undecided and not report.inferred
    assert report.findings[0].evidence == "predicted"
    seen = drained(log)
    assert seen.count(None) <= 3 and max(filter(None, seen)) <= 17


@pytest.mark.parametrize(
    "body", [lambda m, x: torch.stack([m.fc(row) for row in x]), lambda m, x: torch.cat([m.fc(p) for p in x.split(16)])]
)
def test_a_loop_over_rows_is_never_run_a_million_times(body):
    log = Spy()

    def counted(model, x):
        log.put(int(x.shape[0].node.hint if isinstance(x.shape[0], torch.SymInt) else len(x)))
        return body(model, x)

    assert not fxguard.check(Net(counted), X, batch=10**6, mode="eval", time_limit=3).failing
    assert max(drained(log)) < 100_000


def test_a_layer_that_only_some_random_draws_reach_is_found():
    model = Net(lambda m, x: m.net(x) if torch.rand(()) < 0.4 else x[:, :2], net=norm_net())
    patched, report = fxguard.transform(model, X, batch=4, mode="train")
    assert list(report.failing) == [1] and report.ok and all(patched(X[:1]).isfinite().all() for _ in range(20))


def test_sizes_that_time_does_not_allow_are_undecided():
    def body(model, x):
        time.sleep(0.02)
        return model.fc(x[x[:, 0] > -99])

    report = fxguard.check(Net(body), X, time_limit=0.1, mode="eval")
    assert 256 in report.undecided and "time" in report.undecided.reason and not report.ok and not report.failing


def test_a_model_that_reads_its_data_gets_an_inferred_verdict():
    model = Net(lambda m, x: refuse(0) if len(x) > 300 else m.fc(x[x[:, 0] > -99]))
    report = fxguard.check(model, X, batch=100_000, mode="eval")
    assert (report.failing.first, len(report.failing), report.undecided) == (301, 99_700, set())
    assert 99_999 in report.inferred and {300, 301} <= set(report.ran)


def test_a_meta_model_is_checked_with_predicted_findings():
    with torch.device("meta"):
        model = nn.Sequential(nn.Linear(4, 2**18), nn.Linear(2**18, 2**18), nn.BatchNorm1d(2**18))
    report = fxguard.check(model, X, batch=10**6)
    assert list(report.failing) == [1] and report.findings[0].evidence == "predicted" and not report.ran
    with pytest.raises(fxguard.UsageError, match="meta device"):
        fxguard.transform(model, X)


def test_a_meta_model_that_reads_its_data_is_undecided():
    report = fxguard.check(Net(lambda m, x: m.fc(x[x[:, 0] > 0])).to("meta"), X, batch=8)
    assert len(report.undecided) == 8 and "meta" in report.undecided.reason


def test_frozen_layers_stay_frozen():
    model = norm_net()
    model[1].eval()
    clean(model, X)


def test_both_modes_are_checked():
    assert list(fxguard.check(norm_net().eval(), X, batch=4).failing) == [1]


class Lists(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = norm_net()

    def forward(self, items, scale=None, names=()):
        assert len(names) in (0, len(items))
        return self.net(torch.stack([item.mean(0) for item in items])) * (1 if scale is None else scale.sum())


@pytest.mark.parametrize(
    ("example", "options"),
    [
        ([torch.randn(5, 4), torch.randn(7, 4)], {}),
        ([torch.randn(2, 4), torch.randn(2, 4)], {}),
        ({"items": torch.randn(3, 5, 4), "names": ["a", "b", "c"]}, {}),
        ((torch.randn(3, 5, 4), torch.randn(3)), {"batch_dim": (0, None)}),
        (torch.randn(3, 5, 4), {"example_kwargs": {"scale": torch.randn(7)}}),
        (lambda size: ([torch.randn(3, 4) for _ in range(size)],), {}),
    ],
)
def test_every_form_of_example_is_resized(example, options):
    assert list(fxguard.check(Lists(), example, batch=6, **options).failing) == [1]


def test_the_batch_may_be_on_another_axis():
    model = Net(lambda m, x: m.net(x.mean(0)), net=norm_net())
    assert list(fxguard.check(model, torch.randn(5, 3, 4), batch_dim=1, batch=6).failing) == [1]


def test_an_epoch_is_answered_in_its_own_terms():
    report = fxguard.check(norm_net(), X, batch=torch.utils.data.DataLoader(range(129), batch_size=32))
    assert list(report.checked) == [1, 32]
    assert "last step of each epoch has 1 sample, and fails at" in report.notes[0] and "31 or 33" in report.notes[1]


def test_a_model_may_set_a_functions_forward_as_importing_dynamo_does():
    class Double(torch.autograd.Function):
        pass

    def body(m, x):
        Double.forward = staticmethod(lambda ctx, x: x * 2)
        return Double.apply(x)

    clean(Net(body).eval(), X, batch=3, mode="eval")


def test_a_length_that_falls_between_two_runs_is_not_extended_below_zero():
    assert fit([(16, 748), (17, 48)]) is None
    assert fit([(2, 62), (3, 61), (5, 59)]) == 64 - BATCH and fit([(2, 4), (3, 6)]) == 2 * BATCH


@pytest.mark.parametrize("width", [2, 5])
def test_rows_that_are_dropped_are_found_also_at_sizes_that_are_inferred(width):
    model = Net(lambda m, x: m.fc(x)[: len(x) // width * width].sum(0) + x[x > 0].sum())
    report = fxguard.check(model, torch.randn(10, 4), batch=5000, mode="eval")
    assert list(report.failing) == [n for n in range(1, 5001) if n % width] and 4001 in report.inferred


def test_uninitialised_memory_is_not_blamed_for_a_nan():
    def body(model, x):
        scratch = torch.empty_like(x).copy_(model.fc(x))
        return (scratch - 1e9).log() if len(x) == 3 else scratch

    torch.use_deterministic_algorithms(True)  # which fills such memory with NaN
    try:
        report = fxguard.check(Net(body), X, batch=[3, 4], mode="eval", device="cpu")
    finally:
        torch.use_deterministic_algorithms(False)
    assert [".log()" in finding.location.text() for finding in report.findings] == [True]


def test_a_model_that_takes_a_list_is_decided_however_large_its_samples(use_policy):
    use_policy(probe_limits=((0, 257),))
    model = Net(lambda m, images: [m.fc(image) for image in images])
    report = fxguard.check(model, ([torch.randn(3, 4), torch.randn(5, 4)],), mode="train", device="cpu")
    assert report.ok and report.inferred.first == 4
