"""A convolution that applies the last BatchNorm, shortcut and ReLU as it loads."""

import triton
import triton.language as tl

from fastgcil.kernels.resnet import norms, windows
from fastgcil.kernels.resnet.norms import SCALE, SHIFT
from fastgcil.kernels.resnet.windows import BLOCK, IMAGE, NONE


@triton.jit(do_not_specialize=["training"])
def forward_kernel(
    source: tl.tensor,  # The images, or the last layer's raw output.
    shortcut: tl.tensor,
    kept: tl.tensor,  # Where a block's input is stored.
    raw: tl.tensor,  # This layer's output.
    before: tl.tensor,  # The last layer's record.
    record: tl.tensor,
    sums: tl.tensor,
    halves: tl.tensor,  # The filter in fp16.
    parameters: tl.tensor,  # This layer's BatchNorm's.
    arrivals: tl.tensor,
    counts: tl.tensor,
    owners: tl.tensor,
    value_stride: tl.tensor,
    scratch_stride: tl.tensor,
    weight_stride: tl.tensor,
    pitch: tl.tensor,  # From one row to the next.
    training: tl.tensor,
    F: tl.constexpr,
) -> None:
    each = tl.program_id(1).to(tl.int64)
    count, owner = tl.load(counts + each), tl.load(owners + each).to(tl.int64)
    lines = count * F.positions
    tiles = tl.cdiv(lines, F.lines)
    tile, line, top, columns = windows.locate(F)
    if tile >= tiles:
        return
    values, scratch = each * value_stride, each * scratch_stride
    own = line * F.own_step + columns[None, :]
    weights = windows.filters(halves + owner * weight_stride, columns, F)
    scales: tl.tuple = ()
    shifts: tl.tuple = ()
    if F.entry != IMAGE:
        for chunk in tl.static_range(tl.constexpr(F.chunks)):
            channels = windows.window_channels(chunk, F)
            scales += (norms.coefficient(before + scratch, SCALE, channels),)
            shifts += (norms.coefficient(before + scratch, SHIFT, channels),)

    zero = windows.zeros(F.lines, F.columns)
    above, level, total, squares = zero, zero, norms.fold(zero), norms.fold(zero)
    for turn in tl.range(F.band + 2, num_stages=F.stages):
        row = top + turn - 1
        exists, below = (row >= 0) & (row < F.height), zero
        for chunk in tl.static_range(tl.constexpr(F.chunks)):
            index, inside = windows.window(line, lines, chunk, F)
            inside &= exists
            at = line * F.read_step + index
            if F.entry == IMAGE:
                at = windows.in_images(line, row, F) + index
                x = tl.load(source + values + at, mask=inside, other=0)
            else:
                x = tl.load(source + (values + row * pitch) + at, mask=inside, other=0)
                wide = norms.affine(x, scales[chunk], shifts[chunk])
                if F.shortcut != NONE:
                    wide += windows.load_shortcut(
                        shortcut + values,
                        row * pitch,
                        at,
                        windows.window_channels(chunk, F)[None, :],
                        inside,
                        F.shortcut,
                        F.read_channels,
                    )
                x = norms.rectify(norms.padded(wide, inside))
            if F.entry == BLOCK:
                _keep(
                    kept + (values + row * pitch) + at,
                    x,
                    inside & (turn > 0) & (turn <= F.band),
                    chunk,
                    F,
                )
            above = tl.dot(x, weights[3 * chunk + 2], above)
            level = tl.dot(x, weights[3 * chunk + 1], level)
            below = tl.dot(x, weights[3 * chunk], below)
        finished = (turn >= 2) & (row <= F.height) & ((row - 1) % F.stride == 0)
        done = raw + (values + (row - 1) // F.stride * pitch) + own
        tl.store(done, above.to(tl.float16), mask=(line < lines) & finished)
        total += norms.fold(above) * finished.to(tl.float32)
        squares += norms.fold(above * above) * finished.to(tl.float32)
        above, level = (
            windows.handed_on(level, row >= top),
            windows.handed_on(below, row + 1 < top + F.band),
        )

    if training:
        place = tl.program_id(0) // F.slices * F.own_step + columns
        norms.store_sums(sums + scratch, place, total, squares, F.own_channels)
        if norms.is_last(arrivals + each, tiles * (F.bands * F.slices)):
            norms.finish_forward(
                record + scratch,
                parameters + owner * weight_stride,
                sums + scratch,
                tiles * (F.bands * F.copies),
                lines * (F.copies * F.height // F.stride),
                F.own_channels,
            )


@triton.jit
def _keep(
    at: tl.tensor, x: tl.tensor, wanted: tl.tensor, chunk: tl.constexpr, F: tl.constexpr
) -> None:
    """Store the part of a window that is the line's own, so that each value is stored once."""
    if (chunk + 1) * F.depth > F.left and chunk * F.depth < F.left + F.read_step:
        index = chunk * F.depth + tl.arange(0, F.depth)[None, :]
        own = (index >= F.left) & (index < F.left + F.read_step)
        tl.store(at, x, mask=wanted & own & (tl.program_id(0) % F.slices == 0))
