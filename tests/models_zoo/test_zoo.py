import copy
import itertools
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode

import cpu_data_parallel
import fxguard
from fxguard import models_zoo
from fxguard.cli import config
from fxguard.core import tree
from fxguard.diagnose import registry
from grids import agrees
from support import codes, fails, rows, same, step

# A size at which the original shows its fault on the CPU, with the example's rows in turn.
LOUD = {
    "pspnet": 1, "dcn": 117, "point_cloud": 1, "adaptive_softmax": 2, "pooled_classifier": 1, "experts": 2,
    "early_exit": 1, "lstm_tagger": 7, "policy_gradient": 1, "discriminator": 6, "hard_mining": 5, "video_scan": 64,
}  # fmt: skip
MOST_ATTENTION_ROWS = 65_535  # of a CUDA launch grid


def raises_or_is_not_finite(entry, size):
    return fails(entry.model, rows(entry.example, size))


def fails_for_some_rows(entry, size):
    """Any batch of one of the example's rows among copies of another."""
    for one, rest in itertools.product(range(len(entry.example[0])), repeat=2):
        if fails(entry.model, tuple(t[[one] + [rest] * (size - 1)] for t in entry.example)):
            return True
    return False


def differs_from_its_rows_alone(entry, size, join=torch.cat):
    inputs = rows(entry.example, size)
    alone = [entry.model(*(t[row : row + 1] for t in inputs)) for row in range(size)]
    return not torch.allclose(entry.model(*inputs), join(alone), atol=1e-5)


def differs_on_replicas(entry, size):
    """Under torch's own DataParallel, against one call of the model."""
    inputs, keywords = rows(entry.example, size), entry.options.get("example_kwargs", {})
    try:
        with cpu_data_parallel.imitated():
            gathered = cpu_data_parallel.wrap(entry.model, entry.options["replicas"])(*inputs, **keywords)
    except (TypeError, RuntimeError):
        return True
    whole = entry.model(*inputs, **keywords)
    return [t.shape for t in tree.tensors(gathered)] != [t.shape for t in tree.tensors(whole)]


def fails_in_a_later_step(entry, size):
    model, inputs = copy.deepcopy(entry.model), rows(entry.example, size)
    try:
        for _ in range(len(model.queue) // size + 2):
            model(*inputs)
    except RuntimeError:
        return True
    return False


class AttentionRows(TorchFunctionMode):
    most = 0

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func is F.multi_head_attention_forward:
            self.most = max(self.most, args[0].shape[1])
            return args[0], None  # its values do not matter here, and take most of the time
        return func(*args, **(kwargs or {}))


def attends_over_too_many_rows(entry, size):
    with torch.no_grad(), AttentionRows() as watcher:
        entry.model(*rows(entry.example, size))
    return watcher.most > MOST_ATTENTION_ROWS


# How to tell that a size is wrong, without fxguard, where the example's rows in turn need not raise.
ORACLES = {
    **dict.fromkeys(("face_normals", "sentiment"), differs_from_its_rows_alone),
    "streaming_cell": lambda entry, size: len(entry.model(*rows(entry.example, size))) != size,
    "value_regression": lambda entry, size: differs_from_its_rows_alone(entry, size, lambda losses: sum(losses) / size),
    "momentum_queue": fails_in_a_later_step,
    "window_attention": attends_over_too_many_rows,
    **dict.fromkeys(("feature_extractor", "sequence_encoder", "faster_rcnn", "casting_encoder"), differs_on_replicas),
    **dict.fromkeys(("adaptive_softmax", "experts", "early_exit"), fails_for_some_rows),
}


WITH_AXES = [name for name in models_zoo.names() if "axes" in models_zoo.load(name).options]


@pytest.mark.many_cases
@pytest.mark.parametrize("name", WITH_AXES)
def test_the_grid_agrees_with_running_every_point(name):
    entry = models_zoo.load(name)
    report = fxguard.check(entry.model, entry.example, batch=2, mode="train", device="cpu", **entry.options)
    (axis,), words, (x,) = entry.options["axes"], entry.options["dims"].split(), entry.example

    def make(**point):
        shape = [point.get(word, length) for word, length in zip(words, x.shape, strict=True)]
        return x.flatten()[torch.randint(x.numel(), shape)]

    agrees(report, entry.model, make)
    (finding,) = report.findings
    assert (finding.code, finding.axis) == (entry.code, axis) and finding.location.file.endswith(f"{name}.py")
    if finding.severity == "warning":
        lengths = entry.options["axes"][axis]
        assert list(finding.sizes) == [n for n in lengths if entry.model(make(**{axis: n})).shape[-1] != n]


@pytest.mark.many_cases
@pytest.mark.parametrize("name", [name for name in models_zoo.names() if name not in WITH_AXES])
@pytest.mark.default_policy
def test_the_sweep_agrees_with_running_every_size(name):
    entry = models_zoo.load(name)
    sizes = range(1, 71)  # past the steps and limits of 64
    report = fxguard.check(entry.model, entry.example, batch=sizes, mode="train", device="cpu", **entry.options)
    is_wrong = ORACLES.get(name, raises_or_is_not_finite)
    assert list(report.failing) == [size for size in sizes if is_wrong(entry, size)] and not report.undecided
    assert entry.code in codes(report) and "FXG001" not in codes(report)
    assert all(f.location.file.endswith(f"{name}.py") for f in report.findings)


@pytest.mark.many_cases
@pytest.mark.parametrize("name", LOUD)
def test_the_original_fails_and_the_patched_model_does_not(name):
    entry = models_zoo.load(name)
    inputs = rows(entry.example, LOUD[name])
    patched, report = fxguard.transform(entry.model, entry.example, batch=[LOUD[name]], device="cpu", **entry.options)
    assert fails(entry.model, inputs) and report.parity_holds
    assert fails(patched, inputs) == (not report.ok) == entry.code.startswith("FXG3")


@pytest.mark.many_cases
@pytest.mark.parametrize(
    "name",
    ["dcn", "face_normals", "window_attention", "pspnet", "point_cloud", "experts", "early_exit", "pooled_classifier"],
)
def test_a_row_gets_the_result_that_it_gets_in_any_batch(name):
    entry = models_zoo.load(name)
    size = LOUD.get(name, {"face_normals": 3, "window_attention": 64}.get(name))
    patched, _ = fxguard.transform(
        entry.model, entry.example, batch=[size], mode="train", device="cpu", **entry.options
    )
    for module in (*patched.modules(), *entry.model.modules()):
        module.training = False  # so that rows are independent, and running statistics are used on both sides
    if name in ("pspnet", "point_cloud"):
        patched.head.stages[0].train() if name == "pspnet" else patched.head.train()
    inputs = rows(entry.example, max(size, 12) if size != 64 else 64)
    same(patched(*(t[:size] for t in inputs))[:2], entry.model(*(t[:12] for t in inputs))[: min(size, 2)])


def test_the_adaptive_softmax_matches_a_dense_one():
    entry = models_zoo.load("adaptive_softmax")
    patched, _ = fxguard.transform(entry.model, entry.example, batch=4, device="cpu")

    def dense(context, target):
        output, hidden = entry.model.output, entry.model.embed(context).mean(1)
        head = output.head(hidden).log_softmax(1)
        tails = [head[:, 8 + i, None] + tail(hidden).log_softmax(1) for i, tail in enumerate(output.tails)]
        return torch.nn.functional.nll_loss(torch.cat([head[:, :8], *tails], 1), target)

    for size in (1, 2, 6):
        same(step(patched, rows(entry.example, size)), step(entry.model, rows(entry.example, size), dense))


@pytest.mark.parametrize("training", [True, False])
def test_the_detectors_replicas_can_be_gathered(training):
    entry = models_zoo.load("faster_rcnn")
    patched, _ = fxguard.transform(entry.model, entry.example, batch=13, device="cpu", **entry.options)
    shards = list(zip(*(t.chunk(4) for t in rows(entry.example, 13)), strict=True))
    losses = [entry.model.train(training)(*shard)[3:] for shard in shards]
    with pytest.raises((RuntimeError, TypeError)):
        torch.cat([loss[0] for loss in losses])
    gathered = [torch.cat(parts) for parts in zip(*(patched.train(training)(*shard) for shard in shards), strict=True)]
    assert [len(t) for t in tree.tensors(gathered)] == [13] * 3 + [4] * 4
    same(
        torch.stack(gathered[3:], 1).detach(),
        torch.stack([torch.stack([torch.as_tensor(v).detach().float() for v in row]) for row in losses]),
    )


def test_every_rule_that_needs_no_library_has_a_model():
    shown = {models_zoo.load(name).code for name in models_zoo.names()} | {"FXG403"}  # point_cloud shows it too
    of_a_model = {rule.code for rule in registry.installed() if not rule.code.startswith("FXG5")}  # not of its loader
    assert of_a_model - shown == {"FXG001", "FXG404"}


def test_the_repositorys_own_gate_lists_every_model():
    listed = {section.model for section in config.read(str(Path(__file__).parents[2] / "pyproject.toml")).models}
    assert listed == {f"models_zoo/{name}.py:build" for name in models_zoo.names()}
