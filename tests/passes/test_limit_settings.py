"""The table of limits says where each number is from, and what older versions wrote keeps working."""

import json
import pickle
import re
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

import fxguard
from fxguard.rules import limits
from support import Net, same

# What the first `fxguard probe` writes where it finds every limit as shipped.
FIRST_PROBE = {
    **dict.fromkeys(["attention-dropout", "attention-backward", "attention-flash", "reflect-1d"], 65535),
    **dict.fromkeys(["fractional-pool", "eigvalsh", "batch-norm-cudnn"], 65535),
    **dict.fromkeys(["reflect-2d", "replicate-2d", "bilinear", "nearest", "batch-norm-elements"], 2147483647),
    "grid-sample": 1376235,
    "cdist": 1048575,
    "cdist-backward": 880802,
    "batch-norm-rows": 880801,
}


@pytest.fixture
def written(tmp_path):
    def write(limits):
        path = tmp_path / "limits.json"
        path.write_text(json.dumps({"gpu": "a GPU", "torch": "2", "limits": limits, "not_measured": {}}))
        return path

    return write


def numbers(own=None):
    return {name: limit.most for name, limit in limits.table(own).items()}


def first_failure(body, limits, mode="eval"):
    options = {"target": "cuda", "device": "cpu", "mode": mode, "settings": {"cuda-limit.limits": limits}}
    return fxguard.check(Net(body), torch.randn(2, 4), batch=2**22, **options).failing.first


def against(columns):
    return lambda m, x: torch.cdist(m.fc(x), x.new_ones(columns, 4), p=1)


def large_grid(m, x):
    return F.grid_sample(x.view(-1, 1, 2, 2), x.new_zeros(len(x), 16, 16, 2), align_corners=True)


def test_the_docs_give_each_limit_s_basis():
    page = (Path(__file__).parents[2] / "docs" / "cuda.md").read_text("utf-8")
    documented = dict(re.findall(r"^\| `([\w-]+)` \|.*\| (Measured|Source|Reported)[^|]*\|$", page, re.MULTILINE))
    assert documented == {name: limit.basis.title() for name, limit in limits.table().items()}


def test_a_finding_says_when_its_limit_was_not_measured():
    report = fxguard.check(Net(large_grid), torch.randn(2, 4), batch=70_000, target="cuda", device="cpu")
    assert "reported by users of torch, not measured" in report.findings[0].suggestion


def test_an_older_probe_that_confirmed_everything_changes_nothing(written):
    assert numbers(written(FIRST_PROBE)) == numbers()


@pytest.mark.parametrize(("name", "mode"), [("cdist", "eval"), ("cdist-backward", "train")])
def test_older_numbers_for_cdist_are_rows_against_2048(name, mode, written):
    table = written({name: 1000})
    assert [first_failure(against(n), table, mode) for n in (1024, 2048, 4096)] == [2001, 1001, 501]


def test_an_older_probe_still_lifts_a_limit(written):
    assert not first_failure(against(2048), written({"cdist": None}))
    assert numbers(written({"cdist": None, "cdist-distances": 7}))["cdist-distances"] == 7


@pytest.mark.parametrize("name", ["cdist", "cdist-backward"])
def test_a_mapping_with_an_older_name_is_told_the_new_ones(name):
    with pytest.raises(fxguard.UsageError, match=f"bad limit '{name}'.* {name}-distances"):
        numbers({name: 1000})


def test_the_limit_of_small_grids_caps_large_ones_and_does_not_lift_them(written):
    assert first_failure(large_grid, written({"grid-sample": 1000})) == 1001
    assert first_failure(large_grid, {"grid-sample": None}) == 65_536


def saved(op, most, of):
    """A SplitRows as the first release pickles it: its class, and these three attributes."""
    state = f"(dVop\nV{op}\nsVmost\nI{most}\nsVof\nV{of}\ns"
    return pickle.loads(f"\x80\x02cfxguard.passes.split_ops\nSplitRows\n)\x81{state}b.".encode("latin-1"))


POINTS, IMAGES = torch.randn(8, 3), torch.randn(8, 2, 2, 2)


@pytest.mark.parametrize(
    ("function", "most", "of", "args", "pieces"),
    [
        (torch.cdist, 4, "rows", (POINTS, POINTS, 1), [4, 4]),
        (torch.cdist, 4, "rows", (IMAGES, IMAGES, 1), [8]),
        (F.scaled_dot_product_attention, 2, "rows", (IMAGES,) * 3, [2] * 4),
        (F.scaled_dot_product_attention, 4, "rows", (IMAGES[:, 0],) * 3, [4, 4]),
        (F.pad, 64, "elements", (IMAGES, (1, 1, 0, 0), "reflect"), [4, 4]),
        (F.interpolate, 64, "elements", (IMAGES, None, 2), [2] * 4),
        (F.grid_sample, 4, "rows", (IMAGES, IMAGES, "bilinear", "zeros", True), [4, 4]),
        (torch.linalg.eigvalsh, 8, "rows", (IMAGES, "U"), [8, 8]),
    ],
)
def test_a_repair_saved_by_the_first_release_cuts_as_it_did(function, most, of, args, pieces):
    seen = []

    def call(*args, **kwargs):
        seen.append(len((*args, *kwargs.values())[0]))
        return function(*args, **kwargs)

    same(saved(function.__name__, most, of)(None, call, *args), function(*args))
    assert seen == pieces
