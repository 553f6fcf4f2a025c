"""The run-time ops of the `batch-norm` rule, for torch's own normalisations."""

from __future__ import annotations

import math
import warnings
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.compiler import is_compiling

from fxguard.rules import Repair, runtime, tree

from . import cudnn, stray

_TRIAL_ROWS = 256  # enough that a biased and an unbiased variance agree
_STEPS_IN_A_ROUND, _MOST_ROUNDS = 50, 100  # enough for a momentum of 0.001
_NEAR = 0.05  # running statistics in 16 bits come no nearer
_EXPORTED = (
    "fxguard: an exported BatchNorm keeps no count of its batches, so in training it passes a stray row's gradient. "
    'Export in eval mode, or set batch-norm.gradient to "pass" if that is what you want.'
)


def is_single(shape: Any) -> Any:
    return len(shape) > 1 and shape[0] * math.prod(shape[2:]) == 1


class SafeBatchNorm(stray.Counting, Repair):
    summary = "uses its running statistics at that size; other sizes are bit-identical"
    compared_with = "fp64 formula"
    zeroed_at = -1  # the version of `age` when a real batch last reset it

    def __init__(self, gradient: str = "auto", counts: bool = False, low_level: bool = False) -> None:
        self.gradient, self.age = gradient, stray.new_age()
        self.counts = counts  # the module has just added one to `num_batches_tracked`
        self.low_level = low_level  # the call is `torch.batch_norm`, whose arguments come in another order

    def __getstate__(self) -> dict[str, Any]:
        return {key: value for key, value in vars(self).items() if key != "zeroed_at"}

    def acts_on(self, *args: Any, **kwargs: Any) -> bool:
        x, _, _, _, _, training, _, _ = self._bind(args, kwargs)
        return bool(training and is_single(x.shape))

    def suits(self, callee: Any) -> bool:
        return callee is (torch.batch_norm if self.low_level else F.batch_norm)

    def for_layer(self, layer: Any) -> Repair | None:
        return for_stock_layer(self, layer) or self

    def _bind(self, args: Any, kwargs: Any) -> tuple[Any, ...]:
        return _bind_low_level(*args, **kwargs) if self.low_level else bind(*args, **kwargs)

    def __call__(self, module: Any, call: Any, /, *args: Any, state: Any = None, **kwargs: Any) -> Any:
        is_stock = len(args) == 8 and state is None and not is_compiling()
        if is_stock and (not args[5] or 1 < args[0].shape[0] <= cudnn.MOST_SURE_ROWS):
            # A stock layer with a real batch. This path is kept short, since every step of a run pays for it.
            if args[5] and runtime.version(self.age) != self.zeroed_at and not runtime.in_backward():
                stray.note_real_batch(self.age)
                self.zeroed_at = runtime.version(self.age)
            try:
                return call(*args)
            except RuntimeError as error:
                if args[5] and cudnn.may_have_written(error):
                    raise
                return cudnn.after_refusal(error, *args)
        x, mean, var, weight, bias, training, momentum, eps = bound = self._bind(args, kwargs)
        counter = stray.counter_of(module)
        counted = counter if self.counts else None
        if training and runtime.exporting() and math.prod(x.shape[2:]) == 1:
            if self.gradient == "auto" and mean is not None and not torch.compiler.is_dynamo_compiling():
                warnings.warn(_EXPORTED, RuntimeWarning, stacklevel=1)
            return _without_branches(x, mean, var, weight, bias, momentum, eps, counted)
        if not training or not is_single(x.shape):
            if training and self.gradient == "auto" and state is None:
                stray.note_real_batch(self.age)
            return call(*args, **kwargs) if self.low_level else cudnn.batch_norm(call, *bound)
        if mean is None:  # the value is its own mean
            zeros = x.new_zeros(x.shape[1], dtype=x.dtype if weight is None else weight.dtype)
            return F.batch_norm(x * 0, zeros, zeros + 1, weight, bias, False, 0.0, eps)
        if counted is not None:
            counted.sub_(1)
        if state is None:
            x = self.gated(x, mean, counter, is_exact=self.counts)
        elif state is not False or self.gradient != "auto":  # the compile backend gives the age, where it can count
            x = stray.gate(x, state, self.gradient)
        # Copies, since a real batch may update the statistics before this call's backward reads them.
        return F.batch_norm(x, mean.clone(), var.clone(), weight, bias, False, 0.0, eps)

    def reference(self, module: Any, call: Any, /, *args: Any, **kwargs: Any) -> Any:
        x, mean, var, weight, bias, training, _, eps = self._bind(args, kwargs)
        if not training or x.numel() != x.shape[1]:
            if training:
                self.history += "R"
            return call(*args, **kwargs)
        y = x.double().flatten()
        if mean is None:
            y = y - y
        else:
            if self.counts:
                module.num_batches_tracked -= 1
            stopped = self.stops_in_reference(mean, stray.counter_of(module))
            y = ((y.detach() if stopped else y) - mean.double()) / (var.double() + eps).sqrt()
        y = y if weight is None else y * weight.double()
        return (y if bias is None else y + bias.double()).to(x.dtype).view(x.shape)


def for_stock_layer(repair: stray.Counting, layer: Any) -> SafeBatchNorm | None:
    """The repair that goes on from another in a layer with the forward of torch's BatchNorms, or None in any other."""
    if type(layer).forward not in (nn.BatchNorm1d.forward, nn.SyncBatchNorm.forward):
        return None
    result = SafeBatchNorm(repair.gradient, counts=True)
    result.expects_batches = repair.expects_batches
    result.resume(repair.progress())
    return result


def bind(
    input: Any,
    running_mean: Any,
    running_var: Any,
    weight: Any = None,
    bias: Any = None,
    training: bool = False,
    momentum: Any = 0.1,
    eps: float = 1e-5,
) -> tuple[Any, ...]:
    return input, running_mean, running_var, weight, bias, training, momentum, eps


def _bind_low_level(
    input: Any,
    weight: Any,
    bias: Any,
    running_mean: Any,
    running_var: Any,
    training: bool,
    momentum: Any,
    eps: float,
    cudnn_enabled: bool,
) -> tuple[Any, ...]:
    return input, running_mean, running_var, weight, bias, training, momentum, eps


def _without_branches(
    x: Tensor, running_mean: Any, running_var: Any, weight: Any, bias: Any, momentum: float, eps: float, counter: Any
) -> Tensor:
    """`torch.export` assumes that a dynamic batch is at least 2 and drops any test of it, so select by value."""
    values = x.flatten(1).to(torch.promote_types(x.dtype, torch.float32))
    rows = torch.ones_like(values[:, 0]).sum()
    mean = values.sum(0) / rows
    var = (values - mean).square().sum(0) / rows
    if running_mean is not None:
        real = rows > 1
        old_mean, old_var = running_mean.clone(), running_var.clone()
        running_mean.copy_(old_mean + real * momentum * (mean.detach() - old_mean))
        running_var.copy_(old_var + real * momentum * (var.detach() * rows / (rows - 1).clamp(min=1) - old_var))
        mean, var = torch.where(real, mean, old_mean), torch.where(real, var, old_var)
        if counter is not None:
            counter.sub_((~real).to(counter.dtype))
    y = (values - mean) * (var + eps).rsqrt()
    y = y if weight is None else y * weight
    return (y if bias is None else y + bias).to(x.dtype).view(x.shape)


class SafeNormModule(stray.Counting, Repair):
    """For a layer with running statistics whose forward spells the normalisation out."""

    summary = "takes its own eval path at that size, which uses the running statistics"
    compared_with = "the layer in eval mode"

    def __init__(self, gradient: str) -> None:
        self.gradient, self.age = gradient, stray.new_age()

    def __call__(self, module: Any, call: Any, /, x: Tensor, *args: Any, **kwargs: Any) -> Any:
        if not module.training or x.numel() != module.running_mean.numel():
            if module.training:
                stray.note_real_batch(self.age)
            return call(x, *args, **kwargs)
        frozen = _stand_in(module, training=False)
        x = self.gated(x, module.running_mean, stray.counter_of(module))
        return type(frozen).forward(frozen, x, *args, **kwargs)

    def for_layer(self, layer: Any) -> Repair | None:
        return for_stock_layer(self, layer)

    def reference(self, module: Any, call: Any, /, x: Tensor, *args: Any, **kwargs: Any) -> Any:
        training, single = module.training, x.shape.numel() == len(module.running_mean.flatten())
        stopped = training and single and self.stops_in_reference(module.running_mean, stray.counter_of(module))
        if training and not single:
            self.history += "R"
        if single and training and not _learns_its_eval_path(module, x, args, kwargs):
            raise ValueError("its eval path does more than use the running statistics in place of the batch's")
        module.training = training and not single
        try:
            return call(x.detach() if stopped else x, *args, **kwargs)
        finally:
            module.training = training


def _stand_in(layer: Any, training: bool) -> Any:
    """The layer with statistics of its own, since other threads may be using it."""
    result = object.__new__(runtime.original_class(layer))
    buffers = runtime.buffer_slots(layer)
    statistics = {name: None if buffer is None else buffer.clone() for name, buffer in buffers.items()}
    attributes = {name: statistics if value is buffers else value for name, value in vars(layer).items()}
    vars(result).update(attributes, training=training)
    return result


def _learns_its_eval_path(layer: Any, x: Tensor, args: Any, kwargs: Any) -> bool:
    """Whether training on one batch, over and over, makes eval mode give for that batch what training mode does."""
    trained = _stand_in(layer, training=True)
    noise = torch.randn(_TRIAL_ROWS, *x.shape[1:], generator=torch.Generator().manual_seed(0), device="cpu")
    batch = (2 * noise + 1).to(x)

    def per_sample(value: Tensor) -> Tensor:  # such as the class of a conditional layer
        return value.expand(_TRIAL_ROWS, *value.shape[1:]) if value.shape[:1] == (1,) else value

    args, kwargs = tree.map_tensors(per_sample, (args, kwargs))
    forward = type(trained).forward
    with torch.no_grad():
        for _ in range(_MOST_ROUNDS):
            for _ in range(_STEPS_IN_A_ROUND):
                learnt = forward(trained, batch.clone(), *args, **kwargs).float()
            frozen = forward(_stand_in(trained, training=False), batch.clone(), *args, **kwargs).float()
            if (frozen - learnt).norm() <= _NEAR * learnt.norm():
                return True
    return False


class SafeGroupNorm(Repair):
    summary = "gives that sample what it gets in a larger batch, which is the bias"
    compared_with = "the sample in a batch of two"
    uses_module = False

    def acts_on(self, input: Any, num_groups: int, *args: Any, **kwargs: Any) -> bool:
        return bool(input.shape[0] == 1 and math.prod(input.shape) == num_groups)

    def suits(self, callee: Any) -> bool:
        return callee is F.group_norm

    def __call__(self, module: Any, call: Any, /, input: Tensor, num_groups: int, *args: Any, **kwargs: Any) -> Any:
        if not self.acts_on(input, num_groups):
            return call(input, num_groups, *args, **kwargs)
        return torch.group_norm(input, num_groups, *args, **kwargs)  # only the functional wrapper objects

    def reference(self, module: Any, call: Any, /, input: Tensor, *args: Any, **kwargs: Any) -> Any:
        return call(torch.cat([input, input]), *args, **kwargs)[: len(input)]


def traced_batch_norm(*args: Any, **kwargs: Any) -> Tensor:
    """What Dynamo puts in the graph in place of `F.batch_norm`, which would raise before any backend is called."""
    return SafeBatchNorm("pass")(None, F.batch_norm, *args, **kwargs)


def traced_group_norm(*args: Any, **kwargs: Any) -> Tensor:
    return SafeGroupNorm()(None, F.group_norm, *args, **kwargs)
