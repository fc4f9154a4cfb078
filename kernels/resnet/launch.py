"""A kernel with its arguments bound, so that it can be run, compiled ahead, timed or counted."""

from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

from fastgcil.kernels.triton_options import OPTIONS


@dataclass(frozen=True)
class Launch:
    """One call of a Triton kernel.

    Args:
        name: What the benchmarks call it.
        kernel: The `triton.jit` function.
        grid: The number of programs along each axis.
        arguments: The kernel's arguments by name.
        warps: The warps of each program.
    """

    name: str
    kernel: Any
    grid: tuple[int, ...]
    arguments: dict[str, Any]
    warps: int

    def __call__(self) -> None:
        self.kernel[self.grid](**self.arguments, num_warps=self.warps, **OPTIONS)

    def compile(self) -> Any:
        """Return the compiled kernel, without running it."""
        return self.kernel.warmup(**self.arguments, grid=self.grid, num_warps=self.warps, **OPTIONS)


def run_all(launches: Iterable[Launch]) -> None:
    """Queue the launches in order on the current CUDA stream."""
    for launch in launches:
        launch()


def compile_all(launches: Iterable[Launch]) -> None:
    """Compile on several cores. Launches that differ only in their addresses share one binary.

    A launch that does not compile raises its error when it is used.
    """
    from triton import AsyncCompileMode

    with ThreadPoolExecutor() as pool, AsyncCompileMode(pool, ignore_errors=True):
        for launch in launches:
            launch.compile()
