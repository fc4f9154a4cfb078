"""What a method declares. It never calls the network or the optimiser, so any engine can run it."""

from dataclasses import dataclass

import numpy as np
import torch.nn.functional as F
from torch import Tensor

from fastgcil.engine.memory import MemoryPolicy, NoMemory
from fastgcil.engine.models.heads import Head, LinearHead
from fastgcil.engine.plan import Mixup
from fastgcil.engine.rows import Rows


@dataclass(frozen=True)
class Outputs:
    """A batch after the network."""

    logits: Tensor  # [batch, classes], with classes not yet seen masked.
    features: Tensor  # [batch, width]
    targets: Tensor  # Class ids, or probabilities under mixup.


@dataclass(frozen=True)
class Method:
    """The defaults train on a phase's images and the exemplars, with cross-entropy."""

    name: str
    memory: MemoryPolicy = NoMemory()
    mixup: Mixup | None = None
    head: type[Head] = LinearHead

    def rows(self, new: Rows, kept: Rows) -> Rows:
        """The rows that a phase trains on."""
        return np.concatenate([new, kept])

    def loss(self, outputs: Outputs) -> Tensor:
        """A pure function of tensors: on a GPU it is called once and replayed."""
        return F.cross_entropy(outputs.logits, outputs.targets)

    def references(self, kept_by_phase: list[Rows]) -> list[Rows]:
        """Groups of kept rows, for each of which `adjust` gets a gradient at every step."""
        return []

    def adjust(self, gradient: Tensor, references: Tensor) -> Tensor:
        """The flat gradient to step along, given the reference gradients [groups, parameters]."""
        return gradient
