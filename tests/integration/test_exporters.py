"""Tools from other packages, on patched models."""

import pytest
import torch

from support import same
from tool_models import IMAGES, MODELS, Nested, patch

pytestmark = [pytest.mark.libraries, pytest.mark.filterwarnings("ignore")]


@pytest.mark.parametrize("dynamo", [False, True])
@pytest.mark.parametrize("name", MODELS)
def test_onnx_with_a_dynamic_batch_gives_one_row_its_result(name, dynamo, tmp_path):
    pytest.importorskip("onnxscript")
    runtime = pytest.importorskip("onnxruntime")
    build, x = MODELS[name]
    model, path = build().eval(), str(tmp_path / "model.onnx")
    dynamic = {"dynamic_shapes": ({0: "batch"},)} if dynamo else {"dynamic_axes": {"x": {0: "batch"}}}
    torch.onnx.export(patch(model, x), (x,), path, input_names=["x"], dynamo=dynamo, **dynamic)
    session = runtime.InferenceSession(path, providers=["CPUExecutionProvider"])
    for rows in (4, 1):
        same(torch.from_numpy(session.run(None, {"x": x[:rows].numpy()})[0]), model(x)[:rows].detach())


def test_a_feature_extractor_has_the_originals_names_and_the_repair():
    extraction = pytest.importorskip("torchvision.models.feature_extraction")
    model = Nested()
    patched = patch(model, IMAGES)
    assert extraction.get_graph_node_names(patched) == extraction.get_graph_node_names(model)
    features = extraction.create_feature_extractor(patched, {"head.2": "norm", "fc": "logits"})(IMAGES[:1])
    same(features["logits"], patched(IMAGES[:1]), exact=True)
