"""The first ablation of ReMix."""

from dataclasses import dataclass

from fastgcil.engine.methods.er import ER
from fastgcil.engine.plan import Mixup


@dataclass(frozen=True)
class ReMixV1(ER):
    """Mixup among the exemplars only; new images stay raw."""

    name: str = "remix-v1"
    mixup: Mixup = Mixup(alpha=1.0, among="exemplars")
