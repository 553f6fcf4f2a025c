"""Rules read syntax, so no comment and no string sways a verdict."""

import runpy

import pytest

import fxguard
from support import EXAMPLE

SOURCE = """
import torch


class Net(torch.nn.Linear):
    def forward(self, x):
        y = super().forward(x)
        {first}
        {second}
"""
ON_REPLICAS = {"replicas": 2, "target": "cuda"}
CASES = {
    "a tensor on the CPU": ("weights = torch.zeros(len(x))", "return y, weights", ON_REPLICAS),
    "a tensor on the device": ("weights = torch.zeros(len(x), device=x.device)", "return y, weights", ON_REPLICAS),
    "a mean of a selection": ("chosen = y[x[:, 0] > 0]", "return chosen.mean()", {}),
}
REMARKS = ["  # TODO: move to cuda with .to(x.device)", "  # if chosen.numel() and mask.any(): len(chosen)"]


@pytest.mark.parametrize("name", CASES)
def test_a_comment_changes_no_finding(name, tmp_path):
    first, second, options = CASES[name]

    def findings(number, remark):
        path = tmp_path / f"model{number}.py"
        path.write_text(SOURCE.format(first=first + remark, second=second + remark))
        report = fxguard.check(runpy.run_path(str(path))["Net"](4, 4), EXAMPLE, batch=4, device="cpu", **options)
        return [(finding.code, finding.severity, finding.sizes) for finding in report.findings]

    plain = findings(0, "")
    assert bool(plain) == (name != "a tensor on the device")
    assert [findings(number, remark) for number, remark in enumerate(REMARKS, 1)] == [plain, plain]
