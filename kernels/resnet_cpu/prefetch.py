"""Prefetches a convolution's next group of tiles, in small parts, while it computes one."""

from collections.abc import Sequence

from fastgcil.kernels.integers import ceil_div
from fastgcil.kernels.resnet_cpu.groups import ConvSpec, Group
from fastgcil.kernels.simd.language import Array, Variable, integer, target


class Prefetcher:
    """Shares the next group's cache lines among the products, which leave memory idle.

    Where a burst of prefetches would stall the core, the transforms along the height each fetch
    one line of every array, and the products take only what is left.

    Args:
        spec: The layer and the direction.
        activations: The arrays that the convolution reads and writes.
    """

    def __init__(self, spec: ConvSpec, activations: Sequence[Array]) -> None:
        self.spec, self.activations = spec, activations
        self.cursors = [Variable(integer(0)) for _ in activations]
        points, self.tile_rows = spec.algorithm.points, spec.group_images * spec.group_tile_rows
        vectors = (spec.source[2] + spec.result[2]) // target().lanes
        transforms = points * self.tile_rows * spec.tile_columns * vectors
        self.transforms = transforms if target().prefetches_stall else 0
        self.products = points**2 * (1 + spec.backward)

    def follow(self, group: Group) -> None:
        """Start on the group that comes after this one."""
        last_image = group.first_image + group.images - 1
        next_tile_row = last_image * self.spec.tile_rows + group.first_tile_row + group.tile_rows
        for array, cursor in zip(self.activations, self.cursors, strict=True):
            cursor.value = next_tile_row * self._per_tile_row(array)

    def in_transform(self) -> None:
        """Fetch the share of one vector's transform."""
        for array, cursor in zip(self.activations, self.cursors, strict=True):
            _fetch(array, cursor, 1 if self.transforms else 0)

    def before_product(self) -> None:
        """Fetch the share of one matrix product."""
        for array, cursor in zip(self.activations, self.cursors, strict=True):
            lines = ceil_div(self.tile_rows * self._per_tile_row(array), array.per_cache_line)
            _fetch(array, cursor, ceil_div(max(0, lines - self.transforms), self.products))

    def _per_tile_row(self, array: Array) -> int:
        return array.strides[0] // self.spec.tile_rows


def _fetch(array: Array, cursor: Variable, lines: int) -> None:
    """Prefetch this many cache lines from the cursor's element on, and move it past them."""
    start = array.flat().shifted(cursor.value)
    for line in range(lines):
        start.prefetch(line * array.per_cache_line)
    cursor.value += lines * array.per_cache_line
