"""Both heads and the cross-entropy, in float32.

A head's parameters are its weights [classes, width], and then its biases or its one scale.
"""

import triton
import triton.language as tl

from fastgcil.kernels.resnet.norms import WIDTH

IMAGES = tl.constexpr(32)  # To a program.
CLASS_BLOCK = tl.constexpr(32)
LEAST_NORM = tl.constexpr(1e-12)


@triton.jit
def _product(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """Three passes through the tensor cores keep float32's precision."""
    return tl.dot(a, b, input_precision="tf32x3")


@triton.jit
def _rows(matrix: tl.tensor, row: tl.tensor, rows: tl.tensor, cosine: tl.tensor) -> tl.tuple:
    """Rows of features or weights, of length one under the cosine head, and what divided them."""
    at = matrix + row[:, None] * WIDTH + tl.arange(0, WIDTH)[None, :]
    x = tl.load(at, mask=row[:, None] < rows, other=0)
    norm = tl.where(cosine, tl.maximum(tl.sqrt(tl.sum(x * x, 1)), LEAST_NORM), 1)[:, None]
    return x / norm, norm


@triton.jit
def _through_norm(
    gradient: tl.tensor, unit: tl.tensor, norm: tl.tensor, cosine: tl.tensor
) -> tl.tensor:
    """The gradient of what `_rows` loaded, from that of what it returned."""
    return tl.where(
        cosine, (gradient - unit * tl.sum(gradient * unit, 1)[:, None]) / norm, gradient
    )


@triton.jit
def logits_kernel(
    features: tl.tensor,
    logits: tl.tensor,
    weights: tl.tensor,
    cosines: tl.tensor,
    counts: tl.tensor,
    owners: tl.tensor,
    scratch_stride: tl.tensor,
    weight_stride: tl.tensor,
    CLASSES: tl.constexpr,
) -> None:
    each, image = tl.program_id(1).to(tl.int64), tl.program_id(0) * IMAGES + tl.arange(0, IMAGES)
    count, owner = tl.load(counts + each), tl.load(owners + each).to(tl.int64)
    if tl.program_id(0) * IMAGES >= count:
        return
    scratch, cosine = each * scratch_stride, tl.load(cosines + owner) != 0
    weights += owner * weight_stride
    x, _ = _rows(features + scratch, image, count, cosine)
    label = tl.program_id(2) * CLASS_BLOCK + tl.arange(0, CLASS_BLOCK)
    w, _ = _rows(weights, label, CLASSES, cosine)
    last = tl.load(weights + CLASSES * WIDTH + tl.where(cosine, 0, label), mask=label < CLASSES)
    product = _product(x, tl.trans(w))
    tl.store(
        logits + scratch + image[:, None] * CLASSES + label[None, :],
        tl.where(cosine, product * last[None, :], product + last[None, :]),
        mask=(image[:, None] < count) & (label[None, :] < CLASSES),
    )


@triton.jit
def cross_entropy_kernel(
    logits: tl.tensor,
    targets: tl.tensor,  # Probabilities.
    slopes: tl.tensor,  # The scaled loss's gradient in the logits.
    losses: tl.tensor,  # Each image's part of the mean.
    seen: tl.tensor,
    scales: tl.tensor,
    custom: tl.tensor,  # For each run: whether its method has a loss of its own.
    counts: tl.tensor,
    owners: tl.tensor,
    scratch_stride: tl.tensor,
    CLASSES: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    each, image = tl.program_id(1).to(tl.int64), tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    count, owner = tl.load(counts + each), tl.load(owners + each)
    if (tl.program_id(0) * ROWS >= count) | (tl.load(custom + owner) != 0):
        return
    label = tl.arange(0, BLOCK)[None, :]
    at = each * scratch_stride + image[:, None] * CLASSES + label
    present = (image[:, None] < count) & (label < CLASSES)
    known = tl.load(seen + owner * CLASSES + label, mask=label < CLASSES, other=0) != 0
    z = tl.where(known, tl.load(logits + at, mask=present, other=0), float("-inf"))
    target = tl.load(targets + at, mask=present, other=0)
    z -= tl.max(z, 1)[:, None]
    power = tl.exp(z)
    total = tl.sum(power, 1)[:, None]
    loss = tl.sum(target * (tl.log(total) - tl.where(known, z, 0)), 1) / count
    tl.store(losses + each * scratch_stride + image, loss, mask=image < count)
    slope = (power / total - target) * (tl.load(scales + owner) / count)
    tl.store(slopes + at, slope, mask=present)


@triton.jit
def head_backward_kernel(
    features: tl.tensor,
    slopes: tl.tensor,
    result: tl.tensor,  # The features' gradient. A loss of a method's own has put its part there.
    shares: tl.tensor,
    weights: tl.tensor,
    cosines: tl.tensor,
    custom: tl.tensor,
    counts: tl.tensor,
    owners: tl.tensor,
    scratch_stride: tl.tensor,
    weight_stride: tl.tensor,
    CLASSES: tl.constexpr,
    SIZE: tl.constexpr,  # Of a share.
) -> None:
    each, image = tl.program_id(1).to(tl.int64), tl.program_id(0) * IMAGES + tl.arange(0, IMAGES)
    count, owner = tl.load(counts + each), tl.load(owners + each).to(tl.int64)
    if tl.program_id(0) * IMAGES >= count:
        return
    scratch, cosine = each * scratch_stride, tl.load(cosines + owner) != 0
    weights += owner * weight_stride
    shares += scratch + tl.program_id(0) * SIZE
    channel, present = tl.arange(0, WIDTH)[None, :], image[:, None] < count
    scale = tl.where(cosine, tl.load(weights + CLASSES * WIDTH), 1)
    x, x_norm = _rows(features + scratch, image, count, cosine)
    to_x, to_scale = tl.zeros((IMAGES, WIDTH), tl.float32), tl.zeros((CLASS_BLOCK,), tl.float32)
    for first in tl.range(0, SIZE - CLASSES * WIDTH, CLASS_BLOCK, num_stages=1):
        label = first + tl.arange(0, CLASS_BLOCK)
        at = slopes + scratch + image[:, None] * CLASSES + label[None, :]
        slope = tl.load(at, mask=present & (label[None, :] < CLASSES), other=0)
        w, w_norm = _rows(weights, label, CLASSES, cosine)
        to_x += _product(slope, w)
        to_w = _product(tl.trans(slope), x)
        to_scale += tl.sum(to_w * w, 1)
        to_w = _through_norm(to_w * scale, w, w_norm, cosine)
        tl.store(shares + label[:, None] * WIDTH + channel, to_w, mask=label[:, None] < CLASSES)
        to_bias = tl.where(cosine, 0, tl.sum(slope, 0))
        tl.store(shares + CLASSES * WIDTH + label, to_bias, mask=(label > 0) | ~cosine)
    tl.store(shares + CLASSES * WIDTH, tl.sum(to_scale), mask=cosine)
    result += scratch + image[:, None] * WIDTH + channel
    direct = tl.load(result, mask=present & (tl.load(custom + owner) != 0), other=0)
    tl.debug_barrier()
    tl.store(result, direct + _through_norm(to_x * scale, x, x_norm, cosine), mask=present)
