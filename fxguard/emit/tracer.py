"""Trace one module's forward into a graph, only where the graph is certain to do what the Python does.

`symbolic_trace` freezes whatever it can evaluate: `self.training`, attributes, globals, `x is None`. Here the forward
runs on stand-ins, so that each of those is read at run time, or is an assumption that each call tests, or is refused.
No code of the model's runs, apart from the forward and the methods of its own that it calls.
"""

from __future__ import annotations

import builtins
import functools
import inspect
import operator
import sys
import traceback
from collections.abc import Callable, Mapping, Sequence
from types import CellType, CodeType, FrameType, FunctionType, ModuleType
from typing import Any

import torch
from torch import fx, nn

from ..core import private
from ..core.location import Location
from ..errors import describe
from ..repair import Site
from .calls import nested_code
from .hooks import NodeTarget, cell_values, copy_function
from .names import FORWARD, SELF, original_class
from .nodes import ByReference
from .patch import RepairedMethod
from .scan import SINGLETONS, Chain, Untraceable, scan
from .sites import Frame, steps_of
from .stand_ins import LITERALS, UNKNOWN, Global, Module, StandIn, Super, Value, is_literal
from .traced import Arguments, Traced

_MOST_NODES = 20_000  # a loop that unrolls past this is better left a loop
# These only arrange or count their arguments, so they can run on stand-ins.
_ARRANGING = (enumerate, zip, reversed, len, range, list, tuple, slice, sum, getattr, float, int, min, max)
_FRAME_READERS = (super, locals, globals, vars, eval, exec, dir)


def trace(module: nn.Module, arguments: Arguments) -> Traced:
    """The module's graph, with its children as leaves. A parameter that is not in `arguments` has its default.

    Raises Untraceable.
    """
    tracer = Tracer(module)
    try:
        return tracer.run(arguments)
    except Exception as error:  # anything at all: the Python forward is always right
        refusal = error if isinstance(error, Untraceable) else Untraceable(f"raises {describe(error)} when traced")
        for frame, line in reversed(list(traceback.walk_tb(error.__traceback__))):
            if id(frame.f_code) in tracer.codes and not refusal.file:
                refusal.file, refusal.line = frame.f_code.co_filename, line
        raise refusal from None


class Tracer:
    def __init__(self, module: nn.Module) -> None:
        self.module, self.cls = module, original_class(module)
        self.traced = Traced(fx.Graph())
        self.graph, self.assumptions = self.traced.graph, self.traced.assumptions
        self.root = Module(self, module, ("self",))
        self.codes: dict[int, str | None] = {}  # what runs on stand-ins, with its name if it is a method of the class
        self.tested: dict[Chain, set[Any]] = {}  # the attributes that `is` is used on
        self.touched: set[Chain] = set()  # what has been handed to code that may have changed it
        self.rebound: set[fx.Node] = set()  # fx writes `a += b` back into a's variable, which a number must not be
        self.pure: list[fx.Node] = []  # to be dropped if only an assumption needed them
        self.kept: list[tuple[Any, list[Any]]] = []  # lists and dicts that a callee may hold on to, with their items
        self.placeholders: dict[str, fx.Node] = {}

    def run(self, arguments: Arguments) -> Traced:
        forward = self.traced.function = self._forward()
        args, kwargs = self._inputs(forward, arguments)
        self.graph.output(self.argument(self.inline(forward, "forward", *args, **kwargs)))
        if any(list(map(id, _items(container))) != list(map(id, items)) for container, items in self.kept):
            raise Untraceable("changes a list or dict after it has stored it")
        for node in reversed(self.pure):
            if not node.users:
                self._erase(node)
        return self.traced

    def _forward(self) -> FunctionType:
        state = vars(self.module)
        own, forward = state.get(FORWARD, state.get("forward")), inspect.getattr_static(self.cls, "forward")
        if own is not None and (not isinstance(own, RepairedMethod) or own.own):
            raise Untraceable("is assigned to the instance")
        if not isinstance(forward, FunctionType) or forward is nn.Module.forward:
            raise Untraceable("is not a plain method")
        return forward

    def _inputs(self, forward: FunctionType, arguments: Arguments) -> tuple[list[Value], dict[str, Value]]:
        args, kwargs = [], {}
        default: tuple[Any, ...] = ()
        for name, parameter in list(inspect.signature(forward, follow_wrapped=False).parameters.items())[1:]:
            if parameter.kind is parameter.VAR_KEYWORD and name not in arguments:
                self.assumptions.about_arguments[f"not {name}"] = None
                continue
            if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
                raise Untraceable(f"takes `{parameter}`")
            has_default = parameter.default is not parameter.empty
            if has_default and not is_literal(parameter.default):
                raise Untraceable(f"has a default for `{name}` that fx cannot write")
            # In fx's code no parameter is keyword-only, so each after the first with a default needs one.
            default = (parameter.default,) if has_default else (None,) if default else ()
            node = self.placeholders[name] = self.graph.create_node("placeholder", name, default)
            held = arguments.get(name, parameter.default)
            value = Value(self, node, held if _is_singleton(held) else ..., (name,))
            if parameter.kind is parameter.KEYWORD_ONLY:
                kwargs[name] = value
            else:
                args.append(value)
        return args, kwargs

    # Running the module's own code.

    def own_method(self, name: str) -> Callable[..., Any] | None:
        """A method of the model's class, ready to be traced through."""
        function, own = inspect.getattr_static(self.cls, name, None), vars(self.module).get(name)
        if not isinstance(function, FunctionType) or hasattr(nn.Module, name):
            return None
        if own is None:
            self.assume(("self",), f"{name!r} not in {{}}.__dict__")
        elif isinstance(own, RepairedMethod) and not own.own:
            self.assume(("self", name), "{} is", self.assumptions.name_for(own))
        else:
            return None
        return functools.partial(self.inline, function, name)

    def inline(self, function: FunctionType, method: str | None, /, *args: Any, **kwargs: Any) -> Any:
        """Run a function of the class, or of a base, on stand-ins."""
        if hasattr(function, "__wrapped__"):
            raise Untraceable(f"has a decorator on `{function.__name__}`")
        if frames := self._frames():
            self.traced.inlined.update([self._site(frames), Site("", method)])
        found, code = scan(function.__code__), function.__code__
        self.codes.update({id(inner): None for inner in nested_code(code)})
        self.codes[id(code)] = method
        bound = inspect.signature(function).bind(self.root, *args, **kwargs)
        for chain, constants in found.tested.items():
            if len(chain) > 1:
                self.tested.setdefault(("self", *chain[1:]), set()).update(constants)
            elif chain[0] in bound.arguments:
                bound.arguments[chain[0]] = self._settled(bound.arguments[chain[0]], constants)
        if not all(map(is_literal, (*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()))):
            raise Untraceable(f"calls `{function.__name__}`, which has a default that fx cannot write")
        return self._on_stand_ins(function, found.globals)(*bound.args, **bound.kwargs)

    def _on_stand_ins(self, function: FunctionType, names: set[str]) -> FunctionType:
        """A copy of the function whose globals and free variables are stand-ins."""
        name_for, scope = self.assumptions.name_for, {**vars(builtins), **function.__globals__}
        namespace: dict[str, Any] = {"__name__": function.__globals__.get("__name__")}  # a site names it
        for name in sorted(names & scope.keys()):
            source = (lambda: f"{name_for(function.__globals__)}[{name!r}]") if name in function.__globals__ else None
            namespace[name] = self.outside(scope[name], name, source)
        cells = []
        variables = zip(function.__code__.co_freevars, function.__closure__ or (), cell_values(function), strict=True)
        for name, cell, value in variables:
            cells.append(CellType(self.outside(value, name, lambda: f"{name_for(cell)}.cell_contents")))
            if name == "__class__" and scope["super"] is super:
                namespace["super"] = functools.partial(self._super, value)
        return copy_function(function, function.__code__, cells, namespace)

    def _super(self, cls: type, *args: Any) -> Super:
        if args and (len(args) != 2 or not isinstance(args[0], Global) or args[1] is not self.root):
            raise Untraceable("calls `super` on another object")
        bases = self.cls.__mro__
        return Super(self, bases[bases.index(args[0].fxg_value if args else cls) + 1 :])

    def outside(self, value: Any, name: str, source: Callable[[], str] | None) -> Any:
        """A stand-in for what is not the module's. `source` spells where to look it up again, if it could change."""
        if is_literal(value):
            if source is not None:
                self.assumptions.about_module[f"{source()} is {self.assumptions.name_for(value)}"] = None
            return value
        if isinstance(value, ModuleType) or (callable(value) and not isinstance(value, nn.Module)):
            return Global(self, value, name)
        return StandIn(self, f"the global `{name}`")

    # Assumptions.

    def assume(self, chain: Chain, condition: str, operand: str = "") -> None:
        """`condition` has `{}` for what the chain leads to, and is followed by `operand`."""
        text = f"{condition.format(_spell(chain))} {operand}".rstrip()
        conditions = self.assumptions.about_module if chain[0] == "self" else self.assumptions.about_arguments
        conditions[text] = None

    def assume_equal(self, chain: Chain, value: Any) -> None:
        if _is_singleton(value):
            self._assume_identity(chain, operator.is_, value)
        else:
            self._require_untouched(chain)
            self.assume(chain, "{} ==", self.assumptions.name_for(list(value) if type(value) is list else value))

    def _assume_identity(self, chain: Chain, test: Any, constant: Any) -> None:
        self._require_untouched(chain)
        known = len(self.assumptions.about_arguments)
        words = "is" if test is operator.is_ else "is not"
        self.assume(chain, f"{{}} {words}", repr(constant))
        if len(self.assumptions.about_arguments) > known:  # for a tool that runs the graph and not the module
            holds = self.node("call_function", test, (self.placeholders[chain[0]], constant))
            self.node("call_function", private.fx_assert, (holds, f"this graph is for `{chain[0]} {words} {constant}`"))

    def _require_untouched(self, chain: Chain) -> None:
        """An assumption is tested before the forward starts."""
        if any(chain[:length] in self.touched for length in range(1, len(chain) + 1)):
            raise Untraceable(f"depends on `{'.'.join(chain)}`, which an earlier call may have changed")

    def attribute(self, stand_in: Value | Module) -> Any:
        constants = self.tested.get(stand_in.fxg_chain)
        return self._settled(stand_in, constants) if constants else stand_in

    def _settled(self, value: Any, constants: set[Any]) -> Any:
        """What gives the same answer under `is` as the real value will."""
        if isinstance(value, Value) and _is_singleton(value.fxg_held):
            return value.fxg_pinned()
        if isinstance(value, (Value, Module)):
            if value.fxg_held is UNKNOWN or not value.fxg_chain:
                value.fxg_refuse()
            for constant in sorted(constants, key=repr):
                self._assume_identity(value.fxg_chain, operator.is_not, constant)
        return value

    # Nodes.

    def call(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        values = [arg for arg in (*args, *kwargs.values()) if isinstance(arg, Value)]
        has_default = function is getattr and len(args) > 2  # it would never show: a stand-in has every attribute
        is_arranging = any(function is other for other in _ARRANGING) and not has_default
        if is_arranging and all(value.fxg_is_known for value in values):
            return function(*(arg.fxg_pinned() if isinstance(arg, Value) else arg for arg in args), **kwargs)
        if any(function is other for other in _FRAME_READERS):
            raise Untraceable(f"calls `{function.__name__}`")
        if args and args[0] is self.root and _is_method_of(self.cls, function):  # as in `Base.forward(self, x)`
            return self.inline(function, None, *args[1:], **kwargs)
        home, name = getattr(function, "__module__", None) or "", getattr(function, "__name__", "")
        is_torchs = home.partition(".")[0] in ("torch", "builtins", "math", "_operator")
        if not is_torchs and not isinstance(function, NodeTarget):
            _refuse_containers(args, kwargs)
        has_its_name = any(getattr(owner, name, None) is function for owner in (sys.modules.get(home), torch))
        target = function if has_its_name or isinstance(function, (NodeTarget, ByReference)) else ByReference(function)
        return Value(self, self.node("call_function", target, args, kwargs))

    def call_module(self, module: Module, args: Sequence[Any], kwargs: dict[str, Any]) -> Value:
        if module is self.root:
            raise Untraceable("calls itself")
        _refuse_containers(args, kwargs)
        self.touched.add(module.fxg_chain)
        return Value(self, self.node("call_module", module.fxg_path, args, kwargs))

    def call_method(self, module: Module, name: str, /, *args: Any, **kwargs: Any) -> Value:
        _refuse_containers(args, kwargs)
        return Value(self, self.node("call_method", name, (module, *args), kwargs))

    def call_value(self, callee: Value, args: Sequence[Any], kwargs: dict[str, Any]) -> Value:
        node = callee.fxg_node
        if node.target is not getattr or node.users or node in self.rebound:
            _refuse_containers(args, kwargs)
            return Value(self, self.node("call_method", "__call__", (callee, *args), kwargs))
        receiver, name = node.args
        if not hasattr(torch.Tensor, str(name)):
            _refuse_containers(args, kwargs)
        self._erase(node)
        self.touched.add(callee.fxg_chain[:-1] if callee.fxg_chain[:1] == ("self",) else ())
        return Value(self, self.node("call_method", name, (receiver, *args), kwargs))

    def node(
        self,
        op: str,
        target: Any,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
        *,
        is_pure: bool = False,
        touches: bool = True,
    ) -> fx.Node:
        if len(self.graph.nodes) > _MOST_NODES:
            raise Untraceable(f"makes more than {_MOST_NODES:,} calls")
        if target is operator.setitem and type(args[-1]) in (list, dict):
            self.kept.append((args[-1], _items(args[-1])))
        converted = self.argument(tuple(args), touches), self.argument(dict(kwargs or {}), touches)
        # A child may be called `self`, as in BERT's attention, and its node must not take over that name.
        node = self.graph.create_node(op, target, *converted, name="self_" if target == "self" else None)
        if is_pure:
            self.pure.append(node)
        if frames := self._frames():
            self._place(node, frames)
        return node

    def argument(self, value: Any, touches: bool = True) -> Any:
        """The value as a node's argument. `touches` says that the node may change it."""
        is_attribute = isinstance(value, (Value, Module)) and value.fxg_chain[:1] == ("self",)
        if touches and is_attribute and not is_literal(value.fxg_held) and not isinstance(value.fxg_held, torch.Tensor):
            self.touched.add(value.fxg_chain)
        if isinstance(value, Value):
            if value.fxg_node in self.rebound:
                raise Untraceable("reads a variable again after `+=` or the like on another name for it")
            return value.fxg_node
        if isinstance(value, Module):
            return self.graph.create_node("get_attr", value.fxg_path or SELF, name="module")
        if isinstance(value, StandIn):
            raise Untraceable(f"passes on {value.fxg_what}")
        if type(value) in (tuple, list):
            return type(value)(self.argument(item, touches) for item in value)
        if type(value) is dict and all(map(is_literal, value)):
            return {key: self.argument(item, touches) for key, item in value.items()}
        if isinstance(value, slice):
            return slice(*(self.argument(part, touches) for part in (value.start, value.stop, value.step)))
        if not isinstance(value, fx.Node) and type(value) not in LITERALS:
            raise Untraceable(f"passes on a {type(value).__name__}")
        return value

    def _erase(self, node: fx.Node) -> None:
        if node not in self.rebound:
            self.rebound.add(node)
            self.graph.erase_node(node)
            for nodes in self.traced.nodes.values():
                nodes[:] = [other for other in nodes if other is not node]

    # Where each node comes from.

    def _frames(self) -> list[Frame]:
        """Those that run on stand-ins, innermost first."""
        frames = []
        frame: FrameType | None = sys._getframe(1)
        while frame is not None and frame.f_code is not Tracer.run.__code__:
            if id(frame.f_code) in self.codes:
                frames.append((frame, frame.f_lasti, frame.f_lineno))
            frame = frame.f_back
        return frames

    def _site(self, frames: Sequence[Frame]) -> Site:
        """The site that a run of the model gives this call: it starts at the innermost method."""
        methods = [self.codes[id(frame.f_code)] for frame, _, _ in frames]
        depth = next(i for i, method in enumerate(methods) if method)
        return Site("", methods[depth], steps_of(frames[: depth + 1][::-1]))

    def _place(self, node: fx.Node, frames: Sequence[Frame]) -> None:
        self.traced.nodes.setdefault(self._site(frames), []).append(node)
        file = frames[-1][0].f_code.co_filename
        self.traced.lines[node.name] = next(line for frame, _, line in frames if frame.f_code.co_filename == file)
        node.stack_trace = "".join(_frame_text(frame.f_code, line) for frame, _, line in reversed(frames))


def _frame_text(code: CodeType, line: int) -> str:
    text = Location(code.co_filename, line).text().strip()
    return f'  File "{code.co_filename}", line {line}, in {code.co_name}\n    {text}\n'


def _is_singleton(value: Any) -> bool:
    return any(value is constant for constant in SINGLETONS)


def _is_method_of(cls: type, function: Any) -> bool:
    bases = [base for base in cls.__mro__ if base is not nn.Module]
    return isinstance(function, FunctionType) and any(vars(base).get(function.__name__) is function for base in bases)


def _refuse_containers(args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
    """A node is given a new list each time, so what the callee does to it would be lost."""
    if any(type(arg) in (list, dict) for arg in (*args, *kwargs.values())):
        raise Untraceable("passes a list or dict of its own to code that may change it")


def _items(container: Any) -> list[Any]:
    return list(container.values() if type(container) is dict else container)


def _spell(chain: Chain) -> str:
    text = chain[0]
    for name in chain[1:]:
        text = f"{text}.{name}" if name.isidentifier() else f"getattr({text}, {name!r})"
    return text
