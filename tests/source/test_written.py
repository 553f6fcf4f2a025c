import pytest

from fxguard.rules import Written


def written(text):
    return Written(text, frozenset({"torch", "F"}))


@pytest.mark.parametrize("text", ["x.sum(1)", "torch.sum(x, 1)", "sum(x, dim=1)", "x + 1", "x[1]", "torch.a.sum(x, 1)"])
def test_operands_are_counted_alike_in_every_form(text):
    assert [written(text).operand(0).text, written(text).operand(1, "dim").text] == ["x", "1"]


@pytest.mark.parametrize(
    ("text", "first"), [("(a + b).sum()", "(a + b)"), ("a - b - c", "a - b"), ("torch.ones(2).sum()", "torch.ones(2)")]
)
def test_the_first_operand_is_whole(text, first):
    assert written(text).operand(0).text == first


@pytest.mark.parametrize(
    ("text", "new"),
    [
        ("a.cross(b)", "a.cross(b, dim=1)"),
        ("torch.cross(a, b, dim = None)", "torch.cross(a, b, dim = 1)"),
        ("torch.cross(a, b, None)", "torch.cross(a, b, 1)"),
        ("torch.cross(\n  é,  # one\n  b,  # two\n)", "torch.cross(\n  é,  # one\n  b, dim=1,  # two\n)"),
    ],
)
def test_an_argument_is_replaced_or_added(text, new):
    assert written(text).with_operand(2, "dim", 1).text == new


@pytest.mark.parametrize(
    ("text", "new"),
    [
        ("x.squeeze()", "x.squeeze(1)"),
        ("x.squeeze(0, 1)", "x.squeeze(1)"),
        ("x.squeeze(dim=(0, 1))", "x.squeeze(1)"),
        ("torch.squeeze(input=x)", "torch.squeeze(input=x, dim=1)"),
        ("torch.squeeze(f(x))", "torch.squeeze(f(x), 1)"),
        ("torch.squeeze(x, dim=0)", "torch.squeeze(x, 1)"),
    ],
)
def test_all_arguments_but_the_tensor_are_replaced(text, new):
    assert written(text).with_arguments("dim", 1).text == new


@pytest.mark.parametrize(
    ("text", "path", "new"),
    [
        ("a + b", (), "(a + b).T"),
        ("a, (b, -c)", (1, 1), "a, (b, (-c).T)"),
        ("{'a': [a], 'b': b}", ("a", 0), "{'a': [a.T], 'b': b}"),
        ("Output(logits, loss=loss)", ("loss",), "Output(logits, loss=loss.T)"),
    ],
)
def test_an_item_is_changed_where_it_is_listed(text, path, new):
    assert written(text).with_item(path, lambda item: item.then(".T")).text == new


@pytest.mark.parametrize("text", ["x.squeeze(*dims)", "x.squeeze(**options)", "x"])
def test_what_is_not_written_out_is_not_guessed(text):
    with pytest.raises(LookupError):
        written(text).with_arguments("dim", 1)
