"""Third-party architectures, unmodified and small: MODELS[name]() -> (model, size -> (args, kwargs))."""

import importlib

import torch

MODELS = {}


def add(name, module, build, make):
    def factory():
        torch.manual_seed(0)
        model = build(importlib.import_module(module)).train()

        def inputs(size):
            with torch.random.fork_rng(devices=[]):
                torch.manual_seed(size)
                return make(size)

        return model, inputs

    MODELS[name] = factory


def noise(*shape):
    return lambda size: ((torch.randn(size, *shape),), {})


def boxes(side, masks=False):
    def target():
        mask = {"masks": torch.ones(1, side, side, dtype=torch.uint8)} if masks else {}
        return {"boxes": torch.tensor([[4.0, 6.0, 40.0, 44.0]]), "labels": torch.tensor([1]), **mask}

    return lambda size: (([torch.rand(3, side, side) for _ in range(size)], [target() for _ in range(size)]), {})


def torchvision(name, make, **options):
    add(f"tv_{name}", "torchvision.models", lambda m: m.get_model(name, num_classes=3, **options), make)


for name in (
    "squeezenet1_1",
    "shufflenet_v2_x0_5",
    "mnasnet0_5",
    "regnet_y_400mf",
    "mobilenet_v2",
    "densenet121",
    "convnext_tiny",
    "swin_t",
):
    torchvision(name, noise(3, 32, 32))
torchvision("googlenet", noise(3, 64, 64), init_weights=False)
torchvision("mc3_18", noise(3, 2, 16, 16))
torchvision("fcn_resnet50", noise(3, 32, 32), weights_backbone=None)
torchvision("ssdlite320_mobilenet_v3_large", boxes(64), weights_backbone=None)
SMALL = {"weights_backbone": None, "min_size": 64, "max_size": 64}
torchvision("retinanet_resnet50_fpn", boxes(64), **SMALL)
torchvision("fcos_resnet50_fpn", boxes(64), **SMALL)
torchvision("maskrcnn_resnet50_fpn", boxes(64, True), box_batch_size_per_image=4, rpn_post_nms_top_n_test=4, **SMALL)

for name, side in {
    "skresnet18": 64, "ghostnet_050": 32, "repvgg_a0": 32, "dla34": 32, "hrnet_w18_small": 64, "rexnet_100": 64,
    "mobilevit_xxs": 64, "edgenext_xx_small": 64, "poolformer_s12": 32, "pvt_v2_b0": 64, "xcit_nano_12_p16_224": 64,
    "nf_regnet_b0": 64, "repvit_m0_9": 64, "convnextv2_atto": 32, "lcnet_035": 32, "tinynet_e": 32,
    "efficientvit_m0": 224, "fastvit_t8": 64, "gcresnext26ts": 64, "test_vit": 160,
}.items():  # fmt: skip
    add(f"timm_{name}", "timm", lambda m, name=name: m.create_model(name, num_classes=3), noise(3, side, side))

for name, side in {
    "FPN": 64,
    "Linknet": 32,
    "MAnet": 64,
    "PAN": 128,
    "UnetPlusPlus": 32,
    "DeepLabV3": 32,
    "UPerNet": 64,
    "Segformer": 64,
}.items():
    add(
        f"smp_{name}",
        "segmentation_models_pytorch",
        lambda m, name=name: getattr(m, name)("resnet18", encoder_weights=None),
        noise(3, side, side),
    )


def transformers(model, config, make, **options):
    add(f"hf_{model}", "transformers", lambda m: getattr(m, model)(getattr(m, config)(**options)), make)


def text(labels):
    def make(size):
        ids = torch.randint(3, 60, (size, 8))
        chosen = ids.clone() if labels == "tokens" else torch.randint(2, (size,))
        return (), {"input_ids": ids, "attention_mask": torch.ones_like(ids), "labels": chosen}

    return make


def image(side):
    return lambda size: ((), {"pixel_values": torch.randn(size, 3, side, side), "labels": torch.randint(2, (size,))})


TINY = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 32}
WORDS = {"vocab_size": 64, "pad_token_id": 0}
SEQ2SEQ = {
    "d_model": 32,
    "encoder_layers": 1,
    "decoder_layers": 1,
    "encoder_attention_heads": 2,
    "decoder_attention_heads": 2,
}
for family in ("Roberta", "Albert", "Electra", "DebertaV2", "MobileBert"):
    extra = {"pooler_hidden_size": 32} if family == "DebertaV2" else {"embedding_size": 32}
    transformers(f"{family}ForSequenceClassification", f"{family}Config", text("class"), **TINY, **WORDS, **extra)
for family in ("Llama", "Qwen2", "Mixtral", "GPTNeoX"):
    transformers(f"{family}ForCausalLM", f"{family}Config", text("tokens"), **TINY, **WORDS, num_key_value_heads=2)
transformers(
    "T5ForConditionalGeneration",
    "T5Config",
    text("tokens"),
    d_model=32,
    d_ff=32,
    num_layers=1,
    decoder_start_token_id=0,
    **WORDS,
)
transformers("BartForConditionalGeneration", "BartConfig", text("tokens"), **SEQ2SEQ, **WORDS)
transformers("MambaForCausalLM", "MambaConfig", text("tokens"), hidden_size=16, num_hidden_layers=1, **WORDS)
transformers("BeitForImageClassification", "BeitConfig", image(32), image_size=32, **TINY)
transformers(
    "SwinForImageClassification",
    "SwinConfig",
    image(32),
    image_size=32,
    embed_dim=8,
    depths=[2, 1],
    num_heads=[2, 2],
    window_size=4,
)
transformers("MobileNetV2ForImageClassification", "MobileNetV2Config", image(32), depth_multiplier=0.35)
transformers(
    "Wav2Vec2ForSequenceClassification",
    "Wav2Vec2Config",
    lambda size: ((), {"input_values": torch.randn(size, 4000), "labels": torch.randint(2, (size,))}),
    conv_dim=[8] * 7,
    **TINY,
)

for name, shape, options in (
    ("BasicUNet", (1, 32, 32), {"spatial_dims": 2, "features": (4, 4, 4, 4, 4, 4)}),
    (
        "AttentionUnet",
        (1, 4, 4),
        {"spatial_dims": 2, "in_channels": 1, "out_channels": 2, "channels": (4, 8, 8), "strides": (2, 2)},
    ),
    ("VNet", (1, 16, 16), {"spatial_dims": 2}),
    ("HighResNet", (1, 8, 8), {"spatial_dims": 2}),
    (
        "UNETR",
        (1, 32, 32),
        {"in_channels": 1, "out_channels": 2, "img_size": 32, "spatial_dims": 2, "hidden_size": 24, "mlp_dim": 24},
    ),
    (
        "VarAutoEncoder",
        (1, 8, 8),
        {
            "spatial_dims": 2,
            "in_shape": (1, 8, 8),
            "out_channels": 1,
            "latent_size": 2,
            "channels": (4, 4),
            "strides": (1, 2),
        },
    ),
):
    add(
        f"monai_{name}",
        "monai.networks.nets",
        lambda m, name=name, options=options: getattr(m, name)(**options),
        noise(*shape),
    )


def rings(size, nodes=5):
    """`size` graphs joined into one, as torch-geometric batches them."""
    node = torch.arange(size * nodes)
    return torch.randn(len(node), 4), torch.stack([node, node - node % nodes + (node + 1) % nodes]), node // nodes


for name in ("GCN", "GraphSAGE", "GIN", "GAT", "EdgeCNN"):
    add(
        f"pyg_{name}",
        "torch_geometric.nn",
        lambda m, name=name: getattr(m, name)(4, 8, 2, norm="batch_norm"),
        lambda size: (rings(size)[:2], {}),
    )
add(
    "pyg_pooled_MLP",
    "torch_geometric.nn",
    lambda m: m.Sequential(
        "x, edges, batch", [(m.GCNConv(4, 8), "x, edges -> x"), (m.global_mean_pool, "x, batch -> x"), m.MLP([8, 8, 2])]
    ),
    lambda size: (rings(size), {}),
)
