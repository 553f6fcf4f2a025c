"""Where a run's tensors are. Unless the caller names a device, each stays where the caller has it.

Runs happen on the CPU or on CUDA. A model on any other accelerator is copied to the CPU: those lack fp64, which the
references of repairs need, and nothing here could keep a bad index from spoiling them.
"""

from __future__ import annotations

import contextlib
import copy
import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch
from torch import nn
from torch.nn.utils.rnn import PackedSequence

from ..core import tree
from ..core.tree import Inputs
from ..isolate.on_cpu import CPU, KeptOnCpu
from ..steps.moves import Move
from .example import Example, may_be_lengths

_MOST_CHOICES_OF_LENGTHS = 30  # which is all of them for five inputs that may be lengths


@dataclass(frozen=True)
class Placement:
    device: torch.device  # of the weights, or of the first if they are spread over several
    moves_weights: bool = False
    moves_inputs: Move = Move.NONE
    labels: frozenset[tree.Path] = frozenset()  # the inputs that look like lengths, and are moved all the same
    vacated: frozenset[str] = frozenset()  # the types of device that the model has left for the CPU

    @property
    def gpu(self) -> torch.device | None:
        return self.device if self.device.type == "cuda" else None

    def of_weight(self, tensor: torch.Tensor) -> torch.device:
        return self.device if self.moves_weights else tensor.device

    def of_input(self, path: tree.Path, tensor: torch.Tensor) -> torch.device:
        is_kept = self.moves_inputs is Move.ALL_BUT_LENGTHS and may_be_lengths(tensor) and path not in self.labels
        stays = self.moves_inputs is Move.NONE or is_kept
        return tensor.device if stays and not tensor.is_meta else self.device

    def inputs(self, inputs: Inputs) -> Inputs:
        def place(path: tree.Path, leaf: object) -> object:
            if isinstance(leaf, PackedSequence):
                return leaf.to(self.of_input(path, leaf.data))  # type: ignore[arg-type]
            if isinstance(leaf, torch.Tensor):
                return leaf.to(self.of_input(path, leaf))
            is_batch = hasattr(leaf, "to") and not isinstance(leaf, (nn.Module, type))  # such as a batch of graphs
            if is_batch and self.moves_inputs is not Move.NONE:
                return copy.copy(leaf).to(self.device)  # type: ignore[attr-defined]
            return leaf

        return tree.map_leaves(place, inputs, whole=PackedSequence)

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        """Send the tensors that a run makes to where its model is.

        What is moved takes along what the model makes on "the GPU", or on a default device that is another.
        """
        with contextlib.ExitStack() as stack:
            if self.gpu and (self.moves_weights or self.moves_inputs is not Move.NONE):
                stack.enter_context(torch.cuda.device(self.gpu))
            if self.moves_weights and _default_device() not in (CPU, self.device):
                stack.enter_context(self.device)
            stack.enter_context(self.redirecting())
            yield

    def redirecting(self) -> contextlib.AbstractContextManager[object]:
        """Return a context in which the model's own moves to a device that it has left end on the CPU."""
        return KeptOnCpu(self.vacated) if self.vacated else contextlib.nullcontext()


def candidates(
    model: nn.Module, example: Example, requested: torch.device | None, wrapper_moves: bool
) -> list[Placement]:
    """Return the placements to try on the example, likeliest first.

    `wrapper_moves` says that a wrapper moves the inputs.
    """
    weights = [tensor.device for tensor in (*model.parameters(), *model.buffers())]
    given = [tensor.device for tensor in tree.tensors(example.inputs)]
    gpu = next((device for device in (*weights, *given) if device.type == "cuda"), None)
    is_meta = any(device.type == "meta" for device in weights)
    in_use = {device.type for device in (*weights, *given, *filter(None, [requested]))} - {"cpu", "meta"}
    if requested is None and is_meta:
        default = _default_device()
        requested = gpu or (default if default.type == "cuda" else CPU)
    if requested is None and in_use - {"cuda"}:
        requested = CPU
    if requested is not None:
        device = _with_index(requested, gpu)
        moves_weights = is_meta or not weights or not _is_only_home(device, weights)
        if device == CPU:
            return [Placement(CPU, moves_weights, Move.ALL, vacated=frozenset(in_use))]
        stay = [Placement(device, moves_weights)] if set(given) == {device, CPU} else []
        return stay + _moving_inputs(device, example, moves_weights)
    home = gpu if gpu in weights or (gpu and not weights) else CPU
    stay = [Placement(home or CPU)]
    if gpu is None:  # the model may have kernels for CUDA alone
        return stay + on_gpu(example)
    if gpu in weights and gpu in given and not wrapper_moves:
        return stay
    moved = _moving_inputs(gpu, example, moves_weights=gpu not in weights)
    return moved if wrapper_moves else stay + moved


def preferring(placements: list[Placement], move: Move | None) -> list[Placement]:
    """Return the placements, each on a GPU after one that moves the inputs as a trainer usually does.

    The others stay, since a data module or a subclass of the trainer may move them otherwise.
    """
    found = []
    for each in placements:
        if move is not None and each.gpu:
            found.append(replace(each, moves_inputs=move, labels=frozenset()))
        found.append(each)
    return list(dict.fromkeys(found))


def on_gpu(example: Example) -> list[Placement]:
    """Return the ways to move a model from the CPU to the current GPU. This does not initialise CUDA."""
    if not torch.cuda.is_available():
        return []
    return _moving_inputs(_with_index(torch.device("cuda"), None), example, moves_weights=True)


def _moving_inputs(gpu: torch.device, example: Example, moves_weights: bool) -> list[Placement]:
    """Return the placements that move more and more of the inputs to the GPU.

    Lengths and class labels look alike, and only a run can tell which is which.
    """
    leaves = tree.leaves(example.inputs, whole=PackedSequence)
    alike = [path for path, leaf in leaves if isinstance(leaf, torch.Tensor) and may_be_lengths(leaf)]
    placements = [Placement(gpu, moves_weights, Move.ALL)]
    if not alike:
        return placements
    # A path into a list of samples would not name the same inputs at another size.
    fixed = [path for path in alike if not any(path[: len(samples)] == samples for samples in example.lists)]
    counts = [0, *range(len(alike) - 1, 0, -1)]
    choices = itertools.chain.from_iterable(itertools.combinations(fixed, count) for count in counts)
    for labels in itertools.islice(choices, _MOST_CHOICES_OF_LENGTHS + 1):
        placements.append(Placement(gpu, moves_weights, Move.ALL_BUT_LENGTHS, frozenset(labels)))
    return placements


def _default_device() -> torch.device:
    """Return the device on which new tensors are made.

    On torch 2.6, `torch.get_default_device` raises once the default has been set to None.
    """
    return torch.empty(0).device


def _with_index(device: torch.device, in_use: torch.device | None) -> torch.device:
    """Return a device with its index. Plain "cuda" means the GPU that is in use already, or else the current one."""
    if device.type != "cuda":
        return CPU
    if device.index is not None:
        return device
    return in_use or torch.device("cuda", torch.cuda.current_device() if torch.cuda.is_initialized() else 0)


def _is_only_home(device: torch.device, weights: list[torch.device]) -> bool:
    """Whether the model is on this device, apart from any parts that a model on a GPU keeps on the CPU."""
    return device in weights and set(weights) <= {device, CPU}


def is_nvidias() -> bool:
    """Whether this torch's "cuda" is NVIDIA's. A build for ROCm gives AMD's GPUs the same name."""
    return getattr(torch.version, "hip", None) is None
