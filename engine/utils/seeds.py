"""Independent random generators, keyed by seed, purpose and phase."""

import random
import threading
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from fastgcil.engine.errors import require_whole

# Whoever seeds PyTorch's global generator holds this, since runs may be on several threads.
TORCH_GENERATOR = threading.RLock()


def generator(seed: int, purpose: str, *indices: int) -> np.random.Generator:
    """Return a generator of its own for each purpose and indices, such as a phase or a rank."""
    require_whole("A seed", seed, 0)
    key = (zlib.crc32(purpose.encode()), *indices)
    if max(seed, *key) >> 32:
        return np.random.default_rng(np.random.SeedSequence(int(seed), spawn_key=key))
    # This is the same generator. Passing SeedSequence's 32-bit words ready-made is faster.
    return np.random.Generator(np.random.PCG64(np.array((seed, 0, 0, 0, *key), np.uint32)))


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Seed PyTorch's CPU generator, and restore the caller's state afterwards."""
    import torch

    with TORCH_GENERATOR, torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        yield


def global_draws() -> tuple[object, ...]:
    """Return a value that changes whenever code draws from a global random generator."""
    import torch

    state: Any = np.random.get_state()
    return random.getstate(), state[1].tobytes(), state[2], torch.get_rng_state().numpy().tobytes()
