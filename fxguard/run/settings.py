"""Put back torch's global settings and the process's random number generators."""

from __future__ import annotations

import contextlib
import functools
import random
import sys
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch

from ..core import private

_UNREADABLE = object()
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
    except (RuntimeError, AttributeError):  # the old TF32 flags refuse to answer once the new ones have been used
        return _UNREADABLE


@functools.cache
def _settings() -> list[_Setting]:
    cuda, future, sparse = torch.backends.cuda, torch.__future__, torch.sparse.check_sparse_tensor_invariants
    return [
        _Setting(torch.get_default_dtype, torch.set_default_dtype),
        _Setting(private.default_device_setting, torch.set_default_device),
        _Setting(torch.get_num_threads, torch.set_num_threads),
        _Setting(torch.get_deterministic_debug_mode, torch.set_deterministic_debug_mode),
        _attribute(torch.utils.deterministic, "fill_uninitialized_memory"),
        _Setting(_anomaly_mode, lambda mode: torch.set_anomaly_enabled(*mode)),
        _Setting(torch.is_warn_always_enabled, torch.set_warn_always),
        _Setting(_flushes_denormals, torch.set_flush_denormal),
        _Setting(private.print_options, lambda options: torch.set_printoptions(**options)),
        _Setting(sparse.is_enabled, lambda on: sparse.enable() if on else sparse.disable()),
        _Setting(future.get_swap_module_params_on_conversion, future.set_swap_module_params_on_conversion),
        _Setting(future.get_overwrite_module_params_on_conversion, future.set_overwrite_module_params_on_conversion),
        _Setting(torch.is_autocast_cache_enabled, torch.set_autocast_cache_enabled),
        *_autocast("cpu"),
        *_autocast("cuda"),
        _Setting(torch.backends.mha.get_fastpath_enabled, torch.backends.mha.set_fastpath_enabled),
        _Setting(cuda.flash_sdp_enabled, cuda.enable_flash_sdp),
        _Setting(cuda.mem_efficient_sdp_enabled, cuda.enable_mem_efficient_sdp),
        _Setting(cuda.cudnn_sdp_enabled, cuda.enable_cudnn_sdp),
        _Setting(cuda.math_sdp_enabled, cuda.enable_math_sdp),
        _Setting(cuda.fp16_bf16_reduction_math_sdp_allowed, cuda.allow_fp16_bf16_reduction_math_sdp),
        _Setting(cuda.preferred_linalg_library, cuda.preferred_linalg_library),
        _Setting(_if_cuda_runs(cuda.preferred_blas_library), cuda.preferred_blas_library),
        _Setting(_if_cuda_runs(lambda: torch.cuda.current_device()), lambda index: torch.cuda.set_device(index)),
        _Setting(torch.get_float32_matmul_precision, torch.set_float32_matmul_precision),
        *(_attribute(torch.backends, path) for path in _BACKEND_FLAGS),
    ]


def _attribute(root: Any, path: str) -> _Setting:
    """The objects on the way are looked up at each use, since each torch has only some of them."""
    *parents, name = path.split(".")

    def owner() -> Any:
        return functools.reduce(getattr, parents, root)

    return _Setting(lambda: getattr(owner(), name), lambda value: setattr(owner(), name, value))


def _autocast(device: str) -> list[_Setting]:
    return [
        _Setting(lambda: torch.is_autocast_enabled(device), lambda on: torch.set_autocast_enabled(device, on)),
        _Setting(lambda: torch.get_autocast_dtype(device), lambda dtype: torch.set_autocast_dtype(device, dtype)),
    ]


def _if_cuda_runs(read: Callable[[], Any]) -> Callable[[], Any]:
    return lambda: read() if torch.cuda.is_initialized() else _UNREADABLE


def _anomaly_mode() -> tuple[bool, bool]:
    return torch.is_anomaly_enabled(), torch.is_anomaly_check_nan_enabled()


def _flushes_denormals() -> bool:
    """torch has no getter for this. It is a flag of the processor, so Python's own arithmetic shows it."""
    return sys.float_info.min / 2 == 0
