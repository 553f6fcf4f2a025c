"""Find where an output's samples first mix, and tell whether that is deliberate.

Mixing is deliberate if it comes from a statistic, a table of pairs, groups of samples, a draw, or a shift of whole
rows. What a kernel means cannot be seen, so it counts as deliberate too.
All that follows such a call is mixed, and is not judged.
"""

from __future__ import annotations

import re
from collections.abc import Iterator

from fxguard.rules import Call, Role, Value, ops

from .sorting import SORTED, RowOrder
from .suspects import Mistake
from .trail import Trail, makers

_LOOKUPS = frozenset({"getitem", "setitem", "index_put", "take", "embedding", *ops.INDEXING_ALONG_DIM})
_MATMULS = frozenset({"matmul", "__matmul__", "__rmatmul__"})
_SCORING = frozenset({*ops.SOFTMAXES, *ops.CLASS_LOSSES, "logsumexp", "diagonal", "diag"})
_EXPANDING = frozenset({"expand", "expand_as", "broadcast_to", "repeat", "tile"})
#: Over groups of samples, or over a whole tensor without its batch axis being lost.
_STATISTICS = re.compile(
    r"^(nan)?(mean|sum|std|var|median|a?max|a?min)|(batch|group|instance)_norm|quant|^linalg_|^qr|svd"
)
#: Rounding can flip their results, and where they run across the samples, they choose among them on purpose.
_CHOOSING = ops.FINDING_POSITIONS | ops.ORDER_COMPARISONS | {"round", "floor", "ceil", "sign", "kthvalue", "unique"}

_WRONG_OFFSET = Mistake(
    "An index into the flattened batch reaches other samples",
    "step by each sample's own number of rows, as in sample * x.size(1) + position",
    may_fit=True,
)
_MATMUL = Mistake(
    "matmul() broadcasts over the batch, and pairs every sample with every other",
    "give both operands a batch axis, as in torch.bmm(weights.unsqueeze(1), states).squeeze(1)",
)


class MixingOrigins:
    def __init__(self, trail: Trail) -> None:
        self.trail, self.order = trail, RowOrder(trail)
        self.calls = trail.run.in_order(self._on_the_way())

    def mistakes(self) -> dict[Call, Mistake]:
        """Return each call that mixes samples or their order, and is not shown to mean that."""
        found = dict.fromkeys(self.order.never_put_back(), SORTED)
        meant: set[Call] = set()
        explained: set[Call] = set()
        for call in self.calls:
            if self._has_a_wrong_offset(call) and all(map(_only_counts, explained.intersection(call.ancestors()))):
                found[call] = _WRONG_OFFSET
                explained.add(call)
            elif not explained.isdisjoint(self._feeding(call)):
                explained.add(call)
            elif blame := self._blame(call):
                found.setdefault(*blame)
                explained.add(call)
            elif self._is_deliberate(call):
                meant.add(call)
                explained.add(call)
        # Where the runs went different ways, what looks like an origin may be two different calls.
        return {} if meant and self.trail.is_broken else found

    def _on_the_way(self) -> set[Call]:
        """The calls between the mixed outputs and the last tensors that are known to keep their samples apart."""
        waiting = self.trail.mixed_outputs()
        found: set[Call] = set()
        while waiting:
            for call in set(makers(waiting.pop())) - found:
                found.add(call)
                if not self.trail.is_statistic(call):
                    waiting += self._unclean_inputs(call)
        return found

    def _unclean_inputs(self, call: Call) -> list[Value]:
        return [value for position, value in enumerate(call.inputs) if self.trail.may_be_mixed(call, position)]

    def _feeding(self, call: Call) -> Iterator[Call]:
        return (maker for value in self._unclean_inputs(call) for maker in makers(value))

    def _blame(self, call: Call) -> tuple[Call, Mistake] | None:
        if self._broadcasts_by_accident(call):
            return call, _MATMUL
        if self._is_deliberate_by_itself(call) or not self._mixes(call) or self.trail.is_given_faint_mixing(call):
            return None
        if mover := self.order.mover_before(call):
            return (mover, SORTED) if self.order.sorts(mover) else None
        if call.name == "cross" or (call.name in ops.ELEMENTWISE and self._misaligns_rows(call)):
            return None  # each has a rule of its own
        if call.name in _EXPANDING:
            suggestion = "add the missing axis first, with unsqueeze, so that the batch stays on axis 0"
            return call, Mistake(f"{call.name}() lays the batch along another axis", suggestion, may_fit=True)
        suggestion = "keep each sample's values in its own row"
        return call, Mistake(f"{call.name}() mixes the samples", suggestion, may_fit=True)

    def _misaligns_rows(self, call: Call) -> bool:
        return len({value.rank for value in call.inputs if self.trail.axes(call, value)}) > 1

    def _is_deliberate(self, call: Call) -> bool:
        """For a call that is not blamed. One that mixes has then been given shifted rows, or faintly mixed ones."""
        return self._is_deliberate_by_itself(call) or self._mixes(call)

    def _is_deliberate_by_itself(self, call: Call) -> bool:
        trail = self.trail
        if ops.draws(call.name) or trail.is_statistic(call) or _STATISTICS.search(call.name):
            return True
        if call.is_kernel or ops.plain_name(call.name) in _CHOOSING or self._has_values_from_python(call):
            return True
        if call.selects or not any(value.role is not Role.PARAMETER for value in call.inputs):
            return False  # it may only number the rows
        results = _results(call)
        if results and all(value.shape in ((), (1,)) for value in results):
            return True
        axes = [trail.axes(call, value) for value in (*call.inputs, *results)]
        has_table = any(len(each) > 1 for each in axes)
        has_groups = any(not axis.per_sample for each in axes for axis in each)
        return has_table or (has_groups and self._mixes(call))

    def _has_values_from_python(self, call: Call) -> bool:
        """Whether a number or a tensor that no recorded call has made differs between the runs, or between rows."""
        if any(value.role is Role.ATTRIBUTE for value in self._unclean_inputs(call)):
            return True
        has_drawn = any(run.trace.drew_in_python for run in self.trail.study.runs)
        return self.trail.has_other_numbers(call) or (has_drawn and not call.inputs)

    def _mixes(self, call: Call) -> bool:
        """Whether some slice of a result depends on two samples, by more than the call's rounding can explain."""
        owners = [found for found in map(self.trail.owners_of, _results(call)) if found]
        if call.name in _EXPANDING:  # it only copies
            return not all((found.like_a | found.like_b).all() for found in owners)
        return any(found.are_plainly_mixed for found in owners)

    def _has_a_wrong_offset(self, call: Call) -> bool:
        """Whether an index spoils a tensor in which each sample has several rows, and which was sound until then."""
        if ops.plain_name(call.name) not in _LOOKUPS or call.selects or self._has_values_from_python(call):
            return False
        tables = [value for value in call.inputs if value.dtype.is_floating_point]
        if not tables or len(tables) == len(call.inputs) or set(tables) & set(self._unclean_inputs(call)):
            return False
        axes = self.trail.axes(call, tables[0])
        is_spoilt = any(found and not found.are_apart for found in map(self.trail.owners_of, _results(call)))
        return len(axes) == 1 and axes[0].per_sample > 1 and is_spoilt and not self.trail.is_given_faint_mixing(call)

    def _broadcasts_by_accident(self, call: Call) -> bool:
        """As (B, T) times (B, T, H) does. A table that a softmax then scores is one of in-batch negatives."""
        if call.name not in _MATMULS or len(call.inputs) != 2 or call.inputs[0].rank == call.inputs[1].rank:
            return False
        if [len(self.trail.axes(call, value)) for value in (*call.inputs, *call.outputs)] != [1, 1, 2]:
            return False
        if any(value.source and value.source.name in ("T", "t", "mT") for value in call.inputs):
            return False
        scoring = (later for later in call.descendants() if later.name in _SCORING)
        return not any(len(self.trail.axes(later, later.inputs[0])) > 1 for later in scoring)


def _only_counts(call: Call) -> bool:
    """Whether it works on whole numbers, as a stride of `lengths.max()` is made."""
    values = (*call.inputs, *call.outputs)
    return bool(call.inputs) and not ops.draws(call.name) and not any(value.dtype.is_floating_point for value in values)


def _results(call: Call) -> list[Value]:
    return call.inputs[:1] if call.name == "__setitem__" else call.outputs
