"""Dry runs of scripts that use a library's trainer or tracker."""

import json
from dataclasses import replace

import pytest

import projects
from dry_runs import LONG, dry_run, line_of, write
from support import contents_of, needs_landlock

pytestmark = [pytest.mark.libraries, needs_landlock, pytest.mark.usefixtures("project")]

LIGHTNING = """
    import lightning as L
    from fxguard.callbacks import LightningGuard

    class Net(L.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4))

        def training_step(self, batch, index):
            return self.net(batch).square().mean()

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters())

    guard = LightningGuard(repair=True)
    trainer = L.Trainer(max_epochs=3, accelerator="cpu", callbacks=[guard])
    trainer.fit(Net(), DataLoader(torch.randn(81, 4), 8))
    Net.load_from_checkpoint(trainer.checkpoint_callback.best_model_path)
    assert not guard.reports and trainer.global_step == 33
"""
TRANSFORMERS = """
    import transformers as T, wandb

    wandb.init(mode="online").log({"loss": 1})
    config = T.BertConfig(vocab_size=30, hidden_size=8, num_hidden_layers=1, num_attention_heads=1, intermediate_size=8)
    rows = [{"input_ids": torch.randint(30, (6,)), "labels": index % 2} for index in range(163)]

    def score(results):
        return {"right": (results.predictions.argmax(1) == results.label_ids).reshape(-1, 8).mean()}  # shows

    settings = T.TrainingArguments("out", eval_strategy="steps", eval_steps=50, save_steps=10, use_cpu=True)
    model = T.BertForSequenceClassification(config)
    T.Trainer(model, settings, train_dataset=rows, eval_dataset=rows, compute_metrics=score).train()
"""


def test_a_guard_in_a_lightning_script_makes_no_check_and_its_repairs_count(project):
    pytest.importorskip("lightning")
    report = dry_run(LIGHTNING, budgets=LONG)
    assert report.ok and [(each.code, each.fixed) for each in report.findings] == [("FXG101", True)]
    assert report.steps_replayed > 20 and list(contents_of(project)) == ["train.py"]


def test_a_trainer_of_transformers_is_followed_to_its_first_evaluation(project):
    for name in ("transformers", "accelerate", "wandb"):
        pytest.importorskip(name)
    report = dry_run(TRANSFORMERS, budgets=replace(LONG, attempts=1))
    (error,) = report.errors
    assert error.location.line == line_of("shows") and error.when.startswith("after 50 training steps")
    assert "Its last batch has 3 rows, and the others 8" in error.when
    assert report.steps_replayed > 30 and list(contents_of(project)) == ["train.py"]


def test_lightnings_own_ranks_run_on_the_gpus_that_it_asks_for():
    start = 'accelerator="gpu", devices=2, strategy="ddp_fork", precision="16-mixed"'
    script = LIGHTNING.replace('accelerator="cpu", callbacks=[guard]', start).replace("randn(81,", "randn(162,")
    report = dry_run(script.partition("    Net.load_from")[0], time_limit=200)
    assert [error.rule for error in report.errors] == ["batch-norm"], report.verdict
    assert report.finished and len(report.ranks) == 2 and "told of 2 GPUs" in report.scope


def test_accelerate_launches_its_ranks():
    write("""
        from accelerate import Accelerator

        accelerator = Accelerator()
        model, loader = accelerator.prepare(nn.Linear(4, 1), DataLoader(torch.randn(80, 4), 8))
        for x in loader:
            accelerator.backward(model(x).mean())
        if accelerator.is_main_process:
            accelerator.gather(x)  # alone
    """)
    status, out, err = projects.run(
        "dry-run -f json -m accelerate.commands.launch --multi_gpu --num_processes 2 train.py"
    )
    (finding,) = json.loads(out)["findings"]
    assert (status, finding["location"]["line"]) == (1, line_of("alone")) and "rank 1 ends after 5" in finding[
        "error"
    ], err
