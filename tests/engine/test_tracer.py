"""A graph does what the Python forward does, whatever changes after it was traced. Each test changes one thing."""

import abc
import copy
import dataclasses
import enum
import functools
import types
import typing

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import fx, nn

import fxguard
from fxguard.emit.build import build
from fxguard.emit.emit import Graphs, emit
from fxguard.emit.plain import is_traced
from fxguard.emit.trace import forward as forwards
from fxguard.emit.trace.scan import Untraceable
from support import reloaded, same

X = torch.randn(4, 4)
GAIN, BUILT_IN = 2.0, torch.tanh


def squash(x):
    return x.tanh()


def traced(model, **arguments):
    patched = emit(model, [], Graphs(arguments={"": arguments}))
    assert is_traced(patched), build(model)  # which raises with the reason
    return patched


def seeded(call, *args, **kwargs):
    torch.manual_seed(1)
    return call(*args, **kwargs)


@pytest.fixture
def python_calls(monkeypatch):
    """The modules whose Python forward has run in place of their graph."""
    calls, run = [], forwards._HELPERS["_fxguard_python"]
    monkeypatch.setitem(forwards._HELPERS, "_fxguard_python", lambda m, *rest: calls.append(m) or run(m, *rest))
    return calls


class Settings(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers, self.extra, self.norm = nn.ModuleList([nn.Linear(4, 4), nn.Tanh()]), None, nn.LayerNorm(4)
        self.scale, self.repeats, self.kind, self.flag, self.shifts = 2.0, 2, "relu", True, [1, 2]
        self.config, self.act = types.SimpleNamespace(negate=False, bias=1.0), torch.sin

    def finish(self, x):
        return squash(BUILT_IN(self.act(x))) * GAIN

    def forward(self, x):
        for layer in self.layers:
            x = layer(x)
        for _ in range(self.repeats):
            x = F.dropout(x, 0.5, self.training) * self.scale + self.config.bias
        for shift in self.shifts:
            x = (x - shift).square() - 1
        if self.kind in ("relu", "clamp") and self.flag:
            x = x.sin()
        if self.config.negate:
            x = -x
        if isinstance(self.layers[0], nn.Linear) and not hasattr(self, "plain") and not torch.jit.is_tracing():
            x = x.roll(1, 1)
        if self.norm:
            x = self.norm(x)
        return self.finish(x if self.extra is None else self.extra(x))


class Backwards(nn.ModuleList):
    def __iter__(self):
        return reversed(list(super().__iter__()))


READ_AT_RUN_TIME = {
    "mode": lambda m: m.eval(),
    "number": lambda m: setattr(m, "scale", 3.0),
    "number in a config": lambda m: setattr(m, "config", types.SimpleNamespace(negate=False, bias=5.0)),
    "function": lambda m: setattr(m, "act", torch.cos),
    "layer": lambda m: m.layers.__setitem__(1, nn.Sigmoid()),
}
ASSUMED = {
    "new layer": lambda m: m.layers.append(nn.Sigmoid()),
    "layer in an empty slot": lambda m: setattr(m, "extra", nn.Sigmoid()),
    "emptied slot": lambda m: setattr(m, "norm", None),
    "count": lambda m: setattr(m, "repeats", 1),
    "word": lambda m: setattr(m, "kind", "none"),
    "flag": lambda m: setattr(m, "flag", False),
    "list": lambda m: setattr(m, "shifts", [*m.shifts, 3]),
    "flag in a config": lambda m: setattr(m, "config", types.SimpleNamespace(negate=True, bias=1.0)),
    "class": lambda m: m.layers.__setitem__(0, nn.Identity()),
    "new attribute": lambda m: setattr(m, "plain", 1),
    "method": lambda m: setattr(m, "finish", torch.tanh),
    "array for a list": lambda m: setattr(m, "shifts", np.array([1, 3])),
    "container of another class": lambda m: setattr(m, "layers", Backwards(m.layers)),
    "list for a container": lambda m: vars(m).update(layers=[m._modules.pop("layers")[0]]),
}


@pytest.mark.parametrize("name", [*READ_AT_RUN_TIME, *ASSUMED])
def test_nothing_is_frozen_into_the_graph(name, python_calls):
    model = Settings()
    patched, before = traced(copy.deepcopy(model)), seeded(model, X)
    same(seeded(patched, X), before, exact=True)
    for either in (model, patched):
        {**READ_AT_RUN_TIME, **ASSUMED}[name](either)
    want = seeded(model, X)
    assert not torch.equal(want, before)
    same(seeded(patched, X), want, exact=True)
    assert python_calls == ([patched] if name in ASSUMED else [])
    if is_traced(copy.deepcopy(patched)):
        same(seeded(fx.Interpreter(patched).run, X), want, exact=True)  # asking for the graph traces it again
    else:
        assert name in ("array for a list", "container of another class", "list for a container")


def test_nor_is_a_global_or_a_list_that_is_edited_in_place(monkeypatch):
    changes = [
        lambda m: monkeypatch.setitem(globals(), "GAIN", 7.0),
        lambda m: monkeypatch.setitem(globals(), "squash", torch.sigmoid),
        lambda m: m.shifts.append(9),
        lambda m: monkeypatch.setitem(globals(), "BUILT_IN", torch.cos),
        lambda m: monkeypatch.setattr(Settings, "finish", lambda self, x: x),
        lambda m: monkeypatch.setattr(Settings, "forward", lambda self, x: x),
    ]
    for change in changes:
        model = Settings()
        patched = traced(model)
        change(model)
        same(seeded(patched, X), seeded(model, X), exact=True)


def test_a_number_that_becomes_an_equal_parameter_gets_its_gradient():
    patched = traced(module_with("return x / max(self.heat, 0.01)", heat=1.0))
    patched.heat = nn.Parameter(torch.tensor(1.0))
    patched(X).sum().backward()
    same(patched.heat.grad, -X.sum())


def test_a_hook_that_is_there_may_change_anything():
    model = module_with("y = self[0](x)\nreturn y if self.kept is None else -y", kept=None)
    build(model)
    model[0].register_forward_hook(lambda *_: None)
    with pytest.raises(Untraceable, match="an earlier call may have changed"):
        build(model)


@pytest.mark.parametrize("read", ["self.level", "LEVEL"])
def test_what_changes_while_the_graph_runs_is_never_passed_over(read):
    patched = traced(module_with(f"y = self[0](x)\nreturn -y if {read} else y", level=0))

    def raise_it(*_):
        patched.level = type(patched).forward.__globals__["LEVEL"] = 1

    handle = patched[0].register_forward_hook(raise_it)
    with pytest.raises(fxguard.errors.PatchError, match=f"`{read}` changed while the forward ran"):
        patched(X)
    handle.remove()
    same(patched(X), -patched[0](X), exact=True)


def test_only_the_graph_that_was_delivered_runs_in_place_of_the_python(python_calls):
    patched = traced(Settings())
    for version in (copy.copy(patched), copy.deepcopy(patched), reloaded(patched)):
        version(X)
    assert not python_calls
    patched.flag = False
    for version in (copy.deepcopy(patched), reloaded(patched), patched):
        assert "sin()" not in version.code and is_traced(version)
        version(X)
        assert python_calls.pop() is version


class Optional(nn.Linear):
    def forward(self, x, mask=None, /, gain=1.0, *, negate=False, offset, **unused):
        y = super().forward(x) * gain + offset
        if mask is not None:
            y = y * mask
        return -y if negate else y


@pytest.mark.parametrize("traced_for", [{}, {"mask": ..., "negate": True}])
def test_optional_and_keyword_only_parameters(traced_for, python_calls):
    model = Optional(4, 4)
    patched = reloaded(traced(model, **traced_for))
    for mask in (None, X):
        for negate in (False, True):
            python_calls.clear()
            want = model(X, mask, negate=negate, offset=2)
            same(patched(X, mask, negate=negate, offset=2), want, exact=True)
            is_the_traced_call = (mask is not None) == negate == bool(traced_for)
            assert bool(python_calls) != is_the_traced_call
            if is_the_traced_call:
                same(fx.Interpreter(patched).run(X, mask, 1.0, negate, 2), want, exact=True)
            else:
                with pytest.raises(AssertionError, match="this graph is for"):
                    fx.Interpreter(patched).run(X, mask, 1.0, negate, 2)
    same(patched(X, offset=1, other=3), model(X, offset=1), exact=True)
    with pytest.raises(TypeError, match="offset"):
        patched(X)


def module_with(source, **attributes):
    scope = {
        "torch": torch,
        "nn": nn,
        "F": F,
        "COUNTS": [],
        "LEVEL": 0,
        "helper": lambda items: items.pop(),
        "last": lambda items: items[-1],
    }
    exec(
        f"class M(nn.Sequential):\n def forward(self, x, other=None):\n  {source.replace(chr(10), chr(10) + '  ')}",
        scope,
    )
    model = scope["M"](nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4))
    for name, value in attributes.items():
        setattr(model, name, value)
    return model


@pytest.mark.parametrize(
    "source",
    [
        "return super().forward(x)",
        "return super(M, self).forward(x) + nn.Sequential.forward(self, x)",
        "return sum(layer(x) for layer in self.children())",
        "return torch.cat([layer(x) for layer in reversed(self)], 1)",
        "for layer in self[1:]: x = layer(x)\nreturn x",
        "for i in range(len(self)): x = getattr(self, f'{i}')(x)\nreturn x",
        "rows, width = x.shape\nreturn {'y': x.view(rows, width // 2, 2)[..., 0], 'n': width}",
        "act = getattr(self, 'act', None)\nreturn x if act is None else act(x)",
        "return last([x, -x])",
        "items = []\nout = dict(items=items, y=x)\nitems.append(-x)\nreturn out",
        "if other is None: other = x * 2\nreturn x - other",
        "y = x.clone()\ny[:, 0] = float('inf')\ny += 1\nreturn y.clamp(max=5)",
        "getattr, slice, input = 1, 2, 3\nreturn x[:, 1:].T * getattr * slice * input",
    ],
)
def test_what_is_traced_gives_the_same_result(source):
    model = module_with(source)
    patched = traced(model)
    for call in (patched, fx.Interpreter(patched).run):
        same(call(X), model(X), exact=True)


class Mode(enum.IntEnum):
    ONE = 1


@pytest.mark.parametrize(
    ("source", "reason"),
    [
        ("return x if self.training else -x", "depends on `self.training`"),
        ("return x if x.sum() > 0 else -x", "depends on a shape or a value"),
        ("y = self[0](x)\nreturn x if y is None else y", "depends on"),
        ("other = x.grad\nreturn x if other is None else other", "depends on"),
        ("for _ in range(2):\n if other is None: other = x.grad\nreturn x", "depends on"),
        ("y = self[0](x)\nreturn y if self[0].in_features == 4 else x", "an earlier call may have changed"),
        ("self.log.append(1)\nreturn x if len(self.log) > 1 else -x", "depends on a shape or a value|earlier call"),
        ("return x if other is x else -x", "uses `is` with something other"),
        ("self.last = x\nreturn x", "assigns to the attribute `last`"),
        ("COUNTS.append(1)\nreturn x", "depends on the global `COUNTS`"),
        ("items = [x, -x]\nhelper(items)\nreturn items[-1]", "passes a list"),
        ("items = []\nself.table['a'] = items\nitems.append(x)\nreturn x", "passes a list"),
        ("items = []\nself[0](x, {'losses': items})\nreturn sum(items)", "passes a list"),
        ("items = [x]\nsetattr(self, 'kept', items)\nitems.append(x)\nreturn x", "passes a list"),
        ("items = [x]\nself.table.put(items)\nitems.append(x)\nreturn x", "passes a list"),
        ("items = [x]\nitems += x.chunk(2)\nreturn items", "adds to a list"),
        ("return self[0](x) + sum(self.log)", "an earlier call may have changed"),
        ("with torch.no_grad(): return x * 2", "`with` or `try`"),
        ("n = m = x.size(0)\nn += 1\nreturn x * m", r"after `\+=`"),
        ("return x * len(f'{x.shape}')", "depends on `x.shape`"),
        ("return x if self.mode == 1 else -x", "depends on a shape or a value"),
    ],
)
def test_what_could_differ_stays_python_and_says_why(source, reason):
    model = module_with(source, log=[], table={}, mode=Mode.ONE)
    with pytest.raises(Untraceable, match=reason) as raised:
        build(model)
    assert raised.value.line >= 3
    assert model.log == [] and model.table == {}


def test_a_parameter_is_never_taken_for_something_else_of_its_name():
    class Upper(nn.Module):
        def forward(self, X, x):
            return X - 2 * x

    class Shadowing(nn.Sequential):
        def forward(self, x, type=2):
            return self[0][0](x) * type

    same(emit(Upper(), [])(X, -X), 3 * X)
    same(emit(Shadowing(nn.Sequential(nn.Identity())), [])(X), 2 * X)


def test_tracing_runs_no_property_of_the_models():
    class Counting(nn.Linear):
        reads = 0

        @property
        def gain(self):
            Counting.reads += 1
            return Counting.reads

        def forward(self, x):
            return x * self.gain

    patched = traced(Counting(4, 4))
    assert Counting.reads == 0
    same([patched(X), patched(X)], [X, 2 * X], exact=True)


def unusual_models():
    class Base(nn.Module):
        def __init__(self):
            super().__init__()
            self.fc = nn.Linear(4, 4)

        def forward(self, x):
            return self.fc(x)

    class Registry(Base):
        def __init_subclass__(cls, *, name):
            pass

    class Sealing(type):
        def __new__(cls, name, bases, body):
            if any(isinstance(base, Sealing) for base in bases):
                raise TypeError("sealed")
            return super().__new__(cls, name, bases, body)

    class Slotted(Base):
        __slots__ = ("gain",)

        def __init__(self):
            super().__init__()
            self.gain = 3

        def forward(self, x):
            return self.fc(x) * self.gain

    class Frozen(Base):
        def __setattr__(self, name, value):
            if name not in ("fc", "training"):
                raise AttributeError("frozen")
            super().__setattr__(name, value)

    class Delegating(Base):
        def __getattr__(self, name):
            try:
                return super().__getattr__(name)
            except AttributeError:
                return getattr(super().__getattr__("fc"), name)

        def forward(self, x):
            return self.fc(x) * self.in_features

    @dataclasses.dataclass(eq=False)
    class Fields(Base):
        gain: float = 2.0

        def __post_init__(self):
            super().__init__()

    def like(name, *bases, **body):
        return types.new_class(name, (Base, *bases), exec_body=lambda namespace: namespace.update(body))()

    def holding(name, value, forward):
        model = like(f"Holding {name}", forward=forward)
        setattr(model, name, value)
        return model

    return [
        Registry(), Sealing("Sealed", (Base,), {})(), Slotted(), Frozen(), Delegating(), Fields(),
        like("Abstract", abc.ABC), like("Generic", typing.Generic[typing.TypeVar("T")]),
        like("This", forward=lambda this, self: this.fc(self)),
        like("Static", forward=staticmethod(lambda x: x * 2)),
        like("Partial", forward=functools.partialmethod(lambda self, gain, x: self.fc(x) * gain, 3)),
        like("Decorated", forward=torch.no_grad()(Base.forward)),
        like("OnlyCall", __call__=lambda self, x: self.fc(x) + 1, forward=nn.Module.forward),
        like("Recompile", recompile=lambda self: 2, forward=lambda self, x: self.fc(x) * self.recompile()),
        like("Property", code=property(lambda self: 5), forward=lambda self, x: self.fc(x) * self.code),
        holding("self", nn.Tanh(), lambda self, x: self.fc(self.self(x))),
        holding("graph", torch.eye(4), lambda self, x: self.fc(x) @ self.graph),
        holding("graph", nn.Tanh(), lambda self, x: self.graph(x)),
        holding("meta", 3, lambda self, x: x * self.meta),
        holding("in", nn.Tanh(), lambda self, x: getattr(self, "in")(x)),
    ]  # fmt: skip


@pytest.mark.parametrize("model", unusual_models(), ids=lambda model: type(model).__name__)
def test_an_unusual_class_comes_back_whole(model):
    patched = emit(model, [])
    assert isinstance(patched, fx.GraphModule) and isinstance(patched, type(model))
    same(patched(X), model(X), exact=True)
    if not hasattr(type(model), "__slots__") or "gain" not in type(model).__slots__:  # torch's own copy drops a slot
        same(copy.deepcopy(patched)(X), model(X), exact=True)


def test_a_module_that_has_graph_modules_own_attribute_keeps_its_class():
    model = nn.Linear(4, 4)
    model._graph = "mine"
    patched = emit(model, [])
    assert patched._graph == "mine" and torch.equal(patched(X), model(X))
