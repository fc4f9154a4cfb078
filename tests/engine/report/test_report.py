import csv
import shutil

import numpy as np
import PIL.Image
import pytest
from scipy import stats

import fastgcil as fg
from fastgcil.engine.files import write_json
from fastgcil.engine.records import PhaseRecord, RunRecord
from fastgcil.engine.report import build, metrics
from tests.helpers import python, tiny_sweep


def phase(accuracy, counts=(1, 5, 9), correct=(1, 5, 9)):
    return PhaseRecord(list(counts), list(correct), accuracy, 1.0, 0, 0, 0, 0.0, 0.0, 0.0)


@pytest.fixture
def report(tmp_path, monkeypatch):
    """Writes a folder of two-phase runs with these accuracies, and reports on it."""
    monkeypatch.setattr(build, "draw_figures", lambda results: None)

    def write(accuracies, name="pets", unlike_the_paper=None, failed=(), class_names="abc"):
        entry = {
            part: {"as_paper": part != unlike_the_paper, "settings": {}}
            for part in ("data", "method", "scenario")
        }
        manifest = {
            "format": 1,
            "training": {},
            "runtime": {},
            "scenarios": {"longtail": entry["scenario"]},
        }
        manifest["data"] = entry["data"] | {
            "name": name,
            "class_names": [*class_names],
            "test_counts": [10] * 3,
        }
        write_json(
            tmp_path / "sweep.json",
            manifest | {"methods": dict.fromkeys(accuracies, entry["method"])},
        )
        for method, seeds in accuracies.items():
            for seed, values in enumerate(seeds):
                run = RunRecord("longtail", method, seed, 2, phases=[*map(phase, values)])
                run.failure = "diverged" if seed in failed else None
                write_json(run.folder(tmp_path) / "record.json", run.to_document())
        return fg.report(tmp_path)

    return write


def rows(path):
    return list(csv.DictReader(path.read_text().splitlines()))


def test_the_summary_is_the_mean_and_sample_deviation_of_finished_runs(report, tmp_path):
    results = report({"er": [[10.0, 20.0], [30.0, 60.0], [99.0], [98.0]]}, failed=[3])
    shutil.copytree(
        tmp_path / "runs/longtail/er/seed-0", tmp_path / "runs/longtail/er/seed-0 (copy)"
    )
    assert str(fg.report(tmp_path)) == str(results)
    [row] = rows(tmp_path / "summary.csv")
    assert (row["seeds"], row["mean_accuracy"], row["final_accuracy"]) == ("2", "30.0", "40.0")
    assert float(row["mean_accuracy_std"]) == pytest.approx(30 / 2**0.5)
    assert "30.00 ± 21.21" in (tmp_path / "summary.md").read_text()
    assert r"30.00 $\pm$ 21.21" in (tmp_path / "summary.tex").read_text()
    assert "Unfinished and left out: er on longtail, seed 2." in str(results)
    lines = rows(tmp_path / "results.csv")
    assert [(line["seed"], line["phase"], line["finished"]) for line in lines][-2:] == [
        ("1", "2", "1"),
        ("2", "1", "0"),
    ]
    assert (lines[0]["images"], lines[0]["classes_seen"], lines[0]["accuracy"]) == (
        "15",
        "3",
        "10.0",
    )


@pytest.mark.parametrize("runs", [[[10.0], [20.0]], [[]], []])
def test_a_partial_folder_is_reported_as_such(report, runs):
    text = str(report({"remix": runs}))
    assert ("covers 1 of 2 phases" if any(runs) else "No run has finished a phase") in text
    assert "36.27" not in text


@pytest.mark.parametrize("unlike", [None, "data", "method", "scenario"])
def test_the_papers_figure_stands_only_beside_the_papers_experiment(report, unlike):
    assert ("36.27" in str(report({"remix": [[1.0, 2.0]]}, unlike_the_paper=unlike))) == (
        unlike is None
    )


def test_differences_are_paired_over_shared_seeds(report, tmp_path):
    ours, theirs = [12.0, 35.0, 53.0, 40.0], [10.0, 30.0, 50.0]
    report({"er": [[x, x] for x in theirs], "remix": [[x, x] for x in ours]})
    [row] = rows(tmp_path / "differences.csv")
    assert (row["method"], row["against"], row["seeds"]) == ("remix", "er", "3")
    interval = stats.ttest_rel(ours[:3], theirs).confidence_interval()
    assert (float(row["low"]), float(row["high"])) == pytest.approx(interval)


def test_forgetting_is_the_fall_from_the_best_earlier_accuracy():
    phases = [phase(0, [1, 0, 0], [9, 0, 0]), phase(0, [0, 1, 0], [6, 8, 0])]
    forgotten = metrics.forgetting(metrics.class_accuracies(phases, [10, 10, 10]))
    np.testing.assert_allclose(forgotten, [30, np.nan, np.nan])
    assert metrics.Spread.of(forgotten).mean == 30


def test_classes_are_grouped_by_their_images_in_the_whole_stream():
    phases = [
        phase(0, [50, 1, 9, 0, 0, 3, 2], [0] * 7),
        phase(0, [0, 0, 0, 0, 70, 4, 0], [8, 1, 5, 0, 10, 4, 2]),
    ]
    assert metrics.by_frequency(phases, metrics.class_accuracies(phases, [10] * 7)) == [15, 45, 90]


def test_users_text_stays_text(report, tmp_path):
    name = "=a|b_[red]&$%\n"
    text = str(report({"my_method": [[1.0, 2.0]]}, name, class_names=["=1+1", "-1", '@x,"y"']))
    assert "=a|b_[red]&$%" in text
    assert r"=a\|b\_\[red\]\&\$%" in (tmp_path / "summary.md").read_text()
    assert r"=a\textbar{}b\_[red]\&\$\%" in (tmp_path / "summary.tex").read_text()
    with (tmp_path / "classes.csv").open(newline="") as file:
        lines = list(csv.DictReader(file))
    assert [line["name"] for line in lines] == ["'=1+1", "-1", '\'@x,"y"']
    assert lines[0]["data"] == f"'{name}"


def test_report_rebuilds_every_file_without_torch(tmp_path):
    tiny_sweep(tmp_path, ["remix", "finetune"], [0, 1], data="synthetic")
    names = [
        name for name in build.OUTPUTS if not name.startswith(("table1", "figure2", "follow-up"))
    ]
    before = {name: (tmp_path / name).read_bytes() for name in names}
    for name in before:
        (tmp_path / name).unlink()
    program = "from fastgcil.engine.cli.main import main; main(); import sys; "
    program += "print('torch' in sys.modules)"
    assert python("-c", program, "report", tmp_path).endswith("False\n")
    for name, content in before.items():
        if name.endswith(".png"):
            assert np.asarray(PIL.Image.open(tmp_path / name)).std() > 10
        elif name.endswith(".pdf"):
            assert (tmp_path / name).read_bytes().startswith(b"%PDF")
        else:
            assert (tmp_path / name).read_bytes() == content
            assert b"synthetic" in content


def test_a_folder_that_is_no_run_folder_is_refused(tmp_path):
    with pytest.raises(fg.InputError, match=r"has no sweep\.json"):
        fg.report(tmp_path)
