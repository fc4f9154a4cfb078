"""Data and methods as JSON values: what a run folder stores, and compares when it is reused."""

from dataclasses import fields, is_dataclass
from functools import partial
from types import FunctionType
from typing import Any

import numpy as np
from torch import Tensor

from fastgcil.engine.data.store import Store
from fastgcil.engine.errors import InputError
from fastgcil.engine.methods import METHODS
from fastgcil.engine.records import FORMAT
from fastgcil.engine.scenario import GCIL
from fastgcil.engine.sweep import user_code
from fastgcil.engine.sweep.variants import Variant
from fastgcil.engine.train.settings import Training

# CIFAR-100 in any row order: each split's images a class, and its sums of red, green and blue.
_CIFAR100 = (
    (500, (6620373279, 6352382090, 5756623363)),
    (100, (1328569193, 1272680636, 1153999502)),
)


def describe(value: Any) -> Any:
    """A method, a policy or a model, field by field, with a digest of any code of the user's."""
    if isinstance(value, type | FunctionType):
        own = user_code.is_users(value)
        return {"kind": value.__name__, "code": user_code.digest(value)} if own else value.__name__
    if isinstance(value, partial):
        return {"kind": "partial", "of": describe([value.func, value.args, value.keywords])}
    if is_dataclass(value) or user_code.is_users(type(value)):
        names = [field.name for field in fields(value)] if is_dataclass(value) else vars(value)
        kind = describe(type(value))
        described = {name: describe(getattr(value, name)) for name in names}
        return described | (kind if isinstance(kind, dict) else {"kind": kind})
    if isinstance(value, tuple | list):
        return [describe(item) for item in value]
    if isinstance(value, dict):
        return {str(key): describe(item) for key, item in value.items()}
    if isinstance(value, np.generic | np.ndarray | Tensor):
        return value.tolist()
    if not isinstance(value, str | int | float | None):
        raise InputError(f"A run folder can't record the setting {value!r}. Use numbers or text.")
    return value


def describe_sweep(
    train: Store,
    test: Store,
    training: Training,
    runtime: dict[str, Any],
    methods: dict[str, Variant],
    scenarios: dict[str, Variant],
    validating: bool,
) -> dict[str, Any]:
    """A folder's manifest, if this sweep is all that it holds."""
    usual, longtail = describe(training), GCIL().describe(train.labels)

    def entry(variant: Variant, settings: dict[str, Any], papers: bool) -> dict[str, Any]:
        return {
            "base": variant.base,
            "varied": variant.varied,
            "addresses": [list(rest) for part, *rest in variant.addresses if part != "training"],
            "settings": settings,
            "as_paper": papers,
        }

    def of_method(variant: Variant) -> dict[str, Any]:
        settings, own = describe(variant.method), describe(variant.training)
        papers = settings == describe(METHODS.get(variant.base)) and variant.training == Training()
        changed = {key: value for key, value in own.items() if value != usual[key]}
        return entry(variant, settings | ({"training": changed} if changed else {}), papers)

    def of_scenario(variant: Variant) -> dict[str, Any]:
        settings = variant.scenario.describe(train.labels)
        return entry(variant, settings, settings == longtail)

    return {
        "format": FORMAT,
        "data": {
            "name": test.title if validating else train.title,
            "fingerprint": f"{train.fingerprint}-{test.fingerprint}",
            "synthetic": train.about.synthetic or test.about.synthetic,
            "as_paper": is_cifar100(train, test),
            "class_names": list(train.class_names),
            "test_counts": np.bincount(test.labels, minlength=train.classes).tolist(),
        },
        "training": {key: value for key, value in usual.items() if key != "kind"},
        "runtime": runtime,
        "methods": {name: of_method(variant) for name, variant in methods.items()},
        "scenarios": {name: of_scenario(variant) for name, variant in scenarios.items()},
        "planned": [],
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
