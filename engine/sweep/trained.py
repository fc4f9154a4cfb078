"""`load_run`: a run's network and exemplars, out of its folder."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from fastgcil.engine import records
from fastgcil.engine.errors import InputError
from fastgcil.engine.files import PathLike
from fastgcil.engine.methods.base import Method
from fastgcil.engine.models.heads import CosineHead, Head, LinearHead
from fastgcil.engine.models.network import Network
from fastgcil.engine.records import CHECKPOINT, RunRecord
from fastgcil.engine.rows import Rows
from fastgcil.engine.sweep.folder import read_checkpoint
from fastgcil.engine.train.run import EXEMPLARS
from fastgcil.engine.train.settings import Model

_HEADS: dict[str, type[Head]] = {head.__name__: head for head in (LinearHead, CosineHead)}


@dataclass(frozen=True)
class Trained:
    """A run after its last finished phase."""

    network: Network  # On the CPU, in eval mode. It gives a logit for every class.
    exemplars: Rows  # Of the training store.
    seen: Tensor  # For each class.
    record: RunRecord


def load_run(
    folder: PathLike,
    method: str | Method | None = None,
    scenario: str | None = None,
    seed: int | None = None,
    *,
    model: Model | None = None,
) -> Trained:
    """Name as much as tells the run from the folder's others.

    A folder holds no code, so a model of your own must be given again, and so must a method with a
    head of its own.
    """
    root = Path(folder).expanduser()
    manifest, name = records.read_manifest(root), getattr(method, "name", method)
    saved = {
        (*path.parts[-4:-2], int(path.parent.name[5:])): path
        for path in sorted(root.glob(f"runs/*/*/seed-*/{CHECKPOINT}"))
        if path.parent.name[5:].isdecimal() and path.parts[-3] in manifest["methods"]
    }
    wanted = scenario, name, seed
    found = [key for key in saved if all(w in (None, k) for w, k in zip(wanted, key, strict=True))]
    if len(found) != 1:
        listed = "; ".join(f"{m} on {s}, seed {n}" for s, m, n in (found or [*saved])[:12])
        raise InputError(
            f"{len(found)} checkpoints in {root} fit. Name one by method, scenario and seed"
            + (f", such as: {listed}." if listed else ".")
        )
    record, tensors = read_checkpoint(saved[found[0]])
    settings = manifest["methods"][record.method]["settings"]
    training = manifest["training"] | settings.get("training", {})
    if model is None and not isinstance(training["model"], str):
        raise InputError(
            f"{record.label} has the model {training['model']['kind']}. Pass it as model=."
        )
    head = method.head if isinstance(method, Method) else _HEADS.get(str(settings["head"]))
    if head is None:
        raise InputError(
            f"{record.label} has a head of its own. Pass the method in its name's place."
        )
    classes = len(manifest["data"]["class_names"])
    network = Network(training["depth"], head, classes, record.seed, model or training["model"])
    weights = {key: x for key, x in tensors.items() if key.startswith(("backbone.", "head."))}
    try:
        network.load_state_dict(weights)
    except RuntimeError as error:
        raise InputError(
            f"The weights of {record.label} don't fit this model: {error!s:.300}"
        ) from error
    seen = np.sum([phase.class_counts for phase in record.phases], 0) > 0
    return Trained(network.eval(), tensors[EXEMPLARS].numpy(), torch.from_numpy(seen), record)
