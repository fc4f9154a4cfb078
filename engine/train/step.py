"""One training step, from the plan to the updated weights, on buffers that never move.

All that changes from step to step or phase to phase (the cursor, the plan, the learning rate, the
class mask) is a tensor on the device. So the CPU calls this step as it is, and a GPU captures it
once and replays it.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from fastgcil.engine.devices import upload
from fastgcil.engine.methods.base import Method, Outputs
from fastgcil.engine.models.network import Network, mask_unseen
from fastgcil.engine.pixels import Pixels
from fastgcil.engine.plan import columns
from fastgcil.engine.train.references import ReferenceGradients
from fastgcil.engine.train.runtime import Runtime
from fastgcil.engine.train.schedule import Load, PhasePlan
from fastgcil.engine.train.settings import Training
from fastgcil.engine.train.sgd import FlatSGD


class Step:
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
        """Take over `network`, and make room for the largest of `loads`."""
        self.method, self.pixels, self.runtime = method, pixels, runtime
        self.network = network.to(runtime.device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        self.sgd = FlatSGD(network, training, scaled=runtime.precision == "fp16")
        self._gradients = self.sgd.views(self.sgd.gradient)
        self._backbone: Callable[[Tensor], Tensor] = (
            torch.compile(network.backbone, dynamic=False, fullgraph=True)
            if compiled
            else network.backbone
        )

        def zeros(*shape: int, dtype: torch.dtype) -> Tensor:
            return torch.zeros(shape, dtype=dtype, device=runtime.device)

        steps, size = max(load.steps for load in loads), training.batch_size
        self.plan = zeros(steps * size, columns(method.mixup), dtype=torch.int32)
        self.rates = zeros(steps, dtype=torch.float32)
        self.seen = zeros(pixels.classes, dtype=torch.bool)
        self.cursor = zeros(1, dtype=torch.int64)
        self.loss_sum = zeros(dtype=torch.float64)
        weights = self.sgd.weights.dtype
        self.image_dtype = weights if runtime.precision == "fp32" else runtime.dtype
        self.images, self.targets = pixels.buffers(size, self.image_dtype, soft=bool(method.mixup))
        self.references: ReferenceGradients | None = None

    def begin_phase(self, plan: PhasePlan) -> None:
        device = self.runtime.device
        self.plan[: len(plan.batches)] = upload(plan.batches, device)
        self.rates[: len(plan.rates)] = upload(plan.rates, device)
        self.seen.copy_(upload(plan.seen, device))
        self.cursor.zero_()
        self.loss_sum.zero_()
        self.sgd.restart()
        self.network.train()
        self.references = ReferenceGradients(self, plan) if plan.load.references else None

    def __call__(self) -> None:
        references = self.references.compute(self) if self.references else None
        self.pixels.assemble(self.plan, self.images, self.targets, 0, self.cursor, len(self.images))
        with self.runtime.autocast():
            features = self._backbone(self.images)
        loss = self.loss(self.network.head, features, self.targets)
        gradients = torch.autograd.grad(self.sgd.scale_loss(loss), self.sgd.parameters)
        with torch.no_grad():
            torch._foreach_copy_(self._gradients, gradients)
            self.sgd.unscale(self.sgd.gradient)
            if references is not None:
                self.sgd.gradient.copy_(self.method.adjust(self.sgd.gradient, references))
            self.sgd.step(self.rates.index_select(0, self.cursor).squeeze())
            self.loss_sum += loss
            self.cursor += 1

    def loss(self, head: Callable[[Tensor], Tensor], features: Tensor, targets: Tensor) -> Tensor:
        features = features.to(self.sgd.weights.dtype)
        return self.method.loss(Outputs(mask_unseen(head(features), self.seen), features, targets))

    def state(self) -> dict[str, Tensor]:
        """Every tensor that one step changes and the next one reads."""
        own = {"cursor": self.cursor, "loss": self.loss_sum}
        return own | self.sgd.state() | dict(self.network.named_buffers())
