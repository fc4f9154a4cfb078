"""The matrix product whose sums stay in registers."""

from collections.abc import Callable
from itertools import pairwise, product

from fastgcil.kernels.integers import ceil_div
from fastgcil.kernels.simd.language import (
    BF16,
    Array,
    Index,
    Value,
    Variable,
    loop,
    multiply_add,
    pair_up,
    target,
    when,
    where,
    zeros,
)

ROWS_PER_ROUND = 16


def terms_per_element(operand: Array) -> int:
    """A bf16 instruction adds two neighbouring terms of a sum, so they are stored as a pair."""
    return 2 if operand.element == BF16 else 1


def as_element(*terms: Value) -> Value:
    """Return one vector of float32 as it is, or two as pairs of bf16."""
    return pair_up(*terms) if len(terms) == 2 else terms[0]


def sums_per_block() -> int:
    """Return half the number of registers. More sums gain nothing on AVX-512, and slow AVX2."""
    return target().registers // 2


def matmul(
    result: Array,
    left: Array,
    right: Array,
    *,
    rows: Index,
    depth: Index,
    columns: int,
    accumulate: Value | None = None,
    rows_per_round: int = ROWS_PER_ROUND,
    each_term: Callable[[], None] | None = None,
) -> None:
    """Set `result[row, column]` to the sum over k of `left[row, k] * right[k, column]`.

    Args:
        result: [rows, columns]. It and `left` need room for a whole last round of rows.
        left: [rows, depth], with any strides.
        right: [depth, columns], of float32 or of pairs of bf16.
        rows: The number of rows.
        depth: The number of terms, or of pairs of terms.
        columns: A multiple of the vector's lanes.
        accumulate: If this condition holds, the product is added to the result.
        rows_per_round: How many rows one iteration takes, in blocks of nearly equal size.
        each_term: Emits other work into the inner loop, which adds one term to a block of sums.
    """
    lanes, registers = target().lanes, target().registers
    vectors = min(columns // lanes, registers // 8)
    blocks = ceil_div(rows_per_round, sums_per_block() // vectors)
    edges = [rows_per_round * block // blocks for block in range(blocks + 1)]
    for column in loop(0, columns, vectors * lanes):
        for top in loop(0, rows, rows_per_round):
            for first, end in pairwise(edges):
                with when(top + first < rows):
                    operands = left.shifted(top + first), right.shifted(0, column)
                    sums = _block(*operands, end - first, depth, vectors, each_term)
                    # The old result is added last, so that no product waits for it to be loaded.
                    block = result.shifted(top + first, column)
                    for cell, total in sums.items():
                        old = 0 if accumulate is None else where(accumulate, block[cell], 0)
                        block[cell] = total.value + old


def _block(
    left: Array,
    right: Array,
    rows: int,
    depth: Index,
    vectors: int,
    each_term: Callable[[], None] | None,
) -> dict[tuple[int, int], Variable]:
    """Return the sums of some rows and vectors, by row and first column."""
    columns = range(0, vectors * target().lanes, target().lanes)
    sums = {cell: Variable(zeros()) for cell in product(range(rows), columns)}
    # Unrolled, this loop spills: LLVM moves all its loads to the top.
    for k in loop(0, depth):
        if each_term:
            each_term()
        terms = {column: right[k, column] for column in columns}
        for row in range(rows):
            factor = left.broadcast(row, k)
            for column, term in terms.items():
                sums[row, column].value = multiply_add(factor, term, sums[row, column].value)
    return sums
