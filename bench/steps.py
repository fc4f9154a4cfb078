"""A step of the paper's experiment, for the suites to time."""

import torch

import fastgcil as fg
from fastgcil.engine.methods import as_method
from fastgcil.engine.pixels import place
from fastgcil.engine.rows import NO_ROWS
from fastgcil.engine.train.schedule import Schedule


def begun(lane, store, method, phase, runtime, seed=0, compiled=False):
    """At the start of this phase, on the lane's engine."""
    method, kept = as_method(method), NO_ROWS
    schedule = Schedule(method, fg.GCIL(phase).sample(store.labels, seed), seed, fg.Training())
    for number in range(1, phase):
        kept = schedule.remember(number, kept, lambda rows: torch.zeros(len(rows), 1))
    plan = schedule.plan(phase, kept, store.shape, store.classes)
    parts = (
        schedule.network(store.shape, store.classes),
        method,
        place(store, runtime.device, "native", 0),
    )
    step = lane.take(*parts, schedule.training, runtime, [plan.load], compiled=compiled)
    step.begin_phase(plan)
    return step
