"""Find a model's weights in a checkpoint, wherever a training script has put them, and load them."""

from __future__ import annotations

import string
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import nn

from ..errors import UsageError
from . import checkpoint

_COMPILED = "_orig_mod."  # torch.compile puts it before the keys of what it wraps, at any depth
#: Where a file has several copies of the weights, the one whose whole path is made of these is the model itself.
_USUAL_WORDS = frozenset({"state_dict", "model_state_dict", "model_state", "model", "module", "net", "network"})
_MOST_NAMES = 4
_LONGEST_DETAIL = 500


class _Match(NamedTuple):
    """One way to read the file."""

    place: str  # the keys and the prefix that lead to the weights, joined by dots
    state: dict[str, Any]  # all that lies there, under the model's own keys
    fits: int  # how many of those have the model's shapes


def load(model: nn.Module, path: str, key: str | None = None) -> list[str]:
    """Gives notes for the report. `key` chooses among several copies."""
    content = checkpoint.read(path)
    wanted = model.state_dict(keep_vars=True)
    matches = [match for place, state in _state_dicts(content) for match in _matches(place, state, wanted)]
    if not matches:
        kind = "a whole object" if isinstance(content, checkpoint.Skipped) else f"a {type(content).__name__}"
        raise UsageError(f"{path!r} holds {kind}, and no state dict: {checkpoint.SAVE_THE_WEIGHTS}")
    match = _chosen(matches, path, key)
    children = {name.partition(".")[0] for name in wanted}
    foreign = [name for name in match.state if match.fits and _belongs_elsewhere(name, children)]
    state = {name: value for name, value in match.state.items() if name not in foreign}
    try:
        model.load_state_dict(_with_tied(state, wanted))
    except RuntimeError as error:
        detail = " ".join(" ".join(str(error).splitlines()[1:]).split())
        raise UsageError(f"the weights in {path!r} do not match the model: {detail[:_LONGEST_DETAIL]}") from error
    note = f"Weights: {match.place} in {path}." if match.place else f"Weights: {path}."
    return [f"{note} The model has no use for {_listed(foreign)}." if foreign else note]


def _state_dicts(node: Any, place: str = "") -> Iterator[tuple[str, dict[str, Any]]]:
    """Each mapping that holds tensors by name, at any depth."""
    if isinstance(node, Mapping) and any(isinstance(value, torch.Tensor) for value in node.values()):
        yield place, {name.replace(_COMPILED, ""): value for name, value in node.items() if isinstance(name, str)}
    items = node.items() if isinstance(node, Mapping) else enumerate(node) if isinstance(node, (list, tuple)) else ()
    for name, value in items:
        yield from _state_dicts(value, f"{place}{name}.")


def _matches(place: str, state: dict[str, Any], wanted: Mapping[str, Any]) -> Iterator[_Match]:
    """The file may have a prefix that the model lacks, and the model, if it is a wrapper, one that the file lacks."""
    own = {name.replace(_COMPILED, ""): name for name in wanted}
    wrappers = {"", *(f"{name.partition('.')[0]}." for name in own if "." in name and not name[0].isdecimal())}
    for wrapper in sorted(wrappers):
        for prefix in _prefixes(state, {name.removeprefix(wrapper) for name in own if name.startswith(wrapper)}):
            names = {name: wrapper + name.removeprefix(prefix) for name in state if name.startswith(prefix)}
            found = {own.get(new, new): state[old] for old, new in names.items()}
            fits = sum(_has_its_shape(value, wanted[name]) for name, value in found.items() if name in wanted)
            if fits or not (prefix or wrapper):
                yield _Match(f"{place}{prefix}".rstrip("."), found, fits)


def _prefixes(state: Mapping[str, Any], endings: set[str]) -> list[str]:
    """Those that leave the most keys with one of these endings, and the empty one."""
    counts = Counter[str]()
    for name in state:
        cuts = [0, *(index + 1 for index, character in enumerate(name) if character == ".")]
        counts.update(name[:cut] for cut in cuts if name[cut:] in endings)
    most = max(counts.values(), default=0)
    return list(dict.fromkeys(["", *(prefix for prefix, count in counts.items() if count == most)]))


def _has_its_shape(value: Any, own: Any) -> bool:
    if not isinstance(own, torch.Tensor) or nn.parameter.is_lazy(own):
        return True
    return isinstance(value, torch.Tensor) and value.shape == own.shape


def _chosen(matches: list[_Match], path: str, key: str | None) -> _Match:
    most = max(match.fits for match in matches)
    places = _listed([match.place for match in matches if match.fits == most and match.place])
    if key is not None:
        matches = [match for match in matches if f".{key.strip('.')}." in f".{match.place}."]
        if not matches:
            raise UsageError(f"{path!r} has no weights under {key!r}: pass {places or 'no --weights-key'}")
        most = max(match.fits for match in matches)
    best = [match for match in matches if match.fits == most]
    best = [match for match in best if match.place == key or _is_usual(match.place)] or best
    if most and not all(_is_equal(best[0].state, other.state) for other in best[1:]):
        raise UsageError(f"{path!r} has several copies of the weights: choose among {places} with --weights-key")
    return best[0]


def _is_usual(place: str) -> bool:
    return _USUAL_WORDS.issuperset(filter(None, place.split(".")))


def _is_equal(state: Mapping[str, Any], other: Mapping[str, Any]) -> bool:
    tensors = {name: value for name, value in state.items() if isinstance(value, torch.Tensor)}
    return state.keys() == other.keys() and all(torch.equal(value, other[name]) for name, value in tensors.items())


def _belongs_elsewhere(name: str, children: set[str]) -> bool:
    """Such as the weights of a loss. One more key inside a child, or one more layer in a row, is another model's."""
    return name.partition(".")[0].rstrip(string.digits) not in {child.rstrip(string.digits) for child in children}


def _with_tied(state: dict[str, Any], wanted: Mapping[str, Any]) -> dict[str, Any]:
    """safetensors stores a tensor that the model has twice under one of its names."""
    stored = {id(wanted[name]): value for name, value in state.items() if name in wanted}
    return {**{name: stored[id(own)] for name, own in wanted.items() if id(own) in stored}, **state}


def _listed(names: list[str]) -> str:
    more = f" and {len(names) - _MOST_NAMES} more" if len(names) > _MOST_NAMES else ""
    return ", ".join(names[:_MOST_NAMES]) + more
