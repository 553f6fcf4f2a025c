"""Checkpoints and model files as people have them."""

import argparse
import collections
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

from fxguard import UsageError
from fxguard.cli import importing, sources, weights
from fxguard.cli.request import Request
from projects import run, write
from support import same

pytestmark = pytest.mark.usefixtures("project")


def net():
    return nn.Sequential(collections.OrderedDict(fc1=nn.Linear(2, 2), norm=nn.BatchNorm1d(2)))


STATE, OTHER = net().state_dict(), net().state_dict()


def under(prefix, state=STATE):
    return {prefix + key: value for key, value in state.items()}


class Node(dict):
    pass


class CallsAFunction:
    def __reduce__(self):
        return exec, ("open('ran', 'w')",)


FORMS = {
    "stacked prefixes": under("module._orig_mod."),
    "a compiled child": {key.replace(".", "._orig_mod."): value for key, value in STATE.items()},
    "Lightning": {"state_dict": {**under("net."), "loss.weight": torch.ones(3)}, "hparams": Node(lr=1)},
    "a loss beside them": {**STATE, "criterion.weight": torch.ones(3)},
    "objects": {"weights": STATE, "args": argparse.Namespace(lr=0.1), "best": np.float64(0.9), "curve": np.ones(2)},
    "an average too": {"ema": OTHER, "model": STATE, "optimizer": {"state": {0: {"step": torch.ones(())}}}},
    "containers": Node(model=STATE, history=collections.deque([1, 2]), groups=collections.defaultdict(list, a=[1])),
    "a parallel child": {key.replace("fc1.", "fc1.module."): value for key, value in STATE.items()},
    "a list": [{"step": 1}, {"generator": under("module.")}],
    "code": {"model": STATE, "hook": CallsAFunction()},
}


@pytest.mark.parametrize("form", FORMS)
def test_the_weights_are_found(form):
    torch.save(FORMS[form], "last.ckpt")
    weights.load(model := net(), "last.ckpt")
    same(model.state_dict(), STATE, exact=True)
    assert not Path("ran").exists()


def reads_the_old_format():
    torch.save({}, "empty.pt", _use_new_zipfile_serialization=False)
    try:
        return torch.load("empty.pt", weights_only=True) == {}
    except pickle.UnpicklingError:
        return False


def test_the_old_format_and_a_wrapped_model():
    torch.save(FORMS["objects"], "old.pt", _use_new_zipfile_serialization=False)
    if not reads_the_old_format():
        with pytest.raises(UsageError, match="before torch 1.6.*weights_only=False"):
            weights.load(net(), "old.pt")
        torch.save(torch.load("old.pt", weights_only=False), "old.pt")
    weights.load(model := nn.DataParallel(net()), "old.pt")
    same(model.module.state_dict(), STATE, exact=True)


class Versioned(nn.Linear):
    _version = 2

    def _load_from_state_dict(self, state, prefix, metadata, *args):
        self.loaded_as = metadata.get("version")
        super()._load_from_state_dict(state, prefix, metadata, *args)


@pytest.mark.parametrize("wrap", [lambda model: model, lambda model: nn.ModuleDict({"net": nn.DataParallel(model)})])
def test_a_layer_is_told_the_version_that_the_file_has(wrap):
    old = nn.Sequential(Versioned(2, 2))
    old[0]._version = 1
    torch.save(wrap(old).state_dict(), "a.pt")
    weights.load(model := nn.Sequential(Versioned(2, 2)), "a.pt")
    assert model[0].loaded_as == 1


@pytest.mark.parametrize(
    "content",
    [
        {"model": under("fc.", nn.Linear(2, 5).state_dict()), "ema": under("fc.", nn.Linear(2, 2).state_dict())},
        under("head.", nn.Linear(2, 2).state_dict()),
    ],
)
def test_other_weights_are_not_taken_because_they_fit(content):
    torch.save(content, "a.pt")
    with pytest.raises(UsageError, match="do not match"):
        weights.load(nn.ModuleDict({"fc": nn.Linear(2, 2)}), "a.pt")


def test_what_was_left_out_is_noted():
    torch.save(FORMS["a loss beside them"], "a.pt")
    assert weights.load(net(), "a.pt") == ["Weights: a.pt. The model has no use for criterion.weight."]


def test_two_copies_need_a_key():
    torch.save({"state_dict": {**under("student."), **under("teacher.", OTHER)}}, "a.pt")
    with pytest.raises(UsageError, match="state_dict.student, state_dict.teacher with --weights-key"):
        weights.load(net(), "a.pt")
    weights.load(model := net(), "a.pt", "teacher")
    same(model.state_dict(), OTHER, exact=True)
    with pytest.raises(UsageError, match="no weights under 'ema'"):
        weights.load(model, "a.pt", "ema")


@pytest.mark.parametrize(
    "state",
    [{**STATE, "fc2.weight": torch.ones(1)}, {**STATE, "fc1.weight": torch.ones(1)}, dict(list(STATE.items())[1:])],
    ids=["one more layer", "another shape", "one key fewer"],
)
def test_another_models_weights_are_refused(state):
    torch.save(under("model.", state), "a.pt")
    with pytest.raises(UsageError, match="do not match the model"):
        weights.load(net(), "a.pt")


@pytest.mark.parametrize("is_zip", [True, False])
@pytest.mark.parametrize("share", [0, 0.2, 0.99])
def test_a_truncated_file_is_called_that(is_zip, share):
    torch.save(STATE, "a.pt", _use_new_zipfile_serialization=is_zip)
    content = Path("a.pt").read_bytes()
    Path("a.pt").write_bytes(content[: int(len(content) * share)])
    with pytest.raises(UsageError, match="truncated" if is_zip or reads_the_old_format() else "truncated|1.6"):
        weights.load(net(), "a.pt")


def test_a_git_lfs_pointer_is_called_that():
    write("a.safetensors", "version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 1\n")
    with pytest.raises(UsageError, match="Git LFS pointer"):
        weights.load(net(), "a.safetensors")


@pytest.mark.libraries
def test_transformers_own_file_with_tied_weights():
    transformers = pytest.importorskip("transformers")
    config = transformers.GPT2Config(n_layer=1, n_head=1, n_embd=4, vocab_size=9, bos_token_id=0, eos_token_id=0)
    trained = transformers.GPT2LMHeadModel(config)
    for saved in (trained, trained.transformer):
        saved.save_pretrained("out")
        weights.load(model := transformers.GPT2LMHeadModel(config), "out/model.safetensors")
        same(model.state_dict(), trained.state_dict(), exact=True)
    Path("cut.safetensors").write_bytes(Path("out/model.safetensors").read_bytes()[:-9])
    with pytest.raises(UsageError, match="truncated"):
        weights.load(model, "cut.safetensors")


@pytest.mark.libraries
def test_a_named_models_report_states_its_input():
    pytest.importorskip("torchvision")
    assert "(B, 3, 224, 224) float32" in sources.load(Request("torchvision:squeezenet1_1", False)).notes[0]


def load(reference, **fields):
    with importing.fresh(".", ()):
        return sources.load(Request(reference, False, **fields))


BUILD = "def build():\n    return Layer(4, 2), torch.ones(2, 4)\n"
LAYER = "class Layer(nn.Linear):\n    pass\n"


@pytest.mark.parametrize(
    ("model", "statement", "layers"),
    [
        ("models/net.py", "from .layers import Layer", "models/layers.py"),
        ("src/models/net.py", "from ..layers import Layer", "src/layers.py"),
        ("my-models.v2/net.py", "from .layers import Layer", "my-models.v2/layers.py"),
        ("types/net.py", "from .layers import Layer", "types/layers.py"),
        ("net.py", "from .layers import Layer", "layers.py"),
        ("models/net.py", "from layers import Layer", "models/layers.py"),
    ],
)
def test_a_model_file_finds_its_neighbours(model, statement, layers):
    write(layers, LAYER)
    write(model, f"{statement}\n{BUILD}")
    assert type(load(f"{model}:build").model).__name__ == "Layer"


@pytest.mark.slow
def test_what_save_writes_loads_in_another_process():
    write("some-nets/layers.py", LAYER)
    text = "from layers import Layer\nclass Net(nn.Sequential):\n    pass\n"
    write("some-nets/types.py", f"{text}def build():\n    return Net(Layer(4, 2), nn.BatchNorm1d(2))")
    assert run("report some-nets/types.py:build -i 4 -b 2 --save p.pt")[0] == 0
    code = "import torch; assert torch.load('p.pt', weights_only=False)(torch.ones(1, 4)).shape == (1, 2)"
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize(
    ("parameters", "arguments"), [("config", []), ("width, c: 'GPTConfig'", []), ("cfg", [("cfg", "a.yaml")])]
)
def test_a_constructor_that_wants_a_config_is_told_to_have_a_factory(parameters, arguments):
    write("net.py", f"class Net(nn.Module):\n    def __init__(self, {parameters}):\n        cfg.width")
    with pytest.raises(UsageError, match="Write a factory.*net.py:build"):
        load("net.py:Net", arguments=arguments)


@pytest.mark.parametrize("update", ["torch.optim.SGD(model.parameters()).step()", "pass"])
def test_a_file_that_trains_when_imported_is_stopped(update):
    loop = f"for _ in range(99):\n    model(torch.ones(4)).sum().backward()\n    {update}\n"
    write("train.py", f"model = nn.Linear(4, 1)\n{loop}torch.save(model, 'best.pt')")
    with pytest.raises(UsageError, match=r"train.py trains when it is imported \(at train.py:[89]\).*__main__"):
        load("train.py:model")
    assert not Path("best.pt").exists()


def test_a_file_may_test_itself_and_a_factory_may_train():
    step = "model(torch.ones(4)).sum().backward()"
    factory = f"def build():\n    for _ in range(9):\n        {step}\n    torch.optim.SGD(model.parameters()).step()\n"
    write("net.py", f"model = nn.Linear(4, 1)\n{step}\n{factory}    return model, torch.ones(2, 4)")
    assert load("net.py:build").model.bias.grad == 10


def test_a_script_that_parses_arguments_is_called_that():
    write("train.py", "import argparse\nargparse.ArgumentParser().error('--data is required')")
    with pytest.raises(UsageError, match="runs as a script"):
        load("train.py:model")
