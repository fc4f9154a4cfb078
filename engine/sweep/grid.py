"""`sweep`: methods × scenarios × seeds into one run folder."""

import time
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from fastgcil.engine import records
from fastgcil.engine.data.catalog import load
from fastgcil.engine.data.readers import require_reader
from fastgcil.engine.data.store import Store
from fastgcil.engine.devices import as_device
from fastgcil.engine.errors import InputError, require_choice, require_whole
from fastgcil.engine.files import PathLike
from fastgcil.engine.herding import require_herding
from fastgcil.engine.methods import METHODS, as_method
from fastgcil.engine.methods.base import Method
from fastgcil.engine.pixels import place
from fastgcil.engine.records import RunRecord
from fastgcil.engine.report.build import report
from fastgcil.engine.report.results import Results
from fastgcil.engine.scenario import GCIL, Scenario, as_scenario
from fastgcil.engine.sweep.describe import describe, describe_data
from fastgcil.engine.sweep.engines import Engines, obstacle
from fastgcil.engine.sweep.folder import RunFolder
from fastgcil.engine.sweep.progress import Narrator, duration
from fastgcil.engine.train.lanes import open_lanes, share
from fastgcil.engine.train.run import Run, Setting
from fastgcil.engine.train.runtime import Runtime, device_name, resolve_precision
from fastgcil.engine.train.schedule import Schedule
from fastgcil.engine.train.settings import ENGINES, Training

Named = TypeVar("Named", Method, Scenario)

# An estimate of where a minute of compiling is won back on a GPU. `make gpu-check` times both.
COMPILE_FROM_IMAGES = 20_000_000


def sweep(
    methods: Iterable[str | Method] = ("remix",),
    scenarios: Iterable[str | Scenario] = ("longtail",),
    seeds: Iterable[int] = range(5),
    *,
    out: PathLike,
    data: Any = "cifar100",
    training: Training = Training(),
    device: str | torch.device = "auto",
    precision: str = "mixed",
    engine: str = "auto",
    compile: bool | None = None,
    reader: str = "native",
    quiet: bool = False,
) -> Results:
    """Do each run that `out` lacks, then write its tables and figures.

    `data` is anything that `load` takes, or the pair of stores that it returned. With `compile`
    left out, `torch.compile` is used on a GPU for jobs that are long enough to repay it.
    """
    started, root, narrator = time.perf_counter(), Path(out).expanduser(), Narrator(quiet)
    chosen_methods = _by_name("method", map(as_method, _several(methods)))
    chosen_scenarios = _by_name("scenario", map(as_scenario, _several(scenarios)))
    seeds = _seeds(seeds)
    require_choice("engine", engine, ENGINES)
    require_reader(reader)
    if (engine, precision) == ("fused", "mixed"):
        precision = "fp16" if as_device(device).type == "cpu" else precision
    resolved = resolve_precision(precision, as_device(device))
    train, test = load(data)
    for method in chosen_methods.values() if engine == "fused" else ():
        if against := obstacle(method, training, train, as_device(device), resolved):
            raise InputError(f"The fused engine can't be used: {against}. Use --engine torch.")

    # What can't be sampled or is too large is refused here, before the folder is touched.
    streams = {}
    for (name, scenario), seed in product(chosen_scenarios.items(), seeds):
        streams[name, seed] = stream = scenario.sample(train.labels, seed)
        if not np.isin(test.labels, train.labels[stream[0].indices]).any():
            raise InputError(f"{test.origin} has none of phase 1's classes ({name}, seed {seed}).")
        if seed == seeds[0]:
            for method in chosen_methods.values():
                Schedule(method, stream, seed, training).rehearse()

    with RunFolder.locked(root) as folder:
        chosen = _choose(folder, device, precision, reader if not train.plain else None)
        folder.admit(_manifest(train, test, training, chosen, chosen_methods, chosen_scenarios))

        def save(record: RunRecord, tensors: dict[str, Tensor] | None) -> None:
            folder.save(record, tensors)
            narrator.phase_done(record)

        runs = []
        for (name, seed), sampled in streams.items():
            stream = folder.stream(name, seed, sampled)
            for method in chosen_methods.values():
                record = folder.resume(RunRecord(name, method.name, seed, len(stream)))
                if not record.finished and not record.failure:
                    schedule = Schedule(method, stream, seed, training)
                    restore = partial(folder.restore, record)
                    runs.append(Run(schedule, schedule.rehearse(), record, restore, save))

        if runs:
            if chosen["device"] == "cuda" and not torch.cuda.is_available():
                raise InputError(f"{root} holds a sweep on a GPU, and there is none here.")
            where = as_device(chosen["device"] if device == "auto" else device)
            runtime = Runtime(where, chosen["precision"], chosen["threads"], reader)
            _train(runs, train, test, runtime, engine, compile, narrator)
        results = report(root)
    narrator.say(f"Finished in {duration(time.perf_counter() - started)}. Results are in {root}")
    return results


def _train(
    runs: list[Run],
    train: Store,
    test: Store,
    runtime: Runtime,
    engine: str,
    compile: bool | None,
    narrator: Narrator,
) -> None:
    total, on_cpu = sum(run.images_left for run in runs), runtime.device.type == "cpu"
    if compile is None:
        compile = not on_cpu and total >= COMPILE_FROM_IMAGES
    resumed = sum(len(run.record.phases) for run in runs)
    narrator.say(
        f"Training {len(runs)} run{'s' * (len(runs) > 1)} on {train.title}: "
        f"{total:,} images, {runtime.precision}, "
        f"{device_name(runtime.device)}{f', threads: {runtime.threads}' if on_cpu else ''}."
        + (f" Resuming after {resumed} finished phases." if resumed else "")
    )
    with runtime.applied():
        require_herding(runtime.device)
        test_pixels = place(test, runtime.device, runtime.reader, len(test))
        test_pixels.stage(np.arange(len(test)))
        setting, engines = (
            Setting(train, test, test_pixels, runtime),
            Engines(engine, train, runtime),
        )
        groups: dict[str, list[Run]] = {}
        for run in runs:
            record = run.record
            earlier = record.environments[-1]["engine"] if record.phases else None
            name, why = engines.choose(run.schedule, earlier)
            if not record.phases:
                record.compiled = compile and name == "torch"
            environment = runtime.describe() | {"engine": name, "engine_reason": why}
            if environment not in record.environments[-1:]:
                record.environments.append(environment)
            groups.setdefault(name, []).append(run)

        def work() -> Iterator[int]:
            for name, group in groups.items():
                if name == "fused":
                    from fastgcil.engine.fused.bank import Shape
                    from fastgcil.engine.fused.seats import open_seats

                    training = group[0].schedule.training
                    shape = Shape(training.depth, *train.shape, train.classes)
                    lanes = open_seats(runtime.device, shape, training.batch_size, len(group))
                else:
                    lanes = open_lanes(runtime.device)
                if len(lanes) > 1:  # The longest start first, so that the lanes end together.
                    group.sort(key=lambda run: -run.images_left)
                yield from share(lanes, [partial(run.work, setting) for run in group])

        narrator.follow(work(), total, on_cpu)


def _choose(
    folder: RunFolder, device: str | torch.device, precision: str, decoder: str | None
) -> dict[str, Any]:
    """What the user left open stays as the folder has it, since it affects the figures."""
    earlier = folder.manifest["runtime"] if folder.manifest else {}
    kind = earlier["device"] if earlier and device == "auto" else as_device(device).type
    if precision == "mixed" and earlier.get("mixed") and kind == earlier["device"]:
        resolved = earlier["precision"]
    else:
        resolved = resolve_precision(precision, torch.device(kind))
    return {
        "device": kind,
        "precision": resolved,
        "mixed": earlier.get("mixed", precision == "mixed"),
        "threads": earlier.get("threads", torch.get_num_threads()),
        "decoder": decoder,
    }


def _manifest(
    train: Store,
    test: Store,
    training: Training,
    runtime: dict[str, Any],
    methods: dict[str, Method],
    scenarios: dict[str, Scenario],
) -> dict[str, Any]:
    def entry(settings: dict[str, Any], papers: dict[str, Any] | None) -> dict[str, Any]:
        return {"settings": settings, "as_paper": settings == papers and training == Training()}

    longtail = GCIL().describe(train.labels)
    return {
        "format": records.FORMAT,
        "data": describe_data(train, test),
        "training": {key: value for key, value in describe(training).items() if key != "kind"},
        "runtime": runtime,
        "methods": {n: entry(describe(m), describe(METHODS.get(n))) for n, m in methods.items()},
        "scenarios": {n: entry(s.describe(train.labels), longtail) for n, s in scenarios.items()},
    }


def _several(values: Any) -> list[Any]:
    return (
        list(values) if isinstance(values, Iterable) and not isinstance(values, str) else [values]
    )


def _seeds(seeds: Iterable[int]) -> list[int]:
    if not isinstance(seeds, Iterable) or not (seeds := list(seeds)):
        raise InputError(f"seeds must be a list of seeds, such as [0, 1, 2], not {seeds!r}.")
    for seed in seeds:
        require_whole("A seed", seed, 0, 2**63 - 1)
    return list(dict.fromkeys(map(int, seeds)))


def _by_name(kind: str, items: Iterable[Named]) -> dict[str, Named]:
    named: dict[str, Named] = {}
    for item in items:
        records.require_name(f"The {kind}'s name", item.name)
        if repr(named.setdefault(item.name, item)) != repr(item):
            raise InputError(
                f"Two different {kind}s are named {item.name!r}. Give each its own name=."
            )
    if not named:
        raise InputError(f"A sweep needs at least one {kind}.")
    return named
