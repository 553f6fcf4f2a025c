"""Run a model without leaving a trace on it or on the process."""

from __future__ import annotations

import contextlib
import threading
import warnings
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

from .. import confine
from ..confine import garbage, logs
from ..core import private
from ..errors import UsageError
from . import collectives, draws, guesses, machine, settings
from .asserts import AssertGuard
from .copier import Copier
from .weights import Weights, is_plain

# Generators, warning filters and torch's settings belong to the whole process, so calls in threads take turns.
_turn = threading.RLock()
_copiers: list[Copier] = []  # of the runs that are under way


@contextlib.contextmanager
def isolated() -> Iterator[None]:
    """Confine a whole call of fxguard, and put back the generators and torch's settings afterwards."""
    with (
        _turn,
        _refusals_raised_as(lambda text: UsageError(f"nothing can be checked, since {text}")),
        garbage.kept_apart(confine.confined()),
        settings.generators_restored(),
        settings.restored(),
        torch.inference_mode(False),
        torch.enable_grad(),
        torch.autograd.set_multithreading_enabled(False),  # so that backward can be watched on CUDA too
        warnings.catch_warnings(),
    ):
        warnings.simplefilter("ignore")
        yield


@contextlib.contextmanager
def _refusals_raised_as(make: Callable[[str], BaseException]) -> Iterator[None]:
    try:
        yield
    except confine.Refused as refusal:
        raise make(str(refusal)) from None


@contextlib.contextmanager
def running(copier: Copier) -> Iterator[confine.Room]:
    """Confine one run of what `copier` has copied. Nothing that the run changes reaches the caller, or the next run."""
    _copiers.append(copier)
    try:
        with (
            _refusals_raised_as(machine.Unanswerable),
            confine.confined(is_strict=True) as room,
            settings.restored(),
            _eagerly(),
            private.own_parametrization_cache(),
            guesses.noted(),
            collectives.answered_alone(),
            copier.names.rebound(),
        ):
            if name := copier.names.contested:
                raise machine.Unanswerable(f"the code changes the global {name}, and so does a thread that is running")
            room.lends_arrays = lambda: copier.has_lent_arrays
            yield room
    finally:
        _copiers.pop().release()
        torch.clear_autocast_cache()  # it would keep this run's weights until the caller's autocast ends


@contextlib.contextmanager
def running_on_fakes(copier: Copier) -> Iterator[None]:
    """Confine a run whose tensors and sizes are not real, and so must not even be printed."""
    with running(copier) as room:
        logs.silence(room)
        yield


def current_copier() -> Copier:
    """Return the copier that made the copy which is running."""
    return _copiers[-1]


def own_optimizers() -> list[torch.optim.Optimizer]:
    """Return the running copy's optimizers, which it may change as it likes."""
    return _own_copies(torch.optim.Optimizer)


def own_generators() -> list[Any]:
    """Return the running copy's generators of Python's and numpy's kinds."""
    return _own_copies(draws.KINDS)


def _own_copies(kinds: Any) -> list[Any]:
    copier = current_copier()
    originals = [each for each in copier.originals() if issubclass(type(each), kinds)]
    return [own for original in originals if (own := copier.copy(original)) is not original]


def _eagerly() -> contextlib.AbstractContextManager[Any]:
    """Turn torch.compile off for a while.

    A compiled submodule would hide its calls and its writes, and its kernels cannot take fake tensors.
    """
    return torch.compiler.set_stance("force_eager") if private.may_have_compiled() else contextlib.nullcontext()


@contextlib.contextmanager
def running_for_real(copier: Copier, weights: Weights, gpu: torch.device | None) -> Iterator[None]:
    # A model whose own weights are on the CPU may use a GPU too.
    may_use_a_gpu = torch.cuda.is_initialized() and private.WATCHING_OPERATORS.works
    asserts = AssertGuard() if gpu or may_use_a_gpu else contextlib.nullcontext()
    with running(copier), asserts, weights.guarded(), machine.watching(gpu):
        yield


def running_alone(kernel: Any, gpu: torch.device | None) -> contextlib.AbstractContextManager[None]:
    """Confine a kernel that is called outside the model, on arguments of fxguard's own."""
    weights = Weights(set())
    copier = Copier(weights.substitute)
    copier.copy(getattr(kernel, "__func__", kernel))  # for the names that its code reaches
    return running_for_real(copier, weights, gpu)


class Reach(NamedTuple):
    """What a run of a model can get at."""

    shared: list[str]  # names the objects with state that cannot be copied
    exposed: set[int]  # the storages that must not be lent
    has_loader_iterator: bool  # whose batches runs would use up


def reach(roots: dict[str, Any]) -> Reach:
    storages = set()

    def note(tensor: torch.Tensor) -> torch.Tensor:
        if is_plain(tensor):
            storages.add(private.storage_id(tensor))
        return tensor

    copier = Copier(note)
    for name, root in roots.items():
        copier.named(root, name)
    uses_threads = copier.names.uses_threads  # whose writes no guard would see
    has_loader_iterator = any(issubclass(type(value), private.LOADER_ITERATOR) for value in copier.originals())
    copier.release()
    return Reach(copier.shared, storages if uses_threads else set(), has_loader_iterator)
