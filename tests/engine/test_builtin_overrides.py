"""Code that asks about a size's type takes the same path in a symbolic run as in a real one."""

import numbers
import types

import pytest
import torch

import fxguard
from fxguard.record import builtin_overrides
from support import Net

ODD_ONE = 301  # no spot check runs it
SIZES = range(1, 401)
ASKED = {
    "an int": lambda n: isinstance(n, int),
    "one of several types": lambda n: isinstance(n, (int, list)),
    "a union": lambda n: isinstance(n, int | None),
    "a number": lambda n: isinstance(n, numbers.Integral),
    "not a symbol": lambda n: not isinstance(n, torch.SymInt),
    "a ratio is a float": lambda n: isinstance(n / 2, float),
    "a comparison is a bool": lambda n: isinstance(n > 2, bool),
    "not a float": lambda n: not isinstance(n, float),
}


def failing_when(question, dim):
    return Net(lambda net, x: x.view(7, 11, 13) if question(x.size(dim)) and x.size(dim) == ODD_ONE else x).eval()


@pytest.mark.parametrize("question", ASKED.values(), ids=ASKED)
def test_a_branch_on_the_type_of_the_batch_size_is_followed(question):
    report = fxguard.check(failing_when(question, 0), torch.randn(4, 4), batch=SIZES, mode="eval", device="cpu")
    assert list(report.failing) == [ODD_ONE]


def test_a_branch_on_the_type_of_a_length_is_followed():
    model, axes = failing_when(ASKED["an int"], 1), {"length": SIZES}
    report = fxguard.check(model, torch.randn(4, 8), batch=4, dims="batch length", axes=axes, mode="eval", device="cpu")
    assert list(report.regions.failing.sizes("length")) == [ODD_ONE]


def module_of(source, **names):
    module = types.ModuleType("of_the_user")
    vars(module).update(names)
    exec(source, vars(module))
    return module


@pytest.mark.parametrize("call", ["is_odd_one(x.shape[0])", "helpers.is_odd_one(x.shape[0])"])
def test_a_helper_in_another_module_that_sees_no_tensor_is_followed(call):
    helpers = module_of(f"def is_odd_one(n): return isinstance(n, int) and n == {ODD_ONE}")
    imported = {"helpers": helpers} if call.startswith("helpers") else {"is_odd_one": helpers.is_odd_one}
    body = module_of(f"def body(net, x): return x.view(7, 11, 13) if {call} else x", **imported).body
    report = fxguard.check(Net(body).eval(), torch.randn(4, 4), batch=SIZES, mode="eval", device="cpu")
    assert list(report.failing) == [ODD_ONE]
    assert "isinstance" not in vars(helpers)


def test_a_modules_own_name_is_kept_and_the_rest_are_taken_back():
    namespace = {"len": max}
    with pytest.raises(KeyError), builtin_overrides.overridden_builtins([namespace, namespace]):
        assert namespace["len"] is max and namespace["isinstance"](1, int)
        raise KeyError
    assert namespace == {"len": max}
