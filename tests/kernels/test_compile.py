"""Every GPU kernel compiles to machine code, which its emulator doesn't show."""

import json
import sys
from importlib.util import find_spec

import pytest

from tests.helpers import ROOT, python

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="Triton is for Linux")
MAX_SHARED_BYTES = {"80": 99 * 1024, "90": 227 * 1024}


@pytest.fixture(scope="module")
def compiled():
    return json.loads(python(ROOT / "tests/kernels/compile_for_gpu.py", *MAX_SHARED_BYTES))


@pytest.mark.parametrize("architecture", MAX_SHARED_BYTES)
def test_kernels_compile_without_spills(compiled, architecture):
    kernels = compiled[architecture]["small"]
    herding = ["herding"] if find_spec("numba_cuda") else []
    assert {name.split()[0] for name in kernels} == {"batch", "qp", *herding}
    assert all(used["registers"] for used in kernels.values())
    # Past 64 past phases, GEM's tableau outgrows the registers.
    assert {name for name, used in kernels.items() if used["spilled"]} <= {"qp 128"}


@pytest.mark.parametrize("architecture", MAX_SHARED_BYTES)
def test_the_fused_step_has_no_racy_copies_and_fits_registers_and_shared_memory(
    compiled, architecture
):
    from bench.machine_code import MAX_SPILLED_BYTES

    launches = compiled[architecture]["fused"]
    assert sum(name.endswith("forward") for name in launches) == 31
    assert {"eval coefficients", "check", "update", "reduce gradients of 3"} <= launches.keys()
    assert [name for name, used in launches.items() if used["racy"]] == []
    assert max(used["spilled"] for used in launches.values()) <= MAX_SPILLED_BYTES
    assert max(used["shared"] for used in launches.values()) <= MAX_SHARED_BYTES[architecture]
