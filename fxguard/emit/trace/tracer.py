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
from types import CellType, FunctionType, ModuleType
from typing import Any

import torch
from torch import fx, nn

from ...core import private
from ...errors import describe
from ..calls import redirect_identity_tests
from ..hooks import NodeTarget, cell_values, copy_function
from ..interpreter import why_untested
from ..names import FORWARD, SELF, original_class
from ..nodes import ByReference, unpack
from ..patch import RepairedMethod
from .aliases import refuse_shared
from .assumptions import Chain
from .origins import Origins
from .scan import Untraceable, scan
from .stand_ins import LITERALS, UNKNOWN, Global, Module, NodeValue, Super, Untraced, is_literal
from .traced import Arguments, Traced

_MOST_NODES = 20_000  # a loop that unrolls past this is better left a loop
# These only arrange or count their arguments, so they can run on stand-ins.
_ARRANGING = (enumerate, zip, reversed, len, range, list, tuple, slice, sum, getattr, float, int, min, max)
# These are false unless one of torch's tools is running the model.
_UNDER_A_TOOL = [*private.SCRIPT_QUESTIONS, torch.compiler.is_compiling]
if hasattr(torch.compiler, "is_exporting"):  # from torch 2.7
    _UNDER_A_TOOL.append(torch.compiler.is_exporting)
# These neither change nor keep their arguments.
_READING = (isinstance, len, getattr, hasattr, sum, min, max, abs, int, float, bool, any, all, unpack)
_NEEDED_BY_THE_CODE = ("getattr", "hasattr", "isinstance", "type", "slice", "torch", "inf", "nan")
_FRAME_READERS = (super, locals, globals, vars, eval, exec, dir)


def trace(module: nn.Module, arguments: Arguments) -> Traced:
    """The module's graph, with its children as leaves. A parameter that is not in `arguments` has its default.

    Raises Untraceable.
    """
    if why_untested():
        raise Untraceable("is bytecode of a Python that fxguard has not been tested on")
    tracer = Tracer(module)
    try:
        return tracer.run(arguments)
    except Exception as error:  # anything at all: the Python forward is always right
        refusal = error if isinstance(error, Untraceable) else Untraceable(f"raises {describe(error)} when traced")
        for frame, line in reversed(list(traceback.walk_tb(error.__traceback__))):
            if id(frame.f_code) in tracer.origins.codes and not refusal.file:
                refusal.file, refusal.line = frame.f_code.co_filename, line
        raise refusal from None


class Tracer:
    def __init__(self, module: nn.Module) -> None:
        self.module, self.cls = module, original_class(module)
        self.traced = Traced(fx.Graph())
        self.graph, self.assumptions = self.traced.graph, self.traced.assumptions
        self.root = Module(self, module, ("self",))
        self.origins = Origins(self.traced)
        self.rebound: set[fx.Node] = set()  # fx writes `a += b` back into a's variable, which a number must not be
        self.pure: list[fx.Node] = []  # to be dropped if only an assumption needed them
        self.constants: dict[str, str] = {}  # the conditions on global numbers and words, each with that one's name
        self.placeholders: dict[str, fx.Node] = {}

    def run(self, arguments: Arguments) -> Traced:
        forward = self.traced.function = self._forward()
        args, kwargs = self._inputs(forward, arguments)
        self.graph.output(self.argument(self.inline(forward, "forward", *args, **kwargs)))
        for condition, name in self.constants.items():  # there is no telling where the forward read it
            self.assumptions.test_again(condition, name)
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
        self.assumptions.add_method(self.cls, "forward")
        return forward

    def _inputs(self, forward: FunctionType, arguments: Arguments) -> tuple[list[NodeValue], dict[str, NodeValue]]:
        args, kwargs = [], {}
        default: tuple[Any, ...] = ()
        parameters = inspect.signature(forward, follow_wrapped=False).parameters
        for name, parameter in list(parameters.items())[1:]:
            if parameter.kind is parameter.VAR_KEYWORD and name not in arguments:
                continue  # the graph is for calls that leave it empty
            if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
                raise Untraceable(f"takes `{parameter}`")
            has_default = parameter.default is not parameter.empty
            if has_default and not is_literal(parameter.default):
                raise Untraceable(f"has a default for `{name}` that fx cannot write")
            # In fx's code no parameter is keyword-only, so each after the first with a default needs one.
            if has_default or default:
                default = (parameter.default if has_default else None,)
            node = self.placeholders[name] = self.graph.create_node("placeholder", name, default)
            if name in _NEEDED_BY_THE_CODE or (node.name != name and node.name in parameters):
                raise Untraceable(f"has a parameter `{name}`, which the graph's code would mix up with something else")
            held = arguments.get(name, parameter.default)
            value = NodeValue(self, node, held if _is_singleton(held) else ..., (name,))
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
            self.assumptions.add(("self",), f"{name!r} not in {{}}.__dict__")
        elif isinstance(own, RepairedMethod) and not own.own:
            self.assumptions.add(("self", name), "{} is", self.assumptions.name_for(own))
        else:
            return None
        self.assumptions.add_method(self.cls, name)
        return functools.partial(self.inline, function, name)

    def inline(self, function: FunctionType, method: str | None, /, *args: Any, **kwargs: Any) -> Any:
        """Run a function of the class, or of a base, on stand-ins."""
        if hasattr(function, "__wrapped__"):
            raise Untraceable(f"has a decorator on `{function.__name__}`")
        if not all(map(is_literal, (*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()))):
            raise Untraceable(f"calls `{function.__name__}`, which has a default that fx cannot write")
        on_stand_ins = self._on_stand_ins(function)
        self.origins.enter(on_stand_ins.__code__, method)
        return on_stand_ins(self.root, *args, **kwargs)

    def _on_stand_ins(self, function: FunctionType) -> FunctionType:
        """A copy of the function whose globals and free variables are stand-ins."""
        name_for, scope, code = self.assumptions.name_for, {**vars(builtins), **function.__globals__}, function.__code__
        namespace: dict[str, Any] = {"__name__": function.__globals__.get("__name__")}  # a site names it
        for name in sorted(scan(code) & scope.keys()):
            source = (lambda: f"{name_for(function.__globals__)}[{name!r}]") if name in function.__globals__ else None
            namespace[name] = self.outside(scope[name], name, source)
        cells = []
        for name, cell, value in zip(code.co_freevars, function.__closure__ or (), cell_values(function), strict=True):
            source = None if name == "__class__" else lambda: f"{name_for(cell)}.cell_contents"
            cells.append(CellType(self.outside(value, name, source)))
            if name == "__class__" and scope["super"] is super:
                namespace["super"] = functools.partial(self._super, value)
        return copy_function(function, redirect_identity_tests(code, id(code)), [*cells, CellType(self._is)], namespace)

    def _super(self, cls: type, *args: Any) -> Super:
        if args and (len(args) != 2 or not isinstance(args[0], Global) or args[1] is not self.root):
            raise Untraceable("calls `super` on another object")
        bases = self.cls.__mro__
        return Super(self, bases[bases.index(args[0].fxg_value if args else cls) + 1 :])

    def outside(self, value: Any, name: str, source: Callable[[], str] | None) -> Any:
        """A stand-in for what is not the module's. `source` spells where to look it up again, if it could change."""
        if isinstance(value, ModuleType):
            return Global(self, value, name)
        if not is_literal(value) and (not callable(value) or isinstance(value, nn.Module)):
            return Untraced(self, f"the global `{name}`")
        if source is not None:
            name_for = self.assumptions.name_for
            condition = f"{source()} is {name_for(value)}"
            if is_literal(value):
                self.constants[condition] = name
            elif not isinstance(value, FunctionType):  # Dynamo compares no others
                condition = f"{name_for(torch.compiler.is_compiling)}() or {condition}"
            self.assumptions.about_module[condition] = None
        return value if is_literal(value) else Global(self, value, name)

    # Assumptions.

    def assume_equal(self, chain: Chain, value: Any) -> None:
        if _is_singleton(value):
            self._assume_identity(chain, operator.is_, value)
        else:
            self.assumptions.add_equal(chain, value)

    def _assume_identity(self, chain: Chain, test: Any, constant: Any) -> None:
        known = len(self.assumptions.about_arguments)
        words = "is" if test is operator.is_ else "is not"
        self.assumptions.add_if_untouched(chain, f"{{}} {words}", repr(constant))
        if len(self.assumptions.about_arguments) > known:  # for a tool that runs the graph and not the module
            holds = self.node("call_function", test, (self.placeholders[chain[0]], constant))
            message = f"this graph is for `{chain[0]} {words} {constant}`"
            self.node("call_function", private.fx_assert(), (holds, message))

    def _is(self, left: Any, right: Any) -> bool:
        """What `left is right` will be for the real values."""
        value, constant = (right, left) if _is_singleton(left) else (left, right)
        if not _is_singleton(constant) and (isinstance(left, Untraced) or isinstance(right, Untraced)):
            raise Untraceable("uses `is` with something other than None, True or False")
        if not isinstance(value, (NodeValue, Module)):
            return left is right
        if isinstance(value, NodeValue) and _is_singleton(value.fxg_held):
            return value.fxg_pinned() is constant
        if value.fxg_held is UNKNOWN or not value.fxg_chain:
            value.fxg_refuse()
        self._assume_identity(value.fxg_chain, operator.is_not, constant)
        return False

    def _answer(self, function: Any, args: Sequence[Any]) -> Any:
        """The result of a question that an assumption can answer, or UNKNOWN."""
        if any(function is other for other in _UNDER_A_TOOL):
            self.assumptions.about_module[f"not {self.assumptions.name_for(function)}()"] = None
            return False
        if not args or not isinstance(args[0], Module):
            return UNKNOWN
        module, *others = args
        if function is hasattr and type(others[0]) is str:
            return module.fxg_has(others[0])
        if function is getattr and len(others) == 2 and type(others[0]) is str:
            return getattr(module, others[0]) if module.fxg_has(others[0]) else others[1]
        if function is isinstance:
            classes = tuple(cls.fxg_value for cls in (others[0] if type(others[0]) is tuple else others))
            answer = isinstance(module.fxg_held, classes)
            self.assumptions.add(
                module.fxg_chain, "isinstance({},", f"{self.assumptions.name_for(classes)}) is {answer}"
            )
            return answer
        return UNKNOWN

    # Nodes.

    def call(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if (answer := self._answer(function, args)) is not UNKNOWN:
            return answer
        values = [arg for arg in (*args, *kwargs.values()) if isinstance(arg, NodeValue)]
        has_default = function is getattr and len(args) > 2  # it would never show: a stand-in has every attribute
        is_arranging = any(function is other for other in _ARRANGING) and not has_default
        if is_arranging and all(value.fxg_is_known for value in values):
            return function(*(arg.fxg_pinned() if isinstance(arg, NodeValue) else arg for arg in args), **kwargs)
        if function is dict and not any(isinstance(arg, Untraced) for arg in args):
            return dict(*args, **kwargs)
        if any(function is other for other in _FRAME_READERS):
            raise Untraceable(f"calls `{function.__name__}`")
        if args and args[0] is self.root and _is_method_of(self.cls, function):  # as in `Base.forward(self, x)`
            return self.inline(function, None, *args[1:], **kwargs)
        home, name = getattr(function, "__module__", None) or "", getattr(function, "__name__", "")
        has_its_name = any(getattr(owner, name, None) is function for owner in (sys.modules.get(home), torch))
        is_spelt_well = has_its_name and function is not unpack
        target = function if is_spelt_well or isinstance(function, (NodeTarget, ByReference)) else ByReference(function)
        is_pure = home.partition(".")[0] in ("torch", "math") or any(function is other for other in _READING)
        if is_pure or isinstance(function, NodeTarget):
            return NodeValue(self, self.node("call_function", target, args, kwargs))
        return self._call_unseen("call_function", target, args, kwargs)

    def call_module(self, module: Module, args: Sequence[Any], kwargs: dict[str, Any]) -> NodeValue:
        if module is self.root:
            raise Untraceable("calls itself")
        self.assumptions.touched.add(("self",) if _has_hooks(module.fxg_held) else module.fxg_chain)
        return self._call_unseen("call_module", module.fxg_path, args, kwargs)

    def call_method(self, module: Module, name: str, /, *args: Any, **kwargs: Any) -> NodeValue:
        return self._call_unseen("call_method", name, (module, *args), kwargs)

    def call_value(self, callee: NodeValue, args: Sequence[Any], kwargs: dict[str, Any]) -> NodeValue:
        node = callee.fxg_node
        if node.target is not getattr or node.users or node in self.rebound:
            return self._call_unseen("call_method", "__call__", (callee, *args), kwargs)
        receiver, name = node.args
        self._erase(node)
        is_attribute = callee.fxg_chain[:1] == ("self",)
        self.assumptions.touched.add(callee.fxg_chain[:-1] if is_attribute else ())
        if hasattr(torch.Tensor, str(name)) and callee.fxg_may_be_a_tensors:
            return NodeValue(self, self.node("call_method", name, (receiver, *args), kwargs))
        return self._call_unseen("call_method", name, (receiver, *args), kwargs)

    def _call_unseen(self, op: str, target: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> NodeValue:
        """A node for code that may do anything."""
        refuse_shared((*args, *kwargs.values()), self.origins.frames())
        node = self.node(op, target, args, kwargs)
        self.assumptions.last_call = node.name
        return NodeValue(self, node)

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
        if target in (operator.setitem, operator.iadd):
            refuse_shared(args[-1], self.origins.frames())
        converted = self.argument(tuple(args), touches), self.argument(dict(kwargs or {}), touches)
        # A child may be called `self`, as in BERT's attention, and its node must not take over that name.
        node = self.graph.create_node(op, target, *converted, name="self_" if target == "self" else None)
        if is_pure:
            self.pure.append(node)
        self.origins.add(node)
        return node

    def argument(self, value: Any, touches: bool = True) -> Any:
        """The value as a node's argument. `touches` says that the node may change it."""
        is_attribute = isinstance(value, (NodeValue, Module)) and value.fxg_chain[:1] == ("self",)
        if touches and is_attribute and not is_literal(value.fxg_held) and not isinstance(value.fxg_held, torch.Tensor):
            self.assumptions.touched.add(value.fxg_chain)
        if isinstance(value, NodeValue):
            if value.fxg_node in self.rebound:
                raise Untraceable("reads a variable again after `+=` or the like on another name for it")
            return value.fxg_node
        if isinstance(value, Module):
            return self.graph.create_node("get_attr", value.fxg_path or SELF, name="module")
        if isinstance(value, Untraced):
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
            self.origins.remove(node)


def _is_singleton(value: Any) -> bool:
    return value is None or type(value) is bool


def _is_method_of(cls: type, function: Any) -> bool:
    bases = [base for base in cls.__mro__ if base is not nn.Module]
    return isinstance(function, FunctionType) and any(vars(base).get(function.__name__) is function for base in bases)


def _has_hooks(module: nn.Module) -> bool:
    """Apart from torch's own, such as pruning's, which keep to their layer."""
    tables = [vars(inner).get(name, {}) for inner in module.modules() for name in private.CALL_HOOKS]
    return any(not type(hook).__module__.startswith("torch.") for table in tables for hook in table.values())
