"""A backbone and a head, with initial weights that a seed fixes."""

import torch
from torch import Tensor, nn

from fastgcil.engine.models.heads import Head
from fastgcil.engine.models.resnet import ResNet
from fastgcil.engine.seeds import generator

# Finite, because a soft target of zero times minus infinity is NaN.
UNSEEN_LOGIT = -1e4


class Network(nn.Module):
    def __init__(self, depth: int, head: type[Head], classes: int, seed: int) -> None:
        super().__init__()
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(int(generator(seed, "weights").integers(1 << 63)))
            self.backbone = ResNet(depth, head.rectified_features)
            self.head = head(self.backbone.width, classes)

    def forward(self, images: Tensor) -> Tensor:
        logits: Tensor = self.head(self.backbone(images))
        return logits


def mask_unseen(logits: Tensor, seen: Tensor) -> Tensor:
    return torch.where(seen, logits, UNSEEN_LOGIT)
