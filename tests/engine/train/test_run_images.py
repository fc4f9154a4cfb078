"""Augmentation, sizes, normalisation and large images in a sweep."""

import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from torch import nn

import fastgcil as fg
from fastgcil.engine.cli.main import main
from fastgcil.engine.data.split import validation_split
from fastgcil.engine.fused.cpu import executor as cpu_executor
from fastgcil.engine.loader import budget
from fastgcil.engine.loader.device_store import StagedStore
from fastgcil.engine.run_folder.manifest import read_manifest
from fastgcil.engine.sweep.grid import make_grid
from fastgcil.engine.train import evaluate
from tests.augmentation import EVERYTHING, mixed_store
from tests.helpers import ROOT, figures, noise_store, tiny_sweep

TRAINING = fg.Training(epochs=1, batch_size=8, depth=8)
LARGE = replace(TRAINING, augment=EVERYTHING, image_size=8, normalization="imagenet")
ONE_PHASE = [fg.ClassIncremental(1)]


def jpegs():
    return mixed_store(60, 4, jpeg=True), mixed_store(16, 4, jpeg=True, seed=99)


def small_model(classes):
    features = nn.Sequential(nn.Conv2d(3, 4, 3), nn.AdaptiveAvgPool2d(2), nn.Flatten())
    return nn.ModuleDict({"features": features, "head": nn.Linear(16, classes)})


def last_batch(out, method="finetune"):
    [path] = out.glob(f"runs/*/{method}/seed-0/checkpoint.safetensors")
    return load_file(path)["samples.batch"]


@pytest.mark.parametrize("augment", [False, True])
def test_arrows_are_shifted_and_mirrored_only_if_asked(tmp_path, augment):
    arrows = np.zeros((16, 8, 8, 3), np.uint8)
    arrows[:, :, :3] = 255
    data = fg.Store.from_arrays(arrows, [0, 1] * 8)
    training = replace(TRAINING, augment=augment, model=small_model, depth=32)
    tiny_sweep(tmp_path, ["finetune"], scenarios=ONE_PHASE, data=(data, data), training=training)
    assert np.array_equal(last_batch(tmp_path), arrows[:8]) != augment


def assert_the_budget_changes_no_result(tmp_path, monkeypatch, methods, **options):
    def results(gigabytes):
        monkeypatch.setenv(budget.VARIABLE, gigabytes)
        settings = {"scenarios": [fg.GCIL(2, 16)], "data": jpegs(), "training": LARGE} | options
        return figures(tiny_sweep(tmp_path / gigabytes, methods, **settings))

    monkeypatch.setattr(evaluate, "PIXELS_PER_BATCH", {"cpu": 5 * 64, "cuda": 5 * 64})
    fed, feed = [], StagedStore.feed
    monkeypatch.setattr(
        StagedStore, "feed", lambda self, x: fed.append(self.decodes_each_batch) or feed(self, x)
    )
    once = results("1")
    assert not any(fed)
    assert results("0") == once
    assert any(fed)


def test_decoding_ahead_changes_no_result_on_pytorch(tmp_path, monkeypatch, device):
    methods = ["remix", "gem", *["ewc"] * (device.type == "cpu")]
    options = {
        "engine": "torch",
        "device": device,
        "training": replace(LARGE, model=small_model, depth=32),
    }
    assert_the_budget_changes_no_result(tmp_path, monkeypatch, methods, **options)


def test_decoding_ahead_changes_no_result_on_the_fused_engine(tmp_path, monkeypatch):
    # The two runs then train at once, each on a thread of its own.
    monkeypatch.setattr(cpu_executor, "THREADS_PER_RUN", 1)
    monkeypatch.setattr("fastgcil.engine.sweep.worker.usable_threads", lambda: 2)
    options = {"engine": "fused", "precision": "fp32"}
    assert_the_budget_changes_no_result(tmp_path, monkeypatch, ["remix", "gem"], **options)


@pytest.mark.gpu
@pytest.mark.skip_on_stand_in("the fused kernels are interpreted", slow=True)
def test_decoding_ahead_changes_no_result_in_a_group(tmp_path, monkeypatch, fused_kernels):
    monkeypatch.setattr("fastgcil.engine.fused.self_check.compare_first_step", lambda *_: None)
    options = {"engine": "fused", "device": "cuda", "scenarios": [fg.GCIL(1, 8)]}
    options["training"] = replace(LARGE, batch_size=4, image_size=4)
    assert_the_budget_changes_no_result(tmp_path, monkeypatch, ["finetune"], **options)


@pytest.mark.parametrize("validation", [None, 0.3])
def test_a_loaded_run_predicts_as_its_report_counted(tmp_path, validation):
    train, test = jpegs()
    training = replace(LARGE, model=small_model, depth=32, image_size=6, resize=9)
    options = {"data": train if validation else (train, test), "validation": validation}
    results = tiny_sweep(tmp_path, ["icarl"], scenarios=ONE_PHASE, training=training, **options)
    test = validation_split(train, validation)[1] if validation else test
    run = fg.load_run(tmp_path, model=small_model)
    [(images, labels)] = run.loader(test)
    right = labels[run.predict(images) == labels]
    assert right.bincount(minlength=4).tolist() == results.runs[0].phases[-1].correct
    with pytest.raises(fg.InputError, match="takes images of 6×6"):
        run.predict(torch.zeros(1, 3, 8, 8))


def test_a_test_store_of_one_shape_is_served_at_the_shape_of_a_mixed_one(tmp_path):
    def flattening_model(classes):
        return nn.ModuleDict({"features": nn.Flatten(), "head": nn.Linear(192, classes)})

    options = {
        "scenarios": ONE_PHASE,
        "training": replace(TRAINING, model=flattening_model, depth=32),
    }
    results = tiny_sweep(tmp_path, data=(jpegs()[0], noise_store(8, 4, 5, 7)), **options)
    assert len(results.runs[0].phases) == 1


def test_sizes_and_augmentation_can_be_varied(tmp_path, capsys):
    vary = {"image_size": [8, 12], "resized_crop": [None, 0.5]}
    training = replace(TRAINING, model=small_model, depth=32)
    options = {"scenarios": ONE_PHASE, "data": (noise_store(), noise_store(12)), "quiet": False}
    results = tiny_sweep(tmp_path, ["finetune"], training=training, vary=vary, **options)
    assert len({run.phases[0].loss for run in results.runs}) == 4
    assert last_batch(tmp_path, "finetune@image_size=12,resized_crop=0.5").shape == (8, 12, 12, 3)
    printed = "".join(capsys.readouterr())
    assert (
        "resized_crop=0.5: a random crop of 50% to 100% of the area, resized to 12×12, and a "
        "random horizontal flip. In evaluation: a resize to a shorter side of 13, and a centre crop"
    ) in " ".join(printed.split())


def test_runs_with_other_augmentation_never_share_a_line(tmp_path):
    def run(folder, seed, **settings):
        training = replace(TRAINING, model=small_model, depth=32, **settings)
        data = noise_store(), noise_store(12)
        return tiny_sweep(tmp_path / folder, ["er"], [seed], 1, training=training, data=data)

    run("paper", 0)
    run("cut", 1, augment=fg.Augment(cutout=2))
    assert len(run("paper", 0, augment=fg.Augment(padding=4)).runs) == 1
    with pytest.raises(fg.InputError, match=r"augment=.*Choose another --out"):
        run("paper", 1, augment=False)
    shutil.copytree(tmp_path / "cut/runs", tmp_path / "paper/runs", dirs_exist_ok=True)
    results = fg.report(tmp_path / "paper")
    assert [run.seed for run in results.runs if run.phases] == [0]
    assert "cutout=2" in str(results)


def test_a_repetition_has_the_same_augmentation(tmp_path):
    options = {"scenarios": ONE_PHASE, "training": replace(LARGE, model=small_model, depth=32)}
    first = tiny_sweep(tmp_path / "a", data=jpegs(), vary={"flip": [False]}, **options)
    again = fg.repeat(tmp_path / "a", out=tmp_path / "b", data=jpegs(), code=[small_model])
    assert figures(again) == figures(first)


def test_an_old_folder_has_the_papers_settings():
    training = read_manifest(ROOT / "tests/data/format-1")["training"]
    assert (training["augment"]["padding"], training["image_size"]) == (4, None)
    assert fg.load_run(ROOT / "tests/data/format-1").loader(noise_store()).store.shape == (8, 8)


@pytest.mark.parametrize(
    ("flags", "settings", "vary"),
    [
        ("--no-augment", {"augment": False}, {}),
        ("--no-flip --padding 2", {"augment": fg.Augment(2, flip=False)}, {}),
        (
            "--resized-crop 0.08 --image-size 24 --resize 30 --normalization ImageNet",
            {"augment": fg.Augment(0, True, (0.08, 1)), "image_size": 24, "resize": 30}
            | {"normalization": "imagenet"},
            {},
        ),
        (
            "--jitter 0.1 0.2 0 --cutout 3 --normalization 0 0 0 1 1 0.5",
            {"augment": fg.Augment(jitter=(0.1, 0.2, 0), cutout=3)}
            | {"normalization": ((0, 0, 0), (1, 1, 0.5))},
            {},
        ),
        ("--vary augment=true,false", {}, {"augment": [True, False]}),
    ],
)
def test_the_flags_give_the_settings(monkeypatch, capsys, flags, settings, vary):
    def sweep(methods, scenarios, seeds, **options):
        assert (options["training"], options["vary"]) == (fg.Training(**settings), vary)
        grid = make_grid(["er"], scenarios, seeds, options["training"], vary)
        assert len({variant.training for variant in grid.methods.values()}) == 1 + len(vary)
        raise fg.InputError("The settings were right.")

    monkeypatch.setattr("fastgcil.engine.sweep.sweep.sweep", sweep)
    assert main(["run", "--data", "synthetic", *flags.split()]) == 2
    assert "were right" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--jitter 1 1", "3 numbers"),
        ("--normalization a b", "six numbers"),
        ("--resize 9", "needs image_size"),
        ("--cutout 2 --vary cutout=1,3", "no meaning with --vary cutout"),
    ],
)
def test_bad_flags_name_their_cause(capsys, flags, cause):
    assert main(["run", "--data", "synthetic", *flags.split()]) == 2
    assert cause in capsys.readouterr().err
