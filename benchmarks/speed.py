"""Time fxguard beside what a user would do instead, as ratios within one run. Needs torchvision."""

import copy
import gc
import statistics
import time
import warnings

import torch
from tabulate import tabulate
from torch import nn
from torchvision.models import get_model

import fxguard

MODELS = {"resnet50": {}, "vit_b_16": {}, "deeplabv3_resnet50": {"weights_backbone": None}, "mobilenet_v3_large": {}}


def seconds(work):
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def check(model, x, batch=10**6):
    gc.collect()
    return seconds(lambda: fxguard.check(model, x, batch=batch, mode="train", device="cpu"))


def export(model, x):
    return seconds(lambda: torch.export.export(model, (x,), dynamic_shapes=({0: torch.export.Dim.AUTO},)))


def paired(first, second, repeats):
    return statistics.median(seconds(first) / seconds(second) for _ in range(repeats))


class CallsLen(nn.Sequential):
    def forward(self, x):
        return super().forward(x).view(len(x), -1)


def sweeps():
    rows = []
    for name, options in MODELS.items():
        model, x = get_model(name, **options), torch.randn(2, 3, 224, 224)
        meta, meta_x = copy.deepcopy(model).to("meta"), x.to("meta")
        wide, exported, narrow, again = check(model, x), export(model, x), check(model, x, 64), check(model, x)
        meta(meta_x)
        rows.append([name, wide, exported, wide / exported, again / narrow, 1024 * seconds(lambda: meta(meta_x))])
    headers = ["Model", "check, s", "export, s", "check / export", "10^6 / 64 sizes", "1,024 meta forwards, s"]
    print(tabulate(rows, headers, "github", floatfmt=".2f"))
    print(f"\ngeometric mean of check / export: {statistics.geometric_mean(row[3] for row in rows):.2f}")


def scaling():
    model, x = get_model("resnet50"), torch.randn(2, 3, 224, 224)
    ratios = [check(CallsLen(model), x) / check(nn.Sequential(model), x) for _ in range(5)]
    print(f"with len(x) / without: {statistics.median(ratios):.2f}")
    nets = [
        nn.Sequential(*(m for _ in range(n) for m in (nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Tanh())))
        for n in (30, 300)
    ]
    shallow, deep = (check(net, torch.randn(8, 8)) for net in nets)
    print(f"ten times the layers, each with a fault: {deep / shallow:.1f} times the time")


def overhead():
    model, x = get_model("resnet18"), torch.randn(2, 3, 32, 32)
    patched, _ = fxguard.transform(model, x, batch=8, device="cpu")
    print(f"patched / original forward: {paired(lambda: patched(x), lambda: model(x), 300):.3f}")
    softmax, hidden = nn.AdaptiveLogSoftmaxWithLoss(512, 50_000, [2000, 10_000]), torch.randn(512, 512)
    zipf = (50_000 ** torch.rand(512)).long().clamp(max=49_999)
    masked, _ = fxguard.transform(
        softmax, (hidden, zipf), batch=[512], mode="train", device="cpu", settings={"FXG104.zero_gradients": True}
    )
    for name, target in (("Zipf targets", zipf), ("the last cluster empty", zipf.clamp(max=9999))):

        def train(module):
            module.zero_grad()
            module(hidden, target).loss.backward()

        print(f"masked / stock softmax, {name}: {paired(lambda: train(masked), lambda: train(softmax), 30):.2f}")


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    for warm_up in (check, export):  # both sides pay for their imports here
        warm_up(get_model("resnet18"), torch.randn(2, 3, 64, 64))
    sweeps()
    scaling()
    overhead()
