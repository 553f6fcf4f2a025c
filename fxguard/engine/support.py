"""Find out what this torch allows for a job, before any run of it. The report names each feature that is missed."""

from __future__ import annotations

import contextlib

from torch import nn
from torch.nn.utils import parametrize

from ..core import private
from ..emit.interpreter import why_untested
from ..isolate.collectives import is_distributed


def require_for(model: nn.Module) -> None:
    """Begin the job's account of features. Raises Unavailable if no run of the model could be trusted."""
    private.forget_missed()
    private.COPYING_MODULES.require()
    private.LOOKING_AT_TENSORS.require()
    if any(map(parametrize.is_parametrized, model.modules())):
        private.PARAMETRIZATION_CACHE.require()


def try_features_of_runs(modes: tuple[bool, ...], has_replicas: bool) -> None:
    """Try each feature of torch that the job's runs will need.

    A feature's trial is made once. Inside a run, it would be recorded as the model's own work.
    """
    features = [private.WATCHING_FUNCTIONS, private.WATCHING_SCRIPTS, private.WATCHING_OPERATORS]
    features.append(private.PENDING_CUDA_SEED)  # which was asked for before the account began
    if has_replicas:
        features.append(private.IMITATING_DATA_PARALLEL)
    if True in modes:  # a backward starts threads, after which a process with a GPU cannot fork
        features.append(private.WATCHING_BACKWARD)
    if is_distributed():
        features.append(private.ANSWERING_COLLECTIVES)
    _note_missing(features)


def try_features_of_patched_models() -> None:
    _note_missing([private.MAKING_GRAPHS, private.SHARING_BUFFERS, private.REPAIRING_REPLICAS])


def notes() -> list[str]:
    """Return a sentence for each thing that the job needed, and that this torch or this Python does not allow."""
    found = private.notes()
    if reason := why_untested():
        found.append(f"Nothing can be repaired here, since {reason}.")
    return found


def _note_missing(features: list[private.Feature]) -> None:
    for feature in features:
        with contextlib.suppress(private.Unavailable):
            feature.require()
