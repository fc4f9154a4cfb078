"""The formats that `prepare` converts. Each has a module here, whose `read` returns a `Source`."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from fastgcil.engine.data.blobs import MAX_SIDE
from fastgcil.engine.data.limits import require_size
from fastgcil.engine.errors import InputError, require_amount, require_choice, require_whole

SPLITS = ("train", "test")
ENCODINGS = ("original", "raw", "jpeg")
MAX_ROWS = 100_000_000


class Sample(NamedTuple):
    """An image in any form that `images.to_rgb` takes, and its label: an integer or a name."""

    origin: str  # An error message names the sample by this.
    image: Any
    label: Any


class Split(NamedTuple):
    """The number of samples in a split, and an iterator that reads them as they are needed."""

    rows: int
    samples: Iterator[Sample]


@dataclass(frozen=True)
class Source:
    """A data set that is open for conversion.

    Args:
        splits: "train", and "test" if there is one.
        class_names: The names, if the source lists them. Its labels are then indices into them.
        synthetic: Whether the images were generated.
        skipped: A line for each kind of thing that was left out.
    """

    splits: dict[str, Split]
    class_names: tuple[str, ...] = ()
    synthetic: bool = False
    skipped: tuple[str, ...] = ()


@dataclass(frozen=True)
class Options:
    """The options for reading a source, which `fastgcil.load` describes."""

    size: int | None = None
    holdout: float = 0.0
    image_field: str | None = None
    label_field: str | None = None
    # Cache keys are hashes of the repr, so it must not change when an option is added.
    layout: str | None = field(default=None, repr=False)
    bit_depth: int | None = field(default=None, repr=False)
    max_side: int | None = field(default=None, repr=False)
    encoding: str | None = field(default=None, repr=False)

    def __post_init__(self) -> None:
        if self.size is not None:
            require_size(self.size)
            self.refuse("images that --size scales", "max_side")
        if self.max_side is not None:
            require_whole("max_side", self.max_side, 1, MAX_SIDE)
        if self.encoding is not None:
            require_choice("encoding", self.encoding, ENCODINGS)
        if self.bit_depth is not None:
            require_whole("bit_depth", self.bit_depth, 8, 16)
        if self.layout is not None and str(self.layout).split("/").count("class") != 1:
            raise InputError(
                "layout names each level of folders, one of them as class, such as "
                f"split/any/class. It can't be {self.layout!r}."
            )
        require_amount("holdout", self.holdout)
        if self.holdout >= 1:
            raise InputError(f"holdout is a share of the images, below 1, not {self.holdout}.")

    def refuse(self, source: object, *names: str) -> None:
        """Refuse these options if they are set, because they would do nothing for this source."""
        for name in names:
            if getattr(self, name) is not None:
                raise InputError(f"--{name.replace('_', '-')} has no meaning for {source}.")


# A source's files are keyed by split, or by "all" if their splits are known only after reading.
Files = dict[str, list[Path]]
# Image files are keyed by split and then by class.
Classes = dict[str, dict[str, list[str]]]
# Image files that a table lists are keyed by split, and each has its class name.
Listing = dict[str, list[tuple[str, str]]]
# Image files that Parquet files point to are keyed by Parquet file and then by row.
Links = dict[Path, dict[int, str]]


def by_split[T](items: Iterable[tuple[str | None, T]]) -> dict[str, list[T]]:
    """Group items as "train" and "test". Validation items stand in for absent test items."""
    groups: dict[str | None, list[T]] = {}
    for split, item in items:
        groups.setdefault(split, []).append(item)
    chosen = {"train": groups.get("train"), "test": groups.get("test") or groups.get("val")}
    return {split: members for split, members in chosen.items() if members}


def only_file(paths: list[Path], split: str) -> Path:
    """Return the one path of a split, and refuse several."""
    if len(paths) > 1:
        raise InputError(f"Both {paths[0]} and {paths[1]} look like the {split} split.")
    return paths[0]


def common_names(namings: Iterable[tuple[object, tuple[str, ...]]]) -> tuple[str, ...]:
    """Return the class names on which these (origin, names) agree. Empty names are ignored."""
    origins = {names: origin for origin, names in namings if names}
    if len(origins) > 1:
        raise InputError(
            f"{' and '.join(map(str, origins.values()))} name their classes differently."
        )
    return next(iter(origins), ())
