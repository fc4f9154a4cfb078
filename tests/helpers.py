"""Small data, and ways to run the product, that several test files use."""

import itertools
import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch

import fastgcil as fg

ROOT = Path(__file__).parents[1]
TINY = fg.Training(epochs=2, batch_size=16, depth=8)
TINY_ANY_MODEL = replace(TINY, depth=fg.Training.depth)  # Only "resnet" takes a depth.
READERS = [
    "native",
    *(pytest.param(name, marks=pytest.mark.peer(name)) for name in ("ffcv", "dali")),
]


def noise(count, height=8, width=8, seed=0):
    return np.random.default_rng(seed).integers(256, size=(count, height, width, 3), dtype=np.uint8)


def noise_store(count=60, classes=6, height=8, width=8, seed=0):
    return fg.Store.from_arrays(noise(count, height, width, seed), np.arange(count) % classes)


def numbered_store(count, side=4):
    """Row r is class r, and all its pixels are r."""
    rows = np.arange(count, dtype=np.uint8)
    return fg.Store.from_arrays(np.tile(rows[:, None, None, None], (1, side, side, 3)), rows)


def all_pixels(store, **options):
    return store.read(range(len(store)), **options).cpu().numpy()


def to_levels(images, store):
    """Undo a loader's normalising: [B, H, W, 3] on the scale of 0 to 255."""
    statistics = store.normalization
    return (images.permute(0, 2, 3, 1).cpu().numpy() * statistics.std + statistics.mean) * 255


def serve(step, lines):
    """The images of these lines of a plan, and their rows' labels. The kernels have own tests."""
    images, targets = step.device_store.buffers(len(lines), torch.float64, soft=True)
    step.device_store.assemble(torch.from_numpy(lines.copy()).to(images.device), images, targets)
    return images.cpu().contiguous(), step.device_store.labels.cpu()[lines[:, 0]]


def tiny_sweep(out, methods=("remix",), seeds=(0,), phases=3, **options):
    scenario = fg.GCIL(phases, 40)
    defaults = {"scenarios": [scenario], "training": TINY, "device": "cpu", "quiet": True}
    defaults["data"] = noise_store(300), noise_store(60, seed=1)
    return fg.sweep(methods, seeds=seeds, out=out, **defaults | options)


def kill_at_write(monkeypatch, number):
    """Stop just before this file, counting from 0, would take its place."""
    writes, original = itertools.count(), Path.replace

    def put_in_place(scratch, target):
        if next(writes) == number:
            raise KeyboardInterrupt
        return original(scratch, target)

    monkeypatch.setattr(Path, "replace", put_in_place)


def figures(results):
    """Everything but times."""
    return {
        (run.scenario, run.method, run.seed): [
            (p.class_counts, p.correct, p.loss) for p in run.phases
        ]
        for run in results.runs
    }


def environment():
    """A user's: no emulators."""
    emulators = ("TRITON_INTERPRET", "NUMBA_ENABLE_CUDASIM")
    kept = {name: value for name, value in os.environ.items() if name not in emulators}
    return kept | {"PYTHONPATH": os.pathsep.join([str(ROOT / "src"), str(ROOT)])}


def python(*arguments, cwd=None):
    command = [sys.executable, *map(str, arguments)]
    done = subprocess.run(command, cwd=cwd, env=environment(), capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout
