"""Every use of torch's private API, so that a new torch release has one file to be checked against."""

from __future__ import annotations

import contextlib
import copy
import functools
import inspect
import logging
import operator
import re
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from types import FrameType, FunctionType, SimpleNamespace
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import scatter_gather
from torch.nn.utils import parametrize
from torch.utils._python_dispatch import TorchDispatchMode

__all__ = ["TorchDispatchMode"]

AdaptiveOutput = nn.modules.adaptive._ASMoutput
BatchNormBase = nn.modules.batchnorm._BatchNorm
LoaderIterator = torch.utils.data.dataloader._BaseDataLoaderIter
BUFFERS, CHILDREN, PARAMETERS = "_buffers", "_modules", "_parameters"
GRAPH, CODE = "_graph", "_code"  # of a GraphModule
REPLICATE = "_replicate_for_data_parallel"
CALL_IMPL = "_call_impl"  # the method of `Module` that runs its hooks and its forward
OPS_MODULE = "torch._ops"  # whose code makes each call of `torch.ops.x.y`
#: Modules whose code only passes a call along.
CONDUITS = (
    OPS_MODULE, "torch._dynamo", "torch._compile", "torch._library", "torch._jit_internal", "torch._tensor",
    "torch._functorch",
)  # fmt: skip
CALL_HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
_TABLES = [name for name, value in vars(nn.Module()).items() if isinstance(value, (dict, set))]
_STOCK_ATTRIBUTES = frozenset(vars(nn.Module()))
_local = threading.local()
_lock = threading.RLock()


def in_backward() -> bool:
    """Whether autograd's engine is running this code, as it does when a checkpoint is recomputed."""
    return not torch.compiler.is_compiling() and torch._C._current_graph_task_id() != -1


def exporting() -> bool:
    """`torch.compiler.is_exporting()`, which the Dynamo of torch 2.10 takes to be true under `torch.compile` too."""
    return torch.compiler._is_exporting_flag


def follows_data(length: Any) -> bool:
    """Whether this is a length that a compiler or an exporter cannot compare with zero, since a mask decides it."""
    if not torch.compiler.is_compiling():
        return False
    is_known = torch.fx.experimental.symbolic_shapes.guard_or_false
    return not is_known(length == 0) and not is_known(length != 0)


def child_slots(module: nn.Module) -> dict[str, nn.Module | None]:
    """The module's children by name, with repeats and empty slots."""
    return module._modules


def buffer_slots(module: nn.Module) -> dict[str, torch.Tensor | None]:
    return module._buffers


def slot_tables(module: nn.Module) -> list[dict[str, Any]]:
    """Where `Module.__getattr__` looks, in its order."""
    return [vars(module).get(name, {}) for name in (PARAMETERS, BUFFERS, CHILDREN)]


#: How often a tensor has been written to.
version = operator.attrgetter("_version")


def weights(module: nn.Module) -> Iterator[torch.Tensor]:
    """The parameters, also of a DataParallel replica, which holds them as plain attributes."""
    yield from module.parameters()
    for inner in module.modules():
        yield from getattr(inner, "_former_parameters", {}).values()


def table_names(module: nn.Module) -> list[str]:
    """The attributes in which torch keeps a module's weights, children and hooks, and which it edits in place."""
    names = list(_TABLES)
    if isinstance(module, nn.RNNBase):
        names += ["_flat_weights", "_flat_weights_names", "_flat_weight_refs", "_all_weights"]
    if isinstance(module, nn.ParameterDict):
        names += ["_keys"]
    return [name for name in names if isinstance(vars(module).get(name), (dict, set, list))]


def own_attributes(module: nn.Module) -> list[tuple[str, Any]]:
    """The attributes that the module's own code has set, without torch's tables."""
    return [(name, value) for name, value in vars(module).items() if name not in _STOCK_ATTRIBUTES]


def forget_compiled_call(copy: nn.Module) -> None:
    """`Module.compile` leaves a function that is bound to the original."""
    vars(copy).pop("_compiled_call_impl", None)


def has_storage(tensor: torch.Tensor) -> bool:
    """False inside `vmap` and the other transforms of `torch.func`."""
    return torch._C._has_storage(tensor) and not torch._C._functorch.is_functorch_wrapped_tensor(tensor)


def storage_id(tensor: torch.Tensor) -> int:
    return torch._C._storage_address(tensor)  # type: ignore[attr-defined]


def storage_of(tensor: torch.Tensor) -> torch.UntypedStorage:
    """The tensor's storage, unseen by the modes that watch what a model does with its tensors."""
    with torch._C.DisableTorchFunction():
        return tensor.untyped_storage()


def unwatched(tensor: torch.Tensor) -> contextlib.AbstractContextManager[Any]:
    """For fxguard's own look at a tensor, which function modes would make ten times as slow. A subclass has its say."""
    is_stock = type(tensor) in (torch.Tensor, nn.Parameter)
    return torch._C.DisableTorchFunction() if is_stock else contextlib.nullcontext()


class OpWatcher(TorchDispatchMode):
    """A dispatch mode that lets operators such as `cond` and `flex_attention` pass."""

    supports_higher_order_operators = True


@functools.cache
def aten_name(op: Any) -> str:
    """The name of one of torch's own operators, less any underscores around it. Empty for any other."""
    space, _, name = op._schema.name.partition("::") if isinstance(op, torch._ops.OpOverload) else ("", "", "")
    return name.strip("_") if space == "aten" else ""


def op_arguments(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
    """Every argument of an operator by its name, with the default for any that was left out."""
    defaults = {argument.name: argument.default_value for argument in op._schema.arguments}
    return {**defaults, **dict(zip(defaults, args, strict=False)), **kwargs}


@functools.cache
def written_arguments(op: Any) -> list[tuple[int, str]]:
    """The position and name of each argument that an operator writes to. BatchNorm's schemas leave theirs out."""
    arguments = op._schema.arguments if isinstance(op, torch._ops.OpOverload) else []
    return [
        (position, argument.name)
        for position, argument in enumerate(arguments)
        if (argument.alias_info and argument.alias_info.is_write) or argument.name.startswith("running_")
    ]


def run_backward(outputs: Sequence[torch.Tensor], cotangents: Sequence[torch.Tensor]) -> None:
    """`torch.autograd.backward`, which would turn off the function modes for the Python code that it runs."""
    torch.autograd.graph._engine_run_backward(
        tuple(outputs), tuple(cotangents), False, False, (), allow_unreachable=True, accumulate_grad=True
    )


def gradients_at(outputs: Sequence[torch.Tensor], cotangents: Sequence[torch.Tensor], edges: Sequence[Any]) -> Any:
    """`torch.autograd.grad`, for the same reason. An edge that no gradient reaches gives None."""
    return torch.autograd.graph._engine_run_backward(
        tuple(outputs), tuple(cotangents), False, False, tuple(edges), allow_unreachable=True, accumulate_grad=False
    )


@contextlib.contextmanager
def own_parametrization_cache() -> Iterator[None]:
    """`parametrize.cached` goes by the id of a module, which a later copy may have too."""
    outer, parametrize._cache = parametrize._cache, {}
    try:
        yield
    finally:
        parametrize._cache = outer


def buffer_setter() -> str:
    """Which method of `Module` is assigning to `_buffers`: "_apply", "register_buffer", "__setattr__" or another."""
    if torch.compiler.is_compiling():
        return "__setattr__"
    frame = sys._getframe(2)
    outer = frame.f_back.f_code.co_name if frame.f_back else ""
    return "__setattr__" if outer == "__setattr__" else frame.f_code.co_name


def default_device_setting() -> torch.device | None:
    """What `torch.set_default_device` was last given. `torch.get_default_device` would initialise CUDA."""
    context = getattr(torch._GLOBAL_DEVICE_CONTEXT, "device_context", None)
    return None if context is None else context.device


def print_options() -> dict[str, Any]:
    return dict(vars(torch._tensor_str.PRINT_OPTS))


@contextlib.contextmanager
def pending_cuda_seed_restored() -> Iterator[None]:
    """Until CUDA is initialised, its generators are only a seed that waits. Leave them as that seed would."""
    tracker = torch.cuda._lazy_seed_tracker
    pending = dict(vars(tracker))
    states = [call for call in torch.cuda._queued_calls if "set_rng_state" in getattr(call[0], "__qualname__", "")]
    try:
        yield
    finally:
        vars(tracker).update(pending)
        if torch.cuda.is_initialized():
            with contextlib.suppress(RuntimeError):  # the context may be lost
                torch.cuda.seed_all()  # as a process that was given no seed starts
                for call, _ in (*states, *filter(None, tracker.get_calls())):
                    call()


def scatter_with(cut: Callable[[torch.Tensor], Any], args: Any, kwargs: Any, replicas: int) -> Any:
    """DataParallel's `scatter_kwargs`, with `cut` in place of the copy of each tensor's chunks to the GPUs."""
    stand_in = SimpleNamespace(apply=lambda gpus, sizes, dim, tensor: cut(tensor))
    scatter = _with_globals(scatter_gather.scatter, Scatter=stand_in)
    return _with_globals(scatter_gather.scatter_kwargs, scatter=scatter)(args, kwargs, range(replicas))


def gather_with(join: Callable[[Sequence[torch.Tensor]], torch.Tensor], outputs: Any) -> Any:
    """DataParallel's `gather`, with `join` in place of the copy of each tensor's parts to one GPU."""
    stand_in = SimpleNamespace(apply=lambda device, dim, *parts: join(parts))
    return _with_globals(scatter_gather.gather, Gather=stand_in)(outputs, None)


def _with_globals(function: Any, **names: Any) -> Any:
    return FunctionType(function.__code__, {**function.__globals__, **names}, None, function.__defaults__)


def is_foreign_operator(function: Any) -> bool:
    """Whether this is an operator that another library registered with torch."""
    packet = getattr(function, "_overloadpacket", function)
    if not isinstance(packet, torch._ops.OpOverloadPacket):
        return False
    return packet._qualified_op_name.split("::")[0] not in ("aten", "prims", "profiler")


def uncompiled(model: nn.Module) -> nn.Module:
    """The module inside the result of `torch.compile`, or `model` itself."""
    return model._modules.get("_orig_mod") or model if type(model).__name__ == "OptimizedModule" else model


@contextlib.contextmanager
def watching_functions(watcher: Callable[..., Any]) -> Iterator[None]:
    """Route this thread's calls of any `autograd.Function.forward` to `watcher(cls, forward, context, args, kwargs)`.

    `apply` is C code and libraries bind it to an alias at import, so it cannot be patched. But it looks `forward` up
    on the class at each call, and a property on the metaclass sees that. `context` is `(ctx,)` or empty.
    """
    meta: Any = torch.autograd.function.FunctionMeta

    def lookup(cls: Any) -> Any:
        forward = next(vars(base)["forward"] for base in cls.__mro__ if "forward" in vars(base))
        forward = forward.__get__(None, cls) if hasattr(forward, "__get__") else forward
        current = getattr(_local, "watcher", None)
        if current is None:
            return forward
        split = int(not torch.autograd.function._is_setup_context_defined(cls.setup_context))
        return functools.wraps(forward)(lambda *args, **kw: current(cls, forward, args[:split], args[split:], kw))

    def assign(cls: Any, forward: Any) -> None:
        del meta.forward
        try:
            cls.forward = forward
        finally:
            meta.forward = property(lookup, assign)

    with _lock:
        outermost, previous = "forward" not in vars(meta), getattr(_local, "watcher", None)
        try:
            _local.watcher = watcher
            if outermost:
                meta.forward = property(lookup, assign)
            yield
        finally:
            _local.watcher = previous
            if outermost:
                del meta.forward


@contextlib.contextmanager
def watching_script_functions(notice: Callable[[], None]) -> Iterator[None]:
    """Give notice of each call of a TorchScript function, in any thread. No mode and no profiler sees one."""
    cls: Any = torch._C.ScriptFunction

    def call(*args: Any, **kwargs: Any) -> Any:
        notice()
        return stock(*args, **kwargs)

    with _lock:
        own, stock = vars(cls)["__call__"], cls.__call__
        cls.__call__ = call
        try:
            yield
        finally:
            cls.__call__ = own


def backward_context(frame: FrameType) -> tuple[Any, type] | None:
    """The `ctx` and class of the Function whose backward this frame is about to call."""
    context = frame.f_locals.get("self")
    is_backward = isinstance(context, torch.autograd.function.BackwardCFunction)
    return (context, context._forward_cls) if is_backward else None  # type: ignore[union-attr]


class Fakes:
    """Tensors that have a shape and no data. Their sizes may depend on symbols, one for each axis."""

    def __init__(self, may_be_one: bool = False) -> None:
        """Unless a symbol `may_be_one`, it is taken to be at least 2 with no guard."""
        from torch._subclasses.fake_tensor import FakeTensor
        from torch.fx.experimental.symbolic_shapes import ShapeEnv

        self._env = ShapeEnv(duck_shape=False, specialize_zero_one=not may_be_one, should_record_events=False)
        self._mode = _fake_mode()(shape_env=self._env, allow_non_fake_inputs=True, allow_fallback_kernels=False)
        self._class = FakeTensor

    def axis(self, name: str, hint: int) -> torch.SymInt:
        from torch._dynamo.source import ConstantSource
        from torch.fx.experimental.symbolic_shapes import DimDynamic

        self._mode.cache_enabled = False  # an entry costs more than its call, and no later run has the same symbols
        source = ConstantSource(name)
        symbol = self._env.create_symbol(hint, source, DimDynamic.DYNAMIC)
        size: Any = self._env.create_symintnode(symbol, hint=hint, source=source)
        return size

    def guards(self) -> list[Any]:
        """The conditions on the symbols that the run has relied on, as sympy expressions."""
        asserted = [a.expr for group in self._env.deferred_runtime_asserts.values() for a in group]
        return [guard.expr for guard in self._env.guards] + asserted

    def empty(self, shape: Sequence[Any], dtype: torch.dtype, device: Any, strides: Any = None) -> torch.Tensor:
        with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction():
            if strides is None:
                meta = torch.empty(shape, dtype=dtype, device="meta")
            else:
                meta = torch.empty_strided(shape, strides, dtype=dtype, device="meta")
        return self._class(self._mode, meta, torch.device(device))

    def alias(self, fake: torch.Tensor) -> torch.Tensor:
        """Another tensor with the same shape, strides and type, made without any symbolic arithmetic."""
        with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction():
            return self._class(self._mode, _as_meta(fake), fake.fake_device)  # type: ignore[attr-defined]

    def like(self, tensor: torch.Tensor, device: Any) -> torch.Tensor:
        fake = self.empty(tensor.shape, tensor.dtype, device, tensor.stride())
        if isinstance(tensor, nn.Parameter):
            fake._is_param = True
        return fake

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        from torch._dispatch.python import enable_python_dispatcher

        log = logging.getLogger("torch._subclasses.fake_tensor")  # it logs each failure, which we expect and report
        silenced, log.disabled = log.disabled, True
        outer, _local.fake = faking(), True
        try:
            # Without the Python dispatcher, ops such as bilinear upsampling pin the batch size.
            with self._mode, enable_python_dispatcher():
                yield
        finally:
            log.disabled, _local.fake = silenced, outer


@functools.cache
def _fake_mode() -> Any:
    from torch._subclasses.fake_tensor import FakeTensorMode

    class Unprofiled(FakeTensorMode):
        """A run's profiler looks for the model's calls to compiled code. Here it would only slow torch and sympy."""

        def dispatch(self, func: Any, *args: Any, **kwargs: Any) -> Any:
            profiler = sys.getprofile()
            if not callable(profiler) or is_foreign_operator(func):
                return super().dispatch(func, *args, **kwargs)
            sys.setprofile(None)
            try:
                return super().dispatch(func, *args, **kwargs)
            finally:
                sys.setprofile(profiler)

    return Unprofiled


def _as_meta(fake: Any) -> torch.Tensor:
    from torch._subclasses.fake_tensor import in_kernel_invocation_manager

    with in_kernel_invocation_manager(fake.fake_mode):
        return torch.Tensor._make_subclass(torch.Tensor, fake)


def is_plain_fake(tensor: torch.Tensor) -> bool:
    """Whether this is a fake tensor whose value torch is not tracking as a constant."""
    return getattr(tensor, "constant", tensor) is None and tensor.layout == torch.strided


def faking() -> bool:
    """Whether fxguard is running this thread's model on fake tensors."""
    return getattr(_local, "fake", False)


def lacks_fake_form(error: BaseException) -> bool:
    from torch._subclasses.fake_tensor import UnsupportedOperatorException

    return isinstance(error, UnsupportedOperatorException)


def is_fake_limitation(error: BaseException) -> bool:
    """Whether the error says that fake tensors cannot do something, rather than that the model is wrong."""
    from torch._subclasses import fake_tensor as f
    from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

    kinds = (f.DataDependentOutputException, f.DynamicOutputShapeException, f.UnsupportedOperatorException)
    own = (*kinds, f.UnsupportedFakeTensorException, GuardOnDataDependentSymNode)
    return isinstance(error, own) or any(word in str(error) for word in ("FakeTensor", "SymInt", "symbolic sizes"))


def fake_limitation(reason: str) -> Exception:
    """An error that `is_fake_limitation` takes for one."""
    from torch._subclasses.fake_tensor import UnsupportedFakeTensorException

    return UnsupportedFakeTensorException(reason)


def lone_group(rank: int, size: int) -> Any:
    """A process group that talks to no other process. What it gathers is copies of its own part."""
    return torch._C._distributed_c10d.FakeProcessGroup._create_internal(rank, size)


def is_sharded(model: nn.Module) -> bool:
    """By FSDP, tensor parallelism or DeepSpeed."""
    is_wrapped = any(
        cls.__module__.startswith("torch.distributed.fsdp") for m in model.modules() for cls in type(m).__mro__
    )
    marks = ("ds_id", "_fsdp_flattened", "_is_flat_param", "_local_tensor")
    return is_wrapped or any(hasattr(weight, mark) for weight in model.parameters() for mark in marks)


def expression(size: torch.SymInt | torch.SymFloat) -> tuple[Any, Any]:
    """A symbolic size as a sympy expression, and its value in this run."""
    return size.node._expr, size.node.hint


def axis_names(size: torch.SymInt | torch.SymFloat) -> dict[Any, str]:
    """For each symbol that `Fakes.axis` has made in the run that this size is from, the name that it was given."""
    env: Any = size.node.shape_env
    return {symbol: sources[0].source_name for symbol, sources in env.var_to_sources.items() if sources}


fx_assert = torch._assert


def graph_of(module: nn.Module) -> torch.fx.Graph:
    """A GraphModule's graph, even if its class has given the name `graph` to something else."""
    return vars(module)[GRAPH]


def code_of(module: nn.Module) -> str:
    return vars(module)[CODE]


def regenerate_code(module: nn.Module) -> Any:
    """The part of `GraphModule.recompile` that leaves the class alone. Lines of the forward are mapped to no nodes."""
    code = graph_of(module).python_code("self")
    vars(module).update({CODE: code.src, "_lineno_map": {}})
    return code


def is_read_as_fx_graph() -> bool:
    """For a getter of `graph`: whether its caller takes the attribute for a GraphModule's."""
    if torch.compiler.is_dynamo_compiling():
        return False
    frame = sys._getframe(2)
    home = frame.f_globals.get("__name__") or ""
    readers = ("torch.export.", "torch._export.", "torch._dynamo.output_graph")
    return frame.f_code is torch.fx.Interpreter.__init__.__code__ or home.startswith(readers)


def keywords_of_export() -> list[str] | None:
    """For a getter of `graph`: the names of the keyword inputs, if `torch.export` is about to interpret the graph."""
    frame = sys._getframe(1)
    while frame.f_back is not None and (frame.f_globals.get("__name__") or "").startswith("fxguard.emit."):
        frame = frame.f_back
    if frame.f_code is not torch.fx.Interpreter.__init__.__code__ or frame.f_back is None:
        return None
    is_export = frame.f_back.f_globals.get("__name__") == "torch.export._trace" and "kwargs" in frame.f_back.f_locals
    return list(frame.f_back.f_locals["kwargs"]) if is_export else None


def compile_forward(source: str, namespace: dict[str, Any]) -> Callable[..., Any]:
    return torch.fx.graph_module._forward_from_src(source, namespace)


def graph_module_state() -> dict[str, Any]:
    """The attributes that a GraphModule has and a plain module lacks."""
    plain = vars(nn.Module())
    return {k: v for k, v in vars(torch.fx.GraphModule(nn.Module(), torch.fx.Graph())).items() if k not in plain}


@contextlib.contextmanager
def outside_tracing() -> Iterator[None]:
    """Make real, ordinary tensors, even while a graph is being compiled or in inference mode."""
    with torch.utils._python_dispatch._disable_current_modes(), torch.inference_mode(False):
        yield


def outside_transforms() -> Any:
    """A context that allows a write to a tensor which `torch.func.grad` or `vmap` was not given."""
    return contextlib.nullcontext() if torch.compiler.is_compiling() else torch._C._DisableFuncTorch()


def is_weight_input(node: torch.fx.Node) -> bool:
    """Whether this placeholder of Dynamo's is a parameter or a buffer."""
    return "_parameters_" in node.name or "_buffers_" in node.name


def module_of(node: torch.fx.Node) -> tuple[str, Any]:
    """The path and class of the module in which a node of Dynamo's was made."""
    source, cls = [("", None), *(node.meta.get("nn_module_stack") or {}).values()][-1]
    return ".".join(re.findall(r"\w+", re.sub(r"L\['\w+'\]|\._modules|getattr", "", source))), cls


def editable_copy(module: torch.fx.GraphModule) -> torch.fx.GraphModule:
    """Dynamo reads its graph's inputs again after the backend returns, so a backend must not add to them."""
    result = torch.fx.GraphModule(module, copy.deepcopy(module.graph))
    for old, new in zip(module.graph.nodes, result.graph.nodes, strict=True):
        if hasattr(old, "_dynamo_source"):
            new._dynamo_source = old._dynamo_source
    vars(result).update({key: value for key, value in vars(module).items() if key not in vars(result) or key == "meta"})
    return result


def extra_input(graph: torch.fx.Graph, name: str) -> torch.fx.Node:
    """A placeholder for a graph of Dynamo's, which stands for nothing in the user's code."""
    node = graph.placeholder(name)
    node._dynamo_source = None
    return node


def compile_with(
    backend: Any, module: torch.fx.GraphModule, inputs: list[Any], mode: Any, options: dict[str, Any]
) -> Any:
    """Hand a graph to another backend, with `mode` and `options` meaning what they do in `torch.compile`."""
    if backend == "inductor":
        return torch._TorchCompileInductorWrapper(mode, options, None)(module, inputs)
    return torch._TorchCompileWrapper(backend, mode, options, None)(module, inputs)


def intercept_in_dynamo(functions: Sequence[Any], backend: Any, choose: Callable[[Any], dict[Any, Any]]) -> None:
    """While Dynamo traces for `backend`, have it emit `choose(options)[function]` in place of each of `functions`."""
    try:
        from torch._dynamo.utils import proxy_args_kwargs
        from torch._dynamo.variables.builder import wrap_fx_proxy
        from torch._dynamo.variables.torch import TorchInGraphFunctionVariable

        handlers = TorchInGraphFunctionVariable._get_handlers()
        if handlers is not TorchInGraphFunctionVariable._get_handlers():
            raise TypeError("its table of handlers is not kept")
    except (ImportError, AttributeError, TypeError) as error:
        raise RuntimeError(
            f"the fxguard backend does not know the Dynamo of torch {torch.__version__} ({error}): use "
            "fxguard.compile(model, example), which does not depend on it"
        ) from error

    def handler_for(function: Any, previous: Any) -> Callable[..., Any]:
        def handle(variable: Any, tx: Any, *args: Any, **kwargs: Any) -> Any:
            options = _options_for(backend, tx.output.compiler_fn)
            stand_in = None if options is None else choose(options).get(function)
            if stand_in is None:
                return previous(variable, tx, *args, **kwargs) if previous else None
            return wrap_fx_proxy(
                tx, tx.output.create_proxy("call_function", stand_in, *proxy_args_kwargs(args, kwargs))
            )

        return handle

    for function in functions:
        handlers[function] = handler_for(function, handlers.get(function))


def reach_inside_ddp(backend: Any) -> None:
    """While Dynamo runs for `backend`, have it compile a stock module, such as a `Sequential`, that DDP wraps.

    Dynamo starts no graph in torch's own code. `torch.compile` gives a stock module a frame that it can start in,
    but not one inside DistributedDataParallel, which then runs eagerly.
    """
    from torch._dynamo import eval_frame, external_utils

    ddp: Any = nn.parallel.DistributedDataParallel
    run_stock = ddp._run_ddp_forward

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def needs_frame(callback: Any, wrapper: Any) -> bool:
        forward = inspect.getattr_static(type(wrapper.module), "forward")
        is_stock = isinstance(forward, FunctionType) and forward.__module__.startswith("torch.nn.")
        return is_stock and not wrapper._use_python_reducer and _options_for(backend, callback) is not None

    def run(wrapper: Any, *args: Any, **kwargs: Any) -> Any:
        callback = None if torch.compiler.is_compiling() else torch._C._dynamo.eval_frame.get_eval_frame_callback()
        if not callback or not needs_frame(callback, wrapper):
            return run_stock(wrapper, *args, **kwargs)
        with wrapper._inside_ddp_forward():
            return external_utils.wrap_inline(wrapper.module)(*args, **kwargs)

    eval_frame.skip_code(run.__code__)
    ddp._run_ddp_forward = run


def _options_for(backend: Any, compiler: Any) -> dict[str, Any] | None:
    """The options of `backend`, if `compiler` is it under Dynamo's layers of wrappers."""
    options: dict[str, Any] = {}
    for _ in range(10):
        if compiler is backend:
            return options
        owner = getattr(compiler, "__self__", compiler)  # DDPOptimizer hands over a bound method
        options = getattr(owner, "__dict__", {}).get("kwargs", {}).get("options", options)
        inner = (
            getattr(owner, name, None) for name in ("_torchdynamo_orig_backend", "backend_compile_fn", "compiler_fn")
        )
        compiler = next(filter(None, inner), None)
    return None


def global_module_hooks() -> list[Any]:
    """Those that run for every module."""
    tables = [table for name, table in vars(torch.nn.modules.module).items() if name.startswith("_global_")]
    return [hook for table in tables if isinstance(table, dict) for hook in table.values()]


def has_backward_hooks(module: nn.Module) -> bool:
    return bool(module._backward_hooks or module._backward_pre_hooks)
