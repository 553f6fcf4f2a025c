"""What a model really does at one point, by running it. Nothing here comes from fxguard."""

from __future__ import annotations

import contextlib
import copy
import random
from collections import OrderedDict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import nn

from .subject import Inputs, NotBuilt, Point, Subject, brief, weights

MOST_COPIED_WEIGHTS = 1_000_000  # few models write to their parameters, so those of a large one are not saved
TABLES = (dict, OrderedDict)  # the second holds hooks, which transformers installs in a first forward
OUT_OF_MEMORY = "can't allocate memory"  # in the worker's limit, which says nothing of the model
OTHER_SEEDS = 40
MIXING_BATCH = 3
MIXING_TOLERANCE = 1e-4  # of an output's largest value; the order of a sum may follow the other rows


@dataclass(frozen=True)
class Step:
    error: str = ""
    outputs: list[torch.Tensor] = field(default_factory=list)
    state: list[torch.Tensor] = field(default_factory=list)  # gradients and buffers

    def equals(self, other: Step) -> bool:
        ours, theirs = self.outputs + self.state, other.outputs + other.state
        return self.error == other.error and len(ours) == len(theirs) and all(map(torch.equal, ours, theirs))


def tensors(value: Any) -> list[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        return [value]
    if isinstance(value, Mapping):
        value = list(value.values())
    return [tensor for item in value for tensor in tensors(item)] if isinstance(value, (list, tuple)) else []


def step(model: nn.Module, inputs: Inputs, training: bool, seed: int = 0) -> Step:
    """One seeded step, with backward if it is training. It fails if it raises or makes a NaN."""
    with _restored(model):
        return _step(model.train(training), copy.deepcopy(inputs), training, seed)


def _step(model: nn.Module, inputs: Inputs, training: bool, seed: int) -> Step:
    torch.manual_seed(seed)
    np.random.seed(seed)
    random.seed(seed)
    try:
        with torch.set_grad_enabled(training):
            outputs = tensors(model(**inputs) if isinstance(inputs, dict) else model(*inputs))
        # Infinity in an output is usually a mask.
        losses = [t[~t.isinf()].float().sin().sum() for t in outputs if training and t.requires_grad]
        if losses:
            torch.stack(losses).sum().backward()
    except Exception as error:
        return Step(brief(error))
    state = [*(p.grad for p in model.parameters() if p.grad is not None), *model.buffers()]
    for name, group in (("an output", outputs), ("a gradient or a buffer", state)):
        if any(map(_has_nan, group)):
            return Step(f"NaN in {name}")
    return Step("", [t.detach() for t in outputs], [t.detach() for t in state])


@contextlib.contextmanager
def _restored(model: nn.Module) -> Iterator[None]:
    """Put back each module's attributes and buffers. A copy of the model would take longer than its step."""
    namespaces = [vars(module) for module in model.modules()]
    namespaces += [value for namespace in namespaces for value in namespace.values() if type(value) in TABLES]
    entries = [dict(namespace) for namespace in namespaces]
    buffers = [(module, *named) for module in model.modules() for named in module.named_buffers(recurse=False)]
    written = [*model.buffers(), *(model.parameters() if weights(model) <= MOST_COPIED_WEIGHTS else ())]
    values = [tensor.detach().clone() for tensor in written]
    try:
        yield
    finally:
        for namespace, entry in zip(namespaces, entries, strict=True):
            namespace.clear()
            namespace.update(entry)
        for module, name, buffer in buffers:  # a patched module hands a new buffer on to the original
            setattr(module, name, buffer)
        for tensor, value in zip(written, values, strict=True):
            tensor.data = value
        model.zero_grad()


def _has_nan(tensor: torch.Tensor) -> bool:
    return bool(tensor.detach().sum().isnan() and tensor.isnan().any())  # the sum is much the quicker test


def failure(subject: Subject, model: nn.Module, point: Point, example: Mapping[bool, Step]) -> str:
    """Why the point fails, or nothing. `example` has the example's step in each mode that counts."""
    for training, usual in example.items():
        is_known = model is subject.model and point == subject.example
        result = usual if is_known else step(model, subject.inputs(point), training)
        if result.error:
            return result.error
        ranks, usual_ranks = ([t.dim() for t in each.outputs] for each in (result, usual))
        if len(ranks) == len(usual_ranks) and ranks != usual_ranks:
            return "an output has another rank"
    return ""


def failure_by_chance(subject: Subject, point: Point) -> str:
    """Why a training step fails with other random numbers, or nothing."""
    errors = (step(subject.model, subject.inputs(point), True, seed).error for seed in range(1, OTHER_SEEDS + 1))
    return next(filter(None, errors), "")


def example_steps(subject: Subject) -> dict[bool, Step]:
    """The example's step in each mode that takes it, by whether that is training."""
    steps = {training: step(subject.model, subject.inputs(subject.example), training) for training in (True, False)}
    return {training: result for training, result in steps.items() if not result.error}


def first_that_runs(candidates: Iterable[Subject]) -> Subject:
    error = "no inputs are known for it"
    for subject in candidates:
        error = step(subject.model, subject.inputs(subject.example), training=True).error
        if not error:
            return subject
    raise NotBuilt(error)


def mixes_samples(subject: Subject, usual: Step) -> bool:
    """Whether the first sample's output changes in evaluation when the last sample does.

    `usual` is the example's step. It tells an output with a row for each sample from a table of pairs, such as CLIP's.
    """
    inputs = subject.inputs(Point(MIXING_BATCH, subject.length))
    changed = copy.deepcopy(inputs)
    for tensor in tensors(list(changed.values()) if isinstance(changed, dict) else changed):
        if tensor.dim() and len(tensor) == MIXING_BATCH and subject.dims:
            tensor[-1] = tensor[1]
    before, after = (step(subject.model, each, training=False).outputs for each in (inputs, changed))
    for old, new, example in zip(before, after, usual.outputs, strict=False):
        has_rows = old.shape == new.shape == (MIXING_BATCH, *example.shape[1:]) != example.shape
        if has_rows and old.is_floating_point() and old.numel():
            old, new = old[0].nan_to_num(posinf=0, neginf=0), new[0].nan_to_num(posinf=0, neginf=0)
            if (old - new).abs().max() > MIXING_TOLERANCE * old.abs().max():
                return True
    return False
