"""What a dry run of several ranks costs in time and memory, against the same job on one rank.

Each rank trains ResNet-18 under DistributedDataParallel for the same number of steps, and names CUDA and NCCL.
"""

import json
import tempfile
from pathlib import Path

from dry_run import measure
from tabulate import tabulate

RANKS, STEPS, BATCH = (1, 2, 8, 16), 500, 16
SCRIPT = """
import os, torch, torchvision, torch.distributed as dist

dist.init_process_group("nccl")
device = int(os.environ["LOCAL_RANK"])

class Photos(torch.utils.data.Dataset):
    def __len__(self):
        return STEPS * BATCH * dist.get_world_size()

    def __getitem__(self, index):
        return torch.rand(3, 224, 224), index % 1000

model = torch.nn.parallel.DistributedDataParallel(torchvision.models.resnet18().cuda(device), device_ids=[device])
optimizer = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9)
sampler = torch.utils.data.DistributedSampler(Photos())
for images, labels in torch.utils.data.DataLoader(sampler.dataset, BATCH, sampler=sampler):
    loss = torch.nn.functional.cross_entropy(model(images.cuda(device)), labels.cuda(device))
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
if dist.get_rank() == 0:
    torch.save(model.module.state_dict(), "last.pt")
dist.destroy_process_group()
"""


def main() -> None:
    usages = {}
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "scratch").mkdir()
        (folder / "train.py").write_text(f"STEPS, BATCH = {STEPS}, {BATCH}{SCRIPT}")
        for ranks in RANKS:
            job = ["torchrun", "--nproc-per-node", str(ranks), "train.py"]
            usages[ranks] = measure(["-m", "fxguard", "dry-run", "--time-limit", "3000", "-f", "json", *job], folder)
            report = json.loads(usages[ranks].output)
            assert report["ok"], report
    alone, rows = usages[1], []
    for ranks, used in usages.items():
        time = f"{used.seconds:.0f}", f"{used.seconds / alone.seconds:.1f}"
        rows.append((ranks, *time, f"{used.memory / 2**30:.1f}", f"{used.memory / alone.memory:.1f}"))
    print(tabulate(rows, ("Ranks", "Seconds", "Time / one rank's", "Memory, GiB", "Memory / one rank's"), "github"))


if __name__ == "__main__":
    main()
