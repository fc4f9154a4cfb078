"""Batch assembly on the GPU: gather, crop, flip, mix, normalise and targets in one launch."""

import triton
import triton.language as tl
from torch import Tensor

from fastgcil.kernels import layout
from fastgcil.kernels.triton_options import OPTIONS

ROW = tl.constexpr(layout.ROW)
VIEW = tl.constexpr(layout.VIEW)
PARTNER = tl.constexpr(layout.PARTNER)
WEIGHT = tl.constexpr(layout.WEIGHT)
BOX_Y = tl.constexpr(layout.BOX_Y)
BOX_X = tl.constexpr(layout.BOX_X)
CUT_COLUMNS = tl.constexpr(layout.CUT_COLUMNS)

VALUES_PER_PROGRAM = 1024


@triton.jit
def _load_crop(
    pixels: tl.tensor,
    starts: tl.tensor,
    entry: tl.tensor,
    y: tl.tensor,
    x: tl.tensor,
    channel: tl.tensor,
    in_image: tl.tensor,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
) -> tl.tensor:
    """Load the values at (y, x, channel) of an entry's crop. Those in the padding are 0."""
    view = tl.load(entry + VIEW)
    y += view.to(tl.int8).to(tl.int32)
    x = tl.where(view >> 16 != 0, WIDTH - 1 - x, x) + (view >> 8).to(tl.int8).to(tl.int32)
    inside = in_image & (y >= 0) & (y < HEIGHT) & (x >= 0) & (x < WIDTH)
    image = pixels + tl.load(starts + tl.load(entry + ROW))
    return tl.load(image + ((y * WIDTH + x) * 3 + channel), mask=inside, other=0).to(tl.float32)


@triton.jit(do_not_specialize=["first", "stride"], do_not_specialize_on_alignment=["cursor"])
def assemble_kernel(
    pixels: tl.tensor,
    starts: tl.tensor,
    labels: tl.tensor,
    affine: tl.tensor,
    plan: tl.tensor,
    cursor: tl.tensor,
    images: tl.tensor,
    targets: tl.tensor,
    first: tl.tensor,
    stride: tl.tensor,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    COLUMNS: tl.constexpr,
    CLASSES: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Assemble one batch. Program (i, j) writes block j of image i's values and of its target.

    With a and b the crops of an entry and of its partner, and w the entry's lambda:

        image = (w (a - b) + b) * scale + shift
        target = w onehot(label) + (1 - w) onehot(partner's label)

    Under CutMix, the image takes b inside the box and a outside it, and is normalised likewise.

    Args:
        pixels: uint8 [bytes], which holds each image as [HEIGHT, WIDTH, 3].
        starts: int64 [rows], each image's offset in `pixels`.
        labels: int64 [rows].
        affine: float32 [2, 3], each channel's scale and then its shift.
        plan: int32 [entries, COLUMNS], as layout.py describes.
        cursor: int64 [1], the step's number. It is read from memory so that a CUDA graph can serve
            another batch at each replay. If it is negative, nothing is written.
        images: The output, [n, HEIGHT, WIDTH, 3] of any float type.
        targets: The output, float32 [n, CLASSES] probabilities or int64 [n] class ids.
        first: The index in `plan` of the batch's first entry at step 0.
        stride: The number of entries from one step's batch to the next.
        HEIGHT: An image's height.
        WIDTH: An image's width.
        COLUMNS: The plan's width, which tells CutMix from mixup.
        CLASSES: The number of classes, or 0 for class ids and no mixing.
        BLOCK: The number of values that one program writes.
    """
    step = tl.load(cursor)
    if step < 0:
        return
    image = tl.program_id(0).to(tl.int64)
    index = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    in_image = index < HEIGHT * WIDTH * 3
    y, x, channel = index // (WIDTH * 3), index // 3 % WIDTH, index % 3

    entry = plan + (first + step * stride + image) * COLUMNS
    label = tl.load(labels + tl.load(entry + ROW))
    value = _load_crop(pixels, starts, entry, y, x, channel, in_image, HEIGHT, WIDTH)
    if CLASSES == 0:
        tl.store(targets + image, label, mask=tl.program_id(1) == 0)
    else:
        partner = entry + tl.load(entry + PARTNER) * COLUMNS
        weight = tl.load(entry + WEIGHT).to(tl.float32, bitcast=True)
        partner_value = _load_crop(pixels, starts, partner, y, x, channel, in_image, HEIGHT, WIDTH)
        if COLUMNS == CUT_COLUMNS:
            box_y, box_x = tl.load(entry + BOX_Y), tl.load(entry + BOX_X)
            in_rows = (y >= (box_y & 0xFFFF)) & (y < (box_y >> 16))
            in_columns = (x >= (box_x & 0xFFFF)) & (x < (box_x >> 16))
            value = tl.where(in_rows & in_columns, partner_value, value)
        else:
            value = tl.fma(weight, value - partner_value, partner_value)
        partner_label = tl.load(labels + tl.load(partner + ROW))
        probability = tl.where(index == label, weight, 0) + tl.where(
            index == partner_label, 1 - weight, 0
        )
        tl.store(targets + image * CLASSES + index, probability, mask=index < CLASSES)

    value = tl.fma(value, tl.load(affine + channel), tl.load(affine + 3 + channel))
    tl.store(images + image * (HEIGHT * WIDTH * 3) + index, value, mask=in_image)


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
) -> None:
    """Launch `assemble_kernel`, which describes the arguments."""
    count, height, width, _ = images.shape
    classes = targets.shape[1] if targets.ndim == 2 else 0
    grid = (count, triton.cdiv(max(height * width * 3, classes), VALUES_PER_PROGRAM))
    assemble_kernel[grid](
        pixels,
        starts,
        labels,
        affine,
        plan,
        cursor,
        images,
        targets,
        first,
        stride,
        height,
        width,
        plan.shape[1],
        classes,
        VALUES_PER_PROGRAM,
        **OPTIONS,
    )
