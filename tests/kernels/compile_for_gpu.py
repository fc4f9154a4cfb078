"""Compiles each GPU kernel for the architectures given, and prints its resources as JSON.

It needs no GPU, but it must run in a process in which no emulator is switched on.
"""

import json
import sys
from dataclasses import replace
from importlib.util import find_spec
from types import SimpleNamespace
from unittest import mock

import torch

from bench import machine_code
from bench.floors import BATCH_SIZE, PAPER
from fastgcil.engine.fused.gpu.group import RunGroup
from fastgcil.engine.fused.gpu.update import advance_launch, update_launches
from fastgcil.kernels import batch_triton, herding_cuda, qp_triton
from fastgcil.kernels.resnet.tiles import tiles_for
from fastgcil.kernels.triton_options import OPTIONS


def resources(cubin):
    return dict(zip(("registers", "spilled"), machine_code.resources(cubin), strict=True))


def compile_triton(kernel, *arguments, **options):
    """Compile a kernel for these arguments, among which a dtype stands for a tensor."""
    return resources(kernel.warmup(*arguments, grid=(1,), **options, **OPTIONS).asm["cubin"])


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


def small_kernels(architecture):
    kernels = {}
    for dtype, columns, classes in [
        (torch.float32, 4, 0),
        (torch.float16, 4, 100),
        (torch.bfloat16, 6, 100),
        (torch.float64, 4, 0),
    ]:
        tensors = [torch.uint8, torch.int64, torch.int64, torch.float32, torch.int32, torch.int64]
        tensors += [dtype, torch.float32 if classes else torch.int64]
        sizes = 0, 128, 32, 32, columns, classes, batch_triton.VALUES_PER_PROGRAM
        kernels[f"batch {dtype}"] = compile_triton(batch_triton.assemble_kernel, *tensors, *sizes)
    for block in (32, 64, 128):
        arguments = *[torch.float64] * 3, block - 1, block
        kernels[f"qp {block}"] = compile_triton(
            qp_triton.solve_kernel, *arguments, num_warps=block // 8
        )
    for dtype in ("float32", "float64") if find_spec("numba_cuda") else ():
        kernels[f"herding {dtype}"] = compile_herding(dtype, architecture)
    return kernels


def fused_step(architecture):
    """Compile a step of the paper's network. Launches of one specialisation share a binary."""
    group = RunGroup(PAPER, tiles_for(architecture), 5, BATCH_SIZE, torch.device("meta"))
    shared, launches = group.shared, {}
    divided = shared.step_pass(3)
    # Only the launches that add up a run's batches have other binaries for separate passes.
    others = [*divided.backward, advance_launch(shared, divided.buffers)]
    others = [replace(x, name=f"{x.name} of 3") for x in others if "PASSES" in x.arguments]
    others += [shared.teacher_launches[0], update_launches(shared)[0]]
    for launch in (*group.launches, *others):
        compiled = launch.compile()
        cubin = compiled.asm["cubin"]
        # Only Hopper's products run asynchronously, so no other code needs to be disassembled.
        racy = architecture == 90 and machine_code.read(cubin).racy
        launches[launch.name] = resources(cubin) | {
            "shared": compiled.metadata.shared,
            "racy": racy,
        }
    return launches


def compile_everything(architecture):
    machine_code.pretend(architecture)
    return {"small": small_kernels(architecture), "fused": fused_step(architecture)}


if __name__ == "__main__":
    print(json.dumps({name: compile_everything(int(name)) for name in sys.argv[1:]}))
