"""The table of tiles. `python -m bench.tune` rewrites it."""

import json
from pathlib import Path

import torch

from fastgcil.kernels.resnet.geometry import Tile

TABLE = Path(__file__).with_name("tiles.json")

# By kind of layer and by job. Going backward a layer has "both", or "input" and "filter".
Tiles = dict[str, dict[str, Tile]]


def architecture_of(device: torch.device) -> int:
    """Where there is no card, as in the interpreter, an H100's."""
    major, minor = torch.cuda.get_device_capability(device) if device.type == "cuda" else (9, 0)
    return 10 * major + minor


def section(architecture: int) -> str:
    """Any card but a Hopper takes sm_80's tiles, which fit the least shared memory since then."""
    return "sm_90" if architecture == 90 else "sm_80"


def tiles_for(architecture: int) -> Tiles:
    entry = json.loads(TABLE.read_bytes())[section(architecture)]
    return {
        kind: {job: Tile(**tile) for job, tile in jobs.items()}
        for kind, jobs in entry["tiles"].items()
    }
