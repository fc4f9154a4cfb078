"""`prepare`: any source as a folder of stores, which appears whole or not at all."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from typing import Any

from filelock import FileLock

from fastgcil.engine.data.sources import Files, Options, Source
from fastgcil.engine.data.sources.detect import detect
from fastgcil.engine.errors import InputError
from fastgcil.engine.files import PARTIAL, PathLike

# In the order of their arrival in a folder: once `train.beton` is there, all are.
STORE_FILES = ("test.beton.json", "train.beton.json", "test.beton", "train.beton")
NAMED = ("cifar100", "cifar10", "synthetic")


def prepare(
    source: Any,
    out: PathLike,
    *,
    size: int | None = None,
    holdout: float = 0.0,
    image_field: str | None = None,
    label_field: str | None = None,
    overwrite: bool = False,
) -> Path:
    """Convert a source to `train.beton`, and `test.beton` if it has a test split, under `out`.

    `source` is a name or a path, a torch Dataset or a pair of them. `size` scales each image's
    central square. `holdout` makes a test split of that share of each class. The two field names
    are needed only where a file leaves the choice open.
    """
    from fastgcil.engine.data.catalog import load
    from fastgcil.engine.data.convert import convert
    from fastgcil.engine.data.sources import betons

    out, options = Path(out).expanduser(), Options(size, holdout, image_field, label_field)
    with building(out, STORE_FILES, overwrite) as scratch:
        if isinstance(source, str) and source in NAMED:
            name, opened = source, betons.of_stores(*load(source))
        elif isinstance(source, str | os.PathLike):
            path = Path(source).expanduser()
            name, opened = name_of(path), read(*detect(path), options)
        else:
            from fastgcil.engine.data.sources import datasets

            name, opened = datasets.read(source, options)
        convert(opened, name, scratch, options)
    return out


def read(kind: str, files: Files, options: Options) -> Source:
    source: Source = import_module(f"{__package__}.sources.{kind}").read(files, options)
    return source


def name_of(path: Path) -> str:
    path = path.resolve()
    return path.name if path.is_dir() else path.name.split(".")[0]


@contextmanager
def building(out: Path, names: tuple[str, ...], overwrite: bool) -> Iterator[Path]:
    """Yield a scratch folder. Its files of these names move into `out` once the block ends well."""

    def require_free() -> None:
        for name in reversed(names):
            if (out / name).exists() and not overwrite:
                raise InputError(f"{out / name} exists. Give --overwrite to replace it.")

    if out.exists() and not out.is_dir():
        raise InputError(f"{out} is a file, and the output is a folder.")
    require_free()
    made = not out.exists()
    out.mkdir(parents=True, exist_ok=True)
    scratch = out / PARTIAL
    try:
        with FileLock(out / ".lock"):
            require_free()
            shutil.rmtree(scratch, ignore_errors=True)  # What a killed process left.
            scratch.mkdir()
            try:
                yield scratch
                for name in reversed(names):
                    (out / name).unlink(missing_ok=True)
                for name in names:
                    if (scratch / name).exists():
                        (scratch / name).replace(out / name)
            finally:
                shutil.rmtree(scratch)
    finally:
        if made and {file.name for file in out.iterdir()} <= {".lock"}:
            shutil.rmtree(out)
