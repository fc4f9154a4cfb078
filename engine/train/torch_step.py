"""The step on the library's kernels, for any model. A CPU calls it as it is; a GPU captures it."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from fastgcil.engine.methods.base import Method
from fastgcil.engine.models.network import Network
from fastgcil.engine.pixels import Pixels
from fastgcil.engine.train.references import ReferenceGradients
from fastgcil.engine.train.runtime import Runtime
from fastgcil.engine.train.schedule import Load, PhasePlan
from fastgcil.engine.train.settings import Training
from fastgcil.engine.train.sgd import offsets
from fastgcil.engine.train.state import State
from fastgcil.engine.train.step import Step


class TorchStep(Step):
    def __init__(
        self,
        network: Network,
        method: Method,
        pixels: Pixels,
        training: Training,
        runtime: Runtime,
        loads: Sequence[Load],
        compiled: bool = False,
    ) -> None:
        size, weights = offsets(network)[-1], next(network.parameters()).dtype
        self._state = State.zeros(1, size, pixels.classes, weights, runtime.device)[0]
        super().__init__(network, method, pixels, training, runtime, loads, self._state)
        self._gradients = self.sgd.views(self.sgd.gradient)
        self._backbone: Callable[[Tensor], Tensor] = (
            torch.compile(network.backbone, dynamic=False, fullgraph=True)
            if compiled
            else network.backbone
        )
        self.image_dtype = weights if runtime.precision == "fp32" else runtime.dtype
        self.images, self.targets = pixels.buffers(
            self.load.batch_size, self.image_dtype, soft=bool(method.mixup)
        )
        self.references: ReferenceGradients | None = None

    def begin_phase(self, plan: PhasePlan) -> None:
        super().begin_phase(plan)
        self.cursor.zero_()
        self.network.train()
        self.references = ReferenceGradients(self, plan) if plan.load.references else None

    def __call__(self) -> None:
        references = self.references.compute(self) if self.references else None
        self.assemble()
        with self.runtime.autocast():
            features = self._backbone(self.images).to(self.sgd.weights.dtype)
        loss = self.loss(self.network.head(features), features, self.targets)
        gradients = torch.autograd.grad(self.sgd.scale_loss(loss), self.sgd.parameters)
        with torch.no_grad():
            torch._foreach_copy_(self._gradients, gradients)
            self.sgd.unscale(self.sgd.gradient)
            if references is not None:
                self.sgd.gradient.copy_(self.method.adjust(self.sgd.gradient, references))
            self.sgd.step(self.rates.index_select(0, self.cursor).squeeze())
            self.loss_sum += loss
            self.cursor += 1

    def state(self) -> dict[str, Tensor]:
        return self._state.carried() | dict(self.network.named_buffers())

    def seek_last(self) -> None:
        self.cursor.fill_(self.load.steps - 1)

    def evaluator(self, most: int, count: int) -> tuple[Tensor, Callable[[], Tensor]]:
        # Always `most`, so that the convolutions are tuned for one shape only.
        images, _ = self.pixels.buffers(most, self.image_dtype, soft=False)

        def features() -> Tensor:
            with self.runtime.autocast():
                found: Tensor = self.network.backbone.eval()(images)
            self.network.backbone.train()
            return found

        return images, features
