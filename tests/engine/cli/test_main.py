import csv
import json

import pytest

import fastgcil as fg
from fastgcil.engine.cli.main import main
from fastgcil.engine.methods import METHODS
from fastgcil.engine.report.style import BUILT_IN_METHODS
from tests.helpers import noise, python
from tests.sources import put

SMALL = ["run", "--quick", "--epochs", "1", "--seeds", "4"]


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_help_names_every_method_and_imports_nothing_heavy():
    program = """
import sys
from fastgcil.engine.cli.main import main
try:
    main(["run", "--help"])
finally:
    print(sorted({"numpy", "torch", "numba", "rich"} & set(sys.modules)))
"""
    words = python("-c", program).split()
    assert words[-1] == "[]"
    assert set(METHODS) <= set(words)
    assert set(BUILT_IN_METHODS) == set(METHODS)


def test_a_flag_overrides_quick_and_names_the_folder(tmp_path):
    assert main([*SMALL, "--phases", "2", "--methods", "ER"]) == 0
    manifest = json.loads(
        (tmp_path / "runs/synthetic-quick-phases2-epochs1/sweep.json").read_text()
    )
    assert (manifest["training"]["epochs"], manifest["training"]["depth"]) == (1, 8)
    assert list(manifest["methods"]) == ["er"]


def test_a_stream_is_replayed_for_every_seed(tmp_path):
    fg.Stream([range(30), range(30, 37), [50]], fg.load("synthetic")[0].labels).save(
        "my stream.json"
    )
    assert main([*SMALL, "5", "--stream", "my stream.json", "--phases", "2", "--out", "o"]) == 0
    lines = csv.DictReader((tmp_path / "o/results.csv").read_text().splitlines())
    expected = [("my-stream", seed, size) for seed in "45" for size in ("30", "7")]
    assert [(line["scenario"], line["seed"], line["images"]) for line in lines] == expected


def test_a_failed_run_fails_the_command(capsys):
    assert main([*SMALL, "--learning-rate", "1e30"]) == 1
    assert "FAILED" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--methods", "mir"], "Unknown method 'mir'"),
        (["--scenarios", "zipf"], "Unknown scenario 'zipf'"),
        (["--epochs", "-1"], "epochs must be"),
        (["--depth", "30"], "6n + 2"),
        (["--max-classes", "21"], "the data has 20 classes"),
        (["--stream", "absent.json"], "absent.json can't be read"),
        (["--stream", "a.json", "--phase-size", "5"], "--phase-size has no meaning with --stream"),
        (["--first-classes", "5"], "--first-classes has no meaning"),
        (["--data", "nowhere"], "nowhere doesn't exist"),
        (["--vary", "alpha"], "takes NAME=VALUE"),
        (["--vary", "alpha=1,", "2"], "takes NAME=VALUE"),
        (["--vary", "alpha=1,"], "lacks a value"),
        (["--vary", "epochs=1,2"], "--epochs has no meaning with --vary epochs"),
        (["--methods", "absent.py"], "absent.py doesn't exist"),
        (["--model", "resnet18", "--depth", "20"], "--depth has no meaning with --model"),
        (["--validation", "10"], "a share between 0 and 1"),
        (["--workers", "2"], "--workers is for --slurm"),
        (["--device", "tpu"], "Unknown device"),
    ],
)
def test_bad_input_is_one_line_and_leaves_nothing(tmp_path, capsys, flags, cause):
    assert main([*SMALL, *flags]) == 2
    [line] = capsys.readouterr().err.splitlines()
    assert cause in line
    assert not list(tmp_path.iterdir())


def test_prepare_then_info(tmp_path, capsys):
    for i, image in enumerate(noise(3, 6, 9)):
        put(tmp_path / f"pets/{'ab'[i // 2]}/{i}.png", image)
    assert main(["prepare", "pets", "--out", "store"]) == 0
    prepared = capsys.readouterr().out
    assert main(["info", "store/train.beton"]) == 0
    assert capsys.readouterr().out == prepared
    for fact in ("verified", "3 raw", "6×9", "2, of 1 to 2 images", "'a', 'b'"):
        assert fact in prepared


def test_other_settings_get_another_folder_whose_name_is_not_too_long(monkeypatch):
    folders = []

    def note(*_, out, **__):
        out.mkdir(parents=True)
        folders.append(out)
        raise fg.InputError("Nothing need be trained.")

    monkeypatch.setattr("fastgcil.engine.sweep.sweep.sweep", note)
    many = """
        --model timm:vit_base_patch16_224.augreg2_in21k_ft_in1k --batch-size 32 --optimizer adamw
        --learning-rate 0.001 --weight-decay 0.0001 --lr-schedule cosine --first-epochs 20
        --backbone-learning-rate 0.0001 --image-size 224 --resize 256 --normalization imagenet
        --resized-crop 0.08 --cutout
    """
    cases = ["--model resnet18", "--model timm:resnet18", f"{many} 8", f"{many} 16"]
    for flags in (*cases, "--optimizer adamw", "--optimizer adamw --learning-rate 0.1"):
        main([*SMALL, *flags.split()])
    assert len({*folders}) == 6


@pytest.mark.parametrize(
    ("flags", "rate", "depth"),
    [
        ("--optimizer adamw", 0.001, 8),
        ("--optimizer adamw --learning-rate 0.1", 0.1, 8),
        ("--model resnet18", 0.1, 32),
        ("--vary model=resnet18,slim-resnet18", 0.1, 32),
        ("--vary model=resnet18,resnet", 0.1, 8),
    ],
)
def test_defaults_follow_the_optimizer_and_the_model(monkeypatch, flags, rate, depth):
    given = []

    def note(*_, training, **__):
        given.append((training.learning_rate, training.depth))
        raise fg.InputError("Nothing need be trained.")

    monkeypatch.setattr("fastgcil.engine.sweep.sweep.sweep", note)
    main([*SMALL, *flags.split()])
    assert given == [(rate, depth)]


def test_an_unusable_device_is_refused_before_the_download(monkeypatch, capsys):
    def refuse(device):
        raise fg.InputError("This card is too old.")

    monkeypatch.setattr("fastgcil.engine.sweep.launch.launcher.require_usable", refuse)
    monkeypatch.setattr("fastgcil.engine.data.catalog.open_splits", pytest.fail)
    assert main(["run"]) == 2
    assert "too old" in capsys.readouterr().err
