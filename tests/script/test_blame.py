"""A script is never blamed for what the dry run has skipped."""

import pytest

from dry_runs import LONG, dry_run, line_of, real_run

pytestmark = pytest.mark.slow

TRAINS = """
    torch.manual_seed(0)
    x = torch.randn(256, 2)
    y = (x[:, 0] > x[:, 1]).long()
    model = nn.Linear(2, 2)
    model.weight.data, model.bias.data = torch.tensor([[1.0, -1], [-1, 1]]), torch.zeros(2)  # it starts all wrong
    optimizer = torch.optim.SGD(model.parameters(), 0.1)

    def evaluate():
        guesses = model(x).argmax(1)
        return (guesses == y).float().mean().item()

    best, best_state, good = 0.8, None, []
    for epoch in range(8):
        for step in range(30):
            optimizer.zero_grad()
            F.cross_entropy(model(x), y).backward()
            optimizer.step()
        accuracy = evaluate()
        if accuracy > best:
            best, best_state, best_epoch = accuracy, model.state_dict(), epoch
            good.append(epoch)
            torch.save(best_state, "best.pt")
    figures = {"accuracy": accuracy}
"""
NEED_TRAINING = [
    "assert accuracy > 0.9",
    "torch.load('best.pt')",
    "model.load_state_dict(best_state)",
    "print(best_epoch)",
    "print(good[-1])",
    "print(1 / int(figures['accuracy'] + 0.5))",
    "if evaluate() < 0.5:\n    sys.exit('it has not learnt')",
]
DO_NOT = [
    "assert len(x) % 7 == 0",
    "print(figures['acuracy'])",
    "print(acuracy)",
    "print(f'{accuracy:d}')",
    "model(x).view(7)",
]


@pytest.mark.parametrize("ending", NEED_TRAINING)
def test_a_failure_that_training_may_have_prevented_is_undecided(ending):
    report = dry_run(TRAINS, ending, budgets=LONG)
    assert not report.findings and "made-up figures" in report.undecided and not report.ok
    assert real_run() is None


@pytest.mark.parametrize("ending", NEED_TRAINING[:2])
def test_it_is_tried_again_with_nothing_skipped_where_that_is_affordable(ending):
    report = dry_run(TRAINS, ending)
    assert report.ok and not report.steps_replayed and "did not come again" in report.notes[-1]


@pytest.mark.parametrize("ending", DO_NOT)
def test_a_failure_that_no_figure_can_cause_is_the_scripts(ending):
    report = dry_run(TRAINS, f"{ending}  # shows", budgets=LONG)
    assert [error.location.line for error in report.errors] == [line_of("shows")] and report.steps_replayed


LOOKS_UP = """
    model, names, seen = nn.Linear(2, 2), {0: "cat", 1: "dog"}, {}
    loader = DataLoader(TensorDataset(torch.randn(400, 2), torch.arange(400) % 2, torch.arange(400)), 4)
    for epoch in range(6):
        for x, labels, ids in loader:
            model(x).sum().backward()
            if epoch == 3:
                seen.update(dict.fromkeys(ids.tolist()))
"""


def test_a_lookup_of_a_real_batchs_label_is_the_scripts():
    looks_up = "            if epoch == 4:\n                print(names[labels.tolist()[0] + 2])  # shows"
    assert [error.location.line for error in dry_run(LOOKS_UP + looks_up, budgets=LONG).errors] == [line_of("shows")]


def test_a_lookup_in_what_replayed_batches_have_filled_is_undecided():
    looks_up = "    for x, labels, ids in loader:\n        print(model(x), seen[ids.tolist()[0]])"
    report = dry_run(LOOKS_UP + looks_up, budgets=LONG)
    assert not report.findings and "made-up figures" in report.undecided and real_run() is None


def test_a_figure_that_is_wrong_with_nothing_skipped_is_an_error():
    report = dry_run(TRAINS, "assert accuracy > 1  # shows")
    assert [error.location.line for error in report.errors] == [line_of("shows")]


def test_a_wrong_name_of_a_checkpoint_that_was_saved_is_an_error():
    report = dry_run(TRAINS.replace("0.8,", "-1,"), "torch.load('best.pth')  # shows", budgets=LONG)
    assert [error.location.line for error in report.errors] == [line_of("shows")]


def test_a_nan_from_a_selection_that_untrained_weights_leave_empty_is_undecided():
    report = dry_run(TRAINS, """
        scores = model(x)
        scores[(scores.argmax(1) == y) & (x[:, 0] - x[:, 1] > 1)].mean().backward()
        optimizer.step()
    """, budgets=LONG)  # fmt: skip
    assert not report.findings and "untrained weights" in report.undecided


def test_a_loop_that_ends_on_a_made_up_figure_is_noted():
    stops = "        if epoch > 1 and accuracy < 0.5:\n            break  # ends\n    figures ="
    (note,) = dry_run(TRAINS.replace("    figures =", stops)).notes
    assert f"train.py:{line_of('ends')}" in note
    assert not dry_run(TRAINS).notes


@pytest.mark.parametrize("place", ["bodies.Body.state", "kept.KeptTensor.fresh", "sources.DataSource.note_read"])
def test_an_error_of_fxguards_own_is_undecided(place):
    breaks = f"from fxguard.script.replay import bodies, kept, sources\n{place} = None\n"
    report = dry_run(breaks, TRAINS, "list(DataLoader(x))")
    assert not report.findings and "fxguard has an error of its own" in report.undecided


@pytest.mark.parametrize(
    "call",
    [
        "torch.ones(2) + torch.ones(3)",
        "model(torch.ones(2, 7, 7))",
        "torch.ones(1).backward()",
        "torch.autograd.grad(torch.ones(1), model.parameters())",
        "torch.optim.SparseAdam([w := torch.ones(2, requires_grad=True)], 1).step(lambda: w.sum().backward())",
        "nn.utils.clip_grad_norm_([1], 1)",
        "torch.save(lambda: 0, 'last.pt')",
        "torch.load(__file__)",
        "list(DataLoader(TensorDataset(torch.ones(2)), sampler=[5]))",
        "list(DataLoader(range(2), sampler=map(int, ['a'])))",
        "nn.Sequential(1)",
    ],
)
def test_an_error_that_only_passes_through_a_stand_in_is_the_scripts(call):
    report = dry_run(f"model = nn.Linear(4, 1)\nmodel(torch.ones(2, 4))\n{call}  # fails\n")
    assert [error.location.line for error in report.errors] == [line_of("fails")]


def test_an_exit_that_the_script_catches_is_no_failure():
    assert dry_run(TRAINS, "try:\n    sys.exit(2)\nexcept SystemExit:\n    pass").ok


def test_running_out_of_memory_beside_what_replay_holds_is_undecided():
    report = dry_run(TRAINS, "raise torch.OutOfMemoryError('CUDA out of memory')")
    assert not report.findings and "memory ran out" in report.undecided
