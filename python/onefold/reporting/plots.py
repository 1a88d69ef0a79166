"""Plots, drawn with matplotlib and without a display."""

import base64
import io
import math
import warnings
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from onefold.errors import RefusedError, printable

# Pairs of a step and a value.
Curve = list[list[float]]


def _numbers(values: list[float | None]) -> list[float]:
    return [math.nan if value is None else value for value in values]


def curves_as_image(
    curves: dict[str, Curve], is_labelled: bool, bands: dict[str, tuple[Curve, Curve]] | None = None
) -> str:
    """As a data URL. `bands` has the lower and the upper bound of some of the curves."""
    # The browser sets the text, so any script shows. A layout engine would take most of the time.
    with (
        matplotlib.rc_context({"svg.fonttype": "none", "font.size": 9, "text.parse_math": False}),
        warnings.catch_warnings(),
    ):
        warnings.filterwarnings("ignore", "Glyph")
        figure = Figure(figsize=(4.2, 2.5))
        axes = figure.add_axes((0.14, 0.11, 0.82, 0.81))
        for label, points in curves.items():
            (line,) = axes.plot(
                *zip(*points, strict=True),
                marker="." if len(points) < 30 else "",
                linewidth=1.2,
                label=printable(label),
            )
            if bands and label in bands:
                (steps, lows), (_, highs) = (zip(*bound, strict=True) for bound in bands[label])
                axes.fill_between(steps, lows, highs, color=line.get_color(), alpha=0.15, linewidth=0)
        axes.xaxis.set_major_locator(MaxNLocator(5, integer=True, min_n_ticks=1))
        axes.yaxis.set_major_locator(MaxNLocator(4))
        axes.ticklabel_format(axis="y", scilimits=(-3, 5), useOffset=False)
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(axis="y", color="0.92")
        if is_labelled:
            axes.legend(fontsize=8, edgecolor="none")
        image = io.BytesIO()
        figure.savefig(image, format="svg", metadata=dict.fromkeys(["Creator", "Date", "Format", "Type"]))
    return "data:image/svg+xml;base64," + base64.b64encode(image.getvalue()).decode()


def plot_comparison(comparison: dict[str, Any], path: Path) -> None:
    """A column for each quantity: the two runs, and below them their error."""
    panels = comparison["panels"]
    figure = Figure(figsize=(5 * len(panels), 5.5), layout="constrained")
    columns = figure.subplots(2, len(panels), sharex="col", squeeze=False, height_ratios=[2, 1]).T
    for panel, (curves, errors) in zip(panels, columns, strict=True):
        marker = "." if len(panel["steps"]) < 30 else ""
        for letter, run, values, line in zip(
            "AB", comparison["runs"], panel["curves"], ("-", "--"), strict=True
        ):
            label = printable(f"{letter}: {run}").replace("$", r"\$")
            curves.plot(panel["steps"], _numbers(values), marker + line, label=label)
        curves.set_title(panel["title"])
        errors.plot(panel["steps"], _numbers(panel["errors"]), marker + "-", color="dimgray")
        errors.axhline(panel["tolerance"], color="tab:red", linestyle=":")
        errors.set(xlabel="step", ylabel="error", ylim=(0, None))
        errors.xaxis.set_major_locator(MaxNLocator(integer=True))
        errors.yaxis.set_major_formatter(PercentFormatter(1))
    figure.legend(*columns[0][0].get_legend_handles_labels(), loc="outside upper center", frameon=False)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        figure.savefig(path)
    except (OSError, ValueError) as error:
        raise RefusedError(f"cannot write --plot {path}: {error}; choose another path") from None
