"""The tiles that the tuner tries, and what their machine code shows without a GPU."""

from dataclasses import dataclass
from itertools import product

import torch

from bench import floors
from bench.floors import BATCH_SIZE, PAPER
from bench.machine_code import MAX_SPILLED_BYTES
from fastgcil.engine.fused.gpu.group_state import GroupState
from fastgcil.kernels.integers import ceil_div, round_up
from fastgcil.kernels.resnet.conv_spec import Tile, conv_spec
from fastgcil.kernels.resnet.tiles import section, tiles_for

RUNS = 5
# A tile is scored on five runs and on a single one, with these weights.
WEIGHT_BY_RUNS = {RUNS: 1, 1: 0.25}
MAX_SHARED = {"sm_90": 227 * 1024, "sm_80": 99 * 1024}
STAGES = 2, 3, 4
LOAD_MICROSECONDS = 0.5


def suitable_tiles(layer, direction):
    """Return the tiles that suit a launch, and whose accumulators leave registers for the rest."""
    tiles = []
    sizes = (16, 32, 64, 128)
    bands = {round_up(ceil_div(layer.height, count), layer.stride) for count in (1, 2, 3, 4, 8)}
    bands = sorted({max(4, band) for band in bands})
    for pixels, k, n, (m, warps) in product((1, 2), sizes, sizes[:3], ((64, 4), (64, 8), (128, 8))):
        if pixels < (2 if layer.stride == 2 or layer.inputs < 32 else 1):
            continue
        spec = conv_spec(layer, direction, Tile(pixels, m, k, n, 1, warps, 1))
        rows = 4 * m * (direction != "filter") + 3 * spec.k_tiles * k * spec.grad_filter
        if (
            n <= max(16, spec.result_segment)
            and spec.n_tiles <= 4
            and spec.k_tiles <= 3
            and 3 * spec.k_tiles * k <= 4 * spec.window  # At most a quarter of K is padding.
            and rows * n <= 160 * 32 * warps  # The accumulators take 160 registers at most.
        ):
            tiles += [
                Tile(pixels, m, k, n, band, warps, stages)
                for band, stages in product(bands, STAGES)
            ]
    return tiles


@dataclass(frozen=True)
class Candidate:
    """A tile for one direction of one kind of layer."""

    kind: str
    direction: str
    tile: Tile

    def applied_to(self, tiles):
        """Return a table with this tile. It also stands for a gradient that would lack one."""
        directions = tiles[self.kind] | {self.direction: self.tile}
        if self.direction == "both":
            directions = {name: directions[name] for name in ("forward", "both")}
        elif self.direction != "forward" and directions.pop("both", None):
            directions |= {"input": self.tile, "filter": self.tile}
        return tiles | {self.kind: directions}

    def launches(self, training_pass):
        """Return this tile's launches in a pass, in their order."""
        launches = *training_pass.forward, *training_pass.backward
        return [x for x in launches if x.name.endswith(f" {self.kind} {self.direction}")]


def one_for_each_binary(launches):
    """Return the first of those launches that share their compiled code, in the same order."""
    firsts = {}
    for launch in launches:
        firsts.setdefault(launch.arguments["SPEC"], launch)
    return list(firsts.values())


def score(launches, microseconds):
    """Return a tile's time in a step, given `microseconds(launches, runs)`.

    It includes the time in which the reduction reads the tile's partial gradients.
    """
    spec = launches[0].arguments["SPEC"]
    parts = RUNS * spec.programs(BATCH_SIZE) * spec.output_pixels * spec.grad_filter
    partial_bytes = 4 * 9 * parts * spec.result_channels * spec.source_channels
    time = sum(weight * microseconds(launches, runs) for runs, weight in WEIGHT_BY_RUNS.items())
    return time + len(launches) * partial_bytes / floors.BYTES_PER_MICROSECOND


def estimate(count, spec):
    """Add the largest floor, some of the others, and the wait for rows not loaded ahead."""
    # With two stages, Triton starts a row's load after the last product and waits for it at once.
    rows_in_flight = max(1, spec.stages - 1)
    waits = count.waves * (1 + spec.iterations / rows_in_flight**2) * LOAD_MICROSECONDS
    others = count.memory + count.shared_memory + count.issue + count.tensor
    return count.floor + others / 4 + count.serial + waits


def compile_candidate(architecture, candidate):
    """Compile a candidate into Triton's cache on disk, after `machine_code.pretend`.

    Returns:
        The candidate, and its estimated score or the reason to reject it.
    """
    tiles = candidate.applied_to(tiles_for(architecture))
    state = GroupState(PAPER, tiles, RUNS, BATCH_SIZE, torch.device("meta"))
    launches = candidate.launches(state.main_pass)
    for launch in one_for_each_binary(launches):
        try:
            count = floors.count(launch, state.buffers, RUNS)
        except Exception:  # Triton has many kinds of error for a shape that it can't compile.
            return candidate, "does not compile"
        if count.spilled > MAX_SPILLED_BYTES or count.shared > MAX_SHARED[section(architecture)]:
            return candidate, "does not fit"
        if count.racy:
            return candidate, "may race"

    def microseconds(launches, runs):
        counts = (floors.count(launch, state.buffers, runs) for launch in launches)
        return sum(estimate(count, launches[0].arguments["SPEC"]) for count in counts)

    return candidate, score(launches, microseconds)
