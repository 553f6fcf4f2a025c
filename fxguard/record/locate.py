"""Read the Python stack: which module is running, which line is the user's, and how to get there again."""

from __future__ import annotations

import contextlib
import functools
import inspect
import sys
from collections.abc import Callable, Iterator, Sequence
from types import CodeType, FrameType, FunctionType, MethodType
from typing import Any

from torch import nn

from ..core import private
from ..core.code import Owner, is_model_code, owner_of_file, owner_of_frame
from ..core.location import Location, Span
from ..emit.calls import call_at, original_code
from ..emit.patch import RepairedMethod
from ..emit.sites import Frame, home_of, steps_of
from ..repair import CallStep, Repair, Site
from ..steps.stepper import Caller
from .step import take_step

OUR_LAYERS = "fxguard.passes.batch_norm.layers"  # those of `fxguard.nn`, which count as torch's own do
_blamed: list[Location | None] = []
# Their compiled code is known to work on fake tensors, and to write to no weight unseen.
_TRUSTED = frozenset({"torch", "numpy", "optree", "gmpy2", *sys.stdlib_module_names})
# Code that only passes a call along. A repair in the function that it calls is reached through its caller.
_CONDUITS = (
    "torch.autograd", "torch.utils.checkpoint", "torch.overrides", "torch.nn.functional", "torch.functional",
    *private.CONDUITS,
)  # fmt: skip


def _location(frame: FrameType, offset: int, line: int) -> Location:
    return Location(frame.f_code.co_filename, line, Span.of_instruction(frame.f_code, offset))


@contextlib.contextmanager
def profiled(observer: Callable[[FrameType, str, Any], None]) -> Iterator[None]:
    previous: Any = sys.getprofile()
    sys.setprofile(observer)
    try:
        yield
    finally:
        sys.setprofile(previous if callable(previous) else None)
        if hasattr(previous, "enable"):  # cProfile
            previous.enable()


def extension_name(frame: FrameType, function: Any) -> str | None:
    """Return the name of a C function that `frame` is calling, if it comes from a compiled extension."""
    home = getattr(function, "__module__", None)
    if not home or home.partition(".")[0] in _TRUSTED or not is_model_code(frame):
        return None
    return f"{home}.{function.__name__}"


@contextlib.contextmanager
def blaming(location: Location | None) -> Iterator[None]:
    """Give `caller` its answer, where no line of the user's is on the stack."""
    _blamed.append(location)
    try:
        yield
    finally:
        _blamed.pop()


def caller() -> Location | None:
    """Return the user's line that called into fxguard."""
    if _blamed:
        return _blamed[-1]
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and not is_model_code(frame):
        frame = frame.f_back
    return _location(frame, frame.f_lasti, frame.f_lineno) if frame else None


def definition(thing: Any, otherwise: Location | None = None) -> Location:
    """Return where a function is defined, or `otherwise` if that is inside torch."""
    code = getattr(inspect.unwrap(thing), "__code__", None)
    if otherwise and (code is None or owner_of_file(code.co_filename) is Owner.TORCH):
        return otherwise
    return Location(code.co_filename, code.co_firstlineno) if code else Location("<unknown>", 0)


def _find_methods(cls: type) -> dict[int, str]:
    """Return the class's methods by the id of their code, inside any decorators or else outside them."""
    found: dict[int, str] = {}
    for name in sorted(set(dir(cls)) - set(dir(nn.Module)) | {"forward"}, key=lambda name: name == "forward"):
        function = inspect.getattr_static(cls, name, None)
        if isinstance(function, FunctionType) and not name.endswith("__"):
            found[id(getattr(inspect.unwrap(function), "__code__", function.__code__))] = name
    return found


_methods: Callable[[type], dict[int, str]] = functools.lru_cache(maxsize=1024)(_find_methods)


class Locator:
    """Places frames within one copy of a model."""

    def __init__(self, model: nn.Module, fallback: Location | None) -> None:
        self.paths = {id(module): path for path, module in model.named_modules()}
        self.fallback = fallback
        self.in_repair = False  # whether the stack last placed ends in a repair's own code
        self.method_code: set[int] = set()
        self.own_methods: dict[tuple[int, int], str] = {}
        for cls in {type(module) for module in model.modules()}:
            self.method_code.update(_methods(cls))
        for module in model.modules():
            own = vars(module).get("forward")
            own = own.own if isinstance(own, RepairedMethod) else own
            if isinstance(own, MethodType) and (code := getattr(inspect.unwrap(own.__func__), "__code__", None)):
                self.method_code.add(id(code))
                self.own_methods[id(module), id(code)] = "forward"
        self.namespaces: dict[int, dict[str, Any]] = {}  # the globals of the user's code that has run
        self._steps: dict[Any, tuple[CallStep, ...]] = {}
        self._kinds: dict[int, tuple[CodeType, bool, bool, bool]] = {}

    def here(self, frame: FrameType | None) -> tuple[Site, Location]:
        frames = []
        while frame is not None and frame.f_code is not take_step.__code__:
            frames.append((frame, frame.f_lasti, frame.f_lineno))
            frame = frame.f_back
        return self.place(frames)

    def note_namespace(self, frame: FrameType | None) -> None:
        """Note the globals of the user's innermost frame, which may make no call that is placed."""
        while frame is not None and frame.f_code is not take_step.__code__:
            _, users, _, _ = self._kinds.get(id(frame.f_code)) or self._classify(frame)
            if users:
                return
            frame = frame.f_back

    def place(self, frames: Sequence[Frame]) -> tuple[Site, Location]:
        """Return the site and the user's line for a stack, innermost frame first."""
        chain: list[Frame] = []
        owner, location, self.in_repair = None, None, False
        for entry in frames:
            frame = entry[0]
            _, users, passes_through, is_repair = self._kinds.get(id(frame.f_code)) or self._classify(frame)
            self.in_repair |= is_repair and not chain
            if users and location is None:
                location = _location(*entry)
            if owner is None and not passes_through:
                chain.append(entry)
                owner = self._owner(frame)
            if owner and location:
                break
        if location is None:
            last = chain[0] if chain else frames[0] if frames else None
            location = self.fallback or Location(*((last[0].f_code.co_filename, last[2]) if last else ("<unknown>", 0)))
        path, method = owner or ("", None)
        if method is None:  # a hook, or a forward that is not a plain method
            chain = [entry for entry in chain if is_model_code(entry[0])][:1]
        key = tuple((id(frame.f_code), offset) for frame, offset, _ in chain)
        if key not in self._steps:
            self._steps[key] = steps_of(chain[::-1])
        return Site(path, method, self._steps[key]), location

    def _classify(self, frame: FrameType) -> tuple[CodeType, bool, bool, bool]:
        code = frame.f_code
        in_repair = _repair_in(frame) is not None
        users = is_model_code(frame) and not in_repair
        if users:
            self.namespaces[id(frame.f_globals)] = frame.f_globals
        owns_sites = original_code(code) is Caller.forward.__code__ or home_of(frame) == OUR_LAYERS
        is_plumbing = owner_of_frame(frame) is Owner.FXGUARD and not owns_sites
        passes_through = in_repair or is_plumbing or home_of(frame).startswith(_CONDUITS)
        kind = self._kinds[id(code)] = code, users, passes_through, in_repair
        return kind

    def _owner(self, frame: FrameType) -> tuple[str, str | None] | None:
        code = original_code(frame.f_code)
        is_call = code is private.MODULE_CALL
        if not is_call and id(code) not in self.method_code:
            return None
        module = frame.f_locals.get(code.co_varnames[0]) if code.co_varnames else None
        module = module[0] if type(module) is tuple and module else module  # a decorator's *args
        if id(module) not in self.paths:
            return None
        name = self.own_methods.get((id(module), id(code))) or _methods(type(module)).get(id(code))
        return (self.paths[id(module)], name) if name or is_call else None


def _repair_in(frame: FrameType) -> Repair | None:
    code = frame.f_code
    is_entry = code.co_argcount > 0 and code.co_name in ("__call__", "reference")
    owner = frame.f_locals.get(code.co_varnames[0]) if is_entry else None
    return owner if isinstance(owner, Repair) else None


def repair_to_blame(frames: Sequence[Frame]) -> type[Repair] | None:
    """Return the innermost repair in a traceback, unless the error came out of the call that it wraps."""
    entry = next((frame for frame, _, _ in frames if _repair_in(frame) is not None), None)
    if entry is None or entry.f_code.co_argcount < 3:
        return None
    repair, _, callee = (entry.f_locals.get(name) for name in entry.f_code.co_varnames[:3])
    for frame, offset, _ in frames:  # the repair may have handed the callee to a helper
        called = call_at(frame.f_code, frame.f_code, offset)
        if called and frame.f_locals.get(called.name) is callee:
            return None
    return type(repair) if isinstance(repair, Repair) else None
