"""The flags of a sweep, which `fastgcil run` and every recipe share."""

import re
from argparse import ArgumentParser, BooleanOptionalAction, Namespace
from collections.abc import Sequence
from dataclasses import fields
from pathlib import Path
from typing import Any

from fastgcil.engine.cli.data import add_source_flags, source_options
from fastgcil.engine.data.readers import READERS
from fastgcil.engine.errors import InputError
from fastgcil.engine.train.settings import ENGINES, PRECISIONS, Training

PAPER: dict[str, Any] = {"data": "cifar100", "seeds": [0, 1, 2, 3, 4]}
QUICK: dict[str, Any] = {
    "data": "synthetic",
    "seeds": [0, 1],
    "phases": 5,
    "phase_size": 300,
    "epochs": 12,
    "batch_size": 64,
    "depth": 8,
}
TRAINING = [field.name for field in fields(Training)]
SCENARIO = ["phases", "phase_size", "max_classes", "first_classes"]
# Sweeps that differ in one of these can't share a folder, so the default's name shows them.
IN_FOLDER_NAME = [*SCENARIO, *TRAINING, "precision", "size", "holdout"]


def add_flags(parser: ArgumentParser, methods: Sequence[str], scenarios: Sequence[str]) -> None:
    parser.set_defaults(action=run, default_scenarios=scenarios)
    add = parser.add_argument_group("what to run").add_argument
    add(
        "--quick",
        action="store_true",
        help="a small job on generated images; other flags override it",
    )
    add(
        "--methods",
        nargs="+",
        default=methods,
        metavar="NAME",
        help=f"finetune er remix remix-v1 remix-v2 mixup cn gem full "
        f"(default: {' '.join(methods)})",
    )
    add(
        "--scenarios",
        nargs="+",
        metavar="NAME",
        help=f"uniform task-varied longtail class-incremental (default: {' '.join(scenarios)})",
    )
    add("--seeds", nargs="+", type=int, metavar="N", help="default: 0 1 2 3 4")
    add("--out", type=Path, metavar="DIR", help="default: under runs/, named by the settings")

    group = parser.add_argument_group("data")
    group.add_argument("--data", help="cifar100 (default), cifar10, synthetic or a path")
    add_source_flags(group)
    group.add_argument(
        "--reader", choices=READERS, default="native", help="what decodes a compressed store"
    )

    add = parser.add_argument_group("stream").add_argument
    add("--phases", type=int, metavar="N", help="default: 20")
    add("--phase-size", type=int, metavar="N", help="new images in a phase (default: 1000)")
    add("--max-classes", type=int, metavar="N", help="most classes in a phase (default: all)")
    add("--first-classes", type=int, metavar="N", help="classes in class-incremental's first phase")
    add("--stream", type=Path, metavar="FILE", help="replay a saved stream for every seed")

    add = parser.add_argument_group("training").add_argument
    for name, default in vars(Training()).items():
        add(
            f"--{name.replace('_', '-')}",
            type=type(default),
            metavar="N",
            help=f"default: {default}",
        )
    add("--device", default="auto", help="auto (default), cpu, cuda or cuda:N")
    add("--precision", choices=PRECISIONS, help="default: mixed")
    add("--engine", choices=ENGINES, default="auto")
    add(
        "--compile", action=BooleanOptionalAction, help="torch.compile (default: for long GPU jobs)"
    )


def run(flags: Namespace) -> int:
    given = {name: value for name, value in vars(flags).items() if value is not None}
    settings = PAPER | (QUICK if flags.quick else {}) | given
    training = Training(**{name: settings[name] for name in TRAINING if name in settings})
    _refuse_unused(given)

    from fastgcil.engine.data.catalog import load
    from fastgcil.engine.methods import as_method
    from fastgcil.engine.scenario import Replay, Scenario, as_scenario
    from fastgcil.engine.stream import Stream
    from fastgcil.engine.sweep.grid import sweep

    methods = [as_method(name.casefold()) for name in flags.methods]
    sizes = {name: settings[name] for name in SCENARIO if name in settings}
    scenarios: list[Scenario] = [
        as_scenario(name.casefold(), **sizes) for name in flags.scenarios or flags.default_scenarios
    ]
    train, test = load(settings["data"], **source_options(flags))
    if flags.stream:
        stream = Stream.load(flags.stream, train.labels)
        phases = given.get("phases", min(len(stream), settings.get("phases", len(stream))))
        scenarios = [Replay(stream, phases, flags.stream.stem)]
    results = sweep(
        methods,
        scenarios,
        settings["seeds"],
        out=flags.out or _default_folder(train.about.name, given),
        data=(train, test),
        training=training,
        device=flags.device,
        precision=settings.get("precision", "mixed"),
        engine=flags.engine,
        compile=flags.compile,
        reader=flags.reader,
    )
    print(f"\n{results}", end="")
    return 1 if results.failed else 0


def _refuse_unused(given: dict[str, Any]) -> None:
    """A flag that would change nothing is more likely a misunderstanding than a wish."""
    names = {name.casefold() for name in given.get("scenarios", given["default_scenarios"])}
    if "stream" in given:
        reason, unused = "--stream", ["scenarios", "phase_size", "max_classes", "first_classes"]
    else:
        reason = f"--scenarios {' '.join(sorted(names))}"
        unused = ["phase_size", "max_classes"] if names == {"class-incremental"} else []
        unused += [] if "class-incremental" in names else ["first_classes"]
    for name in unused:
        if name in given:
            raise InputError(f"--{name.replace('_', '-')} has no meaning with {reason}.")


def _default_folder(data: str, given: dict[str, Any]) -> Path:
    """Recipes with equal settings share a folder, and so reuse each other's runs."""
    usual = {"phases": 20, "phase_size": 1000, "precision": "mixed", "holdout": 0} | vars(
        Training()
    )
    usual |= QUICK if given["quick"] else {}
    changed = [f"{n}{given[n]}" for n in IN_FOLDER_NAME if n in given and given[n] != usual.get(n)]
    return Path(
        "runs", re.sub(r"[^\w.-]+", "_", "-".join([data, *["quick"] * given["quick"], *changed]))
    )
