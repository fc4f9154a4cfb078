"""The runs that a sweep asks for: methods × scenarios × seeds, checked and expanded by `vary`."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

from fastgcil.engine.config import Training
from fastgcil.engine.errors import InputError, require_whole
from fastgcil.engine.methods import as_method
from fastgcil.engine.methods.base import Method
from fastgcil.engine.models.pretrained import with_pretrained_inputs
from fastgcil.engine.run_folder.paths import require_name
from fastgcil.engine.scenarios.base import Scenario
from fastgcil.engine.scenarios.names import as_scenario
from fastgcil.engine.scenarios.stream import Stream
from fastgcil.engine.sweep.variants import MethodVariant, ScenarioVariant, expand

MAX_RUNS = 100_000


@dataclass(frozen=True)
class Grid:
    """There is a run for each combination of a method, a scenario and a seed."""

    methods: dict[str, MethodVariant]
    scenarios: dict[str, ScenarioVariant]
    seeds: list[int]
    training: Training  # The settings before any were varied.


def make_grid(
    methods: Any, scenarios: Any, seeds: Iterable[int], training: Training, vary: Mapping[str, Any]
) -> Grid:
    """Check these arguments of `sweep`, and return their grid."""
    methods = _distinct("method", map(as_method, as_list(methods)))
    scenarios = _distinct("scenario", map(as_scenario, as_list(scenarios)))
    methods, scenarios = expand(
        [MethodVariant(method, training, base=method.name) for method in methods],
        [ScenarioVariant(scenario, base=scenario.name) for scenario in scenarios],
        vary,
    )
    for name, variant in methods.items():
        methods[name] = replace(variant, training=with_pretrained_inputs(variant.training))
    seeds = distinct_seeds(seeds)
    if (count := len(methods) * len(scenarios) * len(seeds)) > MAX_RUNS:
        raise InputError(f"The sweep has {count:,} runs, over the limit of {MAX_RUNS:,}.")
    return Grid(methods, scenarios, seeds, training)


def as_list(values: Any) -> list[Any]:
    """Accept a single method or scenario as a list of one."""
    several = isinstance(values, Iterable) and not isinstance(values, str | Stream)
    return list(values) if several else [values]


def distinct_seeds(seeds: Iterable[int]) -> list[int]:
    """Check the seeds, and drop those that are repeated."""
    if not isinstance(seeds, Iterable) or not (seeds := list(islice(seeds, MAX_RUNS + 1))):
        raise InputError(f"seeds must be a list of seeds, such as [0, 1, 2], not {seeds!r}.")
    if len(seeds) > MAX_RUNS:
        raise InputError(f"The sweep has more seeds than the limit of {MAX_RUNS:,} runs.")
    for seed in seeds:
        require_whole("A seed", seed, 0, 2**63 - 1)
    return list(dict.fromkeys(map(int, seeds)))


def _distinct[Named: (Method, Scenario)](kind: str, items: Iterable[Named]) -> list[Named]:
    """Drop repeated items, and refuse different items of one name."""
    by_name: dict[str, Named] = {}
    for item in items:
        require_name(f"The {kind}'s name", item.name)
        if repr(by_name.setdefault(item.name, item)) != repr(item):
            raise InputError(
                f"Two different {kind}s are named {item.name!r}. Give each its own name=."
            )
    if not by_name:
        raise InputError(f"A sweep needs at least one {kind}.")
    return list(by_name.values())
