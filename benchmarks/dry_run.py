"""How much sooner a dry run ends than the real job, and whether its time, memory and scratch space grow with it.

The job is an epoch of ImageNet's length for ResNet-18: 1,281,167 JPEG files in batches of 16, and 50,000 to validate.
Its real steps are timed in this same run, for a short epoch.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import psutil
import torch
from tabulate import tabulate
from torchvision.transforms.functional import to_pil_image

TRAINING, VALIDATION, BATCH = 1_281_167, 50_000, 16
REAL_STEPS, FILES = 12, 256
SCRIPT = """
import sys, time, torch, torchvision
from PIL import Image
from torchvision import transforms

samples, held_out, epochs = map(int, sys.argv[1:])

class Photos(torch.utils.data.Dataset):
    def __init__(self, count):
        self.count = count
        self.transform = transforms.Compose([transforms.RandomResizedCrop(224), transforms.ToTensor()])

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        return self.transform(Image.open(f"{index % FILES}.jpg")), index % 1000

model, criterion = torchvision.models.resnet18(), torch.nn.CrossEntropyLoss()
optimizer = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9)
train_loader = torch.utils.data.DataLoader(Photos(samples), BATCH, shuffle=True, num_workers=2)
val_loader = torch.utils.data.DataLoader(Photos(held_out), BATCH, num_workers=2)
for epoch in range(epochs):
    model.train()
    times, total = [time.perf_counter()], 0.0
    for step, (images, labels) in enumerate(train_loader):
        loss = criterion(model(images), labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        total += loss.item()
        times += [time.perf_counter()] * (step < 100)
    model.eval()
    with torch.no_grad():
        right = sum((model(images).argmax(1) == labels).sum().item() for images, labels in val_loader)
    torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, f"epoch-{epoch}.pt")
print(sorted(b - a for a, b in zip(times, times[1:]))[len(times) // 2 - 1])
"""


class Usage(NamedTuple):
    seconds: float
    memory: int  # the peak of all its processes together, with shared pages counted once
    scratch: int
    output: str


def measure(words: list[str], folder: Path) -> Usage:
    scratch, memory, space = folder / "scratch", 0, 0
    start = time.perf_counter()
    with tempfile.TemporaryFile("w+") as output:
        environment = {**os.environ, "TMPDIR": str(scratch)}
        process = psutil.Popen([sys.executable, *words], cwd=folder, env=environment, stdout=output)
        while True:
            try:
                process.wait(1)
                break
            except (subprocess.TimeoutExpired, psutil.TimeoutExpired):
                pass
            try:
                family = [process, *process.children(recursive=True)]
                memory = max(memory, sum(each.memory_full_info().pss for each in family))
                space = max(space, sum(file.stat().st_size for file in scratch.rglob("*") if file.is_file()))
            except (psutil.Error, OSError):  # a worker or a file has just gone
                continue
        output.seek(0)
        return Usage(time.perf_counter() - start, memory, space, output.read())


def dry_run(folder: Path, samples: int, held_out: int, epochs: int) -> tuple[Usage, int]:
    """Return what it took, and its steps."""
    sizes = map(str, (samples, held_out, epochs))
    usage = measure(["-m", "fxguard", "dry-run", "--time-limit", "3000", "-f", "json", "train.py", *sizes], folder)
    report = json.loads(usage.output)
    assert report["ok"], report
    return usage, report["steps_computed"] + report["steps_replayed"]


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "scratch").mkdir()
        (folder / "train.py").write_text(f"FILES, BATCH = {FILES}, {BATCH}{SCRIPT}")
        for index in range(FILES):
            to_pil_image(torch.rand(3, 24, 32)).resize((500, 375)).save(folder / f"{index}.jpg")
        real = measure(["train.py", str(REAL_STEPS * BATCH), str(BATCH), "1"], folder)
        epoch = float(real.output) * TRAINING / BATCH
        jobs = {
            "An epoch": (TRAINING, VALIDATION, 1),
            "4 short epochs": (TRAINING // 80, 1000, 4),
            "40 short epochs": (TRAINING // 80, 1000, 40),
        }
        runs = {title: dry_run(folder, *sizes) for title, sizes in jobs.items()}
    rows = [
        (title, f"{steps:,}", f"{used.seconds:.0f}", f"{used.memory / real.memory:.2f}", f"{used.scratch / 2**20:.0f}")
        for title, (used, steps) in runs.items()
    ]
    print(tabulate(rows, ("Job", "Steps", "Seconds", "Memory / real job's", "Scratch MiB"), "github"))
    print(f"\nA real step takes {float(real.output):.2f} s, so the epoch's training takes {epoch / 3600:.1f} hours.")
    print(f"The dry run is {epoch / runs['An epoch'][0].seconds:,.0f} times as fast.")


if __name__ == "__main__":
    main()
