"""Where a run's tensors are. Unless the caller names a device, each stays where the caller has it."""

from __future__ import annotations

import contextlib
import copy
import enum
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import nn
from torch.nn.utils.rnn import PackedSequence

from ..core import tree
from ..core.tree import Inputs
from .example import may_be_lengths

CPU = torch.device("cpu")


class Move(enum.Enum):
    """Which inputs go to the placement's device."""

    NONE = enum.auto()
    ALL = enum.auto()
    ALL_BUT_LENGTHS = enum.auto()  # packing a sequence wants its lengths on the CPU


@dataclass(frozen=True)
class Placement:
    device: torch.device  # of the weights, or of the first if they are spread over several
    moves_weights: bool = False
    moves_inputs: Move = Move.NONE

    @property
    def gpu(self) -> torch.device | None:
        return self.device if self.device.type == "cuda" else None

    def of_weight(self, tensor: torch.Tensor) -> torch.device:
        return self.device if self.moves_weights else tensor.device

    def of_input(self, tensor: torch.Tensor) -> torch.device:
        is_kept = self.moves_inputs is Move.ALL_BUT_LENGTHS and may_be_lengths(tensor)
        stays = self.moves_inputs is Move.NONE or is_kept
        return tensor.device if stays and not tensor.is_meta else self.device

    def inputs(self, inputs: Inputs) -> Inputs:
        def place(_: tree.Path, leaf: object) -> object:
            if isinstance(leaf, PackedSequence):
                return leaf.to(self.of_input(leaf.data))  # type: ignore[arg-type]
            if isinstance(leaf, torch.Tensor):
                return leaf.to(self.of_input(leaf))
            is_batch = hasattr(leaf, "to") and not isinstance(leaf, (nn.Module, type))  # such as a batch of graphs
            if is_batch and self.moves_inputs is not Move.NONE:
                return copy.copy(leaf).to(self.device)  # type: ignore[attr-defined]
            return leaf

        return tree.map_leaves(place, inputs, whole=PackedSequence)

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        """What is moved takes along what the model makes on "the GPU", or on a default device that is another."""
        with contextlib.ExitStack() as stack:
            if self.gpu and (self.moves_weights or self.moves_inputs is not Move.NONE):
                stack.enter_context(torch.cuda.device(self.gpu))
            if self.moves_weights and torch.get_default_device() not in (CPU, self.device):
                stack.enter_context(self.device)
            yield


def candidates(
    model: nn.Module, inputs: Inputs, requested: torch.device | None, wrapper_moves: bool
) -> list[Placement]:
    """The placements to try on the example, likeliest first. `wrapper_moves` says that a wrapper moves the inputs."""
    weights = [tensor.device for tensor in (*model.parameters(), *model.buffers())]
    given = [tensor.device for tensor in tree.tensors(inputs)]
    gpu = next((device for device in (*weights, *given) if device.type == "cuda"), None)
    is_meta = any(device.type == "meta" for device in weights)
    if requested is None and is_meta:
        default = torch.get_default_device()
        requested = gpu or (default if default.type == "cuda" else CPU)
    if requested is None and any(device.type not in ("cpu", "cuda") for device in weights):
        requested = CPU
    if requested is not None:
        device = _with_index(requested, gpu)
        moves_weights = is_meta or not weights or not _is_only_home(device, weights)
        stay = [Placement(device, moves_weights)] if device.type == "cuda" and set(given) == {device, CPU} else []
        return stay + _moving_inputs(device, inputs, moves_weights)
    home = gpu if gpu in weights or (gpu and not weights) else CPU
    stay = [Placement(home or CPU)]
    if gpu is None:  # the model may have kernels for CUDA alone
        return stay + on_gpu(inputs)
    if gpu in weights and gpu in given and not wrapper_moves:
        return stay
    moved = _moving_inputs(gpu, inputs, moves_weights=gpu not in weights)
    return moved if wrapper_moves else stay + moved


def on_gpu(inputs: Inputs) -> list[Placement]:
    """The ways to move a model from the CPU to the current GPU. This does not initialise CUDA."""
    if not torch.cuda.is_available():
        return []
    return _moving_inputs(_with_index(torch.device("cuda"), None), inputs, moves_weights=True)


def _moving_inputs(device: torch.device, inputs: Inputs, moves_weights: bool) -> list[Placement]:
    has_lengths = device.type == "cuda" and any(map(may_be_lengths, tree.tensors(inputs)))
    moves = [Move.ALL, Move.ALL_BUT_LENGTHS] if has_lengths else [Move.ALL]
    return [Placement(device, moves_weights, move) for move in moves]


def _with_index(device: torch.device, in_use: torch.device | None) -> torch.device:
    """Plain "cuda" means the GPU that is in use already, or else the current one."""
    if device.type != "cuda":
        return CPU
    if device.index is not None:
        return device
    return in_use or torch.device("cuda", torch.cuda.current_device() if torch.cuda.is_initialized() else 0)


def _is_only_home(device: torch.device, weights: list[torch.device]) -> bool:
    """Whether the model is on this device, apart from any parts that a model on a GPU keeps on the CPU."""
    return device in weights and set(weights) <= {device, CPU}
