import json
import math
from dataclasses import dataclass, replace

import pytest
import torch

import fastgcil as fg
from fastgcil.engine.methods import METHODS
from fastgcil.engine.methods.er import ER
from fastgcil.engine.methods.remix import ReMix
from fastgcil.engine.train.torch_step import TorchStep
from tests.helpers import TINY, figures, kill_at_write, tiny_sweep

RUN = "runs/longtail/remix/seed-0"


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    return (tiny_sweep(tmp_path_factory.mktemp("whole")).root / "results.csv").read_text()


# The manifest, the stream, a checkpoint and a record for each phase, then the report's files.
@pytest.mark.parametrize("write", range(11))
def test_a_kill_at_any_write_resumes_to_the_same_results(tmp_path, monkeypatch, unbroken, write):
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        kill_at_write(patch, write)
        tiny_sweep(tmp_path / "killed")
    tiny_sweep(tmp_path / "killed")
    assert (tmp_path / "killed/results.csv").read_text() == unbroken


@pytest.mark.parametrize("method", ["gem", "cn", "full", "derpp", "icarl"])
def test_other_methods_resume_too(tmp_path, monkeypatch, device, method):
    options = {"methods": [method], "device": device, "precision": "fp32"}
    whole = tiny_sweep(tmp_path / "whole", **options)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        kill_at_write(patch, 6)
        tiny_sweep(tmp_path / "killed", **options)
    resumed = tiny_sweep(tmp_path / "killed", **options)
    losses = [[phase.loss for phase in results.runs[0].phases] for results in (resumed, whole)]
    assert losses[0] == pytest.approx(losses[1], abs=0, rel=0.02 if device.type == "cuda" else 0)


def test_a_run_resumed_on_pytorch_keeps_the_folders_threads(tmp_path, monkeypatch):
    threads = torch.get_num_threads()
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        kill_at_write(patch, 4)
        tiny_sweep(tmp_path, engine="torch")
    torch.set_num_threads(threads + 1)
    [run] = tiny_sweep(tmp_path, engine="torch").runs
    assert torch.get_num_threads() == threads + 1
    assert {environment["threads"] for environment in run.environments} == {threads}


def test_a_run_has_the_same_results_alone_and_in_a_grid(tmp_path):
    scenarios = [fg.GCIL(2, 40), fg.ClassIncremental(2)]
    grid = figures(tiny_sweep(tmp_path / "grid", METHODS, [3, 0], scenarios=scenarios[:1]))
    for method in METHODS:
        alone = figures(tiny_sweep(tmp_path / method, [method], [0], scenarios=scenarios[::-1]))
        assert alone["longtail", method, 0] == grid["longtail", method, 0]
    streams = {
        seed: {str([p[0] for p in grid["longtail", m, seed]]) for m in METHODS} for seed in (0, 3)
    }
    assert len(streams[0]) == len(streams[3]) == 1
    assert streams[0] != streams[3]


def test_a_folder_takes_more_and_redoes_nothing(tmp_path, monkeypatch):
    tiny_sweep(tmp_path)
    record = (tmp_path / RUN / "record.json").read_bytes()
    (tmp_path / RUN / "checkpoint.safetensors").unlink()
    scenarios = [fg.GCIL(3, 40), fg.GCIL(3, 40, "uniform")]
    assert len(tiny_sweep(tmp_path, ["remix", "er"], [0, 1], scenarios=scenarios).runs) == 8
    assert (tmp_path / RUN / "record.json").read_bytes() == record
    monkeypatch.setattr(TorchStep, "__call__", None)
    assert len(tiny_sweep(tmp_path, ["er"]).runs) == 8


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"methods": ["er", "remixx"]}, "Unknown method 'remixx'. Choose from: finetune"),
        ({"methods": [ER(name="../up")]}, "must be up to 64 letters"),
        ({"methods": ["er", ReMix(name="er")]}, "Two different methods"),
        ({"scenarios": [fg.GCIL(3, 40, [1, 2])]}, "2 entries"),
        ({"phases": 99}, "would be empty"),
        ({"seeds": [-1]}, "seed must be"),
        ({"seeds": 5}, "list of seeds"),
        ({"precision": "fp8"}, "Unknown precision"),
        ({"engine": "steam"}, "Unknown engine"),
        ({"engine": "fused", "compile": True}, "--compile is for PyTorch"),
        ({"training": replace(TINY, epochs=10**9)}, "over the limit"),
    ],
)
def test_bad_input_is_refused_before_the_folder_is_made(tmp_path, options, cause):
    with pytest.raises(fg.InputError, match=cause):
        tiny_sweep(tmp_path / "out", **options)
    assert not (tmp_path / "out").exists()


def test_a_run_that_diverges_fails_alone_and_is_never_averaged(tmp_path, device):
    @dataclass(frozen=True)
    class Fragile(ER):
        name: str = "fragile"

        def loss(self, outputs):  # Infinite once six classes have been seen.
            return super().loss(outputs) / (outputs.logits[0] < -9000).any()

    scenarios = [fg.ClassIncremental(2)]
    results = tiny_sweep(tmp_path, [Fragile(), "er"], scenarios=scenarios, device=device)
    assert [(run.method, len(run.phases)) for run in results.failed] == [("fragile", 1)]
    assert [run_set.method for run_set in results.run_sets] == ["er"]
    assert "FAILED and left out: fragile on class-incremental, seed 0, diverged in phase 2" in str(
        results
    )
    [line] = results.frame().query("method == 'fragile'").itertuples()
    assert math.isnan(line.accuracy) and line.remarks == "FAILED: seed 0"
    assert "diverged" in fg.load_run(tmp_path, Fragile()).record.failure


def test_a_checkpoint_is_small_and_a_damaged_one_is_named(tmp_path):
    tiny_sweep(tmp_path, phases=1, training=fg.Training(epochs=1))
    checkpoint = tmp_path / RUN / "checkpoint.safetensors"
    content = checkpoint.read_bytes()
    assert len(content) < 2.2e6
    checkpoint.write_bytes(content[:99_999] + bytes(8) + content[100_007:])
    with pytest.raises(fg.InputError, match=r"checkpoint\.safetensors is damaged"):
        fg.load_run(tmp_path)


def test_the_folder_says_how_its_results_were_made(tmp_path):
    tiny_sweep(tmp_path, precision="fp32")
    manifest = json.loads((tmp_path / "sweep.json").read_text())
    [environment] = json.loads((tmp_path / RUN / "record.json").read_text())["environments"]
    assert (manifest["training"]["epochs"], manifest["data"]["as_paper"]) == (2, False)
    assert (environment["precision"], environment["engine"]) == ("fp32", "fused")
    assert torch.__version__.startswith(environment["versions"]["torch"])
