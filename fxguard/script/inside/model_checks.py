"""Hand each of the script's models to the engine, with the inputs and the batch sizes that the job really has.

What the engine finds is of two kinds. A silent fault, such as a leak between samples, is reported at once. A fault that
raises or gives NaN is only a *suspect*, since the script may deal with it. It may explain a failure of the run.
"""

from __future__ import annotations

import contextlib
import functools
import sys
import time
import weakref
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import nn

from ...core import private, tree
from ...core.location import Location
from ...core.policy import MIB
from ...errors import UsageError, describe
from ...sizes import SizeSet
from ..real.parcel import ModelRepairs
from . import stack
from .model_repairs import RepairLog
from .timeline import Timeline

if TYPE_CHECKING:
    from ...engine.engine import Engine
    from ...report.model import Finding
    from ...report.report import Report

#: The kinds of symptom that the run itself would meet, as `Finding.symptom` names them.
RAISES, NOT_FINITE, OTHER_RANK = "RAISES", "NON_FINITE", "SHAPE"
_EXAMPLE_ROWS = 4
_SHARE_OF_TIME = 0.25  # of what is left, for one check
#: The script itself is about to run the size, so the engine runs it only if that is cheap.
_BRIEF: dict[str, Any] = {
    "few_sizes_cost": 0, "few_sizes_bytes": 64 * MIB, "probe_limits": ((64 * MIB, 4097),), "largest_size_cost": 2000,
}  # fmt: skip
_ABOUT_THE_BATCH_AXIS = ("leak", "broadcast", "lost-rows", "cross")


@dataclass(frozen=True)
class ModelCall:
    module: nn.Module
    inputs: tree.Inputs
    rows: int
    knows_its_axis: bool  # the first axis of its inputs is the loader's batch
    line: Location | None
    step: int


class _Example(NamedTuple):
    inputs: tree.Inputs
    rows: int


class ModelChecks:
    def __init__(self, timeline: Timeline, repairs: RepairLog) -> None:
        self.timeline, self.account, self.orders, self.repairs = timeline, timeline.account, timeline.orders, repairs
        self.suspects: list[Finding] = []
        self.calls: list[ModelCall] = []  # the outermost ones of the last computed step, one for each module
        self._examples: dict[Any, _Example] = {}  # one that worked, by a module's id and mode
        # Each of these holds such keys, with a batch size.
        self._checked: set[Any] = set()
        self._decided: set[Any] = set()
        self._origins: dict[Any, ModelCall] = {}  # the call in which each suspect was found, by its place
        self._built_at: weakref.WeakKeyDictionary[nn.Module, Location | None] = weakref.WeakKeyDictionary()
        self._left_alone: set[str] = set()  # the codes of silent findings that may be no faults
        self._sizes: Counter[Any] = Counter()

    def building(self, original: Callable[..., None]) -> Callable[..., None]:
        """Return a stand-in for `Sequential.__init__`. No line calls its layers, so findings show where it is built."""

        @functools.wraps(original)
        def build(module: nn.Module, /, *args: Any, **kwargs: Any) -> None:
            original(module, *args, **kwargs)
            if type(module) is nn.Sequential:
                self._built_at[module] = stack.users_direct_line(sys._getframe())

        return build

    def before_computing(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], is_new: bool) -> None:
        step = self.timeline.step
        call = self._call(module, args, kwargs)
        if call is None:
            return
        self.calls = [*(each for each in self.calls if each.step == step.number and each.module is not module), call]
        if is_new and self._is_due(call):
            self._check(call, is_brief=True)

    def _call(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> ModelCall | None:
        first = next((each for each in tree.tensors((args, kwargs)) if not each.is_nested and each.dim()), None)
        if first is None or not len(first) or private.is_scripted(module):
            return None
        batch = self.timeline.step.batch
        is_the_batch = batch is not None and batch.rows == len(first)
        is_ambiguous = first.dim() > 1 and first.shape[1] == len(first) and not first.is_contiguous()
        inputs = tree.substitute((args, kwargs), torch.Tensor, torch.Tensor.detach)
        built_at = self._built_at.get(module) if type(module) is nn.Sequential else None
        line, number = built_at or stack.users_line(sys._getframe()), self.timeline.step.number
        knows_its_axis = is_the_batch and not is_ambiguous
        return ModelCall(private.uncompiled(module), inputs, len(first), knows_its_axis, line, number)

    def _is_due(self, call: ModelCall) -> bool:
        """One of torch's own layers, called alone, has no silent fault but a kernel's limit."""
        key, budgets = _key(call), self.orders.budgets
        is_a_layer = type(call.module).__module__.startswith("torch.") and not any(call.module.children())
        if is_a_layer and self._options.get("target") != "cuda" and not torch.cuda.is_available():
            self._keep_example(call)
            return False
        if (key, call.rows) in self._checked or (self._sizes[key] and not call.knows_its_axis):
            return False
        if len(self._checked) >= budgets.checks or self._sizes[key] >= budgets.sizes_checked:
            self.account.note("The rules saw only the first models and batch sizes. The others were run.")
            return False
        if not self._sizes[key] and self._is_checked_by_another_rank(call):
            self._sizes[key] += 1
            self._checked.add((key, call.rows))
            self._keep_example(call)
            return False
        return True

    def _is_checked_by_another_rank(self, call: ModelCall) -> bool:
        """The first rank to call a model in a mode checks it for all that make the same call."""
        if self.account.ranks < 2:
            return False
        shapes = [tensor.shape for tensor in tree.tensors(call.inputs)]
        key = self.account.world, self.repairs.identity(call.module), call.module.training, shapes
        return not self.timeline.process.claim(key)

    @property
    def _options(self) -> dict[str, Any]:
        return {"target": "cuda", **self.orders.options} if self.account.names_cuda else self.orders.options

    def _check(self, call: ModelCall, is_brief: bool) -> None:
        self._checked.add((_key(call), call.rows))
        self._sizes[_key(call)] += 1
        report = self._report(call, is_brief)
        if report and call.rows not in report.undecided:
            self._decided.add((_key(call), call.rows))
        for finding in report.findings if report else ():
            if call.rows in finding.sizes:
                self._take(self._placed(finding, call), call)

    def _take(self, finding: Finding, call: ModelCall) -> None:
        if finding.symptom in (RAISES, NOT_FINITE, OTHER_RANK):
            self.suspects.append(finding)
            self._origins[finding.place] = call
        elif call.knows_its_axis or finding.rule not in _ABOUT_THE_BATCH_AXIS:
            if self.orders.is_for_a_real_run and finding.severity == "error" and not finding.accepted:
                finding, repairs = self._repaired(finding, call)
                self.account.repairs += filter(None, [repairs])
            self.report(finding)
        else:
            self._left_alone.add(finding.code)

    def report(self, finding: Finding) -> None:
        """Add a finding that does not end the run. One that is there already gains the sizes of this one."""
        found = self.account.findings
        for index, known in enumerate(found):
            if known.place == finding.place:
                found[index] = replace(known, sizes=known.sizes | finding.sizes)
                return
        found.append(finding)

    def suspects_of_last_step(self) -> list[Finding]:
        """Return the suspects, after a check of those models of the last computed step that have had none."""
        for call in self.calls:
            if (_key(call), call.rows) not in self._decided:
                self._check(call, is_brief=False)
        return self.suspects

    def _placed(self, finding: Finding, call: ModelCall) -> Finding:
        return replace(
            finding,
            module=finding.module or type(call.module).__name__,
            module_type=finding.module_type if finding.module else "",
            sizes=SizeSet([call.rows]),
            node=None,
            when=self.timeline.when(),
            step=call.step,
        )

    def _report(self, call: ModelCall, is_brief: bool) -> Report | None:
        from ...engine.loop import Loop

        for example in self._examples_for(call):
            with self._engine_for(call, example, is_brief) as engine:
                report = engine.check(Loop(call.module, example.inputs[0]))
                self.account.explanations.update(report.explanations)
                self._examples[_key(call)] = example
                return report
        return None

    def repair(self, suspect: Finding) -> tuple[Finding, ModelRepairs | None]:
        """Return a suspect's repairs once they are verified. If there are none, the finding says why."""
        return self._repaired(suspect, self._origins[suspect.place])

    def _repaired(self, finding: Finding, call: ModelCall) -> tuple[Finding, ModelRepairs | None]:
        """A repair of something that is no error would change the run, so those rules are left out."""
        from ...engine.loop import Loop

        if not finding.repair or finding.not_repaired:
            return finding, None
        excused = {each.code for each in self.account.findings if each.severity != "error" or each.accepted}
        ignored = sorted((excused | self._left_alone) - {finding.code})
        reason = "its repair could not be verified"
        for example in self._examples_for(call):
            with self._engine_for(call, example, is_brief=False, ignored=ignored) as engine:
                _, report, plan = engine.transform(Loop(call.module, example.inputs[0]), inplace=True)
                same = [each for each in report.findings if each.code == finding.code]
                if plan and report.parity_holds and any(each.fixed for each in same):
                    return finding, self.repairs.parcel(call.module, plan, report)
                reason = next((each.not_repaired for each in same if each.not_repaired), reason)
                break
        return replace(finding, not_repaired=reason), None

    def _examples_for(self, call: ModelCall) -> Iterator[_Example]:
        """The model may fail on this call's own rows, or on any but one number of them, so there are several."""
        few = _with_few_rows(call)
        yield few
        if _key(call) in self._examples:
            yield self._examples[_key(call)]
        elif few.rows < call.rows:
            yield _Example(call.inputs, call.rows)

    def _keep_example(self, call: ModelCall) -> None:
        self._examples.setdefault(_key(call), _with_few_rows(call))

    def _engine_for(
        self, call: ModelCall, example: _Example, is_brief: bool, ignored: Sequence[str] = ()
    ) -> AbstractContextManager[Engine]:
        """A proof from the example's cheap run can speak for the call's size. A rule needs the next size too."""
        sizes = {call.rows, example.rows}
        if example.rows <= _EXAMPLE_ROWS or not is_brief:
            sizes.add(example.rows + 1)
        return self.engine(call.line, sorted(sizes), call.module.training, example.inputs[1], is_brief, ignored)

    @contextlib.contextmanager
    def engine(
        self,
        line: Location | None,
        sizes: list[int],
        training: bool,
        keywords: Any = None,
        is_brief: bool = False,
        ignored: Sequence[str] = (),
    ) -> Iterator[Engine]:
        """Yield an engine for one check. If that cannot be made, the block is left, and the script goes on."""
        from ...engine.engine import Engine
        from ...record import locate

        seconds = max(self.orders.deadline - time.time(), 0) * _SHARE_OF_TIME
        options: Any = {**self._options, "mode": "train" if training else "eval", "time_limit": seconds}
        options.update(batch=sizes, example_kwargs=keywords or None)
        if ignored:
            options["ignore"] = [*(options.get("ignore") or ()), *ignored]
        policy = replace(
            Engine.policy, tries_time_first=False, **(_BRIEF if is_brief else {})
        )  # the loader tells the axis
        with self.timeline.process.functions.resting(), locate.blaming(line):
            try:
                yield Engine(options, policy)
            except UsageError:  # the model cannot be run apart from the script, or fails on this example
                pass
            except Exception as error:
                self.account.note(f"The rules could not be applied at {line}: {describe(error)}.")


def _key(call: ModelCall) -> Any:
    return id(call.module), call.module.training


def _with_few_rows(call: ModelCall) -> _Example:
    """Return a copy of the call's inputs, with a few rows if their batch axis is known. One row is doubled."""
    count = min(max(call.rows, 2), _EXAMPLE_ROWS) if call.knows_its_axis or call.rows == 1 else call.rows

    def resized(tensor: torch.Tensor) -> torch.Tensor:
        if tensor.layout is not torch.strided or tensor.is_nested or not tensor.dim() or len(tensor) != call.rows:
            return tensor
        return tensor[torch.arange(count, device=tensor.device) % call.rows]

    with torch.inference_mode(False):
        return _Example(tree.substitute(call.inputs, torch.Tensor, resized), count)
