"""Whatever a user declares takes effect or is refused, and no two runs share state."""

import copy
import itertools
import random
import resource
import sys
from dataclasses import dataclass, field, make_dataclass, replace
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import fastgcil as fg
from fastgcil.engine.methods.gem import GEM
from fastgcil.engine.methods.icarl import ICaRL
from fastgcil.engine.methods.probes import SITUATIONS, Probes
from fastgcil.engine.methods.validate import validate
from fastgcil.engine.train.torch_step import TorchStep
from tests.helpers import (
    TINY,
    TINY_ANY_MODEL,
    figures,
    noise_store,
    tiny_sweep,
)

PROJECTION = nn.Linear(64, 3)
MEANS = torch.zeros(64)


def method(extra=None, base=fg.ER, settings=None, **members):
    """Make a method whose loss adds `extra(self, outputs)` to the usual one."""
    if extra:
        members["loss"] = lambda self, o: fg.Method.loss(self, o) + extra(self, o)
    declared = [
        (name, object, field(default_factory=lambda value=value: value))
        for name, value in (settings or {}).items()
    ]
    kind = make_dataclass("Mine", declared, bases=(base,), namespace=members, frozen=True)
    kind.__module__ = __name__
    return kind()


@dataclass(frozen=True)
class Growing(fg.MemoryPolicy):
    history: list = field(default_factory=list)

    def update(self, kept, arrival):
        self.history.append(1)
        return arrival.rows[: min(2, len(self.history))]


class Misspelt(fg.Herding):
    def updat(self, kept, arrival):
        return kept


def small(classes):
    body = nn.Sequential(nn.Conv2d(3, 4, 3, 3), nn.BatchNorm2d(4), nn.Dropout(0.2), nn.Flatten())
    head = nn.Sequential(nn.BatchNorm1d(16), nn.Linear(16, classes))
    return nn.ModuleDict({"features": body, "head": head})


def with_model(model, **changes):
    return {"training": replace(TINY_ANY_MODEL, model=model, learning_rate=0.01, **changes)}


@pytest.mark.parametrize(
    ("mine", "cause"),
    [
        (method(lambda s, o: s.n.add_(1).log(), settings={"n": torch.ones(())}), "keeps state"),
        (method(lambda s, o: s.n.fill_(1).log(), settings={"n": torch.zeros(())}), "keeps state"),
        (method(lambda s, o: MEANS.lerp_(o.features.detach()[0], 0.1).sum()), "keeps state"),
        (fg.ER(memory=Growing()), "keeps state"),
        (method(lambda s, o: random.random() > 2), "global random generator"),
        (method(lambda s, o: s.t, settings={"t": nn.Parameter(torch.ones(()))}), "never be trai"),
        (method(settings={"layer": nn.Linear(2, 2)}), "never be trained"),
        (method(lambda s, o: PROJECTION(o.features).mean()), "never be trained"),
        (fg.ER(separate_passes=True), "with `replay` above 0"),
        (method(adjust=lambda s, g, r: g, references=lambda s, k: []), "would never be called"),
        (method(references=lambda s, kept: kept), "unless `adjust`"),
        (method(base=GEM, adjust=lambda s, g, r: None), "of the gradient's shape"),
        (method(end_task=lambda s: None), "end_task would never be called"),
        (method(lambda s, o: 0, los=lambda s, o: 0), "Did you mean `loss`"),
        (method(settings={"lr": 0.01}), "lr has no effect"),
        (method(epochs=3), "epochs has no effect"),
        (fg.ER(memory=Misspelt()), "Did you mean `update`"),
        (fg.ER(teacher=True), "without a `loss`"),
        (fg.Method("mine", mixup=fg.Mixup(among="exemplars")), "has no memory"),
        (method(lambda s, o: s.w, settings={"w": float("nan")}), "w is NaN"),
        (ICaRL(memory=fg.BudgetHerding(4)), "budget of 4 exemplars leaves none"),
        (ICaRL(memory=fg.Herding(0)), "its memory keeps none"),
        # The reference groups have exactly the batch's size.
        (
            replace(method(lambda s, o: o.replayed.sum(), GEM), memory=type(GEM.memory)(16)),
            "can't read `replayed`",
        ),
    ],
)
def test_a_part_that_would_be_ignored_or_shared_is_refused_first(tmp_path, mine, cause):
    with pytest.raises(fg.InputError, match=cause):
        tiny_sweep(tmp_path / "out", [mine])
    assert not (tmp_path / "out").exists()


def elsewhere(mine, outputs):
    return mine.strength * mine.penalty(outputs)


def test_helpers_labels_and_frozen_layers_stay_allowed():
    def penalty(self, outputs):
        return outputs.features.square().mean()

    fixed = nn.Linear(64, 3).requires_grad_(False)

    class Base(fg.ER):
        def rare(self, outputs):
            return penalty(self, outputs)

    class Rare(Base):
        def loss(self, outputs):
            return self.rare(outputs) if len(outputs.logits) == 7 else super().loss(outputs)

    class Sibling(Base):
        pass

    for mine in (
        Rare,
        Sibling,
        method(lambda s, o: elsewhere(s, o), settings={"strength": 0.1}, penalty=penalty),
        method(settings={"note": "second try"}, _unfinished=penalty),
        method(
            loss=lambda self, o: getattr(self, self.kind)(o),
            settings={"kind": "first"},
            first=penalty,
            second=penalty,
        ),
    ):
        assert fg.check(mine) is None
    mine = method(lambda s, o: fixed(o.features).mean())
    assert validate(Probes(mine, 8, 6, 64), np.arange(60) % 6)["Mine"]["loss: draws"] == "False"


def test_a_field_named_kind_is_a_setting_like_any_other(tmp_path):
    mine = method(lambda s, o: getattr(o.features, s.kind)().mean(), settings={"kind": "sin"})
    tiny_sweep(tmp_path, [mine], phases=1)
    with pytest.raises(fg.InputError, match="kind_=sin"):
        tiny_sweep(tmp_path, [replace(mine, kind="cos")], phases=1)


def test_state_that_shows_only_after_many_calls_stops_the_run_before_it_is_saved(tmp_path):
    calls = itertools.count()
    warm_up = method(lambda s, o: (next(calls) > 30) * o.features.mean())
    with pytest.raises(fg.InputError, match="keeps state"):
        tiny_sweep(tmp_path, [warm_up], training=replace(TINY, epochs=10))
    assert not [*tmp_path.rglob("*.safetensors")]


def test_a_run_is_the_same_alone_and_after_another_though_it_draws_and_sorts(tmp_path):
    def rows(self, new, kept):
        new[:] = np.roll(new, 1)
        return np.concatenate([new, kept])

    mine = method(lambda s, o: (torch.randn(64) * o.features).mean(), rows=rows)
    both = figures(tiny_sweep(tmp_path / "both", [mine], [0, 1], phases=2))
    alone = figures(tiny_sweep(tmp_path / "alone", [mine], [1], phases=2))
    assert alone.items() <= both.items()
    copied = method(
        lambda s, o: (torch.randn(64) * o.features).mean(),
        rows=lambda s, n, k: rows(s, n.copy(), k),
    )
    assert figures(tiny_sweep(tmp_path / "copied", [copied], [1], phases=2)) == alone


@pytest.mark.parametrize("name", ["er", "gem", "lwf"])
@pytest.mark.parametrize(
    ("freeze", "fixed"),
    [
        (lambda m: m.features.requires_grad_(False).eval(), "backbone."),
        (lambda m: m.features.requires_grad_(False), "backbone."),
        (lambda m: m.eval().features.requires_grad_(False), "backbone."),
        (lambda m: m.features[1].eval(), "backbone.model.features.1.running"),
        (lambda m: m.head[0].requires_grad_(False), "head.0."),
        (lambda m: m.eval(), "nothing"),
    ],
)
def test_what_is_frozen_stays_as_it_was_and_the_rest_trains(tmp_path, name, freeze, fixed):
    def model(classes):
        torch.manual_seed(0)
        built = small(classes)
        freeze(built)
        return built

    tiny_sweep(tmp_path, [name], phases=2, precision="fp32", **with_model(model))
    network = fg.load_run(tmp_path, model=model).network
    start = type(network)(8, fg.ER().head, 6, 0, model).state_dict()
    for key, tensor in network.state_dict().items():
        if key.endswith(("weight", "running_mean", "running_var")):
            assert torch.equal(tensor, start[key]) == key.startswith(fixed), key


class Wrapped(nn.Module):
    def __init__(self, classes, features):
        super().__init__()
        self.body, self.head = small(classes).features, nn.Linear(16, classes)
        self.listed, self._features = [nn.Linear(16, 16)], features

    def features(self, images):
        return self._features(self, images)


def with_lambda(classes):
    model = Wrapped(classes, None)
    model.features = lambda images: model.body(images)
    return model


BODY = small(6).features


@pytest.mark.parametrize(
    ("model", "cause"),
    [
        (lambda c: nn.ModuleDict({"features": BODY, "head": nn.Linear(16, c)}), "returned before"),
        (lambda c: Wrapped(c, lambda m, x: m.listed[0](m.body(x))), "not among its own"),
        (lambda c: Wrapped(c, lambda m, x: m.body(x).detach()), "weight decay would still"),
        (lambda c: Wrapped(c, lambda m, x: m.body(x) * (random.random() < 2)), "global random"),
        (lambda c: small(c).requires_grad_(False), "nothing to train"),
        (with_lambda, "teacher would follow the student"),
    ],
)
def test_a_model_with_a_part_that_would_be_ignored_or_shared_is_refused(tmp_path, model, cause):
    with pytest.raises(fg.InputError, match=cause):
        tiny_sweep(tmp_path / "out", ["lwf"], **with_model(model))
    assert not (tmp_path / "out").exists()


def test_a_frozen_backbone_may_be_shared_and_a_lazy_layer_is_seeded(tmp_path):
    body = copy.deepcopy(BODY).requires_grad_(False).eval()

    def model(classes):
        return nn.ModuleDict({"features": body, "head": nn.LazyLinear(classes)})

    options = with_model(model) | {"precision": "fp32", "phases": 1}
    both = figures(tiny_sweep(tmp_path / "both", ["er"], [0, 1], **options))
    torch.rand(1)
    assert figures(tiny_sweep(tmp_path / "alone", ["er"], [1], **options)).items() <= both.items()


@pytest.mark.parametrize("masked", [True, False])
def test_icarl_pushes_unseen_classes_down_only_without_the_mask(masked):
    outputs = Probes(ICaRL(), 8, 10, 4, masked).outputs(SITUATIONS["a first phase"])
    [gradient] = torch.autograd.grad(ICaRL().loss(outputs), outputs.raw_logits)
    expected = outputs.raw_logits.sigmoid() / 8 * (not masked)
    torch.testing.assert_close(gradient[:, ~outputs.seen], expected[:, ~outputs.seen])


def test_a_scenarios_function_must_give_one_answer():
    with pytest.raises(fg.InputError, match="two answers for phase 1"):
        fg.GCIL(2, 20, lambda phase: np.random.rand(6)).sample(np.arange(60) % 6)


@pytest.mark.skipif(sys.platform != "linux", reason="needs a limit on memory that holds")
def test_a_batch_too_large_for_a_cap_on_memory_is_refused_first(tmp_path):
    """The batch needs over 2 GB, and the cap leaves 1 GiB."""
    used = int(Path("/proc/self/statm").read_text().split()[5]) * resource.getpagesize()
    soft, hard = resource.getrlimit(resource.RLIMIT_DATA)
    resource.setrlimit(resource.RLIMIT_DATA, (used + (1 << 30), hard))
    try:
        with pytest.raises(fg.InputError, match=r"can have [01]\.\d GB. Use a smaller batch"):
            tiny_sweep(tmp_path / "out", ["er"], training=fg.Training(batch_size=65536))
    finally:
        resource.setrlimit(resource.RLIMIT_DATA, (soft, hard))
    assert not (tmp_path / "out").exists()


def test_running_out_of_memory_in_training_names_the_batch(tmp_path, monkeypatch):
    monkeypatch.setattr(TorchStep, "__call__", lambda step: torch.empty(1 << 50))
    with pytest.raises(fg.InputError, match="ran out of memory on cpu, with batches of 16"):
        tiny_sweep(tmp_path, engine="torch")


def test_a_stream_that_runs_short_says_so(tmp_path, capsys):
    tiny_sweep(tmp_path, scenarios=[fg.GCIL(1, 1000, class_count=2)], quiet=False)
    assert "longtail has 100 of the 1,000 asked for" in capsys.readouterr().err


def test_a_strided_convolution_over_one_pixel_never_trains_in_16_bits_on_a_cpu(tmp_path):
    options = {"data": (noise_store(300, 6, 2, 2),) * 2, "phases": 1}
    assert tiny_sweep(tmp_path / "mixed", **options).manifest["runtime"]["precision"] == "fp32"
    with pytest.raises(fg.InputError, match="strided convolution over one pixel"):
        tiny_sweep(tmp_path / "bf16", precision="bf16", **options)
    assert tiny_sweep(tmp_path / "larger", precision="bf16", phases=1).runs[0].finished


@pytest.mark.parametrize(
    ("choose", "cause"),
    [
        (lambda kept, arrival: np.random.choice(arrival.rows, 3), "Draw from arrival.rng"),
        (lambda kept, arrival: np.arange(300), "neither new nor in the memory"),
        (
            lambda kept, arrival: arrival.rows[arrival.features(arrival.rows).sum(1).numpy() > 0],
            "depends on the features",
        ),
    ],
)
def test_a_policy_that_breaks_the_rules_is_stopped(tmp_path, choose, cause):
    @dataclass(frozen=True)
    class Policy(fg.MemoryPolicy):
        def update(self, kept, arrival):
            return choose(kept, arrival)

    with pytest.raises(fg.InputError, match=cause):
        tiny_sweep(tmp_path, [fg.ER(memory=Policy())])
