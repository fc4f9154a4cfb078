"""Small quadratic programmes, solved on the device that holds them."""

import torch
from torch import Tensor

from fastgcil.kernels import qp_cpu

MAX_VARIABLES = 128  # One GPU program holds the whole tableau.


def solve_nonnegative(hessian: Tensor, linear: Tensor) -> Tensor:
    """The x >= 0 that minimises x·Hx / 2 + q·x, for a positive definite H. All are float64."""
    if hessian.is_cuda:
        from fastgcil.kernels import qp_triton

        return qp_triton.solve(hessian, linear)
    return torch.from_numpy(qp_cpu.solve(hessian.numpy(), linear.numpy()))
