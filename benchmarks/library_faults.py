"""Confirm each kind of fault that docs/libraries.md lists, with eager runs alone.

    python benchmarks/library_faults.py

Each case is a model with one input that works and one that fails. Exits with 1 if any does otherwise.
"""

from __future__ import annotations

import os

os.environ["HF_HUB_OFFLINE"] = "1"

import sys
import warnings
from collections.abc import Iterator
from typing import Any, NamedTuple

import timm
import torch
import torchvision
import transformers as hf
from monai.networks import nets
from torch import nn

TINY = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}


class Case(NamedTuple):
    kind: str
    model: nn.Module
    works: Any
    fails: Any


def images(batch: int, side: int, channels: int = 3) -> torch.Tensor:
    return torch.randn(batch, channels, side, side)


def text(length: int) -> dict[str, torch.Tensor]:
    tokens = torch.randint(5, 32, (2, length))
    return {"input_ids": tokens, "labels": tokens}


def cases() -> Iterator[Case]:
    yield Case("BatchNorm on a last map of one pixel", timm.create_model("resnet10t"), images(2, 32), images(1, 32))
    yield Case("BatchNorm after global pooling", timm.create_model("skresnet18"), images(2, 224), images(1, 224))
    model = nets.BasicUNet(spatial_dims=2, features=(4,) * 6)
    yield Case("InstanceNorm on one pixel", model, images(2, 32, 1), images(2, 31, 1))
    yield Case("A kernel longer than its input", torchvision.models.alexnet(), images(2, 63), images(2, 62))
    yield Case("A skip of another length", nets.VNet(spatial_dims=2), images(2, 16, 1), images(2, 17, 1))

    model = hf.LlamaForCausalLM(hf.LlamaConfig(vocab_size=32, **TINY))
    yield Case("A causal loss with no target", model, text(2), text(1))
    model = hf.BertForMaskedLM(hf.BertConfig(vocab_size=32, max_position_embeddings=20, **TINY))
    yield Case("Past a table of positions", model, text(20), text(21))
    config = hf.LongformerConfig(vocab_size=32, max_position_embeddings=20, attention_window=4, **TINY)
    yield Case("A table of positions that starts at 2", hf.LongformerForMaskedLM(config), text(18), text(19))
    config = hf.FunnelConfig(vocab_size=32, block_sizes=[1, 1, 1], d_model=16, n_head=2, d_head=8, d_inner=16)
    yield Case("A text too short to pool", hf.FunnelForMaskedLM(config), text(5), text(4))
    model = hf.Wav2Vec2BertModel(hf.Wav2Vec2BertConfig(layerdrop=0.0, **TINY))
    yield Case("A clip shorter than a training mask", model, torch.randn(2, 10, 160), torch.randn(2, 9, 160))
    model = hf.Swin2SRModel(hf.Swin2SRConfig(embed_dim=16, depths=[1], num_heads=[2]))
    yield Case("Padded, then viewed at the side it had before", model, images(2, 32), images(2, 31))
    model = hf.ViTModel(hf.ViTConfig(image_size=32, patch_size=8, **TINY))
    yield Case("One side alone", model, images(2, 32), images(2, 40))


def failure(model: nn.Module, inputs: Any) -> str:
    try:
        output = model.train()(**inputs) if isinstance(inputs, dict) else model.train()(inputs)
    except Exception as error:
        return f"{type(error).__name__}: {str(error)[:100]}"
    loss = getattr(output, "loss", None)
    return "the loss is NaN" if loss is not None and loss.isnan() else ""


def main() -> bool:
    confirmed = True
    for case in cases():
        unexpected, expected = failure(case.model, case.works), failure(case.model, case.fails)
        is_confirmed = bool(expected) and not unexpected
        confirmed &= is_confirmed
        print(f"{'confirmed' if is_confirmed else 'NOT CONFIRMED'}  {case.kind}: {unexpected or expected}")
    return confirmed


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    sys.exit(not main())
