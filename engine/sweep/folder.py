"""The run folder, which is a sweep's only state."""

import copy
import json
import operator
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor
from xxhash import xxh3_128

from fastgcil.engine import records
from fastgcil.engine.claims import LOCK, is_claimed
from fastgcil.engine.errors import InputError
from fastgcil.engine.files import PARTIAL, replacing, write_json
from fastgcil.engine.records import CHECKPOINT, MANIFEST, RECORD, RunRecord
from fastgcil.engine.report.build import OUTPUTS, report
from fastgcil.engine.report.results import Results
from fastgcil.engine.rows import Labels
from fastgcil.engine.stream import Stream
from fastgcil.engine.sweep.describe import differences


class RunFolder:
    """Several processes may work in one. A run is its claimant's, and the rest is under a lock."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self.manifest = records.read_manifest(root) if (root / MANIFEST).exists() else None

    @classmethod
    @contextmanager
    def locked(cls, root: Path) -> Iterator["RunFolder"]:
        """For changing the manifest, the streams or the report."""
        if root.exists() and not root.is_dir():
            raise InputError(f"{root} is a file. Choose a folder for --out.")
        found = [name for name in ("runs", "streams", "slurm", *OUTPUTS) if (root / name).exists()]
        if found and not (root / MANIFEST).exists():
            raise InputError(
                f"{root} is not a run folder, and a sweep would overwrite its {found[0]}. "
                "Choose another --out."
            )
        root.mkdir(parents=True, exist_ok=True)
        with FileLock(root / LOCK):
            yield cls(root)

    def admit(self, wanted: dict[str, Any], phases: dict[str, int], seeds: list[int]) -> None:
        """Add a sweep, if nothing in it contradicts a run that is here."""
        stored = self.manifest or copy.deepcopy(wanted)

        def require_same(what: str, old: dict[str, Any], new: dict[str, Any]) -> None:
            if found := differences(old, new):
                raise InputError(
                    f"{self.root} holds {what} with {found[0]}, and this one has {found[1]}. "
                    "Choose another --out."
                )

        old, new = stored["data"], wanted["data"]
        if old["fingerprint"] != new["fingerprint"]:
            raise InputError(
                f"{self.root} holds a sweep on other data ({old['name']}): the images, labels or "
                f"row order of {new['name']} differ from it, or its validation split. Choose "
                "another --out."
            )
        if stored["training"] != wanted["training"] and not self._has_runs("*"):
            stored |= {"training": wanted["training"], "methods": {}, "planned": []}
        models = [dict(_code(each["training"])) for each in (stored, wanted)]
        if models[0].keys() == models[1].keys() and models[0] != models[1]:
            raise InputError(
                f"The model's code has changed since the runs in {self.root}. Choose another --out."
            )
        for section in ("training", "runtime"):
            require_same("a sweep", stored[section], wanted[section])
        self._require_same_code(stored["methods"], wanted["methods"])
        # A table shows the varied settings alone, so a grid's points must agree in the others.
        for section in ("scenarios", "methods"):
            bases = {entry["base"]: entry for entry in wanted[section].values()}
            for name, known in stored[section].items():
                entry = bases.get(known["base"])
                if entry and entry["varied"] != known["varied"]:
                    ours, theirs = (_common(each, known, entry) for each in (known, entry))
                    if ours != theirs and (section == "scenarios" or self._has_runs(name)):
                        require_same(f"a sweep of {name}", ours, theirs)
        for name, entry in wanted["scenarios"].items():
            known = stored["scenarios"].setdefault(name, entry)
            require_same(f"a sweep of {name}", known["settings"], entry["settings"])
        for name, entry in wanted["methods"].items():
            known, settings = stored["methods"].get(name, entry), entry["settings"]
            if known["settings"] != settings and self._has_runs(name):
                settings = _without_code(settings) if known.get("code_unknown") else settings
                require_same(f"a sweep of {name}", known["settings"], settings)
            stored["methods"][name] = entry
        grid = {"scenarios": phases, "methods": list(wanted["methods"]), "seeds": seeds}
        stored["planned"] += [grid] * (grid not in stored["planned"])
        self.manifest = stored
        write_json(self.root / MANIFEST, stored, indent=1)

    def _require_same_code(self, stored: dict[str, Any], wanted: dict[str, Any]) -> None:
        """Across a method's whole grid, or a table would put an edit down to a setting."""
        now = {
            (entry["base"], kind): code
            for entry in wanted.values()
            for kind, code in _code(entry["settings"])
        }
        for name, entry in stored.items():
            for kind, code in _code(entry["settings"]):
                if now.get((entry["base"], kind), code) != code and self._has_runs(name):
                    raise InputError(
                        f"The code of {kind}, or a value that it uses, has changed since the runs "
                        f"of {name} in {self.root}. Give the method another name, choose another "
                        f"--out, or delete {self.root}/runs/*/{name}."
                    )

    def require_unchanged(self, wanted: dict[str, Any], method: str) -> None:
        """A method that has no run yet may be defined anew while a worker waits in a queue."""
        stored = records.read_manifest(self.root)
        entries = (each["methods"].get(method, {}).get("settings") for each in (stored, wanted))
        if stored["training"] != wanted["training"] or operator.ne(*entries):
            raise InputError(f"A later sweep has changed what {method} means in {self.root}.")

    def _has_runs(self, method: str) -> bool:
        return any(
            (folder / RECORD).exists() or (folder / CHECKPOINT).exists() or is_claimed(folder)
            for folder in self.root.glob(f"runs/*/{method}/seed-*")
        )

    def keep_stream(self, scenario: str, seed: int, sampled: Stream) -> None:
        """Unless runs here have used one, which another NumPy might not draw again."""
        if not stream_path(self.root, scenario, seed).exists():
            sampled.save(stream_path(self.root, scenario, seed))

    def stream(self, scenario: str, seed: int, labels: Labels) -> Stream:
        return Stream.load(stream_path(self.root, scenario, seed), labels)

    def report(self) -> Results:
        """Under the lock, so that the last to write is the last that read."""
        with self.locked(self.root):
            return report(self.root)

    def resume(self, fresh: RunRecord) -> RunRecord:
        """The run's record as far as it can be carried on. The caller has claimed it."""
        folder = fresh.folder(self.root)
        for left_by_a_kill in folder.glob(f".*{PARTIAL}"):
            left_by_a_kill.unlink()
        if (folder / RECORD).exists():
            record = records.read_record(folder / RECORD)
            if record.finished or record.failure:
                return record
        if not (folder / CHECKPOINT).exists():
            return fresh
        # The checkpoint is written first, so after a kill it may be a phase ahead of the record.
        record, _ = read_checkpoint(folder / CHECKPOINT)
        self.save(record, None)
        return record

    def restore(self, record: RunRecord) -> dict[str, Tensor]:
        return read_checkpoint(record.folder(self.root) / CHECKPOINT)[1]

    def save(self, record: RunRecord, tensors: dict[str, Tensor] | None) -> None:
        folder, document = record.folder(self.root), record.to_document()
        if tensors is not None:
            metadata = {"record": json.dumps(document), "xxh3_128": _digest(tensors)}
            with replacing(folder / CHECKPOINT) as scratch:
                scratch.write_bytes(save(tensors, metadata))
        write_json(folder / RECORD, document)


def stream_path(root: Path, scenario: str, seed: int) -> Path:
    return root / "streams" / f"{scenario}-seed-{seed}.json"


def _common(entry: dict[str, Any], *both: dict[str, Any]) -> dict[str, Any]:
    """Its settings, less code and less those that either of `both` varies."""
    settings: dict[str, Any] = _without_code(entry["settings"])
    for *outer, last in [
        ["training"],
        *(address for each in both for address in each["addresses"]),
    ]:
        part = settings
        for key in outer:
            part = part.get(key) or {}
        part.pop(last, None)
    return settings


def _code(settings: Any) -> Iterator[tuple[str, str]]:
    """The name and digest of each class or function of the user's."""
    if isinstance(settings, dict) and {"kind", "code"} <= {*settings}:
        yield settings["kind"], settings["code"]
    if isinstance(settings, dict | list):
        for part in settings.values() if isinstance(settings, dict) else settings:
            yield from _code(part)


def _without_code(settings: Any) -> Any:
    """As format 1 had them."""
    if not isinstance(settings, dict):
        return settings
    plain = {key: _without_code(value) for key, value in settings.items() if key != "code"}
    if isinstance(plain.get("head"), dict):
        plain["head"] = plain["head"]["kind"]
    return plain


def _digest(tensors: dict[str, Tensor]) -> str:
    digest = xxh3_128()
    for name in sorted(tensors):
        digest.update(tensors[name].numpy().tobytes())
    return digest.hexdigest()


def read_checkpoint(path: Path) -> tuple[RunRecord, dict[str, Tensor]]:
    try:
        with safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
            # Copies, because the file is replaced while the run still holds its exemplars.
            tensors = {name: file.get_tensor(name).clone() for name in list(file.keys())}
        if _digest(tensors) != metadata["xxh3_128"]:
            raise ValueError("its checksum doesn't match")
        return RunRecord.from_document(json.loads(metadata["record"]), path), tensors
    except (SafetensorError, KeyError, ValueError) as error:
        raise InputError(f"{path} is damaged ({error}). Delete it to redo that run.") from error
