"""The tuner's search and its checks. The kernels are real, and the times are made up."""

import threading
import time
from dataclasses import replace
from multiprocessing.pool import ThreadPool

import pytest
import torch

pytest.importorskip("triton")

from bench import tile_trials, tune
from bench.floors import PAPER
from bench.tile_candidates import Candidate
from fastgcil.engine.fused.gpu import buffers
from fastgcil.engine.fused.weights import Shape
from fastgcil.kernels.resnet.launch import run_all
from fastgcil.kernels.resnet.tiles import tiles_for

TILES = tiles_for(90)
LAYERS = {layer.kind: layer for layer in PAPER.layers}


@pytest.fixture
def trials(kernel_device, fused_kernels):
    def make(timer=lambda launches, runs: run_all(launches)):
        def timed(launches, runs):
            timer(launches, runs)
            return 1.0

        device = torch.device(kernel_device)
        return tile_trials.Trials(Shape(8, 8, 8, 5), TILES, 1, 3, device, timed)

    return make


def other_tile(direction):
    tile = TILES["16-16"]["forward" if direction == "forward" else "both"]
    return Candidate("16-16", direction, replace(tile, n=16, band=5, stages=2))


@pytest.mark.parametrize("direction", ["forward", "both", "input", "filter"])
def test_a_right_tile_is_timed_and_a_miscompiled_one_is_rejected(trials, monkeypatch, direction):
    trial, candidate, right_spec = trials(), other_tile(direction), buffers.conv_spec
    assert trial(candidate) >= 1.25

    def without_last_iteration(layer, direction, tile):
        spec = right_spec(layer, direction, tile)
        return replace(spec, loop_stop=spec.loop_stop - (tile == candidate.tile))

    monkeypatch.setattr(buffers, "conv_spec", without_last_iteration)
    assert trial(candidate) == "is wrong"


@pytest.mark.parametrize("index", [0, -1])
def test_a_tile_whose_repeats_differ_in_one_value_is_rejected(trials, index):
    def timer(launches, runs):
        launches[index].arguments["conv_out_ptr"][0, 0, 0] *= 1.002

    assert trials(timer)(other_tile("forward")) == "does not repeat"


def test_the_launches_of_two_groups_repeat_the_work_of_every_run(kernel_device, fused_kernels):
    def timer(launches, runs):
        launches[-1].arguments["prev_grad_normalised_ptr"].fill_(torch.nan)
        for first, count in ((0, 2), (2, 1)):
            run_all(tile_trials._for_batches(launch, first, count) for launch in launches)
        return 1.0

    trial = tile_trials.Trials(Shape(8, 8, 8, 5), TILES, 3, 3, torch.device(kernel_device), timer)
    assert isinstance(trial(other_tile("both")), float)


@pytest.mark.gpu
@pytest.mark.skip_on_stand_in("times an event")
@pytest.mark.parametrize("direction", ["forward", "both"])
def test_timing_in_branches_repeats_the_work_of_every_run(direction):
    def timer(launches, runs):
        if runs == 5:
            written = "conv_out_ptr" if direction == "forward" else "prev_grad_normalised_ptr"
            launches[-1].arguments[written].fill_(torch.nan)
        return tile_trials.time_on_gpu(launches, runs)

    trial = tile_trials.Trials(PAPER, TILES, 5, 128, torch.device("cuda"), timer)
    assert isinstance(trial(other_tile(direction)), float)


def searched(outcome_of, limit=None):
    """Search for the 64-channel layers. Each round ends after `limit` candidates."""
    search = tune.Search([LAYERS["64-64"]], TILES)
    search.run(lambda candidates, _: [(x, outcome_of(x)) for x in candidates[:limit]], 1)
    return search.best(LAYERS["64-64"])


def test_the_search_takes_the_fastest_tiles_that_are_right():
    def outcome_of(candidate):
        tile = candidate.tile
        if tile.stages == 4:
            return "is wrong"
        return 100 * (candidate.direction == "both") + tile.n + tile.band - tile.stages

    best = searched(outcome_of)
    assert list(best) == ["forward", "input", "filter"]
    assert {(tile.n, tile.band, tile.stages) for tile in best.values()} == {(16, 4, 3)}


def test_a_search_that_is_cut_short_or_contradicts_the_table_leaves_it_as_it_is():
    def is_present(candidate):
        return TILES["64-64"].get(candidate.direction) == candidate.tile

    assert searched(lambda x: 1 if is_present(x) else 9, limit=4) == TILES["64-64"]
    assert "the time ran out" in searched(lambda x: 1, limit=1)
    assert "may itself be wrong" in searched(lambda x: 1 if is_present(x) else "is wrong")


def test_the_whole_search_needs_no_more_compiles_than_the_manual_says():
    assert tune.Search(list(LAYERS.values()), TILES).max_compiles() <= 1628


def test_the_processes_stop_at_the_deadline(monkeypatch):
    """Threads take the place of the processes, and one compile never ends."""
    monkeypatch.setattr("multiprocessing.context.ForkServerContext.Pool", staticmethod(ThreadPool))
    monkeypatch.setattr(tune.machine_code, "pretend", lambda architecture: None)
    release = threading.Event()
    outcomes = {"fits": 1.0, "spills": "does not fit"}

    def compile_candidate(architecture, name):
        return name, outcomes.get(name) or release.wait()

    monkeypatch.setattr(tune, "compile_candidate", compile_candidate)
    names, deadline = ["hangs", "spills", "fits"], time.monotonic() + 1
    found = dict(tune.evaluate_in_parallel(90, 2, lambda name: 7.0, names, deadline))
    release.set()
    assert found == {"spills": "does not fit", "fits": 7.0}
