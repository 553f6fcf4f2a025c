"""A dry run finds what the real run would meet, however late, and says where, when and why."""

from dataclasses import replace
from pathlib import Path

import pytest

from dry_runs import LONG, NET, dry_run, line_of, only_error
from projects import needs_columns

pytestmark = pytest.mark.slow


@needs_columns
def test_a_squeeze_in_the_fifth_epochs_validation_is_explained_and_passed():
    report = dry_run(NET, """
        train_loader, val_loader = DataLoader(torch.randn(80, 4), 8), DataLoader(torch.randn(33, 4), 8)

        def validate():
            scores = []
            for x in val_loader:
                scores.append(model(x).squeeze())  # cause
            return torch.cat(scores).mean()  # shows

        for epoch in range(1, 11):
            for x in train_loader:
                update(model(x).sum())
            if epoch % 5 == 0:
                validate()
    """)  # fmt: skip
    error = only_error(report)
    assert (error.code, error.location.line, error.surfaces.line) == ("FXG201", line_of("cause"), line_of("shows"))
    assert error.when == (
        "after 50 training steps, in the fifth batch of the first pass over val_loader. "
        "Its last batch has 1 row, and the others 8"
    )
    assert "model(x).squeeze(-1)" in error.suggestion and error.columns
    assert report.finished and report.steps == 110


@pytest.mark.parametrize(
    ("loss", "code"),
    [
        ("model(x).view(8, 1).sum()", "FXG301"),
        ("model(x).topk(3, 0).values.sum()", "FXG304"),
        ("model(x).std()", "FXG302"),
    ],
)
def test_a_rule_explains_a_call_in_the_loops_own_code(loss, code):
    report = dry_run(NET, f"""
        for x in DataLoader(torch.randn(81, 4), 8):
            update({loss})  # cause
    """, budgets=LONG)  # fmt: skip
    error = only_error(report)
    assert (error.code, error.location.line, list(error.sizes), error.step) == (code, line_of("cause"), [1], 10)


def test_a_batch_size_that_is_written_into_the_model_is_explained():
    report = dry_run("""
        class Net(nn.Linear):
            def forward(self, x):
                return super().forward(x.view(8, 4))  # cause

        model = Net(4, 1)
        for x in DataLoader(torch.randn(83, 2, 2), 8):
            model(x).sum().backward()
    """)
    assert (only_error(report).code, only_error(report).location.line) == ("FXG301", line_of("cause"))


def test_each_fault_behind_a_repairable_one_is_reported_too():
    report = dry_run("""
        class Net(nn.Module):
            def __init__(self):
                super().__init__()
                self.norm, self.head = nn.BatchNorm1d(4), nn.Linear(4, 1)

            def forward(self, x):
                return self.head(self.norm(x))  # norm

        class Scorer(nn.Linear):
            def forward(self, x):
                return super().forward(x).squeeze()  # squeeze

        model, scorer = Net(), Scorer(4, 1)
        for x in DataLoader(torch.randn(41, 4), 8):
            model(x).sum().backward()
        torch.cat([scorer(x) for x in DataLoader(torch.randn(41, 4), 8)])
        torch.save(model.state_dict(), "last.pt")
        scorer.load_state_dict(torch.load("last.pt"))  # load
    """)
    found = [(error.code, error.location.line) for error in report.errors]
    assert found == [("FXG101", line_of("norm")), ("FXG201", line_of("squeeze")), ("FXG001", line_of("load"))]
    assert "Missing key" in report.errors[-1].error and not report.finished


@pytest.mark.parametrize("ids", ["torch.randint(700, (900, 1))", "torch.arange(900)[:, None]"], ids=["mixed", "sorted"])
def test_an_id_past_its_table_is_met_at_its_own_step(ids):
    report = dry_run(f"""
        ids = {ids}
        ids[702] = 700
        model = nn.Sequential(nn.Embedding(700, 2), nn.Flatten(), nn.Linear(2, 1))
        for ids in DataLoader(ids, 5):
            model(ids).sum().backward()  # shows
    """, budgets=replace(LONG, extremes_work=1000))  # fmt: skip
    assert report.steps_computed < 30
    error = only_error(report)
    assert (error.location.line, error.step) == (line_of("shows"), 140) and "its largest value so far" in error.when


def test_each_column_of_a_table_has_a_range_of_its_own():
    report = dry_run("""
        class Net(nn.Module):
            def __init__(self):
                super().__init__()
                self.users, self.days = nn.Embedding(1000, 2), nn.Embedding(7, 2)

            def forward(self, ids):
                return self.users(ids[:, 0]) + self.days(ids[:, 1])  # shows

        table, model = torch.stack([torch.randint(1000, (600,)), torch.randint(7, (600,))], 1), Net()
        table[555, 1] = 7
        for ids in DataLoader(table, 10):
            model(ids).sum().backward()
    """, budgets=LONG)  # fmt: skip
    assert (only_error(report).location.line, only_error(report).step) == (line_of("shows"), 55)


def test_a_row_that_is_all_padding_is_new():
    report = dry_run("""
        class Pooling(nn.Linear):
            def forward(self, x, mask):
                return (super().forward(x) * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)  # cause

        lengths, model = torch.randint(1, 101, (400, 1)), Pooling(4, 4)
        lengths[0], lengths[333], optimizer = 100, 0, torch.optim.SGD(model.parameters(), 0.1)
        for x, mask in DataLoader(TensorDataset(torch.randn(400, 100, 4), torch.arange(100) < lengths), 8):
            model(x, mask).mean().backward()
            optimizer.step()
    """, budgets=LONG)  # fmt: skip
    assert (only_error(report).location.line, only_error(report).step) == (line_of("cause"), 41)


@pytest.mark.parametrize("workers", [0, 1])
def test_a_sample_that_cannot_be_read_is_named(workers):
    report = dry_run(NET, f"""
        class Files(Dataset):
            def __len__(self):
                return 200

            def __getitem__(self, index):
                return torch.ones(4) * int("x" if index == 171 else index)  # cause

        for x in DataLoader(Files(), 8, num_workers={workers}):
            update(model(x).sum())
    """, budgets=LONG)  # fmt: skip
    error = only_error(report)
    assert (error.location.line, error.sample, error.message) == (line_of("cause"), 171, "The loader raises")
    assert error.error.startswith("ValueError: invalid literal") and "22nd batch of the first pass" in error.when


@pytest.mark.parametrize(
    "schedule",
    ["OneCycleLR(optimizer, 0.1, total_steps=150)", "LambdaLR(optimizer, lambda step: (1 - step / 150) ** 0.9)"],
)
def test_a_schedule_that_ends_too_soon(schedule):
    report = dry_run(NET, f"""
        schedule = torch.optim.lr_scheduler.{schedule}
        for step in range(200):
            update(model(torch.randn(8, 4)).sum())
            schedule.step()
    """, budgets=LONG)  # fmt: skip
    assert only_error(report).step in (150, 151)


def test_a_layer_that_is_unfrozen_late_is_computed_then():
    report = dry_run("""
        model = nn.Sequential(nn.Linear(4, 8), nn.Sigmoid(), nn.ReLU(inplace=True), nn.Linear(8, 1))
        model[0].requires_grad_(False)
        for epoch in range(12):
            model[0].requires_grad_(epoch >= 8)
            for x in DataLoader(torch.randn(40, 4), 8):
                model(x).sum().backward()  # shows
    """, budgets=LONG)  # fmt: skip
    error = only_error(report)
    assert error.location.line == line_of("shows") and "inplace operation" in error.error
    assert "ninth pass" in error.when and error.when.endswith("Sequential now trains 4 weights, and not 2")


@pytest.mark.parametrize(
    "change", ["model.append(nn.Linear(5, 5))", "model.insert(1, nn.Linear(5, 5))", "model[1] = nn.Linear(5, 5)"]
)
def test_a_layer_that_is_added_late_is_computed_then(change):
    report = dry_run(f"""
        model = nn.Sequential(nn.Linear(4, 4), nn.ReLU())
        for step in range(100):
            if step == 70:
                {change}
            model(torch.ones(8, 4)).sum().backward()  # shows
    """, budgets=LONG)  # fmt: skip
    assert (only_error(report).location.line, only_error(report).step) == (line_of("shows"), 70)


@pytest.mark.parametrize("is_due", ["step >= 70", "step >= 70 and step % 7 == 0"])
@pytest.mark.parametrize(
    ("late", "mark"),
    [
        ("loss = loss + (z[:, None] - z).square().sum(-1).sqrt().mean()", "late"),
        ("z.sum().backward()", "backward"),
        ("loss = loss + stale.sum()", "backward"),
    ],
)
def test_a_term_of_the_loss_that_begins_late_is_computed(late, mark, is_due):
    report = dry_run(NET, f"""
        critic, x = nn.Linear(1, 1), torch.randn(8, 4)
        judge = torch.optim.SGD(critic.parameters(), 0.1)
        for step in range(100):
            z = model(x)
            stale, loss = critic(z), z.mean()
            critic(z.detach()).sum().backward(), judge.step()
            if {is_due}:
                {late}  # late
            update(loss)
    """, budgets=LONG)  # fmt: skip
    assert only_error(report).location.line == line_of(mark) and 70 <= only_error(report).step <= 84


def test_a_data_set_that_changes_its_mode_is_read_again():
    report = dry_run(NET, """
        class Lessons(Dataset):
            def __init__(self):
                self.is_hard = False

            def __len__(self):
                return 80

            def __getitem__(self, index):
                return torch.ones(4) * (1 // (index - 55) if self.is_hard else 1)  # cause

        loader = DataLoader(Lessons(), 8)
        for epoch in range(10):
            loader.dataset.is_hard = epoch >= 7
            for x in loader:
                update(model(x).sum())
    """, budgets=LONG)  # fmt: skip
    assert (only_error(report).location.line, only_error(report).sample) == (line_of("cause"), 55)


def test_a_checkpoint_that_will_not_load_names_its_cause_and_no_batch():
    report = dry_run(NET, """
        import argparse
        for x in DataLoader(torch.randn(83, 4), 8):
            update(model(x).sum())
        torch.save({"settings": argparse.Namespace()}, "last.pt")
        torch.load("last.pt")
    """, budgets=LONG)  # fmt: skip
    assert "argparse.Namespace" in only_error(report).error and "last batch" not in only_error(report).when


@pytest.mark.parametrize(
    ("batches", "ending", "when"),
    [
        (5, "fail()", "at the end of the first"),
        (3, "fail()", "at the end of the first"),
        (5, "", "in the fifth batch of"),
    ],
)
def test_a_pass_that_a_trainer_has_left_is_over(batches, ending, when):
    Path("site-packages").mkdir()
    Path("site-packages/trainer.py").write_text(
        "def fit(step, loader, count):\n    batches = iter(loader)\n    [step(next(batches)) for _ in range(count)]\n"
    )
    report = dry_run(NET, f"""
        sys.path.append("site-packages")
        import trainer

        def fail():
            raise KeyError("best")

        def step(x):
            update(model(x).mean())
            if len(x) == 2 and {not ending}:
                fail()

        trainer.fit(step, DataLoader(torch.randn(34, 4), 8), {batches})
        {ending}
    """)  # fmt: skip
    (error,) = report.errors
    assert when in error.when and ("last batch has 2 rows" in error.when) == (not ending)


@needs_columns
def test_a_line_that_fetches_a_batch_for_its_model_is_no_trainer():
    report = dry_run(NET, """
        batches = iter(DataLoader(torch.randn(34, 4), 8))
        for step in range(5):
            scores = model(next(batches))
            update(scores[5].mean())
    """)  # fmt: skip
    assert "in the fifth batch" in report.errors[0].when


def test_a_backward_that_begins_late_is_computed():
    report = dry_run("""
        model = nn.Sequential(nn.Linear(4, 4), nn.Sigmoid(), nn.ReLU(inplace=True))
        for step in range(100):
            loss = model(torch.ones(8, 4)).sum()
            if step >= 70:
                loss.backward()  # shows
    """, budgets=LONG)  # fmt: skip
    assert (only_error(report).location.line, only_error(report).step) == (line_of("shows"), 70)


@pytest.mark.parametrize(
    ("each_step", "is_late"),
    [
        ("model.count = step", "self.count >= 70"),
        ("pass", "step >= 70"),
        ("settings['step'] = step", "settings['step'] >= 70"),
        ("pass", "self.tick() >= 70"),
        ("pass", "given >= 70"),
        ("pass", "self.ticks.add_(1) > 70"),
        ("pass", "self.log.append(1) or len(self.log) > 70"),
    ],
)
def test_a_forward_that_is_steered_by_state_runs_its_own_python(each_step, is_late):
    report = dry_run(f"""
        class Net(nn.Module):
            def __init__(self):
                super().__init__()
                self.layer, self.count, self.log = nn.Linear(4, 4), 0, []
                self.register_buffer("ticks", torch.zeros(()))

            def tick(self):
                self.count += 1
                return self.count - 1

            def forward(self, x, given):
                return self.layer(x).view(5 if {is_late} else 4, -1)  # shows

        model, settings = Net(), {{"step": 0}}
        for step in range(100):
            {each_step}
            model(torch.randn(8, 4), {"step" if "given" in is_late else 0}).sum().backward()
    """, budgets=LONG)  # fmt: skip
    assert (only_error(report).location.line, only_error(report).step) == (line_of("shows"), 70)


@pytest.mark.parametrize(("feed", "codes"), [("x", ["FXG308"]), ("x.transpose(0, 1)", [])], ids=["batch", "time"])
def test_a_leak_counts_only_where_the_loader_has_given_the_batch_axis(feed, codes):
    report = dry_run(f"""
        class Net(nn.Module):
            def __init__(self):
                super().__init__()
                self.rnn = nn.GRU(4, 4)

            def forward(self, x):
                return self.rnn(x)[0]

        model = Net()
        for x in DataLoader(torch.randn(64, 5, 4), 8):
            model({feed}).sum().backward()
    """)
    assert [error.code for error in report.errors] == codes and report.finished


def test_a_loss_that_broadcasts_in_the_loop_is_an_error():
    report = dry_run(NET, """
        for x, y in DataLoader(TensorDataset(torch.randn(64, 4), torch.randn(64)), 8):
            update(F.mse_loss(model(x), y))  # cause
    """)  # fmt: skip
    assert (only_error(report).code, only_error(report).location.line) == ("FXG305", line_of("cause"))


def test_a_limit_of_cuda_is_predicted_at_the_jobs_own_size():
    script = """
        model = nn.Sequential(nn.TransformerEncoderLayer(8, 1, 8, batch_first=True))
        for x in DataLoader(torch.randn(1, 2, 8).expand(66_000, -1, -1), 66_000):
            model(x).sum().backward()
    """
    assert not dry_run(script).findings
    assert [(error.code, list(error.sizes)) for error in dry_run(options={"target": "cuda"}).errors] == [
        ("FXG401", [66_000])
    ]


@pytest.mark.parametrize("ending", ["sys.exit(1)", "raise"])
def test_an_error_that_is_caught_only_to_be_printed_is_the_failure(ending):
    report = dry_run(NET, f"""
        try:
            for x in DataLoader(torch.randn(81, 4), 8):
                update(model(x)[4].sum())  # shows
        except Exception as error:
            print(error)
            {ending}
    """, budgets=LONG)  # fmt: skip
    assert only_error(report).location.line == line_of("shows")


def test_a_failure_that_the_script_deals_with_is_none():
    report = dry_run("""
        model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4))
        for epoch in range(2):
            for x in DataLoader(torch.randn(81, 4), 8):
                try:
                    model(x).sum().backward()
                except ValueError:
                    continue
        model.eval()(x)
    """)
    assert report.ok and not report.findings


def test_a_script_that_swallows_its_last_error_is_undecided():
    report = dry_run("""
        model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4))
        try:
            for x in DataLoader(torch.randn(81, 4), 8):
                model(x).sum().backward()
        except Exception:
            print("something went wrong")
    """)
    assert not report.errors and "catches an error of its model" in report.undecided


def test_a_crash_of_the_interpreter_gives_its_line():
    report = dry_run("import ctypes\nnn.Linear(2, 2)(torch.ones(3, 2))\nctypes.string_at(0)  # shows\n")
    assert [error.location.line for error in report.errors] == [line_of("shows")]
