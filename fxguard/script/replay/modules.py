"""Decide for each call of a module whether it is computed, replayed, or opened so that its children can be."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch import nn

from ...core import private, tree
from ...core.code import Owner
from ...core.location import Location
from ...core.wording import counted
from ...errors import describe
from ..account import Cause, Stop
from ..inside import stack
from ..inside.switch import Switch
from ..inside.timeline import ScriptStep, Timeline
from ..orders import SECOND
from .bodies import Bodies, Body
from .extremes import ExtremeValues
from .kept import SMALL, Lender
from .reach import weights_behind
from .results import Gradients, KeptResult
from .signature import Signature, spell_shapes
from .watching import CallWatch, ModuleCall

_FIRST_TRAINING_STEPS = 2  # the second shows what the first has left behind, such as a graph that was not detached
_INNER_VALUES = 2**10  # that are kept of a result which only goes to the next layer
_UNSEEN_WORK = SECOND / 4  # of a module whose calls cannot be watched, as TorchScript's and replicas' cannot
_WORK_OF_A_LOOKUP = SECOND / 100
_GLOBAL_HOOKS = private.global_hook_tables()
#: It is given each outermost call that is about to be computed: the module, its arguments, and whether it is new.
Listener = Callable[[nn.Module, tuple[Any, ...], dict[str, Any], bool], None]


class CallKind(NamedTuple):
    """What two calls of a module must share for one to be replayed from the other."""

    site: tuple[int, int]  # the id of the caller's code, and its place in that
    form: Any
    settings: Any
    state: tuple[tuple[bool, ...], tuple[bool, ...], torch.dtype]
    has_gradients: bool
    is_autocasting: bool


class ModuleReplay:
    def __init__(self, timeline: Timeline, switch: Switch, original: Callable[..., Any]) -> None:
        """`original` is torch's `Module.__call__`."""
        self.timeline, self.switch, self.original = timeline, switch, original
        self.bodies, self.extremes, self.lender, self.gradients = Bodies(), ExtremeValues(), Lender(), Gradients()
        self.before_computing: Listener = lambda *_: None
        self.at_first_call: Callable[[nn.Module], None] = lambda model: None  # as an outermost one
        self.wait_for_a_turn: Callable[[float | None], None] = lambda work: None  # to compute so much, if it is known
        self.before_replaying: Callable[[Body, KeptResult], None] = lambda *_: None
        #: It is given the tensors that a backward has started from, and those that it was limited to, if any.
        self.after_backward: Callable[[Sequence[torch.Tensor], Sequence[torch.Tensor] | None], None] = lambda *_: None
        self.notes_reach = False  # whether a kept result must know which weights it comes from
        self.outermost_calls = self.sync_norms_run = 0
        self._wrappers_caller: FrameType | None = None  # while DistributedDataParallel runs
        self.watch: CallWatch | None = None
        self.last_error: tuple[str, Location | None] | None = None  # unless a model has been called since
        self.depth = 0  # of the open modules that are running
        self.work_on_shapes = self._work_on_extremes = 0.0
        self._shapes: dict[int, list[torch.Size]] = {}  # of each body's last computed call, by its id

    def call(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], caller: FrameType) -> Any:
        try:
            return self._call(module, args, kwargs, caller)
        except Exception as error:
            self.last_error = describe(error), stack.users_line(caller)
            raise

    def _call(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], caller: FrameType) -> Any:
        with self.switch.off() as off:
            body = self.bodies.of(module)
            if body.has_other_members():
                self.bodies.refresh(body)
            if body.is_a_wrapper:
                return self._run_wrapper(off, module, args, kwargs, caller)
            if self._wrappers_caller and stack.owner_of(caller.f_code) is Owner.TORCH and not self._is_in_a_model():
                caller = self._wrappers_caller
            if self.watch is None and (not body.weights or private.is_redirected(body.attributes.get("forward"))):
                return off.call_with_it_on(self.original, module, *args, **kwargs)
            if not body.was_outermost and not self._is_in_a_model():
                self._meet(body, module)
            if private.is_transformed() or (body.weights and body.has_other_weights()):
                return self._compute_unseen(module, args, kwargs, caller)
            signature = Signature(args, kwargs)
            kind = _kind_of(body, signature, caller)
            if self.watch is not None:
                return self._watched(off, body, module, args, kwargs, signature, kind)
            if not self.depth and self._begin_outermost(body, signature, kind).is_computed:
                return self._compute_outermost(off, body, module, args, kwargs, signature, kind)
            if not body.is_open:
                body.look_for_changes(self.timeline.passes_begun)
            result = body.results.get(kind)
            is_hooked = body.has_hooks() or any(_GLOBAL_HOOKS)
            if result is not None and not is_hooked and not self._has_new_ids(body, signature):
                return self._replay(body, result, signature, kind, caller)
            if body.is_open or is_hooked or kind in body.works or body.has_too_many_kinds():
                return self._run_open(off, module, args, kwargs)
            if not body.works and not body.results:
                self.timeline.compute_later(1, f"The step before was the first to call this {body.name}")
            return self._compute_watched(off, body, module, args, kwargs, signature, kind)

    @property
    def is_in_a_wrapper(self) -> bool:
        return self._wrappers_caller is not None

    def _meet(self, body: Body, model: nn.Module) -> None:
        body.was_outermost = True
        self.at_first_call(model)
        if self.timeline.orders.repairs:  # a repaired module has new tables
            self.bodies.refresh(body)

    def _is_in_a_model(self) -> bool:
        return bool(self.depth) or self.watch is not None

    def _run_wrapper(self, off: Any, module: nn.Module, args: Any, kwargs: Any, caller: FrameType) -> Any:
        """DistributedDataParallel always runs. The module inside it counts as the model, and as called by `caller`."""
        if self.watch is not None:
            self.watch.trace()
        outer, self._wrappers_caller = self._wrappers_caller, self._wrappers_caller or caller
        try:
            return off.call_with_it_on(self.original, module, *args, **kwargs)
        finally:
            self._wrappers_caller = outer

    def assigned(self, module: nn.Module, name: str, old: Any, new: Any) -> None:
        if self.bodies.note_assignment(module, name, old, new) and self.watch is not None:
            self.watch.trace()

    def _begin_outermost(self, body: Body, signature: Signature, kind: CallKind) -> ScriptStep:
        """Return the step of this call. If the call is new in any way, the rest of that step is computed."""
        step = self.timeline.call_model((id(body), kind.site))
        self.outermost_calls += 1
        self.lender.now, self.last_error = step.number, None
        values = self._news_in_values(body, signature, step)
        if kind not in body.works:
            self.timeline.compute_rest_of_step(self._news_in_kind(body, signature, kind))
        elif values:
            self._work_on_extremes += 0 if step.is_computed else body.works[kind]
            self.extremes.is_thrifty = self._work_on_extremes > self.timeline.orders.budgets.extremes_work
            self.timeline.compute_rest_of_step(values)
        if len(body.training_steps) < _FIRST_TRAINING_STEPS and kind.has_gradients and any(kind.state[1]):
            body.training_steps.add(step.number)
            self.timeline.compute_rest_of_step("")
        return step

    def _news_in_values(self, body: Body, signature: Signature, step: ScriptStep) -> str:
        if step.batch is not None and not step.batch.is_real:
            return ""
        news = ""
        for position, tensor in enumerate(signature.tensors):
            is_a_result = tensor.grad_fn is not None or private.storage_id(tensor) in self.lender.storages
            if not is_a_result and (found := self.extremes.news((id(body), position), tensor)):
                news = news or f"An input of {body.name} holds {found}"
        return news

    def _has_new_ids(self, body: Body, signature: Signature) -> bool:
        """For a layer in an open module, whose ids may come from a counter or a cursor of that module's."""
        if not self.depth:
            return False
        ids = [each for each in signature.tensors if each.dtype in (torch.int64, torch.int32) and each.numel() <= SMALL]
        if not any(self.extremes.news((id(body), "ids", position), each) for position, each in enumerate(ids)):
            return False
        self._work_on_extremes += _WORK_OF_A_LOOKUP
        self.extremes.is_thrifty = self._work_on_extremes > self.timeline.orders.budgets.extremes_work
        return True

    def _news_in_kind(self, body: Body, signature: Signature, kind: CallKind) -> str:
        """Say how a call differs from the module's earlier ones."""
        if not body.works:
            return f"It is the first call of {body.name}"
        modes, trained, _ = kind.state
        alike = [other for other in body.works if other.state[0] == modes]
        if not alike:
            is_new_mode = all(other.state[0][0] != modes[0] for other in body.works)
            mode = f"in {'training' if modes[0] else 'eval'} mode" if is_new_mode else "with its layers in these modes"
            return f"It is the first call of {body.name} {mode}"
        if all(other.state[1] != trained for other in alike):
            return f"{body.name} now trains {counted(sum(trained), 'weight')}, and not {sum(alike[-1].state[1])}"
        shapes, earlier = [tensor.shape for tensor in signature.tensors], self._shapes.get(id(body), [])
        if all(other.form != kind.form for other in alike) and shapes != earlier:
            return f"{body.name} is given {spell_shapes(shapes)}, after {spell_shapes(earlier)}"
        if all(other.settings != kind.settings for other in alike) and kind.settings:
            return f"{body.name} is given {', '.join(map(repr, kind.settings[:3]))} for the first time"
        return f"It is the first such call of {body.name}"

    def _compute_outermost(
        self, off: Any, body: Body, module: nn.Module, args: Any, kwargs: Any, signature: Signature, kind: CallKind
    ) -> Any:
        timeline, step = self.timeline, self.timeline.step
        is_new = kind not in body.works
        if not body.works and timeline.account.ranks > 1 and private.is_sharded(module):
            timeline.process.halt(
                Stop(Cause.UNDECIDED, f"the weights of {body.name} are sharded, and cannot be replayed")
            )
        self.lender.release()  # the real activations need that memory
        self.wait_for_a_turn(body.works.get(kind))
        self.before_computing(module, args, kwargs, is_new)
        if body not in step.models:
            step.models.append(body)
        if (not is_new or body.has_too_many_kinds()) and step.number not in timeline.orders.traced:
            timeline.spend(body.works.get(kind) or next(reversed(body.works.values())))
            return self.original(module, *args, **kwargs)
        before = timeline.work_done
        result = self._compute_watched(off, body, module, args, kwargs, signature, kind)
        self.work_on_shapes += timeline.work_done - before
        self.bodies.note_weights(body)
        self._shapes[id(body)] = [tensor.shape for tensor in signature.tensors]
        timeline.account.devices.add(body.weights[0].device.type)
        return result

    def _compute_watched(
        self, off: Any, body: Body, module: nn.Module, args: Any, kwargs: Any, signature: Signature, kind: CallKind
    ) -> Any:
        watch = self.watch = CallWatch(self.extremes, self._keep, body)
        try:
            result = self._watched(off, body, module, args, kwargs, signature, kind)
        finally:
            self.watch = None
            self.timeline.spend(watch.work)
        body.works[kind] = watch.work
        if not body.is_open:
            body.look_for_changes(self.timeline.passes_begun)
        return result

    def _watched(
        self, off: Any, body: Body, module: nn.Module, args: Any, kwargs: Any, signature: Signature, kind: CallKind
    ) -> Any:
        watch = self.watch
        assert watch is not None
        with watch.module_call(body, module, signature, (args, kwargs)) as call:
            before = self.sync_norms_run
            result = off.call_with_it_on(self.original, module, *args, **kwargs)
            call.sync_norms = self.sync_norms_run - before
            if body.is_scripted or (isinstance(module, nn.DataParallel) and len(module.device_ids) > 1):
                call.work += _UNSEEN_WORK
                watch.work += _UNSEEN_WORK
        watch.settle(call, kind, result)
        return result

    def _keep(self, result: Any, call: ModuleCall, is_outermost: bool) -> KeptResult:
        kept = KeptResult(result, call.work, SMALL if is_outermost else _INNER_VALUES, self.lender, self.gradients)
        kept.sync_norms = call.sync_norms
        if self.notes_reach:
            outputs = tree.tensors(result)
            kept.reach = [weights_behind([outputs[index]], call.signature.tensors) for index in kept.live]
        return kept

    def _replay(self, body: Body, result: KeptResult, signature: Signature, kind: CallKind, caller: FrameType) -> Any:
        self.timeline.step.has_replayed = True
        self.before_replaying(body, result)
        self.timeline.skip(result.work)
        self.timeline.make_up_at(kind.site, caller)
        body.count_batch()
        trained = kind.state[1]
        weights = body.weights if all(trained) else [weight for weight in body.weights if weight.requires_grad]
        return result.replay(signature.tensors, weights)

    def _run_open(self, off: Any, module: nn.Module, args: Any, kwargs: Any) -> Any:
        self.depth += 1
        try:
            return off.call_with_it_on(self.original, module, *args, **kwargs)
        finally:
            self.depth -= 1

    def _compute_unseen(self, module: nn.Module, args: Any, kwargs: Any, caller: FrameType) -> Any:
        """For a call under `torch.func`, whose tensors and weights are not what they seem."""
        if self.watch is not None:
            self.watch.trace()
        elif not self.depth:
            self.timeline.call_model((id(module), id(caller.f_code), caller.f_lasti))
        return self.original(module, *args, **kwargs)


def _kind_of(body: Body, signature: Signature, caller: FrameType) -> CallKind:
    if not body.weights:  # it is only watched, and never replayed
        return _NO_KIND
    settings = body.steady_settings(signature.settings) if signature.settings else ()
    site = id(caller.f_code), caller.f_lasti
    return CallKind(site, signature.form, settings, body.state(), torch.is_grad_enabled(), private.is_autocasting())


_NO_KIND = CallKind((0, 0), (), (), ((), (), torch.float32), False, False)
