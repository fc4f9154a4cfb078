"""Builds the stand-in card's library, and runs the `gpu` tests on it. Arguments go to pytest."""

import os
import re
import shlex
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

HERE = Path(__file__).parent
ROOT = HERE.parents[1]
BUILD = ROOT / "build" / "stand-in"

# The functions of CUDA's runtime and driver, of cuBLAS and of cuDNN.
CUDA_FUNCTION = re.compile(r"\b(?:__cuda|cuda[A-Z]|cu(?!File)[A-Z]|cublas|cudnn[A-Z])\w+")
# These need no card, so the real libraries answer them.
VERSION_QUERY = re.compile(r"(cudnn|cublasLt)Get(Version|Property|CudartVersion)")


def package_folder(name):
    spec = find_spec(name)
    if spec is None:
        sys.exit(f"The stand-in card needs Linux and torch for CUDA 13, but {name} is missing.")
    return Path(spec.submodule_search_locations[0])


def cuda_functions_used(torch_folder, triton_folder):
    libraries = [
        torch_folder / "lib" / f"lib{name}.so"
        for name in ("c10_cuda", "torch_cuda", "torch_python", "caffe2_nvrtc")
    ]
    symbols = subprocess.check_output(["nm", "-D", "--undefined-only", *libraries], text=True)
    symbols += (triton_folder / "backends/nvidia/driver.c").read_text()
    return {name for name in CUDA_FUNCTION.findall(symbols) if not VERSION_QUERY.match(name)}


def build_library():
    """Any function of CUDA's that `card.c` leaves out does nothing and succeeds."""
    headers = [
        package_folder("nvidia.cu13") / "include",
        package_folder("triton") / "backends/nvidia/include",
    ]
    BUILD.mkdir(parents=True, exist_ok=True)
    stubs, library = BUILD / "stubs.c", BUILD / "libcuda.so.1"
    names = sorted(cuda_functions_used(package_folder("torch"), package_folder("triton")))
    stubs.write_text("".join(f"__attribute__((weak)) int {n}() {{ return 0; }}\n" for n in names))
    command = [os.environ.get("CC", "cc"), "-O1", "-shared", "-fPIC", f"-Wl,-soname,{library.name}"]
    command += [f"-I{folder}" for folder in headers]
    subprocess.run([*command, HERE / "card.c", stubs, "-ldl", "-o", library], check=True)
    return library


def write_python(library):
    """Write a program that starts Python on the stand-in card, as the tests' children need."""
    variables = {"LD_PRELOAD": library, "TRITON_INTERPRET": 1}
    exports = " ".join(f"{name}={shlex.quote(str(value))}" for name, value in variables.items())
    path = shlex.quote(os.pathsep.join(map(str, [HERE / "child", ROOT])))
    program = BUILD / "python"
    program.write_text(
        f'#!/bin/sh\nexport {exports} PYTHONPATH={path}:"$PYTHONPATH"\n'
        f'exec {shlex.quote(sys.executable)} "$@"\n'
    )
    program.chmod(0o755)
    return program


def main():
    library = build_library()
    environment = os.environ | {
        "FASTGCIL_STAND_IN": str(write_python(library)),
        "LD_PRELOAD": str(library),
        "PYTHONPATH": os.pathsep.join([str(ROOT / "src"), str(ROOT)]),
        "TRITON_INTERPRET": "1",
        "OMP_NUM_THREADS": "1",  # A CPU's sums depend on its threads, and a card's don't.
        "TORCHINDUCTOR_COMPILE_THREADS": "1",
        # Nothing that is compiled for this card may be reused on a real one.
        "NUMBA_CACHE_DIR": str(BUILD / "numba"),
        "TORCHINDUCTOR_CACHE_DIR": str(BUILD / "inductor"),
        "TRITON_CACHE_DIR": str(BUILD / "triton"),
        "TRITON_LIBCUDA_PATH": str(BUILD),
    }
    # Without its plugin no benchmark can start, so that none is timed on this card.
    options = ["-p", "tests.stand_in.plugin", "-p", "no:benchmark", "-m", "gpu"]
    os.execve(
        sys.executable, [sys.executable, "-m", "pytest", *options, *sys.argv[1:]], environment
    )


if __name__ == "__main__":
    main()
