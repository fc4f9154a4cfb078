"""Every GPU kernel compiles to machine code, which its emulator doesn't show."""

import json
import sys

import pytest

from tests.helpers import ROOT, python

pytestmark = [
    pytest.mark.skipif(sys.platform != "linux", reason="Triton is for Linux"),
    pytest.mark.parametrize("architecture", [80, 90]),
]


def test_kernels_compile_without_spills(architecture):
    kernels = json.loads(python(ROOT / "tests/kernels/compile_for_gpu.py", architecture))
    assert {name.split()[0] for name in kernels} == {"batch", "qp", "herding", "freeze"}
    assert all(used["registers"] for used in kernels.values())
    # Past 64 past phases, GEM's tableau outgrows the registers.
    assert {name for name, used in kernels.items() if used["spilled"]} <= {"qp 128"}


def test_the_fused_step_compiles_without_spills_or_racy_copies_and_fits_shared_memory(architecture):
    launches = json.loads(python("-m", "bench.floors", "--json", f"--architecture={architecture}"))
    assert sum(launch["name"].endswith("forward") for launch in launches) == 31
    assert [launch["name"] for launch in launches if launch["spilled"] or launch["racy"]] == []
    assert max(launch["shared"] for launch in launches) <= {80: 99, 90: 227}[architecture] * 1024
