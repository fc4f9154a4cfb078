"""From the labels of a source, whatever they are, to class ids that all its splits share."""

import unicodedata
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from fastgcil.engine.errors import InputError
from fastgcil.engine.rows import MAX_CLASSES

Label = int | str


def as_label(value: Any, class_names: Sequence[str]) -> Label:
    """An integer or a name. Where the source names its classes, an integer must be one's id."""
    if hasattr(value, "item") and np.prod(value.shape) == 1:
        value = value.item()
    if isinstance(value, bytes):
        value = value.decode(errors="backslashreplace")
    if isinstance(value, str) and value and not class_names:
        return unicodedata.normalize("NFC", value)
    if not (isinstance(value, int) or (isinstance(value, float) and value.is_integer())):
        raise InputError(f"its label {value!r:.60} is not a whole number or a name.")
    if class_names and not 0 <= value < len(class_names):
        raise InputError(f"its label {value} is none of the {len(class_names)} named classes.")
    return int(value)


def natural_order(label: Label) -> tuple[bool, int, str, str]:
    """Numbers by value, then names without regard to case."""
    text = str(label)
    numeric = text.removeprefix("-").isdecimal()
    return not numeric, int(text) if numeric else 0, text.casefold(), text


def class_ids(
    labels: Iterable[Label], class_names: Sequence[str]
) -> tuple[dict[str, int], list[str]]:
    """The id of each label, by its text, and the name of each id."""
    if class_names:
        return {str(number): number for number in range(len(class_names))}, list(class_names)
    names = sorted({str(label) for label in set(labels)}, key=natural_order)
    if len(names) > MAX_CLASSES:
        raise InputError(f"There are {len(names):,} classes, over the limit of {MAX_CLASSES:,}.")
    return {name: number for number, name in enumerate(names)}, names
