"""Gives the project's own GPU kernels their values.

Triton's kernels run in its interpreter, which tells the addresses that they load and store. The
batch and herding kernels are too slow for that, and their CPU versions compute in their place.
"""

import numpy as np
import torch
import triton.language as tl
from torch.utils._python_dispatch import _disable_current_modes
from triton.language.extra import libdevice
from triton.runtime import interpreter

from fastgcil.engine.train import evaluate
from fastgcil.kernels import (
    augment_cpu,
    augment_triton,
    batch_cpu,
    batch_triton,
    herding_cpu,
    herding_cuda,
)
from tests.stand_in import card, streams
from tests.stand_in.memory import Access, accesses, host_view, leaves, on_card

_interpret = interpreter.InterpretedFunction.run
_launch_herding = herding_cuda.herd_classes
REAL_PIXELS_PER_BATCH = evaluate.PIXELS_PER_BATCH["cuda"]


def install(patch):
    # Evaluation pads a test's few images to a whole batch, which the CPU would have to compute.
    patch.setitem(evaluate.PIXELS_PER_BATCH, "cuda", 64 * 8 * 8)
    patch.setattr(interpreter.InterpretedFunction, "run", _launch_triton)
    # Inductor's kernels call these, which the interpreter has only under Triton's own names.
    for name in ("rsqrt", "sqrt", "exp", "log"):
        patch.setattr(libdevice, name, getattr(tl.math, name))
    patch.setattr(herding_cuda, "herd_classes", _herd_classes)


def _launch_triton(kernel, *arguments, grid, warmup, **options):
    # Some of torch's operations launch Triton kernels, and are repeated on the CPU as a whole.
    if warmup or kernel.fn.__module__.startswith("torch._native"):
        return
    # The interpreter would drop the other keywords too, such as `num_warps`.
    arguments += tuple(options[name] for name in kernel.arg_names[len(arguments) :])
    current = torch.device("cuda", torch.cuda.current_device())
    if any(x.device != current for x in leaves(arguments) if isinstance(x, torch.Tensor)):
        raise ValueError(f"{kernel.__name__} was given a tensor that is not on the card {current}.")
    with _disable_current_modes():
        views = host_view(arguments)
    if kernel is batch_triton.assemble_kernel:
        used = accesses(reads=arguments[:6], writes=arguments[6:8])
        streams.submit(lambda: _assemble(used, *views[:10]))
    elif kernel is augment_triton.augment_kernel:
        used = accesses(reads=arguments[:7], writes=arguments[7:9])
        streams.submit(
            lambda: _assemble(used, *views[:6], *views[7:11], kernel=augment_cpu.assemble)
        )
    elif kernel is augment_triton.grey_kernel:  # The CPU's kernel finds the means by itself.
        used = accesses(reads=arguments[:4], writes=arguments[4])
        streams.submit(lambda: used if int(views[3]) >= 0 else [])
    elif not card.skips(arguments):
        streams.submit(lambda: _trace(kernel, views, grid))


def _trace(kernel, arguments, grid):
    tracer = interpreter._interpreter = Tracer(interpreter._interpreter)
    try:
        _interpret(kernel, *arguments, grid=grid, warmup=False)
    finally:
        interpreter._interpreter = tracer.memory
    return tracer.merged()


class Tracer:
    """Stands between Triton's interpreter and its functions that touch memory."""

    def __init__(self, memory):
        self.memory = memory
        self._accesses = set()

    def __getattr__(self, name):
        return getattr(self.memory, name)

    def load(self, pointers, mask, other, dtype):
        self._note(pointers, mask, np.dtype(dtype).itemsize, writes=False)
        return self.memory.load(pointers, mask, other, dtype)

    def store(self, pointers, values, mask):
        self._note(pointers, mask, values.itemsize, writes=True)
        return self.memory.store(pointers, values, mask)

    def atomic_rmw(self, operation, pointers, values, mask, order):
        self._note(pointers, mask, values.itemsize, writes=True)
        return self.memory.atomic_rmw(operation, pointers, values, mask, order)

    def _note(self, pointers, mask, size, writes):
        used = pointers[np.broadcast_to(mask, pointers.shape).astype(bool, copy=False)]
        if used.size:
            self._accesses.add(Access(int(used.min()), int(used.max()) + size, writes))

    def merged(self):
        """Return the accesses so far, with those of one kind joined where they touch."""
        merged = []
        for access in sorted(self._accesses, key=lambda x: (x.writes, x.start)):
            if merged and merged[-1].writes == access.writes and access.start <= merged[-1].end:
                merged[-1] = merged[-1]._replace(end=max(merged[-1].end, access.end))
            else:
                merged.append(access)
        return merged


def _assemble(
    used,
    pixels,
    starts,
    labels,
    affine,
    plan,
    cursor,
    images,
    targets,
    first,
    stride,
    kernel=batch_cpu.assemble,
):
    if int(cursor) < 0:  # An idle run reads its cursor, and nothing else.
        return [access for access in used if access.start == cursor.data_ptr()]
    if card.skips(images):
        targets.zero_()
        return used
    sources = (x.numpy() for x in (pixels.view(torch.int8), starts, labels, affine, plan))
    exact = torch.empty(images.shape, dtype=torch.float32)
    kernel((*sources, first + int(cursor) * stride, exact.numpy(), targets.numpy()), 0, 1)
    images.copy_(exact)
    return used


def _herd_classes(*arguments):
    """Numba compiles and launches the real kernel, which does nothing on this card."""
    _launch_herding(*arguments)
    with _disable_current_modes():
        arrays = [host_view(x).numpy() if on_card(x) else x for x in arguments]
    used = accesses(reads=arguments[:-1], writes=arguments[-1])

    def work():
        herding_cpu.herd_classes(*arrays)
        return used

    streams.submit(work)
