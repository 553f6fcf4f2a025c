"""The speed of repairs on a GPU, and the memory estimate against CUDA's allocator. Needs torchvision."""

import statistics
import time

import torch
from memory import estimates, train
from torch import nn
from torchvision.models import get_model
from torchvision.ops import DeformConv2d

import fxguard


class Deformable(nn.Module):
    def __init__(self, channels):
        super().__init__()
        self.offset, self.conv = nn.Conv2d(channels, 18, 1), DeformConv2d(channels, channels, 3, padding=1)

    def forward(self, x):
        return self.conv(x, self.offset(x))


def ratio(first, second, x, repeats=50):
    def seconds(model):
        torch.cuda.synchronize()
        start = time.perf_counter()
        train(model, x)
        torch.cuda.synchronize()
        return time.perf_counter() - start

    return statistics.median(seconds(first) / seconds(second) for _ in range(repeats))


if __name__ == "__main__":
    print(torch.cuda.get_device_name(), "torch", torch.__version__)
    for channels in (64, 256):
        model, x = Deformable(channels).cuda(), torch.randn(131, channels, 14, 14, device="cuda")
        split, _ = fxguard.transform(
            model, x[:4], batch=[128, 131], mode="train", settings={"divisor-cliff.split": True}
        )
        for size, target in ((131, 5), (128, 1)):
            print(
                f"{channels} channels, batch {size}: {ratio(model, split, x[:size]):.2f} times as fast (aim {target})"
            )
    model, x = get_model("deeplabv3_resnet50", weights_backbone=None).cuda(), torch.randn(8, 3, 224, 224, device="cuda")
    patched, _ = fxguard.transform(model, x[:2], batch=8)
    print(f"DeepLabV3 step, patched / original: {ratio(patched, model, x):.3f} (target 1.02)")
    estimates("cuda", "12GiB")
