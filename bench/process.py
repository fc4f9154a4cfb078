"""Runs Python in a process of its own, for timings that include start-up."""

import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]
# A child's ru_maxrss starts at its parent's, so the child reads its own high-water mark.
_WRAPPER = """
import atexit, re, runpy, sys
def peak(): print(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
atexit.register(peak)
sys.argv = sys.argv[1:]
runpy.run_module(sys.argv[0], run_name="__main__")
"""


def environment(**variables):
    return os.environ | {"PYTHONPATH": f"{ROOT / 'src'}{os.pathsep}{ROOT}"} | variables


def run_module(module, *arguments, **variables):
    """Returns the process's peak memory in GB."""
    command = [sys.executable, "-c", _WRAPPER, module, *map(str, arguments)]
    done = subprocess.run(command, env=environment(**variables), capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return int(done.stdout.split()[-1]) * 1024 / 1e9
