"""Run a model in outline: its Python runs, and its calls to torch are written down and not made.

On the CPU, two models that make the same calls on the same tensors in the same order give the same bits, forward and
backward. So equal outlines show what two full runs would. Only a repair that acts must be computed, and it runs alone.
"""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from ...core import contents, private, tree
from ...core.tree import Inputs
from ...isolate.weights import is_plain
from ...record import finite, step
from ...record.recorder import named
from ...repair import Function, Repair
from .known_calls import KnownCalls, NoOutline, TensorLayout, signature

# An outline builds no autograd graph, and does not follow what is assigned to a tensor's attributes.
_BEYOND_AN_OUTLINE = frozenset({"__set__", "grad", "grad_fn", "is_leaf", "backward"})


@dataclass
class _Blank:
    """What is known of a tensor that has no values until a repair needs them."""

    number: int  # the same in two outlines that agree so far
    original: Tensor | None = None  # the weight or input that it stands for
    is_filled: bool = False


class Outline(TorchFunctionMode, step.Watcher):
    """Raises NoOutline at anything that it cannot vouch for."""

    def __init__(self, known: KnownCalls) -> None:
        super().__init__()
        self.known = known
        self.calls: list[Any] = []
        self.values: dict[str, Tensor] = {}  # that the repairs returned, or left in their arguments
        self.gradients: dict[str, Tensor] = {}  # of the tensors that they used
        self._blanks = WeakIdKeyDictionary()
        self._numbers = itertools.count()
        self._used_by_repair: dict[int, Tensor] | None = None  # while one runs, by their numbers

    def blank_for(self, original: Tensor) -> Tensor:
        """Return a tensor with no values that stands for one of the model's, or for an input."""
        if not is_plain(original) or nn.parameter.is_lazy(original):
            raise NoOutline
        tensor = TensorLayout.of(original).empty()
        if isinstance(original, nn.Parameter):
            tensor = nn.Parameter(tensor, original.requires_grad)
        self._blanks[tensor] = _Blank(next(self._numbers), original)
        return tensor

    def content(self, tensor: Tensor) -> Tensor | int:
        """Return what stands for a tensor in a comparison: its values if it has any, and otherwise its number."""
        blank = self._blank(tensor)
        return tensor.detach() if blank.is_filled else blank.number

    def number(self, tensor: Tensor) -> int:
        return self._blank(tensor).number

    @contextlib.contextmanager
    def around_forward(self, inputs: Inputs) -> Iterator[None]:
        with private.watching_functions(self._function), self:
            yield

    def after_forward(self, output: Any) -> None:
        self.calls.append([(path, self.number(tensor)) for path, tensor in contents.results(output).items()])

    def __torch_function__(self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name, is_call = named(func)
        if not is_call and name not in _BEYOND_AN_OUTLINE:
            return func(*args, **kwargs)
        tensors = tree.tensors((args, kwargs))
        if self._used_by_repair is not None:
            self._fill(tensors)
            return func(*args, **kwargs)
        if name in _BEYOND_AN_OUTLINE:
            raise NoOutline
        if tensors and not any(tensor in self._blanks for tensor in tensors):  # a repair keeps its own count
            return func(*args, **kwargs)
        key = signature(func, args, kwargs)
        self._note(key, tensors)
        result = self.known.result(key)
        if not result.in_place:
            return self._new(result.layouts)
        if TensorLayout.of(args[0]) != result.layouts:
            raise NoOutline
        return args[0]

    def run_alone(self, repair: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Really run a repair, forward and backward, on the model's weights and on random activations."""
        if self._used_by_repair is not None:  # one repair wraps another
            return repair(*args, **kwargs)
        arguments, self._used_by_repair = tree.tensors((args, kwargs)), {}
        try:
            self._note("a repair", arguments)
            self._fill(arguments)
            result = repair(*args, **kwargs)
            step.backward(result)
            self._keep(arguments, result)
            return tree.map_tensors(lambda tensor: self._new(TensorLayout.of(tensor)), result)
        finally:
            self._used_by_repair = None

    def _function(self, cls: type, forward: Any, context: tuple[Any, ...], args: tuple[Any, ...], kwargs: Any) -> Any:
        raise NoOutline  # its backward is code of its own

    def _note(self, what: Any, tensors: list[Tensor]) -> None:
        autocast = torch.is_autocast_enabled("cpu") and torch.get_autocast_dtype("cpu")
        draw = torch.rand((), device="cpu").item()  # shows whether the model has set a seed, or a repair has drawn
        self.calls.append((what, list(map(self.number, tensors)), torch.is_grad_enabled(), autocast, draw))

    def _keep(self, arguments: list[Tensor], result: Any) -> None:
        assert self._used_by_repair is not None
        when, returned = len(self.calls), tree.tensors(result)
        for place, tensor in enumerate((*arguments, *returned)):
            if not finite.is_finite(tensor):  # random values do not suit this call, and NaN would hide a difference
                raise NoOutline
            self.values[f"tensor {place} of the repair at call {when}"] = tensor.detach().clone()
        for number, tensor in self._used_by_repair.items():
            if tensor.grad is not None:
                self.gradients[f"tensor {number} at call {when}"], tensor.grad = tensor.grad, None
        # A later write to the result would reach an argument that shares its memory.
        shared = [private.storage_id(a) == private.storage_id(b) for a in arguments for b in returned]
        self.calls.append((shared, [(tensor.shape, tensor.dtype) for tensor in returned]))

    def _blank(self, tensor: Tensor) -> _Blank:
        if tensor not in self._blanks:
            raise NoOutline
        blank: _Blank = self._blanks[tensor]
        return blank

    def _new(self, layouts: Any) -> Any:
        if not isinstance(layouts, TensorLayout):
            return layouts and type(layouts)(map(self._new, layouts))
        tensor = layouts.empty()
        self._blanks[tensor] = _Blank(next(self._numbers))
        return tensor

    def _fill(self, tensors: list[Tensor]) -> None:
        assert self._used_by_repair is not None
        for tensor in tensors:
            if (blank := self._blanks.get(tensor)) is None:
                continue
            self._used_by_repair[blank.number] = tensor
            if blank.is_filled:
                continue
            blank.is_filled = True
            if blank.original is not None:
                tensor.data.copy_(blank.original.detach())
            elif tensor.is_floating_point():
                tensor.data.normal_(generator=torch.Generator().manual_seed(blank.number))
            else:  # indices and masks cannot be made up
                raise NoOutline


class Alone(Repair):
    """Has an outline really run a repair."""

    def __init__(self, repair: Repair, outline: Outline) -> None:
        self.repair, self.uses_module, self.only_changes_result = repair, repair.uses_module, repair.only_changes_result
        self.outline: Callable[[], Outline] = lambda: outline  # an installer copies a repair, but no function in it

    def __call__(self, module: nn.Module, call: Function, /, *args: Any, **kwargs: Any) -> Any:
        return self.outline().run_alone(lambda *a, **k: self.repair(module, call, *a, **k), args, kwargs)

    def suits(self, callee: Function) -> bool:
        return self.repair.suits(callee)
