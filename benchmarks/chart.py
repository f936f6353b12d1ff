"""Draws the comparison: a panel for each workload, and a bar for each server."""

from pathlib import Path
from statistics import median

from matplotlib.figure import Figure

from benchmarks.contest import Result
from benchmarks.servers import NAMES, OURS

BLUE, GREY, INK = "#2563c9", "#b4bac4", "#1c2430"


def draw(title: str, results: dict[str, Result], path: Path) -> None:
    figure = Figure(figsize=(2.2 * len(results) + 1.2, 2.5), layout="constrained")
    panels = figure.subplots(1, len(results), sharey=True, squeeze=False)[0]
    names = [OURS, *NAMES.values()]
    for axes, (cell, result) in zip(panels, results.items(), strict=True):
        for name, rates in {OURS: result.ours, **result.theirs}.items():
            at, rate = names.index(name), median(rates)
            axes.barh(at, rate, 0.7, color=BLUE if name == OURS else GREY)
            axes.text(rate, at, f" {rate:.0f}", va="center", fontsize=10, color=INK)
        heading = f"{cell}: {median(result.ratios):.1f}\u00d7"
        axes.set_title(heading, loc="left", fontsize=10, fontweight="bold", color=INK)
        axes.spines[["top", "right", "bottom"]].set_visible(False)
        axes.tick_params(length=0)
        axes.set_xticks([])
        axes.margins(x=0.25)
    panels[0].set_yticks(range(len(names)), names)
    panels[0].invert_yaxis()
    figure.supxlabel(f"{title}: tokens a second, and the ratio to the best peer", fontsize=10)
    figure.savefig(path, dpi=110)
