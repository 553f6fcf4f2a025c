"""Where a GraphModule keeps its graph and its code, and who is asking for them."""

from __future__ import annotations

import itertools
import linecache
import sys
import warnings
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch
from torch import fx, nn

from .features import Feature
from .tools import exporting

GRAPH, CODE = "_graph", "_code"  # attributes of a GraphModule
_EXPORTER = "torch.export._trace"  # the module that interprets the graph of a GraphModule which is exported
_compiled_forwards = itertools.count()


def _graph_and_code_are_found() -> bool:
    module = fx.GraphModule(nn.Module(), fx.Graph())
    return vars(module)[GRAPH] is module.graph and vars(module)[CODE] == module.code


MAKING_GRAPHS = Feature(
    "fxguard cannot make a GraphModule, so the patched model keeps its class and has its repairs in Python",
    _graph_and_code_are_found,
    assertion="torch:_assert",
)


def fx_assert() -> Callable[[Any, str], None]:
    """The function that stands for an assertion in a graph."""
    return MAKING_GRAPHS.names.assertion


def graph_of(module: nn.Module) -> fx.Graph:
    """A GraphModule's graph, even if its class has given the name `graph` to something else."""
    return vars(fx.GraphModule)["graph"].fget(module)


def code_of(module: nn.Module) -> str:
    return vars(fx.GraphModule)["code"].fget(module)


def regenerate_code(module: nn.Module) -> Any:
    """The part of `GraphModule.recompile` that leaves the class alone. Lines of the forward are mapped to no nodes."""
    code = graph_of(module).python_code("self")
    vars(module).update({CODE: code.src, "_lineno_map": {}})
    return code


def compile_forward(source: str, namespace: dict[str, Any]) -> Callable[..., Any]:
    """The forward that fx's code defines. Its file is named as fx's own are, by which torch's tools know them."""
    file = f"<eval_with_key>.fxguard{next(_compiled_forwards)}"
    linecache.cache[file] = len(source), None, source.splitlines(keepends=True), file  # for tracebacks
    scope = dict(namespace)
    exec(compile(source, file, "exec", dont_inherit=True), scope)
    return scope.pop("forward")


def graph_module_state() -> dict[str, Any]:
    """The attributes that a GraphModule has and a plain module lacks."""
    plain = vars(nn.Module())
    return {k: v for k, v in vars(fx.GraphModule(nn.Module(), fx.Graph())).items() if k not in plain}


def is_read_as_fx_graph() -> bool:
    """For a getter of `graph`: whether its caller takes the attribute for a GraphModule's."""
    if torch.compiler.is_dynamo_compiling():
        return False
    frame = sys._getframe(2)
    readers = ("torch.export.", "torch._export.", "torch._dynamo.output_graph")
    return frame.f_code is fx.Interpreter.__init__.__code__ or _home(frame).startswith(readers)


def keywords_of_export() -> list[str] | None:
    """For a getter of `graph`: the names of the keyword inputs, if `torch.export` is about to interpret the graph."""
    frame = sys._getframe(1)
    while frame.f_back is not None and _home(frame).startswith("fxguard.emit."):
        frame = frame.f_back
    if frame.f_code is not fx.Interpreter.__init__.__code__ or frame.f_back is None:
        return None
    if _home(frame.f_back) == _EXPORTER and "kwargs" in frame.f_back.f_locals:
        return list(frame.f_back.f_locals["kwargs"])
    if exporting() and _home(frame.f_back).startswith("torch."):
        warnings.warn(
            f"fxguard does not know the exporter of torch {torch.__version__}, which will leave out the hooks of the "
            "patched model's root: export a model that was repaired with inplace=True",
            RuntimeWarning,
            stacklevel=2,
        )
    return None


def _home(frame: FrameType) -> str:
    return frame.f_globals.get("__name__") or ""
