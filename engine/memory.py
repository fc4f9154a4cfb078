"""Memory policies: which rows are kept from one phase to the next."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from fastgcil.engine.errors import require_whole
from fastgcil.engine.herding import herd
from fastgcil.engine.rows import NO_ROWS, Labels, Rows


@dataclass(frozen=True)
class Arrival:
    """What a policy may look at once a phase has been trained."""

    rows: Rows  # The phase's new images.
    labels: Labels  # Of the whole training set.
    features: Callable[[Rows], Tensor]  # Penultimate, in eval mode, without augmentation.
    rng: np.random.Generator


class MemoryPolicy(ABC):
    """Chooses the exemplars.

    How many it keeps must not depend on the features: buffers are sized before training, by a
    rehearsal with blank ones.
    """

    @abstractmethod
    def update(self, kept: Rows, arrival: Arrival) -> Rows:
        """The rows to keep, out of those kept so far and the new ones."""


@dataclass(frozen=True)
class NoMemory(MemoryPolicy):
    """Keeps nothing."""

    def update(self, kept: Rows, arrival: Arrival) -> Rows:
        return NO_ROWS


@dataclass(frozen=True)
class Everything(MemoryPolicy):
    """Keeps every image."""

    def update(self, kept: Rows, arrival: Arrival) -> Rows:
        return np.concatenate([kept, arrival.rows])


@dataclass(frozen=True)
class Herding(MemoryPolicy):
    """Herds each class among its stored exemplars and its new images."""

    per_class: int = 20

    def __post_init__(self) -> None:
        require_whole("per_class", self.per_class, 0)

    def update(self, kept: Rows, arrival: Arrival) -> Rows:
        candidates = np.union1d(kept, arrival.rows)
        picks = herd(arrival.features(candidates), arrival.labels[candidates], self.per_class)
        return candidates[picks]


@dataclass(frozen=True)
class PhaseRing(MemoryPolicy):
    """A ring buffer for each phase: the last images of a seeded shuffle."""

    per_phase: int = 200

    def __post_init__(self) -> None:
        require_whole("per_phase", self.per_phase)

    def update(self, kept: Rows, arrival: Arrival) -> Rows:
        return np.concatenate([kept, arrival.rng.permutation(arrival.rows)[-self.per_phase :]])
