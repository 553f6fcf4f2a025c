"""The tables of facts about ops and their shapes agree with torch."""

import inspect
import random

import pytest
import torch
import torch.nn.functional as F

import fxguard
from fuzz.drawn import FUNCTIONS, OPERANDS, draw_argument, make_argument
from fxguard.core import ops
from support import Net

#: What torch's schemas call the parameters that its Python functions call otherwise.
IN_SCHEMAS = {"self": "input", "split_size_or_sections": "split_size", "tensor": "input", "data": "input"}


def signatures(name):
    """The names of the parameters in each of torch's signatures for an op."""
    found = []
    if inspect.isfunction(function := getattr(F, name, None)):
        found.append(list(inspect.signature(function).parameters))
    if packet := getattr(torch.ops.aten, name, None):
        found += [[each.name for each in getattr(packet, form)._schema.arguments] for form in packet.overloads()]
    return [tuple(IN_SCHEMAS.get(parameter, parameter) for parameter in each) for each in found]


def test_each_ops_parameters_are_the_first_of_one_of_torchs_signatures():
    wrong = []
    for name, ours in ops.PARAMETERS.items():
        theirs = signatures(ops.plain_name(name))
        if not any(each[: len(ours)] == ours for each in theirs):
            wrong.append((name, ours, theirs))
    assert wrong == []


def ones(*shape):
    return torch.ones(shape)


#: Calls that have a shape rule, on an input whose first length is the batch, and whose others are 2.
ODD_CALLS = {
    "linear with a vector": lambda x: F.linear(x, ones(2)),
    "linear": lambda x: F.linear(x, ones(3, 2), ones(3)),
    "conv1d": lambda x: F.conv1d(x, ones(3, 2, 1)),
    "conv2d": lambda x: F.conv2d(x, ones(3, 2, 1, 1)),
    "max_pool1d": lambda x: F.max_pool1d(x, 2),
    "adaptive_avg_pool2d": lambda x: F.adaptive_avg_pool2d(x, 1),
    "layer_norm": lambda x: F.layer_norm(x, (2, 2)),
    "prelu": lambda x: F.prelu(x, ones(2)),
    "flatten": lambda x: x.flatten(0, -1) + ones(2 ** x.dim()),
    "add": lambda x: x + ones(2, 2),
    "add from the left": lambda x: ones(2, 1, 1) + x,
    "cat": lambda x: torch.cat([x, ones(*[2] * x.dim())], -1),
}


def works(call, shape):
    try:
        return call(torch.ones(shape)) is not None
    except (RuntimeError, ValueError, IndexError):
        return False


TAKEN = [(name, rank) for name in ODD_CALLS for rank in (1, 2, 3) if works(ODD_CALLS[name], [2] * rank)]


@pytest.mark.parametrize(("name", "rank"), TAKEN)
def test_a_shape_rule_proves_only_the_sizes_that_torch_takes(use_policy, name, rank):
    use_policy(spot_cost=0, largest_size_cost=0)
    call, sizes = ODD_CALLS[name], range(2, 12)
    model = Net(lambda _, x: call(x))
    report = fxguard.check(model, torch.randn([2] * rank), batch=sizes, mode="eval", select=[])
    assert list(report.failing) == [size for size in sizes if not works(call, [size] + [2] * (rank - 1))]


DRAWS = 40  # of arguments, for each function


def raises(function, arguments, values):
    try:
        function(*(make_argument(sort, key, values) for sort, key in arguments))
    except Exception:
        return True
    return False


def raises_for_some_floats(name):
    """Whether arguments that work between 0.1 and 0.9 raise with other values of the same shapes."""
    function, parameters, _ = FUNCTIONS[name]
    usual = 0.5 + 0.4 * torch.randn(6, 6, dtype=torch.float64).sin()
    rng = random.Random(name)
    for _ in range(DRAWS):
        operand = rng.choice(list(OPERANDS))
        arguments = [draw_argument(rng, parameter, operand) for parameter in parameters]
        if raises(function, arguments, usual):
            continue
        if any(raises(function, arguments, other) for other in (usual * 1000, -usual, usual * 0, usual * 0 + 1)):
            return True
    return False


@pytest.mark.filterwarnings("ignore")
def test_each_function_that_raises_for_some_floats_is_listed():
    raising = {ops.plain_name(FUNCTIONS[name][0].__name__) for name in FUNCTIONS if raises_for_some_floats(name)}
    assert "binary_cross_entropy" in raising
    assert raising - ops.RAISING_ON_VALUES == set()
