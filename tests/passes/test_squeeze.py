import pytest
import torch

from support import Net, clean, hold

X = torch.randn(4, 4)


@pytest.mark.parametrize(
    ("body", "right"),
    [
        (lambda m, x: m.fc(x)[:, None, :, None].squeeze().softmax(1), lambda m, x: m.fc(x).softmax(1)),
        (lambda m, x: torch.squeeze(m.fc(x)[:, :1]), lambda m, x: m.fc(x)[:, 0]),
        (lambda m, x: m.fc(x).squeeze(0).flip(0).view(-1, 4), lambda m, x: m.fc(x).flip(0)),
    ],
    ids=["raises", "shape", "values"],
)
def test_the_batch_axis_is_kept(body, right):
    hold(Net(body), X, "FXG201", [1], right=right)


def test_a_replica_with_one_row():
    model, failing = Net(lambda m, x: m.fc(x)[:, :1].squeeze()), [1, 2, 3, 4, 5, 7, 10, 13]
    hold(model, X, "FXG201", failing, right=lambda m, x: m.fc(x)[:, 0], batch=16, replicas=4)


@pytest.mark.parametrize(
    "body",
    [
        lambda m, x: m.fc(x)[:, :1].squeeze(1),
        lambda m, x: m.fc(x)[:, :1].squeeze().sum(),
        lambda m, x: torch.atleast_2d(m.fc(x)[..., None].squeeze()),
    ],
)
def test_a_harmless_squeeze_is_left_alone(body):
    clean(Net(body), X)
