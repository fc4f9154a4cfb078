"""`report`: every table and figure of a run folder, from its records alone."""

from pathlib import Path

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
    "table1": (tables.summary, [*_FORMATS]),
}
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
    for name, (make, endings) in _TABLES.items():
        if shown := paper.table1(results) if name == "table1" else results:
            table = make(shown)
            for ending in endings:
                write_text(results.root / f"{name}.{ending}", _FORMATS[ending](table))
    draw_figures(results)
    return results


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
