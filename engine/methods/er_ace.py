"""Experience replay with an asymmetric cross-entropy."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from fastgcil.engine.methods.er_reservoir import ERReservoir
from fastgcil.engine.methods.outputs import Outputs
from fastgcil.engine.models.network import mask_unseen


@dataclass(frozen=True)
class ERACE(ERReservoir):
    """New images compete only among their own batch's classes (Caccia et al., 2022)."""

    name: str = "er-ace"

    def loss(self, outputs: Outputs) -> Tensor:
        new, replay = outputs.batches()
        present = torch.zeros_like(outputs.seen).index_fill(0, new.targets, True)
        incoming = F.cross_entropy(mask_unseen(new.logits, present), new.targets)
        return incoming + replay.replayed.all() * F.cross_entropy(replay.logits, replay.targets)
