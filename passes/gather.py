from __future__ import annotations

import ast
import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from fxguard.rules import Call, Dim, Fault, Rule, Run, Site, Study, Value, tree
from fxguard.rules.statements import own_expressions, statements_from

_STATEMENTS_NEARBY = 3  # from the one that makes a tensor; code that moves it to a GPU usually stands among them
_BY_THE_DATA = "depends on the data"
_PAD = "pad it to a length that all replicas share, as pad_packed_sequence does with total_length"


class Gather(Rule):
    """A model on replicas returns something that DataParallel cannot gather, or silently mangles.

    A dataclass or an array raises. A string becomes the text `<map object at ...>`. A tensor with its batch on axis
    1, such as an RNN's state, is joined along axis 0, or raises when the chunks are unequal. A list with one item per
    sample is zipped rather than joined. None from the first replica hides what the others return. A tensor on the CPU
    raises, and so does one that is padded to the longest of a replica's own rows. For a wrapper with `dim=1`, the
    outputs must have their batch on axis 1. This applies only with `replicas` above 1.

    Not repaired, since the caller expects that type. Return tensors with the batch first, in tuples or dicts.
    """

    code = "FXG306"
    name = "gather"

    def find(self, study: Study) -> Iterator[Fault]:
        if study.batches.replicas == 1:
            return
        dim = study.batches.dim or 0
        runs = [run for run in study.runs if not run.failure]
        seen: dict[tree.Path, list[tuple[Run, Any]]] = {}
        for run in runs:
            for path, node in _nodes(run.output, ()):
                seen.setdefault(path, []).append((run, node))
        on_cpu = {value for run in runs for value in _on_cpu(study, run)}
        every = study.batches.requested
        for path, nodes in seen.items():
            if problem := _always_wrong(nodes[0][1]) or _wrong_tensor(nodes, dim, on_cpu):
                sizes = every
            elif problem := _wrong_between_replicas(nodes, dim):
                sizes = every.above(1)
            else:
                continue
            source = getattr(nodes[0][1], "source", None)
            output = tree.spell("output", path)
            suggestion = f"return {output} as a tensor on the inputs' device, with the batch on axis {dim}"
            yield Fault(
                source.site if source else Site(""),
                source.location if source else study.location(),
                sizes,
                f"DataParallel cannot gather {output}, {problem},",
                suggestion=_PAD if problem.endswith(_BY_THE_DATA) else suggestion,
                whole_batch=True,
            )


def _nodes(node: Any, path: tree.Path) -> Iterator[tuple[tree.Path, Any]]:
    yield path, node
    if _always_wrong(node):
        return
    for key, item in tree.children(node) or ():
        yield from _nodes(item, (*path, key))


def _always_wrong(node: Any) -> str:
    if node is None or isinstance(node, (Value, bool, int, float, torch.SymFloat)):
        return ""
    if (
        isinstance(node, (tuple, list, Mapping))
        and not isinstance(node, torch.Size)
        and not hasattr(node, "default_factory")
    ):
        return ""
    return "which is a dataclass" if dataclasses.is_dataclass(node) else f"which is of type {type(node).__name__}"


def _wrong_tensor(nodes: list[tuple[Run, Any]], dim: int, on_cpu: set[Value]) -> str:
    """Scalars are left to FXG103, which repairs them."""
    tensors = [node for _, node in nodes if isinstance(node, Value) and node.rank]
    if any(not -tensor.rank <= dim < tensor.rank for tensor in tensors):
        return f"which has no axis {dim}"
    return "which is on the CPU" if on_cpu.intersection(tensors) else ""


def _on_cpu(study: Study, run: Run) -> set[Value]:
    """The tensors that a replica on a GPU would have on the CPU. A run on the CPU must tell that from its calls."""
    if study.device == "cuda":
        return {value for _, value in run.outputs() if value.device and value.device.type == "cpu"}
    found: set[Value] = set()
    for call in run.calls:
        arguments = [leaf for _, leaf in tree.leaves((call.args, call.kwargs))]
        if call.name in ("cuda", "type") or any(isinstance(argument, torch.device) for argument in arguments):
            is_on_cpu = False  # such as `x.device`, which is the GPU wherever there is one
        elif any(isinstance(argument, str) and argument == "cpu" for argument in arguments):
            is_on_cpu = _writes_cpu_out(call) and not _minds_cuda(call)
        elif call.inputs:
            is_on_cpu = call.name == "cpu" or found.issuperset(call.inputs)
        else:
            is_on_cpu = study.target == "cuda" and not _minds_cuda(call)  # it was made with no device
        if is_on_cpu:
            found.update(call.outputs)
    return found


def _writes_cpu_out(call: Call) -> bool:
    """Whether the device is the literal "cpu", and not a variable that a job on a GPU would set otherwise."""
    nodes = [node for statement in statements_from(call.location) for node in own_expressions(statement)]
    return any(isinstance(node, ast.Constant) and node.value == "cpu" for node in nodes)


def _minds_cuda(call: Call) -> bool:
    """Whether the code here may take another branch on a GPU, as with `if x.is_cuda: mask = mask.cuda()`."""
    statements = statements_from(call.location, _STATEMENTS_NEARBY)
    return any(_names_cuda(node) for statement in statements for node in own_expressions(statement))


def _names_cuda(node: ast.AST) -> bool:
    if isinstance(node, ast.Constant):
        return isinstance(node.value, str) and node.value.partition(":")[0] == "cuda"
    if isinstance(node, ast.Attribute):
        return "cuda" in node.attr
    return isinstance(node, ast.Name) and "cuda" in node.id


def _wrong_between_replicas(nodes: list[tuple[Run, Any]], dim: int) -> str:
    values = [node for _, node in nodes]
    if any(value is None for value in values) and any(value is not None for value in values):
        return "which is None for some rows only"
    if len({len(value) for value in values if isinstance(value, (tuple, list, Mapping))}) > 1:
        return "whose length changes with the rows"
    tensors = [(run, value) for run, value in nodes if isinstance(value, Value)]
    for axis, lengths in enumerate(zip(*(value.shape for _, value in tensors), strict=False)):
        if axis in (dim, dim + tensors[0][1].rank):
            continue
        at_each_size = {(run.size, length) for (run, _), length in zip(tensors, lengths, strict=True)}
        if len(at_each_size) > len({size for size, _ in at_each_size}):
            return f"whose length on axis {axis} {_BY_THE_DATA}"
        if len(set(lengths)) > 1 or any(isinstance(length, Dim) for length in lengths):
            return f"whose axis {axis} follows the batch"
    return ""
