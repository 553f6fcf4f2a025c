"""Real runs of transformers' `Trainer.train` under TrainerGuard, and the loaders of other libraries."""

import collections
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

import fxguard
import pretend_gpu
from support import needs_script

transformers = pytest.importorskip("transformers")
accelerate = pytest.importorskip("accelerate")
from fxguard.callbacks import RunWouldFail, TrainerGuard  # noqa: E402

pytestmark = pytest.mark.libraries


@pytest.fixture(autouse=True)
def every_loader_is_checked(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "fxguard")
        yield
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)


def trainer(model, data, *callbacks, cls=transformers.Trainer, held_out=None, collate=None, **options):
    options = {"num_train_epochs": 2, "save_strategy": "no", "per_device_train_batch_size": 4, **options}
    options["eval_strategy"] = "epoch" if held_out else "no"
    arguments = transformers.TrainingArguments("out", use_cpu=True, report_to=[], disable_tqdm=True, **options)
    return cls(model, arguments, collate, data, held_out, callbacks=list(callbacks))


class Tabular(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(4, 6), nn.BatchNorm1d(6), nn.Linear(6, 1))

    def forward(self, x, labels):
        logits = self.net(x).squeeze()
        return {"loss": F.binary_cross_entropy_with_logits(logits, labels), "logits": logits}


def table(count):
    generator = torch.Generator().manual_seed(0)
    return [{"x": torch.randn(4, generator=generator), "labels": n % 2.0} for n in range(count)]


def bert():
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    return transformers.BertForSequenceClassification(transformers.BertConfig(vocab_size=50, **sizes))


def padded(samples):
    ids = nn.utils.rnn.pad_sequence([sample["input_ids"] for sample in samples], batch_first=True)
    labels = torch.tensor([sample["labels"] for sample in samples])
    return transformers.BatchEncoding({"input_ids": ids, "attention_mask": (ids > 0).long(), "labels": labels})


def test_one_long_document_stops_the_run():
    documents = [{"input_ids": torch.randint(1, 50, (5 + n % 9,)), "labels": n % 2} for n in range(30)]
    assert trainer(bert(), documents, TrainerGuard(), collate=padded).train().global_step == 16
    documents[17]["input_ids"] = torch.randint(1, 50, (602,))
    run = trainer(bert(), documents, TrainerGuard(repair=True), collate=padded)
    with pytest.raises(RunWouldFail, match="sample 17 is the longest"):
        run.train()
    assert run.state.global_step == 0


@pytest.mark.parametrize(("train", "held_out"), [(9, 8), (8, 9)])
def test_the_guard_stops_a_run_before_its_first_step(train, held_out):
    with pytest.raises(ValueError, match="size|more than 1 value"):
        trainer(Tabular(), table(train), held_out=table(held_out)).train()
    run = trainer(Tabular(), table(train), TrainerGuard(), held_out=table(held_out))
    with pytest.raises(RunWouldFail) as stop:
        run.train()
    assert run.state.global_step == 0 and list(stop.value.report.failing) == [1]


@pytest.mark.parametrize("bf16", [False, True])
def test_a_repaired_run_completes_and_resumes(bf16):
    def run(**options):
        return trainer(Tabular(), table(9), TrainerGuard(repair=True), held_out=table(9), bf16=bf16, **options)

    assert run(num_train_epochs=1, save_strategy="epoch").train().global_step == 3
    resumed = run()
    assert resumed.train(resume_from_checkpoint=True).global_step == 6
    assert all(weight.isfinite().all() for weight in resumed.model.parameters())


def test_the_guard_changes_nothing_in_a_healthy_run():
    class Logging(transformers.Trainer):
        def __init__(self, *args, **kwargs):
            super().__init__(*args, **kwargs)
            self.sizes = collections.deque()

        def compute_loss(self, model, inputs, *args, **kwargs):
            self.sizes.append(len(inputs["x"]))
            self.log({"rows": len(inputs["x"])})
            return super().compute_loss(model, inputs, *args, **kwargs)

    def trained(*callbacks):
        torch.manual_seed(0)
        run = trainer(Tabular(), table(10), *callbacks, cls=Logging, held_out=table(10))
        run.train()
        return run.model.state_dict(), list(run.sizes), len(run.state.log_history)

    torch.testing.assert_close(trained(TrainerGuard(repair=True)), trained(), rtol=0, atol=0)


def test_a_fault_in_the_trainers_own_loss_stops_a_repairing_run():
    class Spreading(transformers.Trainer):
        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            return model(**inputs)["loss"] + inputs["x"].std(0).sum()

    with pytest.raises(RunWouldFail) as stop:
        trainer(Tabular(), table(9), TrainerGuard(repair=True), cls=Spreading).train()
    assert [f.location.file for f in stop.value.report.findings if not f.fixed] == [__file__]


def test_a_cursor_that_the_trainer_keeps_is_followed():
    class Queueing(transformers.Trainer):
        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            self.keys[self.cursor : self.cursor + len(inputs["x"])] = inputs["x"]
            self.cursor = (self.cursor + len(inputs["x"])) % len(self.keys)
            return model(**inputs)["loss"]

    run = trainer(Tabular(), table(8), TrainerGuard(), cls=Queueing)
    run.cursor, run.keys = 0, torch.zeros(14, 4)
    with pytest.raises(RunWouldFail, match="step 2 of epoch 2"):
        run.train()
    assert run.cursor == 0 and not run.keys.any()


def test_a_stream_has_its_own_sizes_on_one_rank():
    class Stream(torch.utils.data.IterableDataset):
        def __iter__(self):
            return iter(table(10))

    guard = TrainerGuard()
    trainer(Tabular(), Stream(), guard, max_steps=5).train()
    assert list(guard.reports[0].checked) == [2, 4]


def test_a_training_step_of_the_trainers_own_gets_a_warning():
    class Stepping(transformers.Trainer):
        def training_step(self, *args):
            return super().training_step(*args)

    with pytest.warns(RuntimeWarning, match="Stepping.training_step"):
        trainer(Tabular(), table(8), TrainerGuard(), cls=Stepping).train()


@pytest.mark.parametrize("even_batches", [True, False])
@pytest.mark.parametrize("rank", [0, 1])
def test_the_sizes_of_accelerates_shards_are_those_that_it_yields(even_batches, rank):
    accelerate.PartialState(cpu=True)
    whole = DataLoader(torch.randn(13, 4), 4, shuffle=True)
    shard = accelerate.data_loader.prepare_data_loader(whole, None, 2, rank, even_batches=even_batches)
    assert set(fxguard.check(nn.Linear(4, 2), shard).checked) == {len(batch) for batch in shard}


@needs_script  # torch_geometric, to be imported
def test_a_batch_of_graphs_is_taken_whole():
    geometric = pytest.importorskip("torch_geometric")

    class Pooling(nn.Module):
        def __init__(self):
            super().__init__()
            self.conv, self.norm = geometric.nn.GCNConv(3, 4), nn.BatchNorm1d(4)

        def forward(self, graphs):
            return self.norm(geometric.nn.global_mean_pool(self.conv(graphs.x, graphs.edge_index), graphs.batch))

    def step(model, graphs):
        return F.cross_entropy(model(graphs), graphs.y)

    def graph(nodes):
        return geometric.data.Data(torch.randn(nodes, 3), torch.randint(nodes, (2, 6)), y=torch.tensor([nodes % 4]))

    graphs = [graph(3 + n % 5) for n in range(17)]
    loader = geometric.loader.DataLoader(graphs, 4)
    assert list(fxguard.check(Pooling(), loader).failing) == [1]
    patched, report = fxguard.transform(Pooling(), loader, step=step)
    assert report.ok and all(step(patched, batch).isfinite() for batch in loader), report
    graphs[6].y[0] = 4
    assert 6 in [finding.sample for finding in fxguard.check(Pooling(), loader, step=step).findings]


class Packing(nn.Module):
    def __init__(self):
        super().__init__()
        self.rnn, self.norm = nn.GRU(4, 2, batch_first=True), nn.BatchNorm1d(2)

    def forward(self, x, lengths, labels):
        packed = nn.utils.rnn.pack_padded_sequence(x, lengths, batch_first=True, enforce_sorted=False)
        return {"loss": F.cross_entropy(self.norm(self.rnn(packed)[1][0]), labels)}


class KeepsLengths(transformers.Trainer):
    def _prepare_inputs(self, inputs):
        return {**super()._prepare_inputs(inputs), "lengths": inputs["lengths"].cpu()}


def test_a_trainer_that_moves_the_batch_in_its_own_way(monkeypatch):
    data = [{"x": torch.randn(3, 4), "lengths": 1 + n % 3, "labels": n % 2} for n in range(9)]
    with pretend_gpu.machine():
        run = trainer(Packing(), data, TrainerGuard(), cls=KeepsLengths)
        monkeypatch.setattr(type(run.args), "device", torch.device("cuda", 0))
        run.accelerator.device_placement = False
        run.model.cuda()
        with pytest.raises(RunWouldFail, match="FXG101"):
            run.train()


def test_a_layer_in_eval_mode_is_checked_as_the_trainer_will_run_it():
    model = Tabular()
    model.net[1].eval()
    with pytest.raises(RunWouldFail, match="BatchNorm"):
        trainer(model, table(9), TrainerGuard()).train()


def test_weights_that_a_later_epoch_unfreezes_are_checked_then():
    class Rooted(nn.Linear):
        def forward(self, x, labels):
            return {"loss": self.head(super().forward(x).var(0, correction=0).sqrt()).sum()}

    class Thawing(transformers.TrainerCallback):
        def on_epoch_begin(self, args, state, control, model, **kwargs):
            model.requires_grad_(True) if state.epoch >= 1 else None

    model = Rooted(4, 4).requires_grad_(False)
    model.head = nn.Linear(4, 1)
    run = trainer(model, table(9), TrainerGuard(), Thawing())
    with pytest.raises(RunWouldFail, match="gradient"):
        run.train()
    assert run.state.global_step == 3


def test_a_loss_that_uses_the_trainers_parts_changes_none():
    class Meddling(transformers.Trainer):
        def compute_loss(self, model, inputs, **kwargs):
            self.optimizer.param_groups[0]["uses"] = self.optimizer.param_groups[0].get("uses", 0) + 1
            self.args.uses = getattr(self.args, "uses", 0) + 1
            super().log({"uses": 1})
            self.accelerator.uses = getattr(self.accelerator, "uses", 0) + 1
            return super().compute_loss(model, inputs, **kwargs)

    (run := trainer(Tabular(), table(8), TrainerGuard(), cls=Meddling)).train()
    assert run.accelerator.uses == run.optimizer.param_groups[0]["uses"] == run.args.uses == 4
    assert sum("uses" in entry for entry in run.state.log_history) == 4


def test_a_value_that_a_callback_sets_at_each_step_is_there():
    class Tempered(Tabular):
        temperature = 0.0

        def forward(self, x, labels):
            return super().forward(x * self.temperature / self.temperature, labels)

    class Heating(transformers.TrainerCallback):
        def on_step_begin(self, args, state, control, model, **kwargs):
            model.temperature = 1.0

    run = trainer(Tempered(), table(8), guard := TrainerGuard(), Heating(), held_out=table(8))
    assert run.train().global_step == 4 and [report.ok for report in guard.reports] == [True, True]
