"""A kernel with its arguments bound, so that it can be run, compiled ahead, timed or counted."""

from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Launch:
    name: str
    kernel: Any
    grid: tuple[int, ...]
    arguments: tuple[Any, ...]
    warps: int = 4
    traffic: int = 0  # The bytes that a full pass must move.

    def __call__(self) -> None:
        self.kernel[self.grid](*self.arguments, num_warps=self.warps)

    def compile(self) -> Any:
        return self.kernel.warmup(*self.arguments, grid=self.grid, num_warps=self.warps)


def compile_all(launches: Iterable[Launch]) -> None:
    """On several cores. Launches that differ only in their addresses share one binary.

    One that doesn't compile raises its error when it is used.
    """
    from triton import AsyncCompileMode

    with ThreadPoolExecutor() as pool, AsyncCompileMode(pool, ignore_errors=True):
        for launch in launches:
            launch.compile()
