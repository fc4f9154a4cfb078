"""Heads: from features to a logit for every class."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class LinearHead(nn.Linear):
    """The usual head."""

    rectified_features = True


class CosineHead(nn.Linear):
    """The cosine of feature and class weight, times one learned scale (Hou et al., 2019)."""

    rectified_features = False

    def __init__(self, width: int, classes: int) -> None:
        super().__init__(width, classes, bias=False)
        self.scale = nn.Parameter(torch.ones(1))

    def forward(self, features: Tensor) -> Tensor:
        return self.scale * F.linear(F.normalize(features), F.normalize(self.weight))


Head = LinearHead | CosineHead
