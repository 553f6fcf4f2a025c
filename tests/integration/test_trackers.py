"""Real trackers, an Accelerator and an LMDB store get nothing from a check, and work as before after it."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import fxguard
from support import caveats, contents_of, norm_net

pytestmark = pytest.mark.libraries
X = torch.randn(4, 4)


def check(log):
    def step(model, x):
        loss = model(x).square().mean()
        log(loss.item())
        return loss

    report = fxguard.check(norm_net(), X, step=step, batch=4, mode="train")
    assert list(report.failing) == [1] and not report.undecided and not caveats(report), report


def test_tensorboard(tmp_path):
    reading = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    from torch.utils.tensorboard import SummaryWriter

    def log(loss):
        writer.add_scalar("loss", loss, 0)
        writer.add_scalars("parts", {"loss": loss})
        with SummaryWriter(tmp_path / "new") as own:
            own.add_text("note", "made up")

    with SummaryWriter(tmp_path) as writer:
        check(log)
        writer.add_scalar("loss", 2.0, 0)
    events = reading.EventAccumulator(str(tmp_path)).Reload()
    assert [event.value for event in events.Scalars("loss")] == [2] and len(contents_of(tmp_path)) == 1


def test_wandb(tmp_path, monkeypatch):
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    for folder in ("DIR", "CACHE_DIR", "CONFIG_DIR", "DATA_DIR"):
        monkeypatch.setenv(f"WANDB_{folder}", str(tmp_path))
    wandb = pytest.importorskip("wandb")

    def log(loss):
        wandb.log({"made up": loss * wandb.config.scale})
        log_by_name({"made up": loss})
        run.summary["made up"] = run.config["made up"] = loss
        wandb.init(mode="offline").finish()

    with wandb.init(mode="offline", config={"scale": 2}) as run:
        log_by_name = run.log
        check(log)
        assert wandb.run is run and run.step == 0
        wandb.log({"really logged": 1})
    wandb.teardown()
    (record,) = (path.read_bytes() for path in tmp_path.glob("wandb/offline-run-*/*.wandb"))
    assert b"really logged" in record and b"made up" not in record


def test_mlflow(tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", (tmp_path / "runs").as_uri())
    mlflow = pytest.importorskip("mlflow")
    client, log_metric = mlflow.MlflowClient(), mlflow.log_metric

    def log(loss):
        log_metric("made up", loss)
        client.log_param(run_id, "made up", loss)
        with mlflow.start_run(nested=True):
            mlflow.log_metrics({"made up": loss})

    with mlflow.start_run() as run:
        run_id, before = run.info.run_id, contents_of(tmp_path)
        check(log)
        assert contents_of(tmp_path) == before and mlflow.active_run() is run
        mlflow.log_metric("real", 1)
    assert client.get_run(run_id).data.metrics == {"real": 1}


def test_a_data_set_opens_lmdb_with_its_defaults(tmp_path):
    lmdb = pytest.importorskip("lmdb")

    class Stored(list):
        store = None

        def __getitem__(self, index):
            self.store = self.store or lmdb.open(str(tmp_path))
            with self.store.begin() as reading:
                return torch.randn(4) * int(reading.get(b"scale"))

    with lmdb.open(str(tmp_path)) as store, store.begin(write=True) as writing:
        writing.put(b"scale", b"2")
    before = contents_of(tmp_path)
    assert list(fxguard.check(norm_net(), DataLoader(Stored(range(9)), 4)).failing) == [1]
    assert contents_of(tmp_path) == before


@pytest.mark.parametrize("has_scaler", [False, True])
def test_an_accelerator_trains_as_if_there_had_been_no_check(has_scaler):
    accelerate = pytest.importorskip("accelerate")

    def trained(is_checked):
        torch.manual_seed(0)
        accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
        accelerator, model = accelerate.Accelerator(cpu=True, gradient_accumulation_steps=3), nn.Linear(4, 2)
        if has_scaler:  # as mixed_precision="fp16" sets up on a GPU
            accelerator.state._mixed_precision, accelerator.native_amp = "fp16", True
            accelerator.scaler = torch.amp.GradScaler("cpu", 4.0, growth_interval=1)
        optimizer = torch.optim.Adam(model.parameters())
        schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
        loader = DataLoader(TensorDataset(torch.randn(21, 4), torch.arange(21) % 2), 4)
        model, optimizer, schedule, loader = accelerator.prepare(model, optimizer, schedule, loader)

        def step(model, batch):
            with accelerator.accumulate(model):
                accelerator.backward(loss := F.cross_entropy(model(batch[0]), batch[1]))
                if accelerator.sync_gradients:
                    accelerator.clip_grad_norm_(model.parameters(), 1.0)
                optimizer.step()
                schedule.step()
                optimizer.zero_grad()
            return loss

        for number, batch in enumerate(loader):
            if is_checked and number == 1:  # in the middle of an accumulation, and of a pass
                report = fxguard.check(model, batch, step=step, mode="train", batch=[1, 4])
                assert report.ok and not caveats(report), report
            step(model, batch)
        return model.weight, schedule.get_last_lr(), accelerator.scaler.get_scale() if has_scaler else 1

    try:
        torch.testing.assert_close(trained(True), trained(False), rtol=0, atol=0)
    finally:
        accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)


def test_pyplot(tmp_path, monkeypatch):
    plt = pytest.importorskip("matplotlib.pyplot")
    plt.switch_backend("agg")
    monkeypatch.setattr(plt, "show", lambda: pytest.fail("a made-up figure was shown"))

    def log(loss):
        assert not plt.get_fignums()
        plt.plot([loss])
        assert plt.figure() is not plt.figure()
        plt.savefig(tmp_path / "loss.png")
        plt.show()
        plt.close(1)

    curve = plt.figure().gca()
    try:
        check(log)
        assert plt.get_fignums() == [1] and plt.gca() is curve and not curve.lines and not contents_of(tmp_path)
    finally:
        plt.close("all")
