"""The manual's Python examples, run page by page."""

import re

import pytest
import torch

import fastgcil as fg
from tests.helpers import ROOT


def examples(page):
    return re.findall(r"```python\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)


def run(page, blocks=slice(None)):
    names = {}
    exec("\n".join(examples(ROOT / "docs" / page)[blocks]), names)
    return names


def test_every_page_with_examples_is_tested_here():
    pages = {page.stem for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")] if examples(page)}
    assert pages == {"data", "loader", "scenarios", "sweeps"}


def test_data():
    assert run("data.md")["store"].class_names == ("a", "b", "c")


def test_scenarios():
    names = run("scenarios.md")
    assert names["train"].labels[names["again"][0].indices].max() < 5
    assert [len(phase) for phase in names["by_hand"]] == [3, 300]


def test_sweeps():
    assert [run.finished for run in run("sweeps.md")["results"].runs] == [True] * 4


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
