"""The manual's Python examples, run page by page."""

import re
import shutil

import pandas as pd
import pytest
import torch
from scipy.stats import ttest_rel

import fastgcil as fg
from fastgcil.engine.cli.main import main
from fastgcil.engine.methods import METHODS
from tests.helpers import ROOT
from tests.sources import put


def examples(page):
    return re.findall(r"```python\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)


def run(page, blocks=slice(None)):
    names = {"__name__": __name__}
    exec("\n".join(examples(ROOT / "docs" / page)[blocks]), names)
    return names


def test_every_page_with_examples_is_tested_here():
    pages = {page.stem for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")] if examples(page)}
    assert pages == {
        "augmentation",
        "data",
        "grids",
        "loader",
        "own-work",
        "scenarios",
        "sweeps",
        "training",
    }


def test_the_readmes_table_1_is_the_published_folders(tmp_path):
    names = "table1", "table1-fp32"
    folders = [
        fg.report(shutil.copytree(ROOT / "results" / name, tmp_path / name)) for name in names
    ]
    runs = pd.concat(pd.read_csv(tmp_path / name / "results.csv") for name in names)
    assert not runs.duplicated(["method", "seed", "phase"]).any()
    scores = runs.groupby(["method", "seed"]).accuracy.mean()
    published = [
        (method, f"{own.mean():.2f}", f"{own.std():.2f}" if len(own) > 1 else "", str(len(own)))
        for method, own in scores.groupby("method")
    ]
    readme = (ROOT / "README.md").read_text("utf-8")
    rows = re.findall(
        r"^\| `(\S+)` \| ([\d.]+)(?: ± ([\d.]+))? \| (\d+) \| [\d.]+ \|$",
        readme,
        re.MULTILINE,
    )
    assert sorted(rows) == sorted(published) != []
    low, high = ttest_rel(scores["remix"], scores["er"]).confidence_interval()
    gap = (scores["remix"] - scores["er"]).mean()
    assert f"{gap:.1f} points ahead of `er` (95% t interval: {low:.1f} to {high:.1f})" in readme
    for results in folders:
        assert all(run.finished for run in results.runs)
        assert results.manifest["data"]["as_paper"]


def test_the_table_of_methods_has_each_built_in_once():
    page = (ROOT / "docs/methods.md").read_text("utf-8")
    assert sorted(re.findall(r"^\| `(\S+)` \|", page, re.MULTILINE)) == sorted(METHODS)


def test_every_link_between_pages_leads_to_a_file_and_a_heading():
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md"), *ROOT.glob("results/*/README.md")]:
        for file, anchor in re.findall(r"\]\((?!http)([^#)]*)#?([^)]*)\)", page.read_text("utf-8")):
            target = page.parent / file if file else page
            assert target.exists(), (page, file)
            if anchor:
                headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.MULTILINE)
                anchors = [re.sub(r"[^\w -]", "", x).lower().replace(" ", "-") for x in headings]
                assert anchor in anchors, (page, file, anchor)


def test_training():
    [run_record] = run("training.md")["results"].runs
    assert [phase.trained_images for phase in run_record.phases] == [512, 384]


def test_augmentation():
    images, _ = next(iter(run("augmentation.md")["loader"]))
    assert images.shape == (128, 3, 224, 224)


def test_data():
    assert run("data.md")["store"].class_names == ("a", "b", "c")


def test_scenarios():
    names = run("scenarios.md")
    assert names["train"].labels[names["again"][0].indices].max() < 5
    assert [len(phase) for phase in names["by_hand"]] == [3, 300]


def test_sweeps():
    assert [run.finished for run in run("sweeps.md")["results"].runs] == [True] * 4


def test_grids():
    frame = run("grids.md")["frame"]
    assert frame.method.value_counts().to_dict() == {"remix": 4, "er": 2}


def test_own_work():
    names = run("own-work.md")
    assert names["exemplars"].shape == (60, 16, 16, 3)
    assert names["trained"].seen[names["guesses"]].all()


def test_the_manuals_way_from_photos_to_a_table(tmp_path):
    page, train = ROOT / "docs/own-work.md", fg.load("synthetic")[0]
    for row, image in enumerate(train.read(range(1000)).numpy()):
        put(tmp_path / f"photos/kind {train.labels[row]}/{row}.png", image)
    (tmp_path / "mine.py").write_text(examples(page)[0])
    commands = re.search(r"```sh\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)[1]
    for command in commands.replace("\\\n", "").splitlines():
        smaller = ["--epochs=1", "--depth=8", "--phases=2"] * ("run" in command.split())
        assert main([*command.split()[1:], *smaller]) == 0
    lines = (tmp_path / "runs/tuning/summary.tex").read_text().splitlines()
    rows = [line.split(" & ")[1:4] for line in lines if line.startswith("longtail")]
    assert rows == [["er", "--", "2"], *(["anchored", w, "2"] for w in ("0.1", "1.0", "10.0"))]


def test_the_plain_loop_learns_and_keeps_its_quota():
    names = run("loader.md", slice(1))
    [(images, labels)] = fg.Loader(names["test"], batch_size=1000, device=names["device"]).eval()
    assert (names["model"](images).argmax(1) == labels).float().mean() > 0.25  # Chance is 0.05.
    assert torch.tensor(names["train"].labels[names["exemplars"]]).bincount().max() == 20


def test_lightning_trains_three_epochs_and_saves_the_loaders_state():
    pytest.importorskip("lightning")
    trainer = run("loader.md")["trainer"]
    assert trainer.global_step == 3 * 47
    assert trainer.callback_metrics["accuracy"] > 0.25
    saved = torch.load(trainer.checkpoint_callback.best_model_path)
    [state] = saved["loops"]["fit_loop"]["state_dict"]["combined_loader"]
    assert (state["epoch"], state["batches"]) == (3, 0)
