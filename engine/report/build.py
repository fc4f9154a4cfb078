"""`report`: every table and figure of a run folder, from its records alone."""

from pathlib import Path

from fastgcil.engine.files import PathLike, write_text
from fastgcil.engine.report import formats, tables
from fastgcil.engine.report.results import Results

_FORMATS = {"csv": formats.comma_separated, "md": formats.markdown, "tex": formats.latex}
_TABLES = {
    "results": (tables.phases, ["csv"]),
    "summary": (tables.summary, ["csv", "md", "tex"]),
    "forgetting": (tables.class_groups, ["csv", "md", "tex"]),
    "differences": (tables.differences, ["csv", "md", "tex"]),
    "classes": (tables.classes, ["csv"]),
}
_FIGURES = ("accuracy.png", "accuracy.pdf", "stream.png", "samples.png")
OUTPUTS = (*(f"{name}.{end}" for name, (_, ends) in _TABLES.items() for end in ends), *_FIGURES)


def report(folder: PathLike) -> Results:
    """Write the tables and figures into a run folder, which may be partial or in use."""
    results = Results.read(Path(folder).expanduser())
    for name, (make, endings) in _TABLES.items():
        table = make(results)
        for ending in endings:
            write_text(results.root / f"{name}.{ending}", _FORMATS[ending](table))
    draw_figures(results)
    return results


def draw_figures(results: Results) -> None:
    from fastgcil.engine.report import curves, pictures

    png, pdf, stream, samples = (results.root / name for name in _FIGURES)
    if results.cells:
        curves.draw(results, png, pdf)
        pictures.draw_streams(results, stream)
        pictures.draw_samples(results, samples)
    else:  # Runs that an earlier report drew have failed since.
        for stale in (png, pdf, stream, samples):
            stale.unlink(missing_ok=True)
