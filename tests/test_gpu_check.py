"""The harness of `make gpu-check`, on stages that need no GPU."""

import json
import sys

import pytest

import fastgcil as fg
from bench import gpu_check, reproduce, targets
from tests.helpers import python


def test_a_stage_that_fails_or_hangs_hides_no_other(tmp_path):
    result, path = tmp_path / "result.json", tmp_path / "report.json"
    stages = [
        ("fails", 60, ["-c", "raise SystemExit('no luck')"]),
        ("hangs", 0.3, ["-c", "import time; time.sleep(600)"]),
        ("works", 60, ["-c", "import sys; open(sys.argv[1], 'w').write('{\"a\": 1}')", result]),
    ]
    stages = [(name, limit, [sys.executable, *arguments]) for name, limit, arguments in stages]
    gpu_check.check(stages, result, path, "code")
    report = json.loads(path.read_text())
    assert [stage["status"] for stage in report.values()] == ["failed", "timed out", "passed"]
    assert "no luck" in report["fails"]["output"]
    assert report["works"]["figures"] == {"a": 1}


def test_a_second_call_does_what_is_left_and_other_code_starts_afresh(tmp_path):
    def call(code, budget):
        stages = [
            (name, limit, ["sh", "-c", f'echo {name} >>"$0"', tmp_path / "log"])
            for name, limit in {"long": 50, "short": 5}.items()
        ]
        gpu_check.check(stages, tmp_path / "result.json", tmp_path / "report.json", code, budget)

    call("old", 20), call("old", 99), call("old", 99), call("new", 20)
    assert (tmp_path / "log").read_text().split() == ["short", "long", "short"]


def test_targets_are_worked_out_from_what_was_measured_and_no_more():
    def steps(row, **rates):
        return {"figures": {targets.STEPS: {row: {n: {"rate": r} for n, r in rates.items()}}}}

    report = {"a": steps("5 run(s)", fastgcil=300), "b": steps("5 run(s)", slow=50, fast=120)}
    report |= {"c": steps("1 run(s)", fastgcil=9), targets.COMPILING: {"figures": {"seconds": 41}}}
    assert targets.measured(report) == [None, 2.5, None, None, 41, None]
    assert targets.table(report).count("not measured") == 4


def test_reproducing_stops_in_time_goes_on_and_leaves_no_checkpoints(tmp_path):
    call = ["-m", "bench.reproduce", "table1", "--results", tmp_path, "--quick", "--epochs=1"]
    call += ["--phases=2", "--seeds=0"]
    with pytest.raises(AssertionError, match="The time is up"):
        python(*call, "--seconds=0.2")
    python(*call)
    assert len((tmp_path / "cifar100/table1.csv").read_text().splitlines()) == 6
    assert not list(tmp_path.rglob("*.safetensors"))
    results = fg.report(tmp_path / "cifar100")
    assert [row[-1].mean for row in reproduce.agreement(results, results).rows] == [0] * 5


def test_the_sweeps_timer_counts_its_images(tmp_path):
    flags = ["--device=cpu", "--phases=2", "--epochs=1", "--seeds=1", "--depth=8"]
    python("-m", "bench.headline", tmp_path / "a.json", *flags)
    report = json.loads((tmp_path / "a.json").read_text())
    assert report["images"] % 128 == 0 < report["images/s after phase 1"]
    assert "synthetic" in report["data"]
