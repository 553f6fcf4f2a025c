"""torch's own DataParallel, with its copies between GPUs made on the CPU and its threads kept."""

import contextlib
import importlib
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch
from torch import nn


def broadcast(tensors, devices, detach=False):
    return [[t.detach().clone() if detach else t.clone() for t in tensors] for _ in devices]


def scatter(devices, sizes, dim, tensor):
    return tensor.chunk(len(devices), dim)


def gather(device, dim, *tensors):
    scalars = dim == 0 and all(t.dim() == 0 for t in tensors)
    return torch.stack(tensors) if scalars else torch.cat(tensors, dim)


def parallel_apply(self, replicas, inputs, kwargs):
    with ThreadPoolExecutor(len(replicas)) as pool:
        return list(pool.map(lambda replica, a, k: replica(*a, **k), replicas, inputs, kwargs))


def wrap(model, replicas, dim=0):
    wrapper = nn.DataParallel(nn.Identity())  # with a real GPU at hand, it would move the model there
    wrapper.module, wrapper.device_ids, wrapper.dim = model, list(range(replicas)), dim
    wrapper.output_device, wrapper.src_device_obj = 0, torch.device("cpu")
    return wrapper


@contextlib.contextmanager
def imitated():
    scatter_gather = importlib.import_module("torch.nn.parallel.scatter_gather")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(importlib.import_module("torch.nn.parallel.replicate"), "_broadcast_coalesced_reshape", broadcast)
        patch.setattr(scatter_gather, "Scatter", SimpleNamespace(apply=scatter))
        patch.setattr(scatter_gather, "Gather", SimpleNamespace(apply=gather))
        patch.setattr(nn.DataParallel, "parallel_apply", parallel_apply)
        yield
