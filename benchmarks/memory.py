"""The memory that `check` takes, and how near its estimate is. Needs torchvision and transformers, on Linux."""

import resource
import subprocess
import sys
import warnings

import torch
from torch import nn
from torchvision.models import get_model

import fxguard
from fxguard.core import tree


class Experts(nn.Module):
    """Sends each image to one of two ResNets. Its shapes follow its data, so fake tensors cannot run it."""

    def __init__(self) -> None:
        super().__init__()
        self.experts = nn.ModuleList(get_model("resnet18") for _ in range(2))

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        is_bright = images.mean((1, 2, 3)) > 0
        logits = images.new_zeros(len(images), 1000)
        for expert, chosen in zip(self.experts, (is_bright, ~is_bright), strict=True):
            if chosen.any():
                logits[chosen] = expert(images[chosen])
        return logits


MODELS = {
    "resnet50": lambda: get_model("resnet50"),
    "deeplabv3_resnet50": lambda: get_model("deeplabv3_resnet50", weights_backbone=None),
    "vit_b_16": lambda: get_model("vit_b_16"),
    "two resnet18 as experts": Experts,
}


def images(size: int, device: str = "cpu") -> torch.Tensor:
    """Bright and dark by turns."""
    brightness = 0.5 - torch.arange(size, device=device) % 2
    return torch.randn(size, 3, 224, 224, device=device).add_(brightness.view(-1, 1, 1, 1))


def wide(frozen=False):
    """1 GiB of weights and next to no activations, so that any copy of the weights shows."""
    model = nn.Sequential(*(nn.Linear(4096, 4096) for _ in range(16)))
    model[:-1].requires_grad_(not frozen)
    return model, torch.randn(2, 4096)


ONE_STEP = {
    "resnet50": lambda: (get_model("resnet50"), torch.randn(8, 3, 224, 224)),
    "wide": wide,
    "wide-frozen": lambda: wide(frozen=True),
}


def train(model, x, optimizer=None):
    sum(t.mean() for t in tree.tensors(model(x))).backward()
    if optimizer:
        optimizer.step()
        optimizer.zero_grad()


def measured_peak(name, size, device):
    """The allocator's own peak over two Adam steps, from building the model on."""

    def work():
        model, x = MODELS[name]().to(device), images(size, device)
        optimizer = torch.optim.Adam(model.parameters(), foreach=True)
        for _ in range(2):
            train(model, x, optimizer)

    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        work()
        return torch.cuda.max_memory_allocated() - before
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profile:
        work()
    events = [event for event in profile.profiler.kineto_results.events() if event.name() == "[memory]"]
    return int(torch.tensor([e.nbytes() for e in sorted(events, key=lambda e: e.start_ns())]).cumsum(0).max())


def estimates(device, memory):
    for name, build in MODELS.items():
        report = fxguard.check(
            build(), images(2), batch=[2], mode="train", device=device, memory=memory, optimizer="adam"
        )
        size = report.memory.largest_batch
        ratio = report.memory.peak / measured_peak(name, size, device)
        print(f"{name}: batch {size} in {memory}, estimate / measured on {device}: {ratio:.2f}")


def one_job(job):
    if job == "llama":
        from transformers import LlamaConfig, LlamaForCausalLM

        with torch.device("meta"):
            model = LlamaForCausalLM(LlamaConfig())
        ids = torch.randint(100, (2, 128))
        assert fxguard.check(model, {"input_ids": ids, "labels": ids}, batch=10**6, device="cpu").ok
    else:
        name, work = job.split()
        model, x = ONE_STEP[name]()
        train(model, x) if work == "step" else fxguard.check(model, x, batch=10**6, device="cpu")
    print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20)


def peak_of(job):
    return float(subprocess.check_output([sys.executable, __file__, job]))


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    if sys.argv[1:]:
        sys.exit(one_job(sys.argv[1]))
    for name in ONE_STEP:
        ratio = peak_of(f"{name} check") / peak_of(f"{name} step")
        print(f"{name}: peak resident memory, check / one training step: {ratio:.2f}")
    print(f"a 7B Llama on the meta device: {peak_of('llama'):.2f} GiB")
    estimates("cpu", "2GiB")
