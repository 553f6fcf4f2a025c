import pytest
import torch

import fxguard
from fxguard import models_zoo
from support import same, step


@pytest.mark.parametrize("zeros", [False, True])
def test_an_empty_cluster_gets_zeros_only_when_asked(zeros):
    entry = models_zoo.load("language_model")
    patched, report = fxguard.transform(entry.model, entry.example, batch=4, settings={"FXG104.zero_gradients": zeros})
    assert report.ok and not report.failing and [(f.severity, f.fixed) for f in report.findings] == [("warning", True)]
    frequent = entry.example[0], torch.tensor([0, 1, 2, 3])
    for inputs in (entry.example, frequent):
        same(step(patched, inputs), step(entry.model, inputs), exact=True)
    patched(*frequent).backward()
    assert [p.grad is not None and not p.grad.any() for p in patched.output.tail.parameters()] == [zeros] * 4
    with pytest.raises(RuntimeError, match="Target values should be in"):
        patched(entry.example[0], torch.tensor([0, 1, 2, 60]))
