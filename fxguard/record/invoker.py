"""Make the calls of a run on fake tensors, and skip those whose result can be had more quickly."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from ..contract.records import Call, Trace, Value
from ..core import ops, private, tree
from ..core.formula import Dim, evaluate
from ..core.shortcuts import TURNED_OFF, Declined, Shortcut
from . import shape_rules
from .recorder import NeedsData
from .same_call import differs_only_in_axes, fake_signature, has_same_constants
from .shape_rules import Arguments, ResultShape

#: Gives a kernel's result on fake arguments without calling it.
KernelStandIn = Callable[[Call, private.Fakes, tuple[Any, ...], dict[str, Any]], Any]

_NEEDING_MEMORY = ops.TO_ARRAYS | {"data_ptr", "__dlpack__"}
_YES_OR_NO = frozenset({"any", "all", "equal", "allclose"})


class Condition(NamedTuple):
    """Something about the axes that a run has relied on."""

    formula: Any
    needed_by: Call | None = None  # it raises where the formula fails; with none, those points take another path


class Invoker:
    """Serves one run. Afterwards it has the conditions of that run's path."""

    def __init__(
        self,
        fakes: private.Fakes,
        earlier: Sequence[Trace],
        kernels: KernelStandIn | None,
        shortcuts: Collection[Shortcut],
        hints: Mapping[Any, int] | None = None,
        most_work: float = math.inf,
    ) -> None:
        """`hints` has the value of each of torch's symbols, if the run has any. See `Policy.formula_work`."""
        self.fakes, self.earlier, self.kernels, self.shortcuts = fakes, earlier, kernels, shortcuts
        self.hints, self.most_work = hints or {}, most_work
        self.work = 0
        self.ruled: set[Call] = set()  # the calls whose result a shape rule gave
        self.declined: dict[str, str] = {}  # by op, the first reason for which its shape rule was not used
        self._working = [trace for trace in earlier if not trace.error]
        self._results: dict[Any, Any] = {}  # of calls, by their signatures; None for a call that returns its input
        self._blanks: dict[Any, torch.Tensor] = {}  # the tensors that shape rules have asked for
        self._conditions: list[Condition] = []
        self._guards: set[Any] = set()

    def conditions(self) -> list[Condition]:
        """Return torch's guards and the conditions of the shape rules, in the order in which the run met them."""
        for guard in self.fakes.guards():
            if guard not in self._guards:
                self._guards.add(guard)
                self._conditions.append(Condition(guard))
        return self._conditions

    def __call__(self, call: Call, run: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if call.is_kernel:
            return self._kernel(call, run, args, kwargs)
        if call.selects or call.name in _NEEDING_MEMORY:
            raise NeedsData(f"it reads its data ({call.name} at {call.location})")
        if call.name == "__deepcopy__":  # it would copy the fake mode too, and corrupt the heap
            return args[0].clone()
        if call.name in ops.QUESTIONS and (answer := self._answer_of_real_runs(call)) is not None:
            return answer
        if self.hints and call.name in shape_rules.RULES:
            result = self._by_shape_rule(call, args, kwargs)
            if not isinstance(result, Declined):
                return result
            self.declined.setdefault(call.name, result.reason)
        if Shortcut.REUSED_RESULTS not in self.shortcuts:
            return self._by_torch(run, args, kwargs)
        if call.name in ("unbind", "split", "chunk") and (pieces := self._pieces(call, args)):
            return pieces
        return self._once_for_each_signature(call, run, args, kwargs)

    def _kernel(self, call: Call, run: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self.kernels is not None:
            return self.kernels(call, self.fakes, args, kwargs)
        if private.is_foreign_operator(call.function):
            raise NeedsData(f"it calls compiled code ({call.name})")
        return run(*args, **kwargs)

    def _answer_of_real_runs(self, call: Call) -> bool | None:
        """Return the answer that every real run gave to a question such as `x.isnan().any()`, if they agree.

        Where the size could change the answer, the call is value-sensitive, and a replay asks it again on real values.
        """
        source = call if call.name in _YES_OR_NO else call.inputs[0].source
        if source is None or source.name not in _YES_OR_NO:
            return None
        twins = [trace.by_key.get(call.key) for trace in self._working if trace.real]
        answers = {twin.result if twin else None for twin in twins}
        return answers.pop() if len(answers) == 1 else None

    def _by_shape_rule(self, call: Call, args: tuple[Any, ...], kwargs: dict[str, Any]) -> torch.Tensor | Declined:
        """Make the result of a common layer from its shape rule, and note what that rule needs of the axes."""
        if Shortcut.SHAPE_RULES not in self.shortcuts:
            return TURNED_OFF
        twins = (trace.by_key.get(call.key) for trace in self._working)
        twin = next((twin for twin in twins if twin and differs_only_in_axes(call, twin)), None)
        if twin is None or not isinstance(twin.result, Value):
            return Declined("no earlier run has made the same call with the same fixed lengths")
        tensors = tree.tensors((args, kwargs))
        if not all(map(private.is_plain_fake, tensors)):
            return Declined("an operand is a constant, or is inside a transform such as vmap")
        lengths = [length for tensor in tensors for length in tensor.shape if not isinstance(length, int)]
        if not all(map(shape_rules.hint, lengths)):
            return Declined("an operand is empty")
        result = shape_rules.apply(Arguments(call, args, kwargs, twin.result.shape))
        if isinstance(result, Declined):
            return result
        strides = _strides_of_result(call, twin, tensors, result.shape)
        if strides is None:
            return Declined("an operand is not contiguous")
        self.conditions().extend(map(Condition, shape_rules.at_least_one(lengths)))
        if not self._rely_on(result, call):
            return Declined("its conditions fail in this run, so torch must say what happens")
        self.ruled.add(call)
        return tensors[0] if twin.in_place else self._blank(result.shape, strides, twin.result.dtype, tensors[0].device)

    def _rely_on(self, result: ResultShape, call: Call) -> bool:
        """Add a rule's conditions to the run's. Returns False at the first kind that this run itself does not meet."""
        for formulas, needed_by in ((result.needs, call), (result.assumes, None)):
            if not all(evaluate(formula, self.hints) for formula in formulas):
                return False
            self._conditions += [Condition(formula, needed_by) for formula in formulas]
        return True

    def _blank(self, shape: Sequence[Any], strides: Sequence[Any], dtype: torch.dtype, device: Any) -> torch.Tensor:
        key = tuple(map(shape_rules.formula, (*shape, *strides))), dtype, device
        if key not in self._blanks:
            self._blanks[key] = self.fakes.empty(shape, dtype, device, strides)
        return self.fakes.alias(self._blanks[key])

    def _pieces(self, call: Call, args: tuple[Any, ...]) -> tuple[torch.Tensor, ...]:
        """Cut a fixed axis, such as time, by making one piece of each length. Empty if torch must make them all.

        torch takes 30 ms for each piece of its own, and a recurrent model may have thousands.
        """
        template = next((trace for trace in self._working if trace.size > 1), None)
        twin, dim = template.by_key.get(call.key) if template else None, call.given("dim", 0)
        if twin is None or not twin.outputs or not has_same_constants(call, twin):
            return ()
        if not args or len(call.inputs) > 1 or type(dim) is not int or not private.is_plain_fake(args[0]):
            return ()
        x, then = call.inputs[0], twin.inputs[0]
        if x.rank != then.rank or isinstance(x.shape[dim], Dim) or x.shape[dim] != then.shape[dim]:
            return ()
        if call.name == "unbind":
            piece = args[0].select(dim, 0)
            return tuple(self.fakes.alias(piece) for _ in twin.outputs)
        lengths = [value.shape[dim] for value in twin.outputs]
        by_length = {length: args[0].narrow(dim, 0, length) for length in set(lengths)}
        return tuple(self.fakes.alias(by_length[length]) for length in lengths)

    def _once_for_each_signature(
        self, call: Call, run: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        """Reuse the result of an equal call. Deep models repeat a few calls, whose guards are in place already."""
        signature = fake_signature((args, tuple(kwargs.items())))
        changes_input = call.name.endswith("_") and not call.name.endswith("__")
        if signature is None or not call.inputs or changes_input:
            return self._by_torch(run, args, kwargs)
        key = call.function, signature
        if key in self._results:
            return args[0] if self._results[key] is None else tree.map_tensors(self.fakes.alias, self._results[key])
        result = self._by_torch(run, args, kwargs)
        if _can_be_reused(result):
            self._results[key] = None if args and result is args[0] else tree.map_tensors(self.fakes.alias, result)
        return result

    def _by_torch(self, run: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Make the call with torch's own fake kernel."""
        tensors = tree.tensors((args, kwargs))
        if self.most_work < math.inf:
            self.work += sum(map(_intricacy, {shape_rules.formula(n) for tensor in tensors for n in tensor.shape}))
            if self.work > self.most_work:
                raise NeedsData("the formulas of its lengths are too intricate")
        gpus = [tensor.device for tensor in tensors if tensor.is_cuda]
        try:
            return run(*args, **kwargs)
        except Exception as error:
            if not gpus or not private.lacks_fake_form(error):
                raise
        # Some ops, such as `grid_sample`, have no fake form on CUDA. That for the CPU gives the same shapes.
        args, kwargs = tree.map_tensors(lambda tensor: self.fakes.like(tensor, "cpu"), (args, kwargs))
        return tree.map_tensors(lambda tensor: self.fakes.like(tensor, gpus[0]), run(*args, **kwargs))


def _strides_of_result(call: Call, twin: Call, tensors: list[torch.Tensor], shape: Sequence[Any]) -> Any:
    """Return the strides that torch would give the result, or None if they cannot be told."""
    pairs = zip(call.inputs, twin.inputs, strict=True)
    has_same_layout = all(new.strides == old.strides and None not in new.strides for new, old in pairs)
    only_rows_vary = all(isinstance(length, int) for length in shape[1:])
    if has_same_layout and only_rows_vary and shape_rules.has_rows_outermost(twin.result):
        return twin.result.strides  # as in a network that is channels-last
    if all(map(_is_contiguous, tensors)):
        return shape_rules.strides_of(shape, range(len(shape)))
    return None


def _is_contiguous(tensor: Any) -> bool:
    """Whether a fake tensor is contiguous, going by this run's numbers, which adds no guard."""
    shape = list(map(shape_rules.hint, tensor.shape))
    return list(map(shape_rules.hint, tensor.stride())) == shape_rules.strides_of(shape, range(len(shape)))


def _can_be_reused(result: Any) -> bool:
    """Whether this is a tensor, or a tuple of them and of None as attention returns, with no more to it than shapes."""
    parts = [part for part in result if part is not None] if type(result) is tuple else [result]
    return all(
        isinstance(part, torch.Tensor) and private.is_plain_fake(part) and not part.requires_grad for part in parts
    )


@functools.lru_cache(maxsize=1024)
def _intricacy(formula: Any) -> int:
    """Return how much work a length's formula gives sympy.

    A plain sum or product costs next to nothing. A division does cost, and more so if it is inside another.
    """
    inner = sum(map(_intricacy, formula.args))
    return 1 + 2 * inner if formula.is_Function else inner
