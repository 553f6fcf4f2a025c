"""Every point of a grid is decided rightly, by proof or by probes, or is said not to be."""

import math
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fxguard
from fuzz.judge import FRUGAL
from fxguard.contract.points import Points
from fxguard.core.clock import Clock, OutOfTime
from fxguard.core.policy import Policy
from fxguard.diagnose import rounds
from fxguard.engine.engine import Engine
from fxguard.grid import Axis, Grid
from fxguard.record import symbolic
from fxguard.sizes import SizeSet
from fxguard.sweep import grid_pattern
from fxguard.sweep.pattern import Probe
from grids import LENGTHS, SIGNAL, agrees, checked, image, options, signal, verdict_line
from support import Net, codes


def frugal():
    return mock.patch.object(Engine, "policy", FRUGAL)


def strided_norm():
    return nn.Sequential(nn.Conv1d(4, 4, 3, 2, 1), nn.BatchNorm1d(4), nn.Conv1d(4, 4, 3, 2, 1), nn.BatchNorm1d(4))


def reading(body):
    """No symbolic run can follow it."""
    return lambda net, x: body(net, x * (1 + (x.abs().max().item() < 0)))


def halves(net, x):
    return x + F.interpolate(F.avg_pool1d(x, 4), scale_factor=4)


def test_a_corner_fails_though_both_lines_through_the_example_work():
    report = checked(strided_norm())
    assert not report.failing and not report.ok and not report.regions.inferred
    assert {finding.axis for finding in report.findings} == {"length"}
    assert verdict_line(report) == "Fails at batch 1 when length is at most 4."


def test_a_nan_that_no_shape_shows_is_found_at_each_length_that_has_it():
    with frugal():
        report = checked(Net(lambda net, x: x[..., ::4].std(2)))
    assert verdict_line(report) == "Fails when length is at most 4."


def test_a_wide_grid_takes_one_symbolic_run_for_each_path():
    model = strided_norm().append(nn.Conv1d(4, 4, 5))
    with mock.patch.object(symbolic, "run_symbolic", wraps=symbolic.run_symbolic) as proving:
        wide = options(model, batch=256, axes={"length": 20_000}, select=[])
        report = fxguard.check(model, signal(2, 40), dims=SIGNAL, **wide)
    assert proving.call_count == 1 and not report.regions.inferred and not report.regions.undecided
    assert verdict_line(report) == "Fails when length is at most 16."


@pytest.mark.parametrize("wrap", [lambda body: body, reading], ids=["by proof", "by probes"])
def test_height_and_width_may_be_separate(wrap):
    model = Net(wrap(lambda net, x: F.conv2d(x, net.kernel).unflatten(3, (-1, 2))), kernel=torch.ones(1, 4, 3, 1))
    axes = {"height": range(1, 10), "width": range(1, 10)}
    with frugal():
        report = checked(model.eval(), image, "batch _ height width", batch=2, axes=axes)
    assert verdict_line(report) == "Fails when height is at most 2, and unless width is a multiple of 2."


def test_probes_speak_for_the_rest_and_say_so():
    model = Net(reading(halves)).eval()
    with frugal():
        report = fxguard.check(
            model, signal(2), dims=SIGNAL, **options(model, batch=64, axes={"length": range(8, 201)})
        )
    assert verdict_line(report) == "Fails unless length is a multiple of 4."
    assert {"batch": 50, "length": 151} in report.regions.inferred
    assert {"batch": 1, "length": 9} not in report.regions.inferred


def test_points_are_undecided_where_a_corner_contradicts_the_lines():
    def too_many(net, x):
        assert x.shape[0] * x.shape[2] < 2000
        return x

    model = Net(reading(too_many)).eval()
    with mock.patch.object(Engine, "policy", Policy(every_size_cost=0)):
        report = fxguard.check(model, signal(2), dims=SIGNAL, **options(model, batch=64, axes={"length": 64}))
    assert report.verdict(batch=64, length=64) == "fails" and report.verdict(batch=50, length=50) == "undecided"
    assert not report.ok and report.regions.reason


def test_a_loop_over_time_is_probed():
    def unrolled(net, x):
        return torch.stack([x[..., t] - x[..., t - 1] for t in range(3, x.shape[2])]).sum(0)

    assert verdict_line(checked(Net(unrolled).eval())) == "Fails when length is at most 3."


def test_a_fault_in_backward_alone_is_found_on_the_path_that_has_it():
    def body(net, x):
        y = net.fc(x.transpose(1, 2)).exp()
        return y.mul_(2) if x.shape[2] > 20 else y

    assert verdict_line(checked(Net(body))) == "Fails when length is at least 21."


def test_an_error_that_the_model_catches_is_no_failure():
    def careful(net, x):
        try:
            return F.conv1d(x, net.kernel)
        except RuntimeError:
            return x

    assert checked(Net(careful, kernel=torch.ones(1, 4, 5)).eval()).ok


def test_a_silent_fault_of_the_batch_counts_at_every_length():
    report = fxguard.check(Net(lambda net, x: x.softmax(0)), signal(2), dims=SIGNAL, **options(nn.Identity()))
    assert codes(report) == ["FXG308"] and report.findings[0].axis == "batch"
    assert [report.verdict(batch=size, length=20) for size in (1, 3)] == ["works", "fails"]


def test_a_rule_of_the_batch_alone_explains_its_failure_at_other_lengths():
    report = checked(Net(lambda net, x: x.view(-1, 2, *x.shape[1:]).amax(1)).eval())
    assert codes(report) == ["FXG303"] and verdict_line(report) == "Fails at batch 1, 3."


def test_replicas_share_each_batch_at_every_length():
    report = fxguard.check(strided_norm(), signal(2), dims=SIGNAL, **options(nn.Identity(), batch=6, replicas=2))
    failing = [size for size in range(1, 7) if report.verdict(batch=size, length=4) == "fails"]
    assert failing == [1, 2, 3] and report.verdict(batch=3, length=5) == "works"


def test_a_model_on_the_meta_device_is_proven():
    report = fxguard.check(strided_norm().to("meta"), signal(2), dims=SIGNAL, **options(nn.Identity()))
    assert verdict_line(report) == "Fails at batch 1 when length is at most 4."


def test_no_time_leaves_other_lengths_undecided():
    model = nn.Sequential(*(nn.Conv1d(4, 4, 2) for _ in range(80))).eval()
    report = fxguard.check(model, signal(2, 100), dims=SIGNAL, **options(model, time_limit=0))
    assert report.verdict(batch=2, length=5) == "undecided" and "time_limit" in report.regions.reason


def test_the_example_s_own_length_is_checked_too():
    report = checked(Net(halves).eval(), axes={"length": [16, 17]})
    assert [report.verdict(length=n) for n in (12, 13, 16, 17)] == ["works", "undecided", "works", "fails"]


def test_a_function_whose_shapes_follow_no_line_is_probed():
    def make(batch, length=12):
        return signal(batch, length), signal(batch, length // 3 + 1)

    model = Net(lambda net, x, frames: F.avg_pool1d(x, 3, ceil_mode=True).sum(2) + frames.std(2)).eval()
    report = fxguard.check(model, make, **options(model))
    agrees(report, model, make)
    assert verdict_line(report) == "Fails when length is at most 2."


def test_intricate_formulas_end_the_proof_and_not_the_check():
    def windows(net, x):
        for _ in range(6):
            x = F.pad(x, (0, (3 - x.shape[2] % 3) % 3)).unflatten(2, (-1, 3)).transpose(2, 3).flatten(2)[..., 1:]
        return x.std(2)

    with mock.patch.object(Engine, "policy", Policy(formula_work=5)):
        report = checked(Net(windows).eval())
    assert "0 proven" in report.scope and not report.regions.undecided


def test_on_the_meta_device_a_table_leaves_only_the_lengths_past_it_undecided():
    model = Net(lambda net, x: x + net.table(torch.arange(x.shape[2], device=x.device)).T, table=nn.Embedding(16, 4))
    report = fxguard.check(model.to("meta"), signal(2), dims=SIGNAL, **options(model))
    assert verdict_line(report) == "Undecided when length is at least 17." and "meta" in report.regions.reason


@pytest.mark.parametrize("kernel", [2, 3, 4])
def test_pooling_that_rounds_up_is_proven(kernel):
    model = nn.Sequential(nn.MaxPool1d(kernel, 2, ceil_mode=True), nn.InstanceNorm1d(4))
    with frugal():
        assert not checked(model).regions.inferred


def test_a_fault_of_batch_times_length_is_not_inferred_from_one_batch_size():
    model = Net(reading(lambda net, x: x[:, 0].reshape(-1, 4))).eval()
    with frugal():
        report = fxguard.check(model, signal(2), dims=SIGNAL, **options(model, batch=9, axes={"length": 40}))
    assert report.verdict(batch=7, length=22) != "works" and report.verdict(batch=8, length=23) != "fails"


@pytest.mark.parametrize("offset", [0, 1])
def test_a_mask_read_at_counted_positions_needs_no_data_unless_they_are_moved(offset):
    def body(net, x):
        rows, places = torch.arange(x.shape[0], device=x.device), torch.arange(x.shape[2], device=x.device) + offset
        return net.linear(x[:, 0][rows[:, None], places[None]].unsqueeze(2))

    model = Net(body, linear=nn.Linear(1, 1, device="meta")).eval()
    report = fxguard.check(model, signal(2), dims=SIGNAL, **options(model))
    assert report.ok == (offset == 0)


def test_a_length_that_divides_by_zero_past_a_failing_layer_leaves_nothing_undecided():
    def body(net, x):
        patches = F.avg_pool1d(x, 4)
        return patches, x.new_zeros(math.ceil(x.shape[2] / patches.shape[2]))

    assert verdict_line(checked(Net(body).eval())) == "Fails when length is at most 3."


def test_a_probe_that_the_clock_stops_keeps_the_earlier_ones():
    grid = Grid((Axis("batch", SizeSet([1]), 1), Axis("length", SizeSet(LENGTHS), 1)))

    def try_point(case):
        if len(prober.probes) == 2:
            raise OutOfTime
        return Probe(None, 1.0)

    prober = grid_pattern.GridProber(try_point, lambda case: 1.0, 100, 0, False, Policy(), Clock(60))
    assert set(grid_pattern.chart(prober, Points.all_of(grid), [SizeSet([1])])) == set(prober.probes)


def test_a_fault_that_the_last_round_had_no_time_to_see_is_not_called_repaired(monkeypatch):
    def then_run_out(diagnosis, *args):
        result = with_round(diagnosis, *args)
        monkeypatch.setattr(Clock, "left", -1.0)
        return result

    with_round = rounds._with_round
    monkeypatch.setattr(rounds, "_with_round", then_run_out)
    model = Net(reading(lambda net, x: net.norm(halves(net, x).mean(2))), norm=nn.BatchNorm1d(4))
    _, report = fxguard.transform(model, signal(2), dims=SIGNAL, **options(model))
    assert {finding.code for finding in report.findings if finding.fixed} == {"FXG101"}
    assert "FXG312" in codes(report)
