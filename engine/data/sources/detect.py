"""Tells from file names alone what kind of source a path is, and which files belong to it."""

import os
import re
from collections.abc import Iterator
from pathlib import Path

from fastgcil.engine.data.fields import split_of
from fastgcil.engine.data.sources import Files, by_split
from fastgcil.engine.errors import InputError
from fastgcil.engine.files import is_stray

# HEIC and JPEG XL are here to be refused by name, rather than skipped in silence.
IMAGE_SUFFIXES: tuple[str, ...] = (".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".bmp")
IMAGE_SUFFIXES += (
    ".gif",
    ".tif",
    ".tiff",
    ".ppm",
    ".pgm",
    ".jp2",
    ".avif",
    ".heic",
    ".heif",
    ".jxl",
)
ARCHIVE_SUFFIXES = (".tar.gz", ".tgz", ".tar", ".zip")
CIFAR_FILE = re.compile(
    r"(train|test|data_batch_\d+|test_batch)(\.bin)?|meta|batches\.meta(\.txt)?|fine_label_names\.txt"
)
_KINDS = {".beton": "betons", ".parquet": "parquet", ".npz": "npz", ".tar": "webdataset"}


def detect(path: Path) -> tuple[str, Files]:
    """The name of the module that reads `path`, and the files that it will read."""
    if not path.exists():
        raise InputError(f"{path} doesn't exist. Give a path, cifar100, cifar10 or synthetic.")
    near = [path] if path.is_file() else list(_walk(path, depth=2))
    found = _cifar(path, near) or _containers(path, near) or _image_splits(path)
    if not found:
        raise InputError(
            f"{path} holds no data that fastgcil knows: CIFAR files or their archive, folders of "
            "images named by class, Parquet, .npz, .beton or an exported WebDataset. Unpack any "
            "other archive first."
        )
    kind, files = found
    if not {"train", "all"} & set(files):
        raise InputError(f"{path} has a test split and no training split.")
    return kind, files


def tar_of(path: Path) -> Path:
    """The tar that an exported index points into. Any other file stands for itself."""
    if path.suffix.casefold() != ".idx":
        return path
    return path.with_name(re.sub(r"-phase-\d+$", "", path.stem) + ".tar")


def _entries(folder: Path) -> list[os.DirEntry[str]]:
    try:
        with os.scandir(folder) as entries:
            return sorted((e for e in entries if not is_stray(e.name)), key=lambda e: e.name)
    except OSError as error:
        raise InputError(f"{folder} can't be listed: {error.strerror}.") from error


def _walk(folder: Path, depth: int) -> Iterator[Path]:
    """Files down to this many folders below, leaving out images, of which there may be millions."""
    for entry in _entries(folder):
        if entry.name.casefold().endswith(IMAGE_SUFFIXES):
            continue
        if not entry.is_dir():
            yield Path(entry.path)
        elif depth:
            yield from _walk(Path(entry.path), depth - 1)


def _kind(file: Path) -> str | None:
    kind = _KINDS.get(file.suffix.casefold())
    exported = kind != "webdataset" or file.with_name(file.name + ".json").exists()
    return kind if exported and file.stem.casefold() != "metadata" else None


def _cifar(path: Path, near: list[Path]) -> tuple[str, Files] | None:
    unpacked = [file for file in near if CIFAR_FILE.fullmatch(file.name.casefold())]
    training = [f for f in unpacked if f.name.casefold().startswith(("train", "data_batch"))]
    copies = sorted({file.parent for file in training}) or [
        file
        for file in near
        if file.name.casefold().endswith(ARCHIVE_SUFFIXES)
        and not _kind(file)
        and (file == path or "cifar" in file.name.casefold())
    ]
    if len(copies) > 1:
        raise InputError(f"{path} holds both {copies[0]} and {copies[1]}. Name one of them.")
    if not copies:
        return None
    return "cifar", {"all": [file for file in unpacked if file.parent == copies[0]] or copies}


def _containers(path: Path, near: list[Path]) -> tuple[str, Files] | None:
    if path.is_file():
        kind = _kind(tar_of(path))
        return (kind, {"train": [path]}) if kind else None
    # The shallowest win: a store prepared inside its source's folder doesn't replace the source.
    containers = [file for file in near if _kind(file)]
    level = min((len(file.parts) for file in containers), default=0)
    containers = [file for file in containers if len(file.parts) == level]
    named = [(split_of(str(file.relative_to(path)))[0], file) for file in containers]
    files = by_split(named) or {"train": containers}
    kinds = {_kind(file) for group in files.values() for file in group}
    at_top = level == len(path.parts) + 1 and any(split for split, _ in named)
    if not kinds or (not at_top and _image_splits(path)):
        return None
    if len(kinds) > 1:
        raise InputError(f"{path} holds data of several kinds: {', '.join(map(str, containers))}.")
    return str(kinds.pop()), files


def _image_splits(path: Path) -> tuple[str, Files] | None:
    if path.is_file():
        return None
    filled = _filled(path)
    # Split folders differ by the split's word alone: `train` and `val`, `seg_train` and `seg_test`.
    families: dict[str, list[tuple[str | None, Path]]] = {}
    for folder in filled:
        split, rest = split_of(folder.name)
        if split and _filled(folder):
            families.setdefault(rest, []).append((split, _unwrapped(folder)))
    for rest, family in sorted(families.items()):
        if not rest or len(by_split(family)) == 2:
            return "folders", by_split(family)
    if len(filled) == 1 and _filled(filled[0]):  # Unpacking an archive often adds a level.
        return _image_splits(filled[0])
    if filled and all(split_of(folder.name)[0] for folder in filled):
        raise InputError(f"The images in {filled[0]} are not sorted into a folder for each class.")
    return ("folders", {"train": [path]}) if filled else None


def _filled(folder: Path) -> list[Path]:
    return [child for child in class_folders(folder) if next(images_below(child), None)]


def _unwrapped(split: Path) -> Path:
    """`train/train/CLASS` is what unpacking `train.zip` gives."""
    inner = _filled(split)
    return inner[0] if [folder.name for folder in inner] == [split.name] else split


def class_folders(split: Path) -> list[Path]:
    return [Path(entry.path) for entry in _entries(split) if entry.is_dir()]


def images_below(folder: Path | str, above: frozenset[str] = frozenset()) -> Iterator[str]:
    """Image files at any depth, in order. A link back to a folder above is passed over."""
    real = os.path.realpath(folder)
    if real in above:
        return
    for entry in _entries(Path(folder)):
        if entry.is_dir():
            yield from images_below(entry.path, above | {real})
        elif entry.name.casefold().endswith(IMAGE_SUFFIXES):
            yield entry.path


def members(kind: str, files: Files) -> Iterator[str]:
    """Every file whose content the source depends on."""
    for paths in files.values():
        for path in paths:
            if kind == "folders":
                for folder in class_folders(path):
                    yield from images_below(folder)
            else:
                main = tar_of(path)
                group = (main, main.with_name(main.name + ".json"), path.with_suffix(".idx"))
                yield from (str(file) for file in group if file.exists())
