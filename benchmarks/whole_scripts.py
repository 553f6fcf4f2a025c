"""How long a real run, Lightning's `fast_dev_run` and a dry run take to meet a fault in a whole script.

Needs Lightning. docs/other-tools.md has the result.
"""

from __future__ import annotations

import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from tabulate import tabulate

#: Four epochs of 100 steps, with a validation after the third. Its first argument names the fault to put in.
SCRIPT = """
import sys
import lightning, torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

fault, is_fast = sys.argv[1], "--fast" in sys.argv

class Scorer(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        convolutions = [nn.Conv2d(3, 64, 3), nn.ReLU(), nn.Conv2d(64, 64, 3), nn.ReLU(), nn.Conv2d(64, 64, 3)]
        self.features = nn.Sequential(*convolutions, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.BatchNorm1d(64))
        self.score = nn.Linear(32 if fault == "width" else 64, 1)

    def training_step(self, batch, _):
        return nn.functional.mse_loss(self.score(self.features(batch[0])), batch[1])

    def validation_step(self, batch, _):
        scores = self.score(self.features(batch[0]))
        scores = scores.squeeze() if fault == "squeeze" else scores[:, 0]
        self.log("loss", nn.functional.binary_cross_entropy_with_logits(scores, batch[1][:, 0]))

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), 0.01, momentum=0.9)
        steps = 380 if fault == "schedule" else 404
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.01, total_steps=steps)
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]

def loader(count):
    return DataLoader(TensorDataset(torch.randn(count, 3, 64, 64), torch.rand(count, 1)), 32)

trainer = lightning.Trainer(accelerator="cpu", max_epochs=4, check_val_every_n_epoch=3, fast_dev_run=is_fast)
trainer.fit(Scorer(), loader(3201 if fault == "last batch" else 3200), loader(161))
"""
FAULTS = ("width", "last batch", "squeeze", "schedule")


def timed(words: list[str], folder: str) -> tuple[subprocess.CompletedProcess[str], str]:
    start = time.perf_counter()
    done = subprocess.run([sys.executable, *words], cwd=folder, capture_output=True, text=True, check=False)
    return done, f"{time.perf_counter() - start:.0f} s"


def real_run(words: list[str], folder: str) -> str:
    done, seconds = timed(["train.py", *words], folder)
    return f"raises after {seconds}" if done.returncode else f"passes in {seconds}"


def dry_run(fault: str, folder: str) -> str:
    done, seconds = timed(["-m", "fxguard", "dry-run", "--format", "json", "train.py", fault], folder)
    errors = [finding["code"] for finding in json.loads(done.stdout)["findings"] if finding["severity"] == "error"]
    return f"{', '.join(errors) or f'exit status {done.returncode}'} after {seconds}"


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "train.py").write_text(SCRIPT)
        rows = [
            (fault, real_run([fault], folder), real_run([fault, "--fast"], folder), dry_run(fault, folder))
            for fault in FAULTS
        ]
    print(tabulate(rows, ("Fault", "Real run", "fast_dev_run", "Dry run"), "github"))


if __name__ == "__main__":
    main()
