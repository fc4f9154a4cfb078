"""A convolution's two gradients, apart or together, with its BatchNorm, ReLU and shortcut."""

import triton
import triton.language as tl

from fastgcil.kernels.resnet import norms, windows
from fastgcil.kernels.resnet.norms import OFFSET, SCALE, SHIFT, SLOPE
from fastgcil.kernels.resnet.windows import BLOCK, HALVED, IMAGE, INNER, SAME


@triton.jit
def backward_kernel(
    gradient: tl.tensor,  # Of this layer's normalised output.
    raw: tl.tensor,
    source: tl.tensor,  # The layer's input, or for an inner layer the raw form of it.
    earlier: tl.tensor,  # The last layer's raw output.
    carried: tl.tensor,  # The gradient of the block's output.
    result: tl.tensor,  # The gradient of the last layer's normalised output.
    before: tl.tensor,  # The last layer's record.
    record: tl.tensor,
    sums: tl.tensor,
    shares: tl.tensor,  # Each program's share of the filter's gradient.
    halves: tl.tensor,
    arrivals: tl.tensor,
    counts: tl.tensor,
    owners: tl.tensor,
    value_stride: tl.tensor,
    scratch_stride: tl.tensor,
    weight_stride: tl.tensor,
    pitch: tl.tensor,  # From one row to the next.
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
    owned = (line < lines) & (columns[None, :] < F.own_step)
    if F.to_input:
        weights = windows.filters(halves + owner * weight_stride, columns, F)
    if F.entry == INNER:
        scale = norms.coefficient(before + scratch, SCALE, columns % F.own_channels)
        shift = norms.coefficient(before + scratch, SHIFT, columns % F.own_channels)
    factors: tl.tuple = ()
    filter_sums: tl.tuple = ()
    for chunk in tl.static_range(tl.constexpr(F.chunks)):
        channels = windows.window_channels(chunk, F)
        factors += (
            norms.coefficient(record + scratch, SCALE, channels),
            norms.coefficient(record + scratch, SLOPE, channels),
            norms.coefficient(record + scratch, OFFSET, channels),
        )
        blank = windows.zeros(F.depth, F.columns)
        filter_sums += (blank, blank, blank)

    zero = windows.zeros(F.lines, F.columns)
    above, level, total, products = zero, zero, norms.fold(zero), norms.fold(zero)
    x_above, x_level = zero.to(tl.float16), zero.to(tl.float16)
    for turn in tl.range(F.band + 2, num_stages=F.stages):
        row = top + turn - 1
        if F.to_filter:
            # Inputs outside the band are zero, so that one program counts each pair of rows.
            in_band = owned & ((turn < F.band) & (row + 1 < F.height))
            if F.entry == IMAGE:
                at = source + values + (windows.in_images(line, row + 1, F) + columns[None, :])
            else:
                at = source + (values + (row + 1) * pitch) + own
            x_below = tl.load(at, mask=in_band, other=0)
            if F.entry == INNER:
                x_below = norms.rectify(norms.padded(norms.affine(x_below, scale, shift), in_band))
            else:
                # Through registers. Straight from the pipeline's buffer, Triton lets the product
                # run on while the next row is copied over it.
                x_below = windows.handed_on(x_below, row + 1 < top + F.band)
        if F.to_input:
            is_row = (turn >= 2) & (row <= F.height)
            finished, done = owned & is_row, values + (row - 1) * pitch
            y = tl.load(earlier + done + own, mask=finished, other=0)
            if F.entry == BLOCK:
                passed = tl.load(source + done + own, mask=finished, other=0)
            if F.shortcut == SAME:
                more = tl.load(carried + done + own, mask=finished, other=0)
            if F.shortcut == HALVED:
                coarse = values + (row - 1) // 2 * pitch + F.own_channels // 2
                taken = finished & (row % 2 == 1) & (columns[None, :] < F.own_channels)
                more = tl.load(carried + coarse + own, mask=taken, other=0)

        exists, below = (row >= 0) & (row < F.height) & (row % F.stride == 0), zero
        updated: tl.tuple = ()
        for chunk in tl.static_range(tl.constexpr(F.chunks)):
            index, inside = windows.window(line, lines, chunk, F)
            inside &= exists
            start, place = values + row // F.stride * pitch, line * F.read_step + index
            output = tl.load(raw + start + place, mask=inside, other=0)
            d = norms.affine(output, factors[3 * chunk + 1], factors[3 * chunk + 2])
            g = tl.load(gradient + start + place, mask=inside, other=0)
            d = norms.padded(norms.affine(g, factors[3 * chunk], d), inside)
            if F.to_filter:
                updated += (
                    tl.dot(tl.trans(d), x_above, filter_sums[3 * chunk]),
                    tl.dot(tl.trans(d), x_level, filter_sums[3 * chunk + 1]),
                    tl.dot(tl.trans(d), x_below, filter_sums[3 * chunk + 2]),
                )
            if F.to_input:
                below = tl.dot(d, weights[3 * chunk + 2], below)
                level = tl.dot(d, weights[3 * chunk + 1], level)
                above = tl.dot(d, weights[3 * chunk], above)

        if F.to_filter:
            filter_sums = updated
            x_above, x_level = windows.handed_on(x_level, row >= top), x_below
        if F.to_input:
            if F.entry == BLOCK:
                above = tl.where(passed > 0, above + more.to(tl.float32), 0)
            else:
                least = tl.where(is_row, 0.0, float("inf"))
                above = tl.where(norms.affine(y, scale, shift) > least, above, 0)
            tl.store(result + done + own, above.to(tl.float16), mask=finished)
            total += norms.fold(above)
            products += norms.fold(above * y.to(tl.float32))
            above, level = (
                windows.handed_on(level, row >= top),
                windows.handed_on(below, row + 1 < top + F.band),
            )

    program = tl.program_id(0) // F.slices
    if F.to_filter:
        share = program * F.copies + columns[None, :] // (F.own_channels * F.stride)
        shares += scratch + share * (9 * F.own_channels * F.read_channels)
        for chunk in tl.static_range(tl.constexpr(F.chunks)):
            for tap_row in tl.static_range(3):
                tap, used = windows.taps(tap_row, chunk, columns, F)
                tl.store(shares + tap, filter_sums[3 * chunk + tap_row], mask=used)
    if F.to_input:
        PIXELS: tl.constexpr = F.own_step // F.own_channels
        norms.store_sums(
            sums + scratch, program * F.own_step + columns, total, products, F.own_channels
        )
        if norms.is_last(arrivals + each, tiles * (F.bands * F.slices)):
            norms.finish_backward(
                before + scratch,
                sums + scratch,
                tiles * (F.bands * PIXELS),
                lines * (PIXELS * F.height),
                F.own_channels,
            )
