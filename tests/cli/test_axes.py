"""Axes on the command line."""

import pytest
from click.testing import CliRunner
from torch import nn

import fxguard
from fxguard.cli import libraries, notation, sources
from fxguard.cli.main import main
from fxguard.cli.request import Request
from fxguard.errors import UsageError


def read(shapes, *axes):
    specs = notation.inputs([shapes] if shapes else [], None)
    return [spec.shape for spec in specs], notation.axes(list(axes), specs)


@pytest.mark.parametrize("shape", ["Bx3xSxS", "3xSxS", "(B, 3, S, S)"])
@pytest.mark.parametrize("axis", ["S=32-512", "s = 32..512"])
def test_a_letter_in_a_shape_is_an_axis(shape, axis):
    assert read(shape, axis) == ([(None, 3, "S", "S")], {"S": [range(32, 513)]})


def test_several_axes_may_share_a_flag():
    assert read("3xHxW", "H=8,16, W=64")[1] == {"H": [range(8, 9), range(16, 17)], "W": 64}


@pytest.mark.parametrize(
    ("shape", "axes", "words"),
    [
        ("3xSxS", [], "'S' in '3xSxS' is an axis with no sizes"),
        ("3x8x8", ["S=9"], "no input has the axis 'S'"),
        ("3xS", ["S"], "write NAME=SIZES"),
        ("3xS", ["S=9", "S=10"], "given twice"),
        ("3xS", ["S=9-2"], "holds no S size"),
        ("Nx3", ["N=9"], "N stands for the batch"),
    ],
)
def test_a_bad_axis_is_named(shape, axes, words):
    with pytest.raises(UsageError, match=words):
        read(shape, *axes)


@pytest.mark.slow
def test_the_command_sweeps_an_axis():
    result = CliRunner().invoke(main, "check torch.nn:MaxPool2d -a 4 -i Bx3xSxS --axis S=2-20 -b 3 --mode eval")
    assert result.exit_code == 1 and "Fails when S is at most 3." in result.stdout


def test_an_example_of_one_size_keeps_its_axes():
    options = {"axes": {"S": 20}}
    specs, arguments = notation.inputs(["SxBx3"], None), [(None, 0)]
    loaded = sources.load(Request("torch.nn:Softmax", False, specs, arguments, example_size=5, options=options))
    report = fxguard.check(loaded.model, loaded.example, batch=2, device="cpu", **options, **loaded.options)
    assert loaded.example[0].shape == (16, 5, 3) and "(S, B, 3)" in report.scope


VIDEO = libraries.LibraryModel(nn.Identity(), None, {0: "batch _ frames height width"})


@pytest.mark.parametrize(
    ("names", "pattern"),
    [(["side"], "batch _ _ side side"), (["S", "T"], "batch _ T S S"), (["H", "width"], "batch _ _ H width")],
)
def test_a_library_s_model_knows_its_axes(names, pattern):
    assert libraries.dims_for(VIDEO, names, "video") == {0: pattern}


@pytest.mark.parametrize(
    ("names", "words"), [(["length"], "no axis 'length': pass side or frames"), (["side", "H"], "both the height")]
)
def test_an_axis_that_such_a_model_lacks_is_named(names, words):
    with pytest.raises(UsageError, match=words):
        libraries.dims_for(VIDEO, names, "video")
