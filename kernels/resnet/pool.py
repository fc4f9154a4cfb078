"""From the last layer's raw output to pooled features, or back. A program has one image."""

import triton
import triton.language as tl

from fastgcil.kernels.resnet import norms, windows
from fastgcil.kernels.resnet.norms import SCALE, SHIFT, WIDTH

PIXELS = tl.constexpr(64)


@triton.jit
def pool_kernel(
    raw: tl.tensor,
    shortcut: tl.tensor,
    result: tl.tensor,  # Going backward: the gradient of the normalised output.
    features: tl.tensor,  # Going backward: their gradient.
    record: tl.tensor,
    sums: tl.tensor,
    cosine: tl.tensor,  # For each run. That head's features are not rectified.
    arrivals: tl.tensor,
    counts: tl.tensor,
    owners: tl.tensor,
    value_stride: tl.tensor,
    scratch_stride: tl.tensor,
    pitch: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    SHORTCUT: tl.constexpr,
    BACKWARD: tl.constexpr,
) -> None:
    image, each, channel = tl.program_id(0), tl.program_id(1).to(tl.int64), tl.arange(0, WIDTH)
    count = tl.load(counts + each)
    if image >= count:
        return
    values, scratch = each * value_stride, each * scratch_stride
    signed = tl.load(cosine + tl.load(owners + each)) != 0
    scale = norms.coefficient(record + scratch, SCALE, channel)
    shift = norms.coefficient(record + scratch, SHIFT, channel)
    features += scratch + image * WIDTH
    if BACKWARD:
        share = tl.load(features + channel)[None, :] / (ROWS * COLUMNS)
    total, products = windows.zeros(PIXELS, WIDTH), windows.zeros(PIXELS, WIDTH)
    for first in range(0, ROWS * COLUMNS, PIXELS):
        pixel = first + tl.arange(0, PIXELS)[:, None]
        start, inside = pixel // COLUMNS * pitch, (pixel < ROWS * COLUMNS) & (channel[None, :] >= 0)
        at = (image * COLUMNS + pixel % COLUMNS) * WIDTH + channel[None, :]
        y = tl.load(raw + values + start + at, mask=inside, other=0).to(tl.float32)
        x = tl.where(inside, norms.affine(y, scale, shift), 0) + windows.load_shortcut(
            shortcut + values, start, at, channel[None, :], inside, SHORTCUT, WIDTH
        )
        if BACKWARD:
            gradient = tl.where(inside & (signed | (x > 0)), share, 0).to(tl.float16)
            tl.store(result + values + start + at, gradient, mask=inside)
            total += gradient.to(tl.float32)
            products += gradient.to(tl.float32) * y
        else:
            total += tl.where(signed, x, norms.rectify(x))
    if BACKWARD:
        norms.store_sums(sums + scratch, image * WIDTH + channel, total, products, WIDTH)
        if norms.is_last(arrivals + each, count):
            norms.finish_backward(
                record + scratch, sums + scratch, count, count * (ROWS * COLUMNS), WIDTH
            )
    else:
        tl.store(features + channel, tl.sum(total, 0) / (ROWS * COLUMNS))
