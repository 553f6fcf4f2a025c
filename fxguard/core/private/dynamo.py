"""What the compile backend needs of Dynamo: its graphs' notes, its table of handlers, and its other backends."""

from __future__ import annotations

import contextlib
import copy
import inspect
import re
from collections.abc import Callable, Iterator, Sequence
from types import FunctionType
from typing import Any

import torch
from torch import fx, nn

from .features import Feature

#: The attributes under which Dynamo's wrappers of a backend keep what they wrap.
_WRAPPED = ("_torchdynamo_orig_backend", "_torchdynamo_orig_callable", "backend_compile_fn", "compiler_fn")
_MOST_WRAPPERS = 10
_CHECKPOINTS = ("tag_activation_checkpoint", "wrap_activation_checkpoint")

LEAVING_TRACING = Feature(
    'the backend cannot count the single values of a BatchNorm, so batch-norm.gradient "auto" acts as "pass"',
    no_modes="torch.utils._python_dispatch:_disable_current_modes",
)
HANDING_ON = Feature(
    "the backend cannot hand its graphs to another, so they are repaired and run eagerly: use fxguard.compile",
    lambda: callable(_next_backend("eager", None, {})),
    Inductor="torch:_TorchCompileInductorWrapper",
    Other="torch:_TorchCompileWrapper",
)
INTERCEPTING: Feature = Feature(
    "the backend cannot repair BatchNorm or GroupNorm at one value per channel: use fxguard.compile",
    lambda: INTERCEPTING.names.handlers() is INTERCEPTING.names.handlers(),  # it must be kept, and not made anew
    handlers="torch._dynamo.variables.torch:TorchInGraphFunctionVariable._get_handlers",
    as_proxies="torch._dynamo.utils:proxy_args_kwargs",
    wrap="torch._dynamo.variables.builder:wrap_fx_proxy",
)
REACHING_INSIDE_DDP = Feature(
    "the backend is not given one of torch's own modules, such as a Sequential, that DistributedDataParallel wraps",
    run="torch.nn.parallel:DistributedDataParallel._run_ddp_forward",
    inside="torch.nn.parallel:DistributedDataParallel._inside_ddp_forward",
    callback="torch._C._dynamo.eval_frame:get_eval_frame_callback",
    in_a_frame="torch._dynamo.external_utils:wrap_inline",
    skip="torch._dynamo.eval_frame:skip_code",
)
BACKEND_FEATURES = (LEAVING_TRACING, HANDING_ON, INTERCEPTING, REACHING_INSIDE_DDP)


@contextlib.contextmanager
def outside_tracing() -> Iterator[None]:
    """Make real, ordinary tensors, even while a graph is being compiled or in inference mode."""
    with LEAVING_TRACING.names.no_modes(), torch.inference_mode(False):
        yield


def is_weight_input(node: fx.Node) -> bool:
    """Whether this placeholder of Dynamo's is a parameter or a buffer."""
    return "_parameters_" in node.name or "_buffers_" in node.name


def example_value(node: fx.Node) -> Any:
    """What a node of Dynamo's gave while it was traced, with fake tensors for real ones."""
    return node.meta.get("example_value")


def module_of(node: fx.Node) -> tuple[str, Any]:
    """The path and class of the module in which a node of Dynamo's was made."""
    source, cls = [("", None), *(node.meta.get("nn_module_stack") or {}).values()][-1]
    return ".".join(re.findall(r"\w+", re.sub(r"L\['\w+'\]|\._modules|getattr", "", source))), cls


def editable_copy(module: fx.GraphModule) -> fx.GraphModule:
    """Dynamo reads its graph's inputs again after the backend returns, so a backend must not add to them."""
    result = fx.GraphModule(module, copy.deepcopy(module.graph))
    for old, new in zip(module.graph.nodes, result.graph.nodes, strict=True):
        if hasattr(old, "_dynamo_source"):
            new._dynamo_source = old._dynamo_source
    vars(result).update({key: value for key, value in vars(module).items() if key not in vars(result) or key == "meta"})
    return result


def checkpointed_subgraph(node: fx.Node) -> str:
    """The name of the subgraph if this node of Dynamo's is an activation checkpoint. Its inputs follow in `args`."""
    subgraph: Any = node.args[0] if getattr(node.target, "__name__", "") in _CHECKPOINTS else None
    return str(subgraph.target) if isinstance(subgraph, fx.Node) and len(subgraph.users) == 1 else ""


def extra_input(graph: fx.Graph, name: str) -> fx.Node:
    """A placeholder for a graph of Dynamo's, which stands for nothing in the user's code."""
    node = graph.placeholder(name)
    node._dynamo_source = None
    return node


def compile_with(backend: Any, module: fx.GraphModule, inputs: list[Any], mode: Any, options: dict[str, Any]) -> Any:
    """Hand a graph to another backend, with `mode` and `options` meaning what they do in `torch.compile`."""
    if not HANDING_ON.works:
        return module.forward
    return _next_backend(backend, mode, options)(module, inputs)


def _next_backend(backend: Any, mode: Any, options: dict[str, Any]) -> Any:
    if backend == "inductor":
        return HANDING_ON.names.Inductor(mode, options, None)
    return HANDING_ON.names.Other(backend, mode, options, None)


def intercept_in_dynamo(functions: Sequence[Any], backend: Any, choose: Callable[[Any], dict[Any, Any]]) -> None:
    """While Dynamo traces for `backend`, have it emit `choose(options)[function]` in place of each of `functions`."""
    if not INTERCEPTING.works:
        return
    dynamo = INTERCEPTING.names

    def handler_for(function: Any, previous: Any) -> Callable[..., Any]:
        def handle(variable: Any, tx: Any, *args: Any, **kwargs: Any) -> Any:
            # Every backend's calls come through here, so this must not raise on a Dynamo that has changed.
            options = _options_for(backend, getattr(getattr(tx, "output", None), "compiler_fn", None))
            stand_in = None if options is None else choose(options).get(function)
            if stand_in is None:
                return previous(variable, tx, *args, **kwargs) if previous else None
            return dynamo.wrap(tx, tx.output.create_proxy("call_function", stand_in, *dynamo.as_proxies(args, kwargs)))

        return handle

    handlers = dynamo.handlers()
    for function in functions:
        handlers[function] = handler_for(function, handlers.get(function))


def reach_inside_ddp(backend: Any) -> None:
    """While Dynamo runs for `backend`, have it compile a stock module, such as a `Sequential`, that DDP wraps.

    Dynamo starts no graph in torch's own code. `torch.compile` gives a stock module a frame that it can start in,
    but not one inside DistributedDataParallel, which then runs eagerly.
    """
    if not REACHING_INSIDE_DDP.works:
        return
    names = REACHING_INSIDE_DDP.names
    run_stock, current_callback, in_a_frame = names.run, names.callback, names.in_a_frame

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def needs_frame(callback: Any, wrapper: Any) -> bool:
        forward = inspect.getattr_static(type(wrapper.module), "forward")
        is_stock = isinstance(forward, FunctionType) and forward.__module__.startswith("torch.nn.")
        is_traced_whole = getattr(wrapper, "_use_python_reducer", False)
        return is_stock and not is_traced_whole and _options_for(backend, callback) is not None

    def run(wrapper: Any, *args: Any, **kwargs: Any) -> Any:
        callback = None if torch.compiler.is_compiling() else current_callback()
        if not callback or not needs_frame(callback, wrapper):
            return run_stock(wrapper, *args, **kwargs)
        with wrapper._inside_ddp_forward():
            return in_a_frame(wrapper.module)(*args, **kwargs)

    names.skip(run.__code__)
    nn.parallel.DistributedDataParallel._run_ddp_forward = run  # type: ignore[method-assign,assignment]


def _options_for(backend: Any, compiler: Any) -> dict[str, Any] | None:
    """The options of `backend`, if `compiler` is it under Dynamo's layers of wrappers."""
    options: dict[str, Any] = {}
    for _ in range(_MOST_WRAPPERS):
        if compiler is backend:
            return options
        owner = getattr(compiler, "__self__", compiler)  # DDPOptimizer hands over a bound method
        options = getattr(owner, "__dict__", {}).get("kwargs", {}).get("options", options)
        compiler = next(filter(None, (getattr(owner, name, None) for name in _WRAPPED)), None)
    return None
