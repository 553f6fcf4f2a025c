"""A model together with the training step that calls it, as one module that the engine can run."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

from torch import nn

from ..core import private, tree
from ..repair import Function, Site
from .placement import Move
from .replicas import Spread

#: The path of all that a step runs outside the model. Repairs can be tried there, but never delivered.
OUTSIDE = "<step>"
LOSS, OUTPUT = tree.Name("the loss"), tree.Name("output")


def is_outside(site: Site) -> bool:
    return site.module.partition(".")[0] == OUTSIDE


class Step:
    """How a job gets from a batch to its loss. Each run has a copy of its own."""

    name = "the step"  # in the scope, and in errors
    must_give_a_loss = True

    def __call__(self, model: nn.Module, caller: Caller, /, *args: Any, **kwargs: Any) -> Any:
        """Call the user's functions through `caller`, so that what they do has a site."""
        raise NotImplementedError

    def code(self, model: nn.Module, training: bool) -> Any:
        """The user's function, whose first line is blamed where no other can be."""
        return None

    def describe(self, training: bool) -> str:
        return self.name

    def has_mode(self, model: nn.Module, training: bool) -> bool:
        return True

    def move(self, model: nn.Module) -> Move | None:
        """What must be on the model's GPU when the step is given its batch. None if only runs can tell."""
        return None

    def left_out(self, model: nn.Module) -> list[str]:
        """The parts of the job's real step that this one lacks. Each reads well after "Not checked:"."""
        return []

    def resets_each_epoch(self, model: nn.Module, state: Collection[str]) -> bool:
        """Whether the job may reset any of this state between its epochs."""
        return False

    def also_made(self, model: nn.Module) -> dict[tree.Name, Any]:
        """Other results of the step that has just ended, which must be finite too."""
        return {}


class Stepped(dict[tree.Name, Any]):
    """What a step made: its loss, and what the model returned on the way."""

    ran_backward = False  # by itself
    needs_backward = False  # it has not, and there are weights to train


class Caller(nn.Module):
    """Owns the calls in functions outside the model. Its children are the modules outside the model."""

    def forward(self, function: Function, first: Any, second: Any) -> Any:
        return function(first, second)


class Stepper(nn.Module):
    """Its forward is the step. The model's modules and weights keep their own paths in it."""

    scales_gradients = False  # by a GradScaler, which expects them to overflow and then skips the update

    def __init__(self, model: nn.Module, step: Step, others: Mapping[str, nn.Module], spread: Spread | None) -> None:
        """`others` are the modules that the step uses beside the model. `spread` stands in for a parallel wrapper."""
        super().__init__()
        self.model, self.step, self.spread, self.training = model, step, spread, model.training
        self.caller = Caller()
        for name, module in others.items():
            self.caller.add_module(name, module)
        self.gradients: set[None] = set()  # not empty if one has been made since the step began
        self.is_trained = False

    def named_modules(self, memo: Any = None, prefix: str = "", remove_duplicate: bool = True) -> Iterator[Any]:
        memo = set() if memo is None else memo
        yield from self.model.named_modules(memo, prefix, remove_duplicate)
        yield from self.caller.named_modules(memo, OUTSIDE, remove_duplicate)

    def get_submodule(self, target: str) -> nn.Module:
        first, _, rest = target.partition(".")
        root, path = (self.caller, rest) if first == OUTSIDE else (self.model, target)
        return root.get_submodule(path) if path else root

    def train(self, mode: bool = True) -> Stepper:
        """A teacher or a criterion outside the model stays in its own mode."""
        self.training = mode
        self.model.train(mode)
        return self

    def watch_gradients(self) -> None:
        """For a run's copy, once it is in its mode, to learn whether the step runs a backward of its own."""
        made, self.is_trained = self.gradients, False
        for weight in self.parameters():
            if not nn.parameter.is_lazy(weight) and weight.requires_grad and weight.is_leaf:
                weight.register_post_accumulate_grad_hook(lambda _: made.add(None))
                self.is_trained = self.training

    def forward(self, /, *args: Any, **kwargs: Any) -> Stepped:
        self.gradients.clear()
        given = self.spread.around(self.model) if self.spread else self.model
        with _noting_results(self.model) as results:
            returned = self.step(given, self.caller, *args, **kwargs)
        if isinstance(returned, Mapping) and "loss" in returned:
            returned = returned["loss"]
        stepped = Stepped({LOSS: returned})
        if returned is None and self.training and not self.gradients:
            return stepped  # it has skipped this batch, perhaps for a NaN
        stepped.update(self.step.also_made(self.model))
        if not self.spread or self.spread.replicas == 1:  # a replica's result has only some of the rows
            stepped.update(_output_among(results))
        stepped.ran_backward = bool(self.gradients)
        stepped.needs_backward = self.is_trained and not stepped.ran_backward
        return stepped


@contextlib.contextmanager
def _noting_results(model: nn.Module) -> Iterator[list[tuple[str, Any]]]:
    """What the model and its children with weights return, in order, each with its name.

    A hook would not do: a step may call `forward` itself, and torch's transformer layers take another path under one.
    """
    results: list[tuple[str, Any]] = []

    def noting(name: str, forward: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(forward)
        def noted(*args: Any, **kwargs: Any) -> Any:
            result = forward(*args, **kwargs)
            results.append((name, result))
            return result

        return noted

    children = [(name, child) for name, child in model.named_children() if any(True for _ in child.parameters())]
    with contextlib.ExitStack() as stack:
        for name, module in (("", model), *children):
            if not private.is_scripted(module):
                stack.callback(_put_back, module, vars(module).get("forward"))
                vars(module)["forward"] = noting(name, module.forward)
        yield results


def _put_back(module: nn.Module, forward: Any) -> None:
    if forward is None:
        del vars(module)["forward"]
    else:
        vars(module)["forward"] = forward


def _output_among(results: list[tuple[str, Any]]) -> dict[tree.Name, Any]:
    """The model's first result. A step that calls only its children gets its predictions from the last of them."""
    for name, result in results:
        if not name:
            return {OUTPUT: result}
    for name, result in reversed(results):
        if any(tensor.dim() for tensor in tree.tensors(result)):
            return {tree.Name(f"the output of {name}"): result}
    return {}
