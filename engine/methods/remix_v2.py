"""The second ablation of ReMix."""

from dataclasses import dataclass

from fastgcil.engine.methods.er import ER
from fastgcil.engine.plan import Mixup


@dataclass(frozen=True)
class ReMixV2(ER):
    """Mixup among the new images only; exemplars stay raw."""

    name: str = "remix-v2"
    mixup: Mixup = Mixup(alpha=1.0, among="new")
