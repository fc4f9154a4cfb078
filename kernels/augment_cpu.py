"""Batch assembly on the CPU for plans that resize, jitter colours or cut out.

An entry's view is its image after these steps, in torchvision's order: resize, padded crop, flip,
colour jitter, normalise and cutout. Views are then mixed. No step rounds to whole levels.
"""

from typing import Any

import numpy as np
from numba import int64, njit, prange, uint64

from fastgcil.kernels.batch_cpu import (
    Array,
    crop_image,
    partner_order,
    should_stream,
    write_targets,
)
from fastgcil.kernels.layout import (
    BOX_X,
    BOX_Y,
    CONTRAST,
    CUTOUT_X,
    CUTOUT_Y,
    GREY,
    JITTER_ORDER,
    PARTNER,
    RESIZED_HEIGHT,
    RESIZED_WIDTH,
    ROW,
    SATURATION,
    SOURCE_WIDTH,
    SOURCE_X,
    SOURCE_Y,
    VIEW,
    WEIGHT,
)
from fastgcil.kernels.pixel_vectors import finish_streaming
from fastgcil.kernels.resize_cpu import resize

RED, GREEN, BLUE = map(np.float32, GREY)
BLACK, WHITE = np.float32(0), np.float32(255)
PIXELS_PER_SUM = 4096  # A float32 sum of this many pixels is still accurate.


@njit(cache=True, fastmath=True)
def _mean_grey(values: Array) -> float:
    total, count = 0.0, len(values) // 3
    for start in range(0, count, PIXELS_PER_SUM):
        part = BLACK
        for pixel in range(uint64(start), uint64(min(count, start + PIXELS_PER_SUM))):
            i = uint64(3) * pixel
            part += RED * values[i] + GREEN * values[i + uint64(1)] + BLUE * values[i + uint64(2)]
        total += float(part)
    return total / count


@njit(cache=True, fastmath={"contract", "nnan", "nsz"})
def _jitter(values: Array, entry: Array) -> None:
    """Blend levels with black, with the image's mean grey and with each pixel's grey, in place."""
    for step in range(3):
        column = entry[JITTER_ORDER] >> 8 * step & 0xFF
        factor = np.int32(entry[column]).view(np.float32)
        rest = np.float32(1) - factor
        if not rest:
            continue
        if column == SATURATION:
            for pixel in range(uint64(len(values) // 3)):
                r = uint64(3) * pixel
                g, b = r + uint64(1), r + uint64(2)
                red, green, blue = values[r], values[g], values[b]
                term = rest * (RED * red + GREEN * green + BLUE * blue)
                values[r] = min(max(factor * red + term, BLACK), WHITE)
                values[g] = min(max(factor * green + term, BLACK), WHITE)
                values[b] = min(max(factor * blue + term, BLACK), WHITE)
        else:
            term = rest * np.float32(_mean_grey(values)) if column == CONTRAST else BLACK
            for i in range(uint64(len(values))):
                values[i] = min(max(factor * values[i] + term, BLACK), WHITE)


@njit(cache=True, fastmath={"contract"})
def _view(
    image: Array,
    pixels: Array,
    start: int,
    entry: Array,
    affines: Array,
    tile: Array,
    streams: bool,
) -> None:
    """Write an entry's view into `image` [H, 3 W].

    `affines` [2, 2, 3 W] has the scales and shifts that normalise a row, and then those that leave
    it as it is. `tile` has room for the bytes of one image. `streams` is passed to `resize`.
    """
    height, width = image.shape[0], image.shape[1] // 3
    row_values = uint64(3 * width)
    jitters = entry[JITTER_ORDER] != 0
    affine = affines[int64(jitters)]  # Jitter works on levels, so normalising has to wait for it.
    if (
        entry[SOURCE_Y] == height << 16
        and entry[SOURCE_X] == width << 16
        and entry[RESIZED_HEIGHT] == height
        and entry[RESIZED_WIDTH] == entry[SOURCE_WIDTH] == width
    ):
        crop_image(tile, pixels, start, entry[VIEW], height, width)
        for y in range(uint64(height)):
            for i in range(row_values):
                level = np.float32(np.uint8(tile[y * row_values + i]))
                image[y, i] = level * affine[0, i] + affine[1, i]
    else:
        resize(image, pixels, start, entry, affine, streams and not (jitters or entry[CUTOUT_Y]))
    if jitters:
        _jitter(image.reshape(image.size), entry)
        for y in range(uint64(height)):
            for i in range(row_values):
                image[y, i] = image[y, i] * affines[0, 0, i] + affines[0, 1, i]
    rows, columns = _box(entry[CUTOUT_Y], entry[CUTOUT_X])
    for y in rows:
        for i in columns:
            image[y, i] = 0


@njit(inline="always")
def _box(box_y: int, box_x: int) -> tuple[range, range]:
    """Return the indices of a box's rows, and of its values within a row."""
    rows = range(uint64(box_y & 0xFFFF), uint64(box_y >> 16))
    return rows, range(uint64(3 * (box_x & 0xFFFF)), uint64(3 * (box_x >> 16)))


@njit(cache=True, nogil=True, fastmath={"contract"})
def assemble(batch: tuple[Any, ...], part: int, parts: int) -> None:
    """Do what `batch_cpu.assemble` does, for a plan that has all columns.

    Each image in `pixels` may have its own shape.
    """
    pixels, starts, _, affine, plan, first, images, targets = batch
    write_targets(targets, batch, part, parts)
    count, height, width, _ = images.shape
    outputs = images.reshape(count, height, 3 * width)
    weights = plan.view(np.float32)
    affines = np.zeros((2, 2, 3 * width), np.float32)
    for i in range(3 * width):
        affines[0, 0, i], affines[0, 1, i], affines[1, 0, i] = affine[0, i % 3], affine[1, i % 3], 1
    tile = np.empty(height * width * 3, np.int8)
    view, partner_view = np.empty_like(outputs[0]), np.empty_like(outputs[0])
    streams = should_stream(images, width)

    viewed_entry = -1  # This is the entry whose view `partner_view` holds.
    order = partner_order(plan, first, count)
    for image in order[part * count // parts : (part + 1) * count // parts]:
        entry, output = first + image, outputs[image]
        partner = entry + plan[entry, PARTNER]
        row, partner_row, weight = plan[entry, ROW], plan[partner, ROW], weights[entry, WEIGHT]
        if weight == 1:
            _view(output, pixels, starts[row], plan[entry], affines, tile, streams)
            continue
        if viewed_entry == entry:
            view, partner_view = partner_view, view
        else:
            _view(view, pixels, starts[row], plan[entry], affines, tile, False)
        _view(partner_view, pixels, starts[partner_row], plan[partner], affines, tile, False)
        viewed_entry = partner
        share = np.float32(1) if plan[entry, BOX_Y] else weight
        for y in range(uint64(height)):
            for i in range(uint64(3 * width)):
                output[y, i] = share * view[y, i] + (np.float32(1) - share) * partner_view[y, i]
        rows, columns = _box(plan[entry, BOX_Y], plan[entry, BOX_X])
        for y in rows:
            for i in columns:
                output[y, i] = partner_view[y, i]
    finish_streaming()


@njit(cache=True, parallel=True)
def assemble_in_parts(batch: tuple[Any, ...], parts: int) -> None:
    """Do what `assemble` does, on `parts` threads."""
    pixels, starts, labels, affine, plan, first, images, targets = batch
    for part in prange(parts):
        assemble((pixels, starts, labels, affine, plan, first, images, targets), int64(part), parts)
