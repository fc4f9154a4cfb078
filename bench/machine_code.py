"""Compiles launches for a GPU that isn't there, and reads their machine code."""

import re
import subprocess
import tempfile
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import triton
from triton.backends.compiler import GPUTarget

TOOLS = Path(triton.__file__).parent / "backends/nvidia/bin"
# A release of Triton may spill a few values where another does not. Each costs one load, in a loop
# of several hundred instructions.
MAX_SPILLED_BYTES = 16


@dataclass(frozen=True)
class AbsentCard:
    """Answers what Triton asks its driver before a launch, so it compiles as for a real GPU."""

    architecture: int

    def get_current_device(self):
        return self.architecture

    def get_current_stream(self, device):
        return 0

    def get_current_target(self):
        return GPUTarget("cuda", self.architecture, 32)


def pretend(architecture):
    """Make Triton compile for this compute capability from now on."""
    triton.runtime.driver.set_active(AbsentCard(architecture))


@dataclass(frozen=True)
class Code:
    """What a kernel's machine code shows."""

    registers: int
    spilled: int  # Each thread needs this many bytes of stack.
    instructions: int
    in_loop: int  # This many lie in the widest loop around a matrix instruction.
    shared_traffic: int  # One warp moves this many bytes of shared memory in each iteration.
    racy: bool  # Whether the loop writes to shared memory while a product may be reading it.


def _dump(cubin, option):
    with tempfile.NamedTemporaryFile() as file:
        Path(file.name).write_bytes(cubin)
        command = [TOOLS / "cuobjdump", option, file.name]
        return subprocess.check_output(
            command, env={"PATH": TOOLS}, stderr=subprocess.PIPE, text=True
        )


@cache
def resources(cubin):
    """Return a thread's registers and spilled bytes, which needs no disassembly."""
    text = _dump(cubin, "-res-usage")
    return [max(map(int, re.findall(rf"{key}:(\d+)", text))) for key in ("REG", "STACK")]


@cache
def read(cubin):
    """Disassemble a binary, and return its `Code`."""
    text = _dump(cubin, "-sass")
    lines = {int(at, 16): line for at, line in re.findall(r"/\*([0-9a-f]{4,})\*/\s+(.*?);", text)}
    products = [at for at, line in lines.items() if "MMA" in line]
    jumps = [(at, re.search(r"BRA.*0x([0-9a-f]+)", line)) for at, line in lines.items()]
    loops = [range(int(target[1], 16), at + 16, 16) for at, target in jumps if target]
    loop = max((x for x in loops if any(at in x for at in products)), key=len, default=())
    body = [lines[at] for at in loop]
    traffic = sum(map(shared_traffic, body))
    return Code(*resources(cubin), len(lines), len(body), traffic, is_racy(body))


def _opcode(line):
    """Return an instruction's name and modifiers. One that is never executed has the name NOP."""
    return (
        re.sub(r"^@\S+\s+", "", "NOP" if line.startswith("@!PT ") else line).split()[0].split(".")
    )


def shared_traffic(line):
    """Return the bytes of shared memory that an instruction reads or writes for one warp."""
    name, *modifiers = _opcode(line)
    if name == "HGMMA":
        # Four warps share a product 64×N×K, where K takes 32 bytes. The right operand is in
        # shared memory, and so is the left one unless a register comes before the descriptor.
        rows, columns, _ = map(int, modifiers[0].split("x"))
        return (columns + rows * line.split(",")[1].strip().startswith("gdesc")) * 32 // 4
    if name in ("LDSM", "STSM"):  # These move one, two or four matrices of 8×8 halves.
        return 128 * {"2": 2, "4": 4}.get(modifiers[-1], 1)
    if name in ("LDS", "STS", "LDGSTS"):
        sizes = [int(bits[1]) for x in modifiers if (bits := re.fullmatch(r"[US]?(\d+)", x))]
        return 32 * (sizes or [32])[0] // 8
    return 0


def is_racy(loop):
    """Tell whether a loop's instructions write to shared memory while a product is in flight.

    Hopper's products run asynchronously. One that names `gsb0` closes a group, and `DEPBAR gsb0, n`
    waits for all closed groups but the last n. Addresses are ignored, which errs on the safe side.
    """
    closed, is_open = 0, False
    for line in loop * 2:  # A product at the loop's end meets the writes at its start.
        name, *modifiers = _opcode(line)
        if name == "HGMMA":
            is_open = "gsb0" not in line
            closed += not is_open
        elif name == "WARPGROUP" and "DEPBAR" in modifiers:
            closed = min(closed, int(line.split(",")[-1], 16))
        elif name in ("STS", "STSM", "LDGSTS", "UTMALDG") and (closed or is_open):
            return True
    return False
