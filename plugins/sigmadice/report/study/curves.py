"""Plots of a sigma, mean Dice and the miss rate against each scenario's level, as in the paper's Figures 2 to 4."""

from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator
from numpy.typing import ArrayLike

from sigmadice.report.figures import COLOURS, MARKERS, use_figure_style
from sigmadice.stats.scenarios import SCENARIOS, get_scenario


class _ScenarioPanel(NamedTuple):
    title: str
    level_column: str
    x_label: str


_SCENARIO_PANELS = {
    "limited": _ScenarioPanel("Fewer patients", "p", "Patient data, %"),
    "addition": _ScenarioPanel("Adding synthetic data", "q", "Synthetic added, % of patient pool"),
    "replacement": _ScenarioPanel("Replacing patient data", "q", "Patient data replaced, %"),
}
_ENDPOINT_LABELS = {
    "sigma_data": "σ over cases",
    "sigma_case": "σ over passes",
    "dice_mean": "Mean Dice",
    "miss_rate": "Miss rate",
}
_MAX_TICK_COUNT = 6
# Lines are offset from each other by this fraction of the x range, so that their error bars do not overlap.
_LINE_OFFSET_FRACTION = 0.016


def draw_intervals(axes: Axes, x: ArrayLike, intervals: ArrayLike, line_index: int, **style: Any) -> Line2D:
    """Draw a line of estimates with vertical error bars.

    Args:
        axes: the axes to draw on.
        x: shape (points,).
        intervals: shape (points, 3): estimate, low, high.
        line_index: selects the colour and the marker.
        **style: further arguments of `Axes.plot`.

    Returns:
        The line, for a legend.
    """
    estimate, low, high = np.asarray(intervals, dtype=float).reshape(-1, 3).T
    colour = COLOURS[line_index % len(COLOURS)]
    axes.vlines(x, low, high, color=colour, alpha=0.45, linewidth=1.2)
    return axes.plot(x, estimate, color=colour, marker=MARKERS[line_index % len(MARKERS)], **style)[0]


@use_figure_style
def draw_scenario_curves(lines: dict[str, pd.DataFrame], sigma_endpoint: str) -> Figure | None:
    """Draw a grid with one column per scenario, and rows for a sigma, mean Dice and the miss rate.

    Args:
        lines: a table by legend label. Each has one row per mix, with `p`, `q`, and each endpoint's columns `<name>`,
            `<name>_low` and `<name>_high`.
        sigma_endpoint: "sigma_data" or "sigma_case".

    Returns:
        The figure, or None if no mix belongs to a scenario.
    """
    lines = {
        label: table.assign(scenario=[get_scenario(p, q) for p, q in zip(table["p"], table["q"], strict=True)])
        for label, table in lines.items()
    }
    present_scenarios = {scenario for table in lines.values() for scenario in table["scenario"]}
    scenarios = [scenario for scenario in SCENARIOS if scenario in present_scenarios]
    if not scenarios:
        return None
    endpoints = (sigma_endpoint, "dice_mean", "miss_rate")
    figure, axes_grid = _create_axes_grid(len(scenarios))
    handles: dict[str, Line2D] = {}
    for axes_column, scenario in zip(axes_grid.T, scenarios, strict=True):
        handles |= _draw_scenario_column(axes_column, scenario, lines, endpoints)
    for axes, endpoint in zip(axes_grid[:, 0], endpoints, strict=True):
        axes.set_ylabel(_ENDPOINT_LABELS[endpoint])
    figure.legend(handles.values(), handles, loc="upper center", ncols=2 * len(scenarios), borderaxespad=0.1)
    return figure


def _create_axes_grid(column_count: int) -> tuple[Figure, np.ndarray]:
    """Create a figure with axes of shape (3, column_count)."""
    width_inches = 0.9 + 2.7 * column_count
    figure = Figure(figsize=(width_inches, 5.6))
    # The margins are fixed, because a layout engine would double the time that the report takes.
    margins = {
        "left": 0.75 / width_inches,
        "right": 1 - 0.15 / width_inches,
        "top": 0.89,
        "bottom": 0.085,
        "wspace": 0.08,
        "hspace": 0.13,
    }
    axes_grid = figure.subplots(
        3, column_count, sharex="col", sharey="row", squeeze=False, height_ratios=[3, 2, 2], gridspec_kw=margins
    )
    return figure, axes_grid


def _draw_scenario_column(
    axes_column: np.ndarray, scenario: str, lines: dict[str, pd.DataFrame], endpoints: tuple[str, ...]
) -> dict[str, Line2D]:
    """Draw one scenario with one endpoint per axes, and return a legend handle for each line."""
    panel = _SCENARIO_PANELS[scenario]
    scenario_lines = {
        label: table[table["scenario"].isin(["baseline", scenario])].sort_values(panel.level_column)
        for label, table in lines.items()
    }
    levels = np.unique(np.concatenate([table[panel.level_column] for table in scenario_lines.values()]))
    handles = {}
    for axes, endpoint in zip(axes_column, endpoints, strict=True):
        for line_index, (label, table) in enumerate(scenario_lines.items()):
            offset = (line_index - (len(lines) - 1) / 2) * _LINE_OFFSET_FRACTION * np.ptp(levels)
            intervals = table[[endpoint, f"{endpoint}_low", f"{endpoint}_high"]]
            handles[label] = draw_intervals(axes, table[panel.level_column] + offset, intervals, line_index)
        axes.yaxis.set_major_locator(MaxNLocator(4, steps=[1, 2, 5, 10]))
    axes_column[0].set_title(panel.title)
    bottom_axes = axes_column[-1]
    bottom_axes.set_xlabel(panel.x_label)
    if len(levels) <= _MAX_TICK_COUNT:
        bottom_axes.set_xticks(levels)
    if scenario == "limited":
        # The baseline is then the leftmost point, as in the other scenarios.
        bottom_axes.invert_xaxis()
    return handles
