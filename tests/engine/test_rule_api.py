"""What a rule in another package can rely on."""

import dataclasses

import pytest
import sympy
import torch
from torch import nn

import fxguard
from fxguard.core.formula import BATCH, evaluate
from fxguard.rules import Case, Evidence, Fault, Kind, Role, Rule, Site
from support import Net, norm_net

X = torch.randn(4, 4)


def check_with(find, model, **options):
    """An assertion that fails in `find` would only leave the sizes undecided, so that is looked at here."""
    rule = type("Outside", (Rule,), {"code": "ACME1", "name": "outside", "find": lambda self, study: find(study)})
    report = fxguard.check(model, X, **{"batch": 100, "mode": "train", "rules": [rule], **options})
    assert not report.undecided and not report.notes, report
    return report


def short_top_k():
    return Net(lambda m, x: m.fc(x).sum(1).topk(3).values)


def test_a_rule_written_for_the_first_release_still_works():
    made = []

    def find(study):
        for failure in study.failures:
            run, call = failure.run, failure.call
            assert failure.kind == "raises" and f"{failure.kind}" == "raises" and run.failure is failure
            assert run in study.runs and call in run.calls and call.run is run and run.sizes == failure.sizes
            assert run.case == Case(run.size) and study.run(run.case) is run and call in run.graph
            names = [value.name for value in run.calls[0].inputs]
            assert names == [
                "input 0",
                "parameter fc.weight",
                "parameter fc.bias",
            ]
            fault = Fault.at(call, call.where(lambda at: at(call.inputs[0].shape[0]) < 3), "Too few rows")
            fault.site, fault.explains, fault.evidence = Site("fc"), [failure], "predicted"
            yield fault
            fault.suggestion = "use more"
            made.append((fault, dict(vars(fault))))
        wide = [call.where(lambda at: at(call.inputs[0].shape[0]) > 90) for call in study.calls("topk")]
        assert list(fxguard.rules.union(wide)) == list(range(91, 101))

    (finding,) = check_with(find, short_top_k()).findings
    assert (finding.code, finding.module, list(finding.sizes)) == ("ACME1", "fc", [1, 2])
    assert (finding.suggestion, finding.evidence, type(finding.evidence)) == ("use more", "predicted", str)
    assert made and all(vars(fault) == fields for fault, fields in made)


def test_the_engine_leaves_a_fault_alone_when_another_rule_speaks_for_its_failure():
    made = []

    def find(study):
        for failure in study.failures:
            made.append(Fault.at(failure, failure.sizes, "Mine too", explains=[failure]))
            yield made[-1]

    assert [finding.code for finding in check_with(find, norm_net()).findings] == ["FXG101"]
    assert [(list(fault.sizes), len(fault.explains)) for fault in made] == [([1], 1)]


def test_a_fault_may_name_another_site_and_run():
    def find(study):
        (call, *_), run = study.example.calls, study.runs[-1]
        fault = Fault.at(call, study.sizes, "Odd", site=Site(""), run=run, evidence=Evidence.INFERRED, warning=True)
        assert (fault.site, fault.run, fault.location) == (Site(""), run, call.location)
        yield fault

    (finding,) = check_with(find, nn.Sequential(nn.Linear(4, 4))).findings
    assert (finding.module, finding.evidence) == ("", "inferred")


class FailsInBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 2

    @staticmethod
    def backward(ctx, grad):
        return grad * (2 // (len(grad) - 1))


@pytest.mark.parametrize(
    ("body", "facts"),
    [
        (lambda m, x: m.fc(x)[1], (Kind.RAISES, IndexError, False)),
        (lambda m, x: FailsInBackward.apply(m.fc(x)), (Kind.RAISES, ZeroDivisionError, True)),
        (lambda m, x: m.fc(x).std(0), (Kind.NON_FINITE, None, False)),
    ],
)
def test_a_failure_gives_its_facts_as_fields(body, facts):
    seen = set()

    def find(study):
        seen.update((f.kind, f.error_type, f.in_backward) for f in study.failures if f.run.size == 1)
        return []

    check_with(find, Net(body), batch=[1])
    assert seen == {facts}


def test_a_value_says_where_it_comes_from():
    seen = []

    def find(study):
        seen.extend((value.role, value.path) for call in study.example.calls for value in call.inputs)
        with pytest.raises(dataclasses.FrozenInstanceError):
            study.target = "cuda"
        return []

    model = Net(lambda m, x: x * m.fc.bias * m.scale * m.plain, plain=torch.ones(4))
    model.register_buffer("scale", torch.ones(4))
    check_with(find, model)
    result = Role.RESULT, ""
    assert seen == [
        (Role.INPUT, "0"), (Role.PARAMETER, "fc.bias"), result, (Role.BUFFER, "scale"), result, (Role.ATTRIBUTE, ""),
    ]  # fmt: skip


def test_a_formula_takes_no_other_symbol_for_the_batch():
    length = sympy.Symbol("length")
    assert evaluate(2 * BATCH + length, {BATCH: 3, length: 10}) == 16
    with pytest.raises(NotImplementedError, match="length"):
        evaluate(2 * BATCH + length, {BATCH: 3})
