"""The repairs of a dry run reach the same model in the real job, and no other."""

from pathlib import Path

import pytest
import torch

from dry_runs import dry_run, repaired_run, write
from fxguard.report.dry_run_formats import render
from projects import needs_columns

pytestmark = pytest.mark.slow

NET = """
    class Net(nn.Module):
        def __init__(self, width=8):
            super().__init__()
            self.body, self.norm, self.head = nn.Linear(4, width), nn.BatchNorm1d(width), nn.Linear(width, 1)

        def forward(self, x):
            return self.head(self.norm(self.body(x))).squeeze()

    def train(model):
        return torch.cat([model(x) for x in DataLoader(torch.randn(17, 4), 8)]).sum().backward()
"""
USES = {
    "a new model for each fold": "for fold in range(3):\n    train(Net())\n",
    "copies": "import copy\nmodel = Net()\ntrain(copy.deepcopy(model)), train(model), train(copy.deepcopy(model))\n",
    "a layer that is replaced": "model = Net()\nmodel.head = nn.Sequential(nn.Linear(8, 1))\ntrain(model)\n",
    "a compiled model": "train(torch.compile(Net(), backend='eager'))\n",
    "a compiled step": "model = Net()\ntrain(torch.compile(lambda x: model(x), backend='eager', fullgraph=True))\n",
    "a step that is compiled first": """
        step = torch.compile(lambda model, x: model(x), backend="eager", fullgraph=True)
        for model in (Net(), Net()):
            train(lambda x: step(model, x))
    """,
    "a rate that is drawn anew": """
        model = Net()
        model.head = nn.Sequential(nn.Dropout(os.getpid() / 1e9), model.head)
        train(model)
    """,
    "two models in one step": """
        models = Net(), Net(6)
        train(lambda x: torch.stack([model(x) for model in models], 1))
    """,
    "two models": "train(Net()), train(Net(6))\n",
}


@pytest.mark.parametrize("use", USES)
def test_the_repairs_reach(use):
    write(NET, USES[use])
    report, outcome, said = repaired_run()
    assert report.errors and report.finished and (outcome, said) == (None, "")


def test_the_dry_run_goes_on_past_a_fault_that_several_layers_have():
    write("""
        class Twice(nn.ModuleList):
            def forward(self, x):
                x = self[0](x)
                return self[1](x)

        model = nn.Sequential(nn.Linear(4, 1), Twice([nn.BatchNorm1d(1), nn.BatchNorm1d(1)]))
        for x, y in DataLoader(TensorDataset(torch.randn(17, 4), torch.rand(17)), 8):
            F.binary_cross_entropy_with_logits(model(x).squeeze(), y).backward()
    """)
    report = dry_run(is_for_a_real_run=True)
    assert [error.code for error in report.errors] == ["FXG101", "FXG101", "FXG201"] and report.finished
    assert report.verdict.startswith("The real run would meet 2 errors")
    first_finding = render(report, "text").partition("\n\n")[0]
    assert first_finding.index("error: ValueError") < first_finding.index("also at: train.py")


@needs_columns
def test_a_loss_that_fails_on_the_line_of_a_repaired_model_is_a_second_error():
    write("""
        model = nn.Sequential(nn.BatchNorm1d(4), nn.Linear(4, 1))
        for x in DataLoader(torch.randn(17, 4), 8):
            F.cross_entropy(model(x), torch.zeros(8, dtype=torch.long)).backward()
    """)
    first, second = dry_run().errors
    assert first.code == "FXG101" and "batch_size (1)" in second.error


def test_a_silent_error_is_repaired_too():
    write("""
        class Normals(nn.Linear):
            def forward(self, x):
                return torch.cross(super().forward(x), x)

        model, x = Normals(3, 3), torch.randn(3, 3)
        for batch in DataLoader(torch.cat([torch.randn(8, 3), x]), 8):
            result = model(batch)
        if "FXGUARD_DRY_RUN" not in os.environ:
            torch.testing.assert_close(result, torch.linalg.cross(F.linear(x, model.weight, model.bias), x))
    """)
    report, outcome, _ = repaired_run()
    assert [error.rule for error in report.errors] == ["cross"] and outcome is None


@pytest.mark.parametrize(
    ("model", "words"),
    [
        ("Net(8 if IS_DRY else 6)", "is not the model that the dry run met"),
        ("Net() if IS_DRY else nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8))", "has not called the Net"),
    ],
)
def test_another_model_gets_no_repair_and_that_is_said(model, words):
    write(NET, f"IS_DRY = 'FXGUARD_DRY_RUN' in os.environ\ntrain({model})\n")
    _, outcome, said = repaired_run()
    assert outcome is not None and words in said


def test_a_model_whose_source_has_changed_since_gets_no_repair():
    write(NET, "train(Net())\n")
    edited = Path("train.py").read_text().replace("self.body(x)", "self.body(-x)")
    _, outcome, said = repaired_run(then=edited)
    assert outcome is not None and "their source differ" in said


@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch has no TorchScript")
def test_a_repair_that_breaks_the_rest_of_the_script_is_withdrawn():
    report = dry_run(NET, "model = Net()\ntrain(model)\ntorch.jit.script(model)\n")
    assert report.errors and all("cannot be scripted" in error.not_repaired for error in report.errors)


@pytest.mark.parametrize(
    "use",
    [
        "train(Net(2 + os.getpid() % 1000))\n",
        "model = nn.Sequential(nn.Linear(4, 4))\nmodel(torch.ones(8, 4)), train(model.append(nn.BatchNorm1d(4)))\n",
    ],
    ids=["in each start", "after its first call"],
)
def test_a_model_that_changes_cannot_be_repaired(use):
    (error,) = dry_run(NET, use).errors
    assert error.rule == "batch-norm" and "the model differs each time" in error.not_repaired


def test_a_second_failure_at_one_line_hides_no_other_finding():
    between = "layer = nn.Linear(4, 1)\ntorch.cat([layer(x).squeeze() for x in DataLoader(torch.randn(9, 4), 4)])\n"
    report = dry_run(NET, "train(Net())\n", between, "train(Net(9 + os.getpid() % 1000))\n")
    found = [(error.rule, bool(error.not_repaired)) for error in report.errors]
    assert found == [("batch-norm", False), ("squeeze", True), ("batch-norm", True)]
