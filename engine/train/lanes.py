"""Lanes: how several runs share a device. One host thread feeds them all in turn."""

import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext

import torch

from fastgcil.engine.train.capture import Capturable, capture
from fastgcil.engine.train.parts import Parts
from fastgcil.engine.train.step import Step
from fastgcil.engine.train.torch_step import TorchStep

CUDA_LANES = 8  # By default the driver has eight hardware queues.
NAP_SECONDS = 0.0005


class Lane:
    """The CPU's one lane, where work is done as it is issued and uses every thread."""

    steps_a_turn = 1
    _advance: Callable[[], None] | None = None
    _references: object = None  # Each phase's are other work, and so another graph.

    def active(self) -> AbstractContextManager[object]:
        return nullcontext()

    def take(self, parts: Parts) -> Step:
        """The step of the lane's next run."""
        return TorchStep(parts)

    def prepare(self, step: Capturable) -> Callable[[], None]:
        """The fastest way to call `step` here."""
        return step

    def begin(self, step: Step) -> None:
        """Get ready for the phase that `step` has begun."""
        assert isinstance(step, TorchStep)
        if self._advance is None or step.references is not self._references:
            self._advance = None  # A graph that ends frees its stream's cuBLAS workspace.
            self._advance, self._references = self.prepare(step), step.references

    def train(self, step: Step) -> Iterator[int]:
        """Queue the phase's steps in turns, and yield the images of each."""
        assert self._advance
        for done in range(0, step.load.steps, self.steps_a_turn):
            count = min(self.steps_a_turn, step.load.steps - done)
            for _ in range(count):
                self._advance()
            self.mark()
            yield count * step.load.images_a_step

    def release(self) -> None:
        """The run has ended."""
        self._advance = self._references = None

    def follow(self, other: "Lane") -> None:
        """What is queued here from now on waits for what `other` has queued so far."""

    def settle(self) -> None:
        """Wait until the whole device is idle."""

    def mark(self) -> None:
        """End a turn."""

    def backlog(self) -> int:
        """How many turns the device has yet to finish. It never waits."""
        return 0


class CudaLane(Lane):
    """A CUDA stream, on which a run's captured step is replayed."""

    # Two turns in flight keep a stream busy while the host ends another run's phase.
    steps_a_turn = 24

    def __init__(self, device: torch.device) -> None:
        self._stream = torch.cuda.Stream(device)
        self._turns: deque[torch.cuda.Event] = deque()

    def active(self) -> AbstractContextManager[object]:
        return torch.cuda.stream(self._stream)

    def prepare(self, step: Capturable) -> Callable[[], None]:
        return capture(step)

    def follow(self, other: Lane) -> None:
        assert isinstance(other, CudaLane)
        self._stream.wait_stream(other._stream)

    def settle(self) -> None:
        torch.cuda.synchronize(self._stream.device)

    def mark(self) -> None:
        self._turns.append(self._stream.record_event())

    def backlog(self) -> int:
        while self._turns and self._turns[0].query():
            self._turns.popleft()
        return len(self._turns)


def new_lane(device: torch.device) -> Lane:
    return Lane() if device.type == "cpu" else CudaLane(device)


def open_lanes(device: torch.device) -> list[Lane]:
    if device.type == "cpu":
        return [Lane()]
    torch.cuda.synchronize(device)
    # Room for the widest pass, GEM's, on each lane.
    count = min(CUDA_LANES, max(1, torch.cuda.mem_get_info(device)[0] // (5 << 29)))
    return [CudaLane(device) for _ in range(count)]


# A job works on the lane that it is given, and yields whenever others may have a turn: the number
# of images that it has just queued, or 0 if it is waiting for the device.
Job = Callable[[Lane], Iterator[int]]


def share(lanes: Sequence[Lane], jobs: Iterable[Job]) -> Iterator[int]:
    """Run the jobs, each on the next lane that falls free, and pass on their image counts.

    A job is taken from `jobs` only then, so that it may be claimed at that moment.
    """
    waiting, exhausted = iter(jobs), False
    running: dict[Lane, Iterator[int]] = {}
    while running or not exhausted:
        idle = True
        for lane in lanes:
            if lane not in running and not exhausted:
                if job := next(waiting, None):
                    running[lane] = job(lane)
                exhausted = job is None
            if lane not in running or lane.backlog() >= 2:
                continue
            with lane.active():
                images = next(running[lane], None)
            if images is None:
                del running[lane]
                lane.release()
            elif images:
                idle = False
                yield images
        if idle:
            time.sleep(NAP_SECONDS)
