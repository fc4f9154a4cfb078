"""SGD as one fused kernel over flat buffers, with its loss scale on the device."""

import torch
from torch import Tensor, nn
from torch.optim.sgd import sgd

from fastgcil.engine.train.settings import Training

ALIGNMENT = 4  # Values: cuDNN and compiled kernels want each tensor on a 16-byte boundary.
FIRST_SCALE = 2.0**12
GROW_AFTER = 2000  # Steps with no overflow, as in torch's GradScaler.


class FlatSGD:
    """Moves a network's parameters into one buffer, and steps it along `gradient`."""

    def __init__(self, network: nn.Module, training: Training, scaled: bool) -> None:
        self.training, self.scaled = training, scaled
        self.parameters = list(network.parameters())
        self._offsets = [0]
        for parameter in self.parameters:
            self._offsets.append(self._offsets[-1] + -(-parameter.numel() // ALIGNMENT) * ALIGNMENT)
        self.weights = self.parameters[0].new_zeros(self._offsets[-1])
        for parameter, view in zip(self.parameters, self.views(self.weights), strict=True):
            parameter.data = view.copy_(parameter.detach())
        self.gradient = torch.zeros_like(self.weights)
        self.momentum = torch.zeros_like(self.weights)
        self.scale = self.weights.new_ones((), dtype=torch.float32)
        self.skipped = torch.zeros_like(self.scale)
        self._clean_steps = torch.zeros_like(self.scale)

    def views(self, flat: Tensor) -> list[Tensor]:
        """Each parameter's part of a buffer [..., len(weights)], in the parameter's own layout."""
        return [
            flat.as_strided(
                (*flat.shape[:-1], *parameter.shape),
                (*flat.stride()[:-1], *parameter.stride()),
                flat.storage_offset() + offset,
            )
            for parameter, offset in zip(self.parameters, self._offsets, strict=False)
        ]

    def state(self) -> dict[str, Tensor]:
        return {
            "weights": self.weights,
            "momentum": self.momentum,
            "loss scale": self.scale,
            "skipped steps": self.skipped,
            "clean steps": self._clean_steps,
        }

    def restart(self) -> None:
        """Begin a phase. Nothing but the weights carries over, so a checkpoint needs no more."""
        for tensor in (self.momentum, self.skipped, self._clean_steps):
            tensor.zero_()
        self.scale.fill_(FIRST_SCALE if self.scaled else 1)

    def scale_loss(self, loss: Tensor) -> Tensor:
        return loss * self.scale if self.scaled else loss

    def unscale(self, gradient: Tensor) -> None:
        if self.scaled:
            gradient /= self.scale

    def step(self, rate: Tensor) -> None:
        """With loss scaling, a gradient that overflowed changes nothing but the scale."""
        overflow = (~self.gradient.isfinite().all()).float() if self.scaled else None
        sgd(
            [self.weights],
            [self.gradient],
            [self.momentum if self.training.momentum else None],
            fused=True,
            found_inf=overflow,
            lr=rate,
            momentum=self.training.momentum,
            weight_decay=self.training.weight_decay,
            dampening=0.0,
            nesterov=False,
            maximize=False,
        )
        if overflow is not None:
            self.skipped += overflow
            self._clean_steps.add_(1).mul_(1 - overflow)
            grow = self._clean_steps == GROW_AFTER
            self.scale *= 1 + grow - overflow / 2
            self._clean_steps.masked_fill_(grow, 0)
