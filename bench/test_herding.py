"""Herding 20 a class beside the per-class NumPy loop."""

import numpy as np
import pytest
import torch

import fastgcil as fg
from bench.peers import textbook


@pytest.mark.parametrize("name", ["fastgcil", "NumPy loop"])
@pytest.mark.parametrize(("rows", "width"), [(1000, 64), (3000, 64), (50_000, 64), (3000, 512)])
def test_herding(measure, device, name, rows, width):
    rng = np.random.default_rng(0)
    labels = rng.integers(100, size=rows)
    features = torch.from_numpy(rng.random((rows, width), np.float32)).to(device)
    work = {
        "fastgcil": lambda: fg.herd(features, labels, 20),
        "NumPy loop": lambda: textbook.herd(features.cpu().numpy(), labels, 20),
    }[name]
    picks = measure(
        work, f"Herding 100 classes on {device}", f"{rows:,} rows of width {width}", name
    )
    assert len(picks) == np.minimum(np.bincount(labels), 20).sum()
