"""Draws the comparison: a panel for each model, and a pair of bars for each workload."""

from pathlib import Path
from statistics import median

from matplotlib.figure import Figure

from benchmarks.contest import Result

OURS, THEIRS, INK = "#2563c9", "#b4bac4", "#1c2430"


def draw(tables: dict[str, dict[str, Result]], path: Path) -> None:
    figure = Figure(figsize=(3.7 * len(tables) + 1.6, 4.4), layout="constrained")
    panels = figure.subplots(1, len(tables), sharey=True, sharex=True, squeeze=False)[0]
    cells = list(dict.fromkeys(cell for results in tables.values() for cell in results))
    for axes, (title, results) in zip(panels, tables.items(), strict=True):
        for cell, result in results.items():
            at, ours, theirs = cells.index(cell), median(result.ours), median(result.theirs)
            axes.barh([at - 0.19, at + 0.19], [ours, theirs], 0.36, color=[OURS, THEIRS])
            labels = (f" {ours:.0f}  ({median(result.ratios):.1f}\u00d7)", f" {theirs:.0f}")
            for y, x, label in zip((at - 0.19, at + 0.19), (ours, theirs), labels, strict=True):
                axes.text(x, y, label, va="center", fontsize=9, color=INK)
        axes.set_title(title, loc="left", fontsize=11, fontweight="bold", color=INK)
        axes.spines[["top", "right", "bottom"]].set_visible(False)
        axes.tick_params(length=0)
        axes.set_xticks([])
        axes.margins(x=0.4)
    panels[0].set_yticks(range(len(cells)), cells)
    panels[0].invert_yaxis()
    names = ["Bellpull, tokens/s", "The better of llama.cpp and ik_llama.cpp"]
    figure.legend(panels[0].patches[:2], names, loc="outside lower center", ncols=2, frameon=False)
    figure.savefig(path, dpi=110)
