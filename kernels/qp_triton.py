"""The quadratic programme of `qp_cpu` as one Triton program, so that a graph can hold it."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastgcil.kernels import qp_cpu
from fastgcil.kernels.triton_options import OPTIONS

GREEDY = tl.constexpr(qp_cpu.GREEDY)
MAX_SWAPS = tl.constexpr(qp_cpu.MAX_SWAPS)
SLACK = tl.constexpr(qp_cpu.SLACK)


@triton.jit(do_not_specialize=["size"])
def solve_kernel(
    hessian_ptr: tl.tensor,
    linear_ptr: tl.tensor,
    solution_ptr: tl.tensor,
    size: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """Pivot as `qp_cpu.solve` does, with the whole tableau in registers.

    Args:
        hessian_ptr: H, [size, size].
        linear_ptr: q, [size].
        solution_ptr: Receives x, [size].
        size: The number of variables.
        BLOCK: A power of two that is at least `size`.
    """
    index = tl.arange(0, BLOCK)
    inside = index < size
    cells = index[:, None] * size + index[None, :]
    tableau = tl.load(hessian_ptr + cells, mask=inside[:, None] & inside[None, :], other=0)
    basic = tl.load(linear_ptr + index, mask=inside, other=0)
    free = tl.zeros([BLOCK], tl.int32)
    floor = -tl.max(tl.abs(basic)) * SLACK
    swaps = 0
    first_negative = tl.min(tl.where(basic < floor, index, BLOCK))
    while (first_negative < size) & (swaps < size * MAX_SWAPS):
        most_negative = tl.min(tl.where(basic == tl.min(basic), index, BLOCK))
        chosen = index == tl.where(swaps < size * GREEDY, most_negative, first_negative)
        row = tl.sum(tl.where(chosen[:, None], tableau, 0), 0)
        column = tl.sum(tl.where(chosen[None, :], tableau, 0), 1)
        pivot, value = tl.sum(tl.where(chosen, row, 0)), tl.sum(tl.where(chosen, basic, 0))
        row -= chosen.to(tl.float64)
        column = (column + chosen.to(tl.float64)) / pivot
        basic -= column * value
        tableau -= column[:, None] * row[None, :]
        free ^= chosen.to(tl.int32)
        swaps += 1
        first_negative = tl.min(tl.where(basic < floor, index, BLOCK))
    answer = tl.where((free != 0) & (basic > 0), basic, 0)
    tl.store(
        solution_ptr + index, tl.where(first_negative < size, float("nan"), answer), mask=inside
    )


def solve(hessian: Tensor, linear: Tensor) -> Tensor:
    """Return x, given H and q as contiguous float64 tensors on a GPU."""
    solution = torch.empty_like(linear)
    block = max(32, triton.next_power_of_2(len(linear)))
    solve_kernel[(1,)](
        hessian, linear, solution, len(linear), block, num_warps=block // 8, **OPTIONS
    )
    return solution
