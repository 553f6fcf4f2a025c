"""Apple's, Intel's and AMD's GPUs, all imitated."""

import sys
from types import ModuleType

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import fxguard
import pretend_gpu
from support import Net, caveats, codes, norm_net

X, LABELS = torch.randn(9, 4), torch.randint(2, (9,))


@pytest.fixture(params=["mps", "xpu"])
def device(request):
    with pretend_gpu.machine(has_cuda=False):
        yield torch.device(request.param)


def assert_found_on_the_cpu(report, device):
    assert list(report.failing) == [1] and not report.undecided and report.device == "cpu", report
    assert [note for note in caveats(report) if f"Moved from {device.type} to the CPU" in note]


def test_a_model_is_checked_on_the_cpu_and_stays_where_it_is(device):
    model = norm_net().to(device)
    for options in ({}, {"device": device}, {"device": device.type}):
        patched, report = fxguard.transform(model, X.to(device), batch=6, **options)
        assert_found_on_the_cpu(report, device)
        assert report.ok and patched(X[:1].to(device)).device == device == model[0].weight.device


STEPS = {
    "to": lambda device: lambda model, batch: F.cross_entropy(model(batch[0].to(device)), batch[1].to(device)),
    "to, by name": lambda device: (
        lambda model, batch: F.cross_entropy(model(batch[0].to(device.type, torch.float32)), batch[1].to(device=device))
    ),
    "a new tensor": lambda device: (
        lambda model, batch: model(batch[0].to(device) + torch.randn(len(batch[0]), 4, device=device)).sum()
    ),
    "the model too": lambda device: lambda model, batch: model.to(device)(batch[0].to(device)).sum(),
}


@pytest.mark.many_cases
@pytest.mark.parametrize("name", STEPS)
def test_a_steps_own_moves_are_not_blamed(device, name):
    loader = DataLoader(TensorDataset(X, LABELS), 4)
    _, report = fxguard.transform(norm_net().to(device), loader, step=STEPS[name](device))
    assert_found_on_the_cpu(report, device)
    assert report.ok


def test_nor_is_its_autocast(device):
    def step(model, x):
        torch.set_autocast_enabled(device.type, True)  # what `torch.autocast` does where there is such a device
        torch.set_autocast_dtype(device.type, torch.float16)
        try:
            return model(x.to(device, torch.float16)).float().sum()
        finally:
            torch.set_autocast_enabled(device.type, False)

    assert_found_on_the_cpu(fxguard.check(norm_net().to(device), X, step=step, batch=4), device)


def test_code_that_insists_on_its_device_is_not_told_to_be_mended(device):
    def step(model, x):
        assert x.to(device).device == device
        return model(x.to(device)).sum()

    with pytest.raises(fxguard.UsageError, match=f"only because it was moved from {device.type}"):
        fxguard.check(norm_net().to(device), X, step=step, batch=4)


def test_nor_is_a_tensor_that_a_library_keeps_there(device, monkeypatch):
    library = ModuleType("kept")
    library.__file__, library.MEAN = "/lib/site-packages/kept.py", torch.ones(4).to(device)
    monkeypatch.setitem(sys.modules, "kept", library)
    model = Net(lambda m, x: m.net(x - library.MEAN), net=norm_net()).to(device)
    assert_found_on_the_cpu(fxguard.check(model, X.to(device), batch=6), device)


def test_a_model_that_is_sent_from_cuda_to_the_cpu_may_name_cuda(gpu):
    model = Net(lambda m, x: m.net(x.cuda() + torch.ones(len(x), 4, device=gpu)), net=norm_net()).to(gpu)
    report = fxguard.check(model, X, batch=1000, device="cpu")
    assert list(report.failing) == [1] and not report.inferred and not report.notes, report


@pytest.mark.libraries
def test_a_lightning_module_that_asks_for_its_device(device):
    lightning = pytest.importorskip("lightning")

    class Module(lightning.LightningModule):
        def training_step(self, batch, index):
            assert self.device == batch[0].device
            return self.net(batch[0] + torch.zeros(4, device=self.device)).sum()

    module = Module()
    module.net = norm_net()
    assert_found_on_the_cpu(fxguard.check(module.to(device), DataLoader(TensorDataset(X), 4)), device)


def test_nvidias_limits_count_on_rocm_only_when_asked_for(monkeypatch):
    def found(**options):
        model = Net(lambda m, x: F.pad(m.fc(x)[:, None], (1, 1), "reflect")).cuda()
        settings = {"cuda-limit.limits": {"reflect-1d": 6}}
        return codes(fxguard.check(model, X[:4].cuda(), batch=8, settings=settings, **options))

    with pretend_gpu.machine():
        assert found() == ["FXG401"]
        monkeypatch.setattr(torch.version, "hip", "7.0.0")
        assert found() == found(device="cuda") == []
        assert found(target="cuda") == ["FXG401"]
        assert list(fxguard.check(nn.BatchNorm1d(4).cuda(), X.cuda(), batch=4).failing) == [1]


def test_apples_generator_is_put_back(monkeypatch):
    generator = torch.Generator()
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    monkeypatch.setattr(torch.mps, "get_rng_state", generator.get_state)
    monkeypatch.setattr(torch.mps, "set_rng_state", generator.set_state)
    before = generator.get_state()
    assert fxguard.check(nn.Linear(4, 4), lambda size: torch.randn(size, 4, generator=generator), batch=4).ok
    assert torch.equal(generator.get_state(), before)
