"""Hooks that know their module by identity work on the patched model."""

import copy
import functools
import weakref

import pytest
import torch
from torch import nn

from support import norm_net, reloaded
from tool_models import X, patch

ONE = X[:1]
NAMES, SEEN = {}, []


def note(module, *_):
    SEEN.append(NAMES[module])


def by_a_global(model):
    NAMES.update({module: name for name, module in model.named_modules()})
    return note, SEEN


def by_id(model):
    names, seen = {id(module): name for name, module in model.named_modules()}, []
    return lambda module, *_: seen.append(names[id(module)]), seen


def by_a_partial(model):
    def hook(names, seen, module, *_):
        seen.append(names[module])

    seen = []
    return functools.partial(hook, weakref.WeakKeyDictionary({m: n for n, m in model.named_modules()}), seen), seen


def by_a_table_and_the_parent(model):
    names, seen = {module: name for name, module in model.named_modules()}, []
    return lambda module, *_: seen.append((names[module], module is model[0][1])), seen


class Recorder:
    def __init__(self, model):
        self.layers, self.seen, self.calls = list(model.named_modules()), [], 0

    def __call__(self, module, *_):
        self.calls += 1
        self.seen.extend(name for name, layer in self.layers if module is layer)


def by_an_object(model):
    recorder = Recorder(model)
    return recorder, recorder.seen


def by_a_method(model):
    recorder = Recorder(model)
    return recorder.__call__, recorder.seen


@pytest.mark.many_cases
@pytest.mark.parametrize(
    "make", [by_a_global, by_id, by_a_partial, by_a_table_and_the_parent, by_an_object, by_a_method]
)
def test_each_kind_of_hook_knows_its_module(make):
    model = nn.Sequential(norm_net())
    hook, seen = make(model)
    for module in model.modules():
        module.register_forward_pre_hook(hook)
        module.register_forward_hook(hook)
        module.register_full_backward_hook(hook)
    model(X.clone().requires_grad_()).sum().backward()
    expected, patched = list(seen), patch(model, X)
    seen.clear()
    patched(ONE.clone().requires_grad_()).sum().backward()
    assert seen == expected and len(seen) == 18


def test_the_users_own_object_hears_the_calls_until_its_handle_is_removed():
    model = norm_net()
    recorder = Recorder(model)
    handle = model[1].register_forward_hook(recorder)
    patched = patch(model, X)
    for version in (patched, copy.deepcopy(patched), reloaded(patched)):  # a copy has its own, as the original's has
        version(ONE)
    handle.remove()
    patched(ONE)
    assert (recorder.calls, recorder.seen) == (1, ["1"])


def test_the_handle_of_a_hook_that_closes_over_its_layer_removes_it():
    model, seen = norm_net(), []
    layer = model[1]
    handle = layer.register_forward_hook(lambda module, *_: seen.append(module is layer))
    patched = patch(model, X)
    patched(ONE)
    handle.remove()
    patched(ONE)
    assert seen == [True]


def test_such_a_hook_reads_and_writes_the_patched_modules_state():
    model = norm_net()
    scales = {model[1]: 2.0}

    def hook(module, args, output):
        module.last = output * (scales[module] if module.training else 0)
        return module.last

    model[1].register_forward_hook(hook)
    patched = patch(model, X)
    torch.compiler.reset()
    compiled = torch.compile(patched, backend="eager")
    compiled(ONE)
    assert patched.eval()[1].last.any()
    for call in (patched, compiled):
        assert torch.equal(call(ONE)[0], model[3].bias) and not patched[1].last.any()
    assert model[1].training and not hasattr(model[1], "last")


def test_a_hook_that_only_looks_its_module_up_adds_no_graph_break():
    model = norm_net()
    scales = {model[1]: 0.0}
    model[1].register_forward_hook(lambda module, args, output: output * scales[module])
    torch.compiler.reset()
    assert torch.equal(torch.compile(patch(model, X), backend="eager", fullgraph=True)(ONE)[0], model[3].bias)


def test_a_table_that_the_model_keeps_follows_the_copy():
    class Tapped(nn.Sequential):
        def __init__(self):
            super().__init__(*norm_net())
            self.names, self.ids = {self[1]: "norm"}, {id(self[1]): "norm"}
            self[1].register_forward_hook(self.keep)

        def keep(self, module, args, output):
            self.kept = self.names[module], self.ids[id(module)]

    patched = patch(Tapped(), X)
    patched(ONE)
    assert patched.kept == ("norm", "norm")
