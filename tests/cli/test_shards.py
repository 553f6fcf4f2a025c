"""Checkpoints in several files, and those that transformers renames on loading."""

import json
import pickle
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from click.testing import CliRunner
from torch import nn

from fxguard import UsageError
from fxguard.cli import libraries, weights
from fxguard.cli.main import main
from support import norm_net, same

pytestmark = [pytest.mark.usefixtures("project"), pytest.mark.filterwarnings("ignore:torch.distributed is")]
SMALL = {"num_hidden_layers": 1, "hidden_size": 8, "num_attention_heads": 2, "intermediate_size": 8}


def assert_loads(path, saved, model=None, key=None):
    model = model or norm_net()
    weights.load(model, path, key)
    same(model.state_dict(), saved.state_dict(), exact=True)


def save_indexed(model):
    Path("out").mkdir()
    places = {key: f"pytorch_model-0000{1 + i % 2}-of-00002.bin" for i, key in enumerate(model.state_dict())}
    for file in set(places.values()):
        torch.save({key: value for key, value in model.state_dict().items() if places[key] == file}, f"out/{file}")
    Path("out/pytorch_model.bin.index.json").write_text(json.dumps({"metadata": {}, "weight_map": places}))
    torch.save({"state": {}}, "out/optimizer.pt")


@pytest.mark.parametrize("path", ["out", "out/pytorch_model.bin.index.json", "out/pytorch_model-00002-of-00002.bin"])
def test_an_index_with_its_shards(path):
    save_indexed(saved := norm_net())
    assert_loads(path, saved)


def test_a_shard_that_is_missing_and_an_index_that_is_damaged_are_named():
    save_indexed(norm_net())
    Path("out/pytorch_model-00001-of-00002.bin").unlink()
    with pytest.raises(UsageError, match="lists the shard 'pytorch_model-00001-of-00002.bin', which is not"):
        weights.load(norm_net(), "out")
    Path("out/pytorch_model.bin.index.json").write_text("{")
    with pytest.raises(UsageError, match="as an index of shards"):
        weights.load(norm_net(), "out")


@pytest.mark.slow
def test_a_folder_with_no_checkpoint_says_what_to_name():
    Path("out").mkdir()
    result = CliRunner().invoke(main, ["check", "zoo:lenet", "--weights", "out"])
    assert result.exit_code == 2 and "is a folder" in result.output


@pytest.mark.parametrize("path", ["out", "out/.metadata", "out/__0_0.distcp"])
def test_a_distributed_checkpoint(path):
    saved, average = norm_net(), norm_net()
    dcp.save({"model": saved.state_dict(), "ema": average.state_dict(), "epoch": 3}, checkpoint_id="out")
    assert_loads(path, saved)
    assert_loads(path, average, key="ema")


class CallsAFunction:
    def __reduce__(self):
        return exec, ("open('ran', 'w')",)


def test_no_code_of_a_distributed_checkpoint_runs():
    saved = norm_net()
    dcp.save({"model": saved.state_dict(), "hook": CallsAFunction()}, checkpoint_id="out")
    metadata = pickle.loads(Path("out/.metadata").read_bytes())
    metadata.planner_data = CallsAFunction()
    Path("out/.metadata").write_bytes(pickle.dumps(metadata))
    assert_loads("out", saved)
    assert not Path("ran").exists()
    Path("out/__0_0.distcp").unlink()
    with pytest.raises(UsageError, match="distributed checkpoint.*__0_0.distcp"):
        weights.load(norm_net(), "out")


def of_transformers(name):
    transformers = pytest.importorskip("transformers")
    if name == "ViT":
        return transformers.ViTForImageClassification(transformers.ViTConfig(**SMALL, image_size=32))
    if name == "GPT-2":
        return transformers.GPT2LMHeadModel(transformers.GPT2Config(n_layer=1, n_embd=8, n_head=2, vocab_size=50))
    return transformers.MixtralForCausalLM(transformers.MixtralConfig(**SMALL, num_key_value_heads=2, vocab_size=50))


@pytest.mark.libraries
@pytest.mark.parametrize("shard_size", ["1GB", "2KB"])
@pytest.mark.parametrize("name", ["ViT", "Mixtral", "GPT-2"])
def test_what_save_pretrained_wrote(name, shard_size):
    saved = of_transformers(name).to(torch.bfloat16)
    saved.save_pretrained("out", max_shard_size=shard_size)
    built = libraries.SOURCES["hf"]("out", [], {})
    assert_loads("out", saved, built.model)
    assert built.model(**built.example(2)).logits.dtype == torch.bfloat16 != torch.get_default_dtype()
    assert libraries.SOURCES["hf"]("out", [], {"dtype": "float32"}).model.dtype == torch.float32


@pytest.mark.libraries
@pytest.mark.parametrize("change", [{"num_hidden_layers": 2}, {"num_hidden_layers": 0}, {"intermediate_size": 4}])
def test_transformers_makes_up_no_weight_and_drops_none(change):
    of_transformers("ViT").save_pretrained("out")
    with pytest.raises(UsageError, match="do not match the model"):
        weights.load(libraries.SOURCES["hf"]("out", [], change).model, "out")


@pytest.mark.libraries
def test_a_variant_in_shards_and_one_file_beside_an_older_index():
    (saved := of_transformers("ViT")).save_pretrained("half", variant="fp16", max_shard_size="2KB")
    for path in ("half", *map(str, Path("half").glob("*index*")), str(min(Path("half").glob("*.safetensors")))):
        assert_loads(path, saved, of_transformers("ViT"))
    of_transformers("ViT").save_pretrained("out", max_shard_size="2KB")
    saved.save_pretrained("out")
    assert_loads("out", saved, of_transformers("ViT"))


@pytest.mark.libraries
def test_a_model_of_transformers_inside_another_and_finer_than_its_configuration():
    (saved := of_transformers("ViT")).save_pretrained("out")
    inner = of_transformers("ViT")
    inner.config.dtype = torch.bfloat16
    assert_loads("out", nn.ModuleDict({"net": saved}), nn.ModuleDict({"net": inner}))


@pytest.mark.libraries
def test_what_accelerate_wrote():
    accelerate = pytest.importorskip("accelerate")
    saved = nn.Sequential(nn.Linear(32, 32), nn.Linear(32, 32))
    accelerate.Accelerator(cpu=True).save_model(saved, "out", max_shard_size="5KB")
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
    assert len(list(Path("out").glob("*.safetensors"))) == 2
    assert_loads("out", saved, nn.Sequential(nn.Linear(32, 32), nn.Linear(32, 32)))
