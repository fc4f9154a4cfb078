"""A folder tells edited code from unchanged code."""

import importlib
import json
import shutil
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import fastgcil as fg
from fastgcil.engine.cli import values
from fastgcil.engine.sweep import code_identity
from fastgcil.engine.sweep.user_code import load_file
from fastgcil.engine.sweep.variants import MethodVariant
from tests.helpers import ROOT, TINY, TINY_ANY_MODEL, figures, noise_store, python, tiny_sweep

OLD = ROOT / "tests/data/format-2-own"
# Every part hands its work to a package, so that only behaviour can show an edit there.
MINE = """
from dataclasses import dataclass
import fastgcil as fg

@dataclass(frozen=True)
class Policy(fg.MemoryPolicy):
    def update(self, kept, arrival):
        from lab_code import parts
        return parts.keep(kept, arrival)

@dataclass(frozen=True)
class Mine(fg.Method):
    name: str = "mine"
    memory: fg.MemoryPolicy = Policy()
    weight: float = 1.0
    teacher: bool = True

    def loss(self, outputs):
        import lab_code.parts
        if self.weight > 100:
            return outputs.logits.sum()
        return super().loss(outputs) + self.weight * lab_code.parts.extra(outputs)

    def predict(self, logits, features, exemplars):
        from lab_code.parts import scores
        return scores(logits, features)

    def rows(self, new, kept):
        from lab_code.parts import rows
        return rows(new, kept)

def model(classes):
    from lab_code.parts import Net
    return Net(classes)
"""
PARTS = """
import dataclasses, functools, os, time
import numpy as np, torch
from torch import nn

STARTED, CALLS = (time.time(), os.getpid()), []

@dataclasses.dataclass
class Config:
    old: float = 0.25

@functools.cache
def replayed_weight():
    return 0.75

def extra(o):
    CALLS.append(STARTED)
    drift = ((o.raw_logits - o.teacher_logits) * o.old).square().mean()
    first = ~o.old.any() * o.features.abs().mean()
    norms = (o.features.square().sum(1) + 1e-8).sqrt().clamp(max=500)
    return Config().old * drift + first + replayed_weight() * (norms * o.replayed).mean()

def scores(logits, features):
    return logits + features[:, :1]

def rows(new, kept):
    return np.concatenate([new, kept])

def keep(kept, arrival):
    order = arrival.features(arrival.rows).norm(dim=1).argsort(descending=True)
    return [*kept, *arrival.rows[order[:9].numpy()]]

class Net(nn.Module):
    def __init__(self, classes):
        super().__init__()
        self.conv, self.norm = nn.Conv2d(3, 4, 3, 3), nn.BatchNorm2d(4, momentum=0.2)
        self.drop, self.head = nn.Dropout(0.1), nn.Linear(16, classes)

    def features(self, x):
        return self.drop(self.norm(self.conv(x)).relu()).flatten(1)
"""


@pytest.fixture
def command(tmp_path, monkeypatch):
    """Write the user's files with an edit, and import them as a new process would."""
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "lab_code").mkdir()

    def forget():
        for name in [name for name in sys.modules if name.startswith("lab_")]:
            del sys.modules[name]
        importlib.invalidate_caches()

    def load(old="", new=""):
        assert old in MINE + PARTS
        (tmp_path / "lab_mine.py").write_text(MINE.replace(old, new))
        (tmp_path / "lab_code/parts.py").write_text(PARTS.replace(old, new))
        forget()
        return importlib.import_module("lab_mine")

    yield load
    forget()


def sweep(out, module, methods=None, **options):
    training = replace(TINY_ANY_MODEL, epochs=1, learning_rate=0.01, model=module.model)
    methods = methods or [module.Mine]
    return tiny_sweep(out / "out", methods, phases=2, training=training, **options)


@pytest.mark.parametrize(
    ("old", "new", "part"),
    [
        ("0.25", "0.26", "Mine"),
        ("0.75", "0.7", "Mine"),
        ("* o.old)", "* o.seen)", "Mine"),
        ("* o.old)", "* ~o.arriving * o.seen)", "Mine"),
        ("~o.old.any()", "o.seen.any()", "Mine"),
        ("* o.replayed", "* ~o.replayed", "Mine"),
        ("o.features.abs()", "o.features.detach().abs()", "Mine"),
        ("1e-8", "1e-9", "Mine"),
        ("max=500", "max=600", "Mine"),
        ("logits.sum()", "logits.mean()", "Mine"),
        ("logits + features", "logits * features", "Mine"),
        ("[new, kept]", "[new, kept, kept]", "Mine"),
        ("[:9]", "[:10]", "Policy"),
        ("descending=True", "descending=False", "Policy"),
        ("relu()", "tanh()", "the model"),
        ("Dropout(0.1)", "Dropout(0.3)", "the model"),
        ("momentum=0.2", "momentum=0.3", "the model"),
        ("(3, 4, 3, 3)", "(3, 4, 3, 3).requires_grad_(False)", "the model"),
    ],
)
def test_an_edit_is_refused_wherever_it_lies(tmp_path, command, old, new, part):
    sweep(tmp_path, command())
    with pytest.raises(fg.InputError, match=f"The code of {part}"):
        sweep(tmp_path, command(old, new), seeds=[0, 1])


def test_an_edit_is_refused_at_another_point_of_a_grid_and_a_models_for_other_methods(
    tmp_path, command
):
    sweep(tmp_path, command(), vary={"weight": [2]})
    sweep(tmp_path, command(), vary={"weight": [3]})
    with pytest.raises(fg.InputError, match="The code of Mine"):
        sweep(tmp_path, command("0.25", "0.5"), vary={"weight": [4]})
    with pytest.raises(fg.InputError, match="The code of the model"):
        sweep(tmp_path, command("relu()", "tanh()"), ["cn"])
    assert len(sweep(tmp_path, command("0.25", "0.5"), ["cn"]).runs) == 3


@pytest.mark.parametrize("edit", [("0.25", "0.5"), ("logits.sum()", "logits.mean()")])
def test_the_loaded_code_counts_and_not_its_file(tmp_path, command, edit):
    loaded = command()
    importlib.import_module("lab_code.parts")
    for path in (tmp_path / "lab_mine.py", tmp_path / "lab_code/parts.py"):
        path.write_text(path.read_text().replace(*edit))
    sweep(tmp_path, loaded)
    assert len(sweep(tmp_path, command(), seeds=[0, 1]).runs) == 2
    with pytest.raises(fg.InputError, match="The code of Mine"):
        sweep(tmp_path, command(*edit))


def test_unchanged_code_resumes_in_another_process_on_other_instructions(
    tmp_path, command, monkeypatch
):
    before = figures(sweep(tmp_path, command()))
    command("outputs):\n", 'outputs):  # A comment.\n\n        """A docstring."""\n')
    other_cpu = {"ATEN_CPU_CAPABILITY": "default", "ONEDNN_MAX_CPU_ISA": "SSE41"}
    for name, value in (other_cpu | {"OMP_NUM_THREADS": "2", "PYTHONHASHSEED": "7"}).items():
        monkeypatch.setenv(name, value)
    script = (
        "import lab_mine, pathlib, tests.engine.sweep.test_code_identity as t; "
        "import fastgcil.engine.report.build as b; b.draw_figures = id; "
        "t.sweep(pathlib.Path(), lab_mine, seeds=[0, 1])"
    )
    python("-c", script, cwd=tmp_path)
    after = figures(fg.report(tmp_path / "out"))
    assert len(after) == 2 and before.items() <= after.items()


def test_another_python_compares_behaviour_and_from_then_on_its_own_bytecode(
    tmp_path, command, monkeypatch
):
    first = sweep(tmp_path, command()).manifest["methods"]["mine"]["identity"]["code"]
    digest = code_identity.digest
    monkeypatch.setattr(code_identity, "BYTECODE", "bytecode of Python 4.0.0")
    monkeypatch.setattr(code_identity, "digest", lambda code: digest(code)[::-1])
    with pytest.raises(fg.InputError, match="The code of Mine"):
        sweep(tmp_path, command("0.25", "0.5"))
    results = sweep(tmp_path, command(), seeds=[0, 1])
    assert [run.finished for run in results.runs] == [True, True]
    assert results.manifest["methods"]["mine"]["identity"]["code"] == first
    with pytest.raises(fg.InputError, match="The code of Mine"):
        sweep(tmp_path, command("logits.sum()", "logits.mean()"))


def test_a_worker_refuses_a_module_that_was_edited_after_the_start(command):
    train = noise_store()
    variant = MethodVariant(command().Mine(), TINY, base="mine")
    checker = code_identity.CodeChecker(train.shape, train.classes, train.labels)
    variant.code_version.update(checker.code_version(variant))
    code_identity.require_same_code_here([variant], train)
    command("0.25", "0.5")
    with pytest.raises(fg.InputError, match="since this sweep was started"):
        code_identity.require_same_code_here([variant], train)


TERMS = [
    lambda o: o.logits.softmax(1)[:, 0].mean(),
    lambda o: (o.features.mean(1) * o.replayed).mean(),
    lambda o: (o.features.square().mean(1) * ~o.replayed).mean(),
    lambda o: (o.teacher_logits * o.raw_logits * o.old).tanh().mean(),
    lambda o: (o.stored_logits * o.raw_logits).tanh().mean(),
    lambda o: (o.raw_logits.sigmoid() * (o.old & o.arriving)).mean(),
    lambda o: (o.raw_logits.sigmoid() * ~o.seen).mean(),
    lambda o: ~o.old.any() * o.raw_logits.cos().mean(),
]
WEIGHTS = st.lists(st.sampled_from([0.0, 0.1, 0.11, 1.0]), min_size=8, max_size=8)


@given(WEIGHTS, st.integers(0, 7), st.sampled_from([0.0, 0.1, 1.0]), st.integers(0, 2))
def test_two_losses_have_one_identity_exactly_if_they_are_equal(weights, term, value, replay):
    def measured(weights):
        hidden = torch.tensor(weights)  # Neither the bytecode nor the constants show a tensor.

        class Sum(fg.ER):
            def loss(self, outputs):
                return super().loss(outputs) + hidden @ torch.stack([t(outputs) for t in TERMS])

        method = Sum(replay=replay, teacher=True, stores_logits=True)
        variant = MethodVariant(method, TINY, base="er")
        entry = code_identity.CodeChecker((8, 8), 10, np.arange(10)).code_version(variant)
        return code_identity.behaviours_of(json.loads(json.dumps(entry)))

    edited = [*weights[:term], value, *weights[term + 1 :]]
    assert (code_identity.first_changed(measured(weights), measured(edited)) is None) == (
        weights == edited
    )


def test_a_class_of_the_users_is_not_taken_for_the_built_in_of_its_name(tmp_path):
    class ER(fg.ER):
        def loss(self, outputs):
            return 2 * super().loss(outputs)

    for out, order in (("a", ["er", ER]), ("b", [ER, "er"])):
        tiny_sweep(tmp_path / out, order[:1], phases=1)
        with pytest.raises(fg.InputError, match="The code of ER"):
            tiny_sweep(tmp_path / out, order[1:], phases=1)


@pytest.fixture
def own():
    return load_file(OLD / "own.py")


def test_a_folder_of_format_2_resumes_and_takes_its_identity(tmp_path, own):
    folder = shutil.copytree(OLD / "mixed", tmp_path / "folder")
    key = "longtail", "pulled", 0
    [stopped] = figures(fg.report(folder))[key]
    results = own.sweep(folder, [own.Pulled])
    assert figures(results)[key][0] == stopped
    whole = figures(own.sweep(tmp_path / "whole", [own.Pulled]))
    assert figures(results)[key][1][2] == pytest.approx(whole[key][1][2], rel=1e-4)
    entry = results.manifest["methods"]["pulled"]
    assert '"code"' not in json.dumps([entry["settings"], results.manifest["training"]])

    edited = tmp_path / "edited.py"
    edited.write_text((OLD / "own.py").read_text().replace("square", "abs"))
    with pytest.raises(fg.InputError, match="The code of Pulled"):
        own.sweep(folder, values.methods([str(edited)]))
    results = own.sweep(folder, ["icarl"], seeds=[1], vary={"masked": [True]})
    assert [run.finished for run in results.runs] == [True] * 4


def test_a_folder_of_format_2_says_what_this_release_computes_differently(tmp_path, own):
    mixed, frozen = (shutil.copytree(OLD / name, tmp_path / name) for name in ("mixed", "frozen"))
    with pytest.raises(fg.InputError, match="release has changed what icarl computes"):
        own.sweep(mixed, ["icarl"], vary={"masked": [False]})
    for method in ("er", "remix"):
        with pytest.raises(fg.InputError, match="frozen layers in eval mode"):
            own.sweep(frozen, [method], own.frozen)


def test_icarl_of_format_2_predicts_as_reported_once_it_has_the_data(own):
    [(images, labels)] = fg.Loader(fg.load(own.DATA)[1], device="cpu").eval()

    def load(**options):
        return fg.load_run(OLD / "mixed", "icarl@masked=True", model=own.small, **options)

    trained = load(data=own.DATA)
    right = labels[trained.predict(images) == labels]
    assert right.bincount(minlength=4).tolist() == trained.record.phases[-1].correct
    with pytest.raises(fg.InputError, match="as data="):
        load().predict(images)
    with pytest.raises(fg.InputError, match="on other data"):
        load(data=own.DATA[::-1]).predict(images)
