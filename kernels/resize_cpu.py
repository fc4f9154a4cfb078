"""Bilinear resizing with antialiasing on the CPU, as Pillow and torchvision define it.

Along an axis that goes from L to R pixels, the weight of source pixel j in resized pixel i is

    max(0, 2 max(L, R) - |(2j + 1) R - (2i + 1) L|)

divided by the sum over j. That is a triangle around the pixel's centre, which widens when the image
shrinks. In this form it needs only integers, so it is exact at any size.
"""

from typing import Any

import numpy as np
from numba import int64, njit, uint64

from fastgcil.kernels.batch_cpu import Array, aligned_bytes
from fastgcil.kernels.layout import (
    RESIZED_HEIGHT,
    RESIZED_WIDTH,
    SOURCE_WIDTH,
    SOURCE_X,
    SOURCE_Y,
    VIEW,
)
from fastgcil.kernels.pixel_vectors import (
    CACHE_LINE,
    PIXELS_PER_VECTOR,
    VALUES_PER_FILTER,
    copy_streaming,
    filter_pixel,
    filter_value,
    filter_values,
    prefetch,
)

PREFETCH_ROWS = 3  # Source rows are asked for this many rows before they are read.


@njit(cache=True, error_model="numpy")
def _filters(length: int, resized: int, count: int, shift: int, mirrored: int) -> Any:
    """Return each output pixel's first source pixel [count] and its weights [count, taps].

    An axis is resized from `length` to `resized`, and its central `count` pixels are shifted and
    perhaps mirrored. A pixel that the shift brings in from outside has weights of 0.
    """
    reach = 2 * max(length, resized)
    taps = (reach + resized - 1) // resized
    margin = (resized - count) >> 1
    margin += (resized - count) & margin & 1  # torchvision rounds a half to the even number.
    firsts, weights = np.empty(count, np.int64), np.empty((count, taps), np.float32)
    for i in range(count):
        shifted = (count - 1 - i if mirrored else i) + shift
        centre = (2 * (min(max(shifted, 0), count - 1) + margin) + 1) * length
        first = firsts[i] = max(0, centre - reach + resized) // (2 * resized)
        total = 0
        for tap in range(taps):
            weight = max(0, reach - abs((2 * (first + tap) + 1) * resized - centre))
            weights[i, tap] = weight = weight if first + tap < length else 0
            total += weight
        factor = np.float32(0 <= shifted < count) / np.float32(total)
        for tap in range(taps):
            weights[i, tap] *= factor
    return firsts, weights


@njit(inline="always")
def _filter_pixels(
    target: Array, offset: int, source: Array, firsts: Array, weights: Array, taps: int
) -> None:
    for x in range(len(firsts)):
        offsets = offset + 3 * x, firsts[uint64(x)], x * taps
        filter_pixel(target, source, weights, offsets, taps, 3)


@njit(cache=True, _nrt=False)  # It allocates nothing, so it need not count references.
def _filter_row(target: Array, offset: int, source: Array, firsts: Array, weights: Array) -> None:
    """Filter a row horizontally. A constant number of taps lets LLVM unroll their loop."""
    taps = weights.shape[1]
    if taps == 2:
        _filter_pixels(target, offset, source, firsts, weights, 2)
    elif taps == 3:
        _filter_pixels(target, offset, source, firsts, weights, 3)
    elif taps == 4:
        _filter_pixels(target, offset, source, firsts, weights, 4)
    elif taps == 5:
        _filter_pixels(target, offset, source, firsts, weights, 5)
    elif taps == 6:
        _filter_pixels(target, offset, source, firsts, weights, 6)
    else:
        _filter_pixels(target, offset, source, firsts, weights, taps)


@njit(cache=True, _nrt=False)
def _filter_rows(
    target: Array,
    pixels: Array,
    offset: int,
    stride: int,
    span: int,
    weights: Array,
    y: int,
    taps: int,
) -> None:
    """Write the sum of `taps` rows of `span` bytes, weighted by `weights[y]`."""
    first_weight = y * weights.shape[1]
    if span < VALUES_PER_FILTER:
        for i in range(span):
            filter_value(target, pixels, weights, (i, offset + i, first_weight), taps, stride)
        return
    for column in range(0, span, VALUES_PER_FILTER):
        i = min(column, span - VALUES_PER_FILTER)  # The last vector may overlap the one before.
        filter_values(target, pixels, weights, (i, offset + i, first_weight), taps, stride)


@njit(cache=True, fastmath={"contract"}, error_model="numpy")
def resize(
    image: Array, pixels: Array, start: int, entry: Array, affine: Array, streams: bool
) -> None:
    """Resize, crop and flip one image as its entry says, and multiply and add `affine`.

    The horizontal filter costs most, so it runs on the source's rows or on the output's, whichever
    are fewer. All that lies between the source and the output stays in the L1 cache.

    Args:
        image: The output, float32 [H, 3 W].
        pixels: int8 [bytes], which holds the source image from `start` on.
        start: The source image's offset.
        entry: The image's entry in the plan.
        affine: float32 [2, 3 W], the scale and then the shift of each value in a row.
        streams: Whether to write with streaming stores, which `should_stream` has allowed.
    """
    height, values = image.shape
    top, left, view = entry[SOURCE_Y] & 0xFFFF, entry[SOURCE_X] & 0xFFFF, entry[VIEW]
    box_height, box_width = (entry[SOURCE_Y] >> 16) - top, (entry[SOURCE_X] >> 16) - left
    down, right = int64(np.int8(view)), int64(np.int8(view >> 8))
    first_y, weights_y = _filters(box_height, int64(entry[RESIZED_HEIGHT]), height, down, int64(0))
    first_x, weights_x = _filters(
        box_width, int64(entry[RESIZED_WIDTH]), values // 3, right, view >> 16
    )
    taps_y, taps_x = weights_y.shape[1], weights_x.shape[1]
    low = min(first_x[0], first_x[-1])
    span = 3 * (min(max(first_x[0], first_x[-1]) + taps_x, box_width) - low)
    for x in range(len(first_x)):
        first_x[x] = 3 * (first_x[x] - low)
    source_stride = 3 * entry[SOURCE_WIDTH]
    start += top * source_stride + 3 * (left + low)

    source = aligned_bytes(4 * (span + 3 * taps_x + 1)).view(np.float32)
    source[span:] = 0  # Taps past the box have a weight of 0, which must not meet a NaN.
    stride = (values + 16) // 16 * 16
    filtered = aligned_bytes(8 * stride).view(np.float32)  # It holds an even and an odd row.
    # A row that is to be streamed is first finished in the cache.
    output = aligned_bytes(4 * values).view(np.float32).reshape(1, values) if streams else image
    one = np.ones((1, 1), np.float32)
    unread = 0  # This is the first source row that no output row has needed yet.
    for y in range(height):
        first, output_row = first_y[y], 0 if streams else y
        for row in range(max(unread, first), first + taps_y):
            offset = start + min(row, box_height - 1) * source_stride
            for ahead in range(0, span + CACHE_LINE, CACHE_LINE):
                prefetch(pixels, offset + PREFETCH_ROWS * source_stride + ahead)
            if taps_y == 2:  # The image doesn't shrink, so each source row is filtered once.
                _filter_rows(source, pixels, offset, 0, span, one, 0, 1)
                _filter_row(filtered, row % 2 * stride, source, first_x, weights_x)
        unread = first + taps_y

        if taps_y == 2:
            upper, lower = uint64(first % 2 * stride), uint64((first + 1) % 2 * stride)
            upper_weight, lower_weight = weights_y[y, 0], weights_y[y, 1]
            for i in range(uint64(values)):
                value = upper_weight * filtered[upper + i] + lower_weight * filtered[lower + i]
                output[output_row, i] = value * affine[0, i] + affine[1, i]
        else:
            taps = min(taps_y - int64(not weights_y[y, -1]), box_height - first)
            offset = start + first * source_stride
            _filter_rows(source, pixels, offset, source_stride, span, weights_y, y, taps)
            _filter_row(filtered, int64(0), source, first_x, weights_x)
            for i in range(uint64(values)):
                output[output_row, i] = filtered[i] * affine[0, i] + affine[1, i]
        if streams:
            for i in range(0, values, 3 * PIXELS_PER_VECTOR):
                copy_streaming(image, y * values + i, output, i)
