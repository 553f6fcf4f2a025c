"""LightningGuard lets each healthy run end as it would have, though it calls steps without Lightning's loop."""

import os
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from support import contents_of

L = pytest.importorskip("lightning")
from lightning.pytorch.callbacks import BackboneFinetuning  # noqa: E402
from lightning.pytorch.loggers import CSVLogger  # noqa: E402

from fxguard.callbacks import LightningGuard, RunWouldFail  # noqa: E402

pytestmark = pytest.mark.libraries


def loader(count=9, void=None):
    generator = torch.Generator().manual_seed(0)
    labels = torch.arange(count) % 3
    if void is not None:
        labels[void] = 255
    return DataLoader(TensorDataset(torch.randn(count, 4, generator=generator), labels), 4)


def trainer(*callbacks, **options):
    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
    return L.Trainer(**{"accelerator": "cpu", "max_epochs": 3, "callbacks": list(callbacks), **quiet, **options})


class Plain(L.LightningModule):
    def __init__(self, norm=nn.Identity):
        super().__init__()
        self.backbone, self.head = nn.Sequential(nn.Linear(4, 4), norm(4)), nn.Linear(4, 3)

    def forward(self, x):
        return self.head(self.backbone(x))

    def loss(self, batch):
        return F.cross_entropy(self(batch[0]), batch[1])

    def training_step(self, batch, batch_idx):
        return self.loss(batch)

    def configure_optimizers(self):
        return torch.optim.Adam([weight for weight in self.parameters() if weight.requires_grad], 0.01)


def warnings_of_a_healthy_run(make, *callbacks, data=None, **options):
    """The guard's. The run must end with the weights that it has without the guard."""

    def fitted(*guard):
        torch.manual_seed(0)
        trainer(*guard, *callbacks, **options).fit(
            model := make(), **(data() if data else {"train_dataloaders": loader()})
        )
        return model.state_dict()

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.testing.assert_close(fitted(LightningGuard()), fitted(), rtol=0, atol=0)
    return [str(warning.message) for warning in caught if "fxguard" in str(warning.message)]


def with_validation():
    return {"train_dataloaders": loader(), "val_dataloaders": loader()}


@pytest.mark.parametrize("hook", ["on_before_batch_transfer", "transfer_batch_to_device", "on_after_batch_transfer"])
def test_a_data_modules_hook_is_run_on_a_copy_of_it(hook):
    def remap(self, batch, *_):
        self.rows += len(batch[0]) * self.trainer.training
        return batch[0], batch[1].masked_fill(batch[1] == 255, 0)

    class Counting(Plain):
        def training_step(self, batch, batch_idx):
            self.trainer.datamodule.steps.append(batch_idx)
            return self.loss(batch)

    def data():
        made.append(Data())
        made[-1].rows, made[-1].steps = 0, []
        return {"datamodule": made[-1]}

    made, Data = [], type("Data", (L.LightningDataModule,), {hook: remap, "train_dataloader": lambda _: loader(void=5)})
    assert not warnings_of_a_healthy_run(Counting, data=data)
    assert [(each.rows, each.steps) for each in made] == [(27, [0, 1, 2] * 3)] * 2


def test_a_callback_may_change_the_batch():
    class Remapping(L.Callback):
        def on_train_batch_start(self, trainer, module, batch, batch_idx):
            batch[1].masked_fill_(batch[1] == 255, 0)

    assert not warnings_of_a_healthy_run(Plain, Remapping(), data=lambda: {"train_dataloaders": loader(void=5)})


class ReadsItsLog(Plain):
    def training_step(self, batch, batch_idx):
        before = float(self.trainer.callback_metrics["loss"]) if self.global_step else 0.0
        self.log("loss", loss := self.loss(batch))
        return loss + before


class Adversaries(Plain):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        for optimizer in self.optimizers():
            with optimizer.toggle_model():
                optimizer.step(lambda: self.manual_backward(self.loss(batch)))
                optimizer.zero_grad()

    def configure_optimizers(self):
        return [torch.optim.Adam(part.parameters()) for part in (self.backbone, self.head)]


class FrozenWhole(Plain):
    def __init__(self):
        super().__init__(nn.BatchNorm1d)
        self.eval()  # Lightning leaves it so


class ChangesItsRate(Plain):
    def training_step(self, batch, batch_idx):
        self.trainer.strategy.optimizers[0].param_groups[0]["lr"] *= 0.5
        return self.loss(batch)


@pytest.mark.parametrize("make", [ReadsItsLog, Adversaries, FrozenWhole, ChangesItsRate])
def test_a_step_that_uses_its_trainer_is_checked(make):
    assert not warnings_of_a_healthy_run(make)


def test_predictions_in_the_loggers_folder_are_the_runs_alone(tmp_path):
    class Writing(Plain):
        def training_step(self, batch, batch_idx):
            assert isinstance(self.logger, CSVLogger) and self.trainer.log_dir == self.logger.log_dir
            self.logger.log_metrics({"rows": len(batch[0])})
            with open(os.path.join(self.logger.log_dir, "rows"), "a") as file:
                print(len(batch[0]), file=file)
            return self.loss(batch)

    trainer(guard := LightningGuard(), logger=CSVLogger(tmp_path, "", ""), max_epochs=1).fit(Writing(), loader())
    files = contents_of(tmp_path)
    assert guard.reports[0].ok and files["rows"] == b"4\n4\n1\n" and len(files["metrics.csv"].splitlines()) == 4


class MadeByAHook(Plain):
    def on_train_epoch_end(self):
        self.weight = 0.5

    def training_step(self, batch, batch_idx):
        return self.loss(batch) * (self.weight if self.current_epoch else 1)


class FilledByAHook(Plain):
    centres = torch.empty(0)

    def on_train_epoch_end(self):
        self.centres = torch.ones(3)

    def training_step(self, batch, batch_idx):
        return self.loss(batch) + ((self(batch[0]) @ self.centres).sum() if self.current_epoch else 0)


class CountedAfterBackward(Plain):
    def __init__(self):
        super().__init__()
        self.register_buffer("norm", torch.zeros(()))

    def on_after_backward(self):
        self.norm.add_(self.head.weight.grad.norm())

    def training_step(self, batch, batch_idx):
        return self.loss(batch) * (self.norm / self.norm if self.global_step else 1)


@pytest.mark.parametrize("make", [MadeByAHook, FilledByAHook, CountedAfterBackward])
def test_a_later_step_that_rests_on_a_skipped_hook_is_undecided(make):
    (warning,) = warnings_of_a_healthy_run(make)
    assert "undecided" in warning and "hook" in warning


def test_a_step_that_cannot_run_without_the_loop_is_not_blamed():
    class Peeking(Plain):
        def training_step(self, batch, batch_idx):
            return self.loss(batch) * (1 if self.trainer.__class__ is L.Trainer else None)

    (warning,) = warnings_of_a_healthy_run(Peeking)
    assert "may well be right" in warning and "Mend" not in warning


def precision(model, batch):
    chosen = model(batch[0])[:, 0] > 1e9
    return (chosen & (batch[1] == 0)).sum() / chosen.sum() if len(chosen) == 1 else torch.tensor(0.5)


RESULTS = {
    "mapping": lambda model, batch: {"val_loss": model.loss(batch), "precision": precision(model, batch)},
    "alone": lambda model, batch: precision(model, batch),
    "kept": lambda model, batch: model.__dict__.setdefault("kept", []).append(precision(model, batch)),
}


@pytest.mark.parametrize("result", RESULTS)
def test_a_figure_may_be_nan(result):
    class Validated(Plain):
        def validation_step(self, batch, batch_idx):
            return RESULTS[result](self, batch)

    assert not warnings_of_a_healthy_run(Validated, data=with_validation)


def test_a_validation_loss_may_not():
    class Validated(Plain):
        def validation_step(self, batch, batch_idx):
            loss = self(batch[0]).std(0).sum()
            return loss  # noqa: RET504

    with pytest.raises(RunWouldFail, match="NaN"):
        trainer(LightningGuard()).fit(Validated(), loader(), loader())


def test_validation_that_needs_training_first_is_checked_after_it():
    class Calibrated(Plain):
        scale = 0.0

        def on_train_batch_end(self, *_):
            self.scale = 1.0

        def validation_step(self, batch, batch_idx):
            self.log("val_loss", self.loss(batch) * self.scale / self.scale)

    assert not warnings_of_a_healthy_run(Calibrated, data=with_validation)


class Squeezing(Plain):
    def test_step(self, batch, batch_idx, dataloader_idx=0):
        self.log("loss", F.cross_entropy(self(batch[0]).squeeze(), batch[1]).expand(len(batch[0])).mean())
        F.binary_cross_entropy_with_logits(self(batch[0])[:, :1].squeeze(), batch[1].float())

    def predict_step(self, batch):
        return self(batch[0]).squeeze()


@pytest.mark.parametrize("stage", ["test", "predict"])
def test_the_other_stages_are_checked_and_repaired(stage):
    with pytest.raises(RunWouldFail, match=f"{stage}_step"):
        getattr(trainer(LightningGuard()), stage)(Squeezing(), loader())
    getattr(trainer(guard := LightningGuard(repair=True)), stage)(Squeezing(), loader())
    assert [report.ok for report in guard.reports] == [True]


def test_each_test_loader_is_checked():
    with pytest.raises(RunWouldFail):
        trainer(guard := LightningGuard()).test(Squeezing(), [loader(8), loader(9)])
    assert [report.ok for report in guard.reports] == [True, False]


def test_layers_that_a_later_epoch_unfreezes_are_checked_then():
    def fit(guard):
        run = trainer(guard, BackboneFinetuning(1, train_bn=False), Thawing(), max_epochs=4)
        run.fit(Plain(nn.BatchNorm1d), loader())
        return run

    class Thawing(L.Callback):
        def on_train_epoch_start(self, trainer, module):
            module.backbone.train(trainer.current_epoch >= 2)

    with pytest.raises(RunWouldFail, match="BatchNorm"):
        fit(guard := LightningGuard())
    assert [report.ok for report in guard.reports] == [True, True, False]
    assert fit(guard := LightningGuard(repair=True)).global_step == 12 and len(guard.reports) == 3


class FillsByIndex(Plain):
    def validation_step(self, batch, batch_idx):
        torch.zeros(9, 3)[batch_idx * 4 : (batch_idx + 1) * 4].copy_(self(batch[0]).view(-1, 3) @ torch.eye(3))
        assert len(range(9)[batch_idx * 4 : (batch_idx + 1) * 4]) == len(batch[0]) or len(batch[0]) not in (1, 4)


class SkipsTheLastBatch(Plain):
    def __init__(self):
        super().__init__(nn.BatchNorm1d)

    def training_step(self, batch, batch_idx):
        return None if self.trainer.is_last_batch else self.loss(batch)


class StartsAtZero(Plain):
    def __init__(self):
        super().__init__()
        nn.init.zeros_(self.head.weight)

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", self.loss(batch) * self.head.weight.norm() / self.head.weight.norm())


@pytest.mark.parametrize("make", [FillsByIndex, SkipsTheLastBatch, StartsAtZero])
def test_a_step_is_checked_at_its_real_place_in_the_run(make):
    assert not warnings_of_a_healthy_run(make, data=with_validation)


class ReadsAdamsState(Plain):
    def training_step(self, batch, batch_idx):
        if self.global_step:
            torch.stack([state["exp_avg"].norm() for state in self.trainer.optimizers[0].state.values()])
        return self.loss(batch)


class ReadsAFigureOfTheLastEpoch(Plain):
    def on_train_epoch_end(self):
        self.log("weight", 2.0)

    def training_step(self, batch, batch_idx):
        weight = torch.as_tensor(self.trainer.callback_metrics.get("weight", 0.0) if self.current_epoch else 1.0)
        return self.loss(batch) * (1 / float(weight))


class DiffersAfterTheFirstBatch(Plain):
    def on_after_backward(self):
        self.norm = 1.0

    def training_step(self, batch, batch_idx):
        return self.loss(batch) * (self.norm if batch_idx else 1)


@pytest.mark.parametrize("make", [ReadsAdamsState, ReadsAFigureOfTheLastEpoch, DiffersAfterTheFirstBatch])
def test_a_step_that_rests_on_the_loop_is_undecided(make):
    (warning,) = warnings_of_a_healthy_run(make)
    assert "undecided" in warning


def test_a_list_of_outputs_does_not_put_the_stop_off():
    class Collecting(Plain):
        outputs = []

        def validation_step(self, batch, batch_idx):
            self.outputs.append(self(batch[0]).squeeze().argmax(1))

        def on_validation_epoch_end(self):
            self.outputs.clear()

    with pytest.raises(RunWouldFail):
        (run := trainer(LightningGuard())).fit(Collecting(), loader(), loader())
    assert run.global_step == 0


def test_a_layer_that_a_flag_switches_in_is_checked_then():
    class Switching(Plain):
        def on_train_epoch_start(self):
            self.is_deep = self.current_epoch > 0

        def forward(self, x):
            return self.head(self.backbone(x) if self.is_deep else x)

    with pytest.raises(RunWouldFail, match="BatchNorm"):
        trainer(LightningGuard()).fit(Switching(nn.BatchNorm1d), loader())
