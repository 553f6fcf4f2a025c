"""Each repair in a traceable forward is a node, and the report and the graph tell of each other."""

import copy
import operator
import types

import pytest
import torch
import torch.nn.functional as F
from torch import fx, nn
from torch.fx.passes.infra.pass_manager import PassManager

import fxguard
import fxguard.rules
from fxguard import models_zoo
from fxguard.emit.hooks import NodeTarget
from fxguard.emit.trace import tracer
from support import Net, norm_net, reloaded, same, step
from tool_models import IMAGES, ByHelper, Nested, Squeezing, StaysPython, X, patch

ONE = X[:1]


def nodes(module):
    return {node.name: node for node in module.graph.nodes}


def repair_nodes(module):
    return [node for node in module.graph.nodes if isinstance(node.target, NodeTarget)]


def transform(model, example=X, **options):
    return fxguard.transform(model, example, **{"batch": 4, "device": "cpu", **options})


def test_the_code_is_ordinary_fx_output_with_one_call_changed():
    model = Squeezing()
    patched, report = transform(model)
    (node,), (finding,) = repair_nodes(patched), report.findings
    assert (node.target.__name__, finding.node) == ("keep_axes", node.name) and not report.notes
    assert (
        patched.code == patched.graph.python_code("self").src and "#" not in patched.code and "if" not in patched.code
    )
    assert finding.code_before == "squeeze = getitem_2.squeeze()"
    assert finding.code_after == "squeeze = fxguard_keep_axes(getitem_2)"
    for text in (report.render("text", verbose=True), report.render("markdown", verbose=True), report.render("html")):
        assert f"- {finding.code_before}\n" in text and f"+ {finding.code_after}" in text and "node squeeze" in text
    assert fxguard.Report.from_json(report.to_json()).findings[0].node == "squeeze"
    assert fxguard.check(model, X, batch=4).findings[0].node == "squeeze"


@pytest.mark.parametrize("build", [norm_net, Squeezing])
def test_the_node_is_what_runs(build, monkeypatch):
    patched, calls = patch(build(), X), []
    (node,) = repair_nodes(patched)
    run = type(node.target).__call__
    monkeypatch.setattr(type(node.target), "__call__", lambda self, *args: calls.append(self) or run(self, *args))
    patched(ONE)
    assert calls == [node.target]


@pytest.mark.many_cases
@pytest.mark.parametrize("name", ["pspnet", "dcn", "face_normals", "pooled_classifier", "language_model", "video_scan"])
def test_the_zoos_repairs_are_nodes(name):
    entry = models_zoo.load(name)
    sizes = {"dcn": [117], "video_scan": [70]}.get(name, 4)
    patched, report = transform(entry.model, entry.example, batch=sizes, mode="train", **entry.options)
    graphs = [module for module in patched.modules() if isinstance(module, fx.GraphModule)]
    names = {node.name for graph in graphs for node in repair_nodes(graph)}
    assert report.findings and all(f.fixed and f.node in names and f.code_after for f in report.findings), report


def test_nodes_carry_their_shapes_and_failing_sizes():
    patched = patch(Nested(), IMAGES)
    facts = {
        name: (node.meta["fxguard"].shape, list(node.meta["fxguard"].failing))
        for graph in (patched, patched.head)
        for name, node in nodes(graph).items()
        if node.op.startswith("call")
    }
    assert facts == {
        "stem": (("batch", 4, 4, 4), []), "head": (("batch", 4, 1, 1), [1]), "flatten": (("batch", 4), []),
        "fc": (("batch", 2), []), "mul": (("batch", 2), []), "_0": (("batch", 4, 1, 1), []),
        "_1": (("batch", 4, 1, 1), []), "_2": (("batch", 4, 1, 1), [1]), "_3": (("batch", 4, 1, 1), []),
    }  # fmt: skip


class Shapes(nn.Module):
    def forward(self, x):
        doubled = torch.cat([x, x])
        return (x @ x.T).flatten(), doubled.chunk(2, 1), doubled[: len(x)]


class ReadsItsData(nn.Module):
    def forward(self, x):
        return torch.cat([x, x]).sum(1), x[x[:, 0] > x[0, 0] - 1e-3][:1], x.flatten()[: len(x) ** 2 // 4]


def test_a_shape_is_a_formula_where_one_is_known():
    shapes = {name: node.meta["fxguard"].shape for name, node in nodes(transform(Shapes())[0]).items()}
    assert (shapes["flatten"], shapes["chunk"], shapes["len_1"]) == (("batch**2",), [("2*batch", 2)] * 2, None)
    patched = transform(ReadsItsData())[0]
    assert [node.meta["fxguard"].shape for node in patched.graph.output_node().args[0]] == [
        ("2*batch",),
        (1, 4),
        (None,),
    ]


def test_a_fault_that_is_not_repaired_names_its_node_too():
    class Mining(nn.Module):
        def forward(self, x):
            return x.sum(1).topk(3).values

    patched, report = transform(nn.Sequential(nn.Linear(4, 4), Mining()), batch=8)
    assert report.findings[0].node == "topk" and not report.findings[0].code_after
    for node in (nodes(patched[1])["topk"], nodes(patched)["_1"]):
        assert list(node.meta["fxguard"].failing) == [1, 2]


def test_the_report_says_why_a_forward_stays_python():
    patched, report = transform(nn.Sequential(nn.Linear(4, 4), StaysPython()))
    (note,) = report.notes
    assert (
        note.startswith("StaysPython.forward stays Python: it depends on `self.training` (") and "tool_models" in note
    )
    assert report.findings[0].node is None and type(patched[1]) is StaysPython and "keep_axes in '1'" in patched.code


class Masked(nn.Linear):
    def forward(self, x, mask=None, *, pool=False):
        y = super().forward(x)[..., None]
        y = y if mask is None else y * mask[..., None]
        return y.squeeze().softmax(1) if pool else y


def test_a_graph_is_for_the_arguments_that_the_example_gives_it():
    model = Net(lambda m, x: m.inner(x, x.sigmoid(), pool=True), inner=Masked(4, 4))
    for patched in (transform(model)[0], reloaded(transform(model.inner, (X, X), example_kwargs={"pool": True})[0])):
        inner = getattr(patched, "inner", patched)
        assert len(repair_nodes(inner)) == 1 and "mul" in nodes(inner)
        assert inner(ONE, ONE, pool=True).shape == inner(ONE, pool=True).shape == (1, 4)


def test_stock_layers_keep_their_class_and_each_part_is_repaired():
    model = Nested()
    patched = patch(model, IMAGES)
    leaves = [(m, patched.get_submodule(path)) for path, m in model.named_modules() if not list(m.children())]
    assert all(type(old) is type(new) for old, new in leaves)
    pooled = torch.randn(1, 4, 1, 1)
    for part in (patched.head, patched.head[1:], patched.head[2], nn.Sequential(*patched.head.children())):
        assert part(pooled).isfinite().all()


def new_layer(model):
    model.head[2] = nn.BatchNorm2d(4)
    return model


@pytest.mark.parametrize("swap", [new_layer, nn.SyncBatchNorm.convert_sync_batchnorm])
def test_a_swapped_layer_is_repaired_in_every_version(swap):
    want = patch(Nested(), IMAGES)
    swapped = swap(copy.deepcopy(want))
    torch.compiler.reset()
    versions = [copy.deepcopy(swapped), reloaded(swapped), fx.symbolic_trace(copy.deepcopy(swapped))]
    versions += [torch.compile(copy.deepcopy(swapped), backend="eager", fullgraph=True), swapped]
    for rows in (1, 4, 1):  # the first gradient passes, and the last is stopped
        results = step(want, (IMAGES[:rows],))
        for version in versions:
            same(step(version, (IMAGES[:rows],))[0], results[0])
        same(step(swapped, (IMAGES[:rows],)), results)
    assert fxguard.check(swapped, IMAGES, batch=4).ok


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.BatchNorm1d(4)

    def features(self, x):
        return self.norm(x)

    def forward(self, x, gate=None):
        return self.norm(x) if gate is None else self.norm(x) * gate


def test_a_swapped_layer_is_repaired_while_the_python_forward_runs():
    swapped = nn.SyncBatchNorm.convert_sync_batchnorm(patch(Gated(), X))
    torch.compiler.reset()
    same(swapped(ONE, ONE), swapped(ONE) * ONE)
    same(torch.compile(swapped, backend="eager", fullgraph=True)(ONE, ONE), swapped(ONE) * ONE)
    assert fxguard.check(swapped, (X, X), batch=4).ok


def test_a_swapped_layer_that_is_reached_another_way_is_repaired():
    model = Net(lambda m, x: m.inner.features(x), inner=nn.SyncBatchNorm.convert_sync_batchnorm(patch(Gated(), X)))
    assert fxguard.check(model, X, batch=4).ok and model(ONE).shape == (1, 4)


@pytest.mark.parametrize("inplace", [False, True])
def test_a_swapped_layer_carries_its_repair_after_another_transform(inplace):
    again = transform(nn.SyncBatchNorm.convert_sync_batchnorm(patch(Gated(), X)), inplace=inplace)[0]
    assert reloaded(again).features(ONE).shape == (1, 4)
    again.norm = nn.BatchNorm1d(4)
    assert again(ONE).shape == (1, 4) and repair_nodes(again)[0].target.__name__ == "safe_batch_norm"


def test_a_function_in_a_layers_place_is_called():
    patched = patch(Gated(), X)
    del patched.norm
    patched.norm = torch.relu
    same(patched(ONE), ONE.relu(), exact=True)


def test_the_finding_names_the_call_that_fails_and_not_another_of_the_same_layer():
    class Twice(Gated):
        def forward(self, x):
            return self.norm(torch.cat([x, -x])).sum() + self.norm(x)

    patched, report = transform(Twice())
    failing = {name: list(node.meta["fxguard"].failing) for name, node in nodes(patched).items()}
    assert report.findings[0].node == "norm_1" and (failing["norm"], failing["norm_1"]) == ([], [1])


def test_a_wrappers_node_has_its_facts_too():
    patched = transform(nn.DataParallel(Gated()))[0]
    assert [list(node.meta["fxguard"].failing) for node in patched.graph.nodes if node.op == "call_function"] == [[1]]


def test_a_submodule_that_is_added_to_a_sequential_for_an_edit_runs_only_as_its_node():
    patched = patch(norm_net(), X)
    want, output = patched(X).neg().relu(), patched.graph.output_node()
    patched.add_submodule("last", nn.ReLU())
    with patched.graph.inserting_before(output):
        output.args = (patched.graph.call_module("last", (patched.graph.call_method("neg", output.args),)),)
    patched.recompile()
    same(patched(X), want)


def test_a_shallow_copy_has_a_graph_of_its_own():
    patched = patch(Squeezing(), X)
    twin, want = copy.copy(patched), patched(ONE)
    output = twin.graph.output_node()
    with twin.graph.inserting_before(output):
        output.args = (twin.graph.call_method("neg", output.args),)
    twin.recompile()
    same([patched(ONE), twin(ONE)], [want, -want], exact=True)


def test_a_shallow_copys_repaired_methods_are_its_own():
    model = Net(lambda m, x: m.fc(x)[..., None].squeeze() * m.gain, gain=1)
    patched = patch(model, X)
    twin = copy.copy(patched)
    twin.gain = 2
    same(twin(ONE), 2 * patched(ONE), exact=True)


class OwnClassInSuper(Gated):
    def train(self, mode=True):
        return super(self.__class__, self).train(mode)


class ExactClass(Gated):
    def forward(self, x):
        return self.norm(x) * (2 if type(self) is ExactClass else 1)


@pytest.mark.parametrize("build", [OwnClassInSuper, ExactClass])
def test_a_model_that_depends_on_its_exact_class_keeps_it(build):
    model = build()
    patched, report = transform(model)
    assert report.ok and type(patched) is build and "keeps its class" in report.notes[0]
    assert patched(ONE).shape == (1, 4)
    same(patched.eval()(X), model.eval()(X), exact=True)


class Rebuilt(Gated):
    def __getstate__(self):
        return {"weights": self.state_dict()}

    def __setstate__(self, state):
        self.__init__()
        self.load_state_dict(state["weights"])


def test_a_class_that_rebuilds_itself_when_it_is_copied_stays_repaired():
    patched = patch(Rebuilt(), X)
    for version in (copy.deepcopy(patched), reloaded(patched)):
        same(version(ONE), patched(ONE), exact=True)


def test_symbolic_trace_takes_a_root_with_keywords_that_it_ignores():
    class Lenient(Gated):
        def forward(self, x, **ignored):
            return self.norm(x)

    patched = patch(Lenient(), X)
    same(fx.symbolic_trace(patched)(ONE, other=1), patched(ONE), exact=True)


def test_a_pass_warns_of_sizes_that_it_could_not_decide():
    class Broken(fxguard.rules.Rule):
        """It raises."""

        code, name = "ABC001", "broken"

        def find(self, study):
            raise KeyError("oops")

    with pytest.warns(RuntimeWarning, match="ABC001.*oops"):
        assert not fxguard.as_pass("broken", X, batch=4, rules=[Broken])(fx.symbolic_trace(norm_net())).modified


def test_another_kind_of_layer_in_its_place_is_left_alone():
    patched = patch(norm_net(), X)
    patched[1] = nn.Sequential(nn.LayerNorm(6), nn.BatchNorm1d(6, affine=False).eval())
    same(patched(ONE), nn.Sequential(*patched)(ONE), exact=True)


def test_a_graph_that_is_wrong_gives_way_to_the_python_forward(monkeypatch):
    node = tracer.Tracer.node

    def wrong(self, op, target, *args, **kwargs):
        return node(self, op, operator.mul if target is operator.truediv else target, *args, **kwargs)

    monkeypatch.setattr(tracer.Tracer, "node", wrong)
    model = Squeezing()
    patched, report = transform(model)
    assert report.ok and report.findings[0].fixed and report.findings[0].node is None
    assert "gave a graph that failed the parity check" in report.notes[0]
    for version in (patched, reloaded(patched)):
        same(version(ONE), model(X)[:1])


def test_a_forward_that_is_wrapped_and_put_back_stays_repaired():
    patched = patch(Squeezing(), X)
    patched.earlier = patched.forward
    patched.forward = types.MethodType(lambda self, x: -self.earlier(x), patched)
    same(copy.deepcopy(patched)(ONE), -patched.earlier(ONE), exact=True)
    patched.forward = patched.earlier
    same(reloaded(patched)(ONE), patched(ONE), exact=True)
    same(reloaded(patched).earlier(ONE), patched(ONE), exact=True)


class Many(nn.Module):
    def __init__(self):
        super().__init__()
        self.net, self.last = norm_net(), nn.Linear(2, 3)

    def forward(self, x):
        y = self.last(self.net(x))[..., None].squeeze()
        y += 1
        return torch.cross(y, x[:, :3]), F.softmax(y, 1)


@pytest.mark.slow
def test_each_pass_changes_its_own_node_and_keeps_all_meta():
    graph_module = fx.symbolic_trace(Many())
    graph_module.meta["mine"] = 1
    for node in graph_module.graph.nodes:
        node.meta["mine"] = node.name
    for rule, name in (("batch-norm", "net_1"), ("squeeze", "squeeze"), ("cross", "cross")):
        before, code = nodes(graph_module), graph_module.code
        result = fxguard.as_pass(rule, X, batch=4)(graph_module)
        after = nodes(result.graph_module)
        changed = [n for n, old in before.items() if (old.op, repr(old.target)) != (after[n].op, repr(after[n].target))]
        assert result.modified and changed == [name] and len(after) <= len(before) + 1 and graph_module.code == code
        assert all(after[n].meta.get("mine") == old.meta.get("mine") for n, old in before.items())
        graph_module = result.graph_module
    for version in (graph_module, copy.deepcopy(graph_module), reloaded(graph_module)):
        assert [t.shape for t in version(ONE)] == [(1, 3)] * 2 and len(repair_nodes(version)) == 3
    twin = copy.deepcopy(graph_module)
    assert twin.meta == {"mine": 1} and nodes(twin)["cross"].meta["mine"] == "cross"


def test_a_pass_whose_fault_is_a_warning_converges():
    class Cloud(nn.BatchNorm1d):
        def forward(self, x):
            return F.batch_norm(x.view(-1, 2, 2), None, None, self.weight, self.bias, True)

    settings = {"large-batch-norm.limits": {"batch-norm-cudnn": 6}}
    passes = PassManager([fxguard.as_pass("large-batch-norm", X, batch=12, target="cuda", settings=settings)])
    result = passes(fx.symbolic_trace(Cloud(2)))
    assert result.modified and not passes(result.graph_module).modified


def test_transform_keeps_the_meta_of_a_patched_model():
    patched = patch(ByHelper(), IMAGES)
    nodes(patched)["stem"].meta["mine"] = 1
    assert nodes(transform(patched, IMAGES)[0])["stem"].meta["mine"] == 1
