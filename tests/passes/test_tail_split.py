import pytest
import torch

import fxguard
from fxguard import models_zoo
from support import Net, clean, codes, hold, rows, same

X = torch.randn(4, 4)
FAILING = [n for n in range(7, 31) if n % 6]


def kernel(forward_refuses=lambda n, step: False, backward_refuses=lambda n: False, keeps=lambda n: n, mixes=False):
    class Kernel(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, weight, step):
            if forward_refuses(len(x), step):
                raise RuntimeError("refused")
            ctx.save_for_backward(x, weight)
            y = torch.zeros_like(x)
            y[: keeps(len(x))] = (x @ weight)[: keeps(len(x))]
            return y + mixes * y.mean(0)

        @staticmethod
        def backward(ctx, grad):
            x, weight = ctx.saved_tensors
            if backward_refuses(len(x)):
                raise RuntimeError("refused")
            return grad @ weight.T, x.T @ grad, None

    return Kernel.apply


def stepped(n, step=6):
    return n % min(n, step)


def right(m, x):
    return x.tanh() @ m.fc.weight


def plain(x, weight, step):
    assert not stepped(len(x), step)
    return x @ weight


@torch.library.custom_op("fxguard_tests::stepped", mutates_args=())
def operator(x: torch.Tensor, weight: torch.Tensor, step: int) -> torch.Tensor:
    return plain(x, weight, step)


@operator.register_fake
def never(*args):
    raise SystemExit("an operator was given a fake tensor")


@pytest.mark.many_cases
@pytest.mark.parametrize(
    "call",
    [
        kernel(stepped),
        kernel(lambda n, _: stepped(n)),
        kernel(backward_refuses=stepped),
        kernel(keeps=lambda n: n - stepped(n)),
        plain,
    ],
    ids=["argument", "hidden", "backward", "silent", "function"],
)
def test_the_tail_goes_in_a_second_call(call):
    model = Net(lambda m, x: call(x.tanh(), m.fc.weight, 6))
    patched, _ = hold(model, X, "FXG102", FAILING, right=right, batch=30)
    same(patched(*rows(X, 1001)), right(model, *rows(X, 1001)))


def test_a_registered_operator_never_sees_a_fake_tensor():
    model = Net(lambda m, x: torch.ops.fxguard_tests.stepped(x.tanh(), m.fc.weight, 6)).eval()
    hold(model, X, "FXG102", FAILING, right=right, batch=30)


def test_a_kernel_that_refuses_short_batches_too_is_padded():
    call = kernel(lambda n, step: n % step)
    hold(Net(lambda m, x: call(x.tanh(), m.fc.weight, 4)), X, "FXG102", [n for n in range(13) if n % 4], right=right)


def test_the_step_is_read_at_run_time():
    call = kernel(stepped)
    model = Net(lambda m, x: call(x.tanh(), m.fc.weight, m.step), step=6)
    patched, _ = hold(model, X, "FXG102", FAILING, right=right, batch=30)
    patched.step = 5
    same(patched(*rows(X, 12)), right(model, *rows(X, 12)))


def test_rows_that_depend_on_each_other_are_not_split():
    call = kernel(stepped, mixes=True)
    hold(Net(lambda m, x: call(x, m.fc.weight, 6)), X, "FXG102", FAILING, repaired=False, batch=30)


def test_a_kernel_that_handles_its_tail_is_left_alone():
    call = kernel()
    clean(Net(lambda m, x: call(x, m.fc.weight, 6)), X, batch=200)


class CudaOnly(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, im2col_step=8):
        raise RuntimeError("Not implemented on the CPU")


def test_a_kernel_that_cannot_run_here_is_predicted_and_never_safe():
    _, report = fxguard.transform(Net(lambda m, x: CudaOnly.apply(m.fc(x).repeat(2, 1))), X, batch=12, device="cpu")
    assert codes(report) == ["FXG102"] and report.findings[0].evidence == "predicted"
    assert list(report.remaining) == [5, 6, 7, 9, 10, 11] and list(report.undecided) == [1, 2, 3, 4, 8, 12]


def test_one_that_picks_a_divisor_is_not_predicted_to_fail():
    class PicksDivisor(CudaOnly):
        _cal_im2col_step = None

    report = fxguard.check(Net(lambda m, x: PicksDivisor.apply(m.fc(x))), X, batch=12, device="cpu")
    assert not report.failing and report.undecided == report.checked


def test_on_the_meta_device_the_step_is_named():
    entry = models_zoo.load("dcn")
    report = fxguard.check(entry.model.to("meta"), entry.example, batch=70, mode="eval", device="cpu")
    assert codes(report) == ["FXG102"] and list(report.failing) == list(range(65, 71))


def test_a_kernel_with_a_row_limit_runs_in_pieces():
    call = kernel(lambda n, _: n > 10)
    model = Net(lambda m, x: call(x.tanh(), m.fc.weight, 0))
    hold(model, X, "FXG402", range(11, 91), right=right, batch=90)
    assert fxguard.transform(model, X, batch=10**6, mode="eval")[1].ok


def test_the_divisor_cliff_is_a_warning_with_an_opt_in_split():
    ops = pytest.importorskip("torchvision.ops")
    model = Net(lambda m, x: m.conv(x, x.repeat(1, 9, 1, 1)), conv=ops.DeformConv2d(2, 2, 3, padding=1))
    example, options = torch.randn(2, 2, 3, 3), {"batch": [64, 67, 128, 131], "mode": "train", "device": "cpu"}
    _, report = fxguard.transform(model, example, **options)
    assert report.ok and [(f.code, f.severity, list(f.sizes), f.fixed) for f in report.findings] == [
        ("FXG404", "warning", [67, 131], False)
    ]
    patched, report = fxguard.transform(model, example, settings={"divisor-cliff.split": True}, **options)
    assert report.ok and report.findings[0].fixed
    same(patched(*rows(example, 131)), model(*rows(example, 131)))


def test_a_dropped_tail_is_found_when_the_example_drops_one_too_and_weights_are_zero():
    call = kernel(keeps=lambda n: n - stepped(n))
    model = Net(lambda m, x: call(x.tanh(), m.fc.weight, 6))
    torch.nn.init.zeros_(model.fc.weight)
    assert list(fxguard.check(model, torch.randn(7, 4), batch=30, mode="eval").failing) == FAILING


def test_zero_weights_do_not_hide_that_rows_mix():
    call = kernel(stepped, mixes=True)
    model = Net(lambda m, x: call(x, m.fc.weight, 6)).eval()
    torch.nn.init.zeros_(model.fc.weight)
    hold(model, X, "FXG102", FAILING, repaired=False, batch=30)


class Points(torch.autograd.Function):
    @staticmethod
    def forward(ctx, points, x, step):
        assert not stepped(len(x), int(step))
        return points + x.repeat_interleave(3, 0)


def test_arguments_with_several_entries_for_a_row_and_a_step_in_a_tensor():
    def body(m, x, first=6, second=99):
        points = Points.apply(m.fc(x).repeat_interleave(3, 0), x, torch.tensor(second))
        return Points.apply(points, x, torch.tensor(first))

    hold(Net(body).eval(), X, "FXG102", FAILING, right=lambda m, x: body(m, x, 99), batch=30)


@pytest.mark.parametrize("drops", [True, False])
def test_a_dropped_tail_is_found_in_a_kernel_whose_rows_depend_on_each_other(drops):
    apply = kernel(keeps=lambda n: n - stepped(n) * drops, mixes=True)
    report = fxguard.check(Net(lambda m, x: apply(x.tanh(), m.fc.weight, 6)), X, batch=30, device="cpu")
    assert list(report.failing) == FAILING * drops and not report.undecided
