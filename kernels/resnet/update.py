"""From the programs' shares of the gradient to new weights, and on to the next step.

A run whose cursor is negative is idle.
"""

import triton
import triton.language as tl

PIECE = 128  # Parameters to a program of `gather_kernel`.
SHARES = tl.constexpr(16)
BLOCK = 1024  # To a program of `sgd_kernel`.


@triton.jit
def gather_kernel(
    scratch: tl.tensor,
    pieces: tl.tensor,
    gradients: tl.tensor,  # One for each pass.
    scales: tl.tensor,
    overflow: tl.tensor,
    counts: tl.tensor,
    owners: tl.tensor,
    scratch_stride: tl.tensor,
    weight_stride: tl.tensor,
    LENGTH: tl.constexpr,
) -> None:
    """Add up the shares in a fixed order, and undo the loss scale.

    A line of `pieces` has a piece's place in the gradient and in the scratch, its length, the
    distance between its shares, their number to a tile, and the lines to an image and to a tile.
    """
    each, piece = tl.program_id(1).to(tl.int64), pieces + tl.program_id(0) * 7
    count, owner = tl.load(counts + each), tl.load(owners + each)
    if count == 0:
        return
    # These four count in sixteens, which tells the compiler that it may load several at once.
    place, source = tl.load(piece) * 16, tl.load(piece + 1).to(tl.int64) * 16
    length, stride = tl.load(piece + 2) * 16, tl.load(piece + 3) * 16
    tiles = tl.cdiv(count * tl.load(piece + 5), tl.load(piece + 6))
    shares, index = tl.maximum(tiles, 1) * tl.load(piece + 4), tl.arange(0, LENGTH)
    total, done = tl.zeros((SHARES, LENGTH), tl.float32), 0
    while done < shares:
        share = done + tl.arange(0, SHARES)[:, None]
        at = scratch + each * scratch_stride + source + share * stride + index[None, :]
        total += tl.load(at, mask=(share < shares) & (index[None, :] < length), other=0)
        done += SHARES
    gradient = tl.sum(total, 0) / tl.load(scales + owner)
    tl.store(gradients + each * weight_stride + place + index, gradient, mask=index < length)
    finite = tl.min((tl.abs(gradient) < float("inf")).to(tl.int32))
    tl.store(overflow + owner, 1, mask=finite == 0)


@triton.jit
def sgd_kernel(
    weights: tl.tensor,
    halves: tl.tensor,
    momenta: tl.tensor,
    gradients: tl.tensor,
    schedules: tl.tensor,  # For each run, the address of its learning rates by step.
    settings: tl.tensor,  # For each run, its momentum and weight decay.
    cursors: tl.tensor,
    overflow: tl.tensor,
    size: tl.tensor,
    LENGTH: tl.constexpr,
) -> None:
    run, index = tl.program_id(1).to(tl.int64), tl.program_id(0) * LENGTH + tl.arange(0, LENGTH)
    cursor = tl.load(cursors + run)
    if (cursor < 0) | (tl.load(overflow + run) != 0):
        return
    rate = tl.load(tl.load(schedules + run).to(tl.pointer_type(tl.float32)) + cursor)
    at, used = run * size + index, index < size
    weight = tl.load(weights + at, mask=used)
    change = tl.load(gradients + at, mask=used) + weight * tl.load(settings + 2 * run + 1)
    change += tl.load(momenta + at, mask=used) * tl.load(settings + 2 * run)
    weight -= rate * change
    tl.store(momenta + at, change, mask=used)
    tl.store(weights + at, weight, mask=used)
    tl.store(halves + at, weight.to(tl.float16), mask=used)


@triton.jit
def advance_kernel(
    losses: tl.tensor,
    loss_sums: tl.tensor,
    scales: tl.tensor,
    skipped: tl.tensor,
    clean_steps: tl.tensor,
    overflow: tl.tensor,
    cursors: tl.tensor,
    steps: tl.tensor,
    counts: tl.tensor,
    scratch_stride: tl.tensor,
    GROW_AFTER: tl.constexpr,
) -> None:
    """End a step. After its phase's last, a run falls idle."""
    run = tl.program_id(0).to(tl.int64)
    count = tl.load(counts + run)
    if count == 0:
        return
    total, done = tl.zeros((128,), tl.float32), 0
    while done < count:
        image = done + tl.arange(0, 128)
        total += tl.load(losses + run * scratch_stride + image, mask=image < count, other=0)
        done += 128
    loss_sum = tl.load(loss_sums + run) + tl.sum(total).to(tl.float64)
    failed, cursor = tl.load(overflow + run) != 0, tl.load(cursors + run) + 1
    clean = tl.where(failed, 0, tl.load(clean_steps + run) + 1)
    scale = tl.load(scales + run) * tl.where(failed, 0.5, tl.where(clean == GROW_AFTER, 2.0, 1.0))
    skips, ended = tl.load(skipped + run) + failed.to(tl.float32), cursor == tl.load(steps + run)
    tl.debug_barrier()  # Every thread reads these, and one writes them.
    tl.store(loss_sums + run, loss_sum)
    tl.store(scales + run, scale)
    tl.store(skipped + run, skips)
    tl.store(clean_steps + run, tl.where(clean == GROW_AFTER, 0, clean))
    tl.store(overflow + run, 0)
    tl.store(cursors + run, tl.where(ended, -1, cursor))
    tl.store(counts + run, 0, mask=ended)
