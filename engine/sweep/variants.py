"""Applies `vary`: one variant of a method or scenario for each combination of its varied settings.

A setting is found by its address, the names of the fields that lead to it from a variant, such as
("method", "mixup", "alpha"). A key of `vary` is the end of an address, such as "mixup.alpha".
"""

import math
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import nullcontext
from dataclasses import dataclass, field, fields, is_dataclass, replace
from functools import reduce
from itertools import product
from numbers import Integral, Real
from typing import Any, ClassVar, Self

from fastgcil.engine.augmentation import Augment
from fastgcil.engine.config import Training
from fastgcil.engine.errors import InputError
from fastgcil.engine.methods import as_method
from fastgcil.engine.methods.base import Method
from fastgcil.engine.run_folder.manifest import CodeVersion, Entry
from fastgcil.engine.scenarios.base import Scenario
from fastgcil.engine.utils.loaded_code import is_users
from fastgcil.engine.utils.user_errors import user_errors

MAX_COMBINATIONS = 10_000
MAX_NAME_BYTES = 200

Label = bool | int | float | str  # How a value is shown in the names of folders and in tables.
Address = tuple[str, ...]


@dataclass(frozen=True, kw_only=True)
class Variant:
    """What the variants of methods and of scenarios have in common.

    Args:
        base: The name of the method or scenario.
        varied: The label of each varied setting's value, by its key in `vary`.
        addresses: The addresses of those settings.
        original: The variant before any setting was changed, or None if this is it.
    """

    ROOTS: ClassVar[tuple[str, ...]]  # The fields with which addresses begin.

    base: str
    varied: dict[str, Label] = field(default_factory=dict)
    addresses: tuple[Address, ...] = ()
    original: Self | None = None

    @property
    def name(self) -> str:
        """The name in the run folder, such as remix@alpha=0.2,quota=5."""
        settings = ",".join(f"{key}={label}" for key, label in sorted(self.varied.items()))
        return f"{self.base}@{settings}" if settings else self.base


@dataclass(frozen=True)
class MethodVariant(Variant):
    """A method and its training settings, at one point of a grid."""

    ROOTS = "method", "training"

    method: Method
    training: Training
    code_version: CodeVersion = field(default_factory=CodeVersion, init=False)  # Set by preflight.


@dataclass(frozen=True)
class ScenarioVariant(Variant):
    """A scenario at one point of a grid. In a repeated experiment, `entry` is the original's."""

    ROOTS = ("scenario",)

    scenario: Scenario
    entry: Entry | None = None


def expand(
    methods: list[MethodVariant], scenarios: list[ScenarioVariant], vary: Mapping[str, Any]
) -> tuple[dict[str, MethodVariant], dict[str, ScenarioVariant]]:
    """Return the variants that `vary` makes of these methods and of these scenarios, by name."""
    values = {key: _as_list(key, given) for key, given in vary.items()}
    if (count := math.prod(map(len, values.values()))) > MAX_COMBINATIONS:
        raise InputError(f"The grid has {count:,} combinations; the limit is {MAX_COMBINATIONS:,}.")
    for key in values:
        _require_one_meaning(key, [*methods, *scenarios])
    by_method = {new.name: new for method in methods for new in _vary(method, values)}
    for variant in by_method.values():
        as_method(variant.method)  # The new values may contradict the method's other settings.
    _require_used_depth([*by_method.values()])
    return by_method, {new.name: new for scenario in scenarios for new in _vary(scenario, values)}


def _require_used_depth(variants: list[MethodVariant]) -> None:
    """Refuse a depth that is varied for another model than "resnet", or that no model reads."""
    others = [variant for variant in variants if variant.training.model != "resnet"]
    is_varied = any(("training", "depth") in variant.addresses for variant in others)
    is_given = any(variant.training.depth != Training.depth for variant in others)
    if is_varied or (is_given and len(others) == len(variants)):
        raise InputError('depth is a setting of the model "resnet" alone. Leave it out.')


def _as_list(key: str, given: Any) -> list[Any]:
    if isinstance(given, str) or not isinstance(given, Iterable) or not (values := list(given)):
        raise InputError(f"The values of {key} must be a list, such as [1, 2], not {given!r}.")
    return values


def _require_one_meaning(key: str, variants: list[Variant]) -> None:
    """Refuse a key that names no setting, or settings of both a method and training, say."""
    roots = {address[0] for variant in variants for address in _find(key, variant)}
    if not roots:
        known = {address[-1] for variant in variants for address in _all_addresses(variant)}
        names = ", ".join(sorted(known | {"quota"}))
        raise InputError(f"Nothing in this sweep has a setting {key!r}. It has: {names}.")
    if len(roots) > 1:
        names = " or ".join(f"{root}.{key}" for root in sorted(roots))
        raise InputError(f"{key} is ambiguous. Write {names}.")


def _all_addresses(variant: Variant) -> list[Address]:
    """Return the address of every field of the variant's dataclasses, except their names."""

    def below(address: Address) -> Iterator[Address]:
        value = reduce(getattr, address, variant)
        if is_dataclass(value) and not isinstance(value, type):
            for inner in fields(value):
                if inner.name != "name":
                    yield (*address, inner.name)
                    yield from below((*address, inner.name))

    return [address for root in variant.ROOTS for address in below((root,))]


def _find(key: str, variant: Variant) -> list[Address]:
    """Return the shortest addresses that end in this key. "quota" finds a memory's size."""
    addresses = _all_addresses(variant)
    ending = tuple(key.split("."))
    matches = [address for address in addresses if address[-len(ending) :] == ending]
    if key == "quota" and not matches:
        matches = [address for address in addresses if address[:-1] == ("method", "memory")]
    return [address for address in matches if len(address) == min(map(len, matches))]


def _vary[AnyVariant: Variant](
    original: AnyVariant, values: dict[str, list[Any]]
) -> Iterator[AnyVariant]:
    """Yield a variant for each combination of the values of those keys that `original` has."""
    addresses: dict[str, Address] = {}
    for key in values:
        matches = _find(key, original)
        if len(matches) > 1:
            raise InputError(f"{key} is ambiguous. Write {' or '.join(map('.'.join, matches))}.")
        for address in matches:
            for other, taken in addresses.items():
                if all(a == b for a, b in zip(address, taken, strict=False)):
                    raise InputError(f"{other} and {key} both vary one setting of {original.base}.")
            addresses[key] = address
    choices = [
        _by_label(key, values[key], reduce(getattr, address, original)).items()
        for key, address in addresses.items()
    ]
    for combination in product(*choices):
        variant = replace(original, varied={}, addresses=(*addresses.values(),), original=original)
        for (key, address), (label, value) in zip(addresses.items(), combination, strict=True):
            variant = replace_at(variant, address, value)
            variant.varied[key] = label
        if len(variant.name.encode()) > MAX_NAME_BYTES:
            raise InputError(
                f"{variant.name} is too long for a folder's name. Vary fewer settings."
            )
        yield variant


def _by_label(key: str, values: list[Any], default: Any) -> dict[Label, Any]:
    """Return a setting's values by their labels. A number takes the type of the default."""
    labelled: dict[Label, Any] = {}
    for value in values:
        may_be_bool = isinstance(default, Augment)
        if (isinstance(default, bool) != isinstance(value, bool) and not may_be_bool) or (
            isinstance(default, Real) and not isinstance(value, Real)
        ):
            raise InputError(f"{key} is {default!r} by default, so it can't be {value!r}.")
        if isinstance(value, Real) and math.isnan(value):
            raise InputError(f"A value of {key} is NaN. Give it a number.")
        label: Label
        if isinstance(value, bool):
            label = value
        elif isinstance(value, Real):
            whole = isinstance(value, Integral) and not isinstance(default, float)
            label = value = int(value) if whole else float(value)  # type: ignore[call-overload]
        else:
            text = value if isinstance(value, str) else getattr(value, "__name__", repr(value))
            if " at 0x" in text:
                raise InputError(
                    f"A value of {key} has no lasting name: {text}. Use a plain function."
                )
            label = re.sub(r"[^\w.+-]+", "-", text).strip("-")
        if repr(labelled.setdefault(label, value)) != repr(value):
            raise InputError(f"Two values of {key} would both be named {label}.")
    return labelled


def replace_at(owner: Any, address: Address, value: Any) -> Any:
    """Return a copy of nested dataclasses that has `value` at this address."""
    if not address:
        return value
    name = address[0]
    inner = replace_at(getattr(owner, name), address[1:], value)
    with user_errors(type(owner).__name__) if is_users(type(owner)) else nullcontext():
        return replace(owner, **{name: inner})
