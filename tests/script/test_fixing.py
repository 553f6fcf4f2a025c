"""`fxguard dry-run --fix` writes an edit only once a second dry run has shown that it works."""

from pathlib import Path

import pytest

import projects
from dry_runs import fixed, real_run, write

pytestmark = pytest.mark.slow

SCORES = """
    def scores(model, x):
        return model(x).squeeze()
"""
VALIDATES = """
    model = nn.Linear(4, 1)
    torch.cat([scores(model, x) for x in DataLoader(torch.randn(9, 4), 4)])
"""


def test_the_command_edits_the_loop_and_keeps_the_files_line_ends():
    write(SCORES, VALIDATES)
    before = Path("train.py").read_bytes().replace(b"\n", b"\r\n")
    Path("train.py").write_bytes(before)
    status, out, err = projects.run("dry-run --fix train.py")
    assert status == 0 and "Fixed 1 finding" in out, out + err
    assert Path("train.py").read_bytes() == before.replace(b".squeeze()", b".squeeze(-1)")
    assert "Never ran" not in out and real_run() is None


def test_a_model_in_another_file_and_the_loop_are_both_edited():
    net = """
        class Net(nn.Linear):
            def forward(self, x):
                return super().forward(x).squeeze()
    """
    write(net, name="net.py")
    write(
        "from net import Net\nnet = Net(4, 1)\ntorch.cat([net(x) for x in DataLoader(torch.randn(9, 4), 4)])\n",
        SCORES,
        VALIDATES,
    )
    edits = fixed()
    assert edits.report.ok and len(edits.made) == 2
    assert all(b"squeeze(-1)" in revision.new for revision in edits.revisions.values())
    assert "squeeze(-1)" not in Path("net.py").read_text() + Path("train.py").read_text()


def test_a_later_error_does_not_hold_the_edit_back():
    write(SCORES, VALIDATES, "for x in DataLoader(torch.randn(9, 4), 4):\n    model(x).topk(2, 0)\n")
    edits = fixed()
    assert len(edits.made) == 1 and len(edits.report.errors) == 1


@pytest.mark.parametrize(
    ("rest", "reason"),
    [
        ("assert scores(model, torch.ones(1, 4)).dim() == 0\n", "after the edit the script fails"),
        ("def predict(x):\n    return scores(model, x)\n", "which did not run"),
        ("scores(nn.Linear(4, 3), torch.ones(2, 1, 4))\n", "tensors of another form"),
    ],
)
def test_an_edit_that_may_not_suit_another_caller_is_declined(rest, reason):
    write(SCORES, VALIDATES, rest)
    edits = fixed()
    assert not edits.revisions and reason in edits.report.errors[0].not_edited
