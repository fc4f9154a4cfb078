"""A run folder's records, grouped for comparison."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from fastgcil.engine.records import RECORD, RunRecord, read_manifest, read_record

if TYPE_CHECKING:
    from pandas import DataFrame


@dataclass(frozen=True)
class Cell:
    """The runs of one method on one scenario that may be averaged.

    These are the finished runs. While there is none they are the unfinished ones, cut to the
    phases that all of them have. A failed run is never among them.
    """

    scenario: str
    method: str
    runs: list[RunRecord]

    @property
    def finished(self) -> bool:
        return self.runs[0].finished

    @property
    def phases(self) -> int:
        return min(len(run.phases) for run in self.runs)

    @cached_property
    def accuracies(self) -> NDArray[np.float64]:
        """In percent: [runs, phases]."""
        return np.array([[p.accuracy for p in run.phases[: self.phases]] for run in self.runs])


@dataclass(frozen=True)
class Results:
    """What `sweep` and `report` return. `str` gives the summary table."""

    root: Path
    manifest: dict[str, Any]
    runs: list[RunRecord]

    @classmethod
    def read(cls, root: Path) -> "Results":
        manifest = read_manifest(root)
        runs = []
        for scenario in manifest["scenarios"]:
            for method in manifest["methods"]:
                # A copy of a run's folder, such as "seed-0 (copy)", is not one more seed.
                paths = (root / "runs" / scenario / method).glob(f"seed-*/{RECORD}")
                found = [read_record(path) for path in paths if path.parent.name[5:].isdecimal()]
                runs += sorted(found, key=lambda run: run.seed)
        return cls(root, manifest, runs)

    def part(self, methods: list[str], scenarios: list[str]) -> "Results | None":
        """The runs of this grid, in its order, if the folder has been asked for all its names."""
        if {*methods} - {*self.manifest["methods"]} or {*scenarios} - {*self.manifest["scenarios"]}:
            return None
        runs = [run for run in self.runs if run.method in methods and run.scenario in scenarios]
        runs.sort(key=lambda run: (scenarios.index(run.scenario), methods.index(run.method)))
        return Results(self.root, self.manifest, runs)

    @property
    def data(self) -> str:
        """The data's name, which tells if it is synthetic."""
        return str(self.manifest["data"]["name"])

    @property
    def failed(self) -> list[RunRecord]:
        return [run for run in self.runs if run.failure]

    @cached_property
    def cells(self) -> list[Cell]:
        groups: dict[tuple[str, str], list[RunRecord]] = {}
        for run in self.runs:
            if run.phases and not run.failure:
                groups.setdefault((run.scenario, run.method), []).append(run)
        return [
            Cell(scenario, method, [run for run in runs if run.finished] or runs)
            for (scenario, method), runs in groups.items()
        ]

    @property
    def scenarios(self) -> dict[str, list[Cell]]:
        groups: dict[str, list[Cell]] = {}
        for cell in self.cells:
            groups.setdefault(cell.scenario, []).append(cell)
        return groups

    @cached_property
    def varied(self) -> list[str]:
        """The settings that a grid has changed for any of the runs."""
        places = dict.fromkeys((run.scenario, run.method) for run in self.runs)
        return list(dict.fromkeys(key for place in places for key in self.settings(*place)))

    def settings(self, scenario: str, method: str) -> dict[str, Any]:
        """What a grid has changed for these two."""
        entries = self.manifest["scenarios"][scenario], self.manifest["methods"][method]
        return {key: value for entry in entries for key, value in entry["varied"].items()}

    def training(self, method: str) -> dict[str, Any]:
        changed = self.manifest["methods"][method]["settings"].get("training", {})
        return dict(self.manifest["training"] | changed)

    def frame(self, table: str = "results") -> "DataFrame":
        """One of the CSV files of a report, by its name."""
        from pandas import DataFrame

        from fastgcil.engine.report import build, formats

        header, *lines = formats.flat(build.make_table(self, table))
        return DataFrame(lines, columns=header)

    def __str__(self) -> str:
        from fastgcil.engine.report import formats, tables

        shown = (
            tables.summary(self),
            tables.follow_up(self),
            tables.class_groups(self),
            tables.differences(self, leaders_only=True),
        )
        return "\n".join(formats.plain(table) for table in shown if table.rows or table.notes)
