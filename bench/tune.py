"""Chooses the fused kernels' tiles again, and rewrites their table: `python -m bench.tune`.

All cores compile candidates, while a GPU checks and times those that are ready. With
`--architecture` it needs no GPU, and ranks them by an estimate from their machine code.
"""

import argparse
import json
import math
import multiprocessing
import os
import re
import time
from collections import Counter, defaultdict
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import chain, zip_longest

import torch
import triton

from bench import machine_code
from bench.floors import BATCH_SIZE, PAPER
from bench.tile_candidates import RUNS, Candidate, compile_candidate, suitable_tiles
from bench.tile_trials import WRONG, Trials
from fastgcil.kernels.resnet import tiles as table
from fastgcil.kernels.resnet.conv_spec import conv_spec
from fastgcil.kernels.resnet.geometry import IMAGE

SECONDS = 165  # With the imports, the command then ends within three minutes.
FIRST_ROUND_SHARE = 0.5
LEADERS = 2


def ways_of(layer):
    """Return the ways to divide a layer's work among launches, each as its directions."""
    ways = [["filter"]] if layer.input_kind == IMAGE else [["both"], ["input", "filter"]]
    return [["forward", *way] for way in ways]


def shape_of(tile):
    """Return the tile that stands for all with these products in the first round."""
    return replace(tile, band=8, stages=2)


class Search:
    """Tries the shapes of the products first, and then the bands and stages of the best shapes.

    Args:
        layers: One layer of each kind that is to be tuned.
        tiles: The present table. Its tiles are tried first, so a search cut short loses nothing.
    """

    def __init__(self, layers, tiles):
        self.layers = layers
        self.tiles = tiles
        self.suitable = {
            (layer.kind, direction): suitable_tiles(layer, direction)
            for layer in layers
            for direction in chain(*ways_of(layer))
        }
        self.scores = defaultdict(dict)  # By kind and direction, it has each tile's microseconds.
        self.rejected = {}  # It has the reason for each candidate.

    def run(self, evaluate, seconds):
        """Take both rounds. `evaluate(candidates, deadline)` yields each with a score or reason."""
        start = time.monotonic()
        for tiles_of, share in ((self.first_round, FIRST_ROUND_SHARE), (self.second_round, 1)):
            # The launches alternate, so that a deadline cuts all of their lists alike.
            lists = [[Candidate(*key, tile) for tile in tiles_of(key)] for key in self.suitable]
            candidates = [
                each
                for each in dict.fromkeys(chain(*zip_longest(*lists)))
                if each and each not in self.rejected
                if each.tile not in self.scores[each.kind, each.direction]
            ]
            done = 0
            for candidate, outcome in evaluate(candidates, start + share * seconds):
                done += 1
                if isinstance(outcome, str):
                    self.rejected[candidate] = outcome
                else:
                    self.scores[candidate.kind, candidate.direction][candidate.tile] = outcome
            elapsed = time.monotonic() - start
            print(f"Tried {done} of {len(candidates)} candidates by {elapsed:.0f} s.", flush=True)

    def first_round(self, key):
        kind, direction = key
        present = [self.tiles[kind][direction]] if direction in self.tiles[kind] else []
        return present + [tile for tile in self.suitable[key] if tile == shape_of(tile)]

    def second_round(self, key):
        ranked = sorted(self.scores[key], key=self.scores[key].get)
        leaders = list(dict.fromkeys(map(shape_of, ranked)))[:LEADERS]
        return [tile for shape in leaders for tile in self.suitable[key] if shape_of(tile) == shape]

    def max_compiles(self):
        """Return the most binaries that both rounds can need. Layers of a kind have up to four."""
        total = 0
        for (kind, direction), tiles in self.suitable.items():
            layers = [layer for layer in PAPER.layers if layer.kind == kind]
            binaries = len({conv_spec(layer, direction, tiles[0]) for layer in layers})
            shapes = len({*map(shape_of, tiles)})
            second_round = min(LEADERS, shapes) * len(tiles) // shapes
            total += binaries * (len(self.first_round((kind, direction))) + second_round)
        return total

    def best(self, layer):
        """Return a layer's fastest tiles by direction, or the reason to leave it as it is."""
        kind = layer.kind
        for direction, tile in self.tiles[kind].items():
            wrong = sum(
                (each.kind, each.direction, reason) == (kind, direction, WRONG)
                for each, reason in self.rejected.items()
            )
            if wrong > len(self.scores[kind, direction]):
                return (
                    f"most {direction} tiles disagree with the table's, which may itself be wrong"
                )
            is_scored = tile in self.scores[kind, direction]
            if not is_scored and Candidate(kind, direction, tile) not in self.rejected:
                return "the time ran out before its present tiles were tried"

        def microseconds(way):
            return sum(min(self.scores[kind, x].values(), default=math.inf) for x in way)

        way = min(ways_of(layer), key=microseconds)
        if microseconds(way) == math.inf:
            return "no tile has passed"
        return {x: min(self.scores[kind, x], key=self.scores[kind, x].get) for x in way}


def evaluate_in_parallel(architecture, processes, trial, candidates, deadline):
    """Compile in other processes, and give `trial`, if there is one, each candidate that fits.

    A compiler that hangs or crashes loses its candidate alone, since the pool ends at the deadline.
    """
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["bench.tile_candidates"])
    with (
        context.Pool(processes, machine_code.pretend, [architecture]) as pool,
        suppress(multiprocessing.TimeoutError, StopIteration),
    ):
        compiled = pool.imap_unordered(partial(compile_candidate, architecture), candidates)
        while (left := deadline - time.monotonic()) > 0:
            candidate, outcome = compiled.next(left)
            yield candidate, trial(candidate) if trial and not isinstance(outcome, str) else outcome


def save(section, kind, directions, origin):
    """Write one kind of layer into the table, with each tile on one line."""
    document = json.loads(table.TABLE.read_bytes())
    document[section]["tiles"][kind] = {
        direction: vars(tile) for direction, tile in directions.items()
    }
    document[section].setdefault("chosen", {})[kind] = origin
    text = json.dumps(document, indent=1)
    one_line = re.sub(
        r'\{\s+("pixels"[^}]*?)\s+\}', lambda m: f"{{{' '.join(m[1].split())}}}", text
    )
    table.TABLE.write_text(one_line + "\n")


def main():
    start = time.monotonic()
    layers = {layer.kind: layer for layer in PAPER.layers}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--architecture", type=int, choices=(80, 90))
    parser.add_argument("--kinds", nargs="+", choices=layers, default=list(layers))
    parser.add_argument("--seconds", type=float, default=SECONDS, help="when the search stops")
    flags = parser.parse_args()
    if not (flags.architecture or torch.cuda.is_available()):
        parser.error("there is no GPU to time on; give --architecture for an estimate")
    card = torch.device("cuda")
    architecture = flags.architecture or table.architecture_of(card)
    search = Search([layers[kind] for kind in flags.kinds], table.tiles_for(architecture))
    processes, trial, origin = len(os.sched_getaffinity(0)), None, "estimated"
    if not flags.architecture:
        processes = max(1, processes - 1)  # One core drives the GPU.
        trial = Trials(PAPER, search.tiles, RUNS, BATCH_SIZE, card)
        origin = f"timed on {torch.cuda.get_device_name()}"
    print(f"Up to {search.max_compiles():,} binaries compile in {processes} processes.", flush=True)
    evaluate = partial(evaluate_in_parallel, architecture, processes, trial)
    search.run(evaluate, start + flags.seconds - time.monotonic())
    for reason, count in Counter(search.rejected.values()).items():
        print(f"Rejected because it {reason}: {count}")
    for layer in search.layers:
        best = search.best(layer)
        if isinstance(best, str):
            print(f"{layer.kind} is unchanged, because {best}.")
            continue
        for direction, tile in best.items():
            microseconds = search.scores[layer.kind, direction][tile]
            print(f"{layer.kind} {direction}: {microseconds:.1f} µs, {origin}, with {tile}")
        save(
            table.section(architecture), layer.kind, best, f"{origin}, Triton {triton.__version__}"
        )


if __name__ == "__main__":
    main()
