"""Choose and draw the figures of a study's report. The records that they show are those of summary.json."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, NullLocator

from sigmadice.io.files import sanitize_filename
from sigmadice.report.figures import COLOURS, GREY, TEXT_COLOUR, create_figure, use_figure_style
from sigmadice.report.study.curves import draw_intervals, draw_scenario_curves
from sigmadice.report.study.exports import flatten_intervals
from sigmadice.report.study.results import MIX_COLUMNS
from sigmadice.stats.scores import Mix

MAX_SOURCE_COUNT = 4
MAX_LINE_COUNT = len(COLOURS)
MAX_BAR_COUNT = 40
_MAX_LABEL_LENGTH = 60
_MAX_TICK_COUNT = 8
_VERDICT_COLOURS = {"better": "#0a6b4b", "worse": "#a8320a", "equivalent": COLOURS[0], "inconclusive": "#5a6472"}
_MARGIN_COLOUR = "#e4ebf3"
# Lines are offset from each other so that their error bars do not overlap: on a log axis, and on an axis of tertiles.
_LINE_OFFSET_FACTOR = 1.015
_LINE_OFFSET = 0.04

type _Record = dict[str, Any]


def draw_study_figures(summary: _Record) -> Iterator[tuple[str, Figure | None]]:
    """Draw the figures that a study has data for, one at a time.

    Args:
        summary: the result of `summarise_study`.

    Yields:
        Each figure's file name without a suffix, and the figure. It is None for curves of a study with no scenario.
    """
    mixes = summary["mixes"]
    models = pd.DataFrame(summary["models"])
    models["arm"] = [Mix(*key).arm for key in models[MIX_COLUMNS].itertuples(index=False)]
    arms = list(dict.fromkeys(mix["arm"] for mix in mixes if mix["q"]))
    # The arm "" stands for the mixes with no synthetic data, which belong on every arm's curve.
    plotted_arms = arms[:MAX_SOURCE_COUNT] or [""]

    for index, test_set in enumerate([summary, *summary["other_test_sets"]]):
        compared_mixes = [
            mix for scenario in test_set["scenarios"] for mix in test_set["mixes"] if mix["scenario"] == scenario
        ]
        if compared_mixes:
            name = f"differences_{index + 1}" if index else "differences"
            yield name, _draw_differences(compared_mixes[:MAX_BAR_COUNT], summary["margin"])
    for arm in plotted_arms:
        arm_models = models[models["arm"].isin(["", arm])]
        suffix = f"_{sanitize_filename(arm.replace(', ', '_'))}" if len(arms) > 1 else ""
        split_lines = _group_into_lines(arm_models, line_column="split", fixed_column="seed")
        yield f"data_uncertainty{suffix}", draw_scenario_curves(split_lines, "sigma_data")
        seed_lines = _group_into_lines(arm_models, line_column="seed", fixed_column="split")
        yield f"reader_uncertainty{suffix}", draw_scenario_curves(seed_lines, "sigma_data")
    if "sigma_case" in summary["endpoints"]:
        mix_table = flatten_intervals(mixes).assign(arm=[mix["arm"] for mix in mixes])
        arm_lines = {}
        for arm in plotted_arms:
            label = arm if len(arms) > 1 else "all splits and seeds"
            arm_lines[label] = mix_table[mix_table["arm"].isin(["", arm])]
        yield "case_uncertainty", draw_scenario_curves(arm_lines, "sigma_case")
    if summary["one_case"]:
        yield "passes", _draw_passes(summary["one_case"])
    if "limited" in summary["scenarios"]:
        yield "learning_curve", _draw_learning_curve(mixes, plotted_arms)
    if summary["distances"]:
        yield "distance", _draw_distances(summary["distances"][:MAX_LINE_COUNT])


def _group_into_lines(models: pd.DataFrame, line_column: str, fixed_column: str) -> dict[str, pd.DataFrame]:
    """Make a line of each value of `line_column`, at the value of `fixed_column` that gives the most lines."""
    fixed_value = models.groupby(fixed_column, sort=False)[line_column].nunique().idxmax()
    groups = list(models[models[fixed_column] == fixed_value].groupby(line_column, sort=False))
    return {f"{line_column} {value}": table for value, table in groups[:MAX_LINE_COUNT]}


@use_figure_style
def _draw_differences(mixes: list[_Record], margin: float) -> Figure:
    """Draw a forest plot of each mix's change in mean Dice, with the interval on which its verdict is based."""
    figure = create_figure(9, 0.75 + 0.2 * len(mixes))
    axes = figure.subplots()
    estimate, low, high = np.transpose([mix["dice_mean_adjusted"] for mix in mixes])
    colours = [_VERDICT_COLOURS[mix["verdict"]] for mix in mixes]
    y_positions = np.arange(len(mixes))
    axes.axvspan(-margin, margin, color=_MARGIN_COLOUR, linewidth=0)
    axes.axvline(0, color=GREY, linewidth=0.8)
    axes.hlines(y_positions, low, high, colors=colours, linewidth=1.8)
    axes.scatter(estimate, y_positions, c=colours, s=20, zorder=3)
    for index, mix in enumerate(mixes):
        axes.text(1.01, index, mix["verdict"], color=colours[index], va="center", transform=axes.get_yaxis_transform())
    axes.set_yticks(y_positions, [mix["name"][:_MAX_LABEL_LENGTH] for mix in mixes])
    axes.set_ylim(len(mixes) - 0.4, -0.6)
    axes.grid(False, axis="y")
    axes.set_xlabel("Change in mean Dice from patient images alone; right is better")
    return figure


@use_figure_style
def _draw_passes(case: _Record) -> Figure:
    """Draw one case's Dice in each pass, beside that of the delivered and the deterministic mask."""
    figure = create_figure(7, 2.5)
    axes = figure.subplots()
    axes.plot(np.arange(len(case["passes"])) + 1, case["passes"], "o", label="one pass")
    if pd.notna(case["dice_deterministic"]):
        axes.axhline(case["dice_deterministic"], color=COLOURS[1], linestyle="--", label="randomness off")
    axes.axhline(case["dice"], color=TEXT_COLOUR, linewidth=1, label="delivered mask")
    axes.set(xlabel="Pass", ylabel="Dice")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    figure.legend(loc="outside upper center", ncols=3)
    return figure


@use_figure_style
def _draw_learning_curve(mixes: list[_Record], arms: list[str]) -> Figure:
    """Draw mean Dice against the amount of patient data: alone, and with each arm's replacement mixes."""
    figure = create_figure(6.5, 3)
    axes = figure.subplots()
    lines = {"patient data alone": [mix for mix in mixes if not mix["q"]]}
    # A mix with p = 0 has no position on the log axis.
    replacement_mixes = [mix for mix in mixes if mix["scenario"] == "replacement" and mix["p"]]
    for arm in arms:
        if arm_mixes := [mix for mix in replacement_mixes if mix["arm"] == arm]:
            lines[f"filled up to 100 % with {arm}"] = arm_mixes
    for line_index, (label, line_mixes) in enumerate(lines.items()):
        x = [mix["p"] * _LINE_OFFSET_FACTOR**line_index for mix in line_mixes]
        draw_intervals(axes, x, [mix["dice_mean"] for mix in line_mixes], line_index, label=label)
    descending_levels = sorted({mix["p"] for line_mixes in lines.values() for mix in line_mixes}, reverse=True)
    tick_stride = len(descending_levels) // _MAX_TICK_COUNT + 1
    ticks = descending_levels[::tick_stride]
    axes.set(xscale="log", xlabel="Patient data, %", ylabel="Mean Dice")
    axes.set_xticks(ticks, [f"{tick:g}" for tick in ticks])
    axes.xaxis.set_minor_locator(NullLocator())
    figure.legend(loc="outside upper center", ncols=2)
    return figure


@use_figure_style
def _draw_distances(analyses: list[_Record]) -> Figure:
    """Draw each source's benefit against its distance from all test images, and by tertile of a case's distance."""
    figure = create_figure(8, 3)
    source_axes, tertile_axes = figure.subplots(1, 2, sharey=True)
    handles = []
    for line_index, analysis in enumerate(analyses):
        distance = analysis["distance"]
        benefit = analysis["benefit"]
        handle = draw_intervals(source_axes, [distance.estimate], [benefit], line_index)
        source_axes.hlines(benefit.estimate, distance.low, distance.high, color=handle.get_color(), alpha=0.45)
        offset = _LINE_OFFSET * (line_index - (len(analyses) - 1) / 2)
        draw_intervals(tertile_axes, np.arange(3) + offset, analysis["by_third"], line_index)
        handles.append(handle)
    for axes in (source_axes, tertile_axes):
        axes.axhline(0, color=GREY, linewidth=0.8)
    source_axes.set(xlabel="Distance of the source from the test images", ylabel="Change in mean Dice", xlim=(0, None))
    tertile_axes.set_xticks(range(3), ["nearest third", "middle", "farthest third"])
    tertile_axes.set(xlabel="Test cases, by distance from the source", xlim=(-0.4, 2.4))
    figure.legend(handles, [analysis["source"] for analysis in analyses], loc="outside upper center", ncols=4)
    return figure
