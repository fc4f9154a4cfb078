"""A run's first step on the fused engine, against the same step on the library's kernels."""

from dataclasses import replace

import torch
from torch import Tensor

from fastgcil.engine.fused.bank import Shape
from fastgcil.engine.fused.seats import open_seats
from fastgcil.engine.fused.step import FusedStep
from fastgcil.engine.pixels import Pixels
from fastgcil.engine.rows import NO_ROWS
from fastgcil.engine.train.lanes import Lane
from fastgcil.engine.train.parts import Parts
from fastgcil.engine.train.runtime import Runtime
from fastgcil.engine.train.schedule import Schedule
from fastgcil.engine.train.torch_step import TorchStep

# Of a gradient's length, beyond twice the library's own error in fp16. In a small batch, one ReLU
# that rounds to the other side of zero is a tenth of it. A wrong index is about all of it.
MARGIN = 0.25
SAFE_SCALE = 256.0


def disagreement(schedule: Schedule, pixels: Pixels, runtime: Runtime) -> str | None:
    """Which gradient is wrong, if any is."""
    plan = schedule.plan(1, NO_ROWS, pixels.shape, pixels.classes)
    pixels.stage(schedule.stream[0].indices)
    shape = Shape(schedule.training.depth, *pixels.shape, pixels.classes)
    [seat] = open_seats(runtime.device, shape, plan.load.batch_size, 1)

    def gradients(lane: Lane, precision: str) -> dict[str, Tensor]:
        network, exact = (
            schedule.network(pixels.shape, pixels.classes),
            replace(runtime, precision=precision),
        )
        step = lane.take(
            Parts(network, schedule.method, pixels, schedule.training, exact, [plan.load])
        )
        step.begin_phase(plan)
        step.sgd.scale.clamp_(max=SAFE_SCALE)
        if isinstance(step, FusedStep):
            step.crew.start(step)
            step.crew()
        else:
            assert isinstance(step, TorchStep)
            step()
        names = ["the loss", *(f"the gradient of {name}" for name, _ in network.named_parameters())]
        return dict(zip(names, [step.loss_sum, *step.sgd.views(step.sgd.gradient)], strict=True))

    with torch.backends.cudnn.flags(enabled=True, benchmark=False, allow_tf32=False):
        exact, stock = gradients(Lane(), "fp32"), gradients(Lane(), "fp16")
    fused = gradients(seat, "fp16")
    norms = [
        torch.stack([x.norm(), (stock[name] - x).norm(), (fused[name] - x).norm()]).float()
        for name, x in exact.items()
    ]
    for name, (length, theirs, ours) in zip(exact, torch.stack(norms).tolist(), strict=True):
        margin = MARGIN / 25 if name == "the loss" else MARGIN
        if not ours <= 2 * theirs + margin * length + 1e-6:
            return f"{name} is off by {ours:.3g}, of {length:.3g}; the library's by {theirs:.3g}"
    return None
