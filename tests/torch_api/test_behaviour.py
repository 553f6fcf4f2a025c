"""What fxguard relies on torch's private parts for. Run these first on a new torch."""

import gc
import inspect
import logging
import sys
import traceback
import warnings

import pytest
import torch
import torch.distributed as dist
from torch import fx, nn
from torch.nn.utils import parametrize
from torch.overrides import TorchFunctionMode
from torch.utils.data import DataLoader

import cpu_data_parallel
import fxguard
import pretend_gpu
from fxguard import confine
from fxguard.core import private
from fxguard.core.private import graphs
from fxguard.isolate import collectives, guesses, sandbox, settings
from support import Net, needs_torch, norm_net

X = torch.randn(4, 4)


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


class Seeing(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_function__(self, func, types, args=(), kwargs=None):
        self.names.append(func.__name__)
        return func(*args, **(kwargs or {}))


# Tensors.


def test_views_share_a_storage_id_that_outlasts_them():
    x = torch.zeros(4)
    first = private.storage_id(x[1:])
    gc.collect()
    others = [torch.zeros(4) for _ in range(8)]
    assert first == private.storage_id(x) and first not in map(private.storage_id, others)


def test_a_look_at_a_storage_is_not_seen():
    with Seeing() as mode:
        private.storage_id(X)
        with private.unwatched(X):
            X.dim()
    assert mode.names == []


def test_a_tensor_has_no_storage_inside_a_transform():
    answers = []

    def asking(x):
        answers.append(private.has_storage(x))
        return x.sum()

    asking(X), torch.vmap(asking)(X), torch.func.grad(asking)(X)
    assert answers == [True, False, False]


def test_a_write_through_a_view_changes_the_version():
    x = torch.zeros(4)
    before = private.version(x)
    x.sum()
    assert private.version(x) == before
    x[:2].add_(1)
    assert private.version(x) != before


# Modules.


def test_each_table_holds_what_it_is_named_for():
    module, hook = nn.BatchNorm1d(2), lambda *_: None
    module.child = nn.ReLU()
    assert [next(iter(table)) for table in private.slot_tables(module)] == ["weight", "running_mean", "child"]
    assert not private.has_backward_hooks(module)
    for kind in ("forward_pre", "forward", "full_backward_pre", "full_backward"):
        getattr(module, f"register_{kind}_hook")(hook)
    assert [len(vars(module)[name]) for name in private.CALL_HOOKS] == [1, 1, 1, 1]
    assert private.has_backward_hooks(module) and "eps" in dict(private.own_attributes(module))
    assert getattr(module.state_dict(), private.STATE_DICT_VERSIONS)[""]["version"] >= 2


@pytest.mark.parametrize("module", [nn.LSTM(2, 2), nn.ParameterDict({"a": torch.ones(1)}), nn.Linear(2, 2)], ids=type)
def test_every_container_of_torchs_own_is_a_known_table(module):
    containers = {name for name, value in vars(module).items() if isinstance(value, (dict, set, list))}
    assert containers == set(private.table_names(module))


def test_the_classes_of_torchs_layers():
    assert all(issubclass(cls, private.BatchNormBase) for cls in (nn.BatchNorm2d, nn.SyncBatchNorm))
    assert not issubclass(nn.InstanceNorm1d, private.BatchNormBase)
    assert type(nn.AdaptiveLogSoftmaxWithLoss(4, 4, [2])(X, torch.zeros(4).long())) is private.AdaptiveOutput


def test_a_hook_runs_under_the_code_of_its_modules_call():
    module, owners = nn.ReLU(), []

    def hook(*_):
        frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()) if frame.f_code is private.MODULE_CALL)
        owners.extend(frame.f_locals["self"] for frame in frames)

    module.register_forward_hook(hook)
    module(X)
    assert owners == [module]


def test_a_global_hook_is_listed():
    hook = lambda *_: None  # noqa: E731
    with nn.modules.module.register_module_forward_hook(hook):
        assert any(hook in table.values() for table in private.global_hook_tables())


def test_a_copy_of_a_compiled_module_runs_on_its_own_weights():
    module = nn.Linear(4, 4)
    module.compile(backend="eager")
    twin = object.__new__(nn.Linear)
    vars(twin).update(vars(module), _parameters={"weight": torch.zeros(4, 4), "bias": None})
    private.forget_compiled_call(twin)
    assert not twin(X).any() and private.may_have_compiled()


def test_the_module_inside_a_compiled_one():
    module = norm_net()
    assert private.uncompiled(torch.compile(module)) is private.uncompiled(module) is module


def test_a_loaders_iterator_is_known():
    assert sandbox.reach({"": iter(DataLoader(X))}).has_loader_iterator
    assert not sandbox.reach({"": [DataLoader(X), iter([1])]}).has_loader_iterator


# Operators and autograd.


def test_operators_are_told_apart():
    @torch.library.custom_op("fxguard_tests::twice", mutates_args=())
    def twice(x: torch.Tensor) -> torch.Tensor:
        return x * 2

    packet, aten = torch.ops.fxguard_tests.twice, torch.ops.aten
    assert [private.is_foreign_operator(f) for f in (packet, packet.default, aten.add, aten.add.Tensor, len)] == [
        True, True, False, False, False,
    ]  # fmt: skip
    assert [private.aten_name(op) for op in (aten._index_put_impl_.default, packet.default)] == ["index_put_impl", ""]
    assert private.written_arguments(aten.mul.out) == [(2, "out")]
    assert [name for _, name in private.written_arguments(aten.native_batch_norm.default)] == [
        "running_mean", "running_var",
    ]  # fmt: skip


def test_a_watcher_lets_a_higher_order_operator_pass():
    class Passing(private.OpWatcher):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            return func(*args, **(kwargs or {}))

    with Passing():
        result = torch.ops.higher_order.cond(torch.tensor(True), lambda x: (x + 1,), lambda x: (x - 1,), (X,))
    assert torch.equal(result[0], X + 1)


class Reporting(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, report):
        ctx.report = report
        return x * 2

    @staticmethod
    def backward(ctx, grad):
        ctx.report(sys._getframe())
        return grad.neg(), None


def test_the_python_in_a_backward_is_seen_and_knows_where_it_is():
    found = []

    def report(frame):
        contexts = (private.backward_context(outer) for outer, _ in traceback.walk_stack(frame))
        found.extend([private.in_backward(), next(filter(None, contexts))[1]])

    y = Reporting.apply(X.clone().requires_grad_(), report)
    with Seeing() as mode:
        private.run_backward([y], [torch.ones_like(y)])
    assert "neg" in mode.names and found == [True, Reporting] and not private.in_backward()


def test_a_function_with_a_setup_context_is_given_no_context():
    class Modern(torch.autograd.Function):
        forward = staticmethod(lambda x: x * 2)
        setup_context = staticmethod(lambda ctx, inputs, output: None)

    contexts = []

    def watcher(cls, forward, context, args, kwargs):
        contexts.append(len(context))
        return forward(*context, *args, **kwargs)

    with private.watching_functions(watcher):
        Modern.apply(X), Reporting.apply(X, None)
    assert contexts == [0, 1]


def test_a_call_of_a_script_function_is_noticed():
    if not hasattr(torch.jit, "CompilationUnit"):
        pytest.skip("this torch has no TorchScript")
    function, notices = torch.jit.CompilationUnit("def f(x: int) -> int:\n    return x\n").f, []
    with private.watching_script_functions(lambda: notices.append(1)):
        assert function(3) == 3
    assert function(3) == 3 and notices == [1]


def test_a_write_outside_a_transform_is_allowed_under_it():
    count = torch.zeros(())

    def counting(x):
        with private.outside_transforms():
            count.add_(1)
        return x.sum()

    torch.func.grad(counting)(X)
    assert count == 1


# The process.


def test_the_cache_of_parametrizations_is_kept_apart():
    layer = nn.utils.parametrizations.weight_norm(nn.Linear(4, 4))
    with parametrize.cached():
        outer = layer.weight
        with private.own_parametrization_cache():
            assert layer.weight is not outer
        assert layer.weight is outer


def test_the_default_device_and_the_print_options_are_read():
    with sandbox.isolated():
        torch.set_default_device("meta")
        torch.set_printoptions(precision=2)
        assert private.default_device_setting() == torch.device("meta") and private.print_options()["precision"] == 2
    assert private.default_device_setting() is None and private.print_options()["precision"] == 4


@needs_torch("2.9")
def test_every_setting_that_is_put_back_can_be_read():
    with pretend_gpu.machine() as machine:
        machine.use()
        assert [at for at, setting in enumerate(settings._settings()) if not can_be_read(setting)] == []


def can_be_read(setting):
    try:
        setting.read()
    except AttributeError:
        return False
    except RuntimeError:  # it is there, and wants a GPU
        pass
    return True


def test_a_seed_that_waits_for_cuda_is_put_back():
    if torch.cuda.is_initialized():
        pytest.skip("no seed waits once CUDA is initialised")

    def waiting():
        return torch.cuda._lazy_seed_tracker.get_calls()

    before = waiting()
    with private.pending_cuda_seed_restored():
        torch.cuda.manual_seed_all(5)
        assert waiting() != before
    assert waiting() == before


# Replicas and ranks.


def test_data_parallel_asks_a_module_for_its_replicas_which_keep_their_weights():
    module, asked = nn.Linear(4, 4), []
    stock = getattr(module, private.REPLICATE)
    vars(module)[private.REPLICATE] = lambda: asked.append(1) or stock()
    with cpu_data_parallel.imitated():
        replicas = nn.DataParallel.replicate(None, module, [0, 1])
    assert len(asked) == 2 and len(list(private.weights(replicas[1]))) == 2


def test_no_collective_of_a_run_reaches_the_real_group(lone_rank):
    def count():
        return dist.group.WORLD._get_backend(torch.device("cpu"))._get_sequence_number_for_group()

    x, out, before = torch.arange(2.0), torch.full((2,), torch.nan), count()
    with confine.confined(is_strict=True), guesses.noted(), collectives.answered_alone(), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        dist.all_reduce(x), dist.broadcast(x, 0), dist.reduce(x, 0), dist.barrier()
        for call in (dist.all_gather_into_tensor, dist.reduce_scatter_tensor, dist.all_to_all_single):
            call(out.fill_(torch.nan), x)
            assert torch.equal(out, x)
        dist.all_gather([out.fill_(torch.nan)], x)
    assert count() == before and torch.equal(out, x)
    dist.all_reduce(x)
    assert count() != before


def test_a_sharded_model_is_known(lone_rank):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor import distribute_module

    assert not private.is_sharded(norm_net())
    assert private.is_sharded(distribute_module(nn.Linear(4, 4), init_device_mesh("cpu", (1,))))


# Fake tensors.


@pytest.mark.parametrize("function", [lambda x: x.sum().item() > 0 and x, lambda x: x.tolist(), lambda x: x.numpy()])
def test_what_fake_tensors_cannot_do_is_not_taken_for_the_models_error(function):
    report = fxguard.check(Net(lambda m, x: (function(x), m.fc(x) / len(x))[1]), X, batch=40, device="cpu")
    assert report.ok and not report.findings, report


def test_a_guard_on_data_logs_nothing(monkeypatch):
    records, fakes = [], private.Fakes()
    monkeypatch.setattr(logging.Logger, "callHandlers", lambda logger, record: records.append(record))
    with fakes.active(), pytest.raises(Exception) as raised:
        bool(fakes.empty((fakes.axis("rows", 4),), torch.bool, "cpu").sum().item() == 1)
    assert private.is_fake_limitation(raised.value)
    assert [record.getMessage() for record in records if record.levelno >= logging.WARNING] == []


def test_a_fake_parameter_is_one_and_a_real_error_is_no_limitation():
    fakes = private.Fakes()
    weight = fakes.like(nn.Parameter(X), "cpu")
    with fakes.active(), pytest.raises(Exception) as raised:
        weight.view(5)
    assert isinstance(weight, nn.Parameter) and not private.is_fake_limitation(raised.value)


# Which tool is running a repair.


class Asking(nn.Module):
    def forward(self, x):
        return x + int(private.exporting())


@pytest.mark.parametrize("strict", [False, True])
def test_only_an_export_counts_as_one(strict):
    exported = torch.export.export(Asking(), (X,), strict=strict).module()
    compiled = torch.compile(Asking(), backend="eager", fullgraph=True)
    assert [torch.equal(version(X), X) for version in (Asking(), exported, compiled)] == [True, False, True]


@pytest.mark.parametrize("strict", [False, pytest.param(True, marks=needs_torch("2.8"))])
def test_only_a_length_that_a_mask_decides_follows_the_data(strict):
    class Selecting(nn.Module):
        def forward(self, x):
            kept = x[x[:, 0] > 0]
            return torch.tensor([private.follows_data(x.size(0)), private.follows_data(kept.size(0))]), kept

    exported = torch.export.export(Selecting(), (X,), dynamic_shapes=({0: torch.export.Dim.AUTO},), strict=strict)
    assert exported.module()(X)[0].tolist() == [False, True]


# The three functions that answer by who is calling.


@pytest.mark.parametrize(
    ("change", "setter"),
    [
        (lambda module: module.register_buffer("count", torch.ones(1)), private.REGISTRATION),
        (lambda module: module.to(torch.float64), private.CONVERSION),
        (lambda module: nn.Sequential(module).half(), private.CONVERSION),
        (lambda module: setattr(module, "count", torch.ones(1)), "__setattr__"),
    ],
)
def test_a_table_of_buffers_knows_why_it_is_written_to(change, setter):
    answers = []

    class Table(dict):
        def __setitem__(self, name, buffer):
            answers.append(private.buffer_setter())

    module = nn.Module()
    vars(module)[private.BUFFERS] = Table(count=torch.zeros(1))
    change(module)
    assert answers == [setter]


def asked_at_each_read_of_its_graph(question):
    """A GraphModule, and the list that gets the answers. The getter runs as one of fxguard's own does."""
    answers, module = [], fx.symbolic_trace(Scaled())
    scope = {"__name__": "fxguard.emit.getter", "question": question, "answers": answers, "private": private}
    exec("def get(module):\n    answers.append(question())\n    return private.graph_of(module)", scope)
    type(module).graph = property(scope["get"])
    return module, answers


class Scaled(nn.Module):
    def forward(self, x, scale):
        return x * scale


def test_fxs_interpreter_reads_a_graph_as_one_and_other_code_does_not():
    module, answers = asked_at_each_read_of_its_graph(private.is_read_as_fx_graph)
    assert module.graph is fx.Interpreter(module).graph and answers == [False, True]
    answers.clear()
    torch.export.export(module, (X, X), strict=False)
    assert answers and all(answers)


def test_the_keywords_of_an_export_are_known_when_it_reads_the_graph():
    module, answers = asked_at_each_read_of_its_graph(private.keywords_of_export)
    fx.Interpreter(module)
    assert answers == [None]
    torch.export.export(module, (X,), {"scale": X}, strict=False)
    assert [answer for answer in answers if answer is not None] == [["scale"]]


def test_an_exporter_that_has_moved_is_warned_of(monkeypatch):
    monkeypatch.setattr(graphs, "_EXPORTER", "torch.export.elsewhere")
    patched, _ = fxguard.transform(norm_net(), X, batch=2, device="cpu")
    with pytest.warns(RuntimeWarning, match="does not know the exporter of torch"):
        torch.export.export(patched, (X,), strict=False)


# Graphs.


def test_a_compiled_forward_shows_its_source():
    source = "def forward(self, x):\n    return x + one\n"
    forward = private.compile_forward(source, {"one": 1})
    assert forward(None, 1) == 2 and inspect.getsource(forward) == source


def test_what_dynamo_notes_on_its_nodes():
    seen = []

    def backend(module, inputs):
        twin = private.editable_copy(module)
        for node in twin.graph.nodes:
            if node.op == "placeholder":
                seen.append((private.is_weight_input(node), tuple(private.example_value(node).shape)))
            elif node.op == "call_function":
                seen.append(private.module_of(node))
        return twin

    torch.compile(Net(lambda m, x: m.fc(x)), backend=backend)(X[:3])
    assert set(seen) == {(True, (4, 4)), (True, (4,)), (False, (3, 4)), ("fc", nn.Linear)}
