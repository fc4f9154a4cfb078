"""Plans replay batches from a memory that may change at every step.

What a reservoir takes in doesn't depend on the network, so the host can work out a whole phase of
it before training. An exemplar's index in the memory is its *position*.
"""

import numpy as np

from fastgcil.engine.utils.indices import Rows

NOWHERE = -1  # This is the position of an image that is not in the memory.


def pair(
    new: Rows, kept: Rows, writes: Rows | None, batches: int, rng: np.random.Generator
) -> tuple[Rows, Rows]:
    """Add replay batches to each batch of new images.

    While the memory is empty, the new batch stands in for each replay batch. That leaves the step's
    BatchNorm statistics and its mean loss as they were.

    Args:
        new: The new rows of each step, [steps, batch size].
        kept: The memory as the phase begins.
        writes: The position that each new row takes after its step, if the memory changes.
        batches: The number of replay batches in a step.
        rng: Draws the replay batches.

    Returns:
        The rows of each step, and their positions in the memory. Both are [steps, images].
    """
    size, filled = new.shape[1], len(kept)
    rows = np.tile(new[:, None], (1, 1 + batches, 1))
    positions = np.full_like(rows, NOWHERE)
    memory = np.resize(kept, max(filled, 0 if writes is None else writes.max(initial=-1) + 1))
    for step in range(len(new)):
        for batch in range(1, 1 + batches if filled else 0):
            drawn = rng.choice(filled, min(size, filled), replace=False)
            positions[step, batch] = drawn = drawn if filled >= size else np.resize(drawn, size)
            rows[step, batch] = memory[drawn]
        if writes is not None:
            taken = writes[step] != NOWHERE
            memory[writes[step, taken]] = new[step, taken]
            filled = max(filled, writes[step].max() + 1)
    shape = len(new), (1 + batches) * size
    return rows.reshape(shape), positions.reshape(shape)


def last_of_each_step(writes: Rows) -> Rows:
    """Keep only the last write where several rows of one step take the same position."""
    order = np.argsort(writes, axis=1, kind="stable")
    ranked, result = np.take_along_axis(writes, order, 1), np.empty_like(writes)
    ranked[:, :-1][ranked[:, :-1] == ranked[:, 1:]] = NOWHERE
    np.put_along_axis(result, order, ranked, 1)
    return result


def written(kept: Rows, rows: Rows, positions: Rows) -> Rows:
    """Return the memory after each of `rows`, in order, has been written to its position."""
    memory = np.resize(kept, max(len(kept), int(positions.max(initial=-1)) + 1))
    memory[positions[positions != NOWHERE]] = rows[positions != NOWHERE]
    return memory


def positions_of(rows: Rows, kept: Rows, total: int) -> Rows:
    """Return the position of each of `rows` in the memory. The store has `total` rows."""
    table = np.full(total, NOWHERE)
    table[kept] = np.arange(len(kept))
    return table[rows]
