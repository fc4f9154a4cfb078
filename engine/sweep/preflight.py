"""What a sweep works out before it touches its folder, so that bad input leaves nothing behind."""

import numpy as np

from fastgcil.engine.data.store import Store
from fastgcil.engine.errors import InputError
from fastgcil.engine.methods.check import check, try_out
from fastgcil.engine.rows import Rows
from fastgcil.engine.seeds import global_draws
from fastgcil.engine.stream import Stream
from fastgcil.engine.sweep.variants import Variant
from fastgcil.engine.train.schedule import Schedule

SHORT_STREAM = 0.9  # The paper's have 0.99 of their size.


def sample(world: Variant, seed: int, train: Store, rows: Rows | None, test: Store) -> Stream:
    """`rows` are those that a validation split has left."""
    if rows is None:
        stream = world.scenario.sample(train.labels, seed)
    else:
        stream = world.scenario.sample_among(train.labels, rows, seed)
    if not np.bincount(test.labels, minlength=train.classes)[train.labels[stream[0].indices]].any():
        origin = test.origin if rows is None else test.title
        raise InputError(f"{origin} has none of phase 1's classes ({world.name}, seed {seed}).")
    return stream


def shortfall(world: Variant, stream: Stream) -> str | None:
    """A remark, if the data is too small for the scenario."""
    asked, given = len(stream) * getattr(world.scenario, "phase_size", 0), sum(map(len, stream))
    if given >= SHORT_STREAM * asked:
        return None
    return f"Classes run out of images: {world.name} has {given:,} of the {asked:,} asked for."


def rehearse(
    learners: dict[str, Variant],
    streams: dict[str, Stream],
    seed: int,
    train: Store,
    captured: bool,
) -> dict[tuple[str, str], list[int]]:
    """Try each method and model without training. Returns the images in each phase."""
    images, widths = {}, {}
    for name, learner in learners.items():
        method, training = learner.method, learner.training
        draws = global_draws()
        for scenario, stream in streams.items():
            schedule = Schedule(method, stream, seed, training)
            images[scenario, name] = [load.images for load in schedule.rehearse()]
        if global_draws() != draws:
            raise InputError(
                f"{method.name} chooses rows with a global random generator, so a seed would not "
                "fix its runs. Draw from arrival.rng."
            )
        if (model := (id(training.model), method.head)) not in widths:
            widths[model] = schedule.network(train.shape, train.classes).width
        trial = check if captured and method.has_own_loss else try_out
        trial(method, training.batch_size, train.classes, widths[model])
    return images
