"""Runs the tuner's candidates on the values of a real step, and checks what each of them writes."""

import statistics
from dataclasses import replace
from functools import partial
from itertools import pairwise

import torch
from triton.runtime.errors import OutOfResources

from bench.tile_candidates import one_for_each_binary, score
from fastgcil.engine.fused.gpu.branch import Branch
from fastgcil.engine.fused.gpu.executor import MAX_GROUPS
from fastgcil.engine.fused.gpu.group_state import GroupState
from fastgcil.engine.train.optimizer import FIRST_SCALE
from fastgcil.kernels.resnet.batch_norm import MAX_CHANNELS, SLOPE
from fastgcil.kernels.resnet.geometry import BLOCK
from fastgcil.kernels.resnet.launch import run_all

# Sums in another order move an fp16 value by one last place. This allows two at an array's largest.
TOLERANCE = 2**-9
TIMED_REPEATS = 7
WRONG = "is wrong"


def time_on_gpu(launches, runs):
    """Return the median microseconds of some launches for this many runs, as a step would run them.

    The launches form a graph with a branch for each group of runs. Timing one launch alone would
    favour the tiles whose programs happen to fill the multiprocessors evenly.
    """
    groups = [x for x in torch.arange(runs).tensor_split(MAX_GROUPS) if len(x)]
    chains = [[_for_batches(x, int(group[0]), len(group)) for x in launches] for group in groups]
    device, graph = torch.device("cuda"), torch.cuda.CUDAGraph()
    events = [torch.cuda.Event(enable_timing=True) for _ in range(TIMED_REPEATS + 1)]
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        graph.capture_begin()
        for join in [Branch(device, True).fork(partial(run_all, chain)) for chain in chains]:
            join()
        graph.capture_end()
        torch.cuda._sleep(2_000_000)  # The host queues all replays meanwhile, however busy it is.
        for event in events:
            graph.replay()
            event.record()
    torch.cuda.synchronize()
    return 1000 * statistics.median(start.elapsed_time(stop) for start, stop in pairwise(events))


def _for_batches(launch, first, count):
    """Return a convolution's launch for some of its batches."""
    arguments = dict(launch.arguments)
    for name, value in launch.arguments.items():
        if name.endswith("_ptr") and name not in ("filter_ptr", "bn_parameters_ptr"):
            # Triton would compile again for a vector that has lost its alignment.
            arguments[name] = value[first:] if value.ndim > 1 else value[first:].clone()
    return replace(launch, grid=(launch.grid[0], count), arguments=arguments)


class Trials:
    """Keeps every activation and gradient of one step on the table's tiles, to compare others with.

    The step is that of newly initialised networks on random images. `timer` is as `time_on_gpu`.
    """

    def __init__(self, shape, tiles, runs, batch_size, device, timer=time_on_gpu):
        shape = replace(shape, gradient_buffers=len(shape.layers))
        self._new_state = lambda tiles: GroupState(shape, tiles, runs, batch_size, device)
        self._timer = timer
        self._reference = state = self._new_state(tiles)
        generator = torch.Generator().manual_seed(0)
        weights = torch.randn(runs, shape.size, generator=generator) / 10
        for flat in weights:
            for number, layer in enumerate(shape.layers):
                shape.filters(flat, number).mul_(10 * (2 / (9 * layer.inputs)) ** 0.5)
                shape.norm_parameters(flat, number)[: layer.outputs] += 1
        state.stacked.weights_fp16.copy_(state.runs.weights.copy_(weights))
        state.runs.seen.fill_(True)
        state.runs.scale.fill_(FIRST_SCALE)
        buffers = state.buffers
        buffers.batch_sizes.fill_(batch_size)
        buffers.images.copy_(torch.randn(buffers.images.shape, generator=generator))
        labels = torch.randint(shape.classes, (runs, batch_size), generator=generator)
        buffers.scratch["targets"].copy_(torch.nn.functional.one_hot(labels, shape.classes))
        run_all([*state.main_pass.forward, *state.main_pass.backward])

    def __call__(self, candidate):
        """Return a candidate's measured score, or the reason to reject it."""
        reference = self._reference
        state = self._new_state(candidate.applied_to(reference.tiles))
        for ours, theirs in zip(_inputs(state), _inputs(reference), strict=True):
            ours.copy_(theirs)
        launches = candidate.launches(state.main_pass)
        # In the reverse of a step's order, no launch reads what another one has written.
        for launch in reversed(one_for_each_binary(launches)):
            for output in _outputs(state.buffers, launch):
                output.fill_(torch.nan)
            try:
                launch()
            except OutOfResources:
                return "does not fit"
            results = _results(state.buffers, launch)
            if not _agree(results, _results(reference.buffers, launch), TOLERANCE):
                return WRONG
        run_all(launches)
        before = [_results(state.buffers, launch) for launch in launches]
        microseconds = score(launches, self._timer)
        for launch, results in zip(launches, before, strict=True):
            if not _agree(_results(state.buffers, launch), results, tolerance=0):
                return "does not repeat"
        return microseconds


def _inputs(state):
    buffers = state.buffers
    weights = state.stacked.weights, state.stacked.weights_fp16
    return *weights, buffers.batch_sizes, buffers.values.memory, buffers.scratch["bn_coefficients"]


def _outputs(buffers, launch):
    """Return views of all that a convolution's launch writes. Any partial gradients come last."""
    number, spec = int(launch.name.split()[0]), launch.arguments["SPEC"]

    def fields(number):
        coefficients = buffers.scratch["bn_coefficients"][:, number].split(MAX_CHANNELS.value, 1)
        return [field[:, : buffers.shape.layers[number].outputs] for field in coefficients]

    forward_fields = SLOPE.value // MAX_CHANNELS.value
    outputs = []
    if not spec.backward:
        kinds = ["conv_out", *["block_input"] * (spec.input_kind == BLOCK)]
        outputs += [buffers.layer_buffer(kind, number) for kind in kinds]
        outputs += fields(number)[:forward_fields]
    if spec.grad_input:
        outputs += [buffers.layer_buffer("gradient", number - 1)]
        outputs += fields(number - 1)[forward_fields:]
    return outputs + [buffers.scratch[f"partial_grads {number}"]] * spec.grad_filter


def _results(buffers, launch):
    """Return copies of a launch's outputs, with any partial gradients added up."""
    results = [output.clone() for output in _outputs(buffers, launch)]
    if launch.arguments["SPEC"].grad_filter:
        results[-1] = results[-1].sum(1)
    return results


def _agree(ours, theirs, tolerance):
    """Compare the largest errors, since a norm would hide a few wrong values among millions."""
    pairs = zip(ours, theirs, strict=True)
    return torch.stack([(a - b).abs().max() <= tolerance * b.abs().max() for a, b in pairs]).all()
