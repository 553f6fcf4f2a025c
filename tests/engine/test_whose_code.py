"""One test says whose code a file is."""

import json

import numpy as np
import pytest
import torch

import fxguard.api
from fxguard.core.code import Owner, owner_of_file


@pytest.mark.parametrize(
    ("file", "owner"),
    [
        (json.__file__, Owner.PYTHON),
        (torch.nn.functional.__file__, Owner.TORCH),
        (fxguard.api.__file__, Owner.FXGUARD),
        (np.__file__, Owner.LIBRARY),
        (__file__, Owner.USER),
    ],
    ids=["json", "torch", "fxguard", "numpy", "this test"],
)
def test_each_file_has_its_owner(file, owner):
    assert owner_of_file(file) is owner


def test_a_library_in_any_folder_is_known_by_its_installers_record(tmp_path):
    for name in ("library/model.py", "library-1.0.dist-info/RECORD", "mine/model.py"):
        (tmp_path / name).parent.mkdir()
        (tmp_path / name).write_text("library/model.py,sha256=0,1\n" if name.endswith("RECORD") else "")
    assert owner_of_file(str(tmp_path / "library" / "model.py")) is Owner.LIBRARY
    assert owner_of_file(str(tmp_path / "mine" / "model.py")) is Owner.USER
