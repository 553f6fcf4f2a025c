"""A torch that lacks a private name, or has changed it, costs one feature. The report names both."""

import json
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import cpu_data_parallel
import fxguard
import pretend_gpu
from fxguard import models_zoo
from fxguard.backend import backend
from fxguard.core import private
from fxguard.core.private import dynamo, fakes, features, process, tools
from fxguard.script.account import Cause
from fxguard.script.inside.session import Session
from fxguard.script.ranks.groups import ProcessGroups
from support import Net, codes, norm_net, rows, same, step

X = torch.randn(4, 4)
NAMES = {
    feature: name
    for module in (private, dynamo, fakes, process, tools)
    for name, feature in vars(module).items()
    if isinstance(feature, private.Feature)
}
OF_THE_ENGINE = [feature for feature in private.FEATURES if feature not in private.BACKEND_FEATURES]
WITH_A_TEST_OF_THEIR_OWN = [
    private.ANSWERING_COLLECTIVES,
    private.PENDING_CUDA_SEED,
    private.REPLAYING,
    private.ENLARGING_THE_WORLD,
    private.FOLLOWING_RANKS,
]
ESSENTIAL = [private.COPYING_MODULES, private.LOOKING_AT_TENSORS]


@pytest.fixture
def lose(monkeypatch):
    """Gives a function that takes a feature away. Any use of its names then raises."""

    def take_away(feature):
        assert feature.works
        monkeypatch.setitem(vars(feature), "fault", "it has no such name")
        monkeypatch.setitem(vars(feature), "names", None)

    return take_away


def names_the_loss(report, feature):
    text = " ".join((*report.notes, report.undecided.reason))
    return feature.loss in text and torch.__version__ in text


@pytest.mark.parametrize("feature", private.FEATURES, ids=NAMES.get)
def test_this_torch_has_the_feature(feature):
    assert feature.fault == ""


def test_a_feature_says_what_is_wrong(monkeypatch):
    monkeypatch.setattr(features, "FEATURES", [])
    assert private.Feature("", name=("torch:gone", "torch:Tensor.add")).names.name is torch.Tensor.add
    assert private.Feature("", name="torch.gone:name").fault == "it has no torch.gone.name"
    assert private.Feature("", lambda: False).fault == "its internals have changed"
    assert "have changed: TypeError" in private.Feature("", lambda: torch.add()).fault


def test_without_replay_a_dry_run_is_undecided_and_says_why(lose):
    lose(private.REPLAYING)
    with pytest.raises(SystemExit, match="so it makes no dry run") as ended:
        Session.start(SimpleNamespace(halt=sys.exit))
    assert ended.value.code.cause is Cause.UNDECIDED


def test_without_the_insides_of_the_wrapper_a_dry_run_of_ranks_is_undecided(lose):
    lose(private.FOLLOWING_RANKS)
    groups = ProcessGroups(SimpleNamespace(process=SimpleNamespace(halt=sys.exit, is_forked=False)), None, None)
    with pytest.raises(SystemExit, match="no dry run of a job with ranks"):
        groups.joining(torch.distributed.init_process_group)("gloo", "tcp://localhost:1", rank=0, world_size=2)


class Limited(torch.autograd.Function):
    """Nothing in its forward's shapes shows that its backward has a limit."""

    @staticmethod
    def forward(ctx, x):
        return x * 2

    @staticmethod
    def backward(ctx, grad):
        if len(grad) > 20:
            raise RuntimeError("too many rows")
        return grad * 2


def parametrized():
    return nn.Sequential(nn.utils.parametrizations.weight_norm(nn.Linear(4, 4)), nn.BatchNorm1d(4))


def large_and_written_to():
    def body(m, x):
        m.table.data.mul_(0.5)
        return m.fc(x) * m.table[0]

    return Net(body, table=nn.Parameter(torch.ones(2**22 + 2**10)))


# Each model with its options, and the sizes up to 24 at which it fails.
MODELS = {
    "BatchNorm": (norm_net, {"memory": "1GiB"}, [1]),
    "a branch": (lambda: Net(lambda m, x: m.fc(x) if len(x) != 23 else m.fc(x.T)), {"mode": "eval"}, [23]),
    "a kernel": (lambda: Net(lambda m, x: Limited.apply(m.fc(x))), {"mode": "train"}, [21, 22, 23, 24]),
    "a parametrization": (parametrized, {"mode": "train"}, [1]),
    "replicas": (lambda: nn.Sequential(cpu_data_parallel.wrap(norm_net(), 2)), {"mode": "train"}, [1, 2, 3]),
    "a selection": (lambda: Net(lambda m, x: m.fc(x)[x[:, 0] > -99].sum(0)), {"mode": "train"}, []),
}


@pytest.mark.many_cases
@pytest.mark.parametrize("feature", OF_THE_ENGINE, ids=NAMES.get)
def test_no_verdict_is_wrong_without_a_feature_and_the_report_names_it(feature, lose):
    lose(feature)
    is_named = False
    for build, options, failing in MODELS.values():
        _, report = fxguard.transform(build(), X, batch=24, device="cpu", **options)
        assert set(report.failing) <= set(failing) <= {*report.failing, *report.undecided}, report
        assert not report.undecided or names_the_loss(report, feature), report
        is_named |= names_the_loss(report, feature)
    assert is_named or feature in WITH_A_TEST_OF_THEIR_OWN


@pytest.mark.many_cases
@pytest.mark.parametrize("feature", [f for f in OF_THE_ENGINE if f not in ESSENTIAL], ids=NAMES.get)
def test_batch_norm_is_still_repaired_without_it(feature, lose):
    whole, _ = fxguard.transform(model := norm_net(), X, batch=6, device="cpu")
    wanted = step(whole, (X[:1],))
    lose(feature)
    patched, report = fxguard.transform(model, X, batch=6, device="cpu")
    assert list(report.failing) == [1] and report.ok, report
    same(step(patched, (X[:1],)), wanted, exact=True)
    assert isinstance(patched, torch.fx.GraphModule) == (feature is not private.MAKING_GRAPHS)


@pytest.mark.parametrize("feature", ESSENTIAL, ids=NAMES.get)
def test_without_what_every_run_needs_nothing_is_decided(feature, lose):
    lose(feature)
    report = fxguard.check(norm_net(), X, batch=6)
    assert report.undecided == report.checked == fxguard.SizeSet(range(1, 7)) and names_the_loss(report, feature)


@pytest.mark.parametrize("feature", [private.WATCHING_OPERATORS, private.WATCHING_BACKWARD], ids=NAMES.get)
def test_a_weight_that_cannot_be_watched_is_not_lent(feature, lose):
    lose(feature)
    model = large_and_written_to()
    assert fxguard.check(model, X, batch=2, mode="train", device="cpu").ok and bool((model.table == 1).all())


def test_no_run_is_made_on_a_gpu_that_cannot_be_kept_from_a_bad_index(gpu, lose):
    lose(private.WATCHING_OPERATORS)
    model = Net(lambda m, x: m.table(torch.arange(len(x), device=x.device)), table=nn.Embedding(5, 4)).to(gpu)
    report = fxguard.check(model, X.to(gpu), batch=7)
    assert report.undecided == report.checked and names_the_loss(report, private.WATCHING_OPERATORS)
    assert X.to(gpu).sum().isfinite()


@pytest.mark.parametrize("feature", [private.FAKE_TENSORS, fakes.SYMBOLIC_SIZES], ids=NAMES.get)
def test_other_axes_are_probed_without_fake_tensors(feature, lose):
    entry = models_zoo.load("patch_critic")
    wanted = fxguard.check(entry.model, entry.example, batch=2, device="cpu", **entry.options)
    lose(feature)
    report = fxguard.check(entry.model, entry.example, batch=2, device="cpu", **entry.options)
    assert report.regions.failing == wanted.regions.failing and names_the_loss(report, feature)


def test_cudas_generators_are_put_back_without_the_seed_that_waits(lose):
    lose(private.PENDING_CUDA_SEED)
    with pretend_gpu.machine():
        before = torch.cuda.get_rng_state_all()
        _, report = fxguard.transform(nn.Sequential(norm_net(), nn.Dropout()), X, batch=4)
        assert all(map(torch.equal, before, torch.cuda.get_rng_state_all()))
    assert report.ok and names_the_loss(report, private.PENDING_CUDA_SEED)


def test_a_collective_that_cannot_be_answered_is_not_the_models_fault(lose, lone_rank):
    def body(m, x):
        torch.distributed.all_reduce(torch.ones(1))
        return m.fc(x)

    assert fxguard.check(Net(body), X, batch=4, device="cpu").ok
    lose(private.ANSWERING_COLLECTIVES)
    report = fxguard.check(Net(body), X, batch=4, device="cpu")
    assert not report.findings and report.undecided and names_the_loss(report, private.ANSWERING_COLLECTIVES)


def test_a_repair_in_a_checkpoint_runs_without_knowing_of_backward(lose):
    lose(tools.KNOWING_BACKWARD)
    model = Net(lambda m, x: checkpoint(m.net, m.fc(x), use_reentrant=False), net=norm_net())
    _, report = fxguard.transform(model, X, batch=4, mode="train", device="cpu")
    assert report.ok and codes(report) == ["FXG101"], report


def test_a_report_names_only_what_its_own_job_missed(lose):
    lose(fakes.SYMBOLIC_SIZES)
    assert fxguard.check(Net(lambda m, x: m.fc(x) / len(x)), X, batch=8, device="cpu").notes
    assert not fxguard.check(nn.Linear(4, 4), X, batch=8, device="cpu").notes  # which needs no symbolic run


@pytest.mark.parametrize("feature", [dynamo.LEAVING_TRACING, dynamo.HANDING_ON], ids=NAMES.get)
def test_the_backend_repairs_without_it(feature, lose):
    torch.compiler.reset()
    lose(feature)
    compiled = torch.compile(norm_net(), backend=backend, options={"backend": "eager"})
    assert compiled(*rows(X, 1)).isfinite().all()
    assert codes(fxguard.backend_report()) == ["FXG101"] and names_the_loss(fxguard.backend_report(), feature)


AFTER_REMOVALS = """
import functools, json, sys, warnings
import torch, torch._dynamo, torch.distributed
from torch import nn

for path in sys.argv[1:]:
    *parents, name = path.split(".")
    owner = functools.reduce(getattr, parents, torch)
    if hasattr(owner, name):
        delattr(owner, name)
import fxguard

model, x = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)), torch.randn(4, 4)
patched, report = fxguard.transform(model, x, batch=16, device="cpu")
patched(x[:1]).sum().backward()
with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    import fxguard.backend
notes = [*report.notes, *fxguard.backend_report().notes]
print(json.dumps([list(report.failing), report.ok, notes, [str(warning.message) for warning in caught]]))
"""


@pytest.mark.slow
def test_names_that_are_really_gone_before_fxguard_is_imported():
    gone = {
        "compiler._is_exporting_flag": None,
        "nn.modules.adaptive._ASMoutput": None,
        "jit.ScriptFunction": None,
        "backends.cuda.preferred_linalg_library": None,
        "_C._current_graph_task_id": tools.KNOWING_BACKWARD,
        "_C._DisableFuncTorch": tools.LEAVING_TRANSFORMS,
        "autograd.graph._engine_run_backward": private.WATCHING_BACKWARD,
        "utils._python_dispatch.TorchDispatchMode": private.WATCHING_OPERATORS,
        "_subclasses.fake_tensor.FakeTensorMode": private.FAKE_TENSORS,
        "_dynamo.variables.torch.TorchInGraphFunctionVariable._get_handlers": dynamo.INTERCEPTING,
        "_dynamo.external_utils.wrap_inline": dynamo.REACHING_INSIDE_DDP,
    }
    done = subprocess.run(
        [sys.executable, "-c", AFTER_REMOVALS, *gone], cwd=Path(__file__).parents[2], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    failing, ok, notes, warned = json.loads(done.stdout)
    assert failing == [1] and ok
    for feature in filter(None, gone.values()):
        assert [note for note in notes if feature.loss in note and torch.__version__ in note], feature.loss
    assert [text for text in warned if dynamo.INTERCEPTING.loss in text]
