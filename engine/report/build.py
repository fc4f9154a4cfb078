"""`report`: every table and figure of a run folder, from its records alone."""

from pathlib import Path

from fastgcil.engine.errors import require_choice
from fastgcil.engine.files import PathLike, write_text
from fastgcil.engine.report import formats, paper, tables
from fastgcil.engine.report.results import Results

_FORMATS = {"csv": formats.comma_separated, "md": formats.markdown, "tex": formats.latex}
_TABLES = {
    "results": (tables.phases, ["csv"]),
    "summary": (tables.summary, [*_FORMATS]),
    "forgetting": (tables.class_groups, [*_FORMATS]),
    "differences": (tables.differences, [*_FORMATS]),
    "classes": (tables.classes, ["csv"]),
    "follow-up": (tables.follow_up, [*_FORMATS]),
    "table1": (tables.summary, [*_FORMATS]),
}
_OPTIONAL = ("follow-up", "table1")  # Only in folders that have such runs.
_FIGURES = {
    "accuracy": ["png", "pdf"],
    "figure2": ["png", "pdf"],
    "stream": ["png"],
    "samples": ["png"],
}
OUTPUTS = (
    *(f"{name}.{ending}" for name, (_, endings) in _TABLES.items() for ending in endings),
    *(f"{name}.{ending}" for name, endings in _FIGURES.items() for ending in endings),
)


def report(folder: PathLike) -> Results:
    """Write the tables and figures into a run folder, which may be partial or in use."""
    results = Results.read(Path(folder).expanduser())
    for name, (_, endings) in _TABLES.items():
        table = make_table(results, name)
        if table.rows or name not in _OPTIONAL or (results.root / f"{name}.csv").exists():
            for ending in endings:
                write_text(results.root / f"{name}.{ending}", _FORMATS[ending](table))
    draw_figures(results)
    return results


def make_table(results: Results, name: str) -> tables.Table:
    require_choice("table", name, _TABLES)
    if name == "table1":
        results = paper.table1(results) or Results(results.root, results.manifest, [])
    return _TABLES[name][0](results)


def draw_figures(results: Results) -> None:
    from fastgcil.engine.report import curves, pictures

    for name, draw, shown in (
        ("accuracy", curves.draw, results),
        ("figure2", curves.draw, paper.figure2(results)),
        ("stream", pictures.draw_streams, results),
        ("samples", pictures.draw_samples, results),
    ):
        paths = [results.root / f"{name}.{ending}" for ending in _FIGURES[name]]
        if shown and shown.cells:
            draw(shown, *paths)
        elif shown:  # Runs that an earlier report drew may have failed since.
            for stale in paths:
                stale.unlink(missing_ok=True)
