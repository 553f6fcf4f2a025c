"""A machine with two GPUs, imitated on the CPU. A tensor's memory carries a label that says where it pretends to be.

It keeps those rules of CUDA's that fxguard could break: operands share a device, lengths stay on the CPU, each GPU has
its own generator, and a bad index spoils every later call. Its arithmetic is the CPU's.
"""

import contextlib
import importlib

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from fxguard.core import private, tree

CPU = torch.device("cpu")
ACCELERATORS = ("cuda", "mps", "xpu")
STICKY = "CUDA error: device-side assert triggered"
# What the CPU's kernels say where CUDA's assert on the device.
ASSERTED = (
    "out of range in self", "out of bounds", "index out of range", "tried to access index",
    "between 0 and 1", "probability tensor", "p_in >= 0",
    "invalid multinomial", "Poisson rate", "valid range", "invalid max index", "number of ones in mask",
    "can not be negative", "Assertion is failed", "nonzero value", "Expected idx",
)  # fmt: skip
WAITING = {torch.ops.aten._local_scalar_dense, torch.ops.aten.nonzero, torch.ops.aten.equal}  # the host, for the GPU
MAY_MIX = {"__getitem__", "__setitem__", "copy_", "lstm", "gru", "_pad_packed_sequence", "__set__", "backward"}
MAY_MIX |= {"_has_compatible_shallow_copy_type", "_pack_padded_sequence", "expand_as", "view_as"}


class Machine:
    def __init__(self):
        self.initialised, self.spoilt, self.current = False, False, 0
        self.forbids_waiting = False
        self.generators = [torch.Generator(), torch.Generator()]

    def use(self):
        self.initialised = True
        if self.spoilt:
            raise RuntimeError(STICKY)

    def set_generators(self, states):
        self.use()  # a real generator asks its stream whether a graph is being captured
        for generator, state in zip(self.generators, states, strict=True):
            generator.set_state(state)

    def resolve(self, device):
        device = torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
        return torch.device("cuda", self.current) if device.type == "cuda" and device.index is None else device

    @contextlib.contextmanager
    def on(self, device):
        before, self.current = self.current, self.resolve(device).index
        try:
            yield
        finally:
            self.current = before

    @contextlib.contextmanager
    def drawing_on(self, device):
        cpu, generator = torch.get_rng_state(), self.generators[device.index]
        torch.set_rng_state(generator.get_state())
        try:
            yield
        finally:
            generator.set_state(torch.get_rng_state())
            torch.set_rng_state(cpu)


def tensors(*nodes):
    return tree.tensors(nodes)


def storage(tensor):
    has_one = not isinstance(tensor, FakeTensor) and not torch.nn.parameter.is_lazy(tensor)
    with torch._C.DisableTorchFunction():
        return tensor.untyped_storage() if has_one and tensor.layout == torch.strided else None


def label(tensor):
    return getattr(storage(tensor), "pretends", None)


def mark(result, device, operands=()):
    """Label the memory that a call has made."""
    old = [storage(operand) for operand in operands]
    for memory in map(storage, tensors(result)):
        if memory is not None and not any(memory is other for other in old):
            memory.pretends = device if device.type in ACCELERATORS else None
    return result


def as_cuda_computes(func, args, kwargs):
    """The CPU sums LayerNorm's gradients over the rows in their own 16-bit type, where CUDA takes fp32."""
    if func is not torch.ops.aten.native_layer_norm_backward.default or args[0].dtype.itemsize != 2:
        return func(*args, **kwargs)
    results = func(*tree_map_only(torch.Tensor, torch.Tensor.float, args), **kwargs)
    return tree_map_only(torch.Tensor, lambda result: result.to(args[0].dtype), results)


class Kernels(TorchDispatchMode):
    def __init__(self, machine):
        super().__init__()
        self.machine = machine

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs, operands = dict(kwargs or {}), tensors(args, kwargs)
        device = next(filter(None, map(label, operands)), None)
        if private.faking():
            return func(*args, **kwargs)
        if kwargs.get("device") is not None and kwargs["device"].type == "cuda":
            device, kwargs["device"] = self.machine.resolve(kwargs["device"]), CPU
            if kwargs.get("generator") is not None:
                raise RuntimeError("Expected a 'cuda' device type for generator but found 'cpu'")
        if device is None:
            return func(*args, **kwargs)
        self.machine.use()
        if self.machine.forbids_waiting and func.overloadpacket in WAITING:
            raise RuntimeError("called a synchronizing CUDA operation")
        draws = torch.Tag.nondeterministic_seeded in func.tags and device.type == "cuda"
        try:
            with self.machine.drawing_on(device) if draws else contextlib.nullcontext():
                return mark(as_cuda_computes(func, args, kwargs), device, operands)
        except (IndexError, RuntimeError) as error:
            if any(words in str(error) for words in ASSERTED) and func is not torch.ops.aten.select.int:
                self.machine.spoilt = True
                raise RuntimeError(STICKY) from None
            raise


class Functions(TorchFunctionMode):
    """In C++ every tensor is on the CPU, so moves, and operands that do not belong together, are dealt with here."""

    def __init__(self, machine):
        super().__init__()
        self.machine = machine

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        operands = tensors(args, kwargs)
        is_passed_on = isinstance(func, torch._ops.OpOverload)  # by a dispatch mode, as torch 2.10 shows in backward
        if is_passed_on or private.faking() or any(isinstance(operand, FakeTensor) for operand in operands):
            return func(*args, **kwargs)
        if name in ("to", "cuda", "xpu", "cpu", "type_as"):
            return self.move(name, *args, **kwargs)
        if name in ("tensor", "as_tensor", "new_tensor"):
            device = kwargs.pop("device", None) or (operands[0].device if operands else None)
            default = private.default_device_setting() or CPU
            return self.move("to", func(*args, **kwargs, device=CPU), device or default)
        if str(kwargs.get("device")).startswith(("mps", "xpu")):  # torch would look for the real one
            return self.move("to", func(*args, **{**kwargs, "device": CPU}), kwargs["device"])
        device = next(filter(None, map(label, operands)), None)
        if device is None or name == "__get__":
            return func(*args, **kwargs)
        if name == "_pack_padded_sequence" and label(args[1]):
            raise RuntimeError("'lengths' argument should be a 1D CPU int64 tensor, but got 1D cuda Long tensor")
        if name == "numpy":
            raise TypeError("can't convert cuda device type tensor to numpy")
        others = [t for t in operands if label(t) != device and (label(t) or t.dim())]
        if others and name not in MAY_MIX:
            raise RuntimeError(f"Expected all tensors to be on the same device, but found {device} and another")
        result = mark(func(*args, **kwargs), self.machine.resolve(kwargs.get("device") or device), operands)
        if name in ("_pack_padded_sequence", "_pad_packed_sequence"):
            mark(result[1], CPU)
        return result

    def move(self, name, tensor, *args, copy=False, **kwargs):
        given = [*args, *kwargs.values()]
        like = next(iter(tensors(given)), None)
        named = next((value for value in given if isinstance(value, (str, torch.device)) or type(value) is int), None)
        default = {"cuda": "cuda", "xpu": "xpu", "cpu": CPU}.get(name, tensor.device if like is None else like.device)
        device = self.machine.resolve(default if named is None else named)
        dtype = next(
            (value for value in given if isinstance(value, torch.dtype)), (tensor if like is None else like).dtype
        )
        if device.type == "cuda":
            self.machine.use()
        real = CPU if device.type in ACCELERATORS else device
        return mark(tensor.to(real, dtype, copy=copy or device != tensor.device), device, [tensor])


@contextlib.contextmanager
def machine(has_cuda=True):
    """Without CUDA, tensors can still be put on "mps" or "xpu"."""
    importlib.import_module("torch._dynamo")  # it looks at the real machine when it is imported
    state, base = Machine(), torch._C.TensorBase
    answers = {
        "is_available": lambda: True,
        "device_count": lambda: 2,
        "is_initialized": lambda: state.initialised,
        "_lazy_init": lambda: None if private.faking() else setattr(state, "initialised", True),
        "synchronize": lambda device=None: state.use(),
        "current_device": lambda: state.current,
        "set_device": lambda device: setattr(state, "current", state.resolve(device).index),
        "device": state.on,
        "get_rng_state_all": lambda: [generator.get_state() for generator in state.generators],
        "set_rng_state_all": state.set_generators,
        "manual_seed_all": lambda seed: [generator.manual_seed(seed) for generator in state.generators],
        "set_sync_debug_mode": lambda mode: setattr(state, "forbids_waiting", mode == "error"),
        "get_device_capability": lambda device=None: (8, 0),
        "seed_all": lambda: None,
    }
    with pytest.MonkeyPatch.context() as patch:
        for name, answer in answers.items() if has_cuda else ():
            patch.setattr(torch.cuda, name, answer)
        patch.setattr(torch.backends.cudnn, "is_acceptable", lambda tensor: tensor.is_cuda and private.faking())
        patch.setattr(FakeTensorMode, "avoid_device_init", True)
        patch.setattr(torch.cuda, "_lazy_seed_tracker", type(torch.cuda._lazy_seed_tracker)())
        patch.setattr(torch.Tensor, "device", property(lambda t: label(t) or base.device.__get__(t)), raising=False)
        patch.setattr(torch.Tensor, "is_cuda", property(lambda t: t.device.type == "cuda"), raising=False)
        with Kernels(state), Functions(state):
            yield state
