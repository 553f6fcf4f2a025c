from __future__ import annotations

import functools
import itertools
import re
from collections import Counter
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from fxguard.rules import Edit, Fault, Repair, Rule, Site, Study, Value, Written, runtime, tree

_NUMBER = re.compile(r"-?\d[\d.e-]*|True|False")


class ScalarsTo1d(Repair):
    summary = "returns each scalar as a 1-d tensor, at every size, with one dtype on all replicas"
    compared_with = "scalars wrapped one by one"
    only_changes_result = True
    exact = False
    rank = 1  # more where DataParallel joins along a later axis

    def __init__(self, kinds: dict[tree.Path, str], rank: int = 1) -> None:
        self.rank = rank
        self.kinds = kinds  # "float", "int" or "bool" for each scalar; "samples" for a list to leave alone

    def __call__(self, module: nn.Module, call: Any, /, *args: Any, **kwargs: Any) -> Any:
        output = call(*args, **kwargs)
        tensors = [*tree.tensors((args, kwargs)), *itertools.islice(runtime.weights(module), 1)]
        gpus = [t.device for t in tensors if t.device.type != "cpu"]
        device = gpus[0] if gpus else torch.device("cpu")
        real = torch.float64 if any(t.dtype == torch.float64 for t in tensors[-1:]) else torch.float32
        shape, types = (1,) * self.rank, {"float": real, "int": torch.int64, "bool": torch.bool}

        def convert(path: tree.Path, leaf: Any) -> Any:
            if self.kinds.get(path[:-1]) == "samples":
                return leaf
            if isinstance(leaf, (bool, int, float)):
                kind = self.kinds.get(path, "bool" if isinstance(leaf, bool) else "float")
                return torch.full(shape, leaf, dtype=types["float" if isinstance(leaf, float) else kind], device=device)
            if not isinstance(leaf, Tensor) or not (leaf.dim() == 0 or (path in self.kinds and leaf.shape == (1,))):
                return leaf
            is_real = leaf.is_floating_point() or self.kinds.get(path) == "float"
            return leaf.reshape(shape).to(device, real if is_real else leaf.dtype)

        return tree.map_leaves(convert, output)

    def reference(self, module: nn.Module, call: Any, /, *args: Any, **kwargs: Any) -> Any:
        output = call(*args, **kwargs)
        like: Any = next(module.parameters(), None)
        like = tree.tensors((args, kwargs))[-1] if like is None else like
        real = torch.promote_types(like.dtype if like.is_floating_point() else torch.float32, torch.float32)

        def wrap(path: tree.Path, leaf: Any) -> Any:
            if path not in self.kinds or leaf is None or getattr(leaf, "shape", ()) not in ((), (1,)):
                return leaf
            value = torch.as_tensor(leaf, dtype=real if self.kinds[path] == "float" else None, device=like.device)
            return value.squeeze()[(None,) * self.rank]

        return tree.map_leaves(wrap, output)


class ScalarOutput(Rule):
    """A model on replicas returns a scalar, which DataParallel cannot gather.

    A Python number raises in the gather. A 0-d tensor raises as soon as another replica returns something else, such
    as `0` where it had no positive sample, and otherwise warns. This applies only with `replicas` above 1.

    The repair returns each such output as a 1-d tensor on the replica's device, anywhere in tuples, lists, dicts and
    named tuples. Real numbers are fp32, or fp64 in an fp64 model, so that all replicas agree. The gathered result has
    one entry per replica; its mean is not the global mean when the chunks are unequal. For a wrapper with `dim=1` each
    has shape (1, 1). `fxguard fix` makes that change where the forward's `return` lists the scalars.
    """

    code = "FXG103"
    name = "scalar-output"

    def find(self, study: Study) -> Iterator[Fault]:
        if study.batches.replicas == 1:
            return
        seen: dict[tree.Path, list[Any]] = {}
        for run in (run for mode in study.modes for run in mode.runs if not run.failure):
            for path, leaf in tree.leaves(run.output):
                seen.setdefault(path, []).append(leaf)
        lengths: dict[tree.Path, set[int]] = {}
        for run in (run for run in study.runs if not run.failure and not run.case.rows):
            for parent, count in Counter(path[:-1] for path, _ in tree.leaves(run.output) if path).items():
                lengths.setdefault(parent, set()).add(count == run.size and count)
        samples = {parent: "samples" for parent, counts in lengths.items() if len(counts) > 1 and all(counts)}
        kinds = {
            p: _kind(leaves) for p, leaves in seen.items() if any(map(_is_scalar, leaves)) and p[:-1] not in samples
        }
        repair = ScalarsTo1d({**kinds, **samples}, rank=max(study.batches.dim or 0, 0) + 1)
        scalars = {path: seen[path] for path in kinds}
        edit = Edit(Edit.RESULTS, functools.partial(_with_1d_results, scalars, repair.rank), "return {}", is_fix=True)
        for run in study.runs:
            paths = [path for path, leaf in tree.leaves(run.output) if _is_scalar(leaf) and path in kinds]
            if paths and not run.failure:
                yield Fault(
                    Site(""),
                    study.location(),
                    study.reach(run),
                    "Replicas return scalars that DataParallel cannot gather",
                    run,
                    repair,
                    suggestion="return each as a 1-d tensor, such as loss.reshape(1)",
                    edits=[edit],
                    detail=", ".join(tree.spell("output", path) for path in paths[:6]),
                )


def _with_1d_results(scalars: dict[tree.Path, list[Any]], rank: int, written: Written) -> Written:
    """`scalars` has all that the runs returned at each path. A `return` of another branch may lack some."""
    shape = ", ".join(["1"] * rank)

    def as_1d(leaves: list[Any], item: Written) -> object:
        dtype = {"float": torch.float32, "int": torch.int64, "bool": torch.bool}[_kind(leaves)]
        if any(isinstance(leaf, Value) and leaf.dtype == torch.float64 for leaf in leaves):
            dtype = torch.float64
        if not _gives_the_scalar(item, leaves):
            return item
        has_its_type = all(leaf is None or (isinstance(leaf, Value) and leaf.dtype == dtype) for leaf in leaves)
        if has_its_type and not any(_NUMBER.fullmatch(origin.text) for origin in item.origins()):
            return item.then(f".reshape({shape})")
        if "torch" not in item.imports or not item.parameters:
            raise LookupError(
                "a number becomes a tensor only with `import torch`, and an input to take the device from"
            )
        return f"torch.as_tensor({item}, dtype={dtype}, device={item.parameters[0]}.device).reshape({shape})"

    edited = written
    for path, leaves in scalars.items():
        try:
            functools.reduce(Written.item, path, written)
        except LookupError:
            if written.returns == 1:
                raise LookupError(f"the return does not list {tree.spell('output', path)}") from None
        else:
            edited = edited.with_item(path, functools.partial(as_1d, leaves))
    return edited


def _gives_the_scalar(item: Written, leaves: list[Any]) -> bool:
    """A forward may return a loss from one branch, and logits or None from another that no run has taken."""
    made_at = {
        leaf.source.location.line for leaf in leaves if isinstance(leaf, Value) and _is_scalar(leaf) and leaf.source
    }
    origins = item.origins()
    computed = [origin for origin in origins if not _NUMBER.fullmatch(origin.text)]
    if len(computed) == 1 and item.returns == 1 and computed[0].text != "None":
        return True
    seen = [origin for origin in computed if made_at.intersection(origin.lines)]
    if len(seen) == len(computed) == len({origin.lines for origin in computed}):
        return True
    if seen or len(computed) < len(origins) or item.returns == 1:
        raise LookupError(f"`{item}` may be something other than that scalar, in a branch that was not run")
    return False


def _is_scalar(leaf: Any) -> bool:
    return isinstance(leaf, (bool, int, float, torch.SymFloat)) or (isinstance(leaf, Value) and leaf.rank == 0)


def _kind(leaves: list[Any]) -> str:
    """An integer 0 proves nothing: it is how a missing loss is usually written."""
    dtypes = {leaf.dtype for leaf in leaves if isinstance(leaf, Value)}
    if any(isinstance(leaf, float) for leaf in leaves) or any(dtype.is_floating_point for dtype in dtypes):
        return "float"
    if dtypes == {torch.bool} or (not dtypes and all(isinstance(leaf, bool) for leaf in leaves)):
        return "bool"
    return "int" if dtypes or any(leaves) else "float"
