"""Every GPU kernel compiles to machine code, which its emulator doesn't show."""

import json
import sys

import pytest

from tests.helpers import ROOT, python


@pytest.mark.skipif(sys.platform != "linux", reason="Triton is for Linux")
@pytest.mark.parametrize("architecture", [80, 90])
def test_kernels_compile_without_spills(architecture):
    kernels = json.loads(python(ROOT / "tests/kernels/compile_for_gpu.py", architecture))
    assert {name.split()[0] for name in kernels} == {"batch", "qp", "herding"}
    assert all(used["REG"] for used in kernels.values())
    # Past 64 past phases, GEM's tableau outgrows the registers.
    assert {name for name, used in kernels.items() if used["STACK"]} <= {"qp 128"}
