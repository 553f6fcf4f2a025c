"""One of two gloo ranks under a guard. Only rank 1 has the samples that fail. Usage: guarded_ranks.py LIBRARY"""

import os
import sys
import warnings

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

import fxguard
from fxguard import callbacks
from fxguard.emit.patch import plan_of

RANK = int(os.environ["RANK"])
warnings.filterwarnings("error", "fxguard")


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(4, 6), nn.BatchNorm1d(6), nn.Linear(6, 2))

    def forward(self, x, labels):
        logits = self.net(x)
        means = [torch.empty(2), torch.empty(2)]
        dist.all_gather(means, logits.detach().mean(0))  # a rank that ran this for real in its check would hang
        return {"loss": F.cross_entropy(logits - sum(means) / 2, labels), "logits": logits}


def loader():
    return DataLoader([{"x": torch.randn(4), "labels": n % 2} for n in range(9 if RANK else 10)], 4)


def fit(model, repair):
    import lightning

    class Module(lightning.LightningModule):
        def training_step(self, batch, batch_idx):
            loss = self.inner(**batch)["loss"]
            self.log("loss", loss, sync_dist=True)
            return loss

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    module = Module()
    module.inner = model
    lightning.Trainer(
        accelerator="cpu", devices=2, strategy="ddp", max_epochs=2, use_distributed_sampler=False, logger=False,
        enable_checkpointing=False, enable_progress_bar=False, callbacks=[callbacks.LightningGuard(repair)],
    ).fit(module, loader())  # fmt: skip


def train(model, repair):
    import transformers

    class Sharded(transformers.Trainer):
        def get_train_dataloader(self):
            return loader()

    arguments = transformers.TrainingArguments(
        "out", use_cpu=True, ddp_backend="gloo", num_train_epochs=2, save_strategy="no", report_to=[], disable_tqdm=True
    )
    Sharded(model, arguments, train_dataset=loader().dataset, callbacks=[callbacks.TrainerGuard(repair)]).train()


run = {"lightning": fit, "transformers": train}[sys.argv[1]]
try:
    run(Net(), repair=False)
    raise AssertionError("the run was not stopped")
except callbacks.RunWouldFail as stop:
    assert list(stop.report.failing) == [1]

model = Net()
run(model, repair=True)
results = [None, None]
dist.all_gather_object(results, ([site for site, _ in plan_of(model)], model.net[0].weight.tolist()))
assert results[0] == results[1] and len(results[0][0]) == 1, results

# With one row on this rank and more on the other, a synchronised layer works, and its check waits for no one.
synchronised = nn.SyncBatchNorm.convert_sync_batchnorm(Net())
assert not RANK or fxguard.check(synchronised, loader()).ok
dist.barrier()
dist.destroy_process_group()
