"""The risk-coverage plot and the reliability diagram of a labelled run."""

import pandas as pd
from markupsafe import Markup

from sigmadice.report.figures import (
    COLOURS,
    GREY,
    MARKERS,
    TEXT_COLOUR,
    create_figure,
    render_inline_svg,
    use_figure_style,
)
from sigmadice.review.evidence import compute_case_scores
from sigmadice.stats.ranking import compute_risk_coverage

_FIGURE_SIZE_INCHES = (5.4, 3.4)
_MAX_LEGEND_LABEL_LENGTH = 30


@use_figure_style
def render_risk_coverage_plot(rows: pd.DataFrame) -> Markup:
    """Plot a risk-coverage curve for each confidence score, with the perfect and the random order as references.

    Args:
        rows: Labelled rows of results.csv.

    Returns:
        An image element for the worklist.
    """
    risk, confidence = compute_case_scores(rows)
    figure = create_figure(*_FIGURE_SIZE_INCHES)
    axes = figure.subplots()
    for title, scores in confidence.items():
        axes.plot(*compute_risk_coverage(scores, risk), label=title)
    axes.plot(*compute_risk_coverage(-risk, risk), label="perfect order", color=TEXT_COLOUR, linestyle=":")
    axes.axhline(risk.mean(), label="random order", color=GREY, linestyle="--")
    axes.set(xlabel="share of cases kept, most trusted first", ylabel="mean 1 − Dice of those kept", xlim=(0, 1))
    figure.legend(loc="outside upper center", ncols=3)
    return render_inline_svg(figure, "Risk-coverage curves")


@use_figure_style
def render_reliability_plot(reliability: pd.DataFrame) -> Markup:
    """Plot the observed against the predicted probability: per class, or pooled if classes outnumber the colours.

    Args:
        reliability: reliability.csv, with `class`, `bin`, `voxels`, `probability` and `observed`.

    Returns:
        An image element for the worklist.
    """
    bins = reliability[reliability["voxels"] > 0]
    if bins["class"].nunique() > len(COLOURS):
        bins = bins.assign(**{"class": "all classes"})
    weighted_bins = bins[["probability", "observed"]].mul(bins["voxels"], axis=0).assign(voxels=bins["voxels"])
    figure = create_figure(*_FIGURE_SIZE_INCHES)
    axes = figure.subplots()
    axes.plot([0, 1], [0, 1], color=GREY, linestyle="--")
    lines_by_label = {}
    for (class_name, class_bins), marker in zip(weighted_bins.groupby(bins["class"]), MARKERS, strict=False):
        sums = class_bins.groupby(bins["bin"]).sum()
        (line,) = axes.plot(sums["probability"] / sums["voxels"], sums["observed"] / sums["voxels"], marker=marker)
        lines_by_label[str(class_name)[:_MAX_LEGEND_LABEL_LENGTH]] = line
    axes.set(xlabel="predicted probability", ylabel="share of voxels in the label", xlim=(0, 1), ylim=(0, 1))
    if len(lines_by_label) > 1:
        figure.legend(list(lines_by_label.values()), list(lines_by_label), loc="outside upper center", ncols=3)
    return render_inline_svg(figure, "Reliability diagram")
