"""Put back torch's global settings and the process's random number generators."""

from __future__ import annotations

import contextlib
import functools
import operator
import random
import sys
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch

from ..core import private

_UNREADABLE = object()
_SPARSE = "sparse.check_sparse_tensor_invariants"
# Each setting's place under `torch`, its getter and its setter.
_FUNCTIONS = (
    ("", "get_default_dtype", "set_default_dtype"),
    ("", "get_num_threads", "set_num_threads"),
    ("", "get_deterministic_debug_mode", "set_deterministic_debug_mode"),
    ("", "is_warn_always_enabled", "set_warn_always"),
    ("", "is_autocast_cache_enabled", "set_autocast_cache_enabled"),
    ("__future__", "get_swap_module_params_on_conversion", "set_swap_module_params_on_conversion"),
    ("__future__", "get_overwrite_module_params_on_conversion", "set_overwrite_module_params_on_conversion"),
    ("backends.mha", "get_fastpath_enabled", "set_fastpath_enabled"),
    ("backends.cuda", "flash_sdp_enabled", "enable_flash_sdp"),
    ("backends.cuda", "mem_efficient_sdp_enabled", "enable_mem_efficient_sdp"),
    ("backends.cuda", "cudnn_sdp_enabled", "enable_cudnn_sdp"),
    ("backends.cuda", "math_sdp_enabled", "enable_math_sdp"),
    ("backends.cuda", "fp16_bf16_reduction_math_sdp_allowed", "allow_fp16_bf16_reduction_math_sdp"),
    ("backends.cuda", "preferred_linalg_library", "preferred_linalg_library"),
    ("", "get_float32_matmul_precision", "set_float32_matmul_precision"),
)
_FUNCTIONS_THAT_START_CUDA = (
    ("backends.cuda", "preferred_blas_library", "preferred_blas_library"),
    ("cuda", "current_device", "set_device"),
)
# Under `torch.backends`. Each of torch's two TF32 interfaces also writes to the other, and a setting for a backend
# reaches its ops, so the old comes before the new and the general before the particular.
_BACKEND_FLAGS = (
    "cudnn.allow_tf32", "cuda.matmul.allow_tf32", "mkldnn.allow_tf32",
    "fp32_precision", "cudnn.fp32_precision", "mkldnn.fp32_precision",
    "cudnn.conv.fp32_precision", "cudnn.rnn.fp32_precision", "cuda.matmul.fp32_precision",
    "mkldnn.conv.fp32_precision", "mkldnn.rnn.fp32_precision", "mkldnn.matmul.fp32_precision",
    "cuda.matmul.allow_fp16_reduced_precision_reduction", "cuda.matmul.allow_bf16_reduced_precision_reduction",
    "cuda.matmul.allow_fp16_accumulation",
    "cudnn.enabled", "cudnn.benchmark", "cudnn.benchmark_limit", "cudnn.deterministic",
    "mkldnn.enabled", "mkldnn.deterministic", "quantized.engine", "opt_einsum.enabled", "opt_einsum.strategy",
)  # fmt: skip


class _Setting(NamedTuple):
    read: Callable[[], Any]
    write: Callable[[Any], Any]


@contextlib.contextmanager
def restored() -> Iterator[None]:
    """Put back each of torch's settings that was changed meanwhile."""
    saved = [(setting, _read(setting)) for setting in _settings()]
    try:
        yield
    finally:
        for setting, value in saved:
            if value is not _UNREADABLE and _read(setting) != value:
                with contextlib.suppress(RuntimeError):  # a lost context has no current device
                    setting.write(value)


@contextlib.contextmanager
def generators_restored() -> Iterator[None]:
    """Put back the generators of Python, numpy and torch. CUDA is not initialised for this."""
    python, numpy, cpu = random.getstate(), np.random.get_state(), torch.get_rng_state()
    has_states = torch.cuda.is_initialized() or (not private.PENDING_CUDA_SEED.works and torch.cuda.is_available())
    cuda = torch.cuda.get_rng_state_all() if has_states else None
    others = [(setting, _read(setting)) for setting in _other_generators()]
    try:
        with private.pending_cuda_seed_restored() if cuda is None else contextlib.nullcontext():
            yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)
        torch.set_rng_state(cpu)
        if cuda is not None:
            with contextlib.suppress(RuntimeError):  # the context may be lost, which the report says
                torch.cuda.set_rng_state_all(cuda)
        for setting, state in others:
            if state is not _UNREADABLE:
                setting.write(state)


def _other_generators() -> Iterator[_Setting]:
    """Yield the generators of other accelerators.

    No run is on Apple's or Intel's device, but an example function may draw there.
    """
    if torch.backends.mps.is_available():
        yield _functions("mps", "get_rng_state", "set_rng_state")
    if torch.xpu.is_initialized():
        yield _functions("xpu", "get_rng_state_all", "set_rng_state_all")


def seed(value: int = 0) -> None:
    """Give runs the same random numbers. Call it inside `generators_restored`."""
    torch.default_generator.manual_seed(value)
    if torch.cuda.is_initialized():
        torch.cuda.manual_seed_all(value)
    random.seed(value)
    np.random.seed(value)


def _read(setting: _Setting) -> Any:
    try:
        return setting.read()
    except (RuntimeError, AttributeError):  # it is not in this torch, or is an old TF32 flag after a new one was set
        return _UNREADABLE


@functools.cache
def _settings() -> list[_Setting]:
    return [
        _Setting(private.default_device_setting, torch.set_default_device),
        _Setting(_anomaly_mode, lambda mode: torch.set_anomaly_enabled(*mode)),
        _Setting(_flushes_denormals, torch.set_flush_denormal),
        _Setting(private.print_options, lambda options: torch.set_printoptions(**options)),
        _Setting(lambda: _find(f"{_SPARSE}.is_enabled")(), _check_sparse_tensors),
        *_autocast("cpu"),
        *_autocast("cuda"),
        *(_only_if_cuda_runs(_functions(*row)) for row in _FUNCTIONS_THAT_START_CUDA),
        *(_functions(*row) for row in _FUNCTIONS),
        _attribute("utils.deterministic.fill_uninitialized_memory"),
        *(_attribute(f"backends.{path}") for path in _BACKEND_FLAGS),
    ]


def _find(path: str) -> Any:
    """Return what lies at a path under `torch`.

    It is looked up at each use, since each torch has only some settings.
    """
    return operator.attrgetter(path)(torch) if path else torch


def _functions(home: str, getter: str, setter: str) -> _Setting:
    return _Setting(lambda: getattr(_find(home), getter)(), lambda value: getattr(_find(home), setter)(value))


def _attribute(path: str) -> _Setting:
    home, _, name = path.rpartition(".")
    return _Setting(lambda: getattr(_find(home), name), lambda value: setattr(_find(home), name, value))


def _check_sparse_tensors(on: bool) -> None:
    _find(f"{_SPARSE}.enable" if on else f"{_SPARSE}.disable")()


def _autocast(device: str) -> list[_Setting]:
    return [
        _Setting(lambda: torch.is_autocast_enabled(device), lambda on: torch.set_autocast_enabled(device, on)),
        _Setting(lambda: torch.get_autocast_dtype(device), lambda dtype: torch.set_autocast_dtype(device, dtype)),
    ]


def _only_if_cuda_runs(setting: _Setting) -> _Setting:
    return setting._replace(read=lambda: setting.read() if torch.cuda.is_initialized() else _UNREADABLE)


def _anomaly_mode() -> tuple[bool, bool]:
    return torch.is_anomaly_enabled(), torch.is_anomaly_check_nan_enabled()


def _flushes_denormals() -> bool:
    """Whether the processor flushes denormal numbers to zero.

    torch has no getter for this. It is a flag of the processor, so Python's own arithmetic shows it.
    """
    return sys.float_info.min / 2 == 0
