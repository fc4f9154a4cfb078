"""Sweeps with a user's own method and model."""

import shutil
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fastgcil as fg
from fastgcil.engine.cli import values
from fastgcil.engine.models.network import Network
from fastgcil.engine.models.resnet18 import resnet18
from tests.helpers import TINY_ANY_MODEL, figures, kill_at_write, noise_store, tiny_sweep

SOURCE = """
import torch, types
from dataclasses import dataclass
import fastgcil as fg

WEIGHT = 0.5
SMOOTH = torch.nn.CrossEntropyLoss(torch.ones(6), label_smoothing=0.1)
FLAGS = types.SimpleNamespace(shift=0.25, act=torch.tanh)

def penalty(x):
    return (FLAGS.act(x) + FLAGS.shift).square().mean()

@dataclass(frozen=True)
class Mine(fg.ER):
    name: str = "mine"

    def loss(self, outputs):
        return SMOOTH(outputs.logits, outputs.targets) + WEIGHT * penalty(outputs.features)
"""


class LeNet(nn.Module):
    """As people write it: a `view`, dropout, a frozen layer and one that is never used."""

    def __init__(self, classes):
        super().__init__()
        self.frozen, self.conv = nn.Conv2d(3, 4, 3).requires_grad_(False), nn.Conv2d(4, 5, 3)
        self.unused, self.head = nn.Linear(2, 2), nn.Linear(80, classes)

    def features(self, images):
        x = self.conv(self.frozen(images)).relu()
        return F.dropout(x.view(len(x), -1), 0.3, self.training)


@pytest.fixture
def written(tmp_path):
    def write(*change):
        path = tmp_path / f"mine{len([*tmp_path.glob('*.py')])}.py"
        path.write_text(SOURCE.replace(*change) if change else SOURCE)
        return values.methods([str(path)])

    return write


@pytest.mark.parametrize(
    "change",
    [
        ("+ WEIGHT", "- WEIGHT"),
        ("0.5", "0.6"),
        ("square", "abs"),
        ("0.1", "0.2"),
        ("0.25", "2"),
        ("tanh", "sin"),
        ("ones(6)", "arange(1.0, 7)"),
    ],
)
def test_edited_code_never_gets_the_old_codes_results(tmp_path, written, change):
    first = figures(tiny_sweep(tmp_path / "out", written(), phases=1))
    commented = written("outputs):\n", 'outputs):  # A note.\n        "And another."\n')
    assert figures(tiny_sweep(tmp_path / "out", commented, phases=1)) == first
    for vary in ({}, {"quota": [3]}):
        with pytest.raises(fg.InputError, match=r"code of Mine.*delete .*out/runs/\*/mine"):
            tiny_sweep(tmp_path / "out", written(*change), phases=1, vary=vary)
    shutil.rmtree(tmp_path / "out/runs/longtail/mine")
    assert figures(tiny_sweep(tmp_path / "out", written(*change), phases=1)) != first


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (("square", "sqare"), r"mine0\.py:\d+: return .*\nAttributeError"),
        ((".mean()", ".mean(1)"), "must be one number"),
        (("(frozen=True)", ""), "cannot inherit non-frozen"),
        (("def loss", "def compute_loss"), "would never be called"),
        (
            ("def loss", "def predict(self, logits): ...\n    def loss"),
            "predict of mine\nTypeError",
        ),
        (
            ("def loss", "def predict(self, x, *_): return x.argmax(1)\n    def loss"),
            "a score for each",
        ),
        (("(fg.ER):", "(fg.Method):\n    memroy: object = fg.Ring(2)"), "The field is `memory`"),
        (("(fg.ER):", "(fg.Method):\n    replay: int = 1"), "has no memory"),
    ],
)
def test_a_newcomers_mistakes_are_named_before_the_folder_is_made(tmp_path, written, change, cause):
    with pytest.raises(fg.InputError, match=cause):
        tiny_sweep(tmp_path / "out", written(*change))
    assert not (tmp_path / "out").exists()


def test_a_method_that_crashed_may_be_mended_in_the_same_folder(tmp_path, written):
    # The checks before training have no head in front of their logits, and so miss this branch.
    crash = "return outputs.typo if 'Addmm' in outputs.raw_logits.grad_fn.name() else SMOOTH"
    with pytest.raises(AttributeError):
        tiny_sweep(tmp_path / "out", written("return SMOOTH", crash), phases=1, engine="torch")
    assert tiny_sweep(tmp_path / "out", written(), phases=1).runs[0].finished


@pytest.mark.parametrize("method", ["er", "cn", "gem", "lwf"])
def test_a_users_model_resumes_exactly_and_loads_in_one_call(tmp_path, monkeypatch, method):
    options = {
        "training": replace(TINY_ANY_MODEL, model=LeNet, learning_rate=0.01),
        "precision": "fp32",
    }
    state = torch.get_rng_state()
    whole = tiny_sweep(tmp_path / "whole", [method], **options)
    assert torch.equal(torch.get_rng_state(), state)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        kill_at_write(patch, 4)
        tiny_sweep(tmp_path / "killed", [method], **options)
    assert figures(tiny_sweep(tmp_path / "killed", [method], **options)) == figures(whole)

    trained = fg.load_run(tmp_path / "whole", model=LeNet)
    train, test = fg.load((noise_store(300), noise_store(60, seed=1)))
    [(images, labels)] = fg.Loader(test, batch_size=60, device="cpu").eval()
    guesses = trained.network(images.contiguous()).masked_fill(~trained.seen, -torch.inf).argmax(1)
    last = whole.runs[0].phases[-1]
    assert labels[guesses == labels].bincount(minlength=6).tolist() == last.correct
    assert len(train.read(trained.exemplars)) == last.exemplars
    start = Network(8, fg.ER().head, 6, 0, LeNet).backbone.model
    assert torch.equal(trained.network.backbone.model.frozen.weight, start.frozen.weight)
    assert not torch.equal(trained.network.backbone.model.conv.weight, start.conv.weight)
    with pytest.raises(fg.InputError, match=r"has the model LeNet\. Pass it as model="):
        fg.load_run(tmp_path / "whole")


@pytest.mark.parametrize(
    ("model", "cause"),
    [
        (lambda classes: nn.Linear(3, classes), "with `features`.*Linear is not"),
        (lambda classes: LeNet(classes + 1), r"logits \[2, 7\]. They must be"),
        (lambda classes: LeNet(classes).double(), "fails on images"),
        (
            lambda c: nn.ModuleDict({"features": nn.Identity(), "head": nn.Linear(8, c)}),
            r"features \[2, 3, 8, 8\]",
        ),
        (lambda: LeNet(6), "built from one argument"),
        (
            type("Scaled", (LeNet,), {"forward": lambda s, x: 16 * s.head(s.features(x))}),
            "forward of Scaled is not",
        ),
        ("vgg", "Unknown model"),
        (LeNet(6), "function or class that builds"),
    ],
)
def test_a_model_that_does_not_fit_is_refused_before_the_folder_is_made(tmp_path, model, cause):
    with pytest.raises(fg.InputError, match=cause):
        tiny_sweep(tmp_path / "out", training=replace(TINY_ANY_MODEL, model=model))
    assert not (tmp_path / "out").exists()


def test_resnet_18_is_the_cifar_form():
    model = resnet18(100)
    assert sum(parameter.numel() for parameter in model.parameters()) == 11_220_132
    before_pooling = nn.Sequential(*list(model.features.children())[:-1])
    assert before_pooling(torch.zeros(2, 3, 32, 32)).shape == (2, 512, 4, 4)


def test_an_unread_depth_is_refused_and_a_folder_that_has_one_goes_on(tmp_path, monkeypatch):
    training = replace(TINY_ANY_MODEL, model=LeNet, learning_rate=0.01)
    with pytest.raises(fg.InputError, match="depth is a setting"):
        tiny_sweep(tmp_path, training=replace(training, depth=8))
    with monkeypatch.context() as patch:  # Earlier releases stored such a depth.
        patch.setattr("fastgcil.engine.sweep.variants._require_used_depth", lambda _: None)
        before = figures(tiny_sweep(tmp_path, phases=1, training=replace(training, depth=8)))
    after = figures(tiny_sweep(tmp_path, seeds=[0, 1], phases=1, training=training))
    assert before.items() < after.items()
