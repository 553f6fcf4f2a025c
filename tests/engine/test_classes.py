"""A model of any class is transformed, and its copies keep what was set on it."""

import abc
import copy
import pickle
from typing import Generic, Protocol, TypeVar

import pytest
import torch
from torch import fx, nn

import fxguard
from fxguard.emit import graph
from support import norm_net, reloaded, same
from tool_models import X, patch

ONE = X[:1]
T = TypeVar("T")
COPIERS = [copy.copy, copy.deepcopy, reloaded]


class Base(nn.Module):
    def __init__(self):
        nn.Module.__init__(self)
        self.net = norm_net()

    def forward(self, x):
        return self.net(x)[..., None].squeeze()


class Scores(Protocol):
    def forward(self, x): ...


class NoDict:
    __slots__ = ()


class Sealed(type):
    def __setattr__(cls, name, value):
        raise TypeError("this class is sealed")


class Abstract(abc.ABC, Base):
    subclasses = []

    def __init_subclass__(cls):
        cls.subclasses.append(cls)


class Typed(Generic[T], Base):
    pass


class Declared(Scores, Base):
    __init__, forward = Base.__init__, Base.forward


class Mixed(NoDict, Base):
    pass


class Slotted(abc.ABC, Base):
    __slots__ = ("size",)


class Closed(Base, metaclass=Sealed):
    pass


@pytest.mark.many_cases
@pytest.mark.parametrize("cls", [Abstract, Typed, Declared, Mixed, Slotted, Closed])
def test_a_class_with_other_bases_becomes_a_graph_module(cls):
    patched = patch(cls(), X)
    for version in (patched, *(copier(patched) for copier in COPIERS)):
        assert isinstance(version, fx.GraphModule) and isinstance(version, cls) and "keep_axes(" in version.code
        assert version(ONE).shape == (1, 2)
    assert not Abstract.subclasses


@pytest.mark.parametrize("failing", ["derive", "_class_body", "PatchedModule.recompile"])
def test_a_module_that_cannot_be_given_its_graph_keeps_its_repairs(failing, monkeypatch):
    monkeypatch.setattr(f"{graph.__name__}.{failing}", None)
    patched, report = fxguard.transform(Base(), X, batch=4, device="cpu")
    assert report.ok and type(patched) is Base and "cannot become a GraphModule" in report.notes[0]
    assert reloaded(patched)(ONE).shape == patched(ONE).shape == (1, 2)


@pytest.fixture(scope="module")
def template():
    return patch(Base(), X)


@pytest.mark.parametrize("name", ["meta", "graph", "code", "print_readable"])
def test_an_attribute_with_a_name_of_graph_modules_is_kept(template, name):
    patched = copy.deepcopy(template)
    setattr(patched, name, {"classes": 3})
    for version in (patched, *(copier(patched) for copier in COPIERS), reloaded(reloaded(patched))):
        assert getattr(version, name) == {"classes": 3} and version(ONE).shape == (1, 2)


def test_a_note_in_meta_is_saved_if_it_can_be(template):
    patched = copy.deepcopy(template)
    patched.meta["classes"] = 3
    assert reloaded(patched).meta == {"classes": 3}
    patched.meta["pass"] = lambda: None
    assert reloaded(patched).meta == {}


@pytest.mark.parametrize("copier", COPIERS)
def test_a_copy_that_is_made_in_inference_mode_runs(template, copier):
    for model in (template, nn.Sequential(fxguard.nn.BatchNorm1d(4))):
        with torch.inference_mode():
            twin = copier(copy.deepcopy(model))
            assert twin(X).isfinite().all() and twin(ONE).isfinite().all()


@pytest.mark.parametrize("inplace", [False, True])
def test_a_model_that_is_transformed_in_inference_mode_trains(inplace):
    model = Base()
    with torch.inference_mode():
        patched = patch(model, X, inplace=inplace)
    for rows in (X, ONE):
        patched(rows).sum().backward()
    assert model.net[3].weight.grad.any()


class Rebuilt(Base):
    def __getstate__(self):
        return {"weights": self.state_dict()}

    def __setstate__(self, state):
        self.__init__()
        self.load_state_dict(state["weights"])

    def forward(self, x):
        return self.net(x) if self.training else x


def with_weights(cls, weights):
    model = cls()
    model.load_state_dict(weights)
    return model


class Reduced(Base):
    forward = Rebuilt.forward

    def __reduce__(self):
        return with_weights, (Reduced, self.state_dict())

    def __deepcopy__(self, memo):
        return with_weights(Reduced, self.state_dict())


@pytest.mark.parametrize(
    ("build", "inplace"),
    [
        (Rebuilt, True),
        (Reduced, True),
        (lambda: nn.Sequential(Rebuilt()), False),
        (lambda: nn.Sequential(Reduced()), False),
    ],
)
def test_a_module_that_rebuilds_its_layers_when_it_is_copied_stays_repaired(build, inplace):
    patched = patch(build(), X, inplace=inplace)
    for version in (copy.deepcopy(patched), pickle.loads(pickle.dumps(reloaded(patched)))):
        assert isinstance(version, fx.GraphModule) != inplace
        same(version(ONE), patched(ONE), exact=True)
