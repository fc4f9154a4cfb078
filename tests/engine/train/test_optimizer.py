"""The optimisers and their schedules, against PyTorch's own."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.optim import lr_scheduler

import fastgcil as fg
from fastgcil.engine.models.heads import LinearHead
from fastgcil.engine.models.network import Network
from fastgcil.engine.train.optimizer import FlatOptimizer, offsets
from fastgcil.engine.train.planner import learning_rates
from fastgcil.engine.train.state import StepState
from tests.helpers import TINY, figures, noise_store, tiny_sweep


@pytest.mark.parametrize("backbone_rate", [None, 0.002])
@pytest.mark.parametrize("kind", ["sgd", "adamw"])
def test_updates_match_pytorchs_and_skip_an_overflow(kind, backbone_rate, device):
    settings = {"learning_rate": 0.01, "momentum": 0.8, "weight_decay": 0.1}
    training = fg.Training(**settings, optimizer=kind, backbone_learning_rate=backbone_rate)
    network, twin = Network(8, LinearHead, 3, 0).to(device), Network(8, LinearHead, 3, 0)
    state = StepState.zeros(1, offsets(network)[-1], 3, torch.float32, device, adamw=True)[0]
    ours, rng = FlatOptimizer(network, training, state, scaled=True), torch.Generator()
    for _ in range(2):  # Each phase starts afresh.
        groups = [{"params": twin.backbone.parameters(), "lr": backbone_rate or 0.01}]
        groups.append({"params": twin.head.parameters()})
        if kind == "sgd":
            theirs = torch.optim.SGD(groups, 0.01, 0.8, weight_decay=0.1)
        else:
            theirs = torch.optim.AdamW(groups, 0.01, (0.8, 0.999), weight_decay=0.1)
        ours.restart()
        for overflows in (False, True, False, False):
            for view, parameter in zip(ours.views(ours.gradient), twin.parameters(), strict=True):
                parameter.grad = torch.randn(parameter.shape, generator=rng)
                view.copy_(parameter.grad)
            if overflows:
                ours.gradient[5] = torch.inf
            else:
                theirs.step()
            ours.step(torch.tensor(0.01, device=device))
    torch.testing.assert_close([p.cpu() for p in network.parameters()], [*twin.parameters()])


@given(st.sets(st.integers(1, 19), max_size=3), st.sampled_from([0.1, 0.2, 1]), st.booleans())
def test_rates_match_pytorchs_schedulers(milestones, decay, cosine):
    optimizer = torch.optim.SGD([torch.zeros(1)], 0.3)
    if cosine:
        settings = {"lr_schedule": "cosine"}
        scheduler = lr_scheduler.CosineAnnealingLR(optimizer, 20)
    else:
        settings = {"lr_milestones": [step / 20 for step in milestones], "lr_decay": decay}
        scheduler = lr_scheduler.MultiStepLR(optimizer, list(milestones), decay)
    expected = []
    for _ in range(20):
        expected += scheduler.get_last_lr()
        optimizer.step()
        scheduler.step()
    training = fg.Training(batch_size=7, learning_rate=0.3, **settings)
    assert learning_rates(training, 20, 140) == pytest.approx(expected, rel=1e-6)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"optimizer": "adam"}, "Choose from: sgd, adamw"),
        ({"optimizer": "adamw", "momentum": 1}, "below 1"),
        ({"lr_milestones": (80, 120)}, "shares of a phase"),
        ({"lr_milestones": "0.5"}, "shares of a phase"),
        ({"lr_schedule": "cosine", "lr_decay": 0.2}, "no effect"),
        ({"lr_schedule": "cosine", "rate_drops": False}, "constant"),
        ({"backbone_learning_rate": 0.1, "learning_rate": 0}, "above 0"),
        ({"first_epochs": -1}, "first_epochs"),
    ],
)
def test_settings_that_could_not_take_effect_are_refused(settings, cause):
    with pytest.raises(fg.InputError, match=cause):
        fg.Training(**settings)


def test_each_optimizer_has_its_own_default_rate():
    pytorchs = torch.optim.AdamW([torch.zeros(1)]).defaults["lr"]
    assert fg.Training().learning_rate == 0.1
    assert fg.Training(optimizer="adamw").learning_rate == pytorchs
    assert fg.Training(optimizer="adamw", learning_rate=0.1).learning_rate == 0.1


def test_a_grid_over_optimizers_gives_each_its_default_rate_and_repeats(tmp_path):
    grid = tiny_sweep(tmp_path / "grid", phases=1, vary={"optimizer": ["sgd", "adamw"]})
    for optimizer, rate in (("sgd", 0.1), ("adamw", 0.001)):
        training = replace(TINY, optimizer=optimizer, learning_rate=rate)
        [alone] = figures(tiny_sweep(tmp_path / optimizer, phases=1, training=training)).values()
        assert figures(grid)["longtail", f"remix@optimizer={optimizer}", 0] == alone
    data = noise_store(300), noise_store(60, seed=1)
    again = fg.repeat(grid.root, out=tmp_path / "again", data=data, device="cpu", quiet=True)
    assert figures(again) == figures(grid)


def test_the_first_phase_has_its_own_epochs_and_the_others_may_have_none(tmp_path):
    training = fg.Training(0, 8, depth=8, first_epochs=3, optimizer="adamw", lr_schedule="cosine")
    results = tiny_sweep(tmp_path, ["remix", "derpp", "gem"], training=training)
    images = [[phase.trained_images for phase in run.phases] for run in results.runs]
    assert images == [[120, 0, 0], [360, 0, 0], [120, 0, 0]]
    assert figures(tiny_sweep(tmp_path, ["remix", "derpp", "gem"], training=training)) == figures(
        results
    )
    first = tiny_sweep(tmp_path / "first", training=training, phases=1)
    torch.testing.assert_close(
        fg.load_run(tmp_path, "remix").network.state_dict(),
        fg.load_run(first.root).network.state_dict(),
        atol=0,
        rtol=0,
    )


@pytest.mark.parametrize("method", ["er", "gem"])
def test_a_rate_of_zero_freezes_the_backbone_with_its_statistics(tmp_path, method):
    tiny_sweep(tmp_path, [method], training=fg.Training(1, 8, depth=8, backbone_learning_rate=0))
    trained, start = fg.load_run(tmp_path).network, Network(8, LinearHead, 6, 0)
    torch.testing.assert_close(
        trained.backbone.state_dict(), start.backbone.state_dict(), atol=0, rtol=0
    )
    assert not np.allclose(trained.head.weight.detach(), start.head.weight.detach())
