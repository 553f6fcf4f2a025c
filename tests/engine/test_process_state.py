"""A check leaves torch's settings and the generators as they were, also when calls overlap in threads."""

import threading
import warnings
from queue import SimpleQueue

import pytest
import torch
from torch import nn

import fxguard
from fxguard import models_zoo
from fxguard.isolate import settings
from support import Net, drained, is_torch_from, needs_torch

X = torch.randn(4, 4)


CHANGES = [
    "torch.set_default_dtype(torch.float64)",
    "torch.set_default_device('meta')",
    "torch.set_num_threads(2)",
    "torch.use_deterministic_algorithms(True, warn_only=True)",
    "torch.set_float32_matmul_precision('medium')",
    "torch.backends.cudnn.allow_tf32 = False",
    "torch.backends.cuda.matmul.allow_tf32 = True",
    pytest.param("torch.backends.fp32_precision = 'ieee'", marks=needs_torch("2.9")),
    pytest.param("torch.backends.cudnn.conv.fp32_precision = 'ieee'", marks=needs_torch("2.9")),
    "torch.backends.cuda.enable_flash_sdp(False)",
    "torch.backends.mkldnn.enabled = False",
    "torch.backends.mha.set_fastpath_enabled(False)",
    "torch.autograd.set_detect_anomaly(True)",
    "torch.set_flush_denormal(True)",
    "torch.set_printoptions(precision=1)",
    "torch.set_autocast_enabled('cpu', True)",
]


def observed():
    backends = torch.backends
    precisions = (backends.fp32_precision, backends.cudnn.conv.fp32_precision) if is_torch_from("2.9") else ()
    return (
        repr(torch.tensor([1 / 3])), torch.tensor(1e-40).item(), torch.get_default_dtype(), torch.get_num_threads(),
        torch.are_deterministic_algorithms_enabled(), torch.get_float32_matmul_precision(), backends.cudnn.allow_tf32,
        backends.cuda.matmul.allow_tf32, precisions,
        backends.cuda.flash_sdp_enabled(), backends.mkldnn.enabled, backends.mha.get_fastpath_enabled(),
        torch.is_anomaly_enabled(), torch.is_autocast_enabled("cpu"),
    )  # fmt: skip


@pytest.mark.parametrize("change", CHANGES)
def test_torchs_settings_are_put_back_after_each_run(change):
    def body(m, x):
        y = m.fc(x) + torch.ones(4)
        exec(change)
        return y

    before = observed()
    with settings.restored():  # only so that a failure here does not spread to other tests
        assert fxguard.check(Net(body), X, batch=3, mode="eval").ok
        assert observed() == before


@pytest.mark.slow
def test_a_default_device_reaches_nothing_that_fxguard_makes():
    entries = [models_zoo.load(name) for name in ("point_cloud", "pooled_classifier", "experts")]
    with torch.device("meta"):
        for entry in entries:
            assert fxguard.transform(entry.model, entry.example, batch=20, **entry.options)[1].ok


def test_calls_that_overlap_in_threads_give_their_usual_reports():
    models = [nn.Sequential(*(nn.Sequential(nn.Dropout(), nn.BatchNorm1d(4)) for _ in range(n))) for n in (1, 2, 3)]
    filters, reports = list(warnings.filters), SimpleQueue()
    threads = [threading.Thread(target=lambda m=m: reports.put(fxguard.transform(m, X)[1].ok)) for m in models]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert drained(reports) == [True] * 3 and warnings.filters == filters
