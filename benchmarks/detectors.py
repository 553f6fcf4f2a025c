"""Time `check` on two-stage detectors, which read their data, in their own training steps. Needs torchvision.

python benchmarks/detectors.py [small] [full-size]
"""

import sys
import warnings
from typing import Any, NamedTuple

import torch
from timing import medians
from torchvision.models import get_model

import fxguard


class Detector(NamedTuple):
    name: str
    side: int
    settings: dict[str, Any]
    repeats: int


DETECTORS = {
    "small": Detector("fasterrcnn_mobilenet_v3_large_320_fpn", 96, {"min_size": 96, "max_size": 96}, repeats=3),
    "full-size": Detector("fasterrcnn_resnet50_fpn", 800, {}, repeats=1),  # it takes minutes
}


def measure(detector: Detector) -> str:
    model = get_model(detector.name, weights_backbone=None, num_classes=3, **detector.settings)
    images = [torch.rand(3, detector.side, detector.side) for _ in range(2)]
    targets = [{"boxes": torch.tensor([[4.0, 6.0, 40.0, 44.0]]), "labels": torch.tensor([1])} for _ in images]
    reports = []

    def step() -> None:
        sum(model(images, targets).values()).backward()
        model.zero_grad()

    def check() -> None:
        reports.append(fxguard.check(model, (images, targets), device="cpu"))

    step()
    times = medians(lambda: {"step": step, "check": check}, detector.repeats)
    report = reports[-1]
    return (
        f"step {times['step']:.1f} s, check {times['check']:.0f} s, {times['check'] / times['step']:.0f} steps; "
        f"failing: {report.failing}; undecided: {report.undecided}"
    )


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    for chosen in sys.argv[1:] or DETECTORS:
        print(f"{chosen}: {measure(DETECTORS[chosen])}", flush=True)
