"""Whether a gradient flows through a call, so that its backward kernel runs."""

from __future__ import annotations

import operator

from torch import fx

from ..core import ops
from . import Call, Role, Run, Study, Value, tree


def flows_through(study: Study, call: Call) -> bool:
    """Real runs know. Without one, it is worked out from the calls, which cannot show a `no_grad` block."""
    if not study.training:
        return False
    real = [call] if call.run.real else [twin for twin in study.twins(call) if twin.run.real]
    return any(_flows_in_its_run(study, witness) for witness in real or [call])


def _flows_in_its_run(study: Study, call: Call) -> bool:
    tracked = _tracked(study, call.run)
    if not call.outputs:  # it raised
        return any(value in tracked for value in call.inputs)
    returned = {value for _, value in call.run.outputs()}
    waiting, seen = [call], {call}
    while waiting:
        step = waiting.pop()
        results = [value for value in step.outputs if value in tracked]
        if step.name == "__setitem__" or returned.intersection(results):
            return True
        # A result that nothing uses may have been put aside for the loss.
        if results and not any(value.users or value in returned for value in step.outputs):
            return True
        users = {user for value in results for user in value.users} - seen
        seen |= users
        waiting += users
    return call.run.raised and any(value in tracked for value in call.outputs)


def _tracked(study: Study, run: Run) -> set[Value]:
    """The run's tensors that require a gradient."""
    trained = {(Role.PARAMETER, name) for name, weight in study.model.named_parameters() if weight.requires_grad}
    tracked: set[Value] = set()
    for call in run.calls:
        tracked.update(value for value in call.inputs if value.requires_grad or (value.role, value.path) in trained)
        sources = call.inputs[:1] if call.name in ops.CONVERSIONS | ops.RESHAPES_AS else call.inputs
        passes_on = call.name not in ops.STOPPING_GRADIENTS and any(value in tracked for value in sources)
        if call.name == "__setitem__" and passes_on:
            tracked.add(call.inputs[0])
        for value in call.outputs:
            differentiable = value.dtype.is_floating_point or value.dtype.is_complex
            inferred = differentiable and (passes_on or call.name == "requires_grad_")
            if inferred if value.requires_grad is None else value.requires_grad:
                tracked.add(value)
    return tracked


def flows_through_node(node: fx.Node) -> bool:
    """The same for a graph that is being compiled."""
    waiting, seen = [node], {node}
    while waiting:
        step = waiting.pop()
        if step.op == "output" or step.target is operator.setitem:
            return True
        if any(tensor.requires_grad for tensor in tree.tensors(step.meta.get("example_value"))):
            if not step.users and step.target is not operator.getitem:  # it works in place
                return True
            users = set(step.users) - seen
            seen |= users
            waiting += users
    return False
