"""What a phase will do, worked out on the host: its rows, its plans and its learning rates."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fastgcil.engine import plan as plans
from fastgcil.engine.errors import InputError
from fastgcil.engine.memory import Arrival
from fastgcil.engine.methods.base import Method
from fastgcil.engine.models.network import Network
from fastgcil.engine.rows import NO_ROWS, Rows
from fastgcil.engine.seeds import generator
from fastgcil.engine.stream import Stream
from fastgcil.engine.train.settings import Training

MAX_PLAN_LINES = 1 << 28  # 4 GiB. The paper's longest phase has 3 million.


@dataclass(frozen=True)
class Load:
    """How much work a phase is."""

    rows: int  # New and kept images.
    steps: int
    batch_size: int
    references: tuple[int, ...]  # The size of each reference group.

    @property
    def images_a_step(self) -> int:
        return self.batch_size + sum(self.references)

    @property
    def images(self) -> int:
        return self.steps * self.images_a_step


@dataclass(frozen=True)
class PhasePlan:
    load: Load
    batches: plans.Plan
    references: plans.Plan
    rates: NDArray[np.float32]  # For each step.
    seen: NDArray[np.bool_]  # For each class.


@dataclass(frozen=True)
class Schedule:
    """One run, as far as it can be known without a network. Phases count from 1."""

    method: Method
    stream: Stream
    seed: int
    training: Training

    def network(self, classes: int) -> Network:
        """As the run begins."""
        return Network(self.training.depth, self.method.head, classes, self.seed)

    def plan(self, number: int, kept: Rows, shape: tuple[int, int], classes: int) -> PhasePlan:
        rows, groups, load = self._work(number, kept)
        size, epochs, mixup = load.batch_size, self.training.epochs, self.method.mixup

        def rng(purpose: str) -> np.random.Generator:
            return generator(self.seed, purpose, number)

        batches = plans.serve(plans.epochs_in_full_batches(rows, epochs, size, rng("order")), mixup)
        plans.augment(batches, rng("views"))
        if mixup:
            plans.mix(batches, rng("mixing"), mixup, size, shape, kept)
        references = plans.serve(np.tile(np.concatenate([NO_ROWS, *groups]), load.steps))
        plans.augment(references, rng("reference views"))

        # A step takes the rate of the point in the phase where its batch begins.
        tenths = np.arange(load.steps) * size * 10 // (len(rows) * epochs)
        rates = self.training.learning_rate * np.select([tenths < 6, tenths < 8], [1, 0.1], 0.01)
        arrived = np.concatenate([phase.indices for phase in self.stream[:number]])
        seen = np.bincount(self.stream.labels[arrived], minlength=classes) > 0
        return PhasePlan(load, batches, references, rates.astype(np.float32), seen)

    def remember(self, number: int, kept: Rows, features: Callable[[Rows], Tensor]) -> Rows:
        """The rows kept after a phase."""
        rng = generator(self.seed, "memory", number)
        arrival = Arrival(self.stream[number - 1].indices, self.stream.labels, features, rng)
        return self.method.memory.update(kept, arrival)

    def rehearse(self) -> Sequence[Load]:
        """Each phase's load, from a pass through the memory policy with blank features."""
        kept, loads = NO_ROWS, []
        for number in range(1, len(self.stream) + 1):
            loads.append(self._work(number, kept)[2])
            kept = self.remember(number, kept, lambda rows: torch.zeros(len(rows), 1))
        return loads

    def _work(self, number: int, kept: Rows) -> tuple[Rows, list[Rows], Load]:
        new = self.stream[number - 1].indices
        rows = self.method.rows(new, kept)
        is_kept = np.zeros(len(self.stream.labels), np.bool_)
        is_kept[kept] = True
        past = [phase.indices[is_kept[phase.indices]] for phase in self.stream[: number - 1]]
        groups = [group for group in self.method.references(past) if len(group)]
        size = self.training.batch_size
        steps = plans.step_count(len(rows), self.training.epochs, size)
        load = Load(len(new) + len(kept), steps, size, tuple(map(len, groups)))
        if load.images > MAX_PLAN_LINES:
            raise InputError(
                f"Phase {number} of {self.method.name} would serve {load.images:,} images, over "
                f"the limit of {MAX_PLAN_LINES:,}. Ask for fewer epochs or smaller phases."
            )
        return rows, groups, load
