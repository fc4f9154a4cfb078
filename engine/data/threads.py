"""Work on images, spread over the cores. The decoders release the interpreter's lock."""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")

MOST_THREADS = 16


def thread_count() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min(cores or 1, MOST_THREADS)


def map_in_threads(work: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
    """`work` of each item, in order. The first item's error, if any fail, reaches the caller."""
    threads = thread_count()
    step = max(1, -(-len(items) // (4 * threads)))
    parts = [items[start : start + step] for start in range(0, len(items), step)]
    with ThreadPoolExecutor(threads) as pool:
        return [result for part in pool.map(lambda p: [*map(work, p)], parts) for result in part]
