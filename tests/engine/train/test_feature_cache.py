"""A frozen backbone's cached features, against passing each batch through it."""

from dataclasses import dataclass, replace

import pytest
import torch
from torch import nn

import fastgcil as fg
from fastgcil.engine.train.torch_step import TorchStep
from tests.helpers import figures, tiny_sweep

FROZEN = fg.Training(3, 16, learning_rate=0.01, backbone_learning_rate=0, augment=False)


class Pretrained(nn.Module):
    """Its backbone is the same under every seed."""

    def __init__(self, classes, dropout=0.0):
        super().__init__()
        self.features = nn.Sequential(nn.Flatten(), nn.Linear(192, 8), nn.Dropout(dropout))
        self.features[1].weight.data = torch.arange(8 * 192.0).sin().view(8, 192) / 10
        self.features[1].bias.data.zero_()
        self.head = nn.Linear(8, classes)


class WithDropout(Pretrained):
    def __init__(self, classes):
        super().__init__(classes, 0.5)
        self.features.requires_grad_(False)


@pytest.fixture
def passed(monkeypatch):
    """Collect the size of each batch that a step passes through the backbone."""
    sizes, assemble = [], TorchStep.assemble
    monkeypatch.setattr(TorchStep, "assemble", lambda s: sizes.append(len(s.images)) or assemble(s))
    return sizes


def test_training_on_cached_features_gives_the_same_heads(tmp_path, monkeypatch, passed, device):
    methods = ["er", "derpp", "lwf"]
    options = {"training": replace(FROZEN, model=Pretrained), "precision": "fp32", "device": device}
    tiny_sweep(tmp_path / "cached", methods, [0, 1], **options)
    assert not passed
    monkeypatch.setattr(TorchStep, "_backbone_ignores_mode", lambda step: False)
    tiny_sweep(tmp_path / "passed", methods, [1], **options)
    assert passed
    for method in methods:
        cached, expected = (
            fg.load_run(tmp_path / name, method, seed=1, model=Pretrained).network.state_dict()
            for name in ("cached", "passed")
        )
        torch.testing.assert_close(cached, expected)


@pytest.mark.parametrize(
    ("method", "changes"),
    [
        ("er", {"augment": True}),
        ("remix", {}),
        ("er", {"model": WithDropout, "backbone_learning_rate": None}),
    ],
)
def test_batches_that_vary_are_still_passed(tmp_path, passed, method, changes):
    training = replace(FROZEN, **{"model": Pretrained} | changes)
    [run] = tiny_sweep(tmp_path, [method], phases=1, training=training).runs
    assert sum(passed) == run.phases[0].trained_images


class Projected(nn.Module):
    """Its projection depends on the seed, and is neither a parameter nor a buffer."""

    def __init__(self, classes):
        super().__init__()
        self.projection = torch.randn(192, 8) / 10
        self.head = nn.Linear(8, classes)

    def features(self, images):
        return images.flatten(1) @ self.projection


@pytest.mark.parametrize(
    ("model", "methods", "seeds"), [("resnet", ["er", "cn"], [1]), (Projected, ["cn"], [0, 1])]
)
def test_backbones_with_equal_saved_tensors_share_no_other_features(
    tmp_path, model, methods, seeds
):
    training = replace(FROZEN, model=model, depth=8 if model == "resnet" else 32)
    together = figures(tiny_sweep(tmp_path / "together", methods, seeds, 1, training=training))
    alone = figures(tiny_sweep(tmp_path / "alone", ["cn"], [1], 1, training=training))
    assert alone.items() <= together.items()


def test_a_head_that_would_be_frozen_with_the_backbone_is_refused(tmp_path):
    def aliased(classes):
        model = Pretrained(classes)
        model.fc = model.head
        return model

    with pytest.raises(fg.InputError, match="head under a second name"):
        tiny_sweep(tmp_path / "out", training=replace(FROZEN, model=aliased))
    assert not (tmp_path / "out").exists()


def test_a_model_may_be_built_by_an_object_without_a_hash(tmp_path):
    @dataclass
    class Builder:
        dropout: float

        def __call__(self, classes):
            return Pretrained(classes, self.dropout)

    [run] = tiny_sweep(tmp_path, phases=1, training=replace(FROZEN, model=Builder(0.1))).runs
    assert run.finished
