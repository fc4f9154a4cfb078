"""What `fastgcil info` says of a store."""

import numpy as np

from fastgcil.engine.data.store import Store

NAMES_SHOWN = 8


def describe(stores: dict[str, Store]) -> str:
    return "\n\n".join(_lines(split, store) for split, store in stores.items())


def _lines(split: str, store: Store) -> str:
    counts = np.bincount(store.labels, minlength=store.classes)
    low, high = store.blobs.shapes.min(0), store.blobs.shapes.max(0)
    raw = int(store.blobs.raw.sum())
    names = ", ".join(map(repr, store.class_names[:NAMES_SHOWN]))
    facts = {
        "file": f"{store.path or 'none, in memory'} ({store.blobs.data.nbytes / 1e6:,.1f} MB)",
        "checksum": "verified" if store.known else "none",
        "images": f"{len(store):,}: {raw:,} raw, {len(store) - raw:,} JPEG",
        "size": "{}×{}".format(*low)
        + ("" if store.blobs.common_shape else " to {}×{}".format(*high)),
        "classes": f"{store.classes:,}, of {counts.min():,} to {counts.max():,} images each",
        "names": names + (", ..." if store.classes > NAMES_SHOWN else ""),
        "mean": " ".join(f"{value:.4f}" for value in store.mean),
        "std": " ".join(f"{value:.4f}" for value in store.std),
    }
    return "\n".join(
        [f"{store.title}, {split}", *(f"  {key:9}{text}" for key, text in facts.items())]
    )
