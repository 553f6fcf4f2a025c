"""Time a check of batch 1 to 256 by side 8 to 512 beside one `torch.export`. Needs the `models` extra."""

import gc
import statistics
import time
import warnings

import segmentation_models_pytorch as smp
import torch
from monai.networks.nets import UNet
from tabulate import tabulate
from torchvision.models import resnet18

import fxguard
from fxguard.report import words

MODELS = {
    "ResNet-18": resnet18,
    "smp U-Net": lambda: smp.Unet("resnet18", encoder_weights=None),
    "smp DeepLabV3+": lambda: smp.DeepLabV3Plus("resnet18", encoder_weights=None),
    "MONAI UNet": lambda: UNet(2, 3, 2, (16, 32, 64, 128, 256), (2, 2, 2, 2), num_res_units=2),
}
GRID = {"axes": {"side": range(8, 513)}, "dims": "batch _ side side"}
REPEATS = 3


def timed(work):
    gc.collect()
    start = time.perf_counter()
    result = work()
    return time.perf_counter() - start, result


def row(model, x):
    """`export` has a dynamic batch, as in speed.py. With every size fixed it takes less, so that is timed too."""
    dynamic = ({0: torch.export.Dim.AUTO},)
    works = {
        "grid": lambda: fxguard.check(model, x, batch=256, device="cpu", **GRID),
        "line": lambda: fxguard.check(model, x, batch=256, device="cpu"),
        "export": lambda: torch.export.export(model, (x,), dynamic_shapes=dynamic),
        "static": lambda: torch.export.export(model, (x,)),
    }
    runs = [{name: timed(work) for name, work in works.items()} for _ in range(REPEATS)]
    grid, line, export, static = (statistics.median(run[name][0] for run in runs) for name in works)
    return [grid, line, grid / export, grid / static, words.verdict(runs[0]["grid"][1])]


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    example = torch.randn(2, 3, 64, 64)
    rows = [[name, *row(build(), example)] for name, build in MODELS.items()]
    headers = ["Model", "check, s", "with no axes, s", "check / export", "check / static export", "Verdict"]
    print(tabulate(rows, headers, "github", floatfmt=".2f"))
