"""Models that a released version saved. See stored/README.md."""

import copy
import io
import pickletools
import zipfile
from pathlib import Path

import pytest
import torch

from fxguard.core import tree
from support import reloaded, repair_classes

STORED = Path(__file__).parent.parent / "stored"
SAVED = {
    f"{name} ({file.stem})": saved
    for file in sorted(STORED.glob("repairs-*.pt"))
    for name, saved in torch.load(file, weights_only=False).items()
}


def load(content):
    return torch.load(io.BytesIO(content), weights_only=False)


@pytest.mark.parametrize("name", SAVED)
@pytest.mark.parametrize("then", [lambda model: model, copy.deepcopy, reloaded], ids=["as is", "copied", "saved"])
def test_a_saved_repair_still_gives_its_result(name, then):
    content, inputs, expected = SAVED[name]
    torch.testing.assert_close(tree.tensors(then(load(content))(*inputs)), expected, rtol=1e-3, atol=1e-4)


def test_every_repair_class_is_pinned():
    assert {name.split()[0] for name in SAVED} == set(repair_classes())
    assert all(name.split()[0].encode() in content for name, (content, _, _) in SAVED.items())


def import_paths(content):
    """The names of fxguard's that a saved model needs."""
    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        pickled = archive.read(next(name for name in archive.namelist() if name.endswith("data.pkl")))
    names = {argument for operation, argument, _ in pickletools.genops(pickled) if operation.name == "GLOBAL"}
    return {name for name in names if name.startswith("fxguard")}


def test_every_import_path_that_a_save_names_is_pinned():
    """If this fails after a class has moved, add a stored file that names its new path."""
    pinned, named = set(), set()
    for content, _, _ in SAVED.values():
        file = io.BytesIO()
        torch.save(load(content), file)
        pinned |= import_paths(content)
        named |= import_paths(file.getvalue())
    assert "fxguard.repair Site" in named and named - pinned == set()


def test_the_saved_zoo_still_gives_its_results():
    for name, (model, inputs, expected) in torch.load(STORED / "models-1.pt", weights_only=False).items():
        torch.testing.assert_close(model(*inputs), expected, rtol=1e-4, atol=1e-5, msg=name)


def test_a_model_of_our_layers_that_the_command_line_saved_still_gives_its_result():
    content, x, expected = torch.load(STORED / "saved-by-path-1.pt", weights_only=False)
    torch.testing.assert_close(load(content)(x), expected)
