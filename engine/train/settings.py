"""The settings of training. The defaults are the paper's experiment."""

from dataclasses import dataclass

from fastgcil.engine.errors import InputError, require_amount, require_whole

PRECISIONS = ("mixed", "fp32", "bf16", "fp16")
ENGINES = ("auto", "torch", "fused")


@dataclass(frozen=True)
class Training:
    epochs: int = 100  # In each phase.
    batch_size: int = 128
    learning_rate: float = 0.1  # Divided by 10 after 60% and after 80% of a phase's epochs.
    momentum: float = 0.9
    weight_decay: float = 5e-4
    depth: int = 32  # Of the ResNet.

    def __post_init__(self) -> None:
        require_whole("epochs", self.epochs)
        require_whole("batch_size", self.batch_size, 2, 65_536)
        require_whole("depth", self.depth, 8, 1202)
        for name in ("learning_rate", "momentum", "weight_decay"):
            require_amount(name, getattr(self, name))
        if (self.depth - 2) % 6:
            raise InputError(f"depth must be 6n + 2, such as 20, 32 or 56, not {self.depth}.")
