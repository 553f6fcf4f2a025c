"""Have transformers read the weights of its own models, since their keys in a checkpoint are not always theirs."""

from __future__ import annotations

import contextlib
import copy
import functools
import sys
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn


def as_its_library_reads(model: nn.Module, state: dict[str, Any]) -> dict[str, Any]:
    """The weights under the model's own keys. transformers renames and joins some as it loads one of its models.

    All other weights, and any that the library cannot use, are given back as they are.
    """
    transformers = sys.modules.get("transformers")
    if transformers is None:
        return state
    if isinstance(model, transformers.PreTrainedModel):
        return _read_by_transformers(transformers, model, state)
    for name, child in model.named_children():
        inside = {key.removeprefix(f"{name}."): value for key, value in state.items() if key.startswith(f"{name}.")}
        if inside and not child.state_dict().keys() <= inside.keys():
            others = {key: value for key, value in state.items() if not key.startswith(f"{name}.")}
            state = others | {f"{name}.{key}": value for key, value in as_its_library_reads(child, inside).items()}
    return state


def _read_by_transformers(transformers: Any, model: Any, state: dict[str, Any]) -> dict[str, Any]:
    types = [weight.dtype for weight in model.parameters() if weight.is_floating_point()]
    try:
        with _quiet(transformers.logging):
            twin, outcome = type(model).from_pretrained(
                None, config=copy.deepcopy(model.config), state_dict=dict(state), output_loading_info=True,
                dtype=functools.reduce(torch.promote_types, types),  # the configuration's may be coarser
            )  # fmt: skip
    except Exception:  # such as a shape that differs, which loading them as they are will name
        return state
    read = {name: value for name, value in twin.state_dict().items() if name not in outcome["missing_keys"]}
    return read | {name: state.get(name) for name in outcome["unexpected_keys"]}


@contextlib.contextmanager
def _quiet(logging: Any) -> Iterator[None]:
    """transformers would print a table of the keys that do not match, and say that it has made those weights up."""
    verbosity, has_bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if has_bars:
            logging.enable_progress_bar()
