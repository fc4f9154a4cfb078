"""The run folder, which is a sweep's only state."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor
from xxhash import xxh3_128

from fastgcil.engine import records
from fastgcil.engine.errors import InputError
from fastgcil.engine.files import PARTIAL, replacing, write_json
from fastgcil.engine.records import CHECKPOINT, MANIFEST, RECORD, RunRecord
from fastgcil.engine.report.build import OUTPUTS
from fastgcil.engine.stream import Stream
from fastgcil.engine.sweep.describe import differences


class RunFolder:
    """Get one from `RunFolder.locked`."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self.manifest = records.read_manifest(root) if (root / MANIFEST).exists() else None

    @classmethod
    @contextmanager
    def locked(cls, root: Path) -> Iterator["RunFolder"]:
        """The system drops the lock when its process ends, however that happens."""
        if root.exists() and not root.is_dir():
            raise InputError(f"{root} is a file. Choose a folder for --out.")
        if not (root / MANIFEST).exists():
            for name in ("runs", "streams", *OUTPUTS):
                if (root / name).exists():
                    raise InputError(
                        f"{root} is not a run folder, and a sweep would overwrite its {name}. "
                        "Choose another --out."
                    )
        root.mkdir(parents=True, exist_ok=True)
        try:
            held = FileLock(root / ".lock").acquire(timeout=0)
        except Timeout as error:
            raise InputError(
                f"{root} is in use by another process. Wait for it, or choose another --out."
            ) from error
        with held:
            for left_by_a_kill in root.glob(f"runs/*/*/*/.*{PARTIAL}"):
                left_by_a_kill.unlink()
            yield cls(root)

    def admit(self, wanted: dict[str, Any]) -> None:
        """Add a sweep's methods and scenarios, if nothing in it contradicts what is here."""
        stored = self.manifest or wanted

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
                f"row order of {new['name']} differ from it. Choose another --out."
            )
        for section in ("training", "runtime"):
            require_same("a sweep", stored[section], wanted[section])
        for section in ("methods", "scenarios"):
            for name, entry in wanted[section].items():
                known = stored[section].setdefault(name, entry)
                require_same(f"a sweep of {name}", known["settings"], entry["settings"])
        self.manifest = stored
        write_json(self.root / MANIFEST, stored, indent=1)

    def stream(self, scenario: str, seed: int, sampled: Stream) -> Stream:
        """The stream that runs here have used, which another NumPy might not draw again."""
        path = self.root / "streams" / f"{scenario}-seed-{seed}.json"
        if path.exists():
            return Stream.load(path, sampled.labels)
        sampled.save(path)
        return sampled

    def resume(self, fresh: RunRecord) -> RunRecord:
        """The run's record as far as it can be carried on."""
        folder = fresh.folder(self.root)
        if (folder / RECORD).exists():
            record = records.read_record(folder / RECORD)
            if record.finished or record.failure:
                return record
        if not (folder / CHECKPOINT).exists():
            return fresh
        # The checkpoint is written first, so after a kill it may be a phase ahead of the record.
        record, _ = _read_checkpoint(folder / CHECKPOINT)
        self.save(record, None)
        return record

    def restore(self, record: RunRecord) -> dict[str, Tensor]:
        return _read_checkpoint(record.folder(self.root) / CHECKPOINT)[1]

    def save(self, record: RunRecord, tensors: dict[str, Tensor] | None) -> None:
        folder, document = record.folder(self.root), record.to_document()
        if tensors is not None:
            metadata = {"record": json.dumps(document), "xxh3_128": _digest(tensors)}
            with replacing(folder / CHECKPOINT) as scratch:
                scratch.write_bytes(save(tensors, metadata))
        write_json(folder / RECORD, document)


def _digest(tensors: dict[str, Tensor]) -> str:
    digest = xxh3_128()
    for name in sorted(tensors):
        digest.update(tensors[name].numpy().tobytes())
    return digest.hexdigest()


def _read_checkpoint(path: Path) -> tuple[RunRecord, dict[str, Tensor]]:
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
