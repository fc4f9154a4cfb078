"""Both kernels that resize, jitter and cut out, against torchvision, given the same choices."""

import json
import sys

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import fastgcil as fg
from fastgcil.engine.loader import batch_plan
from fastgcil.engine.loader.device_store import to_device
from fastgcil.engine.loader.preprocessing import Preprocessing
from fastgcil.kernels import augment_cpu, batch_cpu
from tests.augmentation import EVERYTHING, batch_with_torchvision, mixed_store
from tests.helpers import ROOT, noise_store, python
from tests.kernels.test_batch import MIXES, assert_matches, poisoned

AUGMENTS = [
    EVERYTHING,
    fg.Augment(resized_crop=(0.08, 1)),
    fg.Augment(jitter=(0.4, 0, 0.4)),
    fg.Augment(padding=0, flip=False, cutout=2),
]


def prepare(store, preprocessing, count, mixup, seed, device="cpu"):
    """Return a device's store, a plan, and buffers for its batch."""
    rng = np.random.default_rng(seed)
    plan = preprocessing.plan(rng.integers(len(store), size=count), rng, mixup)
    if mixup:
        batch_plan.mix(plan, rng, mixup, count, preprocessing.shape)
    device_store = to_device(store, torch.device(device), "native", 0, preprocessing)
    return device_store, plan, poisoned(device_store, count, bool(mixup))


def assert_cpu_kernel_matches(store, preprocessing, count, mixup, seed):
    device_store, plan, served = prepare(store, preprocessing, count, mixup, seed)
    device_store.assemble(torch.from_numpy(plan), *served)
    assert_matches(served, batch_with_torchvision(store, plan, preprocessing.shape, mixup), 2e-5)


@settings(max_examples=80)
@given(
    longest=st.sampled_from([2, 12, 40, 150]),
    size=st.integers(2, 40),
    margin=st.sampled_from([0, 1, 7]),
    augment=st.sampled_from(AUGMENTS),
    mixup=st.sampled_from(MIXES),
    seed=st.integers(0, 99),
)
def test_cpu_kernel_matches_torchvision_on_mixed_shapes(
    longest, size, margin, augment, mixup, seed
):
    store = mixed_store(6, sides=(1, longest + 1), seed=seed)
    preprocessing = Preprocessing.of(store, augment, size, size + margin)
    assert_cpu_kernel_matches(store, preprocessing, 4, mixup, seed)


@pytest.mark.parametrize("mixup", [None, MIXES[2]])
@pytest.mark.parametrize(
    ("augment", "stored", "size"),
    [
        (AUGMENTS[1], 400, 160),
        (AUGMENTS[1], 40, 160),
        (AUGMENTS[1], 40, 150),  # These rows don't start on cache lines.
        (EVERYTHING, 200, 160),
    ],
)
def test_a_batch_too_large_for_the_cache_matches_torchvision(augment, stored, size, mixup):
    store = noise_store(6, 3, stored, stored)
    count = batch_cpu.STREAM_FROM_BYTES // (12 * size * size) + 1
    assert_cpu_kernel_matches(store, Preprocessing.of(store, augment, size), count, mixup, seed=0)


@pytest.mark.parametrize("augment", AUGMENTS)
@pytest.mark.parametrize("shape", [(32, 32), (7, 21), (70, 70)])
def test_cpu_kernel_matches_torchvision_at_the_stored_shape(augment, shape):
    store = noise_store(12, 5, *shape)
    assert_cpu_kernel_matches(store, Preprocessing.of(store, augment), 9, MIXES[2], seed=0)


def test_parts_of_a_batch_make_up_the_whole():
    store = mixed_store(12)
    preprocessing = Preprocessing.of(store, EVERYTHING, 9)
    device_store, plan, whole = prepare(store, preprocessing, 11, MIXES[1], seed=0)
    device_store.assemble(torch.from_numpy(plan), *whole)
    images, targets = poisoned(device_store, 11, True)
    outputs = images.permute(0, 2, 3, 1).numpy(), targets.numpy()
    augment_cpu.assemble_in_parts((*device_store._arrays, plan, 0, *outputs), 3)
    assert_matches((images, targets), whole, tolerance=0)


@pytest.mark.parametrize(
    ("augment", "size", "classes", "mixup"),
    [
        (EVERYTHING, 17, 5, MIXES[2]),
        (EVERYTHING, 6, 300, MIXES[3]),
        (AUGMENTS[1], 9, 5, None),
        (AUGMENTS[2], 12, 5, None),
        (AUGMENTS[3], 5, 5, MIXES[1]),
    ],
)
@pytest.mark.skip_on_stand_in("the CPU's kernel computes in place of this one")
def test_gpu_kernel_matches_torchvision(kernel_device, augment, size, classes, mixup):
    augment_triton = pytest.importorskip("fastgcil.kernels.augment_triton")
    store = mixed_store(classes, sides=(5, 20))
    preprocessing = Preprocessing.of(store, augment, size, size + 1)
    device_store, plan, served = prepare(store, preprocessing, 3, mixup, 1, kernel_device)
    # The batch starts at entry 1 + 2 * 3 of a longer plan.
    longer = torch.from_numpy(np.pad(plan, ((7, 0), (0, 0)))).to(kernel_device)
    outputs = served[0].permute(0, 2, 3, 1), served[1]
    for step in (-1, 2):
        assert served[0].isnan().all()
        cursor = torch.tensor([step], device=kernel_device)
        augment_triton.assemble(
            *device_store.tensors, longer, cursor, *outputs, 1, 3, bool(augment.jitter[1])
        )
    assert_matches(served, batch_with_torchvision(store, plan, (size, size), mixup), 2e-5)


@pytest.mark.skipif(sys.platform != "linux", reason="Triton is for Linux")
@pytest.mark.parametrize("architecture", [80, 90])
def test_gpu_kernels_compile_without_spills(architecture):
    kernels = json.loads(python(ROOT / "tests/kernels/compile_augment.py", architecture))
    assert len(kernels) == 3
    assert all(used["registers"] and not used["spilled"] for used in kernels)
