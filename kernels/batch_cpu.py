"""Batch assembly on the CPU: gather, crop, flip, mix, normalise and targets in one Numba pass.

Indices into pixels are unsigned. A signed one brings a wrap-around test into the loop, and LLVM
then leaves the loop scalar.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import int64, njit, prange, types, uint64
from numba.extending import intrinsic
from numpy.typing import NDArray

from fastgcil.kernels.layout import BOX_X, BOX_Y, CUT_COLUMNS, PARTNER, ROW, VIEW, WEIGHT

Array = NDArray[Any]

LINE = 64  # Bytes in a cache line.
RUN = 8  # Pixels in one vector move.
SPAN = 768  # Values normalised in one loop: whole pixels, whole vectors, and small enough for L1.


def _mover(pixel_order: range) -> Any:
    """An intrinsic that copies RUN pixels in this order. LLVM doesn't find the mirror's shuffle."""
    lanes = [3 * pixel + channel for pixel in pixel_order for channel in range(3)]

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        vector = ir.VectorType(ir.IntType(8), len(lanes))

        def address(position: int) -> Any:
            array = context.make_array(signature.args[position])
            data = array(context, builder, arguments[position]).data
            return builder.bitcast(
                builder.gep(data, [arguments[position + 1]]), vector.as_pointer()
            )

        pixels = builder.load(address(2), align=1)
        order = ir.Constant(ir.VectorType(ir.IntType(32), len(lanes)), lanes)
        builder.store(builder.shuffle_vector(pixels, pixels, order), address(0), align=1)

    def move(_: Any, target: Any, to: Any, source: Any, at: Any) -> Any:
        return types.void(target, types.int64, source, types.int64), emit

    return intrinsic(move)


@intrinsic
def _prefetch(_: Any, array: Any, at: Any) -> Any:
    """Ask for a byte's cache line. It never faults, whatever the address."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        data = context.make_array(signature.args[0])(context, builder, arguments[0]).data
        address, word = builder.gep(data, [arguments[1]]), ir.IntType(32)
        form = ir.FunctionType(ir.VoidType(), [address.type, word, word, word])
        prefetch = builder.module.declare_intrinsic("llvm.prefetch", [address.type], form)
        builder.call(prefetch, [address, word(0), word(2), word(1)])  # A read of data, into L2.

    return types.void(array, types.int64), emit


_copy_run = _mover(range(RUN))
_mirror_run = _mover(range(RUN - 1, -1, -1))


@njit(cache=True)
def _crop(tile: Array, pixels: Array, start: int, view: int, height: int, width: int) -> None:
    """Fill `tile` with the view of the image at `start`, black outside the image."""
    down, right, mirrored = int64(np.int8(view)), int64(np.int8(view >> 8)), view >> 16
    if down or right:
        tile[:] = 0
    count = width - abs(right)
    left = max(0, right if mirrored else -right)
    for y in range(max(0, -down), min(height, height - down)):
        to = 3 * (y * width + left)
        at = start + 3 * ((y + down) * width + max(0, right))
        if count < RUN:
            for x in range(count):
                origin = at + 3 * (count - 1 - x if mirrored else x)
                for channel in range(3):
                    tile[to + 3 * x + channel] = pixels[origin + channel]
        elif mirrored:
            last = 3 * (count - RUN)
            for x in range(0, last, 3 * RUN):
                _mirror_run(tile, to + x, pixels, at + last - x)
            _mirror_run(tile, to + last, pixels, at)
        else:
            last = 3 * (count - RUN)
            for x in range(0, last, 3 * RUN):
                _copy_run(tile, to + x, pixels, at + x)
            _copy_run(tile, to + last, pixels, at + last)


@njit(cache=True)
def _target(targets: Array, image: int, label: int, other: int, weight: float) -> None:
    if targets.ndim == 1:
        targets[image] = label
    else:
        targets[image, :] = 0
        targets[image, label] = weight
        targets[image, other] += np.float32(1) - weight


@njit(cache=True)
def _chains(plan: Array, first: int, count: int) -> Array:
    """An order that goes from each image to its partner, whose crop is then at hand."""
    order, visited = np.empty(count, np.int64), np.zeros(count, np.bool_)
    length = 0
    for start in range(count):
        image = start
        while 0 <= image < count and not visited[image]:
            order[length], visited[image] = image, True
            length += 1
            image += plan[first + image, PARTNER]
    return order


@njit(cache=True, nogil=True, fastmath={"contract"})
def assemble(batch: tuple[Any, ...]) -> None:
    """Serve a plan from line `first` into images [n, H, W, 3] and targets [n] or [n, classes]."""
    pixels, starts, labels, affine, plan, first, images, targets = batch
    count, height, width, _ = images.shape
    size = height * width * 3
    values = images.reshape(count * size)
    weights = plan.view(np.float32)
    own, other = np.empty(size, np.uint8), np.empty(size, np.uint8)
    scale, shift = np.empty(SPAN, np.float32), np.empty(SPAN, np.float32)
    for pixel in range(uint64(SPAN // 3)):
        for channel in range(uint64(3)):
            scale[uint64(3) * pixel + channel] = affine[0, channel]
            shift[uint64(3) * pixel + channel] = affine[1, channel]

    order = _chains(plan, first, count)
    cropped = -1  # The line that `other` holds.
    for position, image in enumerate(order):
        line = first + image
        partner = line + plan[line, PARTNER]
        weight = weights[line, WEIGHT]
        rest = np.float32(1) - weight
        if cropped == line:
            own, other = other, own
        else:
            _crop(own, pixels, starts[plan[line, ROW]], plan[line, VIEW], height, width)
        cropped = partner if rest else -1
        if rest:
            _crop(other, pixels, starts[plan[partner, ROW]], plan[partner, VIEW], height, width)
        cut = plan.shape[1] == CUT_COLUMNS
        if cut:
            for y in range(plan[line, BOX_Y] & 0xFFFF, plan[line, BOX_Y] >> 16):
                begin = uint64(3 * (y * width + (plan[line, BOX_X] & 0xFFFF)))
                for i in range(begin, uint64(3 * (y * width + (plan[line, BOX_X] >> 16)))):
                    own[i] = other[i]

        # Rows lie all over the store, so the next one to be cropped is fetched meanwhile.
        coming = first + order[min(position + 1, len(order) - 1)]
        ahead = starts[plan[coming + plan[coming, PARTNER], ROW]]
        for done in range(0, size, SPAN):
            for offset in range(done, done + SPAN, LINE):
                _prefetch(pixels, ahead + offset)
            at, to, span = uint64(done), uint64(image * size + done), uint64(min(SPAN, size - done))
            if rest and not cut:
                for i in range(span):
                    base = np.float32(other[at + i])
                    mixed = weight * (np.float32(own[at + i]) - base) + base
                    values[to + i] = mixed * scale[i] + shift[i]
            else:
                for i in range(span):
                    values[to + i] = np.float32(own[at + i]) * scale[i] + shift[i]

        _target(targets, image, labels[plan[line, ROW]], labels[plan[partner, ROW]], weight)


@njit(cache=True, parallel=True)
def assemble_in_parts(batch: tuple[Any, ...], parts: int) -> None:
    """The same, shared among this many threads.

    Each takes one range of the batch, and so rewrites the memory that is in its own cache.
    """
    pixels, starts, labels, affine, plan, first, images, targets = batch
    for part in prange(parts):
        low, high = int64(part) * len(images) // parts, (int64(part) + 1) * len(images) // parts
        own_images, own_targets = images[low:high], targets[low:high]
        assemble((pixels, starts, labels, affine, plan, first + low, own_images, own_targets))
