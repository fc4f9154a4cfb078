"""With no GPU, Triton's interpreter and Numba's simulator run the GPU kernels."""

import os
from importlib.util import find_spec

import pytest
import torch
from hypothesis import HealthCheck, settings

# OpenCV's packages bring TBB, with which Numba can hang as the process exits after FFCV has run.
os.environ["NUMBA_THREADING_LAYER_PRIORITY"] = "omp tbb workqueue"

HAS_GPU = torch.cuda.is_available()
if not HAS_GPU:
    os.environ |= {"TRITON_INTERPRET": "1", "NUMBA_ENABLE_CUDASIM": "1"}
# The stand-in card passes for a GPU, but Triton's kernels are interpreted there too.
INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"

settings.register_profile(
    "quick",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=40,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("quick")


def pytest_configure(config):
    if INTERPRETED and find_spec("triton"):
        from tests import interpreter

        interpreter.install()
    config.addinivalue_line(
        "markers",
        "skip_on_stand_in(reason, slow=False): can't run on the stand-in card or, if it is slow, "
        "runs there only with FASTGCIL_SLOW=1",
    )


def pytest_runtest_setup(item):
    from fastgcil.engine.data.readers import is_installed

    if item.get_closest_marker("gpu") and not HAS_GPU:
        pytest.skip("needs a CUDA device")
    if item.get_closest_marker("slurm") and not os.environ.get("FASTGCIL_TEST_CLUSTER"):
        pytest.skip("needs a cluster of its own: run the tests through .ci/slurm")
    for marker in item.iter_markers("peer"):
        if not is_installed(name := marker.args[0]):
            stop = pytest.fail if os.environ.get("FASTGCIL_REQUIRE_PEERS") else pytest.skip
            stop(f'needs the real {name} package: pip install ".[{name}]"')


@pytest.fixture(autouse=True)
def cache(tmp_path_factory, monkeypatch):
    folder = tmp_path_factory.mktemp("cache")
    monkeypatch.setenv("FASTGCIL_CACHE", str(folder))
    return folder


@pytest.fixture(autouse=True)
def restore_threads():
    """FFCV, Numba's start and some tests change PyTorch's thread count."""
    threads = torch.get_num_threads()
    yield
    if torch.get_num_threads() != threads:
        torch.set_num_threads(threads)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return torch.device("cuda", 0) if request.param == "cuda" else torch.device("cpu")


@pytest.fixture
def fused_kernels(monkeypatch):
    """The interpreter takes milliseconds for each program, however little that does."""
    update = pytest.importorskip("fastgcil.kernels.resnet.update")
    if INTERPRETED:
        monkeypatch.setattr(update, "REDUCE_BLOCK_SIZE", 1 << 14)
        monkeypatch.setattr(update, "UPDATE_BLOCK_SIZE", 1 << 16)


@pytest.fixture(params=[pytest.param("cuda", marks=pytest.mark.gpu) if HAS_GPU else "cpu"])
def kernel_device(request):
    """Where the tensors of a GPU kernel live: on the GPU, or on the CPU for its emulator."""
    return request.param
