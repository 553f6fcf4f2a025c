"""A two-stage detector head that returns four 0-d losses in training and Python zeros in eval."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

CODE = "FXG103"
OPTIONS = {"replicas": 4}


class TwoStageHead(nn.Module):
    def __init__(self, width: int = 8, classes: int = 3, proposals: int = 4) -> None:
        super().__init__()
        self.proposals = proposals
        self.base = nn.Sequential(nn.Conv2d(3, width, 3, 2, 1), nn.ReLU())
        self.rpn_score, self.rpn_box = nn.Conv2d(width, 1, 1), nn.Conv2d(width, 4, 1)
        self.cls_score, self.box_pred = nn.Linear(width, classes), nn.Linear(width, 4)

    def forward(self, images: Tensor, boxes: Tensor, labels: Tensor) -> tuple[Any, ...]:
        features = self.base(images)
        objectness, anchors = self.rpn_score(features).flatten(1), self.rpn_box(features).flatten(2).transpose(1, 2)
        best = objectness.topk(self.proposals, 1).indices.unsqueeze(2)
        rois = anchors.gather(1, best.expand(-1, -1, 4))
        pooled = features.flatten(2).transpose(1, 2).gather(1, best.expand(-1, -1, features.size(1)))
        scores, deltas = self.cls_score(pooled), self.box_pred(pooled)
        rpn_cls: Any = 0
        rpn_box: Any = 0
        rcnn_cls: Any = 0
        rcnn_box: Any = 0
        if self.training:
            near = (anchors.detach() - boxes[:, None]).abs().sum(2) < 2
            rpn_cls = F.binary_cross_entropy_with_logits(objectness, near.to(objectness.dtype))
            rpn_box = F.smooth_l1_loss(rois, boxes[:, None].expand_as(rois))
            rcnn_cls = F.cross_entropy(scores.transpose(1, 2), labels[:, None].expand(-1, self.proposals))
            rcnn_box = F.smooth_l1_loss(rois.detach() + deltas, boxes[:, None].expand_as(rois))
        return rois, scores.softmax(2), deltas, rpn_cls, rpn_box, rcnn_cls, rcnn_box


def build() -> tuple[nn.Module, Any]:
    return TwoStageHead(), (torch.randn(4, 3, 8, 8), torch.rand(4, 4), torch.tensor([0, 1, 2, 1]))
