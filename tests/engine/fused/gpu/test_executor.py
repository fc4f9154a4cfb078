"""The fused engine in a sweep: how it is chosen, driven, captured and resumed."""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import fastgcil as fg
from fastgcil.engine.fused.weights import Shape
from fastgcil.engine.methods.finetune import Finetune
from fastgcil.engine.report import build
from fastgcil.engine.scenarios.saved import SavedStream
from fastgcil.engine.sweep import engines
from fastgcil.engine.train.executors import share
from fastgcil.engine.train.planner import RunPlanner
from fastgcil.engine.train.runtime import Runtime
from fastgcil.engine.utils.devices import as_device
from fastgcil.engine.utils.indices import NO_ROWS
from tests import stand_in, tape
from tests.fused import error
from tests.helpers import figures, kill_at_write, noise_store, tiny_sweep
from tests.steps import step_at_phase

pytest.importorskip("triton")

from fastgcil.engine.fused import qualification, self_check
from fastgcil.engine.fused.gpu import executor as gpu_executor


@pytest.fixture
def sweep(kernel_device, fused_kernels, tmp_path, monkeypatch):
    monkeypatch.setattr(build, "draw_figures", lambda results: None)

    def run(name, methods=("remix",), phases=2, **options):
        defaults = {
            "scenarios": [fg.GCIL(phases, 24)],
            "data": (noise_store(90, 3, 4, 4), noise_store(12, 3, 4, 4, seed=1)),
            "training": fg.Training(epochs=1, batch_size=32, learning_rate=0.01, depth=8),
            "device": kernel_device,
            "precision": "fp16",
            "engine": "fused",
        }
        return tiny_sweep(tmp_path / name, methods, **defaults | options)

    return run


@pytest.fixture
def no_self_check(monkeypatch):
    monkeypatch.setattr(self_check, "compare_first_step", lambda *arguments: None)
    monkeypatch.setattr(qualification, "qualify", lambda *_: qualification.Verdict("passed"))


def losses(results):
    return [phase.loss for run in results.runs for phase in run.phases]


def test_a_sweep_follows_pytorch_and_a_run_has_equal_bits_alone(sweep, tmp_path, no_self_check):
    together, on_pytorch = (
        sweep(name, ["gem", "remix"], engine=name) for name in ("fused", "torch")
    )
    assert losses(together) == pytest.approx(losses(on_pytorch), rel=0.02)
    assert figures(sweep("alone")).items() <= figures(together).items()
    fused, alone, plain = (
        load_file(tmp_path / name / "runs/longtail/remix/seed-0/checkpoint.safetensors")
        for name in ("fused", "alone", "torch")
    )
    torch.testing.assert_close(fused, alone, atol=0, rtol=0)
    del fused["samples.batch"], plain["samples.batch"]
    torch.testing.assert_close(fused, plain, atol=0.02, rtol=0.02)


def test_hooks_at_a_phases_end_and_phases_without_steps_follow_pytorch(
    sweep, tmp_path, no_self_check
):
    """WA changes the head, EWC runs the module, and NCM trains in its first phase alone."""
    labels = noise_store(90, 3, 4, 4).labels
    stream = fg.Stream([np.flatnonzero(labels < 2)[:24], np.flatnonzero(labels)[-24:]], labels)
    methods, scenarios = ["wa", "ewc", "ncm"], [SavedStream(stream)]
    results = [
        sweep(name, methods, engine=name, scenarios=scenarios) for name in ("fused", "torch")
    ]
    assert losses(results[0]) == pytest.approx(losses(results[1]), rel=0.02)
    for method in methods:
        fused, plain = (
            load_file(next(tmp_path.glob(f"{name}/runs/*/{method}/*/checkpoint.safetensors")))
            for name in ("fused", "torch")
        )
        for name in fused:
            if name.startswith(("head.", "state.")):
                assert error(fused[name], plain[name].double()) < 0.02, (method, name)
    if stand_in.ACTIVE:
        from tests.stand_in import races

        # While its run is idle, a method's code may read a state that is changing (see `RunGroup`).
        assert all("the read at src/fastgcil/engine/methods/" in race for race in races.collect())


@pytest.mark.parametrize("order", [("fused", "torch"), ("torch", "fused")])
def test_either_engine_resumes_the_other(sweep, monkeypatch, order, no_self_check):
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        kill_at_write(patch, 4)
        sweep("mixed", engine=order[0])
    resumed = sweep("mixed", engine=order[1])
    assert tuple(part["engine"] for part in resumed.runs[0].environments) == order
    assert losses(resumed) == pytest.approx(losses(sweep("whole", engine="torch")), rel=0.02)


def test_a_gpu_has_kernels_for_fp16_alone():
    def reason(precision):
        return engines.unsupported_reason(fg.ER(), fg.Training(), (32, 32), 100, "cuda", precision)

    assert reason("fp16") is None
    assert reason("fp32") == "here it computes in fp16, not fp32"


def test_a_captured_step_of_two_groups_equals_an_eager_one_of_one(make_rig, kernel_device):
    """The eager runs share one group, and the captured ones are divided between two."""
    rigs = [make_rig(groups, slots=4, side=4, batch_size=4, spare=8) for groups in (1, 2)]
    adamw = replace(
        rigs[0].training, optimizer="adamw", learning_rate=0.1, backbone_learning_rate=0.01
    )
    runs = [("gem", None), ("derpp", adamw), ("lucir", None), ("ewc", adamw)]
    steps = [
        [rig.start(slot, name, slot, 2, training) for slot, (name, training) in enumerate(runs)]
        for rig in rigs
    ]
    eager, captured = (rig.executors[0].runner.groups for rig in rigs)
    if kernel_device == "cuda":
        executor = gpu_executor.new_executor(rigs[1].device)
        executor.synchronize()
        with executor.active():
            replay = executor.capture(captured)
        executor.synchronize()
    else:
        replay = tape.record(captured)
        eager()
    eager()
    replay()
    for pair in zip(*steps, strict=True):
        assert pair[0].optimizer.momentum.any() and pair[0].cursor == pair[1].cursor
        states = (
            [*step.network.state_dict().values(), step.loss_sum, step.loss_buffers.stored]
            for step in pair
        )
        torch.testing.assert_close(*states, atol=0, rtol=0)


def test_the_runner_gives_each_phase_its_steps_and_captures_only_for_new_members(
    kernel_device, monkeypatch
):
    """The steps and the group are real. Of the launches, only the one that moves cursors runs."""
    captures, taken = [], []

    class CursorsOnly(tape.TapeExecutor):
        def capture(self, groups):
            captures.append("".join(sorted(m.step.method.name for m in groups.members)))
            return partial(self.advance, groups)

        def advance(self, groups):
            active = [m.step.method.name for m in groups.members if m.step.cursor >= 0]
            assert active
            taken.extend(active)
            for group in groups.groups:
                group.launches[-1]()

    def run(name, phases, executor):
        def planner(steps):  # A phase has 8 images, which make one batch.
            return RunPlanner(method, stream, 0, fg.Training(steps, 8, depth=8))

        method = Finetune(name=name)
        step, _ = step_at_phase(executor, planner(max(phases)), store, 1, runtime)
        for steps in phases:
            assert steps == phases[0] or step.cursor < 0
            step.begin_phase(planner(steps).plan(1, NO_ROWS, store.shape, store.classes))
            executor.begin(step)
            yield from executor.train(step)

    store = noise_store(8, 2, 4, 4)
    stream = fg.Stream([range(8)], store.labels)
    runtime = Runtime(as_device(kernel_device), "fp16", 1)
    monkeypatch.setattr(gpu_executor, "new_executor", lambda device: CursorsOnly())
    executors = gpu_executor.open_gpu_executors(runtime.device, Shape(8, 4, 4, 2), 8, 2)
    runs = {"a": [7, 1, 40], "b": [2, 5], "c": [4, 4]}
    assert sum(share(executors, [partial(run, *item) for item in runs.items()])) == 8 * 63
    assert [taken.count(name) for name in "abc"] == [48, 7, 8]
    assert captures[0] == "ab"
    assert set(captures[1:]) <= {"a", "ac"} and len(captures) <= 4


@pytest.mark.gpu
@pytest.mark.skip_on_stand_in("a full-size run would take hours in the interpreter")
def test_repeats_and_groups_of_any_size_give_equal_bits_at_full_size(tmp_path, monkeypatch):
    job = {"data": (noise_store(5000, 100, 32, 32), noise_store(500, 100, 32, 32, 1))}
    job |= {"scenarios": [fg.GCIL(3)], "training": fg.Training(3), "device": "cuda"}
    found = []
    for name, groups in {"first": 2, "again": 2, "together": 1, "apart": 8}.items():
        monkeypatch.setattr(gpu_executor, "MAX_GROUPS", groups)
        monkeypatch.setattr("fastgcil.engine.fused.gpu.group.SIDE_BRANCH", groups > 1)
        methods = ["remix", "lucir", "gem", "derpp"]
        found.append(figures(tiny_sweep(tmp_path / name, methods, [0, 1], engine="fused", **job)))
    assert found[0] == found[1] == found[2] == found[3]
