"""Images as they lie in a store: byte ranges of one buffer, each raw RGB or a JPEG."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

Image = NDArray[np.uint8]

MAX_SIDE = 16_384


@dataclass(frozen=True, eq=False)
class Blobs:
    data: NDArray[np.uint8]
    starts: NDArray[np.int64]
    sizes: NDArray[np.int64]
    shapes: NDArray[np.int64]  # [rows, 2]: height and width.
    raw: NDArray[np.bool_]

    @classmethod
    def of_array(cls, images: Image) -> "Blobs":
        count, size = len(images), images[0].size
        return cls(
            images.reshape(-1),
            np.arange(count) * size,
            np.full(count, size),
            np.tile(images.shape[1:3], (count, 1)),
            np.ones(count, np.bool_),
        )

    @cached_property
    def common_shape(self) -> tuple[int, int] | None:
        """The height and width, if all images agree on them."""
        height, width = self.shapes[0].tolist()
        return (height, width) if (self.shapes == self.shapes[0]).all() else None

    def __getitem__(self, row: int) -> NDArray[np.uint8]:
        """A view of the row's bytes: [height, width, 3] if it is raw, flat if it is a JPEG."""
        start = self.starts[row]
        blob = self.data[start : start + self.sizes[row]]
        return blob.reshape(*self.shapes[row], 3) if self.raw[row] else blob
