"""The `torch.compile` backend: repair each graph, then hand it on."""

from __future__ import annotations

import re
import threading
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import fx

from .contract.faults import Rewrite, Rule
from .core import private, tree
from .core.code import Owner, owner_of_file
from .core.location import Location
from .diagnose import registry
from .emit.rewrite import rewrite_call
from .emit.states import Need, states_for
from .errors import UsageError, describe
from .inputs.placement import is_nvidias
from .record.locate import caller
from .report.model import Finding, Undecided
from .report.report import Report
from .sizes import LARGEST, SizeSet, union

_OWN_OPTIONS = ("backend", "target", "select", "ignore", "rules", "settings")
_NO_STATE = (
    "fxguard: the backend cannot keep the state of a repair of {} ({}) here, so that acts on each call as if it were "
    "the first. fxguard.compile can."
)
_lock = threading.Lock()
_findings: dict[tuple[Any, ...], Finding] = {}
_compiled: set[int] = set()
_undecided: dict[str, SizeSet] = {}  # by the reason
_known: dict[str, str] = {}  # each rule's name, by its code
_applied: set[str] = set()


def backend(
    graph_module: fx.GraphModule,
    inputs: Sequence[Any],
    mode: str | None = None,
    options: Mapping[str, Any] | None = None,
) -> Callable[..., Any]:
    """`options` may name the next `backend`, a `target`, and rules as for `check`. The rest go to that backend."""
    options = dict(options or {})
    own = {key: options.pop(key) for key in _OWN_OPTIONS if key in options}
    rules = _rules(own)
    on_gpu = any(t.is_cuda for t in tree.tensors(list(inputs)))
    target = own.get("target") or ("cuda" if on_gpu and is_nvidias() else "cpu")
    if target not in ("cpu", "cuda"):
        raise UsageError(f"target must be 'cpu' or 'cuda', got {target!r}")
    size, graph_module = _batch_size(graph_module), private.editable_copy(graph_module)
    placeholders = graph_module.graph.find_nodes(op="placeholder") if private.LEAVING_TRACING.works else []
    needs = _repair(graph_module, rules, target, size, {node: i for i, node in enumerate(placeholders)})
    with _lock:
        _compiled.add(size)
        _applied.update(rule.code for rule in rules if _can_read_graphs(rule))
        _known.update({rule.code: rule.name for rule in (*registry.installed(), *rules)})
    examples = [*inputs, *(need.new_state() for need in needs)]
    compiled = private.compile_with(own.get("backend", "inductor"), graph_module, examples, mode, options)
    return (lambda *args: compiled(*args, *states_for(needs, args))) if needs else compiled


def _missed_features() -> list[str]:
    return [feature.note for feature in private.BACKEND_FEATURES if feature.fault]


def backend_report(clear: bool = False) -> Report:
    """What the backend has found and repaired in this process. Its sizes are those that graphs were compiled at."""
    with _lock:
        findings, sizes = tuple(_findings.values()), SizeSet(_compiled)
        undecided = Undecided.of(union(_undecided.values()), "; ".join(_undecided))
        scope = _scope(sizes)
        if clear:
            for record in (_undecided, _findings, _compiled, _known, _applied):
                record.clear()
    note = "The backend sees only the sizes that it compiles, and runs no parity check. fxguard.compile does both."
    failing = union(finding.sizes for finding in findings if finding.severity == "error")
    notes = (note, *_missed_features())
    return Report(
        "torch.compile", sizes, failing, SizeSet(), undecided, findings, transformed=True, notes=notes, scope=scope
    )


def _scope(sizes: SizeSet) -> str:
    if not sizes:
        return "Nothing was checked, since the backend has been given no graph."
    not_run = ", ".join(f"{code} ({name})" for code, name in sorted(_known.items()) if code not in _applied)
    return (
        f"Checked the shapes in the graphs that were compiled at batch {sizes}, with "
        f"{', '.join(sorted(_applied)) or 'no rule'}. No size was run. Not checked: other sizes; values; code between "
        f"the graphs; the rules that it could not run or was told to ignore: {not_run}."
    )


def _can_read_graphs(rule: Rule) -> bool:
    return type(rule).rewrite is not Rule.rewrite


def _rules(options: Mapping[str, Any]) -> list[Rule]:
    return registry.choose(
        options.get("select"), options.get("ignore"), options.get("rules", ()), options.get("settings")
    )


def _batch_size(graph_module: fx.GraphModule) -> int:
    """The first axis of the graph's first input that is not a weight or a buffer."""
    for node in graph_module.graph.find_nodes(op="placeholder"):
        value = private.example_value(node)
        if isinstance(value, torch.Tensor) and value.dim() and not private.is_weight_input(node):
            rows = value.shape[0]
            return min(max(private.expression(rows)[1] or 1 if isinstance(rows, torch.SymInt) else rows, 1), LARGEST)
    return 1


def _repair(
    graph_module: fx.GraphModule, rules: Sequence[Rule], target: str, size: int, positions: Mapping[Any, int]
) -> list[Need]:
    """Rewrite the graph and its subgraphs. Returns what each input that this adds to the graph is to be given.

    `positions` has the nodes that stand for inputs of the outermost graph, each with its place among those.
    """
    graph, needs = graph_module.graph, list[Need]()
    inputs = list(graph.find_nodes(op="placeholder"))

    def input_for(need: Need) -> fx.Node:
        with graph.inserting_after(inputs[-1]):
            inputs.append(private.extra_input(graph, f"fxguard_state_{len(needs)}"))
        needs.append(need)
        return inputs[-1]

    subgraphs = {name: child for name, child in graph_module.named_children() if isinstance(child, fx.GraphModule)}
    for node in [n for n in graph.nodes if n.op == "call_function"]:
        if (name := private.checkpointed_subgraph(node)) in subgraphs:
            inner = subgraphs.pop(name)
            passed = zip(inner.graph.find_nodes(op="placeholder"), node.args[1:], strict=False)
            known = {own: positions[operand] for own, operand in passed if operand in positions}
            node.args = (*node.args, *map(input_for, _repair(inner, rules, target, size, known)))
        args, kwargs = fx.node.map_arg((node.args, node.kwargs), private.example_value)
        rewrites = [(rule, r) for rule in rules if (r := _ask(rule, node, args, dict(kwargs), target, size))]
        for rule, rewrite in reversed(rewrites):
            rewrite_call(node, [((), rewrite.repair)], None)
            if rewrite.state_key is not None:
                need = Need.of(rewrite, positions)
                node.kwargs = {**node.kwargs, "state": input_for(need) if need else False}
                if need is None and rewrite.message and private.LEAVING_TRACING.works:
                    warnings.warn(_NO_STATE.format(rule.code, rule.name), RuntimeWarning, stacklevel=1)
            if rewrite.message:
                _record(rule, rewrite, node, size)
    for inner in subgraphs.values():  # such as the branches of `cond`, which are given no state
        _repair(inner, rules, target, size, {})
    graph_module.recompile()
    return needs


def _ask(rule: Rule, node: fx.Node, args: Any, kwargs: dict[str, Any], target: str, size: int) -> Rewrite | None:
    """A rule that raises must not end the user's compilation, nor pass for one that found nothing."""
    try:
        return rule.rewrite(node, args, kwargs, target)
    except Exception as error:
        reason = f"the rule {rule.code} ({rule.name}) raised {describe(error)}"
        with _lock:
            _undecided[reason] = _undecided.get(reason, SizeSet()) | [size]
        return None


def _record(rule: Rule, rewrite: Rewrite, node: fx.Node, size: int) -> None:
    frames = re.findall(r'File "(.+?)", line (\d+)', node.meta.get("stack_trace") or "")
    own = [Location(file, int(line)) for file, line in frames if owner_of_file(file) is not Owner.TORCH]
    location = own[-1] if own else caller() or Location("<unknown>", 0)
    module, kind = private.module_of(node)
    key = rule.code, module, location
    with _lock:
        sizes = SizeSet([size]) | (_findings[key].sizes if key in _findings else ())
        _findings[key] = Finding(
            rule.code, rule.name, rewrite.message, module, location, sizes, fixed=True,
            evidence="predicted", severity="warning" if rewrite.warning else "error", modules=(module,),
            module_type=getattr(kind, "__name__", ""), repair=rewrite.repair.summary,
        )  # fmt: skip


def _stand_ins(options: Mapping[str, Any]) -> dict[Any, Any]:
    return {function: stand_in for rule in _rules(options) for function, stand_in in rule.stand_ins.items()}


# Dynamo would raise on these functions before it ever called us. It loads this module when the backend is named.
private.intercept_in_dynamo(list(_stand_ins({})), backend, _stand_ins)
private.reach_inside_ddp(backend)
for _note in _missed_features():  # few who name the backend ask for its report
    warnings.warn(f"fxguard: {_note}", RuntimeWarning, stacklevel=1)
