"""Batch assembly on the CPU: gather, crop, flip, mix, normalise and targets in one Numba pass.

Indices into pixels are unsigned. A signed one brings a wrap-around test into the loop, and LLVM
then leaves the loop scalar. Functions that run for each image count no references (`_nrt=False`),
because an atomic count waits for all earlier stores to reach the cache.

Bytes are unsigned, but their arrays are typed int8. FFCV's Loader changes Numba's shared type for
uint8 arrays, after which Numba fails to compile any new caller of a function that takes one.
"""

from typing import Any

import numpy as np
from numba import int64, njit, prange, uint64
from numpy.typing import NDArray

from fastgcil.kernels.layout import BOX_X, BOX_Y, CUT_COLUMNS, PARTNER, ROW, VIEW, WEIGHT
from fastgcil.kernels.pixel_vectors import (
    CACHE_LINE,
    PIXELS_PER_VECTOR,
    blend_pixel,
    blend_pixels,
    blend_streaming,
    copy_pixels,
    finish_streaming,
    mirror_pixels,
    prefetch,
)

Array = NDArray[Any]

# A batch of this size and the one before it overflow the last cache. Streaming stores then save
# reading each line from memory before it is overwritten.
STREAM_FROM_BYTES = 8 << 20
ROWS_PER_BAND = 32


@njit(cache=True)
def aligned_bytes(count: int) -> Array:
    """Return uninitialised bytes that start on a cache line, so that no vector straddles two."""
    block = np.empty(count + CACHE_LINE, np.int8)
    return block[-int64(block.ctypes.data) % CACHE_LINE :][:count]


@njit(cache=True, _nrt=False)
def should_stream(images: Array, pixels: int) -> bool:
    """Return whether to write a batch with streaming stores, this many pixels at a time."""
    aligned = images.ctypes.data % CACHE_LINE == 0 and pixels % PIXELS_PER_VECTOR == 0
    return aligned and images.nbytes >= STREAM_FROM_BYTES


@njit(cache=True, _nrt=False)
def crop_image(tile: Array, pixels: Array, start: int, view: int, height: int, width: int) -> None:
    """Copy a shifted, and perhaps mirrored, image into `tile`. Pixels outside it are black.

    `start` is the image's offset in `pixels`, and `view` is its entry's VIEW column. The last
    vector move of an image row may overlap the one before, so no scalar remainder is needed.
    """
    down, right, mirrored = int64(np.int8(view)), int64(np.int8(view >> 8)), view >> 16
    if down or right:
        tile[:] = 0
    count, stride = width - abs(right), 3 * width
    top, bottom = max(0, -down), min(height, height - down)
    target = 3 * max(0, right if mirrored else -right)
    source = start + down * stride + 3 * max(0, right)
    if count < PIXELS_PER_VECTOR:
        for y in range(top, bottom):
            for x in range(count):
                origin = source + y * stride + 3 * (count - 1 - x if mirrored else x)
                for channel in range(3):
                    tile[target + y * stride + 3 * x + channel] = pixels[origin + channel]
        return
    # A row has few vectors, so the inner loop goes down the rows of a band that fits the L1 cache.
    last = 3 * (count - PIXELS_PER_VECTOR)
    for band in range(top, bottom, ROWS_PER_BAND):
        rows = range(band, min(band + ROWS_PER_BAND, bottom))
        for column in range(0, 3 * count, 3 * PIXELS_PER_VECTOR):
            x = min(column, last)
            if mirrored:
                for y in rows:
                    mirror_pixels(
                        tile, target + x + y * stride, pixels, source + last - x + y * stride
                    )
            else:
                for y in rows:
                    copy_pixels(tile, target + x + y * stride, pixels, source + x + y * stride)


@njit(cache=True)
def write_targets(targets: Array, batch: tuple[Any, ...], part: int, parts: int) -> None:
    """Write class ids or, if the targets are a matrix, mixes of two one-hot labels.

    The other arguments are those of `assemble`. In a loop this short, the cache misses overlap.
    """
    _, starts, labels, _, plan, first, _, _ = batch
    low, high = part * len(targets) // parts, (part + 1) * len(targets) // parts
    targets[low:high] = 0
    for image in range(low, high):
        entry = first + image
        prefetch(starts, plan[entry, ROW])  # The pixels' loop will need this.
        label = labels[plan[entry, ROW]]
        if targets.ndim == 1:
            targets[image] = label
        else:
            weight = np.int32(plan[entry, WEIGHT]).view(np.float32)
            targets[image, label] = weight
            targets[image, labels[plan[entry + plan[entry, PARTNER], ROW]]] += (
                np.float32(1) - weight
            )


@njit(cache=True)
def partner_order(plan: Array, first: int, count: int) -> Array:
    """Order a batch so that each image is followed by its partner, whose crop is then reused."""
    order, visited = np.empty(count, np.int64), np.zeros(count, np.bool_)
    length = 0
    for start in range(count):
        image = start
        while 0 <= image < count and not visited[image]:
            order[length], visited[image] = image, True
            length += 1
            image += plan[first + image, PARTNER]
    return order


@njit(cache=True, nogil=True)
def assemble(batch: tuple[Any, ...], part: int, parts: int) -> None:
    """Assemble a batch, or one part of it, on the calling thread.

    With a and b the crops of an entry and of its partner, and w the entry's lambda:

        image = (w (a - b) + b) * scale + shift
        target = w onehot(label) + (1 - w) onehot(partner's label)

    Under CutMix, the image takes b inside the box and a outside it, and is normalised likewise.

    Args:
        batch: A tuple of the following, in this order.
            pixels: int8 [bytes], which holds each image as [H, W, 3].
            starts: int64 [rows], each image's offset in `pixels`.
            labels: int64 [rows].
            affine: float32 [2, 3], each channel's scale and then its shift.
            plan: int32 [entries, columns], as layout.py describes.
            first: The index in `plan` of the batch's first entry.
            images: The output, float32 [n, H, W, 3].
            targets: The output, int64 [n] class ids or float32 [n, classes] probabilities.
        part: Which of the batch's parts to assemble.
        parts: The number of equal parts. They follow the order of partners, so that nearly every
            crop is made only once.
    """
    plan, first, images, targets = batch[4:]
    count, height, width, _ = images.shape
    low, high = part * count // parts, (part + 1) * count // parts
    write_targets(targets, batch, part, parts)
    crops = aligned_bytes(3 * height * width), aligned_bytes(3 * height * width)
    _assemble_in_order(batch, partner_order(plan, first, count)[low:high], *crops)


@njit(cache=True, _nrt=False)
def _assemble_in_order(
    batch: tuple[Any, ...], order: Array, crop: Array, partner_crop: Array
) -> None:
    """Assemble these images of the batch. Each of the last two arrays has room for one crop."""
    pixels, starts, _, affine, plan, first, images, _ = batch
    _, height, width, _ = images.shape
    size, cut = height * width * 3, plan.shape[1] == CUT_COLUMNS
    in_vectors = size - size % (3 * PIXELS_PER_VECTOR)
    streams = should_stream(images, height * width)
    scale = affine[0, 0], affine[0, 1], affine[0, 2]
    shift = affine[1, 0], affine[1, 1], affine[1, 2]

    cropped_entry = -1  # This is the entry whose crop `partner_crop` holds.
    for index, image in enumerate(order):
        entry = first + image
        partner = entry + plan[entry, PARTNER]
        weight = np.int32(plan[entry, WEIGHT]).view(np.float32)
        if cropped_entry == entry:
            crop, partner_crop = partner_crop, crop
        else:
            crop_image(crop, pixels, starts[plan[entry, ROW]], plan[entry, VIEW], height, width)
        cropped_entry = -1 if weight == 1 else partner
        if weight != 1:
            crop_image(
                partner_crop, pixels, starts[plan[partner, ROW]], plan[partner, VIEW], height, width
            )
        if cut:
            for y in range(plan[entry, BOX_Y] & 0xFFFF, plan[entry, BOX_Y] >> 16):
                begin = uint64(3 * (y * width + (plan[entry, BOX_X] & 0xFFFF)))
                for i in range(begin, uint64(3 * (y * width + (plan[entry, BOX_X] >> 16)))):
                    crop[i] = partner_crop[i]

        # A batch's images are scattered over the store, so the next one to crop is prefetched.
        next_entry = first + order[min(index + 1, len(order) - 1)]
        next_start = starts[plan[next_entry + plan[next_entry, PARTNER], ROW]]
        # A weight of 1 gives exactly the first crop, whatever bytes the second holds.
        factors = np.float32(1) if cut else weight, scale, shift
        for i in range(0, in_vectors, 3 * PIXELS_PER_VECTOR):
            prefetch(pixels, next_start + i)
            if streams:
                blend_streaming(images, image * size + i, crop, partner_crop, i, factors)
            else:
                blend_pixels(images, image * size + i, crop, partner_crop, i, factors)
        for i in range(in_vectors, size, 3):
            blend_pixel(images, image * size + i, crop, partner_crop, i, factors)
    finish_streaming()


@njit(cache=True, parallel=True)
def assemble_in_parts(batch: tuple[Any, ...], parts: int) -> None:
    """Do what `assemble` does, on `parts` threads."""
    pixels, starts, labels, affine, plan, first, images, targets = batch
    for part in prange(parts):
        assemble((pixels, starts, labels, affine, plan, first, images, targets), int64(part), parts)
