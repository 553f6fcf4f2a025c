"""Keep a run to one thread and one process, where the recorder can see it, whatever replicas the model has."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from ..core import private
from ..isolate import machine
from ..isolate.collectives import is_distributed


def is_stock(wrapper: nn.DataParallel[Any]) -> bool:
    """Whether the wrapper scatters and gathers as torch's does. Some libraries' subclasses have ways of their own."""
    steps = ("forward", "scatter", "gather")
    return all(getattr(type(wrapper), step) is getattr(nn.DataParallel, step) for step in steps)


def run_in_turn(model: nn.Module) -> None:
    """Change each wrapper in a copy of the model. torch's own logic still cuts the inputs and joins the outputs."""
    for wrapper in model.modules():
        if isinstance(wrapper, nn.DataParallel) and wrapper.device_ids and is_stock(wrapper):
            weight = next(wrapper.parameters(), next(wrapper.buffers(), None))
            steps = _InTurn(wrapper.dim, None if weight is None else weight.device)
            vars(wrapper).update(
                src_device_obj=steps.device,
                scatter=steps.scatter,
                replicate=steps.replicate,
                parallel_apply=steps.parallel_apply,
                gather=steps.gather,
            )


class _InTurn:
    def __init__(self, dim: int, device: torch.device | None) -> None:
        with machine.own_code():
            private.IMITATING_DATA_PARALLEL.require()
        self.dim, self.device = dim, device

    def scatter(self, inputs: Any, kwargs: Any, device_ids: Sequence[Any]) -> Any:
        def cut(tensor: Tensor) -> Sequence[Tensor]:
            return tensor.to(self.device or tensor.device).chunk(len(device_ids), self.dim)

        return private.scatter_with(cut, inputs, kwargs, len(device_ids))

    def replicate(self, module: nn.Module, device_ids: Sequence[Any]) -> list[nn.Module]:
        return [module] * len(device_ids)

    def parallel_apply(self, replicas: Sequence[nn.Module], inputs: Sequence[Any], kwargs: Sequence[Any]) -> list[Any]:
        return [replica(*args, **keywords) for replica, args, keywords in zip(replicas, inputs, kwargs, strict=True)]

    def gather(self, outputs: Any, output_device: Any) -> Any:
        return private.gather_with(self._join, outputs)

    def _join(self, parts: Sequence[Tensor]) -> Tensor:
        if self.device and self.device.type == "cuda" and any(part.device.type == "cpu" for part in parts):
            raise AssertionError("DataParallel cannot gather a tensor that is on the CPU")
        if self.dim == 0 and all(part.dim() == 0 for part in parts):
            return torch.stack(list(parts))
        return torch.cat(list(parts), self.dim)


@dataclass(frozen=True)
class Spread:
    """How a step's model is wrapped. The step sees the whole batch, and only the model's forward sees chunks."""

    replicas: int = 1
    dim: int = 0

    def around(self, model: nn.Module) -> nn.Module:
        return _Wrapper(model, self)


class _Wrapper(nn.Module):
    """Stands in for DataParallel or DistributedDataParallel."""

    no_sync = contextlib.nullcontext

    def __init__(self, module: nn.Module, spread: Spread) -> None:
        super().__init__()
        private.child_slots(self)["module"] = module
        self.spread, self.training = spread, module.training

    def __getattr__(self, name: str) -> Any:
        module = private.child_slots(self)["module"]
        return module if name == "module" else getattr(module, name)

    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        if self.spread.replicas == 1:
            return self.module(*args, **kwargs)
        steps = _InTurn(self.spread.dim, None)
        chunks, keywords = steps.scatter(args, kwargs, range(self.spread.replicas))
        return steps.gather(steps.parallel_apply([self.module] * len(chunks), chunks, keywords), None)


def tells_its_replicas(model: nn.Module) -> bool:
    """Whether a wrapper introduces its replicas to each other, as a layer that spans them needs. torch's does not."""
    if not isinstance(model, nn.DataParallel):
        return True
    return "replicate" in vars(model) or type(model).replicate is not nn.DataParallel.replicate


def spans_replicas(module: nn.Module) -> bool:
    """Whether this is a BatchNorm of the Synchronized-BatchNorm-PyTorch kind, which counts over all replicas."""
    return isinstance(module, private.BatchNormBase) and hasattr(module, "_is_parallel")


def keep_from_waiting(model: nn.Module, shares_statistics: bool) -> None:
    """Put in eval mode the layers that count over other replicas or ranks, which a run would wait for in vain.

    One replica's rows cannot fail such a layer, so nothing is missed.
    """
    distributed = is_distributed()
    for module in model.modules():
        if shares_statistics and spans_replicas(module):
            module.training = False
        elif distributed and isinstance(module, nn.SyncBatchNorm):
            module.training &= torch.distributed.get_world_size(module.process_group) <= 1
