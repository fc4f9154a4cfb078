"""Compiles each GPU kernel with no GPU, and prints its resources as JSON. Needs no emulator set."""

import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from fastgcil.kernels import batch_triton, herding_cuda, qp_triton

TOOLS = Path(triton.__file__).parent / "backends/nvidia/bin"


def resources(cubin):
    with tempfile.NamedTemporaryFile() as file:
        Path(file.name).write_bytes(cubin)
        usage = subprocess.check_output([TOOLS / "cuobjdump", "-res-usage", file.name], text=True)
    return {key: max(map(int, re.findall(rf"{key}:(\d+)", usage))) for key in ("REG", "STACK")}


def compile_triton(kernel, types, constants, architecture, **options):
    signature = dict(zip(kernel.arg_names, [*types, *["constexpr"] * len(constants)], strict=True))
    hints = {(i,): [["tt.divisibility", 16]] for i, kind in enumerate(types) if kind[0] == "*"}
    named = dict(zip(kernel.arg_names[len(types) :], constants, strict=True))
    source = ASTSource(kernel, signature, named, hints)
    compiled = triton.compile(source, target=GPUTarget("cuda", architecture, 32), options=options)
    return resources(compiled.asm["cubin"])


def compile_herding(dtype, architecture):
    from cuda.core import Linker, LinkerOptions, ObjectCode
    from numba import cuda, types

    rows, doubles = types.int64[::1], types.float64
    signature = (getattr(types, dtype)[:, ::1], rows, rows, rows, types.boolean, doubles, rows)
    signature += (doubles[:, ::1], doubles[::1])
    # A device function asks the driver for its architecture when a kernel first calls it.
    device = SimpleNamespace(compute_capability=divmod(architecture, 10))
    with mock.patch("numba.cuda.dispatcher.get_current_device", return_value=device):
        kernel = herding_cuda.herd_kernel.py_func
        ptx, _ = cuda.compile_ptx(kernel, signature, cc=device.compute_capability)
    options = LinkerOptions(arch=f"sm_{architecture}")
    linked = Linker(ObjectCode.from_ptx(ptx.encode()), options=options).link("cubin")
    return resources(bytes(linked.code))


def main(architecture):
    found = {}
    for dtype, columns, classes in [
        ("fp32", 4, 0),
        ("fp16", 4, 100),
        ("bf16", 6, 100),
        ("fp64", 4, 0),
    ]:
        types = ["*u8", "*i64", "*i64", "*fp32", "*i32", "*i64", f"*{dtype}"]
        types += ["*fp32" if classes else "*i64", "i32", "i32"]
        constants = (32, 32, columns, classes, batch_triton.VALUES_A_PROGRAM)
        found[f"batch {dtype}"] = compile_triton(
            batch_triton.assemble_kernel, types, constants, architecture
        )
    for block in (32, 64, 128):
        found[f"qp {block}"] = compile_triton(
            qp_triton.solve_kernel,
            ["*fp64"] * 3 + ["i32"],
            [block],
            architecture,
            num_warps=block // 8,
        )
    for dtype in ("float32", "float64"):
        found[f"herding {dtype}"] = compile_herding(dtype, architecture)
    print(json.dumps(found))


if __name__ == "__main__":
    main(int(sys.argv[1]))
