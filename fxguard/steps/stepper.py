"""A model together with the training step that calls it, as one module that the engine can run."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import nn

from ..contract.records import Symptom
from ..core import contents, private, tree
from ..repair import OUTSIDE, Function
from .moves import Move
from .replicas import Spread

LOSS, OUTPUT, FIGURES = tree.Name("the loss"), tree.Name("output"), tree.Name("the result")
PREDICTION = tree.Name("the prediction")


def is_called_a_loss(key: Any) -> bool:
    return isinstance(key, str) and "loss" in key.lower()


class Step:
    """How a job gets from a batch to its loss. Each run has a copy of its own."""

    name = "the step"  # in the scope, and in errors
    must_give_a_loss = True
    other_results = FIGURES  # what it returns is called this, if it holds no loss
    own_state: tuple[str, ...] = ()  # what `State` finds in the step itself, and no report should name

    def __call__(self, model: nn.Module, caller: Caller, /, *args: Any, **kwargs: Any) -> Any:
        """Call the user's functions through `caller`, so that what they do has a site."""
        raise NotImplementedError

    def expect(self, size: int) -> None:
        """Take note of the size of the next batch."""

    def code(self, model: nn.Module, training: bool) -> Any:
        """Return the user's function, whose first line is blamed where no other can be."""
        return None

    def describe(self, training: bool) -> str:
        return self.name

    def set_mode(self, model: nn.Module, training: bool) -> None:
        """Put the model into a mode.

        A model that is in that mode already is left as it stands, so that frozen layers stay frozen.
        """
        if model.training != training:
            model.train(training)

    def loss_in(self, model: nn.Module, returned: Any) -> Any:
        """Return the loss among what the step has returned. The rest are other figures, which may be NaN."""
        if not isinstance(returned, Mapping):
            return returned
        if "loss" in returned:
            return returned["loss"]
        return {key: value for key, value in returned.items() if is_called_a_loss(key)} or returned

    def move(self, model: nn.Module) -> Move | None:
        """Return what must be on the model's GPU when the step is given its batch. None if only runs can tell."""
        return None

    def left_out(self, model: nn.Module) -> list[str]:
        """Return the parts of the job's real step that this one lacks. Each reads well after "Not checked:"."""
        return []

    def resets_each_epoch(self, model: nn.Module, training: bool, state: Collection[str]) -> bool:
        """Whether the job may reset any of this state between its epochs."""
        return False

    def excuse(self, model: nn.Module, training: bool, symptom: Symptom, steps: int, state: Collection[str]) -> str:
        """Return why a failure after so many steps, which have changed this state, may not be the real job's.

        Returns nothing if the real job would meet it too.
        """
        is_a_clean_exit = symptom.message in ("SystemExit", "SystemExit: 0")
        return "that may be how the job is meant to end" if is_a_clean_exit else ""

    def also_made(self, model: nn.Module) -> dict[tree.Name, Any]:
        """Return other results of the step that has just ended, which must be finite too."""
        return {}


class TrainersStep(Step):
    """A step of a library's trainer, which is called without the rest of that trainer's loop."""

    is_within_an_epoch = False  # the job has resumed there, while each run starts one

    def excuse(self, model: nn.Module, training: bool, symptom: Symptom, steps: int, state: Collection[str]) -> str:
        if training and self.is_within_an_epoch:
            return "the job resumes within an epoch, so its steps come in another order"
        is_pythons = symptom.error_type not in (None, AssertionError, SystemExit) and symptom.call is None
        if (is_pythons and not symptom.in_backward) or "NoneType" in symptom.message:
            return "what it lacks may come from the trainer's loop"
        return super().excuse(model, training, symptom, steps, state)


class Stepped(dict[tree.Name, Any]):
    """What a step made: its loss, and what the model returned on the way."""

    ran_backward = False  # by itself
    needs_backward = False  # it has not, and there are weights to train

    def is_figure(self, path: tree.Path, value: torch.Tensor | float) -> bool:
        """Whether a result is only a figure such as a precision, which may be NaN for a batch and does no harm."""
        if path[0] == FIGURES:
            return True
        is_trained = isinstance(value, torch.Tensor) and value.requires_grad
        if len(path) == 1 or is_trained or not _is_one_number(value) or any(map(is_called_a_loss, path[1:])):
            return False
        if path[0] != LOSS:
            return True
        numbers = [inner for inner, number in contents.numbers(self[LOSS]) if _is_one_number(number)]
        return path[1:] != numbers[0]  # as in `return loss, precision`


def _is_one_number(value: torch.Tensor | float) -> bool:
    return isinstance(value, float) or not value.dim()


def without_figures(output: Any) -> dict[tree.Path, torch.Tensor]:
    """Return the tensors of an output whose values count."""
    results = contents.results(output)
    if not isinstance(output, Stepped):
        return results
    return {path: tensor for path, tensor in results.items() if not output.is_figure(path, tensor)}


class Caller(nn.Module):
    """Owns the calls in functions outside the model. Its children are the modules outside the model."""

    def forward(self, function: Function, first: Any, second: Any) -> Any:
        return function(first, second)


class Stepper(nn.Module):
    """Its forward is the step. The model's modules and weights keep their own paths in it."""

    runs_own_backward = False  # on the example, so that a step with none has skipped its batch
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
        self.replaced: tuple[nn.Module, ...] = ()

    def use_instead(self, patched: nn.Module) -> None:
        """Give the step a patched copy of the model. A step that reaches the model by a name goes on calling that."""
        self.replaced, self.model = (self.model,), patched

    def named_modules(self, memo: Any = None, prefix: str = "", remove_duplicate: bool = True) -> Iterator[Any]:
        memo = set() if memo is None else memo
        yield from self.model.named_modules(memo, prefix, remove_duplicate)
        yield from self.caller.named_modules(memo, OUTSIDE, remove_duplicate)

    def get_submodule(self, target: str) -> nn.Module:
        first, _, rest = target.partition(".")
        root, path = (self.caller, rest) if first == OUTSIDE else (self.model, target)
        return root.get_submodule(path) if path else root

    def train(self, mode: bool = True) -> Stepper:
        """Put the model into a mode, as its step does.

        A teacher or a criterion outside the model stays in its own mode.
        """
        self.training = mode
        self.step.set_mode(self.model, mode)
        return self

    def watch_gradients(self) -> None:
        """Hook a run's copy, once it is in its mode, to learn whether the step runs a backward of its own."""
        made, self.is_trained = self.gradients, False
        for weight in self.parameters():
            if not nn.parameter.is_lazy(weight) and weight.requires_grad and weight.is_leaf:
                weight.register_post_accumulate_grad_hook(lambda _: made.add(None))
                self.is_trained = self.training

    def forward(self, /, *args: Any, **kwargs: Any) -> Stepped:
        self.gradients.clear()
        given = self.spread.around(self.model) if self.spread else self.model
        with _noting_results((self.model, *self.replaced)) as results:
            returned = self.step(given, self.caller, *args, **kwargs)
        loss = self.step.loss_in(self.model, returned)
        stepped = Stepped({LOSS: loss})
        if loss is None and returned is not None and not self.training:
            stepped[self.step.other_results] = returned
        if loss is None and self.training and not self.gradients:
            return stepped  # it has skipped this batch, perhaps for a NaN
        stepped.update(self.step.also_made(self.model))
        if not self.spread or self.spread.replicas == 1:  # a replica's result has only some of the rows
            stepped.update(_output_among(results))
        stepped.ran_backward = bool(self.gradients)
        stepped.needs_backward = self.is_trained and not (stepped.ran_backward or self.runs_own_backward)
        return stepped


@contextlib.contextmanager
def _noting_results(models: Sequence[nn.Module]) -> Iterator[list[tuple[str, Any]]]:
    """Note what each model and its children with weights return, in order, each with its name.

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

    modules = [("", model) for model in models]
    for model in models:
        modules += [(name, child) for name, child in model.named_children() if any(True for _ in child.parameters())]
    with contextlib.ExitStack() as stack:
        for name, module in modules:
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
    """Return the model's first result.

    A step that calls only its children gets its predictions from the last of them.
    """
    for name, result in results:
        if not name:
            return {OUTPUT: result}
    for name, result in reversed(results):
        if any(tensor.dim() for tensor in tree.tensors(result)):
            return {tree.Name(f"the output of {name}"): result}
    return {}
