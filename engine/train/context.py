"""What a loss may read beside its batch: the phase's classes, and the memory's stored logits."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from fastgcil.engine.devices import upload
from fastgcil.engine.methods.base import Method
from fastgcil.engine.replay import NOWHERE
from fastgcil.engine.train.schedule import Load, PhasePlan

# The memory's places follow two rows: one that takes what is not stored, and one of zeros.
DUMP, BLANK, FIRST = 0, 1, 2


class Context:
    def __init__(
        self, method: Method, loads: Sequence[Load], classes: int, state: Tensor, cursor: Tensor
    ) -> None:
        """`state` is any tensor of the dtype and on the device of the logits."""
        self.method, self._cursor = method, cursor
        steps, lines = max(load.steps for load in loads), loads[0].batch_size
        places = max(load.places for load in loads) if method.stores_logits else 0
        self.classes = state.new_zeros(3, classes, dtype=torch.bool)
        self._logits = state.new_zeros(FIRST + places, classes)
        self._reads = state.new_zeros(steps * method.has_own_loss, lines, dtype=torch.int32)
        self._writes: Tensor | None = None
        if method.stores_logits and method.remembers_each_step:
            # A step more, which stores nothing, for the cursor of an idle run.
            self._writes = state.new_zeros(
                1 + steps, lines // (1 + method.replay), dtype=torch.int64
            )

    @property
    def stored(self) -> Tensor:
        """By place in the memory."""
        return self._logits[FIRST:]

    def begin_phase(self, plan: PhasePlan) -> None:
        device, steps = self.classes.device, plan.load.steps
        self.classes.copy_(upload(plan.classes, device))
        if plan.reads is not None:
            self._reads[:steps] = upload(plan.reads + FIRST, device)
        if self._writes is not None and plan.writes is not None:
            places = np.where(plan.writes == NOWHERE, DUMP, plan.writes + FIRST)
            self._writes[1 : 1 + steps] = upload(places, device)

    def replayed(self, count: int, lines: slice) -> Tensor:
        places = self._places(lines)
        if len(places) != count:
            raise ValueError("A reference group has no `replayed`: all its images are exemplars.")
        return places > BLANK

    def stored_logits(self, lines: slice) -> Tensor:
        return self._logits.index_select(0, self._places(lines))

    def store(self, logits: Tensor) -> None:
        """After a step: the logits of those new images that the memory takes."""
        if self._writes is not None:
            places = self._writes.index_select(0, self._cursor + 1)[0]
            self._logits.index_copy_(0, places, logits.detach()[: len(places)])

    def _places(self, lines: slice) -> Tensor:
        return self._reads.index_select(0, self._cursor.clamp(min=0))[0, lines]
