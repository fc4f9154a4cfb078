"""The index arithmetic that both directions of a convolution share. See `geometry.py`."""

import triton
import triton.language as tl

from fastgcil.kernels.resnet import geometry

IMAGE = tl.constexpr(geometry.IMAGE)
INNER = tl.constexpr(geometry.INNER)
BLOCK = tl.constexpr(geometry.BLOCK)
NONE = tl.constexpr(geometry.NONE)
SAME = tl.constexpr(geometry.SAME)
HALVED = tl.constexpr(geometry.HALVED)


@triton.jit
def zeros(ROWS: tl.constexpr, COLUMNS: tl.constexpr) -> tl.tensor:
    """Triton 3.6 can't make a shape of a form's fields, which reach it as plain numbers."""
    return tl.zeros((ROWS, COLUMNS), tl.float32)


@triton.jit
def handed_on(x: tl.tensor, wanted: tl.tensor) -> tl.tensor:
    """For the next turn of a loop: `x` if that will use it, and zero if not.

    A bare copy would do for the result. But Triton pipelines no loop that hands a loaded value on
    twice, and ptxas runs matrix instructions one by one if an accumulator is moved in flight.
    """
    return x * wanted.to(x.dtype)


@triton.jit
def locate(F: tl.constexpr) -> tl.tuple:
    """This program's tile, its lines, the first row of its band, and its columns."""
    program = tl.program_id(0)
    columns = program % F.slices * F.columns + tl.arange(0, F.columns)
    tile = program // (F.slices * F.bands)
    line = tile * F.lines + tl.arange(0, F.lines)[:, None]
    return tile, line, program // F.slices % F.bands * F.band, columns


@triton.jit
def window(line: tl.tensor, lines: tl.tensor, chunk: tl.constexpr, F: tl.constexpr) -> tl.tuple:
    """A chunk of each line's window: its places from the line's start, and which are no padding."""
    index = chunk * F.depth + tl.arange(0, F.depth)[None, :] - F.left
    value = line % F.positions * F.read_step + index
    inside = (line < lines) & (value >= 0) & (value < F.read_row)
    if (chunk + 1) * F.depth > F.span:
        inside &= index < F.span - F.left
    return index, inside


@triton.jit
def in_images(line: tl.tensor, row: tl.tensor, F: tl.constexpr) -> tl.tensor:
    """Where each line starts in a batch [image, row, column, 3], as the loader lays it out."""
    STEP: tl.constexpr = F.own_step if F.backward else F.read_step
    return ((line // F.positions * F.height + row) * F.positions + line % F.positions) * STEP


@triton.jit
def window_channels(chunk: tl.constexpr, F: tl.constexpr) -> tl.tensor:
    return (chunk * F.depth + tl.arange(0, F.depth)) % F.read_channels


@triton.jit
def taps(row: tl.constexpr, chunk: tl.constexpr, columns: tl.tensor, F: tl.constexpr) -> tl.tuple:
    """A filter row's banded matrix: places in weights [out, 3, 3, in], and where it isn't zero."""
    index = chunk * F.depth + tl.arange(0, F.depth)[:, None]
    read_pixel = index // F.read_channels - F.left // F.read_channels
    own_pixel = columns[None, :] // F.own_channels
    read_channel, own_channel = index % F.read_channels, columns[None, :] % F.own_channels
    if F.backward:
        tap = own_pixel - read_pixel * F.stride + 1
        place = (read_channel * 9 + row * 3 + tap) * F.own_channels + own_channel
    else:
        tap = read_pixel - own_pixel * F.stride + 1
        place = (own_channel * 9 + row * 3 + tap) * F.read_channels + read_channel
    return place, (tap >= 0) & (tap < 3) & (columns[None, :] < F.own_step)


@triton.jit
def filters(weights: tl.tensor, columns: tl.tensor, F: tl.constexpr) -> tl.tuple:
    """The banded matrices, by chunk and then by filter row."""
    found: tl.tuple = ()
    for chunk in tl.static_range(tl.constexpr(F.chunks)):
        for row in tl.static_range(3):
            place, used = taps(row, chunk, columns, F)
            found += (tl.load(weights + place, mask=used, other=0),)
    return found


@triton.jit
def load_shortcut(
    source: tl.tensor,
    row_start: tl.tensor,
    at: tl.tensor,
    channel: tl.tensor,
    wanted: tl.tensor,
    KIND: tl.constexpr,
    CHANNELS: tl.constexpr,
) -> tl.tensor:
    """What a block's input adds to these values of its output."""
    if KIND == HALVED:
        wanted &= (channel >= CHANNELS // 4) & (channel < 3 * CHANNELS // 4)
        row_start = row_start * 2 - CHANNELS // 4
    return tl.load(source + row_start + at, mask=wanted, other=0)
