"""Decides whether a sweep may join the runs that a folder already holds.

`stored` is what the folder's manifest says, and `wanted` what the new sweep asks for. Their entries
for one method or scenario are `old` and `new`.
"""

import copy
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from fastgcil.engine.errors import InputError
from fastgcil.engine.methods.settings import KIND_FIELD
from fastgcil.engine.run_folder.manifest import (
    Entry,
    Manifest,
    MethodEntry,
    Settings,
    training_of,
    without_code,
)
from fastgcil.engine.run_folder.paths import CHECKPOINT, RECORD, RUNS, find_run_paths
from fastgcil.engine.sweep.code_identity import HOLDS_EVAL_MODE, MODEL, behaviours_of, first_changed
from fastgcil.engine.utils.locks import is_locked


def merge(root: Path, stored: Manifest | None, wanted: Manifest) -> Manifest:
    """Return the folder's manifest with the wanted sweep added, or refuse the sweep."""
    stored = stored or copy.deepcopy(wanted)
    if stored["data"]["fingerprint"] != wanted["data"]["fingerprint"]:
        raise InputError(
            f"{root} holds a sweep on other data ({stored['data']['name']}): the images, labels or "
            f"row order of {wanted['data']['name']} differ from it, or its validation split. "
            "Choose another --out."
        )
    # Format 2 mistook CIFAR-100 with shuffled labels for the paper's data.
    stored["data"]["as_paper"] = wanted["data"]["as_paper"]

    stored["training"] = without_code(stored["training"])
    if all(training_of(wanted, name)["model"] != "resnet" for name in wanted["methods"]):
        # These models ignore the depth. The stored one stays, since each run's identity has it.
        wanted["training"]["depth"] = stored["training"]["depth"]
    if stored["training"] != wanted["training"] and not _has_runs(root, "*"):
        stored |= {"training": wanted["training"], "methods": {}, "planned": []}
    _require_same(root, "a sweep", stored["training"], wanted["training"])
    _require_same(root, "a sweep", stored["runtime"], wanted["runtime"])
    _require_same_code(root, stored["methods"], wanted["methods"])

    # A table shows only the varied settings, so the points of a grid must agree in the others.
    for name, *settings in _grid_conflicts(stored["scenarios"], wanted["scenarios"]):
        _require_same(root, f"a sweep of {name}", *settings)
    for name, *settings in _grid_conflicts(stored["methods"], wanted["methods"]):
        if _has_runs(root, name):
            _require_same(root, f"a sweep of {name}", *settings)

    for name, scenario in wanted["scenarios"].items():
        known = stored["scenarios"].setdefault(name, scenario)
        _require_same(root, f"a sweep of {name}", known["settings"], scenario["settings"])
    for name, new in wanted["methods"].items():
        if (old := stored["methods"].get(name)) and _has_runs(root, name):
            _require_same(root, f"a sweep of {name}", *_comparable_settings(old, new))
            _keep_identity(old, new)
        stored["methods"][name] = new
    return stored


def require_unchanged(root: Path, stored: Manifest, wanted: Manifest, method: str) -> None:
    """Refuse to train a method that a later sweep has redefined.

    That is allowed while the method has no run, as when its workers still wait in SLURM's queue.
    """
    old, new = stored["methods"].get(method), wanted["methods"][method]
    if (
        old is None
        or (stored["training"], old["settings"]) != (wanted["training"], new["settings"])
        or _code_change(old, new, same_name=True)
    ):
        raise InputError(f"A later sweep has changed what {method} means in {root}.")


def require_repeatable(root: Path, name: str, old: MethodEntry, new: MethodEntry) -> None:
    """Refuse to repeat a folder's method with code or settings that differ from its entry's."""
    change = _code_change(old, new, same_name=True)
    if not change and (keys := _differing_keys(*_comparable_settings(old, new))):
        change = f"The setting {keys[0]} can't be restored, or its class has changed"
    if change:
        raise InputError(
            f"{change} since the runs of {name} in {root}. Repeat it with the code and the release "
            "that trained it, or choose other --methods."
        )


def _has_runs(root: Path, method: str) -> bool:
    """Return whether any run of the method has saved a file or is being trained."""
    return any(
        (folder / RECORD).exists() or (folder / CHECKPOINT).exists() or is_locked(folder)
        for folder in find_run_paths(root, method)
    )


def _differing_keys(old: Mapping[str, Any], new: Mapping[str, Any]) -> list[str]:
    return [key for key in {**old, **new} if old.get(key) != new.get(key)]


def _require_same(root: Path, what: str, old: Mapping[str, Any], new: Mapping[str, Any]) -> None:
    """Refuse settings that differ from the folder's, and show both values of each."""
    if keys := _differing_keys(old, new):
        before, now = (", ".join(f"{key}={side.get(key)}" for key in keys) for side in (old, new))
        raise InputError(
            f"{root} holds {what} with {before}, and this one has {now}. Choose another --out."
        )


def _comparable_settings(old: MethodEntry, new: MethodEntry) -> tuple[Settings, Settings]:
    """Return both entries' settings, without whatever the old entry's format did not record."""
    if "identity" in old:
        return old["settings"], new["settings"]
    wanted = without_code(new["settings"], KIND_FIELD)  # Format 2 lost a field named "kind".
    if old.get("code_unknown") and isinstance(wanted["head"], dict):
        wanted["head"] = wanted["head"]["kind"]  # Format 1 stored only the name of a head.
    return without_code(old["settings"]), wanted


def _grid_conflicts(
    stored: Mapping[str, Entry], wanted: Mapping[str, Entry]
) -> Iterator[tuple[str, Settings, Settings]]:
    """Yield each stored point of a grid whose unvaried settings differ from the wanted points'."""
    by_base = {new["base"]: new for new in wanted.values()}
    for name, old in stored.items():
        new = by_base.get(old["base"])
        if new and new["varied"] != old["varied"]:
            varied = [["training"], *old["addresses"], *new["addresses"]]
            before, now = (_without_addresses(entry["settings"], varied) for entry in (old, new))
            if before != now:
                yield name, before, now


def _without_addresses(settings: Settings, addresses: list[list[str]]) -> Settings:
    """Copy settings without digests of code, and without the settings at these addresses."""
    rest: Settings = without_code(settings)
    for *outer_keys, last_key in addresses:
        owner = rest
        for key in outer_keys:
            owner = owner.get(key) or {}
        owner.pop(KIND_FIELD if last_key == "kind" else last_key, None)
    return rest


def _require_same_code(
    root: Path, stored: dict[str, MethodEntry], wanted: dict[str, MethodEntry]
) -> None:
    """Refuse code that has changed since any run that a table would set beside the new ones.

    A method is compared across its whole grid, or a table would put an edit down to a setting. A
    model is compared across all methods.
    """
    # Every point of a grid was also measured at the unvaried settings, so one point will do.
    samples = {(new["base"], *behaviours_of(new)): new for new in wanted.values()}
    for name, old in stored.items():
        rivals = [*samples.values(), *([wanted[name]] if name in wanted else [])]
        changes = (_code_change(old, new, same_name=new is wanted.get(name)) for new in rivals)
        if (change := next(filter(None, changes), None)) and _has_runs(root, name):
            remedy = "Choose another --out"
            if MODEL not in change:
                remedy += f", give the method another name, or delete {root}/{RUNS}/*/{name}"
            raise InputError(f"{change} since the runs of {name} in {root}. {remedy}.")


def _code_change(old: MethodEntry, new: MethodEntry, same_name: bool) -> str | None:
    """Say which code differs between two entries, or return None if none does."""
    before, now = behaviours_of(old), behaviours_of(new)
    if old["base"] != new["base"]:  # Different methods have only the model in common.
        before = {name: behaviour for name, behaviour in before.items() if name.startswith(MODEL)}
    changed = first_changed(before, now)
    if same_name and not changed and not old.get("code_unknown"):
        # A user's class may have replaced a built-in one of the same name, or the reverse.
        users_before = {*before} or {*_kinds_with_code(old["settings"] | {"training": None})}
        swapped = {name for name in users_before ^ {*now} if not name.startswith(MODEL)}
        if without_code(old["settings"]) == without_code(new["settings"]):
            changed = min(swapped, default=None)
    if changed:
        return f"The code of {changed}, or something that it uses, has changed"
    if old["settings"].get("training") != new["settings"].get("training") and not same_name:
        return None
    if "identity" not in old and any(x.get(HOLDS_EVAL_MODE) == "True" for x in now.values()):
        return f"A new release has changed {MODEL}by keeping its frozen layers in eval mode"
    if old["base"] == new["base"] and old.get("revision", 1) != new["revision"]:
        return f"Another release has changed what {new['base']} computes under these settings"
    return None


def _keep_identity(old: MethodEntry, new: MethodEntry) -> None:
    """Give the new entry the identity of the stored runs, with any measurements that they lack.

    Small differences then can't add up over many resumptions, and the records of one method carry
    one digest, whichever version of Python wrote them.
    """
    if "identity" in old and "identity" in new:
        before, now = behaviours_of(old), behaviours_of(new)
        merged = {name: now.get(name, {}) | before.get(name, {}) for name in before | now}
        new["identity"] = old["identity"] | {"behaviour": merged}


def _kinds_with_code(settings: Any) -> Iterator[str]:
    """Yield the name of each class or function of the user's in settings of format 2."""
    if isinstance(settings, dict) and {"kind", "code"} <= {*settings}:
        yield settings["kind"]
    if isinstance(settings, dict | list):
        for value in settings.values() if isinstance(settings, dict) else settings:
            yield from _kinds_with_code(value)
