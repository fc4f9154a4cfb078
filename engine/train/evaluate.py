"""Passes in eval mode, which leave the network's weights and statistics as they were."""

from functools import partial

import numpy as np
import torch
from torch import Tensor

from fastgcil.engine import plan as plans
from fastgcil.engine.devices import upload
from fastgcil.engine.methods.outputs import Exemplars
from fastgcil.engine.pixels import Pixels
from fastgcil.engine.rows import Rows
from fastgcil.engine.train.step import Step

# A GPU's eager launches need large batches to pay; a CPU's cache needs small ones.
PIXELS_A_BATCH = {"cuda": 1000 * 32 * 32, "cpu": 125 * 32 * 32}


@torch.no_grad()
def features(step: Step, pixels: Pixels, rows: Rows) -> Tensor:
    """Penultimate features of these rows, without augmentation, on the device."""
    most = max(1, PIXELS_A_BATCH[pixels.device.type] // (pixels.shape[0] * pixels.shape[1]))
    count = max(1, len(rows))  # Even no rows have a width.
    images, compute = step.evaluator(most, count)
    size, parts = len(images), []
    padded = np.resize(rows, plans.step_count(count, 1, size) * size)
    plan, labels = upload(plans.serve(padded), pixels.device), pixels.labels.new_empty(size)
    for first in range(0, len(padded), size):
        pixels.assemble(plan, images, labels, first)
        parts.append(compute().to(step.sgd.weights.dtype, copy=True))
    return torch.cat(parts)[: len(rows)]


@torch.no_grad()
def logits(step: Step, features: Tensor) -> Tensor:
    found: Tensor = step.network.head.eval()(features)
    step.network.head.train()
    return found


@torch.no_grad()
def count_correct(step: Step, pixels: Pixels, rows: Rows, kept: Rows) -> Tensor:
    """For each class, how many of these rows get it right."""
    own = step.pixels
    exemplars = Exemplars(own.labels[upload(kept, own.device)], partial(features, step, own, kept))
    guesses = [
        torch.where(
            step.seen, step.method.predict(logits(step, part), part, exemplars), -torch.inf
        ).argmax(1)
        for part in features(step, pixels, rows).split(4096)
    ]
    labels = pixels.labels[upload(rows, pixels.device)]
    right = (torch.cat(guesses) == labels).long()
    return labels.new_zeros(pixels.classes).index_add_(0, labels, right)
