"""What a run leaves behind, and where it lies in a run folder. Nothing here imports torch."""

import re
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from fastgcil.engine.errors import InputError
from fastgcil.engine.files import read_json, read_versioned

FORMAT = 2
MANIFEST = "sweep.json"
RECORD = "record.json"
CHECKPOINT = "checkpoint.safetensors"


@dataclass(frozen=True)
class PhaseRecord:
    class_counts: list[int]  # The phase's new images, by class.
    correct: list[int]  # Test images got right, by class.
    accuracy: float  # In percent, over the test images of the classes seen.
    loss: float  # The mean over the phase's steps.
    exemplars: int  # Kept after the phase.
    trained_images: int  # Pushed through the network, reference passes included.
    skipped_steps: int  # For an overflow in fp16.
    setup_seconds: float  # Planning; in a process's first phase also compiling and capturing.
    train_seconds: float
    evaluate_seconds: float  # Herding included.


@dataclass
class RunRecord:
    scenario: str
    method: str
    seed: int
    planned_phases: int
    compiled: bool = False
    failure: str | None = None
    # The device, precision and versions of each process that worked on the run.
    environments: list[dict[str, Any]] = field(default_factory=list)
    phases: list[PhaseRecord] = field(default_factory=list)

    @property
    def finished(self) -> bool:
        return len(self.phases) == self.planned_phases

    @property
    def label(self) -> str:
        return f"{self.method} on {self.scenario}, seed {self.seed}"

    def folder(self, root: Path) -> Path:
        return root / "runs" / self.scenario / self.method / f"seed-{self.seed}"

    def to_document(self) -> dict[str, Any]:
        # `asdict` would copy every list of every phase.
        return vars(self) | {"phases": [vars(phase) for phase in self.phases]}

    @classmethod
    def from_document(cls, document: dict[str, Any], origin: Path) -> "RunRecord":
        try:
            phases = [PhaseRecord(**phase) for phase in document["phases"]]
            record = replace(cls(**document), phases=phases)
        except (KeyError, TypeError) as error:
            raise InputError(f"{origin} is damaged: {error}") from error
        for name in (record.scenario, record.method):
            base, _, settings = str(name).partition("@")
            require_name(f"{origin}: the name", base)
            if not re.fullmatch(r"[\w.+=,-]*", settings):
                raise InputError(f"{origin} is damaged: {name!r} is no name.")
        return record


def require_name(what: str, name: object) -> None:
    """Names of methods and scenarios become names of files."""
    if not isinstance(name, str) or not re.fullmatch(r"[^\W_][\w.+-]{0,63}", name):
        raise InputError(
            f"{what} {name!r} must be up to 64 letters, digits and . _ + -, starting with a "
            "letter or digit."
        )


def read_manifest(root: Path) -> dict[str, Any]:
    if not (root / MANIFEST).is_file():
        raise InputError(f"{root} is not a run folder: it has no {MANIFEST}.")
    sections = "data", "training", "runtime", "methods", "scenarios"
    manifest = read_versioned(root / MANIFEST, FORMAT, *sections)
    return _from_format_1(manifest) if manifest["format"] == 1 else manifest


def _from_format_1(manifest: dict[str, Any]) -> dict[str, Any]:
    """It had no grids, and none of these settings. Records and checkpoints are the same."""
    manifest["training"] |= {"model": "resnet", "rate_drops": True, "masked": True}
    for entry in manifest["methods"].values():
        entry["settings"] |= {"replay": 0, "stores_logits": False, "teacher": False}
    for section in ("methods", "scenarios"):
        for name, entry in manifest[section].items():
            entry |= {"base": name, "varied": {}, "addresses": [], "code_unknown": True}
    return manifest | {"format": FORMAT, "planned": []}


def read_record(path: Path) -> RunRecord:
    return RunRecord.from_document(read_json(path, "phases"), path)
