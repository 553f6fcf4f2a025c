"""A dry run finds the step that would train on NaN, and the line that makes the first one."""

import pytest

from dry_runs import LONG, NET, dry_run, line_of, only_error

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("accumulates", [1, 4])
@pytest.mark.parametrize(
    ("spoil", "loss", "said"),
    [
        ("y[130] = 0", "((model(x) - y) / y).abs().mean()", "comes from div"),
        ("x[130, 1] = float('nan')", "model(x).mean()", "it is in the data"),
        ("x[130] = 0", "(model(x) * x).square().sum(1).sqrt().mean()", "the backward of sqrt"),
    ],
)
def test_the_first_nan_gives_its_line(spoil, loss, said, accumulates):
    report = dry_run(NET, f"""
        x, y = torch.randn(200, 4), torch.rand(200, 1) + 1
        {spoil}
        for step, (x, y) in enumerate(DataLoader(TensorDataset(x, y), 8)):
            loss = {loss}  # cause
            loss.backward()
            if step % {accumulates} == {accumulates} - 1:
                optimizer.step()
                optimizer.zero_grad()
    """, budgets=LONG)  # fmt: skip
    error = only_error(report)
    assert (error.location.line, error.step) == (line_of("cause"), 16) and said in error.error


def test_nan_is_found_in_a_script_with_no_optimizer():
    report = dry_run(
        """
        model, x = nn.Linear(4, 1), torch.randn(200, 4)
        x[130, 1] = float("nan")
        for rows in x.split(8):
            model(rows).mean().backward()  # shows
            model.weight.data -= 0.1 * model.weight.grad
    """,
        budgets=LONG,
    )
    assert only_error(report).location.line == line_of("shows")


def test_a_script_that_skips_its_nan_steps_is_healthy():
    report = dry_run(NET, """
        x = torch.randn(200, 4)
        x[130, 1] = float("nan")
        for rows in x.split(8):
            if (loss := model(rows).mean()).isfinite():
                update(loss)
    """)  # fmt: skip
    assert report.ok
