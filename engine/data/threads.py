"""Spreads work on images over the cores. Threads suffice, as the decoders release the GIL."""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from functools import cache

from fastgcil.kernels.integers import ceil_div

MAX_THREADS = 16


def thread_count() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min(cores or 1, MAX_THREADS)


@cache
def _pool(process: int) -> ThreadPoolExecutor:
    """Return the one pool of this process. A forked child has none of its parent's threads.

    FFCV opens two TurboJPEG handles in each thread and never closes them, so threads are kept.
    """
    return ThreadPoolExecutor(thread_count())


def map_in_threads[Item, Result](
    work: Callable[[Item], Result], items: Sequence[Item]
) -> list[Result]:
    """Return `work` of each item, in order, or raise the error of the first item that fails."""
    step = max(1, ceil_div(len(items), 4 * thread_count()))
    # Each `map` is lazy, so its items are worked on in the thread that calls `list`.
    parts = (map(work, items[start : start + step]) for start in range(0, len(items), step))
    futures = [_pool(os.getpid()).submit(list, part) for part in parts]
    try:
        return [result for future in futures for result in future.result()]
    finally:
        # After an error, no thread may go on reading a mapped file that the caller then changes.
        wait([future for future in futures if not future.cancel()])
