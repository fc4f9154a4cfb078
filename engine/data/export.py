"""Writes stores as WebDataset tars with DALI's index. A phase is one more index of a tar."""

import tarfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from fastgcil.engine.data import sidecar
from fastgcil.engine.data.prepare import building
from fastgcil.engine.data.store import Store
from fastgcil.engine.rows import Rows

BLOCK = tarfile.BLOCKSIZE
LABEL = np.dtype("<i8")


def export(
    stores: dict[str, Store], out: Path, phases: Sequence[Rows], overwrite: bool
) -> list[str]:
    """Write each split, and an index of the training tar for each phase. Returns their names."""
    indexes = {f"train-phase-{number:02}.idx": rows for number, rows in enumerate(phases, 1)}
    names = [
        *indexes,
        *(f"{s}.{end}" for end in ("idx", "tar.json", "tar") for s in ("test", "train")),
    ]
    earlier = [path.name for path in out.glob("train-phase-*.idx") if path.name not in indexes]
    with building(out, (*earlier, *names), overwrite) as scratch:
        for split, store in stores.items():
            lines = _write_tar(scratch / f"{split}.tar", store)
            _write_index(scratch / f"{split}.idx", lines)
            if split == "train":
                for name, rows in indexes.items():
                    _write_index(scratch / name, [lines[row] for row in rows])
    return sorted(name for name in names if (out / name).exists())


def _write_tar(path: Path, store: Store) -> list[str]:
    """A sample is raw HWC bytes (`.bin`) and an int64 (`.cls`). Returns its line of the index."""
    summarizer, labels = sidecar.Summarizer(), store.labels.astype(LABEL)
    lines: list[str] = []
    with path.open("wb") as file:
        for images in store.chunks():
            summarizer.add(images)
            for image in images:
                row, parts = len(lines), []
                for ending, content in (("bin", image.tobytes()), ("cls", labels[row].tobytes())):
                    member = tarfile.TarInfo(f"{row:08}.{ending}")
                    member.size = len(content)
                    file.write(member.tobuf(tarfile.USTAR_FORMAT))
                    parts.append(f"{ending} {file.tell()} {member.size} {member.name}")
                    file.write(content + bytes(-len(content) % BLOCK))
                lines.append(" ".join(parts))
        file.write(bytes(2 * BLOCK))
    sidecar.write(
        path, path, store.about, summarizer.finish(store.labels, store.shape), store.shape
    )
    return lines


def _write_index(path: Path, lines: list[str]) -> None:
    path.write_text("\n".join([f"v1.2 {len(lines)}", *lines, ""]), encoding="ascii", newline="")
