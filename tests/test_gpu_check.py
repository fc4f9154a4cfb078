"""The harness of `make gpu-check`, on stages that need no GPU."""

import json

from bench import gpu_check
from tests.helpers import python


def test_a_stage_that_fails_or_hangs_hides_no_other(tmp_path):
    result, path = tmp_path / "result.json", tmp_path / "report.json"
    stages = [
        ("fails", 60, ["-c", "raise SystemExit('no luck')"]),
        ("hangs", 0.3, ["-c", "import time; time.sleep(600)"]),
        ("works", 60, ["-c", "import sys; open(sys.argv[1], 'w').write('{\"a\": 1}')", result]),
    ]
    assert not gpu_check.check(stages, result, path)
    report = json.loads(path.read_text())
    assert [stage["status"] for stage in report.values()] == ["failed", "timed out", "passed"]
    assert "no luck" in report["fails"]["output"]
    assert report["works"]["figures"] == {"a": 1}


def test_the_sweeps_timer_counts_its_images(tmp_path):
    flags = ["--device=cpu", "--phases=2", "--epochs=1", "--seeds=1", "--depth=8"]
    python("-m", "bench.headline", tmp_path / "a.json", *flags)
    report = json.loads((tmp_path / "a.json").read_text())
    assert report["images"] % 128 == 0 < report["images/s after phase 1"]
    assert "synthetic" in report["data"]
