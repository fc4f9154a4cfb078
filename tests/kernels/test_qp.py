"""GEM's projection, through both QP kernels, against SciPy's bounded least squares."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from fastgcil.engine.methods import gem
from fastgcil.engine.methods.gem import GEM
from tests.references import project

KINDS = ["random", "aligned", "repeated", "opposed", "few dimensions", "zero"]


def problem(kind, count, scale, seed):
    rng = np.random.default_rng(seed)
    references = rng.normal(size=(count, 3 if kind == "few dimensions" else 150))
    if kind == "aligned":
        references = references[0] + 0.05 * references
    if kind in ("repeated", "opposed"):
        references[count // 2 :] = references[0] * (1 if kind == "repeated" else -1)
    if kind == "zero":
        references[-1] = 0
    gradient = rng.normal(size=references.shape[1]) - rng.uniform(0, 3, count) @ references
    return scale * gradient, scale * references


def assert_projects(gradient, references, device="cpu"):
    projected = GEM().adjust(*(torch.from_numpy(a).to(device) for a in (gradient, references)))
    expected = project(gradient, references)
    assert np.linalg.norm(projected.cpu().numpy() - expected) <= 1e-6 * np.linalg.norm(gradient)


@given(
    kind=st.sampled_from(KINDS),
    count=st.sampled_from([1, 2, 5, 19, 64, 128]),
    scale=st.sampled_from([1e-3, 0.1, 3.0]),
    seed=st.integers(0, 999),
)
def test_cpu_projection_matches_scipy(kind, count, scale, seed):
    assert_projects(*problem(kind, count, scale, seed))


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("count", [1, 19, 40])
def test_gpu_projection_matches_scipy(kernel_device, monkeypatch, kind, count):
    qp_triton = pytest.importorskip("fastgcil.kernels.qp_triton")
    monkeypatch.setattr(gem, "solve_nonnegative", qp_triton.solve)
    assert_projects(*problem(kind, count, 0.3, seed=count), kernel_device)


def test_the_same_memory_twice(device):
    references = torch.tensor([[1.0, 0], [1, 0]], device=device)
    projected = GEM().adjust(torch.tensor([-2.0, 1], device=device), references)
    assert projected.tolist() == pytest.approx([-0.0009995, 1], abs=1e-7)


def test_a_gradient_that_agrees_is_untouched(device):
    gradient = torch.tensor([0.3, 1], device=device)
    assert torch.equal(GEM().adjust(gradient, torch.eye(2, device=device)), gradient)


@pytest.mark.parametrize("bad", [torch.inf, torch.nan])
def test_an_overflow_in_a_reference_reaches_the_gradient(device, bad):
    references = torch.tensor([[bad, 0], [0, 1]], device=device)
    assert not GEM().adjust(torch.ones(2, device=device), references).isfinite().all()
