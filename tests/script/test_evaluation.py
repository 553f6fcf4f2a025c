"""FXG501 and FXG502 in a dry run: samples that an evaluation leaves out or repeats, and rows that are no samples."""

import pytest

from dry_runs import NET, dry_run, line_of, on_ranks

pytestmark = pytest.mark.slow

TRAINS = """
    data = torch.randn(64, 4)
    for x in (train_loader := DataLoader(data, 10, shuffle=True, drop_last=True)):
        update(model(x).mean())

    @torch.no_grad()
    def score(loader):
        return torch.cat([model(x) for x in loader])

    held_out = torch.randn(179, 4)
"""


def messages(report):
    assert report.finished, report.log
    return [finding.message for finding in report.findings]


DROPPING = {
    "drop_last": ("score(DataLoader(held_out, 64, drop_last=True))  # built", "51 of its 179 samples (28.5%)"),
    "a part of the data": (
        "score(DataLoader(held_out, 8, sampler=range(20), drop_last=True))  # built",
        "4 of its 20 samples",
    ),
    "a batch sampler of its own": (
        "score(DataLoader(held_out, batch_sampler=[range(at, at + 50) for at in (0, 50, 100)]))  # built",
        "29 of its 179",
    ),
    "the training data, by a loader of its own": (
        "score(DataLoader(data, 10, drop_last=True))  # built",
        "4 of its 64",
    ),
    "in a later epoch too": (
        "for _ in range(5):\n    score(DataLoader(held_out, 16, drop_last=True))  # built",
        "3 of its 179",
    ),
}


@pytest.mark.parametrize("name", DROPPING)
def test_samples_that_are_left_out(name):
    script, words = DROPPING[name]
    report = dry_run(NET, TRAINS, script)
    (finding,) = report.findings
    assert (finding.code, finding.severity, finding.location.line) == ("FXG501", "warning", line_of("built"))
    assert words in finding.message and report.ok and "1 warning" in report.verdict


HARMLESS = {
    "too few to matter": "score(DataLoader(torch.randn(1001, 4), 100, drop_last=True))",
    "the training loader": "score(train_loader)",
    "a loader that goes on to train": """
        score(other := DataLoader(held_out, 64, drop_last=True))
        for x in other:
            update(model(x).sum())
    """,
    "a few batches": "for _, x in zip(range(1), DataLoader(held_out, 64, drop_last=True)):\n    model(x)",
    "a chosen part": "score(DataLoader(held_out, batch_sampler=[[0, 1], [2, 3]]))",
    "a second loader for the rest": """
        score(DataLoader(held_out, 64, drop_last=True))
        score(DataLoader(torch.utils.data.Subset(held_out, range(128, 179)), 32))
    """,
    "one call for the rest": "score(DataLoader(held_out, 64, drop_last=True))\nmodel(held_out[128:])",
    "no samples": "list(DataLoader(held_out[:0], 8, drop_last=True))",
}


@pytest.mark.parametrize("name", HARMLESS)
def test_what_is_meant_or_made_up_for(name):
    assert not messages(dry_run(NET, TRAINS, HARMLESS[name]))


def test_no_batch_is_an_error_that_can_be_ignored_or_accepted():
    script = "for x in DataLoader(held_out, 256, drop_last=True):{}\n    model(x)\n"
    (error,) = dry_run(NET, TRAINS, script.format("")).errors
    assert "no batch" in error.message and "179" in error.message
    assert not dry_run(options={"ignore": "evaluation"}).findings
    accepted = dry_run(NET, TRAINS, script.format("  # fxguard: ignore[FXG501]"))
    assert accepted.ok and accepted.findings[0].accepted


SHARED = """
    from torch.utils.data import DistributedSampler
    model, data = nn.Linear(4, 1), torch.randn(33, 4)
    with torch.no_grad():
        scores = torch.cat([model(x) for x in DataLoader(data, 8, sampler={})])
"""
GATHERS = "parts = [torch.empty_like(scores) for _ in range(size)]\ndist.all_gather(parts, scores)\n"
ON_RANKS = {
    "padded": ("DistributedSampler(data)", GATHERS, ["Evaluation on 2 ranks counts 1 of its 33 samples (3.0%) twice"]),
    "padded and cut": ("DistributedSampler(data)", GATHERS + "torch.cat(parts, 1).flatten()[: len(data)]\n", []),
    "padded and summed": (
        "DistributedSampler(data)",
        "if len(scores) < len(data):\n    total = scores.abs().sum()\ndist.all_reduce(total)\nprint(total.item())\n",
        ["Evaluation on 2 ranks counts 1 of its 33 samples (3.0%) twice"],
    ),
    "padded and masked": (
        "DistributedSampler(data)",
        "total = (scores[:, 0] * (torch.arange(len(scores)) * size + rank < 33)).sum()\n"
        "dist.all_reduce(total)\nprint(total.item())\n",
        [],
    ),
    "cut short": ("DistributedSampler(data, drop_last=True)", "", ["Evaluation leaves out 1 of its 33 samples (3.0%)"]),
    "exact shares": ("range(rank, 33, size)", "", []),
    "equal shares": ("range(rank * 16, rank * 16 + 16)", "", ["Evaluation leaves out 1 of its 33 samples (3.0%)"]),
    "all on each": ("None", "", []),
}


@pytest.mark.parametrize("name", ON_RANKS)
def test_the_ranks_are_counted_together(name):
    sampler, rest, expected = ON_RANKS[name]
    assert messages(dry_run(on_ranks(SHARED.format(sampler), rest))) == expected


COLLATING = """
    def collate(rows):  # collate
        return {}

    for x in DataLoader(torch.randn(33, 4), 8, collate_fn=collate):
        update(model(x.reshape(-1, 4)).sum())
"""


@pytest.mark.parametrize(
    ("body", "rows"),
    [
        ("torch.stack(rows).squeeze()", "4 rows in place of 1"),
        ("torch.stack(rows)[: len(rows) // 2 * 2]", "0 rows in place of 1"),
        ("torch.stack(rows + rows[:1] * (len(rows) % 2))", "2 rows in place of 1"),
        ("torch.stack(rows * 2)", None),
        ("torch.stack(rows).expand(8, -1, -1)", None),
    ],
)
def test_a_collate_functions_rows(body, rows):
    found = [each for each in dry_run(NET, COLLATING.format(body)).findings if each.code == "FXG502"]
    assert [(rows in each.message, each.location.line, list(each.sizes)) for each in found] == (
        [(True, line_of("collate"), [1])] if rows else []
    )
