"""Which line a finding shows, and how it reads."""

import pytest
import torch
from torch import nn

import fxguard
from projects import forward, imported, needs_columns, write

pytestmark = pytest.mark.usefixtures("project")
X = torch.randn(3, 4, generator=torch.Generator().manual_seed(0))
OPTIONS = {"batch": 3, "mode": "train", "device": "cpu"}
RUN = "    def forward(self, x):\n        for layer in self.children():\n            x = layer(x)\n        return x\n"
BUILDERS = {
    "a row": "self.body = nn.Sequential(\n nn.Linear(4, 4),\n nn.BatchNorm1d(4),  # HERE\n)",
    "a helper": "self.body = nn.Sequential(block())",
    "a method": "self.body = self.make()",
    "a list": "layers = [nn.ReLU()]\nlayers.append(nn.BatchNorm1d(4))  # HERE\nself.body = nn.Sequential(*layers)",
    "a comprehension": "self.body = nn.Sequential(*[\n nn.BatchNorm1d(4)  # HERE\n for _ in range(2)])",
    "a branch": "if False:\n self.norm = nn.LayerNorm(4)\nelse:\n self.norm = nn.BatchNorm1d(4)  # HERE",
    "add_module": "self.add_module('norm',\n nn.BatchNorm1d(4))  # HERE",
    "a name": "norm = nn.BatchNorm1d(4).float()  # HERE\nself.body = nn.Sequential(nn.ReLU(), norm)",
}


def shown(finding):
    return finding.location.text()[slice(*finding.columns)]


@pytest.mark.parametrize("how", BUILDERS)
def test_a_layer_that_no_line_names_is_shown_where_it_is_built(how):
    body = "".join(f"        {line}\n" for line in BUILDERS[how].splitlines())
    text = "def block():\n    return nn.Sequential(nn.ReLU(), nn.BatchNorm1d(4))  # HERE\n"
    text += f"class Net(nn.Module):\n    def __init__(self):\n        super().__init__()\n{body}{RUN}"
    text += "    def make(self):\n        return block()\n"
    (finding,) = fxguard.check(imported(write("net.py", text)).Net(), X, **OPTIONS).findings
    assert finding.location.text().endswith("# HERE") and shown(finding) == "nn.BatchNorm1d(4)"
    assert "`fxguard.nn.BatchNorm1d(4)`" in finding.suggestion


@needs_columns
def test_a_sequential_of_the_callers_is_not_blamed_on_the_call_of_fxguard():
    model = nn.Sequential(
        nn.BatchNorm1d(4),
        nn.BatchNorm1d(4, affine=False),
    )
    findings = fxguard.check(model, X, **OPTIONS).findings
    assert list(map(shown, findings)) == ["nn.BatchNorm1d(4)", "nn.BatchNorm1d(4, affine=False)"]


def test_a_layer_that_its_line_names_stays_there():
    text = """
        class Net(nn.Module):
            def __init__(self):
                super().__init__()
                self.norm = nn.BatchNorm1d(4, eps=0.1)

            def forward(self, x):
                return self.norm(x).relu()
    """
    (finding,) = fxguard.check(imported(write("net.py", text)).Net(), X, **OPTIONS).findings
    assert shown(finding) == "self.norm(x)" and finding.built.line == finding.location.line - 3
    assert f"`fxguard.nn.BatchNorm1d(4, eps=0.1)` at net.py:{finding.built.line}" in finding.suggestion


@pytest.mark.parametrize("other", ["self.neck = nn.BatchNorm1d(4)", "layers.append(nn.BatchNorm1d(4))"])
def test_one_layers_line_is_not_taken_for_anothers(other):
    text = f"""
        class Net(nn.Module):
            def __init__(self, norm=nn.BatchNorm1d):
                super().__init__()
                layers = [norm(4)]
                {other}  # fxguard: ignore[FXG101]
                self.body = nn.Sequential(*layers)
    """
    path = write("net.py", text)
    path.write_text(path.read_text() + RUN)
    report = fxguard.check(imported(path).Net(), X, **OPTIONS)
    assert not report.ok and report.findings[0].module == "body.0"
    assert shown(report.findings[0]) == "nn.Sequential(*layers)"


@pytest.mark.parametrize("target", ["body", "body[-1]"])
def test_a_layer_that_was_swapped_in_is_shown_where_that_was_done(target):
    text = "class Base(nn.Module):\n    def __init__(self):\n        super().__init__()\n"
    text += f"        self.body = nn.Sequential(nn.ReLU())\n{RUN}"
    text += "class Net(nn.Module):\n    def __init__(self):\n        super().__init__()\n        base = Base()\n"
    text += f"        base.{target} = nn.Sequential(nn.BatchNorm1d(4))\n        self.base = base\n{RUN}"
    (finding,) = fxguard.check(imported(write("net.py", text)).Net(), X, **OPTIONS).findings
    assert shown(finding) == "nn.BatchNorm1d(4)"


def library_model():
    text = "class Net(nn.Module):\n    def __init__(self, *layers):\n        super().__init__()\n"
    text += "        for i, layer in enumerate(layers):\n            setattr(self, f'layer{i}', layer)\n" + RUN
    return imported(write("site-packages/library.py", text)).Net


def test_a_layer_with_no_known_line_leads_with_its_path():
    def check(model):
        return fxguard.check(model, X, **OPTIONS)

    report = check(library_model()(nn.BatchNorm1d(4)))
    assert "--> layer0 (BatchNorm1d)" in str(report) and "x = layer(x)" not in str(report)
    assert "reached from: library.py:" in str(report)


def test_a_layer_in_a_library_is_shown_at_the_users_line_that_builds_the_library():
    text = "class Mine(nn.Module):\n    def __init__(self, kind, layer):\n        super().__init__()\n"
    text += "        self.backbone = kind(layer)\n" + RUN
    model = imported(write("net.py", text)).Mine(library_model(), nn.BatchNorm1d(4))
    (finding,) = fxguard.check(model, X, **OPTIONS).findings
    assert shown(finding) == "kind(layer)" and finding.module == "backbone.layer0"


@pytest.mark.parametrize("before", ["", "名前 = 1; ", "a_long_name = 1; " * 6])
def test_the_faulty_call_is_underlined_however_long_its_line(before):
    model = imported(forward(f"{before}return self.fc(x).squeeze().exp(){'.relu()' * 12}")).Net()
    lines = str(fxguard.check(model, X, **OPTIONS)).replace("名前", "wide").splitlines()
    underline = next(line for line in lines if "^" in line)
    code = lines[lines.index(underline) - 1]
    assert code[underline.index("^") : len(underline)] == "squeeze()" and max(map(len, lines)) <= 82


def test_fifty_findings_of_one_kind_read_as_one():
    layers = "".join("            nn.BatchNorm1d(4),\n" for _ in range(50))
    text = f"class Net(nn.Sequential):\n    def __init__(self):\n        super().__init__(\n{layers}        )\n"
    report = fxguard.check(imported(write("net.py", text)).Net(), X, **OPTIONS)
    assert len(report.findings) == 50 and len(str(report).splitlines()) < 40 and "and 43 more" in str(report)
    for format in ("text", "markdown", "html"):
        assert report.render(format).count("BatchNorm sees") == 1 and "in 50 places" in report.render(format)
        assert report.render(format, verbose=True).count("BatchNorm sees") == 50
