"""`make gpu-check`: the GPU tests, then timings, in one JSON report and under eight minutes.

Each stage is a process with a time limit, and the report is rewritten after each, so a crash or a
hang loses that stage alone.
"""

import argparse
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

from bench.process import ROOT, environment
from bench.report import collect

BUDGET_SECONDS = 465
PROBE = """
import json, sys, torch
card = torch.cuda.get_device_name(0)
open(sys.argv[1], "w").write(json.dumps({"card": card, "torch": torch.__version__}))
"""


def stages(result):
    """Name, time limit and arguments to Python. A stage may leave JSON in the file `result`."""
    tests = ["-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider"]
    bench = [*tests, "--device=cuda", f"--benchmark-json={result}"]
    sweep = ["-m", "bench.headline", result]
    loaders = "test_epoch and 1-128-3000-32 or test_epoch and 1-128-50000 or test_new_subset"
    return [
        ("device", 30, ["-c", PROBE, result]),
        ("kernel tests", 60, [*tests, "-m", "gpu", "tests/kernels"]),
        ("training tests", 90, [*tests, "-m", "gpu", "tests/engine/train"]),
        ("other tests", 45, [*tests, "-m", "gpu", "tests/engine", "--ignore=tests/engine/train"]),
        ("sweep, 4 of 20 phases", 90, [*sweep, "--phases=4"]),
        (
            "textbook, 2 phases of 50 epochs",
            45,
            [*bench, "bench/test_training.py::test_sweep_slice[textbook]"],
        ),
        (
            "loader and herding",
            45,
            [
                *bench,
                "bench/test_loader.py",
                "bench/test_herding.py",
                "-k",
                f"({loaders} or test_herding) and not torchvision",
            ],
        ),
        ("sweep, 4 of 20 phases, compiled", 150, [*sweep, "--phases=4", "--compile"]),
        ("steps", 120, [*bench, "bench/test_training.py", "-k", "not slice and not memory"]),
    ]


def run_stage(arguments, limit, result):
    start = time.perf_counter()
    result.unlink(missing_ok=True)
    with subprocess.Popen(
        [sys.executable, *map(str, arguments)],
        cwd=ROOT,
        env=environment(),
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
    ) as process:
        try:
            output = process.communicate(timeout=limit)[0]
            status = "failed" if process.returncode else "passed"
        except subprocess.TimeoutExpired:
            os.killpg(process.pid, signal.SIGKILL)  # Its workers too, which hold the pipe open.
            output, status = process.communicate()[0], "timed out"
    stage = {"status": status, "seconds": round(time.perf_counter() - start, 1)}
    with suppress(OSError, ValueError):
        found = json.loads(result.read_text())
        stage["figures"] = collect(found["benchmarks"]) if "benchmarks" in found else found
    return stage | {"output": output[-300 if status == "passed" else -8000 :]}


def check(chosen, result, path, budget=BUDGET_SECONDS):
    deadline, report = time.perf_counter() + budget, {}
    path.parent.mkdir(parents=True, exist_ok=True)
    for name, limit, arguments in chosen:
        left = deadline - time.perf_counter()
        if report.get("device", {}).get("status", "passed") != "passed":
            report[name] = {"status": "not run: there is no CUDA device"}
        elif left < 5:
            report[name] = {"status": "not run: out of time; name it with --only"}
        else:
            report[name] = run_stage(arguments, min(limit, left), result)
        path.write_text(json.dumps(report, indent=1))
        print(f"{name}: {report[name]['status']}", flush=True)
    return all(stage["status"] == "passed" for stage in report.values())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("report", type=Path)
    parser.add_argument("--only", default="", help="run the stages with this in their name")
    flags = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        result = Path(scratch, "result.json")
        chosen = [
            stage for stage in stages(result) if flags.only in stage[0] or stage[0] == "device"
        ]
        passed = check(chosen, result, flags.report)
    print(f"The report is {flags.report}")
    sys.exit(not passed)


if __name__ == "__main__":
    main()
