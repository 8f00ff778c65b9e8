"""Write the summary and the report of a comparison of uncertainty methods, from its stored tables."""

from pathlib import Path
from typing import Any

import pandas as pd
from markupsafe import Markup

from sigmadice.io.files import convert_to_json_value, write_json
from sigmadice.io.tables import read_table, write_table
from sigmadice.io.versions import read_versioned_json
from sigmadice.report.figures import COLOURS, GREY, MARKERS, create_figure, render_inline_svg, use_figure_style
from sigmadice.report.ownership import track_report_files
from sigmadice.report.page import write_page
from sigmadice.stats.method_comparison import (
    UNCERTAINTY_COLUMNS,
    average_by_patient,
    compute_method_scores,
    compute_slice_correlations,
)
from sigmadice.stats.methods import COMPARISON_FILENAME, METHODS

_NUMERIC_COLUMNS = (
    # trainings.csv
    *("seed", "passes", "members", "steps", "training_seconds", "inference_seconds", "parameters"),
    # results.csv and slices.csv
    *("dice", "volume", "label_volume", "area", "label_area", "missed", "ece", "ged", "rater_disagreement"),
    *("agreement", "soft_dice", *UNCERTAINTY_COLUMNS),
    # curves.csv and reliability.csv
    *("step", "validation_dice", "voxels", "probability", "observed"),
)


def write_comparison_report(directory: Path) -> Path:
    """Write methods.csv, summary.json and report.html, and for 3D data correlations.csv.

    Args:
        directory: the output directory of `sigmadice compare`, which also receives the files.

    Returns:
        The path of report.html.

    Raises:
        InputError: if comparison.json or a table is invalid.
    """
    description = read_versioned_json(directory / COMPARISON_FILENAME, "comparison")
    with track_report_files(directory):
        return _write_report_files(directory, description)


def _write_report_files(directory: Path, description: dict[str, Any]) -> Path:
    results = _read_method_table(directory / "results.csv")
    trainings = _read_method_table(directory / "trainings.csv")
    curves = _read_method_table(directory / "curves.csv")
    reliability = _read_method_table(directory / "reliability.csv")

    method_scores = compute_method_scores(results).merge(trainings)
    write_table(directory / "methods.csv", method_scores)
    method_groups = method_scores.drop(columns=["seed", "bundle"]).groupby("method", sort=False)
    summary = description | {
        "cases": results["case"].nunique(),
        "patients": results["patient"].nunique(),
        "mean": convert_to_json_value(method_groups.mean().to_dict("index")),
        "sd_over_seeds": convert_to_json_value(method_groups.std().to_dict("index")),
    }

    median_correlations = []
    patient_correlations = {}
    slices_path = directory / "slices.csv"
    correlations = compute_slice_correlations(_read_method_table(slices_path)) if slices_path.exists() else None
    if correlations is not None and not correlations.empty:
        write_table(directory / "correlations.csv", correlations)
        patient_means = average_by_patient(correlations)
        median_correlations = _list_median_correlations(patient_means)
        patient_correlations = _list_sde_patient_correlations(patient_means)
    write_json(directory / "summary.json", summary | {"slices": median_correlations})
    return write_page(
        directory / "report.html",
        "comparison.html",
        **summary,
        median_correlations=median_correlations,
        patient_correlations=patient_correlations,
        titles={name: method.title for name, method in METHODS.items()},
        plot=_draw_learning_and_calibration(curves.merge(trainings), reliability),
    )


def _read_method_table(path: Path) -> pd.DataFrame:
    return read_table(path, ["method", "seed"], _NUMERIC_COLUMNS)


def _list_median_correlations(patient_means: pd.DataFrame) -> list[dict]:
    """List the median over patients, averaged over seeds, for each method and pass count."""
    medians = patient_means.groupby(["method", "passes", "seed"]).median()
    return convert_to_json_value(medians.groupby(["method", "passes"]).mean().reset_index().to_dict("records"))


def _list_sde_patient_correlations(patient_means: pd.DataFrame) -> dict[str, dict[str, list[dict]]]:
    """List the means over seeds by SDE method and by patient, with one record per pass count."""
    seed_means = patient_means.groupby(["method", "patient", "passes"]).mean().reset_index()
    records_by_method: dict[str, dict[str, list[dict]]] = {}
    for record in convert_to_json_value(seed_means.to_dict("records")):
        if METHODS[record["method"]].sampler == "sde":
            records_by_patient = records_by_method.setdefault(record["method"], {})
            records_by_patient.setdefault(record["patient"], []).append(record)
    return records_by_method


@use_figure_style
def _draw_learning_and_calibration(curves: pd.DataFrame, reliability: pd.DataFrame) -> Markup:
    """Draw each method's validation Dice against one network's training time, and its reliability diagram."""
    figure = create_figure(10, 3.4)
    learning_axes, calibration_axes = figure.subplots(1, 2)
    validations = curves.dropna(subset="validation_dice")
    progress = validations["step"] / validations["steps"]
    validations = validations.assign(seconds=progress * validations["training_seconds"] / validations["members"])
    calibration_axes.plot([0, 1], [0, 1], color=GREY, linewidth=0.8)
    for (name, method), colour, marker in zip(METHODS.items(), COLOURS, MARKERS, strict=True):
        bins = reliability[reliability["method"] == name]
        if bins.empty:
            continue
        curve = validations[validations["method"] == name].groupby("step")[["seconds", "validation_dice"]].mean()
        learning_axes.plot(curve["seconds"], curve["validation_dice"], color=colour, marker=marker)
        # Each bin's mean over seeds and classes is weighted by their voxel counts.
        sums = bins[["probability", "observed"]].mul(bins["voxels"], axis=0).groupby(bins["bin"]).sum()
        means = sums.div(bins.groupby("bin")["voxels"].sum(), axis=0)
        calibration_axes.plot(means["probability"], means["observed"], color=colour, marker=marker, label=method.title)
    learning_axes.set(xlabel="seconds of training", ylabel="Dice on validation patches", title="Learning")
    calibration_axes.set(xlabel="mean probability", ylabel="share of voxels in the label", title="Calibration")
    figure.legend(loc="outside right center")
    return render_inline_svg(figure, "Each method's learning curve and calibration")
