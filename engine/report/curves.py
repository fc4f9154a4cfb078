"""Accuracy by phase, a panel for each scenario: the paper's Figure 2."""

from pathlib import Path

from matplotlib.ticker import MaxNLocator

from fastgcil.engine.distributions import WEIGHTINGS
from fastgcil.engine.report import style
from fastgcil.engine.report.results import Results

PANELS_A_ROW = 3


def draw(results: Results, *paths: Path) -> None:
    scenarios = results.scenarios
    names = [name for name in dict.fromkeys([*WEIGHTINGS, *scenarios]) if name in scenarios]
    columns, rows = min(len(names), PANELS_A_ROW), -(-len(names) // PANELS_A_ROW)
    styles = style.line_styles(list(results.manifest["methods"]))
    with style.figure(max(5, 3.3 * columns), 0.8 + 2.8 * rows, *paths) as figure:
        panels = figure.subplots(rows, columns, sharey=True, squeeze=False)
        lines = {}
        for panel, name in zip(panels.flat, names, strict=False):
            for cell in scenarios[name]:
                table, look = cell.accuracies, styles[cell.method]
                phases, mean = range(1, cell.phases + 1), table.mean(0)
                [lines[cell.method]] = panel.plot(
                    phases, mean, markersize=3.5, linewidth=1.2, **look
                )
                if len(table) > 1:
                    std = table.std(0, ddof=1)
                    panel.fill_between(
                        phases, mean - std, mean + std, color=look["color"], alpha=0.15, lw=0
                    )
            seeds = sorted({len(cell.runs) for cell in scenarios[name]})
            count = f"{seeds[0]}–{seeds[-1]}" if len(seeds) > 1 else str(seeds[0])
            state = "" if all(cell.finished for cell in scenarios[name]) else ", unfinished"
            panel.set(title=f"{name} ({count} seed{'s' * (count != '1')}{state})", xlabel="Phase")
            panel.xaxis.set_major_locator(
                MaxNLocator(integer=True, min_n_ticks=1, steps=[1, 2, 5, 10])
            )
            panel.grid(alpha=0.25)
        for panel in panels.flat[len(names) :]:
            panel.remove()
        for panel in panels[:, 0]:
            panel.set_ylabel("Top-1 accuracy (%)")
        panels[0, 0].set_ylim(0, min(100, panels[0, 0].get_ylim()[1]))
        figure.suptitle(f"{results.data}: mean ± standard deviation", fontsize=10)
        handles = [lines[method] for method in styles if method in lines]
        figure.legend(handles=handles, loc="outside lower center", ncols=3 * columns)
