"""The aggregate results of a labelled run. They identify no case, so a bundle can store and share them."""

from pathlib import Path
from typing import Any

import pandas as pd

from sigmadice.errors import InputError
from sigmadice.io.files import convert_to_json_value, write_json
from sigmadice.io.versions import FORMAT_VERSIONS, read_versioned_json
from sigmadice.measures.endpoints import compute_endpoints
from sigmadice.report.worklist.summary import summarise_classes
from sigmadice.runs.reader import read_run, select_labelled_rows

MEASUREMENTS_PATH = Path("docs", "measurements.json")


def compute_measurements(run_directory: Path) -> dict[str, Any]:
    """Aggregate the labelled cases of a run by class.

    Args:
        run_directory: The output directory of the run.

    Returns:
        The content of measurements.json, with None for a missing value. Dice, its standard deviations and the miss
        rate are over the cases whose label contains the class.

    Raises:
        InputError: If the run has no labelled case.
    """
    run = read_run(run_directory)
    rows = select_labelled_rows(run.results)
    if rows.empty:
        raise InputError(f"{run_directory}: no case has a label; give the output of the bundle's evaluate config")
    class_summaries = pd.DataFrame(summarise_classes(rows)).set_index("class")
    table = class_summaries[["positives", "dice", "miss_rate", "hd95_median", "agreement", "ece"]].assign(
        **compute_endpoints(rows)[["sigma_data", "sigma_case", "false_alarm_rate"]],
        **rows.groupby("class")[["epistemic", "aleatoric"]].mean(),
    )
    return {
        "format": FORMAT_VERSIONS["measurements"],
        **{name: run.settings.get(name) for name in ("weights", "sampler", "passes")},
        "cases": rows["case"].nunique(),
        "patients": rows["patient"].nunique(),
        "patients_known": run.settings.get("patients_known", True),
        "classes": convert_to_json_value(table.to_dict("index")),
    }


def save_measurements(run_directory: Path, bundle: Path) -> None:
    """Store the result of `compute_measurements` in a bundle, at `MEASUREMENTS_PATH`.

    Args:
        run_directory: The output directory of a labelled run.
        bundle: The directory of the bundle that made the run.
    """
    write_json(bundle / MEASUREMENTS_PATH, compute_measurements(run_directory))


def read_measurements(bundle: Path) -> dict[str, Any] | None:
    """Read the measurements that a bundle stores.

    Args:
        bundle: The bundle's directory.

    Returns:
        The content of measurements.json, or None if the bundle has none.

    Raises:
        InputError: If the file is damaged, or has a newer format.
    """
    path = bundle / MEASUREMENTS_PATH
    return read_versioned_json(path, "measurements") if path.is_file() else None
