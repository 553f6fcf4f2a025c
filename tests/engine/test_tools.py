"""What torch's tools do with the original, they do with the patched model, and the repair comes along."""

import copy
import traceback

import pytest
import torch
import torch.nn.functional as F
from torch import fx, nn
from torch.ao import quantization
from torch.ao.quantization import quantize_fx
from torch.fx.experimental.optimization import fuse
from torch.fx.passes.shape_prop import ShapeProp
from torch.nn.utils import parametrize

import fxguard
from fxguard.errors import PatchError
from support import Net, needs_script, norm_net, reloaded, same
from tool_models import IMAGES, MODELS, Nested, X, patch

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture(params=MODELS)
def pair(request):
    """A model, the patched model, and an example."""
    build, example = MODELS[request.param]
    model = build()
    return model, patch(model, example), example


def test_fx_can_run_trace_and_transform_it(pair):
    _, patched, x = pair
    want = patched(x[:1])
    patched.graph.lint()
    same(fx.Interpreter(patched).run(x[:1]), want, exact=True)
    same(ShapeProp(patched).propagate(x[:1]), want, exact=True)
    traced = fx.symbolic_trace(patched)
    for version in (traced, copy.deepcopy(traced), fx.symbolic_trace(traced)):
        same(version(x[:1]), want, exact=True)
    assert set(traced.state_dict()) == set(patched.state_dict())


def test_fxs_transformer_keeps_the_repair():
    patched = patch(norm_net(), X)
    same(fx.Transformer(patched).transform()(X[:1]), patched(X[:1]), exact=True)


def test_tracing_gives_the_originals_nodes_for_a_repaired_layer():
    model = Nested()
    nodes = [[(n.op, n.name) for n in fx.symbolic_trace(m).graph.nodes] for m in (model, patch(model, IMAGES))]
    assert nodes[0] == nodes[1]


def test_tracing_keeps_a_repair_of_the_output():
    class Loss(nn.Linear):
        def forward(self, x):
            return {"loss": super().forward(x).mean()}

    patched, _ = fxguard.transform(Loss(4, 4), X, batch=4, replicas=2, device="cpu")
    assert "scalars_to1d(" in patched.code
    for call in (patched, fx.Interpreter(patched).run, fx.symbolic_trace(patched)):
        assert call(X)["loss"].shape == (1,)


@pytest.mark.many_cases
@pytest.mark.parametrize("strict", [False, True])
def test_export(pair, strict):
    model, patched, x = pair
    if strict and torch.__version__.startswith("2.9.") and "forward" in vars(patched):
        pytest.skip("the strict export of torch 2.9 takes no forward that is a callable object")
    model.eval(), patched.eval()
    same(torch.export.export(patched, (x,), strict=strict).module()(x), model(x), exact=True)
    same(torch.export.export(patched, (x[:1],), strict=strict).module()(x[:1]), model(x)[:1])


class Options(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = norm_net()

    def forward(self, x, scale=None, shift=None):
        y = self.net(x)
        return (y if scale is None else y * scale) + (0 if shift is None else shift)


@pytest.mark.parametrize("own_graph", [False, True])
def test_export_takes_keywords_and_hooks_as_for_the_original(own_graph):
    model, shift = Options().eval(), torch.full((2,), 5.0)
    if own_graph:
        model.graph = "a skeleton"
    model.register_forward_hook(lambda module, args, output: -output)
    patched = patch(model, X)
    exported = torch.export.export(patched, (X,), {"shift": shift}, strict=False).module()
    for version in (exported, torch.compile(patched, backend="eager", fullgraph=True)):
        same(version(X, shift=shift), model(X, shift=shift), exact=True)


@pytest.mark.many_cases
def test_compile_with_no_graph_break(pair):
    _, patched, x = pair
    torch.compiler.reset()
    same(torch.compile(patched, backend="eager", fullgraph=True)(x[:1]), patched(x[:1]), exact=True)


@needs_script
def test_jit_trace(pair):
    model, patched, x = pair
    same(torch.jit.trace(patched.eval(), x)(x), model.eval()(x), exact=True)


def test_grad_and_vmap(pair):
    model, patched, x = pair

    def results(module, rows):
        module = torch.func.replace_all_batch_norm_modules_(copy.deepcopy(module))

        def loss(weights, inputs):
            return torch.func.functional_call(module, weights, (inputs,)).pow(3).sum()

        weights = dict(module.named_parameters())
        per_batch = torch.func.vmap(torch.func.grad(loss), (None, 0))(weights, torch.stack([rows, rows.flip(0) * 2]))
        return torch.func.grad(loss)(weights, rows), per_batch

    same(results(patched, x), results(model, x), exact=True)
    assert all(t.isfinite().all() for part in results(patched, x[:1]) for t in part.values())


def test_grad_in_eval_and_with_buffers_passed_in_at_one_row():
    patched = patch(norm_net(), X)

    def loss(weights, buffers, x):
        return torch.func.functional_call(patched, (weights, buffers), (x,)).sum()

    for x in (X, X[:1]):
        buffers = {name: buffer.clone() for name, buffer in patched.named_buffers()}
        gradients = torch.func.grad(loss)(dict(patched.named_parameters()), buffers, x)
    assert not gradients["0.weight"].any() and gradients["3.weight"].any()  # the single row came after a real batch


def test_fusing():
    model = Nested().eval()
    patched = patch(model, IMAGES)
    fused = quantization.fuse_modules(patched, [["head.1", "head.2", "head.3"]])
    assert type(fused.head[2]) is nn.Identity
    for version in (fused, fuse(patched)):
        same(version(IMAGES), model(IMAGES))
    assert not any(isinstance(module, nn.BatchNorm2d) for module in fuse(patched).modules())


def test_prepare_fx():
    def quantized(module):
        prepared = quantize_fx.prepare_fx(copy.deepcopy(module), quantization.get_default_qconfig_mapping(), (IMAGES,))
        prepared(IMAGES)
        return quantize_fx.convert_fx(prepared)(IMAGES)

    model = Nested().eval()
    same(quantized(patch(model, IMAGES)), quantized(model), exact=True)


@pytest.mark.parametrize("path", ["", "head.2"])
def test_a_parametrization_survives_a_copy_and_can_be_removed(path):
    model = Nested().eval()
    patched = patch(model, IMAGES)
    name = "weight" if path else "scale"
    for either in (model, patched):
        parametrize.register_parametrization(either.get_submodule(path), name, nn.Softplus())
    twin = copy.deepcopy(patched)
    same(twin(IMAGES), model(IMAGES), exact=True)
    if not path:  # torch's own copy of a stock layer shares its class, and so this edit, with the layer
        parametrize.remove_parametrizations(twin, name)
    same([twin(IMAGES), patched(IMAGES)], [model(IMAGES)] * 2, exact=True)
    assert twin.train()(IMAGES[:1]).isfinite().all() and isinstance(twin, fx.GraphModule)


def test_a_model_that_is_parametrized_already():
    model = parametrize.register_parametrization(Nested(), "scale", nn.Softplus())
    twin = copy.deepcopy(patch(model, IMAGES))
    parametrize.remove_parametrizations(twin, "scale")
    assert twin(IMAGES[:1]).isfinite().all() and parametrize.is_parametrized(model)


def doubled(module, args: tuple[torch.Tensor], output: torch.Tensor):
    return output * 2


@needs_script
def test_a_model_with_no_repair_can_be_scripted():
    model = Nested().eval()
    model.fc.register_forward_hook(doubled)
    patched, report = fxguard.transform(model, IMAGES, batch=4, mode="eval", device="cpu")
    assert not report.findings
    for version in (patched, nn.Sequential(patched)):
        same(torch.jit.script(version)(IMAGES), model(IMAGES), exact=True)
    assert isinstance(patched, fx.GraphModule)


@pytest.mark.many_cases
@pytest.mark.parametrize("inplace", [False, True])
@needs_script
def test_scripting_a_repair_says_why_it_cannot(pair, inplace):
    model, _, x = pair
    patched = patch(model, x, inplace=inplace)
    for version in (patched, reloaded(patched), nn.Sequential(patched)):
        with pytest.raises(PatchError, match="fxguard has repaired it"):
            torch.jit.script(version)


def test_an_error_names_the_users_line():
    class Net(nn.Linear):
        def project(self, x):
            return F.linear(x, self.weight)

        def forward(self, x):
            return self.project(x)[..., None].squeeze()

    patched = patch(Net(4, 4), X)
    assert "keep_axes" in patched.code
    with pytest.raises(RuntimeError) as raised:
        patched(torch.randn(2, 9))
    last = traceback.extract_tb(raised.tb)[-1]
    assert (last.filename, last.line) == (__file__, "return F.linear(x, self.weight)")


@pytest.mark.parametrize(
    "body",
    [
        lambda y: y.mean(),
        lambda y: F.mse_loss(y, y.detach() * 2),
        lambda y: y.sum() / y.shape[0],
        lambda y: y.view(y.shape[0], -1),
    ],
    ids=["mean", "loss", "ratio", "view"],
)
def test_an_export_keeps_the_repair_of_an_empty_selection(body):
    model, keep = Net(lambda m, x, keep: body(m.fc(x)[keep == 1])), torch.tensor([1, 0, 1, 0])
    patched, report = fxguard.transform(model, (X, keep), batch=4, device="cpu")
    assert report.ok and report.failing
    exported = torch.export.export(patched, (X, keep), strict=False).module()
    for mask in (keep, keep * 0):
        same(exported(X, mask), patched(X, mask))
