"""How a convolution's images are cut into tiles, and the tiles into groups that fit the cache."""

from collections.abc import Iterator
from dataclasses import dataclass

from fastgcil.kernels.integers import ceil_div
from fastgcil.kernels.resnet.geometry import Layer
from fastgcil.kernels.resnet_cpu.winograd import ALGORITHMS, Algorithm
from fastgcil.kernels.simd.language import Index, Value, loop, minimum

# With 8, too little of each filter is reused. With 32, a group no longer stays near L1.
TILES_PER_GROUP = 16


@dataclass(frozen=True)
class ConvSpec:
    """A layer's convolution in one direction. It reads its *source* and writes its *result*."""

    layer: Layer
    backward: bool

    @property
    def algorithm(self) -> Algorithm:
        return ALGORITHMS[self.layer.stride, self.backward]

    @property
    def source(self) -> tuple[int, int, int]:
        """The height, width and channels of one image."""
        return self.layer.output_shape if self.backward else self.layer.input_shape

    @property
    def result(self) -> tuple[int, int, int]:
        return self.layer.input_shape if self.backward else self.layer.output_shape

    @property
    def tile_rows(self) -> int:
        return ceil_div(self.result[0], self.algorithm.outputs)

    @property
    def tile_columns(self) -> int:
        return ceil_div(self.result[1], self.algorithm.outputs)

    @property
    def group_images(self) -> int:
        """A group has this many whole images, or else a band of one."""
        return max(1, TILES_PER_GROUP // (self.tile_rows * self.tile_columns))

    @property
    def group_tile_rows(self) -> int:
        """The rows of tiles that a group takes from each of its images."""
        return min(self.tile_rows, ceil_div(TILES_PER_GROUP, self.tile_columns))

    @property
    def group_tiles(self) -> int:
        return self.group_images * self.group_tile_rows * self.tile_columns

    def groups(self, first_image: Value, end_image: Value) -> Iterator["Group"]:
        """Emit a loop over the groups of these images."""
        for image in loop(first_image, end_image, self.group_images):
            for top in loop(0, self.tile_rows, self.group_tile_rows):
                images = minimum(self.group_images, end_image - image)
                tile_rows = minimum(self.group_tile_rows, self.tile_rows - top)
                yield Group(self, image, images, top, tile_rows)

    def tiles_across(self, inside: int) -> Iterator[Index]:
        """Emit a loop over the columns of tiles.

        All but the first `inside` reach past the image's edge. Those are Python integers, so that
        their padding is left out when the kernel compiles.
        """
        if inside:
            yield from loop(0, inside)
        yield from range(inside, self.tile_columns)


@dataclass(frozen=True)
class Group:
    """The tiles that go through a convolution together, numbered by image, row and column."""

    spec: ConvSpec
    first_image: Value
    images: Value
    first_tile_row: Value
    tile_rows: Value

    @property
    def tiles(self) -> Value:
        return self.images * self.tile_rows * self.spec.tile_columns

    def first_tile(self, image: Value, tile_row: Value) -> Value:
        """Return the number of a row's first tile. Both arguments count from the group's start."""
        return (image * self.tile_rows + tile_row) * self.spec.tile_columns
