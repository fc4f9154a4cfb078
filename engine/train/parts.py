"""What a step is made of, on either engine."""

from collections.abc import Sequence
from dataclasses import dataclass

from fastgcil.engine.methods.base import Method
from fastgcil.engine.models.network import Network
from fastgcil.engine.pixels import Pixels
from fastgcil.engine.train.runtime import Runtime
from fastgcil.engine.train.schedule import Load
from fastgcil.engine.train.settings import Training


@dataclass(frozen=True)
class Parts:
    network: Network  # The step takes it over.
    method: Method
    pixels: Pixels
    training: Training
    runtime: Runtime
    loads: Sequence[Load]  # The step makes room for the largest.
    compiled: bool = False  # Whether the library's kernels go through torch.compile.
