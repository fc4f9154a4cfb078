"""ReMix without its replay."""

from dataclasses import dataclass

from fastgcil.engine.methods.base import Method
from fastgcil.engine.plan import Mixup


@dataclass(frozen=True)
class MixupOnly(Method):
    """Mixup on the current phase's images, with no exemplars."""

    name: str = "mixup"
    mixup: Mixup = Mixup(alpha=1.0)
