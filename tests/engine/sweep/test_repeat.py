import json
import shutil
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import pytest

import fastgcil as fg
from fastgcil.engine.cli.main import main
from fastgcil.engine.methods import METHODS
from fastgcil.engine.methods.settings import describe
from fastgcil.engine.sweep.rebuild import Rebuilder
from fastgcil.engine.sweep.user_code import load_file
from tests.helpers import ROOT, figures
from tests.run_folders import contents, edit_manifest, store, sweep

DATA = store(80, 0), store(20, 1)
OWN = ROOT / "tests/data/format-2-own/own.py"
repeat = partial(fg.repeat, data=DATA, quiet=True)


def streams(root):
    return {path.name: path.read_bytes() for path in root.glob("streams/*")}


@dataclass(frozen=True)
class Shuffled:
    size: int = 20

    def sample(self, labels, seed):
        return np.random.default_rng(seed).permutation(len(labels))[: 2 * self.size].reshape(2, -1)


@pytest.mark.parametrize("method", METHODS.values(), ids=METHODS)
def test_every_built_in_method_is_rebuilt_from_its_settings(method):
    assert Rebuilder([]).instance(json.loads(json.dumps(describe(method)))) == method


def test_settings_that_differ_from_their_defaults_are_rebuilt():
    method = fg.ER("mine", fg.Reservoir(7), fg.Mixup(0.3), fg.CosineHead, replay=1)
    training = fg.Training(lr_milestones=[0.5], model=partial(store, seed=3))
    rebuild = Rebuilder([store])
    for value in (method, replace(METHODS["derpp"], separate_passes=False)):
        assert rebuild.instance(describe(value)) == value
    assert describe(rebuild.instance(describe(training))) == describe(training)


def test_two_sweeps_with_grids_and_validation_are_repeated_to_equal_bits(tmp_path):
    first, again = tmp_path / "first", tmp_path / "again"
    vary = {"alpha": [0.3], "learning_rate": [0.01, 0.02], "phases": [2]}
    sweep(first, ["remix"], [4], vary=vary, validation=1 / 3)
    split = [fg.ClassIncremental(2, order=[3, 1, 0, 2])]
    original = sweep(first, ["er"], [1], scenarios=split, validation=1 / 3)
    before = contents(first)
    results = repeat(first, out=again)
    assert figures(results) == figures(original) and len(results.runs) == 3
    assert results.manifest == original.manifest
    assert streams(again) == streams(first)
    assert contents(first) == before
    assert not any(str(tmp_path).encode() in content for content in contents(again).values())

    more = repeat(first, out=again, seeds=[9], methods=["er"])
    expected = sweep(tmp_path / "plain", ["er"], [9], scenarios=split, validation=1 / 3)
    assert figures(more) == figures(original) | figures(expected)


@pytest.mark.parametrize("name", ["format-1", "format-2", "format-3"])
def test_a_folder_of_an_earlier_format_is_repeated(name, tmp_path):
    original = fg.Results.read(ROOT / "tests/data" / name)
    results = repeat(original.root, out=tmp_path)
    assert streams(tmp_path) == streams(original.root)
    assert [(run.method, run.finished) for run in results.runs] == [("er", True), ("remix", True)]
    for old, new in zip(original.runs, results.runs, strict=True):
        assert new.phases[0].loss == pytest.approx(old.phases[0].loss, rel=1e-2)


def test_the_command_takes_the_data_and_the_users_code(tmp_path, capsys):
    for split, images in zip(("train", "test"), load_file(OWN).DATA, strict=True):
        images.save(tmp_path / f"data/{split}.beton")
    command = ["repeat", str(OWN.parent / "mixed"), "--out", str(tmp_path / "out")]
    for more, message in (
        (["--code", str(OWN)], "Give them as --data PATH"),
        (["--size", "8"], "need --data"),
        (["--data", str(tmp_path / "data")], "uses small, and a run folder holds no code"),
        (["--data", str(tmp_path / "data"), "--code", str(OWN)], "changed what icarl computes"),
    ):
        assert main([*command, *more]) == 2
        assert message in capsys.readouterr().err
        assert not (tmp_path / "out").exists()
    assert main([*command, *more, "--methods", "pulled", "icarl@masked=True"]) == 0
    assert [run.method for run in fg.status(tmp_path / "out").done] == [
        "icarl@masked=True",
        "pulled",
    ]


def test_changed_code_is_refused(tmp_path):
    own = load_file(OWN)
    method, training = own.Pulled(weight=0.25), fg.Training(1, 8, model=own.small)
    original = sweep(tmp_path / "first", [method], [0], training=training)
    (tmp_path / "edited.py").write_text(OWN.read_text().replace(".square()", ".abs()"))
    with pytest.raises(fg.InputError, match=r"The code of Pulled.* has changed"):
        repeat(original.root, out=tmp_path / "again", code=tmp_path / "edited.py")
    results = repeat(original.root, out=tmp_path / "again", code=[own.Pulled(), own.small])
    assert figures(results) == figures(original)


@pytest.mark.parametrize("scenario", [Shuffled(10), fg.GCIL(2, 20, weights=[1, 2, 3, 4])])
def test_a_users_scenario_is_needed_only_for_new_seeds(tmp_path, scenario):
    original = sweep(tmp_path / "first", seeds=[0], scenarios=[scenario])
    again = tmp_path / "again"
    with pytest.raises(fg.InputError, match="only for some seeds"):
        repeat(original.root, out=again, seeds=[0, 1])
    assert not again.exists()
    assert figures(repeat(original.root, out=again)) == figures(original)
    repeat(original.root, out=again, seeds=[1], code=[scenario])
    assert streams(again) == streams(sweep(original.root, scenarios=[scenario]).root)


def test_what_would_be_another_experiment_is_refused(folder, tmp_path, monkeypatch):
    out = tmp_path / "out"
    for options, message in (
        ({"data": (store(80, 2), DATA[1])}, "was trained on other data"),
        ({"methods": ["remix"]}, "Unknown method of this folder 'remix'. Choose from: er"),
        ({"out": folder}, "holds these runs already"),
    ):
        with pytest.raises(fg.InputError, match=message):
            repeat(folder, **{"out": out} | options)
    other = shutil.copytree(folder, tmp_path / "other")
    shutil.copy(other / "streams/longtail-seed-1.json", other / "streams/longtail-seed-0.json")
    with pytest.raises(fg.InputError, match="has other streams of longtail"):
        repeat(folder, out=other)
    edit_manifest(
        folder, lambda m: m["runtime"].update(device="cuda", precision="fp16", mixed=True)
    )
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    with pytest.raises(fg.InputError, match="Give --device cpu"):
        repeat(folder, out=out)
    assert not out.exists()
    runtime = repeat(folder, out=out, device="cpu", seeds=[0], engine="torch").manifest["runtime"]
    assert runtime["device"] == "cpu" and runtime["precision"] != "fp16"
