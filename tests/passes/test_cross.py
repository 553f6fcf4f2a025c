import torch

from support import Net, clean, hold

X = torch.randn(4, 4)


def test_it_crosses_along_the_usual_axis():
    def right(m, x):
        return torch.linalg.cross(x[:, :3], m.fc(x)[:, 1:])

    hold(Net(lambda m, x: x[:, :3].cross(m.fc(x)[:, 1:])), X, "FXG204", [3], right=right)


def test_near_misses():
    clean(Net(lambda m, x: torch.cross(x[:, :3], m.fc(x)[:, 1:], dim=1)), X)
    clean(Net(lambda m, x: torch.cross(x[:, :3].T, m.fc(x)[:, 1:].T).T), X)
