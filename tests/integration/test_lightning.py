"""A LightningModule's own steps, and real runs of `Trainer.fit` under LightningGuard."""

import contextlib
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import fxguard
from fxguard import models_zoo

L = pytest.importorskip("lightning")
torchmetrics = pytest.importorskip("torchmetrics")
from fxguard.callbacks import LightningGuard, RunWouldFail  # noqa: E402

pytestmark = pytest.mark.libraries


class Scorer(L.LightningModule):
    def __init__(self, norm=nn.Identity):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(4, 3), norm(3), nn.Linear(3, 1))
        self.error = torchmetrics.MeanMetric()

    def forward(self, x):
        return self.net(x)

    def on_train_epoch_start(self):
        self.weight = 1 / (1 + self.trainer.current_epoch)

    def training_step(self, batch, batch_idx):
        loss = F.binary_cross_entropy_with_logits(self(batch[0]).squeeze(), batch[1])
        self.error(loss)
        self.log_dict({"loss": loss, "error": self.error}, prog_bar=self.trainer.is_global_zero)
        return {"loss": loss * getattr(self, "weight", 1)}

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", F.binary_cross_entropy_with_logits(self(batch[0]).squeeze(), batch[1]))

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


def loader(count, size=4):
    generator = torch.Generator().manual_seed(0)
    return DataLoader(TensorDataset(torch.randn(count, 4, generator=generator), torch.arange(count) % 2.0), size)


def trainer(*callbacks, **options):
    quiet = {
        "logger": False,
        "enable_checkpointing": False,
        "enable_progress_bar": False,
        "enable_model_summary": False,
    }
    return L.Trainer(**{"accelerator": "cpu", "max_epochs": 2, "callbacks": list(callbacks), **quiet, **options})


@pytest.fixture(autouse=True)
def every_loader_is_checked():
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "fxguard")
        yield


def test_a_loader_is_enough_to_run_both_steps():
    model = Scorer()
    report = fxguard.check(model, loader(9))
    assert list(report.failing) == [1] and {f.modes for f in report.findings} == {("train",), ("eval",)}, report
    assert "through training_step and validation_step" in report.scope
    assert model.error.weight == 0 and model._trainer is None
    assert fxguard.check(model, loader(10)).ok


def test_the_scope_says_when_only_forward_ran():
    report = fxguard.check(Scorer(), torch.randn(4, 4), batch=4)
    assert report.ok and "only forward ran" in report.scope


def test_the_patched_module_can_be_fitted():
    patched, report = fxguard.transform(Scorer(nn.BatchNorm1d), loader(9))
    assert report.ok and len(report.findings) == 3, report
    run = trainer()
    run.fit(patched, loader(9), loader(9))
    assert run.global_step == 6


def test_manual_optimization_changes_no_weight():
    class Manual(Scorer):
        automatic_optimization = False

        def training_step(self, batch, batch_idx):
            self.manual_backward(super().training_step(batch, batch_idx)["loss"])
            self.optimizers().step()

    model = Manual()
    before = model.net[0].weight.clone()
    assert list(fxguard.check(model, loader(9), mode="train").failing) == [1]
    assert torch.equal(model.net[0].weight, before)


@pytest.mark.parametrize(("train", "val", "sanity"), [(9, 8, 2), (8, 13, 2), (8, 13, 0)])
def test_the_guard_stops_a_run_before_its_first_step(train, val, sanity):
    with pytest.raises(ValueError, match="size"):
        trainer().fit(Scorer(), loader(train), loader(val))
    run = trainer(LightningGuard(), num_sanity_val_steps=sanity)
    with pytest.raises(RunWouldFail, match="squeeze") as stop:
        run.fit(Scorer(), loader(train), loader(val))
    assert run.global_step == 0 and list(stop.value.report.failing) == [1]


def test_the_guard_changes_nothing_in_a_healthy_run():
    def fitted(*callbacks):
        torch.manual_seed(0)
        model, run = Scorer(nn.BatchNorm1d), trainer(*callbacks)
        run.fit(model, DataLoader(loader(10).dataset, 4, shuffle=True), loader(10))
        return model.state_dict(), dict(run.callback_metrics)

    guard = LightningGuard(repair=True)
    torch.testing.assert_close(fitted(guard), fitted(), rtol=0, atol=0)
    assert [report.modes for report in guard.reports] == [("eval",), ("train",)]


@pytest.mark.parametrize(
    ("precision", "norm"),
    [
        ("32-true", nn.SyncBatchNorm),
        ("bf16-mixed", nn.BatchNorm1d),
        ("bf16-true", nn.SyncBatchNorm),
        ("64-true", nn.BatchNorm1d),
    ],
)
def test_a_repaired_run_completes_and_resumes(precision, norm, tmp_path):
    first = trainer(LightningGuard(repair=True), precision=precision, max_epochs=1, sync_batchnorm=True)
    first.fit(Scorer(norm), loader(9), loader(5))
    first.save_checkpoint(tmp_path / "last.ckpt")
    model, second = Scorer(norm), trainer(LightningGuard(repair=True), precision=precision)
    second.fit(model, loader(9), loader(5), ckpt_path=tmp_path / "last.ckpt")
    assert second.global_step == 6 and all(weight.isfinite().all() for weight in model.parameters())


def test_the_guard_runs_under_the_runs_precision():
    class Exporting(Scorer):
        def training_step(self, batch, batch_idx):
            output = self(batch[0])
            if len(output) < 4:
                output.detach().numpy()  # numpy has no bfloat16
            return output.sum()

    trainer(LightningGuard()).fit(Exporting(), loader(10))
    with pytest.raises(RunWouldFail, match="BFloat16"):
        trainer(LightningGuard(), precision="bf16-mixed").fit(Exporting(), loader(10))


@pytest.mark.parametrize("limit", [{"limit_train_batches": 2}, {"max_steps": 2}, {"fast_dev_run": True}], ids=str)
def test_a_batch_that_the_run_never_reaches_does_not_stop_it(limit):
    run = trainer(LightningGuard(), **limit)
    run.fit(Scorer(), loader(9))
    assert run.global_step


class Contrast(Scorer):
    def __init__(self):
        super().__init__()
        self.moco = type(models_zoo.load("momentum_queue").model)(length=20)

    def training_step(self, batch, batch_idx):
        return self.moco(batch[0], batch[0] + 0.1).logsumexp(1).mean()


def test_a_queue_stops_the_run_with_its_step():
    with pytest.raises(RunWouldFail, match="step 3 of epoch 1"):
        trainer(LightningGuard(repair=True)).fit(Contrast(), loader(40, 8))


def test_state_that_a_hook_resets_is_followed_for_one_epoch():
    class Resetting(Contrast):
        def on_train_epoch_start(self):
            self.moco.cursor.zero_()

    with pytest.raises(RunWouldFail, match="step 1 of epoch 2"):
        trainer(LightningGuard()).fit(Contrast(), loader(16, 8))
    trainer(LightningGuard()).fit(Resetting(), loader(16, 8))


def test_a_hook_that_only_reads_the_state_does_not_end_the_search():
    class Reading(Contrast):
        def fill(self):
            return float(self.moco.cursor)

        def on_train_epoch_end(self):
            self.log("fill", self.fill())

    with pytest.raises(RunWouldFail, match="of epoch 2"):
        trainer(LightningGuard()).fit(Reading(), loader(16, 8))


def test_a_queue_may_be_filled_when_a_batch_ends():
    class Late(Contrast):
        def training_step(self, batch, batch_idx):
            return self(batch[0]).sum()

        def on_train_batch_end(self, outputs, batch, batch_idx):
            self.moco(batch[0], batch[0])

    with pytest.raises(RunWouldFail, match="FXG311"):
        trainer(LightningGuard()).fit(Late(), loader(40, 8))


@pytest.mark.parametrize(
    ("is_due", "when"),
    [
        (lambda module, index: index == 0, None),
        (lambda module, index: index % 2 == 0, "raises at batch 1"),
        (lambda module, index: module.global_step > 9, "step 3 of epoch 4"),
        (lambda module, index: module.current_epoch == 4, "step 3 of epoch 5"),
    ],
    ids=["first batch", "every other", "global_step", "current_epoch"],
)
def test_the_step_is_told_how_far_the_run_is(is_due, when):
    class Sampling(Scorer):
        def training_step(self, batch, batch_idx):
            output = self(batch[0])
            self.error(output.mean())
            return output.view(2, 2).sum() if is_due(self, batch_idx) else output.sum()

        def on_train_epoch_end(self):
            self.error.reset()

    with pytest.raises(RunWouldFail, match=when) if when else contextlib.nullcontext():
        trainer(LightningGuard(), max_epochs=6).fit(Sampling(), loader(9))


def test_a_step_that_skips_a_bad_batch_is_safe():
    class Skipping(Scorer):
        def training_step(self, batch, batch_idx):
            loss = self(batch[0]).std()
            self.log("loss", loss)
            return loss if loss.isfinite() else None

    trainer(LightningGuard()).fit(Skipping(), loader(9))


def test_the_real_scheduler_is_not_stepped():
    class Manual(Scorer):
        def __init__(self):
            super().__init__()
            self.automatic_optimization = False

        def training_step(self, batch, batch_idx):
            self.manual_backward(self(batch[0]).sum())
            self.optimizers().optimizer.step()
            self.trainer.lr_scheduler_configs[0].scheduler.step()

        def configure_optimizers(self):
            optimizer = super().configure_optimizers()
            return [optimizer], [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)]

    run = trainer(LightningGuard())
    run.fit(Manual(), loader(8))
    assert run.optimizers[0].param_groups[0]["lr"] == 0.1 * 0.5**4


def test_a_reloaded_loader_is_checked_again():
    class Growing(Scorer):
        def train_dataloader(self):
            return loader(8 + self.current_epoch)

    run = trainer(LightningGuard(), reload_dataloaders_every_n_epochs=1)
    with pytest.raises(RunWouldFail):
        run.fit(Growing())
    assert run.global_step == 2


def test_a_loader_that_cannot_be_read_gets_a_warning():
    with pytest.warns(RuntimeWarning, match="did not check the training loader: its batches come from a dict"):

        class Combined(Scorer):
            def training_step(self, batch, batch_idx):
                return super().training_step(batch["a"], batch_idx)

        trainer(LightningGuard()).fit(Combined(), {"a": loader(8), "b": loader(8)})


def test_a_guard_refuses_bad_options_at_once():
    with pytest.raises(fxguard.UsageError, match="leave loss out"):
        LightningGuard(loss=F.mse_loss)
    with pytest.raises(fxguard.UsageError, match="unknown rule"):
        LightningGuard(ignore="nothing")


def test_a_run_that_resumes_within_an_epoch_is_not_stopped_for_the_order_of_its_steps(tmp_path):
    class Cycling(Scorer):
        def __init__(self):
            super().__init__()
            self.register_buffer("seen", torch.zeros((), dtype=torch.long))

        def training_step(self, batch, batch_idx):
            start = int(self.seen)
            self.seen += len(batch[0])
            return (self(batch[0])[:, 0] @ torch.ones(12)[start : start + len(batch[0])]).sum()

    saving = L.pytorch.callbacks.ModelCheckpoint(tmp_path, "{step}", save_top_k=-1, every_n_train_steps=1)
    trainer(saving, enable_checkpointing=True, max_epochs=1).fit(Cycling(), loader(10))
    with pytest.warns(RuntimeWarning, match="resumes within an epoch"):
        trainer(LightningGuard(), max_epochs=1).fit(Cycling(), loader(10), ckpt_path=tmp_path / "step=1.ckpt")


def test_a_batch_size_is_advised_only_if_it_suits_the_validation_loader_too():
    def advice(validation):
        with pytest.raises(RunWouldFail) as stop:
            trainer(LightningGuard(), num_sanity_val_steps=0).fit(Scorer(), loader(33, 8), validation)
        return " ".join(stop.value.report.notes)

    assert "a batch size of 7 or 9 for this data set." in advice(loader(64, 4))
    assert "a batch size of 6 or 10 for this data set and the validation loader." in advice(loader(64, 8))
