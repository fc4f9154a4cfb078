"""Seats: lanes whose runs train together, in a crew, and do all else on streams of their own."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager

import torch

from fastgcil.engine.fused.bank import Shape
from fastgcil.engine.fused.crew import Crew, Member
from fastgcil.engine.fused.step import FusedStep
from fastgcil.engine.train.lanes import CUDA_LANES, Lane, new_lane
from fastgcil.engine.train.parts import Parts
from fastgcil.engine.train.step import Step
from fastgcil.kernels.resnet.launch import compile_all
from fastgcil.kernels.resnet.tiles import architecture_of, tiles_for

RUNS_A_LAUNCH = 8
TURNS_AHEAD = 4  # Enough to keep the device busy while the host ends a run's phase.


class Driver:
    """Issues a crew's steps on one lane, and knows without asking how many each slot has left."""

    def __init__(self, crew: Crew, lane: Lane) -> None:
        self.crew, self.lane = crew, lane
        self.left: dict[int, int] = {}
        self._advance: Callable[[], None] = crew
        # A graph in flight may still use the tensors of a run that has gone.
        self._captured: dict[int, Member] = {}

    def take_turn(self) -> None:
        """Up to the next end of a phase, unless the device has enough to do."""
        if self.lane.backlog() >= TURNS_AHEAD:
            return
        count = min(self.lane.steps_a_turn, *filter(None, self.left.values()))
        with self.lane.active():
            if self._captured != self.crew.members:
                self.lane.settle()
                self._advance = self.crew  # A graph that ends frees its stream's cuBLAS workspace.
                self._advance = self.lane.prepare(self.crew)
                self._captured = dict(self.crew.members)
                self.lane.settle()
            for _ in range(count):
                self._advance()
            self.lane.mark()
        self.left = {slot: max(0, left - count) for slot, left in self.left.items()}


class Seat(Lane):
    def __init__(self, driver: Driver, slot: int, own: Lane) -> None:
        self._driver, self._slot, self._own = driver, slot, own

    def active(self) -> AbstractContextManager[object]:
        return self._own.active()

    def mark(self) -> None:
        self._own.mark()

    def backlog(self) -> int:
        return self._own.backlog()

    def take(self, parts: Parts) -> Step:
        return FusedStep(self._driver.crew, self._slot, parts)

    def begin(self, step: Step) -> None:
        assert isinstance(step, FusedStep)
        driver = self._driver
        driver.lane.follow(self._own)
        with driver.lane.active():
            driver.crew.start(step)
        driver.left[self._slot] = step.load.steps

    def train(self, step: Step) -> Iterator[int]:
        driver, left = self._driver, step.load.steps
        yield 0  # Runs that start together all join before the step is captured.
        while left:
            if driver.left[self._slot]:
                driver.take_turn()
            done, left = left - driver.left[self._slot], driver.left[self._slot]
            if not left:
                self._own.follow(driver.lane)
                self.mark()
            yield done * step.load.images_a_step

    def release(self) -> None:
        self._driver.crew.members.pop(self._slot, None)


def open_seats(device: torch.device, shape: Shape, capacity: int, runs: int) -> Sequence[Lane]:
    """For this many runs with batches of up to `capacity`, or as many as there is room for."""
    on_gpu, seats = device.type == "cuda", min(runs, CUDA_LANES)
    if on_gpu:  # A run takes twice its activations, and a quarter of a gigabyte to evaluate.
        each = 6 * capacity * sum(layer.output_values for layer in shape.layers) + (1 << 28)
        seats = min(seats, max(1, torch.cuda.mem_get_info(device)[0] // (2 * each)))
    found: list[Lane] = []
    for first in range(0, seats, RUNS_A_LAUNCH):
        slots = min(RUNS_A_LAUNCH, seats - first)
        driver = Driver(
            Crew(shape, tiles_for(architecture_of(device)), slots, capacity, device),
            new_lane(device),
        )
        with driver.lane.active():
            compile_all(driver.crew.launches if on_gpu else [])
        driver.lane.settle()
        found += [Seat(driver, slot, new_lane(device)) for slot in range(slots)]
    return found
