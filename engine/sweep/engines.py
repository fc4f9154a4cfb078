"""Which engine a run gets, and why."""

import os
from dataclasses import dataclass, field

from fastgcil.engine.data.store import Store
from fastgcil.engine.errors import InputError
from fastgcil.engine.methods.base import Method
from fastgcil.engine.models.heads import CosineHead, LinearHead
from fastgcil.engine.pixels import place
from fastgcil.engine.train.runtime import Runtime, device_name
from fastgcil.engine.train.schedule import Schedule
from fastgcil.engine.train.settings import Training
from fastgcil.kernels.resnet.tiles import architecture_of

# The cards, as torch names them, and the depths on which `make gpu-check` has passed.
PASSED: frozenset[tuple[str, int]] = frozenset()
MAX_CLASSES = 4096
MAX_PIXELS_A_BATCH = 1 << 26  # Offsets within a layer have 32 bits.


def obstacle(
    method: Method, training: Training, store: Store, device: str, precision: str
) -> str | None:
    """Why the fused engine can't run this, if it can't."""
    height, width = store.shape
    if device == "cpu" and os.environ.get("TRITON_INTERPRET") != "1":
        return "it needs a GPU"
    if precision != "fp16":
        return f"it computes in fp16, not {precision}"
    if training.model != "resnet":
        return 'its kernels are for the model "resnet" alone'
    if method.head not in (LinearHead, CosineHead):
        return f"it has no kernel for the head of {method.name}"
    if height % 4 or width % 4:
        return f"it needs sides that are multiples of 4, not {height}×{width}"
    if store.classes > MAX_CLASSES:
        return f"it takes up to {MAX_CLASSES:,} classes"
    if (1 + method.replay) * training.batch_size * height * width > MAX_PIXELS_A_BATCH:
        return f"it takes up to {MAX_PIXELS_A_BATCH:,} pixels in a batch"
    return None


def refusal(against: str) -> InputError:
    return InputError(f"The fused engine can't be used: {against}. Use --engine torch.")


@dataclass
class Engines:
    """The choice for each run of one process."""

    asked: str
    train: Store
    runtime: Runtime
    _trials: dict[tuple[int, type], str | None] = field(default_factory=dict)

    def choose(self, schedule: Schedule, earlier: str | None) -> tuple[str, str]:
        """The engine and the reason. `earlier` is the engine that began the run, if one did."""
        runtime, depth = self.runtime, schedule.training.depth
        if self.asked == "torch":
            return "torch", "asked for"
        if self.asked == "auto" and earlier == "torch":
            return "torch", "it began the run"
        card = device_name(runtime.device)
        against = obstacle(
            schedule.method, schedule.training, self.train, runtime.device.type, runtime.precision
        )
        if architecture_of(runtime.device) < 80:
            against = "it needs a GPU of compute capability 8.0 or more"
        if self.asked == "auto" and not earlier and (card, depth) not in PASSED:
            against = against or f"it has not passed its checks on {card} at depth {depth}"
        against = against or self._trial(schedule)
        if against and self.asked == "fused":
            raise refusal(against)
        if against:
            return "torch", f"not fused, because {against}"
        why = "it began the run" if earlier else "it has passed on this card"
        why = "asked for" if self.asked == "fused" else why
        return "fused", f"{why}, and its first step agrees with the library's"

    def _trial(self, schedule: Schedule) -> str | None:
        from fastgcil.engine.fused.trial import disagreement

        key, runtime = (schedule.training.depth, schedule.method.head), self.runtime
        if key not in self._trials:
            pixels = place(self.train, runtime.device, runtime.reader, len(schedule.stream[0]))
            found = disagreement(schedule, pixels, runtime)
            self._trials[key] = found and f"in its first step {found}"
        return self._trials[key]
