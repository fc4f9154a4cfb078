"""Bias correction."""

from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from fastgcil.engine.errors import InputError, require_whole
from fastgcil.engine.memory.policies import BudgetHerding
from fastgcil.engine.methods.distillation import balanced_with_distillation
from fastgcil.engine.methods.er import ER
from fastgcil.engine.methods.outputs import Exemplars, Outputs
from fastgcil.engine.methods.phase_end import PhaseEnd
from fastgcil.engine.methods.phase_info import PhaseInfo
from fastgcil.engine.models.network import mask_unseen
from fastgcil.engine.utils.indices import Labels, Rows


@dataclass(frozen=True)
class BiC(ER):
    """Distils, and then fits a scale and a shift of the new classes' logits (Wu et al., 2019).

    The two are fitted on `held_out` images of each class, which the phase doesn't train on. A class
    that returns counts as new, and its earlier correction is dropped.
    """

    name: str = "bic"
    teacher: bool = True
    temperature: float = 2.0
    held_out: int = 2
    predicts_logits = True

    def __post_init__(self) -> None:
        require_whole("held_out", self.held_out)

    def make_state(self, classes: int, width: int, parameters: int) -> dict[str, Tensor]:
        return {"scale": torch.ones(classes), "shift": torch.zeros(classes)}

    def rows(self, new: Rows, kept: Rows, labels: Labels) -> Rows:
        quota = getattr(self.memory, "per_class", np.inf)
        if isinstance(self.memory, BudgetHerding) and len(kept):
            quota = self.memory.total // len(np.unique(labels[kept]))
        if quota <= self.held_out:
            raise InputError(
                f"{self.name} keeps {quota} images of a class, and so could never hold out "
                f"{self.held_out} to fit its correction. Keep more, or lower held_out."
            )
        rows = np.concatenate([new, kept])
        return rows[~np.isin(rows, self._validation_rows(new, kept, labels))]

    def loss(self, outputs: Outputs) -> Tensor:
        teacher = self._corrected(outputs.teacher_logits, outputs.phase)
        return balanced_with_distillation(outputs, teacher, self.temperature)

    def end_phase(self, end: PhaseEnd) -> None:
        phase, rows = end.phase, self._validation_rows(end.new, end.kept_before, end.labels)
        logits, targets = phase.head(end.features(rows)).double(), end.targets(rows)
        line = torch.eye(2).to(logits)[0].clone().requires_grad_()  # It is the scale and the shift.
        optimizer = torch.optim.LBFGS([line], max_iter=100, line_search_fn="strong_wolfe")

        def evaluate() -> Tensor:
            corrected = torch.where(phase.arriving, line[0] * logits + line[1], logits)
            loss = F.cross_entropy(mask_unseen(corrected, phase.seen), targets)
            line.grad = torch.autograd.grad(loss, line)[0]
            return loss

        if phase.arriving[targets].any() and phase.absent[targets].any():
            optimizer.step(evaluate)
        phase.state["scale"] = torch.where(phase.arriving, line[0], 1)
        phase.state["shift"] = torch.where(phase.arriving, line[1], 0)

    def predict(
        self, logits: Tensor, features: Tensor, exemplars: Exemplars, phase: PhaseInfo
    ) -> Tensor:
        return self._corrected(logits, phase)

    def _corrected(self, logits: Tensor, phase: PhaseInfo) -> Tensor:
        return logits * phase.state["scale"] + phase.state["shift"]

    def _validation_rows(self, new: Rows, kept: Rows, labels: Labels) -> Rows:
        """Return the last rows of each class that can spare them, unless no class is absent."""
        rows = np.concatenate([new, kept])
        if np.isin(labels[kept], labels[new]).all():
            return rows[:0]
        rows = rows[np.argsort(labels[rows], kind="stable")]
        first, end = (
            np.searchsorted(labels[rows], labels[rows], side) for side in ("left", "right")
        )
        is_last = end - np.arange(len(rows)) <= self.held_out
        held_out: Rows = rows[is_last & (end - first > self.held_out)]
        return held_out
