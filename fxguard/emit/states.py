"""The state that the compile backend keeps for its repairs, since a compiled graph has no module to keep it in."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from ..contract.faults import Rewrite
from ..core import private


class _Kept(NamedTuple):
    state: Tensor
    earlier: Tensor  # as it was before the latest run of a graph


_kept: WeakTensorKeyDictionary = WeakTensorKeyDictionary()  # by the tensor that is the state's key


@dataclass(frozen=True)
class Need:
    """An input that a graph has gained for one repair. Its key and what it reads are places among the other inputs."""

    rewrite: Rewrite
    key: int
    reads: tuple[int, ...]

    @staticmethod
    def of(rewrite: Rewrite, positions: Mapping[Any, int]) -> Need | None:
        """None if a node that the rewrite names is no input of the outermost graph."""
        if not all(node in positions for node in (rewrite.state_key, *rewrite.reads)):
            return None
        return Need(rewrite, positions[rewrite.state_key], tuple(positions[node] for node in rewrite.reads))

    def new_state(self) -> Tensor:
        assert self.rewrite.new_state is not None
        with private.outside_tracing():
            return self.rewrite.new_state()


def states_for(needs: Sequence[Need], args: Sequence[Any]) -> list[Tensor]:
    """The further inputs for one run of a graph with these arguments."""
    is_repeat = private.in_backward()  # a checkpoint around the graph runs it again
    states: dict[int, Tensor] = {}
    inputs = []
    for need in needs:
        key, advance = args[need.key], need.rewrite.advance
        if need.key not in states:
            states[need.key] = _state(key, need, is_repeat)
        state = states[need.key]
        inputs.append(advance(state, key, *(args[position] for position in need.reads)) if advance else state)
    return inputs


def _state(key: Tensor, need: Need, is_repeat: bool) -> Tensor:
    if (kept := _kept.get(key)) is None:
        kept = _kept[key] = _Kept(need.new_state(), need.new_state())
    if is_repeat:
        return kept.earlier.clone()
    kept.earlier.copy_(kept.state)
    return kept.state
