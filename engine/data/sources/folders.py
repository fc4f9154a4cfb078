"""Class folders: `split/class/image`, with any further depth below the class."""

import unicodedata
from collections.abc import Iterator
from pathlib import Path

from fastgcil.engine.data.labels import natural_order
from fastgcil.engine.data.sources import Files, Options, Sample, Source, Split, only_file
from fastgcil.engine.data.sources.detect import class_folders, images_below
from fastgcil.engine.errors import InputError


def read(files: Files, options: Options) -> Source:
    spellings: dict[str, str] = {}  # `Cat` in one split and `cat` in the other are one class.
    splits = {}
    for split, paths in files.items():
        root = only_file(paths, split)
        classes: dict[str, list[str]] = {}
        known = set(spellings.values())
        for folder in class_folders(root):
            if images := list(images_below(folder)):
                # macOS stores accents decomposed.
                name = unicodedata.normalize("NFC", folder.name)
                name = spellings.setdefault(name.casefold(), name)
                if name in classes:
                    raise InputError(f"{root} has two spellings of the class {name!r}. Merge them.")
                classes[name] = sorted(images, key=str.casefold)
        if len(known) > 1 and len(classes) == 1 and known.isdisjoint(classes):
            raise InputError(
                f"{root} is not sorted by class: all its images are in {next(iter(classes))!r}, "
                "which is no class of the training split."
            )
        splits[split] = Split(sum(map(len, classes.values())), _samples(classes))
    return Source(splits)


def _samples(classes: dict[str, list[str]]) -> Iterator[Sample]:
    for name in sorted(classes, key=natural_order):
        for file in classes[name]:
            yield Sample(file, Path(file), name)
