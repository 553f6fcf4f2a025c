"""Compare the patched model with the original, or where the original fails, with each repair's own reference."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import nn

from . import tree
from .diagnose import Diagnosis, Key
from .emit.emit import emit
from .emit.patch import Plan, install
from .errors import describe
from .repair import Function, Repair
from .report.model import Difference, Parity
from .rule import Fault
from .sizes import SizeSet, union
from .sweep.study import Study
from .trace import sandbox
from .trace.record import Case
from .trace.subject import Subject

_PARTS = ("outputs", "gradients", "buffers")
_MOST_BYTES, _MOST_SECONDS = 2**32, 60.0


@dataclass(frozen=True)
class _Check:
    subject: Subject  # without repairs
    case: Case
    original_is_wrong: bool  # even if it raises nothing and stays finite
    rehearsal: bool = False


@dataclass
class _Outcome:
    parts: dict[str, dict[Any, Any]] = field(default_factory=dict)
    error: str = ""

    @property
    def has_nan(self) -> bool:
        return any(t.isnan().any() for t in tree.tensors(self.parts))


def verify(diagnosis: Diagnosis) -> tuple[list[Parity], dict[Key, str]]:
    """The parity table, and the repairs that must be withdrawn, each with what gave it away."""
    table = []
    for study in diagnosis.rounds[0].studies:
        silent = any(f.key in diagnosis.plan and _is_silent(f.fault) for f in diagnosis.found)
        failing = union(failure.sizes for failure in study.failures if silent)
        for check in _checks(diagnosis, study):
            entry = check if isinstance(check, Parity) else _compare(check, diagnosis.repairs)
            if (
                not entry.ok
                and isinstance(check, _Check)
                and check.case.size in failing
                and not check.original_is_wrong
            ):
                # A size that fails for one choice of rows may hide a silent fault for another.
                check = replace(check, original_is_wrong=True)
                entry = _compare(check, diagnosis.repairs)
            table.append(entry)
            if not entry.ok and isinstance(check, _Check) and (culprits := _culprits(check, diagnosis, entry)):
                why = entry.note or f"it differs from {entry.against}"
                return table, dict.fromkeys(culprits, f"at batch {entry.size} in {entry.mode} mode {why}")
    return table, {}


def _checks(diagnosis: Diagnosis, study: Study) -> Iterator[_Check | Parity]:
    """The example, each fault's own case, and the sizes on both sides of its first boundaries."""
    subject, runner = diagnosis.job.subject(study.training), study.runner
    if runner.reference is None:
        yield _skipped(subject, study.example.size, "the model cannot run here")
        return
    faults = [f.fault for f in diagnosis.found if f.training == study.training]
    repaired = [f.fault for f in diagnosis.found if f.training == study.training and f.key in diagnosis.plan]
    silent = union(f.sizes for f in faults if f.repair and _is_silent(f))
    left = union(
        f.fault.sizes for f in diagnosis.rounds[-1].found if f.training == study.training and not f.fault.warning
    )
    cases = {Case(subject.example.size): None}
    for fault in repaired:
        if fault.run and fault.run.case != Case(fault.run.size):
            cases[fault.run.case] = None
    for sizes in dict.fromkeys(f.sizes for f in _merged(repaired)):
        cases.update(dict.fromkeys(map(Case, _boundaries(sizes - left or sizes, study.sizes.last))))
    for case in sorted(cases, key=lambda case: case.size):
        small = case.size <= max(subject.example.size, 2)
        if small or (case.size <= runner.largest_within(_MOST_BYTES) and runner.seconds_for(case.size) < _MOST_SECONDS):
            yield _Check(subject, case, case.size in silent)
        else:
            yield _skipped(subject, case.size, "too large to run here")
    if any(f.repair and f.repair.rehearsal() for f in repaired):
        yield _Check(subject, Case(max(subject.example.size, 2)), True, rehearsal=True)


def _is_silent(fault: Fault) -> bool:
    """Whether the original may run and stay finite, and still be wrong."""
    return not fault.explains or any(failure.kind not in ("raises", "non-finite") for failure in fault.explains)


def _merged(faults: Sequence[Fault]) -> list[Fault]:
    by_site: dict[Any, Any] = {}
    for fault in faults:
        first = by_site.setdefault((fault.site, type(fault.repair)), replace(fault))
        first.sizes |= fault.sizes
    return list(by_site.values())


def _boundaries(failing: SizeSet, largest: int) -> list[int]:
    """Both sides of where the failures start, of where they first stop, and of where they start again."""
    start = failing.first
    stop = (SizeSet(range(start, largest + 1)) - failing).first
    again = failing.above(stop).first if stop else 0
    sizes = (start - 1, start, start + 1, stop - 1, stop, again)
    return [n for n in dict.fromkeys(sizes) if 0 < n <= largest]


def _skipped(subject: Subject, size: int, why: str) -> Parity:
    return Parity(size, "train" if subject.training else "eval", str(subject.device), "nothing", note=f"skipped: {why}")


class _Reference(Repair):
    """Runs a repair's reference. With `jitter`, its result is off by a few roundings, as any right rewrite's may be."""

    def __init__(self, repair: Repair, jitter: bool = False) -> None:
        self.repair, self.jitter = repair, jitter

    def __call__(self, module: nn.Module, call: Function, /, *args: Any, **kwargs: Any) -> Any:
        result = self.repair.reference(module, call, *args, **kwargs)
        return tree.map_tensors(_jittered, result) if self.jitter else result


def _jittered(tensor: torch.Tensor) -> torch.Tensor:
    if not tensor.is_floating_point():
        return tensor
    signs = torch.randn(tensor.shape, generator=torch.Generator().manual_seed(1)).to(tensor)
    return tensor * (1 + 2 * _rounding(tensor) * signs)


def _rounding(tensor: torch.Tensor) -> float:
    backends: Any = torch.backends
    if (
        tensor.is_cuda
        and tensor.dtype == torch.float32
        and (backends.cudnn.allow_tf32 or backends.cuda.matmul.allow_tf32)
    ):
        return 2.0**-11
    return torch.finfo(tensor.dtype).eps


def _run(check: _Check, plan: Plan, emitted: bool = False, contexts: Plan = ()) -> _Outcome:
    subject, case = check.subject, check.case
    subject.announce(case.size)
    args, kwargs = inputs = sandbox.inputs_on(subject.device, subject.example.at(case.size, case.rows))
    with subject.copy() as model, contextlib.ExitStack() as stack:
        leaves: dict[str, torch.Tensor] = dict(model.named_parameters())
        if subject.training and not any(p.requires_grad for p in leaves.values()):
            floats = [t for t in tree.tensors(inputs) if t.is_floating_point() and t.is_leaf]
            leaves = {f"input {i}": t.requires_grad_() for i, t in enumerate(floats)}
            args, kwargs = tree.map_tensors(torch.clone, inputs)
        if emitted:
            model = emit(model, plan)
        else:
            install(model, plan)
        for context in (*(repair.during_parity for _, repair in contexts), *filter(None, [case.force])):
            stack.enter_context(context())
        sandbox.seed(subject.device, case.seed)
        try:
            with torch.set_grad_enabled(subject.training):
                output = model(*args, **kwargs)
                sandbox.backward(output)
        except (torch.OutOfMemoryError, MemoryError):
            raise
        except Exception as error:
            return _Outcome(error=describe(error))
        stack.close()
        outputs: dict[Any, Any] = {
            path: leaf for path, leaf in tree.leaves(output) if isinstance(leaf, (torch.Tensor, int, float, str))
        }
        parts = {
            "outputs": {"type": type(output).__name__, **outputs},
            "gradients": {name: p.grad for name, p in leaves.items() if p.grad is not None},
            "buffers": dict(model.named_buffers()),
        }
        return _Outcome(tree.map_tensors(_comparable, parts))


def _comparable(tensor: torch.Tensor) -> torch.Tensor:
    tensor = tensor.detach()
    return torch.nested.to_padded_tensor(tensor, 0.0) if tensor.is_nested else tensor.to_dense()


def _compare(check: _Check, plan: Plan, trusted: Plan = ()) -> Parity:
    """`trusted` repairs stand in by their references on both sides, so that any difference is due to `plan`."""
    try:
        return _compare_or_run_out(check, plan, trusted)
    except (torch.OutOfMemoryError, MemoryError):
        torch.cuda.empty_cache()
        return _skipped(check.subject, check.case.size, "out of memory")
    except RuntimeError as error:
        if "can't allocate memory" not in str(error):
            raise
        return _skipped(check.subject, check.case.size, "out of memory")


def _compare_or_run_out(check: _Check, plan: Plan, trusted: Plan) -> Parity:
    subject, case = check.subject, check.case
    if check.rehearsal:
        plan = [(site, repair.rehearsal() or repair) for site, repair in plan]
    everything = [*plan, *trusted]

    def references(repairs: Plan, jitter: bool = False) -> Plan:
        return [(site, _Reference(repair, jitter)) for site, repair in repairs]

    want = None if check.original_is_wrong or not all(r.exact for _, r in everything) else _run(check, ())
    original = want is not None and not want.error and not (want.has_nan and everything)
    if want is None or not original:
        want = _run(check, references(everything), contexts=everything)
    got = _run(check, [*plan, *references(trusted)], emitted=True, contexts=() if original else everything)
    against = "the original" if original else ", ".join(dict.fromkeys(r.compared_with for _, r in everything))
    note = "made to act at this size" if check.rehearsal else "rows of the example rearranged" if case.rows else ""
    note = "a selection forced" if case.force else note
    entry = Parity(
        case.size, "train" if subject.training else "eval", str(subject.device), against or "the original", note=note
    )
    if want.error and got.error:
        return _skipped(subject, case.size, "the model still fails here")
    if want.error or got.error:
        side = "the reference" if want.error else "the patched model"
        return replace(entry, outputs=Difference(math.inf, 0.0), note=f"{side} raises {want.error or got.error}")

    floats = [t for t in tree.tensors(want.parts) if t.is_floating_point()]
    rounding = max(map(_rounding, floats), default=0.0)
    floor = 0.0 if original and subject.device.type == "cpu" else max(8 * rounding, min(1e5 * rounding, 1e-5))
    errors = {part: _error(got.parts[part], want.parts[part], part == "gradients") for part in _PARTS}
    tolerances = dict.fromkeys(_PARTS, floor)
    if any(floor < error < math.inf for error in errors.values()):
        # How far the reference is from itself, when run again or with other roundings, sets what is tolerable.
        noisy = _run(check, ()) if original else _run(check, references(everything, jitter=True), contexts=everything)
        for part in _PARTS if not noisy.error else ():
            noise = _error(noisy.parts[part], want.parts[part], part == "gradients")
            tolerances[part] = max(floor, min(16 * noise, max(0.02, 32 * rounding)))
    compared = [part for part in _PARTS if want.parts[part] or got.parts[part]]
    differences: dict[str, Any] = {part: Difference(errors[part], tolerances[part]) for part in compared}
    return replace(entry, **differences)


def _error(got: dict[Any, Any], want: dict[Any, Any], missing_is_zero: bool) -> float:
    def size(tensor: torch.Tensor) -> float:
        tensor = tensor.abs().nan_to_num(0, 0, 0)
        return float(torch.linalg.vector_norm(tensor, dtype=torch.float64)) / max(tensor.numel(), 1) ** 0.5

    worst, floor = 0.0, None
    for key in got.keys() | want.keys():
        a, b = got.get(key), want.get(key)
        if missing_is_zero:
            a, b = (torch.zeros_like(other) if one is None else one for one, other in ((a, b), (b, a)))  # type: ignore[arg-type]
        if isinstance(a, float) and isinstance(b, float):
            a, b = torch.tensor(a), torch.tensor(b)
        if not isinstance(a, torch.Tensor) or not isinstance(b, torch.Tensor):
            if type(a) is not type(b) or a != b:
                return math.inf
        elif (a.shape, a.dtype, a.device) != (b.shape, b.dtype, b.device):
            return math.inf
        elif not torch.equal(a, b):
            if not (a.is_floating_point() or a.is_complex()) or not torch.equal(a.isfinite(), b.isfinite()):
                return math.inf
            if floor is None:  # a gradient that is zero in theory is pure rounding, so weigh it against the others
                sizes = [size(t) for t in tree.tensors(want) if t.is_floating_point()]
                floor = (0.1 if missing_is_zero else 1e-6) * max(sizes, default=0.0) + 1e-30
            worst = max(worst, size(a - b) / max(size(b), floor))
    return worst


def _culprits(check: _Check, diagnosis: Diagnosis, entry: Parity) -> list[Key]:
    """The repairs that fail this check by themselves, or all of them if it takes several."""
    plan = diagnosis.plan
    if entry.against == "the original" and not _compare(check, ()).ok:
        return []  # the copy differs with no repair in it

    def fails(keys: Sequence[Key]) -> bool:
        chosen = [(key[0], plan[key]) for key in keys]
        others = [(key[0], repair) for key, repair in plan.items() if key not in keys]
        return not _compare(check, chosen, [] if entry.against == "the original" else others).ok

    lacking = [key for key in plan if key[1].reference is Repair.reference]
    found: list[Key] = []
    for kind in dict.fromkeys(key[1] for key in plan) if not lacking else ():
        keys = [key for key in plan if key[1] is kind]
        if fails(keys):
            found += ([key for key in keys if fails([key])] if 1 < len(keys) <= 8 else []) or keys
    return lacking or found or list(plan)
