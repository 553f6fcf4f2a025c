"""Find a model's weights in a checkpoint, wherever a training script has put them, and load them."""

from __future__ import annotations

import re
import string
from collections import Counter, OrderedDict
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import nn

from ..core import private
from ..core.wording import listed
from ..errors import UsageError, describe
from . import checkpoint, pretrained, shards

#: What torch.compile and the parallel wrappers put before the keys of what they wrap, at any depth.
_WRAPPED = re.compile(r"(?<![^.])(_orig_mod|module)\.")
#: Where a file has several copies of the weights, the one whose whole path is made of these is the model itself.
_USUAL_WORDS = frozenset({"state_dict", "model_state_dict", "model_state", "model", "net", "network"})
_MOST_NAMES = 4
_LONGEST_DETAIL = 500


class _Match(NamedTuple):
    """One way to read the file."""

    place: str  # the keys and the prefix that lead to the weights, joined by dots
    state: dict[str, Any]  # all that lies there, under the model's own keys
    versions: dict[str, Any] | None  # torch's record of each module's format, under the model's own paths


def load(model: nn.Module, path: str, key: str | None = None) -> list[str]:
    """Gives notes for the report. `key` chooses among several copies."""
    content = shards.read(path)
    wanted = model.state_dict(keep_vars=True)
    matches = [match for place, state in _state_dicts(content) for match in _matches(place, state, wanted)]
    if not matches:
        kind = "a whole object" if isinstance(content, checkpoint.Skipped) else f"a {type(content).__name__}"
        raise UsageError(f"{path!r} holds {kind}, and no state dict: {checkpoint.SAVE_THE_WEIGHTS}")
    match = _chosen(matches, wanted, path, key)
    if not wanted.keys() <= _with_tied(match.state, wanted).keys():
        match = match._replace(state=pretrained.as_its_library_reads(model, match.state))
    children = {name.partition(".")[0] for name in wanted}
    is_the_models = bool(match.state.keys() & wanted.keys())
    foreign = [name for name in match.state if is_the_models and _belongs_elsewhere(name, children)]
    state = _with_tied({name: value for name, value in match.state.items() if name not in foreign}, wanted)
    # A file that has no record, as safetensors has none, is in today's format if it has today's keys.
    todays = getattr(wanted, private.STATE_DICT_VERSIONS, None) if state.keys() == wanted.keys() else None
    setattr(state, private.STATE_DICT_VERSIONS, match.versions or todays)
    try:
        model.load_state_dict(state)
    except Exception as error:
        detail = " ".join(" ".join(str(error).splitlines()[1:]).split()) or describe(error)
        raise UsageError(f"the weights in {path!r} do not match the model: {detail[:_LONGEST_DETAIL]}") from error
    note = f"Weights: {match.place} in {path}." if match.place else f"Weights: {path}."
    return [f"{note} The model has no use for {listed(foreign, _MOST_NAMES)}." if foreign else note]


def _state_dicts(node: Any, place: str = "") -> Iterator[tuple[str, Mapping[Any, Any]]]:
    """Each mapping that holds tensors, at any depth."""
    if isinstance(node, Mapping) and any(isinstance(value, torch.Tensor) for value in node.values()):
        yield place, node
    if isinstance(node, (Mapping, list, tuple)):
        items = node.items() if isinstance(node, Mapping) else enumerate(node)
        for name, value in items:
            yield from _state_dicts(value, f"{place}{name}.")


def _matches(place: str, stored: Mapping[Any, Any], wanted: Mapping[str, Any]) -> Iterator[_Match]:
    """The file may have a prefix that the model lacks, or the model one that the file lacks, as a head's model has."""
    versions = getattr(stored, private.STATE_DICT_VERSIONS, None)
    if stored.keys() == wanted.keys():
        yield _Match(place.rstrip("."), dict(stored), versions)
        return
    state = {_bare(name): value for name, value in stored.items() if isinstance(name, str)}
    own = {_bare(name): name for name in wanted}
    own_paths = {_bare(f"{path}.".lstrip(".")): path for path in getattr(wanted, private.STATE_DICT_VERSIONS, {})}
    children = sorted({f"{name.partition('.')[0]}." for name in own if "." in name and not name[0].isdecimal()})
    readings = [(prefix, "") for prefix in _prefixes(state, set(own))] + [("", child) for child in children]
    for prefix, child in readings:
        found = _renamed(state, prefix, child, own)
        if found.keys() & wanted.keys() or not (prefix or child):
            paths = {_bare(f"{path}.".lstrip(".")): version for path, version in (versions or {}).items()}
            yield _Match(f"{place}{prefix}".rstrip("."), found, _renamed(paths, prefix, child, own_paths) or None)


def _bare(name: str) -> str:
    return _WRAPPED.sub("", name)


def _renamed(entries: Mapping[str, Any], prefix: str, child: str, own: Mapping[str, str]) -> dict[str, Any]:
    """Those under the prefix, with the child in its place, and spelt as the model spells them."""
    names = {name: child + name.removeprefix(prefix) for name in entries if name.startswith(prefix)}
    return {own.get(new, new): entries[old] for old, new in names.items()}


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


def _chosen(matches: list[_Match], wanted: Mapping[str, Any], path: str, key: str | None) -> _Match:
    """Shapes count last: if the file's own model does not fit, its teacher's weights must not be taken instead."""

    def rank(match: _Match) -> tuple[int, bool, bool, int]:
        names = match.state.keys() & wanted.keys()
        fitting = sum(_has_its_shape(match.state[name], wanted[name]) for name in names)
        return len(names), match.place == key, _is_usual(match.place), fitting

    most = max(rank(match)[0] for match in matches)
    places = listed([match.place for match in matches if rank(match)[0] == most and match.place], _MOST_NAMES)
    if key is not None:
        matches = [match for match in matches if f".{key.strip('.')}." in f".{match.place}."]
        if not matches:
            raise UsageError(f"{path!r} has no weights under {key!r}: pass {places or 'no --weights-key'}")
    best = max(matches, key=rank)
    rivals = [other for other in matches if other is not best and rank(other) == rank(best)]
    if most and not all(_is_equal(best.state, rival.state) for rival in rivals):
        raise UsageError(f"{path!r} has several copies of the weights: choose among {places} with --weights-key")
    return best


def _is_usual(place: str) -> bool:
    return _USUAL_WORDS.issuperset(filter(None, place.split(".")))


def _is_equal(state: Mapping[str, Any], other: Mapping[str, Any]) -> bool:
    tensors = {name: value for name, value in state.items() if isinstance(value, torch.Tensor)}
    return state.keys() == other.keys() and all(torch.equal(value, other[name]) for name, value in tensors.items())


def _belongs_elsewhere(name: str, children: set[str]) -> bool:
    """Such as the weights of a loss. One more key inside a child, or one more layer in a row, is another model's."""
    return name.partition(".")[0].rstrip(string.digits) not in {child.rstrip(string.digits) for child in children}


def _with_tied(state: dict[str, Any], wanted: Mapping[str, Any]) -> OrderedDict[str, Any]:
    """safetensors stores a tensor that the model has twice under one of its names."""
    stored = {id(wanted[name]): value for name, value in state.items() if isinstance(wanted.get(name), torch.Tensor)}
    return OrderedDict({name: stored[id(own)] for name, own in wanted.items() if id(own) in stored} | state)
