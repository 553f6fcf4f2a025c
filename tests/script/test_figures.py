"""FXG503: figures that change when an evaluation is cut into other batches."""

from dataclasses import replace

import pytest

from dry_runs import NET, REPLAYING, dry_run, line_of, on_ranks
from fxguard.script.batching.recut import other_sizes
from fxguard.script.orders import Budgets

pytestmark = pytest.mark.slow

DATA = """
    import logging, time
    torch.manual_seed(0)
    x, y = torch.randn(35, 4), torch.linspace(0, 3, 35)[:, None]
    loader = DataLoader(TensorDataset(x, y), 16)
"""
LOOP = """
    for epoch in range(3):
        for batch in DataLoader(x, 7, shuffle=True):
            update(model(batch).square().mean())
        with torch.no_grad():
            evaluate()
"""
MEAN_OF_MEANS = """
    def evaluate():
        total = 0.0
        for a, b in loader:
            total += F.mse_loss(model(a), b).item()  # cause
        {}  # shows
"""
WEIGHTED = """
    def evaluate():
        started, total = time.perf_counter(), 0.0
        for a, b in loader:
            loss = F.mse_loss(model(a{}), b).item()
            total += loss * len(a)  # cause
            print("batch", loss)
        print("an example", b[0].item(), loss)
        print(f"loss {{total / 35:.4f}}", time.perf_counter() - started)  # shows
"""
FAULTS = {
    "a mean of batch means": MEAN_OF_MEANS.format("print('loss', total / len(loader))"),
    "logged to a file": "logging.basicConfig(filename='log', level='INFO')\n"
    + MEAN_OF_MEANS.format("logging.info('loss %.3f', total / 3)").replace("\n    ", "\n"),
    "a ratio for each batch": """
        def evaluate():
            ratios = []
            for a, b in loader:
                ratios.append(len(a) * (model(a).abs().sum() / b.sum()).item())  # cause
            print(f"error {sum(ratios) / 35:.3f}")  # shows
    """,
    "batch means over the number of samples": """
        y = torch.full((35, 1), 30.0)
        loader = DataLoader(TensorDataset(x / 100, y), 16)
        def evaluate():
            total = 0.0
            for a, b in loader:
                total += F.mse_loss(model(a), b).sum().item()  # cause
            total /= len(loader.dataset)
            print(f"loss {total:.3f}")  # shows
    """,
    "the same, returned": """
        val_set = TensorDataset(x / 100, torch.full((35, 1), 30.0))
        def score(loader):
            total = 0.0
            for a, b in loader:
                total += F.l1_loss(model(a), b).item()  # cause
            return total / len(val_set)
        def evaluate():
            print("loss", score(DataLoader(val_set, 7)))  # shows
    """,
    "padding that leaks": """
        texts = [torch.randn(1 + i, 4) + 1 for i in range(35)]
        def evaluate():
            scores = []
            for a in DataLoader(texts, 16, collate_fn=lambda rows: nn.utils.rnn.pad_sequence(rows, True)):
                scores.append(model(a.mean(1)).square() + a.mean((1, 2))[:, None])  # cause
            print("score", torch.cat(scores).mean().item())  # shows
    """,
    "BatchNorm and dropout in training mode": """
        model.insert(0, nn.BatchNorm1d(4)).insert(1, nn.Dropout())
        x += torch.linspace(-9, 9, 35)[:, None]
        def evaluate():
            scores = [model(a) for a, _ in loader]  # cause
            print("first", torch.cat(scores)[:8].square().mean().item())  # shows
    """,
}


@pytest.mark.parametrize("name", FAULTS)
def test_a_figure_that_depends_on_the_cuts(name):
    report = dry_run(NET, DATA, FAULTS[name], LOOP, budgets=Budgets())
    (finding,) = report.findings
    assert (finding.code, finding.severity, report.ok) == ("FXG503", "warning", True)
    assert (finding.location.line, finding.surfaces.line) == (line_of("cause"), line_of("shows"))
    assert ("model.eval()" in finding.suggestion, "mask" in finding.suggestion) == ("Norm" in name, "padding" in name)


def test_the_effect_is_measured_where_training_is_replayed_and_on_ranks():
    parts = NET, DATA, FAULTS["a mean of batch means"], LOOP
    for report in (dry_run(*parts), dry_run(on_ranks(*parts))):
        assert report.steps_replayed and [finding.code for finding in report.findings] == ["FXG503"], report.scope


@pytest.mark.parametrize("noise", ["", " + 9 * torch.randn(4)"], ids=["a time", "noise"])
def test_figures_that_change_by_themselves_are_left_out(noise):
    report = dry_run(NET, DATA, WEIGHTED.format(noise), LOOP, budgets=Budgets())
    assert not report.findings and "Compared the figures of loader under other cuts" in report.scope


def test_sums_over_the_number_of_samples_are_right_for_any_number_of_batches():
    evaluate = """
        def evaluate():
            total, batches = 0.0, 0
            for a, b in loader:
                total += F.mse_loss(model(a), b, reduction="sum").item()
                batches += 1
            print(f"loss {total / len(loader.dataset):.3f} in {batches} batches")
    """
    report = dry_run(NET, DATA, evaluate, LOOP, budgets=Budgets())
    assert not report.findings and "Compared the figures of loader" in report.scope


NOT_COMPARED = {
    "train.py:18 does not take other batch sizes": "def evaluate():\n    for i, (a, b) in enumerate(loader):\n"
    "        assert len(model(a)) == 16 or i == 2\n    print(0.5)\n",
    "counts on the batch size": "def evaluate():\n    out = torch.zeros(64, 1)\n"
    "    for i, (a, b) in enumerate(loader):\n"
    "        out[i * 16 : i * 16 + len(a)] = model(a)\n    print(F.mse_loss(out[:35], y).item())\n",
}


@pytest.mark.parametrize("reason", NOT_COMPARED)
def test_the_scope_says_why_nothing_was_compared(reason):
    report = dry_run(NET, DATA, NOT_COMPARED[reason], LOOP, budgets=Budgets())
    assert report.ok and not report.findings and reason in report.scope


def test_an_evaluation_past_the_budget_is_not_computed():
    report = dry_run(NET, DATA, FAULTS["a mean of batch means"], LOOP, budgets=replace(REPLAYING, recut_work=1))
    assert not report.findings and "would take too long" in report.scope


@pytest.mark.parametrize("sizes", [[8, 8, 3], [8, 8, 8], [2, 2], [5, 5, 5, 5, 1]])
@pytest.mark.parametrize("keeps_the_last", [False, True])
def test_other_cuts_keep_the_samples_and_the_number_of_batches(sizes, keeps_the_last):
    other = other_sizes(sizes, keeps_the_last)
    assert (sum(other), len(other)) == (sum(sizes), len(sizes)) and min(other) > 0
    assert other[-1] == sizes[-1] if keeps_the_last else other != sizes
