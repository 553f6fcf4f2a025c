"""Tell where a model is wrong by running it at every size."""

import copy
import functools

import torch

from fxguard.inputs.example import Example
from fxguard.record.step import cotangent

from .blocks import Block
from .models import MIXES, blocks, inputs, mended


def outcome(model, batch):
    """The output and the gradients of one step, or None if it raises or is not finite."""
    try:
        with torch.set_grad_enabled(model.training):
            found = [model(*batch)]
            if found[0].requires_grad:
                # The size at which a gradient overflows depends on its weights, so they are fxguard's.
                found += torch.autograd.grad(found[0], model.weights, cotangent(found[0]), materialize_grads=True)
    except Exception:
        return None
    flat = torch.cat([tensor.detach().flatten() for tensor in found])
    return flat if flat.isfinite().all() else None


def prepared(model, training):
    twin = copy.deepcopy(model).train(training)
    twin.weights = list(twin.parameters())
    for module in twin.modules():
        module.momentum = 0.0  # so that BatchNorm leaves nothing for the next size
    return twin


@functools.cache
def features(size, example_size):
    """Those that fxguard makes from the example, since a drawn call may fail on some values and not on others."""
    (x, _), _ = Example((inputs(example_size), {}), example_size, {(0, 0): 0, (0, 1): 0}).at(size)
    return x


def batch_of(size, example_size, mix):
    return features(size, example_size), mix(torch.arange(size)).long()


def wrong_sizes(model, training, sizes, example_size=None):
    """Where the model fails, or differs from what it means, for some mix of the kinds of row."""
    written, meant = prepared(model, training), prepared(mended(model), training)
    can_differ = any(type(block).right is not Block.right and not block.mended for block in blocks(model))
    mixes = MIXES if any(block.reads_kind for block in blocks(model)) else MIXES[:1]

    def is_wrong(batch):
        got = outcome(written, batch)
        if got is None or not can_differ:
            return got is None
        wanted = outcome(meant, batch)
        return wanted is None or got.shape != wanted.shape or not torch.allclose(got, wanted, rtol=1e-9, atol=1e-11)

    return {size for size in sizes if any(is_wrong(batch_of(size, example_size or size, mix)) for mix in mixes)}


def shares(size, replicas):
    """The rows that each replica gets."""
    return {len(chunk) for chunk in torch.arange(size).chunk(replicas)}


def example_size(model, sizes):
    """One at which the model runs and has both kinds of row, and is right if it is anywhere. None if there is none."""
    written = prepared(model, model.training)
    usable = [size for size in sizes if size > 2 and outcome(written, inputs(size)) is not None]
    wrong = wrong_sizes(model, model.training, usable)
    return min(usable, key=lambda size: size in wrong, default=None)
