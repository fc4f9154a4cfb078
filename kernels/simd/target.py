"""What a kernel must know about the CPU that it is compiled for."""

from dataclasses import dataclass
from functools import cache

from numba.core.registry import cpu_target


@dataclass(frozen=True)
class Target:
    """The vector unit of a CPU.

    Attributes:
        lanes: How many float32 values a vector register holds.
        registers: How many vector registers there are.
        bf16: Whether the CPU has AVX512-BF16.
    """

    lanes: int
    registers: int
    bf16: bool = False

    @property
    def spreads_prefetches(self) -> bool:
        """Whether kernels prefetch inside their inner loops, and not in bursts between them.

        That is faster on Intel's Skylake. Cascade Lake and Ice Lake, which also have AVX-512
        without BF16, have not been timed.
        """
        return self.lanes == 16 and not self.bf16

    @classmethod
    def of(cls, triple: str, features: str) -> "Target":
        """Describe the CPU with this LLVM triple and these comma-separated LLVM features."""
        present = features.split(",")
        if "+avx512f" in present:
            return cls(16, 32, "+avx512bf16" in present)
        if "+avx2" in present:
            return cls(8, 16)
        return cls(4, 16 if triple.startswith("x86") else 32)


def numba_target() -> tuple[str, str, str]:
    """Return the triple, CPU name and features that Numba's settings make it compile for."""
    triple, name, features = cpu_target.target_context.codegen().magic_tuple()
    return triple, name, features


@cache
def host() -> Target:
    """Return the target of this process."""
    triple, _, features = numba_target()
    return Target.of(triple, features)
