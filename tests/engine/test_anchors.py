"""A saved repair is loaded into code that has changed since."""

import importlib
import pickle
import sys

import pytest
import torch

import fxguard
from fxguard.emit import calls
from fxguard.errors import PatchError
from support import norm_net, same

X = torch.randn(4, 4)
HEAD = "import torch\nimport edited_helpers\nfrom torch import nn\n"
POOL = "def pool(x):\n    return x[..., None].squeeze()\n"
TWO = """
class Net(nn.Linear):
    def forward(self, x):
        rows = super().forward(x)[..., None]
        one = self.bias[None]
        a = rows.squeeze()
        b = one.squeeze()
        return a + b
"""
BY_NAME = "class Net(nn.Linear):\n    def forward(self, x):\n        return {}(super().forward(x))\n"


@pytest.fixture
def edit(tmp_path, monkeypatch):
    """Saves a patched model, rewrites its source, and gives what loads it."""
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def load(source, helpers):
        (tmp_path / "edited_net.py").write_text(HEAD + source)
        (tmp_path / "edited_helpers.py").write_text(helpers)
        (tmp_path / "edited_other.py").write_text(POOL)
        for name in ("edited_net", "edited_helpers", "edited_other"):
            sys.modules.pop(name, None)
        importlib.invalidate_caches()
        return importlib.import_module("edited_net")

    def save_then_edit(before, after, helpers_after=POOL):
        patched, report = fxguard.transform(load(before, POOL).Net(4, 4), X, batch=4, device="cpu")
        assert report.ok and list(report.failing) == [1]
        saved = pickle.dumps(patched)
        load(after, helpers_after)
        return lambda: pickle.loads(saved)(X[:1])

    return save_then_edit


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("a = rows.squeeze()\n        b = one.squeeze()", "b = one.squeeze()\n        a = rows.squeeze()"),
        ("rows.squeeze()", "rows.squeeze(0)"),
        ("[..., None]", "[None]"),
        ("return a + b", "return (a + b).squeeze()"),
        ("a = rows", "rows = rows.mT\n        a = rows"),
    ],
    ids=["swapped lines", "another argument", "another operand", "one more call", "a step before it"],
)
def test_a_change_to_the_call_or_what_feeds_it_is_refused(edit, old, new):
    with pytest.raises(PatchError, match=r"edited_net\.forward has changed"):
        edit(TWO, TWO.replace(old, new))()


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("class", "# a comment\n\n\nclass"),
        ("rows", "features"),
        ("one = self.bias[None]", "one = self.bias[None] * 2"),
        ("return a + b", "return torch.relu(a - b)"),
    ],
)
def test_any_other_change_keeps_the_repair(edit, old, new):
    assert edit(TWO, TWO.replace(old, new))().shape == (1, 4)


@pytest.mark.parametrize(
    ("before", "after"),
    [
        (POOL + BY_NAME.format("pool"), "from edited_other import pool\n" + BY_NAME.format("pool")),
        (BY_NAME.format("edited_helpers.pool"), BY_NAME.format("edited_helpers.pool")),
    ],
)
def test_a_helper_that_has_moved_is_missed(edit, before, after):
    with pytest.raises(PatchError, match="pool has been moved"):
        edit(before, after, helpers_after="from edited_other import pool\n")()


def test_another_forward_is_refused(edit):
    with pytest.raises(PatchError, match="no longer runs"):
        edit(TWO, "class Net(nn.Linear):\n    pass\n")()


def test_code_that_cannot_be_parsed_is_found_and_not_repaired(monkeypatch):
    def unknown(code):
        raise NotImplementedError("a new opcode")

    monkeypatch.setattr(calls.Bytecode, "from_code", unknown)
    for cache in ("_tables", "_answers"):
        monkeypatch.setattr(calls, cache, {})
    model = norm_net()
    patched, report = fxguard.transform(model, X, batch=4, device="cpu")
    (finding,) = report.findings
    assert list(report.remaining) == [1] and finding.code == "FXG101" and "bytecode" in finding.not_repaired
    same(patched.eval()(X), model.eval()(X), exact=True)
