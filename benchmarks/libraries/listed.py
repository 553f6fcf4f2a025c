"""Models of segmentation-models-pytorch, MONAI and torch-geometric, which have no registry to enumerate."""

from __future__ import annotations

from typing import Any

import torch

from .subject import Inputs, Subject, images, of_images

SMP_SIDES = {
    "FPN": 64, "Linknet": 32, "MAnet": 64, "PAN": 128, "UnetPlusPlus": 32, "DeepLabV3": 32, "UPerNet": 64,
    "Segformer": 64,
}  # fmt: skip
MONAI: dict[str, tuple[int, dict[str, Any]]] = {
    "BasicUNet": (32, {"features": (4, 4, 4, 4, 4, 4)}),
    "AttentionUnet": (4, {"in_channels": 1, "out_channels": 2, "channels": (4, 8, 8), "strides": (2, 2)}),
    "VNet": (16, {}),
    "HighResNet": (8, {}),
    "UNETR": (32, {"in_channels": 1, "out_channels": 2, "img_size": 32, "hidden_size": 24, "mlp_dim": 24}),
    "VarAutoEncoder": (
        8,
        {"in_shape": (1, 8, 8), "out_channels": 1, "latent_size": 2, "channels": (4, 4), "strides": (1, 2)},
    ),
}
GRAPH_NETWORKS = ("GCN", "GraphSAGE", "GIN", "GAT", "EdgeCNN", "pooled_MLP")
NODES = 5  # in each graph


def build_smp(family: str, member: str) -> Subject:
    import segmentation_models_pytorch as smp

    model = getattr(smp, family)("resnet18", encoder_weights=None)
    return of_images(family, model, images, SMP_SIDES[family], "batch _ side side")


def build_monai(family: str, member: str) -> Subject:
    from monai.networks import nets

    side, options = MONAI[family]
    return of_images(family, getattr(nets, family)(spatial_dims=2, **options), _scans, side, "batch _ side side")


def build_pyg(family: str, member: str) -> Subject:
    from torch_geometric import nn as gnn

    if family != "pooled_MLP":
        model = getattr(gnn, family)(4, 8, 2, norm="batch_norm")
        return Subject(family, model, lambda batch, nodes: _rings(batch, nodes)[:2], NODES)
    layers = [(gnn.GCNConv(4, 8), "x, edges -> x"), (gnn.global_mean_pool, "x, batch -> x"), gnn.MLP([8, 8, 2])]
    return Subject(family, gnn.Sequential("x, edges, batch", layers), _rings, NODES)


def _scans(batch: int, side: int) -> Inputs:
    return (torch.randn(batch, 1, side, side),)


def _rings(batch: int, nodes: int) -> tuple[torch.Tensor, ...]:
    """Graphs joined into one, as torch-geometric batches them."""
    node = torch.arange(batch * nodes)
    return torch.randn(len(node), 4), torch.stack([node, node - node % nodes + (node + 1) % nodes]), node // nodes
