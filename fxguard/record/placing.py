"""Choose among the placements of a program by running it. A fault of the model's must not be taken for a wrong one."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import replace

from ..contract.records import Case
from ..errors import UsageError
from ..inputs.placement import Placement
from ..steps.moves import Move
from .program import Program

# torch's words for a tensor on the wrong device. A model's own error may name a device for any reason.
_MISPLACED = re.compile(
    r"on the same device|found at least two devices|and weight type \(|should be a 1D CPU|device type tensor to numpy"
    r"|either on cpu or on the same|Expected a '\w+' device type"
)


def placed(program: Program, choices: Sequence[Placement], modes: tuple[bool, ...], sizes: Sequence[int]) -> Program:
    """Return the program at the first placement that suits each mode; failing that, the first mode.

    See `at_best_of`.
    """
    if len(choices) == 1 or program.is_meta:
        return program
    best, obstacle = at_best_of(program, choices, sizes)
    if obstacle or len(modes) == 1:
        return best
    other, obstacle = at_best_of(replace(program, training=modes[1]), choices[choices.index(best.placement) :], sizes)
    if obstacle or other.placement == best.placement:
        return best
    moved, obstacle = at_best_of(program, [other.placement], sizes)
    return best if obstacle else moved


def at_best_of(program: Program, choices: Sequence[Placement], sizes: Sequence[int]) -> tuple[Program, str]:
    """Return the program at the first placement where it runs; if there is none, at the likeliest, and its error there.

    The example may be the batch that fails. So each of `sizes` is tried after its own, at the placements that no error
    about devices has ruled out.
    """
    errors: dict[Placement, str] = {}  # the first of each
    left = list(choices)
    for size in dict.fromkeys((program.example.size, *sizes)):
        for choice in list(left):
            candidate = replace(program, placement=choice)
            try:
                error = candidate.try_forward(Case(size))[1]
            except UsageError:
                if size == program.example.size:
                    raise
                break  # the loader or the example function makes no batch of this size
            if not error:
                return candidate, ""
            errors.setdefault(choice, error)
            if _MISPLACED.search(error):
                left.remove(choice)
    likeliest = next(filter(_follows_the_model, left), left[0] if left else choices[0])
    return replace(program, placement=likeliest), errors[likeliest]


def _follows_the_model(choice: Placement) -> bool:
    """Whether the batch goes to the GPU that the model is on, as in most training loops."""
    return not choice.moves_weights and choice.moves_inputs is not Move.NONE
