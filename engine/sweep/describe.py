"""Data and methods as JSON values: what a run folder stores, and compares when it is reused."""

from dataclasses import fields, is_dataclass
from typing import Any

import numpy as np

from fastgcil.engine.data.store import Store

# CIFAR-100 in any row order: each split's images a class, and its sums of red, green and blue.
_CIFAR100 = (
    (500, (6620373279, 6352382090, 5756623363)),
    (100, (1328569193, 1272680636, 1153999502)),
)


def describe(value: Any) -> Any:
    """A frozen dataclass, such as a method, field by field."""
    if isinstance(value, type):
        return value.__name__
    if is_dataclass(value):
        described = {field.name: describe(getattr(value, field.name)) for field in fields(value)}
        return {"kind": type(value).__name__} | described
    if isinstance(value, tuple | list):
        return [describe(item) for item in value]
    return value.item() if isinstance(value, np.generic) else value


def describe_data(train: Store, test: Store) -> dict[str, Any]:
    return {
        "name": train.title,
        "fingerprint": f"{train.fingerprint}-{test.fingerprint}",
        "synthetic": train.about.synthetic or test.about.synthetic,
        "as_paper": is_cifar100(train, test),
        "class_names": list(train.class_names),
        "test_counts": np.bincount(test.labels, minlength=train.classes).tolist(),
    }


def is_cifar100(train: Store, test: Store) -> bool:
    return all(
        store.shape == (32, 32)
        and np.bincount(store.labels).tolist() == [each] * 100
        and tuple(round(mean * 255 * 1024 * len(store)) for mean in store.mean) == sums
        for store, (each, sums) in zip((train, test), _CIFAR100, strict=True)
    )


def differences(stored: dict[str, Any], wanted: dict[str, Any]) -> tuple[str, str] | None:
    """The settings in which two descriptions differ, as each has them."""
    keys = [key for key in stored | wanted if stored.get(key) != wanted.get(key)]
    old, new = (", ".join(f"{key}={side.get(key)}" for key in keys) for side in (stored, wanted))
    return (old, new) if keys else None
