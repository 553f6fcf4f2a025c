import pytest

from fxguard import UsageError
from fxguard.cli import notation


@pytest.mark.parametrize(
    "text",
    [
        "3x224x224",
        "3,224,224",
        "(3, 224, 224)",
        "Bx3x224x224",
        "[B, 3, 224, 224]",
        "3×224×224",
        " 3 X 224 X 224 ",
        "3 224 224",
    ],
)
def test_a_shape_as_people_type_it(text):
    assert [spec.shape for spec in notation.inputs([text], None)] == [(None, 3, 224, 224)]


@pytest.mark.parametrize(
    "texts",
    [
        ["ids=128:int64", "mask=Bx128:bool"],
        ["ids=128:long mask=128:bool"],
        ["ids=128:int64,mask=(128,):bool"],
        ["ids=128:int64; mask=128:bool"],
    ],
)
def test_several_inputs(texts):
    assert list(map(str, notation.inputs(texts, None))) == ["ids=(B, 128) int64", "mask=(B, 128) bool"]


def test_the_batch_on_another_axis_or_on_none():
    assert [s.shape for s in notation.inputs(["9x4 9xBx4", "5x5:fixed"], 1)] == [(9, None, 4), (9, None, 4), (5, 5)]


@pytest.mark.parametrize("text", ["", "3x2.5", "BxBx3", "3x0", "3:int65", "a=3 a=4", "1a=3"])
def test_a_bad_input_is_refused(text):
    with pytest.raises(UsageError):
        notation.inputs([text], None)


@pytest.mark.parametrize(
    ("text", "sizes"),
    [
        ("256", 256),
        ("1-256", [range(1, 257)]),
        ("1..256", [range(1, 257)]),
        ("1, 2, 117", [range(n, n + 1) for n in (1, 2, 117)]),
    ],
)
def test_sizes(text, sizes):
    assert notation.sizes(text) == sizes


@pytest.mark.parametrize(
    ("text", "words"),
    [("1,024", "ambiguous"), ("0", "start at 1"), ("9-3", "upward"), ("-4", "cannot read"), ("", "no batch")],
)
def test_bad_sizes_are_refused(text, words):
    with pytest.raises(UsageError, match=words):
        notation.sizes(text)


@pytest.mark.parametrize("text", ["65,536", "1-65,536", "1, 65,536", "16,384", "2,500,000", "1,000"])
def test_a_comma_that_may_mark_thousands_is_ambiguous(text):
    with pytest.raises(UsageError, match="ambiguous"):
        notation.sizes(text)


@pytest.mark.parametrize("text", ["65, 536", "64,128", "1,2,117", "100,200,300"])
def test_a_list_that_can_be_nothing_else_is_read(text):
    assert [sizes.start for sizes in notation.sizes(text)] == list(map(int, text.split(",")))


@pytest.mark.parametrize("text", ["3x8,4x8", "3,8x8"])
def test_a_shape_with_both_x_and_commas_is_ambiguous(text):
    with pytest.raises(UsageError, match="ambiguous"):
        notation.inputs([text], None)
