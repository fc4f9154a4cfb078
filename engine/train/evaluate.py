"""Passes in eval mode, which leave the network's weights and statistics as they were."""

import numpy as np
import torch
from torch import Tensor

from fastgcil.engine import plan as plans
from fastgcil.engine.devices import upload
from fastgcil.engine.models.network import mask_unseen
from fastgcil.engine.pixels import Pixels
from fastgcil.engine.rows import Rows
from fastgcil.engine.train.step import Step

# A GPU's eager launches need large batches to pay; a CPU's cache needs small ones.
PIXELS_A_BATCH = {"cuda": 1000 * 32 * 32, "cpu": 125 * 32 * 32}


@torch.no_grad()
def features(step: Step, pixels: Pixels, rows: Rows) -> Tensor:
    """Penultimate features of these rows, without augmentation, on the device."""
    most = max(1, PIXELS_A_BATCH[pixels.device.type] // (pixels.shape[0] * pixels.shape[1]))
    images, compute = step.evaluator(most, len(rows))
    size = len(images)
    padded = np.resize(rows, plans.step_count(len(rows), 1, size) * size)
    plan, labels = upload(plans.serve(padded), pixels.device), pixels.labels.new_empty(size)
    result = step.sgd.weights.new_empty(len(padded), step.network.backbone.width)
    for first in range(0, len(padded), size):
        pixels.assemble(plan, images, labels, first)
        result[first : first + size] = compute()
    return result[: len(rows)]


@torch.no_grad()
def count_correct(step: Step, pixels: Pixels, rows: Rows) -> Tensor:
    """For each class, how many of these rows get it right, choosing among the classes seen."""
    parts = features(step, pixels, rows).split(4096)
    guesses = torch.cat(
        [mask_unseen(step.network.head(part), step.seen).argmax(1) for part in parts]
    )
    labels = pixels.labels[upload(rows, pixels.device)]
    return labels.new_zeros(pixels.classes).index_add_(0, labels, (guesses == labels).long())
