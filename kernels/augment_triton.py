"""Batch assembly on the GPU for plans that resize, jitter colours or cut out.

It computes what augment_cpu.py does, and resize_cpu.py derives the filter. A program holds a block
of pixels as [BLOCK, 4], whose last channel is unused.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastgcil.kernels import layout
from fastgcil.kernels.batch_triton import BOX_X, BOX_Y, PARTNER, ROW, VIEW, WEIGHT
from fastgcil.kernels.triton_options import OPTIONS

SOURCE_WIDTH = tl.constexpr(layout.SOURCE_WIDTH)
SOURCE_Y = tl.constexpr(layout.SOURCE_Y)
SOURCE_X = tl.constexpr(layout.SOURCE_X)
RESIZED_HEIGHT = tl.constexpr(layout.RESIZED_HEIGHT)
RESIZED_WIDTH = tl.constexpr(layout.RESIZED_WIDTH)
CUTOUT_Y = tl.constexpr(layout.CUTOUT_Y)
CUTOUT_X = tl.constexpr(layout.CUTOUT_X)
JITTER_ORDER = tl.constexpr(layout.JITTER_ORDER)
CONTRAST = tl.constexpr(layout.CONTRAST)
SATURATION = tl.constexpr(layout.SATURATION)
ALL_COLUMNS = tl.constexpr(layout.ALL_COLUMNS)
RED, GREEN, BLUE = map(tl.constexpr, layout.GREY)

PIXELS_PER_PROGRAM = 256


@triton.jit
def _first_tap(
    position: tl.tensor, box: tl.tensor, resized: tl.tensor, COUNT: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """Return, along one axis, the first source pixel of each position's filter.

    With it come that pixel's signed distance from the filter's centre, the step in distance from
    one source pixel to the next, and the distance at which weights reach 0.
    """
    length = (box >> 16) - (box & 0xFFFF)
    reach = 2 * tl.maximum(length, resized)
    margin = (resized - COUNT) >> 1
    margin += (resized - COUNT) & margin & 1  # torchvision rounds a half to the even number.
    centre = (2 * (position + margin) + 1).to(tl.int64) * length
    first = tl.maximum(centre - reach + resized, 0) // (2 * resized)
    distance = ((2 * first + 1) * resized - centre).to(tl.int32)
    return first.to(tl.int32) + (box & 0xFFFF), distance, 2 * resized, reach


@triton.jit
def _resized(
    pixels: tl.tensor,
    starts: tl.tensor,
    entry: tl.tensor,
    y: tl.tensor,
    x: tl.tensor,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
) -> tl.tensor:
    """Return the levels at (y, x) of an entry's resized, shifted and flipped image."""
    channel = tl.arange(0, 4)[None, :]
    view, box_y, box_x = tl.load(entry + VIEW), tl.load(entry + SOURCE_Y), tl.load(entry + SOURCE_X)
    y += view.to(tl.int8).to(tl.int32)
    x = tl.where(view >> 16 != 0, WIDTH - 1 - x, x) + (view >> 8).to(tl.int8).to(tl.int32)
    inside = (y >= 0) & (y < HEIGHT) & (x >= 0) & (x < WIDTH)
    top, distance_y, step_y, reach_y = _first_tap(y, box_y, tl.load(entry + RESIZED_HEIGHT), HEIGHT)
    left, distance_x, step_x, reach_x = _first_tap(x, box_x, tl.load(entry + RESIZED_WIDTH), WIDTH)
    image = pixels + tl.load(starts + tl.load(entry + ROW))
    source_width = tl.load(entry + SOURCE_WIDTH)

    total, total_weight = tl.zeros((y.shape[0], 4), tl.float32), tl.zeros(y.shape, tl.float32)
    j = 0
    while j * step_y < 2 * reach_y:
        weight_y = tl.maximum(reach_y - tl.abs(distance_y + j * step_y), 0).to(tl.float32)
        weight_y = tl.where(inside & (top + j < box_y >> 16), weight_y, 0.0)
        i = 0
        while i * step_x < 2 * reach_x:
            weight_x = tl.maximum(reach_x - tl.abs(distance_x + i * step_x), 0).to(tl.float32)
            weight = tl.where(left + i < box_x >> 16, weight_y * weight_x, 0.0)
            offset = ((top + j) * source_width + left + i) * 3 + channel
            levels = tl.load(image + offset, mask=(weight > 0) & (channel < 3), other=0)
            total += weight * levels.to(tl.float32)
            total_weight += weight
            i += 1
        j += 1
    return total / tl.maximum(total_weight, 1.0)


@triton.jit
def _grey(levels: tl.tensor) -> tl.tensor:
    channel = tl.arange(0, 4)[None, :]
    shares = tl.where(channel == 0, RED, tl.where(channel == 1, GREEN, (channel == 2) * BLUE))
    return tl.sum(levels * shares, 1, keep_dims=True)


@triton.jit
def _jitter(levels: tl.tensor, entry: tl.tensor, mean: tl.tensor, UNTIL: tl.constexpr) -> tl.tensor:
    """Apply an entry's factors in their order, and stop before that of the column `UNTIL`."""
    order = tl.load(entry + JITTER_ORDER)
    column = order & 0xFF
    while column != UNTIL:
        factor = tl.load(entry + column).to(tl.float32, bitcast=True)
        other = tl.where(column == SATURATION, _grey(levels), (column == CONTRAST) * mean)
        levels = tl.minimum(tl.maximum(factor * levels + (1 - factor) * other, 0.0), 255.0)
        order >>= 8
        column = order & 0xFF
    return levels


@triton.jit
def _in_box(y: tl.tensor, x: tl.tensor, box_y: tl.tensor, box_x: tl.tensor) -> tl.tensor:
    in_rows = (y >= (box_y & 0xFFFF)) & (y < (box_y >> 16))
    return in_rows & (x >= (box_x & 0xFFFF)) & (x < (box_x >> 16))


@triton.jit
def _view(
    pixels: tl.tensor,
    starts: tl.tensor,
    affine: tl.tensor,
    entry: tl.tensor,
    mean: tl.tensor,
    y: tl.tensor,
    x: tl.tensor,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
) -> tl.tensor:
    """Return the values at (y, x) of an entry's view, given its mean grey."""
    levels = _jitter(_resized(pixels, starts, entry, y, x, HEIGHT, WIDTH), entry, mean, 0)
    channel = tl.arange(0, 4)[None, :] % 3
    values = levels * tl.load(affine + channel) + tl.load(affine + 3 + channel)
    cut_out = _in_box(y, x, tl.load(entry + CUTOUT_Y), tl.load(entry + CUTOUT_X))
    return tl.where(cut_out, 0.0, values)


@triton.jit(do_not_specialize=["first", "stride"], do_not_specialize_on_alignment=["cursor"])
def grey_kernel(
    pixels: tl.tensor,
    starts: tl.tensor,
    plan: tl.tensor,
    cursor: tl.tensor,
    greys: tl.tensor,
    first: tl.tensor,
    stride: tl.tensor,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Write block j's share of image i's mean grey, as the contrast step sees it, to `greys[i, j]`.

    `augment_kernel` describes the arguments.
    """
    step = tl.load(cursor)
    if step < 0:
        return
    image = tl.program_id(0).to(tl.int64)
    entry = plan + (first + step * stride + image) * ALL_COLUMNS
    pixel = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[:, None]
    levels = _resized(pixels, starts, entry, pixel // WIDTH, pixel % WIDTH, HEIGHT, WIDTH)
    if tl.load(entry + JITTER_ORDER) != 0:
        levels = _jitter(levels, entry, 0.0, CONTRAST)
    share = tl.sum(tl.where(pixel < HEIGHT * WIDTH, _grey(levels), 0.0)) / (HEIGHT * WIDTH)
    tl.store(greys + image * tl.num_programs(1) + tl.program_id(1), share)


@triton.jit(do_not_specialize=["first", "stride"], do_not_specialize_on_alignment=["cursor"])
def augment_kernel(
    pixels: tl.tensor,
    starts: tl.tensor,
    labels: tl.tensor,
    affine: tl.tensor,
    plan: tl.tensor,
    cursor: tl.tensor,
    means: tl.tensor,
    images: tl.tensor,
    targets: tl.tensor,
    first: tl.tensor,
    stride: tl.tensor,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    CLASSES: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Assemble one batch. Program (i, j) writes block j of image i's pixels and of its target.

    The arguments are those of `batch_triton.assemble_kernel`, but for these:

    Args:
        pixels: uint8 [bytes], which holds each image at its own shape.
        plan: int32 [entries, ALL_COLUMNS].
        means: float32 [n], each image's mean grey. It is None if no contrast is changed.
        BLOCK: The number of pixels that one program writes.
    """
    step = tl.load(cursor)
    if step < 0:
        return
    image = tl.program_id(0).to(tl.int64)
    pixel = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[:, None]
    y, x, channel = pixel // WIDTH, pixel % WIDTH, tl.arange(0, 4)[None, :]

    entry = plan + (first + step * stride + image) * ALL_COLUMNS
    label = tl.load(labels + tl.load(entry + ROW))
    mean = 0.0 if means is None else tl.load(means + image)
    values = _view(pixels, starts, affine, entry, mean, y, x, HEIGHT, WIDTH)
    if CLASSES == 0:
        tl.store(targets + image, label, mask=tl.program_id(1) == 0)
    else:
        offset = tl.load(entry + PARTNER)
        partner = entry + offset * ALL_COLUMNS
        weight = tl.load(entry + WEIGHT).to(tl.float32, bitcast=True)
        if weight != 1:
            partner_mean = 0.0 if means is None else tl.load(means + image + offset)
            others = _view(pixels, starts, affine, partner, partner_mean, y, x, HEIGHT, WIDTH)
            box_y, box_x = tl.load(entry + BOX_Y), tl.load(entry + BOX_X)
            share = tl.where(box_y == 0, weight, tl.where(_in_box(y, x, box_y, box_x), 0.0, 1.0))
            values = share * values + (1 - share) * others
        partner_label = tl.load(labels + tl.load(partner + ROW))
        probability = (pixel == label) * weight + (pixel == partner_label) * (1 - weight)
        tl.store(targets + image * CLASSES + pixel, probability, mask=pixel < CLASSES)

    output = images + (image * (HEIGHT * WIDTH) + pixel) * 3 + channel
    tl.store(output, values, mask=(pixel < HEIGHT * WIDTH) & (channel < 3))


def assemble(
    pixels: Tensor,
    starts: Tensor,
    labels: Tensor,
    affine: Tensor,
    plan: Tensor,
    cursor: Tensor,
    images: Tensor,
    targets: Tensor,
    first: int,
    stride: int,
    contrast: bool,
) -> None:
    """Launch `augment_kernel`, and before it `grey_kernel` if the plan may change the contrast."""
    count, height, width, _ = images.shape
    means, block = None, PIXELS_PER_PROGRAM
    if contrast:
        greys = images.new_empty((count, triton.cdiv(height * width, block)), dtype=torch.float32)
        grey_kernel[tuple(greys.shape)](
            pixels, starts, plan, cursor, greys, first, stride, height, width, block, **OPTIONS
        )
        means = greys.sum(1)
    classes = targets.shape[1] if targets.ndim == 2 else 0
    tensors = pixels, starts, labels, affine, plan, cursor, means, images, targets
    augment_kernel[count, triton.cdiv(max(height * width, classes), block)](
        *tensors, first, stride, height, width, classes, block, **OPTIONS
    )
