import pytest
import torch

import fxguard
from fxguard.cli import sources
from fxguard.cli.request import Request
from fxguard.core import private
from support import Net, clean, codes, fails, hold, norm_net, rows, step

pytestmark = [pytest.mark.libraries, pytest.mark.filterwarnings("ignore")]


def test_deeplabv3_trains_at_batch_one():
    models = pytest.importorskip("torchvision.models")
    model, x = models.get_model("deeplabv3_mobilenet_v3_large", weights_backbone=None), torch.randn(2, 3, 64, 64)
    patched, report = fxguard.transform(model, x, device="cpu")
    assert list(report.failing) == [1] and report.ok and "classifier.0.convs.4.2" in patched.code
    assert fails(model, (x[:1],)) and not fails(patched, (torch.randn(1, 3, 96, 80),))


def test_a_detector_gets_an_inferred_verdict():
    pytest.importorskip("torchvision")
    small = [("min_size", 64), ("max_size", 64), ("box_batch_size_per_image", 8), ("num_classes", 3)]
    loaded = sources.load(Request("torchvision:fasterrcnn_mobilenet_v3_large_320_fpn", False, arguments=small))
    report = fxguard.check(loaded.model, loaded.example, mode="eval", device="cpu")
    assert report.ok and 255 in report.inferred and 255 not in report.ran


def test_models_by_name_infer_their_inputs(tmp_path):
    transformers, _ = pytest.importorskip("transformers"), pytest.importorskip("timm")
    transformers.T5Config(d_model=16, d_ff=16, num_layers=1, vocab_size=50).save_pretrained(tmp_path)
    for name, failing in ((f"hf:{tmp_path}", []), ("timm:test_resnet", [])):
        loaded = sources.load(Request(name, False))
        assert list(fxguard.check(loaded.model, loaded.example, batch=3, device="cpu").failing) == failing


def test_one_epoch_under_the_transformers_trainer(tmp_path):
    transformers, _ = pytest.importorskip("transformers"), pytest.importorskip("accelerate")
    cls = transformers.ResNetForImageClassification
    model = cls(transformers.ResNetConfig(embedding_size=4, hidden_sizes=[8], depths=[1], num_labels=2))
    data = [{"pixel_values": torch.randn(3, 4, 4), "labels": torch.tensor(i % 2)} for i in range(9)]
    example = torch.utils.data.default_collate(data[:4])
    same_model, report = fxguard.transform(model, example, batch=4, inplace=True, device="cpu")
    assert same_model is model and type(model) is cls and list(report.failing) == [1] and report.ok
    arguments = transformers.TrainingArguments(
        tmp_path, per_device_train_batch_size=4, num_train_epochs=1, use_cpu=True, report_to=[]
    )
    assert transformers.Trainer(model, arguments, train_dataset=data).train().global_step == 3
    model.save_pretrained(tmp_path / "saved")
    torch.testing.assert_close(cls.from_pretrained(tmp_path / "saved").state_dict(), model.state_dict())


def test_one_epoch_under_lightning():
    lightning = pytest.importorskip("lightning")

    class Task(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = norm_net()

        def forward(self, x):
            return self.net(x)[..., None].squeeze().softmax(1)

        def training_step(self, x, _):
            return self(x)[:, 0].mean()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    task, loader = Task(), torch.utils.data.DataLoader(torch.randn(9, 4), 4)
    assert fxguard.transform(task, next(iter(loader)), batch=loader, inplace=True, device="cpu")[1].ok
    trainer = lightning.Trainer(
        max_epochs=1, accelerator="cpu", logger=False, enable_checkpointing=False, enable_progress_bar=False
    )
    trainer.fit(task, loader)
    assert (
        trainer.global_step == 3 and type(task) is Task and all(t.isfinite().all() for t in task.state_dict().values())
    )


@pytest.mark.parametrize("name", ["DeformConv2d", "DeformConv2dPack"])
def test_mmcvs_deformable_convolutions(name, monkeypatch):
    ops = pytest.importorskip("mmcv.ops")
    layer, x = getattr(ops, name)(2, 2, 3, padding=1), torch.randn(4, 2, 4, 4)
    body = (lambda m, x: m.conv(x)) if "Pack" in name else (lambda m, x: m.conv(x, m.offset(x)))
    model = Net(body, conv=layer, offset=torch.nn.Conv2d(2, 18, 1))
    forward = ops.deform_conv.DeformConv2dFunction.forward

    def watched(*args):
        assert not private.faking()
        return forward(*args)

    monkeypatch.setattr(ops.deform_conv.DeformConv2dFunction, "forward", staticmethod(watched))

    def by_row(m, x):
        return torch.cat([body(m, row) for row in x.split(1)])

    patched, _ = hold(model, x, "FXG102", [n for n in range(33, 118) if n % 32], right=by_row, batch=117)
    assert all(fails(model, rows(x, n)) and step(patched, rows(x, n)) for n in (33, 117))


def test_mmcvs_modulated_convolution_is_left_alone():
    ops = pytest.importorskip("mmcv.ops")
    clean(ops.ModulatedDeformConv2dPack(2, 2, 3, padding=1), torch.randn(4, 2, 4, 4), batch=117)


def test_an_extension_called_directly_never_gets_a_fake_tensor():
    extension = pytest.importorskip("mmcv._ext")

    def overlaps(m, x):
        assert not private.faking()
        out = x.new_zeros(len(x), len(x))
        extension.bbox_overlaps(x, x, out, mode=0, aligned=False, offset=0)
        return out

    report = fxguard.check(Net(overlaps).eval(), torch.rand(4, 4), batch=40, mode="eval", device="cpu")
    assert report.ok and not codes(report)
