"""A group's step against float64 autograd and against the PyTorch engine."""

import copy
import os
from dataclasses import dataclass, replace

import pytest
import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode

from fastgcil.engine.methods.er import ER
from fastgcil.engine.methods.er_ace import ERACE
from fastgcil.engine.methods.er_reservoir import ERReservoir
from fastgcil.engine.methods.gem import GEM
from fastgcil.engine.train import evaluate, references
from fastgcil.engine.train.executors import CpuExecutor
from tests.conftest import INTERPRETED
from tests.fused import ReLUs, assert_as_good, error, poison, relu_masks
from tests.references import PlainNetwork
from tests.steps import TRAINING_METHODS

slow = pytest.mark.skipif(
    INTERPRETED and not os.environ.get("FASTGCIL_SLOW"), reason="set FASTGCIL_SLOW=1 on a CPU"
)


def plain_step(state, step, depth, half, masks=None):
    """Take a step of plain PyTorch from this state, and return its results and its ReLUs' masks."""
    network = PlainNetwork(depth, 7, step.method.name == "cn")
    network.load_state_dict(dict(zip(network.state_dict(), state.values(), strict=True)))
    network.to(dtype := torch.float32 if half else torch.float64)
    training, seen = step.optimizer.training, step.seen.cpu()
    optimizer = torch.optim.SGD(
        network.parameters(), training.learning_rate, 0.9, weight_decay=training.weight_decay
    )
    with ReLUs(masks) as relus, torch.autocast("cpu", torch.float16, half):
        features = network.body(step.images.cpu().to(dtype))
    logits = network.classify(features.to(dtype))
    (256 * F.cross_entropy(logits[:, seen], step.targets.cpu().to(dtype)[:, seen])).backward()
    gradients = [parameter.grad.div_(256) for parameter in network.parameters()]
    optimizer.step()
    return made(state, logits.detach(), gradients, network), relus.masks


def made(before, logits, gradients, network):
    """Return a step's results. Weights and statistics count by their change."""
    after = zip(before.items(), network.state_dict().values(), strict=True)
    changes = {name: new.cpu().double() - old for (name, old), new in after}
    return {"logits": logits} | {f"gradient {i}": g for i, g in enumerate(gradients)} | changes


def pooled(tensors):
    """Join the BatchNorms' vectors by kind.

    Among hundreds of short vectors, one would have twice PyTorch's error by luck.
    """
    kinds = {}
    for name, x in tensors.items():
        kind = name if x.numel() > 64 else name.split()[0].split(".")[-1]
        kinds.setdefault(kind, []).append(x.flatten().cpu().double())
    return {kind: torch.cat(parts) for kind, parts in kinds.items()}


@pytest.mark.parametrize(
    ("depth", "side", "batch_size"),
    [
        (8, 32, 4),
        pytest.param(8, 32, 128, marks=slow),
        pytest.param(32, 32, 8, marks=slow),
        *(pytest.param(depth, 32, 4, marks=slow) for depth in (20, 56, 110)),
    ],
)
def test_a_step_of_two_runs_matches_float64_autograd(make_rig, depth, side, batch_size):
    rig = make_rig(depth=depth, side=side, batch_size=batch_size)
    other = replace(rig.training, batch_size=batch_size - 1, learning_rate=0.03, weight_decay=0.01)
    steps = rig.start(0, "remix"), rig.start(1, "cn", seed=1, phase=1, training=other)
    states = [{n: x.cpu().clone() for n, x in step.network.state_dict().items()} for step in steps]
    poison(rig.group.shared.main_pass)
    rig.group()
    for step, state in zip(steps, states, strict=True):
        count = len(step.images)
        buffers = rig.group.shared.buffers
        logits = buffers.scratch["logits"][step.slot, :count]
        gradients = step.optimizer.views(step.optimizer.gradient)
        ours = made(state, logits, gradients, step.network)
        exact, _ = plain_step(state, step, depth, False, relu_masks(buffers, step.slot, count))
        stock, masks = plain_step(state, step, depth, True)
        theirs, _ = plain_step(state, step, depth, False, masks)
        if depth > 32:
            ours, exact, stock, theirs = map(pooled, (ours, exact, stock, theirs))
        for name, x in exact.items():
            errors = error(ours[name], x.double()), error(stock[name], theirs[name].double())
            assert_as_good(name, *errors, x.numel())


def smoothed(outputs):
    """Return a loss that also reads the features, and the head's parameters themselves."""
    head = sum(parameter.sin().sum() for parameter in outputs.phase.head.parameters())
    cross_entropy = F.cross_entropy(outputs.logits, outputs.targets)
    return cross_entropy / 2 + outputs.features.square().mean() + head / 10


@dataclass(frozen=True)
class Smoothed(ER):
    name: str = "smoothed"

    def loss(self, outputs):
        assert outputs.targets.dtype == torch.int64
        return smoothed(outputs)


@dataclass(frozen=True)
class SmoothedGEM(GEM):
    name: str = "smoothed-gem"

    def loss(self, outputs):
        return smoothed(outputs)


@dataclass(frozen=True)
class TaughtApart(ERACE):
    name: str = "taught-apart"
    teacher: bool = True

    def loss(self, outputs):
        return F.mse_loss(outputs.features, outputs.teacher_features)


# These three take the step of `er` or of `remix`, on other rows.
SAME_STEP = "finetune", "full", "mixup"
EVERY_METHOD = [
    *(method for name, method in TRAINING_METHODS.items() if name not in SAME_STEP),
    Smoothed(),
    SmoothedGEM(),
    TaughtApart(),
    ERReservoir("mixed-apart", mixup=TRAINING_METHODS["mixup"].mixup, separate_passes=True),
]


@pytest.mark.parametrize("first", range(0, len(EVERY_METHOD), 8))
def test_every_method_follows_pytorch(make_rig, monkeypatch, first):
    from fastgcil.engine.fused.gpu import references as fused_references

    monkeypatch.setitem(references.GROUPS_PER_PASS, "cuda", 1)
    methods = EVERY_METHOD[first : first + 8]
    rig, pairs = make_rig(slots=len(methods), spare=16), []
    for slot, method in enumerate(methods):
        # Seven reference groups of several sizes need two passes. Phase 4 lacks an old class.
        options = {"seed": slot, "phase": {"gem": 8, "smoothed-gem": 3}.get(method.name, 4)}
        options["training"] = replace(rig.training, epochs=3)
        fused = rig.start(slot, method, **options)
        pairs.append((fused, rig.step(CpuExecutor(), method, **options, precision="fp32")))
        for step in pairs[-1]:
            step.loss_buffers.stored.copy_(torch.arange(7.0))
            for tensor in step.phase.state.values():
                tensor += 1e-4

    # PyTorch follows the fused step's ReLU masks, so that rounding across zero can't hide a fault.
    masks = [[] for _ in methods]

    def keep_masks(buffers):
        for index, count in enumerate(buffers.batch_sizes.tolist()):
            if count:
                masks[int(buffers.run_of_batch[index])].append(relu_masks(buffers, index, count))

    def run_and_keep_masks(launches, run_all=fused_references.run_all):
        run_all(launches)
        keep_masks(rig.group.shared.reference_pass(0).buffers)

    monkeypatch.setattr(fused_references, "run_all", run_and_keep_masks)
    rig.group()
    for training_pass in rig.group.shared.step_passes.values():
        keep_masks(training_pass.buffers)
    for fused, plain in pairs:
        relus = slice(None if fused.method.head.rectified_features else -1)
        with ModuleReLUs([mask for batch in masks[fused.slot] for mask in batch[relus]]):
            plain()
        name = fused.method.name
        assert fused.loss_sum.item() == pytest.approx(plain.loss_sum.item(), rel=0.003), name
        # The head's two gradients are a small part of the whole, so they are also compared alone.
        gradients = [
            [optimizer.gradient, *optimizer.views(optimizer.gradient)[-2:]]
            for optimizer in (fused.optimizer, plain.optimizer)
        ]
        for ours, theirs in zip(*gradients, strict=True):
            assert error(ours, theirs.cpu().double()) < 0.01, name
        states = ([*step.network.buffers(), step.loss_buffers.stored] for step in (fused, plain))
        torch.testing.assert_close(*states, atol=0.005, rtol=0.005)


class ModuleReLUs(TorchFunctionMode):
    """Makes the ResNet's ReLUs follow these masks in turn. A teacher's are left as they are."""

    def __init__(self, masks):
        super().__init__()
        self._masks = iter(masks)

    def __torch_function__(self, function, types, arguments=(), keywords=None):
        if function is torch.Tensor.relu_ and arguments[0].requires_grad:
            return arguments[0] * next(self._masks).to(arguments[0].device)
        return function(*arguments, **keywords or {})


def own_state(group, slot):
    """Return a slot's rows of the tensors that have one for each slot."""
    others = ("stored logits", "batch sizes")
    return {
        name: x[slot].clone() for name, x in group.state().items() if not name.startswith(others)
    }


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # NumPy sees the overflow.
def test_slots_are_independent_to_the_bit_and_an_idle_one_changes_nothing(make_rig):
    alone = make_rig(slots=1, side=4, batch_size=4, spare=4)
    full = make_rig(slots=3, side=4, batch_size=6, spare=6)
    # One run has two steps left, one overflows once, and one starts late.
    brief = replace(alone.training, epochs=2, optimizer="adamw", learning_rate=0.001)
    short = [rig.start(slot, "er-ace", 5, 1, brief) for rig, slot in ((alone, 0), (full, 2))]
    assert short[0].size.steps == 2
    overflowing = full.start(0, "er-ace", training=replace(full.training, epochs=4))
    overflowing.optimizer.scale.fill_(2.0**40)
    weights, unused = overflowing.optimizer.weights.clone(), own_state(full.group, 1)
    full.group()
    assert torch.equal(overflowing.optimizer.weights, weights)
    assert not overflowing.optimizer.momentum.any()
    assert full.group.shared.runs.skipped.tolist() == [1, 0, 0]
    assert full.group.shared.runs.scale.tolist() == [2.0**39, 0, 256]
    torch.testing.assert_close(own_state(full.group, 1), unused, atol=0, rtol=0)

    overflowing.optimizer.scale.fill_(256)
    full.start(1, "cn")
    for rig in (full, full, alone, alone):
        rig.group()
    assert full.group.shared.runs.cursor.flatten().tolist() == [3, 2, -1]
    assert full.group.shared.runs.skipped.tolist() == [1, 0, 0]
    torch.testing.assert_close(own_state(full.group, 2), own_state(alone.group, 0), atol=0, rtol=0)


def test_each_runs_optimizer_follows_pytorchs_and_the_scale_adapts(make_rig, monkeypatch):
    """Only the last two launches run, on random gradients. The second step overflows."""
    monkeypatch.setattr("fastgcil.engine.train.optimizer.GROW_AFTER", 2)
    rig = make_rig(slots=4, side=4)
    base = replace(rig.training, epochs=2, batch_size=5, weight_decay=0.1, lr_schedule="cosine")
    base = replace(base, learning_rate=0.1)
    trainings = [
        replace(base, momentum=0.7),
        replace(base, optimizer="adamw"),
        replace(base, optimizer="adamw", momentum=0, backbone_learning_rate=0.02),
        replace(base, backbone_learning_rate=0.3),
    ]
    steps = [rig.start(slot, "er", training=each) for slot, each in enumerate(trainings)]
    shared, rates = rig.group.shared, steps[0].rates[:6].tolist()
    assert len(set(rates)) > 1
    split = [shared.stacked.shape.starts[-1]]
    parts = [step.optimizer.weights.cpu().double().tensor_split(split) for step in steps]
    gradients, scales = torch.randn(6, *shared.runs.gradient.shape) / 100, []
    for number, gradient in enumerate(gradients):
        shared.runs.gradient.copy_(gradient)
        shared.overflow.fill_(number == 1)
        for launch in rig.group.launches[-2:]:
            launch()
        scales.append(shared.runs.scale[0].item())
    assert scales == [256, 128, 128, 256, 256, 512]
    assert torch.equal(shared.stacked.weights_fp16, shared.stacked.weights.half())

    for step, training, weights in zip(steps, trainings, parts, strict=True):
        groups, ours = [{"params": [part]} for part in weights], step.optimizer.weights.cpu()
        optimizer = torch.optim.SGD(groups, momentum=training.momentum, weight_decay=0.1)
        if training.optimizer == "adamw":
            betas = float(training.momentum), 0.999
            optimizer = torch.optim.AdamW(groups, betas=betas, weight_decay=0.1)
        factors = (training.backbone_learning_rate or 0.1) / 0.1, 1
        for number in (0, 2, 3, 4, 5):
            gradient = gradients[number, step.slot, : len(ours)].double().tensor_split(split)
            for group, part, factor in zip(groups, gradient, factors, strict=True):
                group["params"][0].grad, group["lr"] = part, rates[number] * factor
            optimizer.step()
        torch.testing.assert_close(ours, torch.cat(weights).float(), atol=1e-6, rtol=1e-6)


def test_an_adjusted_gradient_that_overflows_skips_the_step(make_rig):
    rig = make_rig(slots=1, side=4)
    step = rig.start(0, "ewc")
    step.phase.state["anchor"][-1] = torch.inf
    weights = step.optimizer.weights.clone()
    rig.group()
    assert step.optimizer.skipped == 1
    assert torch.equal(step.optimizer.weights, weights)


def test_features_in_eval_mode_match_the_module_and_disturb_nothing(make_rig, monkeypatch):
    monkeypatch.setitem(evaluate.PIXELS_PER_BATCH, "cpu", 5 * 64)
    rig, rows = make_rig(depth=14), torch.arange(7).numpy()
    for slot, method in enumerate(["er", "cn"]):
        step = rig.step(rig.executors[slot], method, seed=slot)
        before, backbone = own_state(rig.group, slot), copy.deepcopy(step.network.backbone).cpu()
        ours = evaluate.features(step, step.device_store, rows)
        pixels = (
            rig.store.read(rows).double() * step.device_store.affine[0].cpu()
            + step.device_store.affine[1].cpu()
        )
        images = pixels.permute(0, 3, 1, 2)
        with torch.no_grad(), torch.autocast("cpu", torch.float16):
            stock = backbone.eval()(images.float())
        exact = backbone.double()(images).detach()
        assert_as_good(method, error(ours, exact), error(stock, exact), exact.numel())
        torch.testing.assert_close(own_state(rig.group, slot), before, atol=0, rtol=0)


def test_a_step_of_five_runs_of_resnet_32_has_at_most_100_launches(make_rig):
    assert len(make_rig(slots=5, depth=32, side=4).group.launches) + 5 <= 100
