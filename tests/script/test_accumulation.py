"""FXG504: accumulation that weighs its items unequally, or leaves micro-batches out."""

import pytest

from dry_runs import NET, dry_run, line_of
from fxguard.script.orders import Budgets

pytestmark = pytest.mark.slow

TOKENS = """
    class Tagger(nn.Linear):
        def forward(self, x, labels=None):
            logits = super().forward(x).flatten(0, 1)
            return logits if labels is None else F.cross_entropy(logits, labels.flatten())  # inside

    model = Tagger(4, 3)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    labels = torch.ones(64, 12, dtype=torch.long)
    labels[torch.arange(64) % 8 < 4, 2:] = -100  # 8 tokens in one micro-batch, and 48 in the next
    for i, (x, y) in enumerate(DataLoader(TensorDataset(torch.randn(64, 12, 4), labels), 4)):
        mask = y.flatten() >= 0
        loss = {}  # loss
        (loss / 4).backward()
        if i % 4 == 3:
            optimizer.step(), optimizer.zero_grad()
"""


@pytest.mark.parametrize(
    ("loss", "mark"),
    [
        ("F.cross_entropy(model(x), y.flatten())", "loss"),
        ("(model(x).square().sum(1) * mask).sum() / mask.sum()", "loss"),
        ("F.mse_loss(model(x)[mask, 0], y.flatten()[mask].float()) + model.weight.square().mean()", "loss"),
        ("model(x, y)", "inside"),
    ],
)
def test_unequal_weights_are_measured(loss, mark):
    (finding,) = dry_run(TOKENS.format(loss)).findings
    assert (finding.code, finding.location.line) == ("FXG504", line_of(mark))
    assert f"{abs(1 / 2 - 8 / 56):.0%}" in finding.message and "of 8 " in finding.message and "48" in finding.message


@pytest.mark.parametrize(
    "loss",
    [
        "F.cross_entropy(model(x), y.flatten(), reduction='sum') / 112",
        "F.cross_entropy(model(x), y.flatten()) * mask.sum() / 112",
        "model(x).square().mean() * (1 + i % 2)",
    ],
)
def test_equal_or_deliberate_weights(loss):
    assert not dry_run(TOKENS.format(loss), budgets=Budgets()).findings


EPOCHS = """
    loader, done = DataLoader(torch.randn(80, 4), 8), 0
    for epoch in range({epochs}):
        {start}
        for i, x in enumerate(loader, 1):
            model(x).mean().backward()  # micro
            done += 1
            if {test}:
                optimizer.step(), optimizer.zero_grad()
"""


@pytest.mark.parametrize(
    ("epochs", "start", "test", "words"),
    [
        (
            3,
            "optimizer.zero_grad()",
            "i % 4 == 0",
            "The last 2 of an epoch's 10 micro-batches (20.0%) are in no update",
        ),
        (3, "", "i % 4 == 0", "no update until the next epoch"),
        (1, "", "i % 4 == 0", "are in no update"),
        (2, "optimizer.zero_grad()", "i % 16 == 0", "The last 10 of"),
        (3, "optimizer.zero_grad()", "i % 4 == 0 or i == len(loader)", None),
        (3, "", "done % 4 == 0", None),
        (3, "", "True", None),
    ],
)
def test_an_epochs_last_micro_batches(epochs, start, test, words):
    report = dry_run(NET, EPOCHS.format(epochs=epochs, start=start, test=test))
    found = [(words in finding.message, finding.location.line) for finding in report.findings if words]
    assert report.ok and len(report.findings) == bool(words) and found == [(True, line_of("micro"))] * bool(words)
