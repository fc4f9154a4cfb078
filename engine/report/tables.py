"""What each table holds. `formats` writes them."""

from dataclasses import dataclass, field
from itertools import combinations

import numpy as np

from fastgcil.engine.report import metrics, paper
from fastgcil.engine.report.metrics import Spread
from fastgcil.engine.report.results import Cell, Results

Value = str | int | float | Spread


@dataclass(frozen=True)
class Table:
    title: str
    data: str
    columns: list[str]
    rows: list[list[Value]]
    notes: list[str] = field(default_factory=list)


def phases(results: Results) -> Table:
    """A line for each phase of each run that has not failed."""
    columns = "scenario method seed phase images classes_seen accuracy loss exemplars finished"
    rows: list[list[Value]] = []
    for run in results.runs:
        if run.failure or not run.phases:
            continue
        seen = np.count_nonzero(np.cumsum([p.class_counts for p in run.phases], 0), axis=1)
        for number, phase in enumerate(run.phases, 1):
            place: list[Value] = [run.scenario, run.method, run.seed, number]
            sizes = [sum(phase.class_counts), int(seen[number - 1])]
            rows.append(
                [*place, *sizes, phase.accuracy, phase.loss, phase.exemplars, int(run.finished)]
            )
    return Table("Accuracy by phase", results.data, columns.split(), rows)


def summary(results: Results) -> Table:
    cells = results.cells
    papers = [_paper(results, cell) for cell in cells]
    columns = ["scenario", "method", "seeds", "phases", "mean accuracy", "final accuracy"]
    rows: list[list[Value]] = [
        [*_place(cell), cell.phases, Spread.of(table.mean(1)), Spread.of(table[:, -1])]
        for cell in cells
        for table in [cell.accuracies]
    ]
    if not np.isnan(papers).all():
        columns.append("paper's mean")
        rows = [[*row, theirs] for row, theirs in zip(rows, papers, strict=True)]
    title = "Top-1 accuracy in percent, mean ± standard deviation over seeds"
    return Table(title, results.data, columns, rows, _notes(results))


def class_groups(results: Results) -> Table:
    rows: list[list[Value]] = []
    for cell in results.cells:
        measures = [
            [
                Spread.of(metrics.forgetting(table)).mean,
                *metrics.by_frequency(run.phases[: cell.phases], table),
            ]
            for run, table in zip(cell.runs, _class_accuracies(results, cell), strict=True)
        ]
        rows.append([*_place(cell), *map(Spread.of, np.transpose(measures))])
    columns = ["scenario", "method", "seeds", "forgetting", "rare", "middling", "frequent"]
    title = "Forgetting, and final accuracy by how often a class came, in percent"
    return Table(title, results.data, columns, rows, _notes(results, failures=False))


def classes(results: Results) -> Table:
    rows: list[list[Value]] = []
    for cell in results.cells:
        tables = _class_accuracies(results, cell)
        final = np.transpose([table[-1] for table in tables])
        forgotten = np.transpose([metrics.forgetting(table) for table in tables])
        for label, name in enumerate(results.manifest["data"]["class_names"]):
            measures = Spread.of(final[label]), Spread.of(forgotten[label])
            rows.append([*_place(cell), cell.phases, label, name, *measures])
    columns = [
        "scenario",
        "method",
        "seeds",
        "phases",
        "class",
        "name",
        "final accuracy",
        "forgetting",
    ]
    return Table("Accuracy and forgetting by class", results.data, columns, rows)


def differences(results: Results, leaders_only: bool = False) -> Table:
    """Each pair of methods over the seeds that both have finished, on which they share a stream."""
    rows: list[list[Value]] = []
    for scenario, cells in results.scenarios.items():
        means = {
            cell.method: {
                run.seed: mean for run, mean in zip(cell.runs, cell.accuracies.mean(1), strict=True)
            }
            for cell in cells
            if cell.finished
        }
        ranking = sorted(means, key=lambda method: -np.mean(list(means[method].values())))
        for ahead, behind in combinations(ranking, 2):
            gaps = [
                means[ahead][seed] - mean
                for seed, mean in means[behind].items()
                if seed in means[ahead]
            ]
            if gaps and (ahead == ranking[0] or not leaders_only):
                gap = Spread.of(gaps)
                rows.append([scenario, ahead, behind, gap.count, gap.mean, *gap.interval()])
    columns = ["scenario", "method", "against", "seeds", "difference", "low", "high"]
    title = "Paired differences in mean accuracy, in points, with 95% confidence intervals"
    return Table(title, results.data, columns, rows)


def _place(cell: Cell) -> list[Value]:
    return [cell.scenario, cell.method, len(cell.runs)]


def _class_accuracies(results: Results, cell: Cell) -> list[metrics.Floats]:
    counts = results.manifest["data"]["test_counts"]
    return [metrics.class_accuracies(run.phases[: cell.phases], counts) for run in cell.runs]


def _paper(results: Results, cell: Cell) -> float:
    manifest = results.manifest
    parts = manifest["data"], manifest["scenarios"][cell.scenario], manifest["methods"][cell.method]
    comparable = cell.finished and all(part["as_paper"] for part in parts)
    return paper.TABLE1.get(cell.method, np.nan) if comparable else np.nan


def _notes(results: Results, failures: bool = True) -> list[str]:
    notes = [
        f"FAILED and left out: {run.label}, {run.failure}." for run in results.failed if failures
    ]
    for cell in results.cells:
        name, planned = f"{cell.method} on {cell.scenario}", cell.runs[0].planned_phases
        if not cell.finished:
            notes.append(f"Unfinished: {name} covers {cell.phases} of {planned} phases.")
        elif waiting := [
            str(run.seed)
            for run in results.runs
            if (run.scenario, run.method) == (cell.scenario, cell.method)
            and not (run.finished or run.failure)
        ]:
            notes.append(f"Unfinished and left out: {name}, seed {', '.join(waiting)}.")
    return notes if notes or results.cells else ["No run has finished a phase yet."]
