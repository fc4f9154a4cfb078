"""A validation split: evenly spaced rows of each class, held out of a training store."""

from dataclasses import replace
from numbers import Real
from typing import Any

import numpy as np

from fastgcil.engine.data.blobs import Blobs
from fastgcil.engine.data.store import Store
from fastgcil.engine.errors import InputError
from fastgcil.engine.rows import Rows


def is_held(rank: Any, share: float) -> Any:
    """For an image that has `rank` others of its class before it."""
    return (rank + 1) * share + 1e-9 >= (rank * share + 1e-9) // 1 + 1


def validation_split(train: Store, share: float) -> tuple[Rows, Store]:
    """The rows that are left to train on, and a store of the others. No pixels are copied."""
    if not isinstance(share, Real) or not 0 < float(share) < 1:
        raise InputError(f"validation must be a share between 0 and 1, such as 0.1, not {share!r}.")
    order, held = np.argsort(train.labels, kind="stable"), np.empty(len(train), np.bool_)
    by_class = train.labels[order]
    held[order] = is_held(np.arange(len(train)) - np.searchsorted(by_class, by_class), share)
    if not held.any():
        raise InputError(f"A validation share of {share} holds out no image of {train.origin}.")
    data = train.blobs
    blobs = Blobs(data.data, data.starts[held], data.sizes[held], data.shapes[held], data.raw[held])
    name = f"{train.title}, {100 * share:g}% validation split"
    about = replace(train.about, name=name, normalization=train.normalization)
    return np.flatnonzero(~held), Store(blobs, train.labels[held], train.shape, about, train.path)
