"""`fxguard fix` edits a function only if all its callers ran."""

import textwrap
from dataclasses import replace

import pytest

from fxguard.cli import editing, notation
from fxguard.cli.request import Request
from projects import needs_columns, write

pytestmark = pytest.mark.usefixtures("project")

NET = """
def flat(t):
    return t.squeeze()


class Flat(nn.Module):
    def forward(self, t):
        return t.squeeze()


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc, self.is_wide = nn.Linear(4, 1), False
        self.layer = Flat()
        self.op = flat

    @staticmethod
    def drop(t):
        return t.squeeze()

    def scores(self, x):
        return {scores}

    def forward(self, x):
        return {body}

{more}
"""
ASKED = Request(
    "net.py:Net", False, notation.inputs(["4"], None), options={"batch": 2, "device": "cpu", "mode": "eval"}
)


def edits_of(body, method="", other="", asked=ASKED):
    """`method` is the body of a method `embed`, and `other` is a file of the project that nothing imports."""
    more = textwrap.indent(f"def embed(self, x):\n    {method}", "    ") if method else ""
    write("net.py", NET.format(body=body, more=more, scores="flat(self.fc(x))" if "scores" in body else "x"))
    write("tools/export.py", other)
    return editing.fix(asked, lambda *_, **__: None)[1]


@pytest.mark.parametrize(
    ("body", "method", "other", "caller"),
    [
        ("flat(self.fc(x))", "return list(map(flat, x))", "", "Net.embed at net.py:33"),
        ("flat(self.fc(x))", "return self.op(x)", "", "Net.embed"),
        ("self.scores(x)", "return self.scores(x[None])", "", "Net.embed"),
        ("self.layer(self.fc(x))", "return self.layer(x)", "", "Net.embed"),
        ("flat(self.fc(x))", "", "from net import flat as thin\ndef save(x):\n    return thin(x)", "save at tools/"),
        ("flat(self.fc(x))", "", "import net as models\nmodels.flat(torch.ones(2, 1, 2))", "tools/export.py:7"),
        ("self.drop(self.fc(x))", "", "def save(model, x):\n    return model.drop(x)", "save at tools/"),
        pytest.param(
            "flat(x[:, None]) if self.is_wide else flat(self.fc(x))", "", "", "Net.forward", marks=needs_columns
        ),
    ],
    ids=["as a value", "an alias", "a caller's caller", "a layer", "import as", "a module", "static", "a branch"],
)
def test_a_caller_that_did_not_run_is_named(body, method, other, caller):
    edits = edits_of(body, method, other)
    assert not edits.revisions and f"also used by {caller}" in edits.declined[0]


NAMESAKES = """
def flat(t):
    return t

class Other:
    def drop(self, x):
        return self.drop(flat(x))
"""


@pytest.mark.parametrize(
    ("body", "method", "other"),
    [
        ("self.op(self.fc(x)) + flat(x[:, :1]) + self.scores(x)", "flat = x\n    return flat", NAMESAKES),
        ("torch.utils.checkpoint.checkpoint(Net.drop, self.fc(x), use_reentrant=False)", "return self(x)", NAMESAKES),
        ("self.layer(self.fc(x))", "return self.layer.training", "from net import Net\nNet()(torch.ones(2, 4))"),
    ],
    ids=["a function", "a static method", "a layer"],
)
def test_an_edit_whose_callers_all_ran_is_made(body, method, other):
    edits = edits_of(body, method, other)
    assert edits.revisions and not edits.declined


def test_the_callers_of_the_checked_loss_do_not_hold_its_edit_back():
    loss = "def loss(y, target):\n    return (y.squeeze().softmax(0)[0] + target).sum()\n"
    write("net.py", f"{loss}def build():\n    return nn.Linear(4, 1), (torch.ones(2, 4), torch.ones(2))")
    write("train.py", "from net import loss\ndef train(model, x, y):\n    loss(model(x), y).backward()")
    asked = Request("net.py:build", False, loss="net.py:loss", options={"batch": 2})
    assert editing.fix(asked, lambda *_, **__: None)[1].revisions


def test_a_caller_that_another_listed_model_runs_has_run():
    other = "from net import flat\nclass Head(nn.Module):\n    def forward(self, x):\n        return flat(x[:, :1])"
    assert not edits_of("flat(self.fc(x))", other=other).revisions
    listed = replace(ASKED, model="tools/export.py:Head")
    assert edits_of("flat(self.fc(x))", other=other, asked=replace(ASKED, others=(listed,))).revisions
