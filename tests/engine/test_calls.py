"""All that reads or edits bytecode. Needs no torch, so that it can run on every supported Python."""

import contextlib
import math
import sys
import types
from dataclasses import replace

import pytest

from fxguard.emit.calls import call_at, nested_code, redirect, redirect_identity_tests, require_unchanged
from fxguard.emit.trace.scan import Untraceable, scan

frames = []


def spy(*args, **kwargs):
    frame = sys._getframe(1)
    frames.append((frame.f_code, frame.f_lasti))
    return sum(args) + sum(kwargs.values())


class Base:
    spy = staticmethod(spy)

    def __truediv__(self, other):
        frame = sys._getframe(1)
        frames.append((frame.f_code, frame.f_lasti))
        return other


holder = Base()
module = sys.modules[__name__]


class Child(Base):
    def by_super(self, x):
        return super().spy(x)


def by_global(x):
    return spy(x, abs(x) if x else 0)


def by_method(x):
    return holder.spy(x or 1, k=math.floor(x))


def by_star(x):
    return module.spy(*[x, x], **{"k": 1})  # noqa: PIE804


def by_local(x, fn=spy):
    y = x
    return y + fn()


def by_subscript(x):
    return [spy][0](x)


def in_comprehension(x):
    return sum([spy(i) for i in range(1)]) + x


def in_generator(x):
    return sum(spy(i, x) for i in range(1))


def in_lambda(x):
    return (lambda y=2: spy(y))() + x


def in_handler(x):
    with contextlib.nullcontext():
        try:
            raise KeyError
        except KeyError:
            for _ in range(1):
                x = holder.spy(x, *[v for v in (1, 2)])  # noqa: C416
    return x


def by_division(x):
    return 1 + holder / x


def closure():
    fn = spy
    return lambda x: fn(x)


FUNCTIONS = [
    by_global, by_method, by_star, by_local, by_subscript, in_comprehension, in_generator, in_lambda, in_handler,
    by_division, closure(), Child().by_super,
]  # fmt: skip


@pytest.mark.parametrize("function", FUNCTIONS, ids=lambda f: f.__name__)
def test_the_running_call_is_found_and_redirected(function):
    frames.clear()
    expected = function(3)
    plain = getattr(function, "__func__", function)
    name = call_at(plain.__code__, *frames[0])
    inner = []

    def hook(target, *other):
        def redirected(*args, **kwargs):
            frame = sys._getframe(1 + len(other))
            inner.append((frame.f_code, frame.f_lasti))
            return (getattr(target, name.name) if name.attribute else target)(*args, **kwargs) + 100

        if other:
            target = target.__truediv__
            return redirected(*other)
        return redirected

    code = redirect(plain.__code__, id(plain.__code__), (name,))
    cells = (*(plain.__closure__ or ()), types.CellType(hook))
    copy = types.FunctionType(code, plain.__globals__, None, plain.__defaults__, cells)
    assert copy(*([function.__self__] if plain is not function else []), 3) == expected + 100
    assert call_at(code, *inner[0]) == name
    assert function(3) == expected


def test_only_the_named_one_of_two_calls_on_a_line_is_redirected():
    def twice(x):
        return spy(x), spy(x)

    frames.clear()
    twice(1)
    name = call_at(twice.__code__, *frames[1])
    code = redirect(twice.__code__, id(twice.__code__), (name,))
    copy = types.FunctionType(code, globals(), None, None, (types.CellType(lambda f: lambda x: "hooked"),))
    assert copy(1) == (1, "hooked")
    assert [c.co_firstlineno for c in nested_code(code)] == [twice.__code__.co_firstlineno]


@pytest.mark.slow
def test_a_large_function_keeps_its_lines_and_can_be_profiled():
    tests = "".join(f"    if x == {n}:\n        x = [{', '.join(['x.real'] * 40)}]\n" for n in range(10, 310))
    scope = {"spy": spy}
    exec(f"def large(x):\n{tests}\n\n    return spy(x)", scope)
    original = scope["large"].__code__
    frames.clear()
    scope["large"](1)
    code = redirect(original, id(original), (call_at(original, *frames[0]),))
    assert list(code.co_lines())[-1][1] == len(code.co_code)
    hook = types.CellType(lambda _: lambda x: sys._getframe(1).f_lineno)
    assert types.FunctionType(code, scope, None, None, (hook,))(1) == 604


def anchor(source):
    """The name of the call of `spy` in a function with this body."""
    function = function_with(source)
    frames.clear()
    function(1, 2)
    return function.__code__, call_at(function.__code__, *frames[0])


@pytest.mark.parametrize(
    ("other", "is_changed"),
    [
        ("\n\nc, d = x + 1, y\nunused = abs(y)\nfor i in range(2):\n    z = spy(c, k=[1, 2][i])", False),
        ("a, b = x + 2, y\nfor i in range(2):\n    z = spy(a, k=[1, 2][i])", True),
        ("a, b = x - 1, y\nfor i in range(2):\n    z = spy(a, k=[1, 2][i])", True),
        ("a, b = x + 1, y\nfor i in range(2):\n    z = spy(b, k=[1, 2][i])", True),
        ("a, b = x + 1, y\nfor i in range(2):\n    z = spy(a, j=[1, 2][i])", True),
        ("a, b = x + 1, y\nfor i in range(1):\n    z = spy(a, k=[1, 2][i])", True),
    ],
)
def test_an_anchor_notices_what_feeds_its_call(other, is_changed):
    _, name = anchor("a, b = x + 1, y\nfor i in range(2):\n    z = spy(a, k=[1, 2][i])")
    code, _ = anchor(other)
    with pytest.raises(LookupError) if is_changed else contextlib.nullcontext():
        require_unchanged(code, (name,))
    require_unchanged(code, (replace(name, operands=""), replace(name, operands="2.7:0")))  # there is no telling


def function_with(body):
    scope = {"spy": spy}
    exec("def f(x, y):\n    " + body.replace("\n", "\n    "), scope)
    return scope["f"]


@pytest.mark.parametrize(
    "body",
    [
        "return 1 if x is None else 2",
        "return 1 if x is not None else 2",
        "return x is not None, x is y",
        "return [1 for _ in range(2) if x is None]",
        "return (lambda: (x if y else y) is None)()",
        "for x in (x, x):\n    if x is None: continue\n    y += 1\nreturn y",
        "while x is not None: x = y = None\nreturn y",
    ],
)
def test_each_identity_test_asks_the_hook(body):
    function, like_none = function_with(body), object()
    hook = types.CellType(lambda a, b: (None if a is like_none else a) is b)
    code = redirect_identity_tests(function.__code__, id(function.__code__))
    copy = types.FunctionType(code, function.__globals__, None, None, (hook,))
    assert copy(like_none, 5) == function(None, 5) != function(5, 5) == copy(5, 5)


@pytest.mark.parametrize("body", ["try: return x\nexcept KeyError: return y", "with x: return y", "global z; z = 1"])
def test_a_scan_refuses_what_no_graph_can_hold(body):
    with pytest.raises(Untraceable) as raised:
        scan(function_with(body).__code__)
    assert raised.value.line >= 2
    assert scan(function_with("return [sum(i for i in y) for _ in spy(x)]").__code__) == {"sum", "spy"}
