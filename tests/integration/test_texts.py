"""Each rule's report reads as its stored copy does. After a change, run `make texts` and read the diff."""

import re

import pytest
import torch

from fxguard.confine import landlock
from fxguard.diagnose import registry
from projects import needs_columns
from texts import HERE, MODELS, SCRIPTS, text_of

MARKS = {"FXG404": [pytest.mark.libraries]}
JARGON = re.compile(r"\bnode \w|outline|fxguard_\w+\(|\b1 (samples|rows|steps)|\bin \d+ \(|proven from shapes")


def stored(name):
    return (HERE / f"{name}.txt").read_text("utf-8")


@needs_columns
@pytest.mark.slow
@pytest.mark.default_policy
@pytest.mark.skipif(not torch.__version__.startswith("2.14."), reason="the texts hold the errors of torch 2.14")
@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=MARKS.get(name, [])) for name in sorted({*MODELS, *SCRIPTS})]
)
def test_the_text_is_the_stored_one(name):
    if name == "FXG404":
        pytest.importorskip("torchvision")
    if name in SCRIPTS and not landlock.version():
        pytest.skip("needs Landlock")
    assert without_the_guard(text_of(name)) == without_the_guard(stored(name))


def without_the_guard(text):
    """An older kernel's is named in the scope."""
    return re.sub(r" Guarded by [^.]*\.", "", " ".join(text.split()))


@pytest.mark.parametrize("code", [rule.code for rule in registry.installed()])
def test_each_rule_has_a_text_in_plain_words(code):
    assert re.search(rf"^{code} ", stored(code), re.MULTILINE) and not JARGON.search(stored(code))


@pytest.mark.parametrize("name", ["healthy", "dry-run-healthy"])
def test_a_healthy_job_gets_one_line_of_scope_and_its_verdict(name):
    assert len(stored(name).splitlines()) == 2
