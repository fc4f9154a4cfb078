"""The flags of a sweep, which `fastgcil run` and every recipe share."""

import re
import zlib
from argparse import ArgumentParser, BooleanOptionalAction, Namespace
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from fastgcil.engine.cli import values
from fastgcil.engine.cli.augmentation import (
    AUGMENT_FLAGS,
    IMAGE_SETTINGS,
    add_image_flags,
    image_settings,
)
from fastgcil.engine.cli.data import add_source_flags, source_options
from fastgcil.engine.config import (
    DEFAULT_RATES,
    ENGINES,
    LR_SCHEDULES,
    OPTIMIZERS,
    PHASE_SIZE,
    PHASES,
    PRECISIONS,
    TIMM,
    Training,
)
from fastgcil.engine.data.readers import READERS
from fastgcil.engine.errors import InputError
from fastgcil.engine.report.style import BUILT_IN_METHODS

TRAINING = vars(Training())
# A flag that is not given takes its value from QUICK, with --quick, or else from the recipe's
# defaults, or else from PAPER.
PAPER: dict[str, Any] = TRAINING | {
    "data": "cifar100",
    "seeds": [0, 1, 2, 3, 4],
    "phases": PHASES,
    "phase_size": PHASE_SIZE,
    "precision": "mixed",
    "holdout": 0,
    "vary": [],
}
QUICK: dict[str, Any] = {
    "data": "synthetic",
    "seeds": [0, 1],
    "phases": 5,
    "phase_size": 300,
    "max_classes": None,
    "epochs": 12,
    "batch_size": 64,
    "depth": 8,
    "model": "resnet",
}
SCENARIO_SIZES = ["phases", "phase_size", "max_classes", "first_classes", "class_order"]
# Sweeps that differ in one of these can't share a folder, so the default folder's name has them.
IN_FOLDER_NAME = [*SCENARIO_SIZES, *TRAINING, "precision", "size", "holdout", "validation"]
IN_FOLDER_NAME += AUGMENT_FLAGS
MAX_FOLDER_NAME_BYTES = 255  # This is the limit of the usual file systems.
TRAINING_HELP = {
    "learning_rate": f"AdamW takes {DEFAULT_RATES['adamw']} unless this is given",
    "depth": "of the model resnet",
    "model": "resnet, resnet18, slim-resnet18, timm:NAME or FILE.py:NAME",
    "rate_drops": "let the rate fall during each phase",
    "masked": "leave out classes not yet seen",
    "optimizer": " or ".join(OPTIMIZERS),
    "lr_schedule": " or ".join(LR_SCHEDULES),
    "lr_milestones": "the shares of a phase at which the rate drops",
    "lr_decay": "the factor on the rate at each milestone",
    "first_epochs": "of the first phase alone",
    "backbone_learning_rate": "0 freezes the backbone",
}
# These are argparse's options for the settings whose default doesn't show their type.
TRAINING_TYPES: dict[str, dict[str, Any]] = {
    "learning_rate": {"type": float},
    "lr_milestones": {"type": float, "nargs": "+"},
    "first_epochs": {"type": int},
    "backbone_learning_rate": {"type": float},
}


def add_flags(
    parser: ArgumentParser,
    methods: Sequence[str],
    scenarios: Sequence[str],
    name: str = "",
    defaults: dict[str, Any] | None = None,
) -> None:
    """Add a sweep's flags to the parser. The other parameters are those of `main.recipe`."""
    defaults = PAPER | (defaults or {})
    parser.set_defaults(action=run, default_scenarios=scenarios, recipe=name, defaults=defaults)
    add = parser.add_argument_group("what to run").add_argument
    add(
        "--quick",
        action="store_true",
        help="a smoke test on generated images; other flags override it",
    )
    add(
        "--methods",
        nargs="+",
        default=methods,
        metavar="NAME",
        help=f"{' '.join(BUILT_IN_METHODS)} FILE.py FILE.py:CLASS (default: {' '.join(methods)})",
    )
    add(
        "--scenarios",
        nargs="+",
        metavar="NAME",
        help="uniform task-varied longtail class-incremental FILE.py FILE.py:CLASS "
        f"(default: {' '.join(scenarios)})",
    )
    add("--seeds", nargs="+", type=int, metavar="N", help="default: 0 1 2 3 4")
    add(
        "--vary",
        nargs="+",
        action="extend",
        metavar="NAME=A,B",
        help=f"a grid over any settings (default: {' '.join(defaults['vary']) or 'none'})",
    )
    add("--out", type=Path, metavar="DIR", help="default: under runs/, named by the settings")
    add("--tensorboard", action="store_true", help="log each phase, in each run's folder")

    group = parser.add_argument_group("data")
    group.add_argument("--data", help="cifar100 (default), cifar10, synthetic or a path")
    add_source_flags(group)
    group.add_argument(
        "--validation",
        type=float,
        metavar="SHARE",
        help="hold this share out of the training data, and test on it",
    )
    group.add_argument(
        "--reader", choices=READERS, default="native", help="what decodes a compressed store"
    )

    add = parser.add_argument_group("stream").add_argument
    add("--phases", type=int, metavar="N", help=f"default: {PHASES}")
    add(
        "--phase-size", type=int, metavar="N", help=f"new images in a phase (default: {PHASE_SIZE})"
    )
    limit = defaults.get("max_classes", "all")
    add("--max-classes", type=int, metavar="N", help=f"most classes in a phase (default: {limit})")
    add("--first-classes", type=int, metavar="N", help="classes in class-incremental's first phase")
    add(
        "--class-order",
        nargs="+",
        type=int,
        metavar="N",
        help="class-incremental's order: a seed such as 1993, or every class (default: "
        f"{defaults.get('class_order', 'one for each of --seeds')})",
    )
    add("--stream", type=Path, metavar="FILE", help="replay a saved stream for every seed")

    add = parser.add_argument_group("training").add_argument
    for setting, default in TRAINING.items():
        if setting in IMAGE_SETTINGS:
            continue
        flag = f"--{setting.replace('_', '-')}"
        text = f"{TRAINING_HELP.get(setting, '')} (default: {defaults[setting]})"
        if isinstance(default, bool):
            add(flag, action=BooleanOptionalAction, help=text)
        else:
            kind = TRAINING_TYPES.get(setting, {"type": type(default)})
            add(flag, metavar="NAME" if isinstance(default, str) else "N", help=text, **kind)
    add_image_flags(parser)

    add = parser.add_argument_group("where and how").add_argument
    add(
        "--device",
        nargs="+",
        default=["auto"],
        help="auto (default), cpu, cuda or cuda:N; several get a worker each",
    )
    add("--slurm", nargs="*", metavar="NAME=VALUE", help="send a job array, with sbatch's options")
    add("--workers", type=int, metavar="N", help="the size of that array (default: up to 8)")
    add("--precision", choices=PRECISIONS, help="default: mixed")
    add("--engine", choices=ENGINES, default="auto")
    add(
        "--compile", action=BooleanOptionalAction, help="torch.compile (default: for long GPU jobs)"
    )


def run(flags: Namespace) -> int:
    """Run the sweep that the flags describe, print its tables, and return the exit status."""
    given = {name: value for name, value in vars(flags).items() if value is not None}
    defaults = flags.defaults | (QUICK if flags.quick else {})
    settings = defaults | given
    vary = values.grid(settings["vary"])
    _refuse_unused(given, settings, vary)
    if not _trains_resnet(settings, vary):
        settings["depth"] = Training.depth  # The depth of --quick is for "resnet" alone.
    model = {"model": values.model(settings["model"])}
    training = Training(
        **{name: settings[name] for name in TRAINING} | model | image_settings(settings, given)
    )
    # A folder's name shows a given rate unless it is the default of this optimiser.
    usual = Training(learning_rate=defaults["learning_rate"], optimizer=training.optimizer)
    defaults["learning_rate"] = usual.learning_rate

    # These imports are slow, so the checks above come first.
    from fastgcil.engine.data.catalog import open_splits
    from fastgcil.engine.data.sources import Options
    from fastgcil.engine.scenarios.saved import SavedStream
    from fastgcil.engine.scenarios.stream import Stream
    from fastgcil.engine.sweep.launch.launcher import Launcher
    from fastgcil.engine.sweep.sweep import sweep

    methods = values.methods(flags.methods)
    # A scenario's own defaults hold unless a flag, --quick or the recipe changes them.
    changed = [n for n in SCENARIO_SIZES if n in given or settings.get(n) != PAPER.get(n)]
    names = [] if flags.stream else flags.scenarios or flags.default_scenarios
    scenarios = names and values.scenarios(names, {n: settings[n] for n in changed}, given)
    slurm = None if flags.slurm is None else values.slurm(flags.slurm)
    if settings["data"] in ("cifar100", "cifar10"):  # Their download may take half an hour.
        root = flags.out or _default_folder(settings["data"], given, defaults)
        Launcher.of(flags.device, slurm, flags.workers).require_usable(root)
    needs_test = flags.validation is None
    stores = open_splits(settings["data"], Options(**source_options(flags)), need_test=needs_test)
    train = stores["train"]
    if flags.stream:
        stream = Stream.load(flags.stream, train.labels)
        phases = given.get("phases", min(len(stream), defaults["phases"]) if flags.quick else None)
        scenarios = [SavedStream(stream, phases, flags.stream.stem)]
    results = sweep(
        methods,
        scenarios,
        settings["seeds"],
        out=flags.out or _default_folder(train.about.name, given, defaults),
        data=(train, stores["test"]) if needs_test else train,
        training=training,
        vary=vary,
        validation=flags.validation,
        device=flags.device,
        slurm=slurm,
        workers=flags.workers,
        precision=settings["precision"],
        engine=flags.engine,
        compile=flags.compile,
        reader=flags.reader,
        tensorboard=flags.tensorboard,
    )
    print(f"\n{results}", end="")
    if flags.quick:
        print("\nThis was a smoke test (--quick). It is too small to say which method is better.")
    return 1 if results.failed else 0


def _trains_resnet(settings: dict[str, Any], vary: dict[str, Any]) -> bool:
    """Return whether any run has the model "resnet", which is the only one with a depth."""
    models = vary.get("model") or vary.get("training.model") or [settings["model"].casefold()]
    return "resnet" in models


def _refuse_unused(given: dict[str, Any], settings: dict[str, Any], vary: dict[str, Any]) -> None:
    """Refuse a flag that would change nothing, since it is probably a misunderstanding."""
    unused = ["scenarios", *SCENARIO_SIZES[1:]] if "stream" in given else []
    reasons = dict.fromkeys(unused, "--stream")
    reasons |= {name: f"--vary {name}" for name in vary if name in (*SCENARIO_SIZES, *TRAINING)}
    if "order" in vary:
        reasons["class_order"] = "--vary order"
    for name in AUGMENT_FLAGS:
        if varied := {name, "augment"} & {*vary}:
            reasons[name] = f"--vary {min(varied)}"
    if not _trains_resnet(settings, vary):
        reasons["depth"] = "--model, unless that is resnet"
    for name, reason in reasons.items():
        if name in given:
            raise InputError(f"--{name.replace('_', '-')} has no meaning with {reason}.")


def _short(value: Any) -> str:
    """Return a flag's value for a folder's name. A long list, such as a class order, is hashed."""
    if isinstance(value, list):
        text = "_".join(map(str, value))
        return _hashed(text) if value[8:] else text
    text = str(value)
    return text if text.casefold().startswith(TIMM) else text.rpartition(":")[2]


def _hashed(text: str) -> str:
    return f"{zlib.crc32(text.encode()):08x}"


def _default_folder(data: str, given: dict[str, Any], defaults: dict[str, Any]) -> Path:
    """Name a folder by the data and the changed settings, so that recipes reuse equal runs."""
    changed = [
        f"{name}{_short(given[name])}"
        for name in IN_FOLDER_NAME
        if name in given and given[name] != defaults.get(name)
    ]
    parts = filter(None, [data, given["recipe"], "quick" * given["quick"], *changed])
    name = re.sub(r"[^\w.-]+", "_", "-".join(parts))
    if len(name.encode()) > MAX_FOLDER_NAME_BYTES:
        name = f"{name.encode()[:200].decode(errors='ignore')}-{_hashed(name)}"
    return Path("runs", name)
