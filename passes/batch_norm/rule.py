from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import fx, nn

from fxguard.rules import Call, Evidence, Failure, Fault, Repair, Rewrite, Role, Rule, Site, Study, union

from . import advice, stray
from .fused_search import identify
from .layers import require_known_gradient
from .repairs import SafeBatchNorm, SafeGroupNorm, SafeNormModule, bind, is_single, traced_batch_norm, traced_group_norm


@dataclass(frozen=True)
class BatchNorm(Rule):
    """BatchNorm sees one value per channel.

    In training, BatchNorm needs two values per channel for a variance. After global pooling, or in a `BatchNorm1d`,
    a batch of one has a single value, and torch raises. So it does where strides bring one small image down to a pixel.
    A fused kernel in the manner of InPlaceABN may instead write NaN into `running_var`. GroupNorm refuses one sample
    with one value per group in the same way.

    The repair normalises that value with the running statistics, and leaves them as they are. Without running
    statistics the result is the bias. A `SyncBatchNorm` that really synchronises is left alone. On replicas,
    so is a layer of Synchronized-BatchNorm-PyTorch, which fails only where the whole batch is one value.

    The setting `gradient` says what flows back to the single value. `"pass"` lets the gradient through, which a layer
    trained at batch 1 needs. `"stop"` gives zeros, which suits a stray last batch: its gradient is not centred like
    the others', is several times as large, and can undo the training just before validation. `"auto"`, the default,
    stops it if the layer saw a real batch within its last 8 training calls. docs/batch-norm.md has the measurements.

    To do without a patch, build the layer from `fxguard.nn`, whose `BatchNorm1d`, `2d` and `3d` have this repair in
    them.
    """

    code = "FXG101"
    name = "batch-norm"
    any_axis = True
    stand_ins = {F.batch_norm: traced_batch_norm, F.group_norm: traced_group_norm}
    gradient: str = "auto"

    def __post_init__(self) -> None:
        require_known_gradient(self.gradient, "batch-norm.gradient")

    def find(self, study: Study) -> Iterator[Fault]:
        for fault in self._faults(study):
            axis = study.other_axis(fault.sizes)
            fault.suggestion, fault.edits = advice.of(study, fault, axis)
            if isinstance(fault.repair, stray.Counting) and not study.grid:
                fault.repair.expects_batches = study.sizes.last > 1
            yield fault

    def _faults(self, study: Study) -> Iterator[Fault]:
        yield from _over_all_replicas(study)
        by_site: dict[Site, list[Failure]] = {}
        for failure in study.failures:
            if (fault := self._spelt_out(study, failure)) is not None:
                yield fault
            elif any(value.rank > 1 and value.shape[0] == 1 for value in failure.operands):
                by_site.setdefault(failure.site, []).append(failure)
        for site, failures in by_site.items():
            first, call = failures[0], failures[0].call
            if call is not None:
                repair = self._repair(study, call)
                if repair is None or not repair.acts_on(*call.args, **call.kwargs):
                    continue
            else:  # a function around a fused kernel may refuse the size before calling it
                site, repair = (
                    site.caller,
                    identify(study.kernel_at(site.caller), self.gradient) if len(site.steps) > 1 else None,
                )
                if repair is None:
                    continue
            fault = _fault(call or first, repair, sizes=union(f.sizes for f in failures), explains=failures, site=site)
            yield fault
            yield from self._hidden(study, fault, first)

    def _spelt_out(self, study: Study, failure: Failure) -> Fault | None:
        """A failure inside a layer that keeps running statistics, and takes its variance with plain ops."""
        path = failure.site.module
        mean = getattr(study.module(path), "running_mean", None)
        own = [call for call in failure.run.calls if call.site.module == path and call.inputs]
        if not isinstance(mean, torch.Tensor) or not own or any(c.is_kernel or c.name == "batch_norm" for c in own):
            return None
        operands = [v for call in own for v in call.inputs if v.role not in (Role.BUFFER, Role.PARAMETER)]
        given = next((value for value in operands if value.rank > 1), None)
        if given is None or math.prod(given.shape) != mean.numel() or not study.training:
            return None
        return _fault(failure, SafeNormModule(self.gradient), sizes=failure.sizes, explains=[failure], site=Site(path))

    def _repair(self, study: Study, call: Call) -> Any:
        if call.is_kernel:
            return identify(study.kernel(call), self.gradient)
        if call.name == "batch_norm":
            return SafeBatchNorm(self.gradient, _counts(call), call.function is torch.batch_norm)
        return SafeGroupNorm() if call.function is F.group_norm else None

    def _hidden(self, study: Study, first: Fault, failure: Failure) -> Iterator[Fault]:
        """Find the later layers that would fail alike, all in one run rather than one round each."""
        assert first.repair is not None
        heard: set[Site] = set()
        layers = [c for c in study.example.calls if c.inputs and (c.is_kernel or "norm" in c.name)]
        if not study.grid:  # at other lengths, any of them may come down to one value
            layers = [c for c in layers if math.prod(c.inputs[0].shape[2:]) == 1]
        later = {c.site: c for c in layers if c.site != first.site and study.can_repair(c.site)}
        repairs = {site: repair for site, call in later.items() if (repair := self._repair(study, call))}
        witness = study.witness(failure.run) if repairs and study.can_repair(first.site) else None
        if witness is not None:
            listeners = [(site, _Listener(repair, site, heard)) for site, repair in repairs.items()]
            trial = study.trial(witness.case, [(first.site, first.repair), *listeners])
            for site in filter(heard.__contains__, repairs):
                call = trial.by_key.get(later[site].key, later[site])
                yield _fault(call, repairs[site], sizes=first.sizes, run=witness, location=later[site].location)

    def rewrite(self, node: fx.Node, args: tuple[Any, ...], kwargs: dict[str, Any], target: str) -> Rewrite | None:
        if node.target is traced_group_norm and SafeGroupNorm().acts_on(*args, **kwargs):
            return Rewrite(SafeGroupNorm(), _MESSAGES[True])
        if node.target is not traced_batch_norm:
            return None
        x, mean, _, _, _, training, _, _ = bind(*args, **kwargs)
        if not training or math.prod(x.shape[2:]) != 1:
            return None
        nodes: Any = node.args, node.kwargs
        single, key = bool(is_single(x.shape)), bind(*nodes[0], **nodes[1])[1]
        counter = node.prev
        while counter.op == "placeholder":
            counter = counter.prev
        counters: list[Any] = []
        if single and counter.target == "add_" and "num_batches_tracked" in str(counter.args[0]):
            counter.args = (counter.args[0], 0)
            counters = [counter.args[0]]
        repair = SafeBatchNorm(self.gradient if mean is not None else "pass")
        return Rewrite(
            repair, _MESSAGES[False] if single else "", state_key=key, new_state=_unknown_age,
            advance=_count_single_value if single else _count_real_batch, reads=counters,
        )  # fmt: skip


_MESSAGES = {False: "BatchNorm sees one value per channel", True: "GroupNorm sees one value per group"}


def _unknown_age() -> torch.Tensor:
    """The backend does not see a state dict being loaded, so it takes any layer to come from one."""
    return stray.new_age(stray.LOADED)


def _count_single_value(age: torch.Tensor, mean: torch.Tensor, counter: torch.Tensor | None = None) -> torch.Tensor:
    stray.note_single_value(age, stray.has_trained(age, mean, counter, is_exact=True))
    return age.clone()


def _count_real_batch(age: torch.Tensor, mean: torch.Tensor) -> torch.Tensor:
    return age.zero_()


def _fault(place: Call | Failure, repair: Repair, **fields: Any) -> Fault:
    return Fault.at(place, message=_MESSAGES[isinstance(repair, SafeGroupNorm)], repair=repair, **fields)


def _over_all_replicas(study: Study) -> Iterator[Fault]:
    """A layer that counts over all replicas fails only where the whole batch is one value, in code of its own."""
    if study.grid or not study.training or not study.batches.shares_statistics:
        return
    for call in study.example.calls:
        if call.name != "batch_norm" or call.inputs[0].shape[0] != call.run.size:
            continue
        layer = study.module(call.site.module)
        is_frozen = study.model.training and not layer.training
        if study.spans_replicas(call.site.module) and not is_frozen and math.prod(call.inputs[0].shape[2:]) == 1:
            sizes = study.batches.requested & [1]
            yield Fault.at(
                call,
                sizes,
                _MESSAGES[False],
                whole_batch=True,
                evidence=Evidence.PREDICTED,
            )


def _counts(call: Call) -> bool:
    """Whether the module adds one to `num_batches_tracked` for each of these calls."""
    own = [c for c in call.run.calls if c.site.module == call.site.module]
    counter = Role.BUFFER, f"{call.site.module}.num_batches_tracked".lstrip(".")
    before = own[: own.index(call)][-3:]
    counted = [c for c in own if c.name in ("add_", "__iadd__") and (c.inputs[0].role, c.inputs[0].path) == counter]
    is_layer = bool(call.site.steps) and call.site.steps[-1].home == nn.modules.batchnorm.__name__
    return bool(counted) and (is_layer or (counted[0] in before and sum(c.site == call.site for c in own) == 1))


class _Listener(Repair):
    """A repair that notes when it acts."""

    def __init__(self, repair: Any, site: Site, heard: set[Site]) -> None:
        self.repair, self.site, self.heard = repair, site, heard

    def __deepcopy__(self, memo: Any) -> _Listener:
        return self

    def __call__(self, module: Any, call: Any, /, *args: Any, **kwargs: Any) -> Any:
        if self.repair.acts_on(*args, **kwargs):
            self.heard.add(self.site)
        return self.repair(module, call, *args, **kwargs)
