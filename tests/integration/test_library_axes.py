"""Third-party models over two axes, held against eager runs on both sides of every boundary."""

import numpy as np
import pytest
import torch

import fxguard
from fxguard.cli import sources
from fxguard.cli.request import Request
from grids import agrees, verdict_line

pytestmark = [pytest.mark.libraries, pytest.mark.filterwarnings("ignore")]
BATCHES = range(1, 9)


def beside_boundaries(report):
    """Each point whose verdict differs from a neighbour's, and the corners."""
    grid = report.regions.checked.grid
    state = grid.mask(report.regions.failing.points) + 2 * grid.mask(report.regions.remaining.points)
    chosen = np.zeros(grid.shape, bool)
    chosen[np.ix_([0, -1], [0, -1])] = True
    for rows, (before, after) in ((slice(0, 2), (np.s_[:, :-1], np.s_[:, 1:])), (slice(None), (np.s_[:-1], np.s_[1:]))):
        differs = state[rows][before] != state[rows][after]  # along the length, for the two smallest batches
        chosen[rows][before] |= differs
        chosen[rows][after] |= differs
    return [grid.point(number) for number in grid.points(chosen)]


def hold(model, make, usual, lengths, dims):
    mode = "train" if model.training else "eval"
    options = {"batch": BATCHES, "axes": {"length": lengths}, "dims": dims, "mode": mode, "device": "cpu"}
    patched, report = fxguard.transform(model, make(2, usual), **options)
    assert report.parity_holds and not report.regions.undecided, report
    agrees(report, model, make, patched, beside_boundaries(report))
    return report


def images(batch, length):
    return torch.randn(batch, 3, length, length)


@pytest.mark.parametrize(("training", "shortest"), [(False, 20), (True, 50)])
def test_wav2vec2(training, shortest):
    transformers = pytest.importorskip("transformers")
    config = transformers.Wav2Vec2Config(
        hidden_size=8, num_hidden_layers=1, num_attention_heads=2, intermediate_size=8, conv_dim=(4, 4),
        conv_kernel=(10, 3), conv_stride=(5, 2), num_conv_pos_embeddings=4, num_conv_pos_embedding_groups=2,
        mask_time_length=4, vocab_size=8,
    )  # fmt: skip
    model = transformers.Wav2Vec2ForCTC(config).train(training)
    report = hold(model, lambda batch, length: torch.randn(batch, length), 400, range(1, 2001), "batch length")
    assert verdict_line(report) == f"Still fails when length is at most {shortest - 1}."
    assert "FXG314" in {finding.code for finding in report.findings}


def test_a_swin_transformer():
    swin = pytest.importorskip("torchvision.models.swin_transformer")
    model = swin.SwinTransformer([4, 4], 8, [2, 2], [1, 2], [7, 7], stochastic_depth_prob=0.0, num_classes=3)
    report = hold(model, images, 64, range(1, 129), "batch _ length length")
    assert verdict_line(report) == "Nothing was repaired, so keep the original. Still fails when length is at most 3."


@pytest.mark.parametrize(
    ("decoder", "verdict"),
    [
        ("Unet", "Repaired: safe at every size checked."),
        ("FPN", "Still fails unless length is a multiple of 32."),
        ("DeepLabV3Plus", "Still fails unless length is a multiple of 16."),
    ],
)
def test_a_segmentation_decoder(decoder, verdict):
    smp = pytest.importorskip("segmentation_models_pytorch")
    model = getattr(smp, decoder)("tu-test_resnet", encoder_weights=None)
    assert verdict_line(hold(model, images, 64, range(16, 97), "batch _ length length")) == verdict


def test_models_by_name_know_their_axes(tmp_path):
    transformers, _ = pytest.importorskip("transformers"), pytest.importorskip("timm")
    transformers.GPT2Config(n_embd=8, n_layer=1, n_head=2, n_positions=24, vocab_size=50).save_pretrained(tmp_path)
    for name, axis, verdict in (
        (f"hf:{tmp_path}", "length", "Fails when length is at least 25."),
        ("timm:test_resnet", "side", "Fails at batch 1 when side is at most 32."),
        ("torchvision:squeezenet1_1", "S", "Fails when S is at most 16."),
    ):
        options = {"axes": {axis: range(8, 41)}, "batch": 2, "mode": "train", "device": "cpu"}
        loaded = sources.load(Request(name, False, options=options))
        assert verdict_line(fxguard.check(loaded.model, loaded.example, **options, **loaded.options)) == verdict
