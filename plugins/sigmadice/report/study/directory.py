"""Read a study's output directory. Only results.csv is required."""

from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd

from sigmadice.errors import InputError
from sigmadice.io.tables import read_table
from sigmadice.io.versions import read_versioned_json
from sigmadice.report.study.results import StudyResults, get_mix_source, get_mix_strategy, read_study_results
from sigmadice.stats.convergence import compute_late_gain

# The columns that identify one trained model.
MODEL_COLUMNS = ["p", "q", "source", "split", "seed", "strategy"]
_TRAINING_SIZE_COLUMNS = ["n_patient", "n_synthetic", "n_people"]
_CONVERGENCE_COLUMNS = ["late_gain", "still_improving"]
_DEFAULT_MARGIN = 0.02


@dataclass(frozen=True)
class StoredStudy:
    """The content of a study's output directory.

    Attributes:
        directory: its path.
        description: the content of study.json; empty if there is no such file.
        results_by_test_set: the content of results.csv. The external test sets come first, in the study file's order.
        trainings: one row per model, with `MODEL_COLUMNS`, the training set's sizes (`n_patient`, `n_synthetic`,
            `n_people`), `bundle`, `late_gain` and `still_improving`. An unknown value is NaN.
        margin: the smallest difference in Dice that matters.
    """

    directory: Path
    description: dict[str, Any]
    results_by_test_set: dict[str, StudyResults]
    trainings: pd.DataFrame
    margin: float

    @property
    def test_set(self) -> str:
        """The test set that the report leads with: the first external one, or "" for the study's own patients."""
        return next(iter(self.results_by_test_set))

    @property
    def results(self) -> StudyResults:
        """The results on `test_set`."""
        return self.results_by_test_set[self.test_set]

    @property
    def look_seed_counts(self) -> range:
        """The number of seeds at each look that the sequential rule was allowed. Empty for a study without the rule."""
        return range(len(self.settings.get("seeds", ())), self.settings.get("max_seeds", -1) + 1)

    @property
    def settings(self) -> dict[str, Any]:
        """The settings that the study ran with; empty without a study.json."""
        return self.description.get("settings", {})


def read_stored_study(directory: Path, margin: float | None = None) -> StoredStudy:
    """Read results.csv, and study.json, trainings.csv and curves.csv if they exist.

    Args:
        directory: the study's output directory.
        margin: overrides the study's equivalence margin, which is 0.02 without a study.json.

    Returns:
        The study.

    Raises:
        InputError: if results.csv is missing, a file is invalid, or the margin is not between 0 and 1.
    """
    if not (directory / "results.csv").is_file():
        raise InputError(f"{directory}: not a directory with a results.csv")
    description_path = directory / "study.json"
    description = read_versioned_json(description_path, "study") if description_path.exists() else {}
    results = read_study_results(directory / "results.csv", description.get("subgroups"))
    results = {name: results[name] for name in description.get("test_data", {}) if name in results} | results
    if margin is None:
        margin = description.get("settings", {}).get("margin", _DEFAULT_MARGIN)
    if not 0 < margin < 1:
        raise InputError(f"margin is {margin}, but must be a difference in Dice between 0 and 1")
    convergence = _read_convergence(directory / "curves.csv", margin)
    trainings = _read_model_table(directory / "trainings.csv", _TRAINING_SIZE_COLUMNS, ["bundle"])
    trainings = trainings.merge(convergence, how="outer", on=MODEL_COLUMNS)
    return StoredStudy(directory, description, results, trainings, margin)


def _read_convergence(curves_path: Path, margin: float) -> pd.DataFrame:
    """Compute each model's `late_gain` and `still_improving` from its validation curve."""
    curves = _read_model_table(curves_path, ["step", "validation_dice"]).dropna()
    rows = [
        (*model_key, *compute_late_gain(curve["step"].to_numpy(), curve["validation_dice"].to_numpy(), margin))
        for model_key, curve in curves.groupby(MODEL_COLUMNS)
    ]
    table = pd.DataFrame(rows, columns=[*MODEL_COLUMNS, *_CONVERGENCE_COLUMNS])
    return table.astype(dict.fromkeys(["p", "q", *_CONVERGENCE_COLUMNS], float))


def _read_model_table(path: Path, numeric_columns: Collection[str], text_columns: Collection[str] = ()) -> pd.DataFrame:
    """Read `MODEL_COLUMNS` and the given columns. A missing file gives no rows, and a missing column NaN."""
    columns = [*MODEL_COLUMNS, *numeric_columns, *text_columns]
    if not path.exists():
        return pd.DataFrame(columns=columns).astype(dict.fromkeys(["p", "q", *numeric_columns], float))
    table = read_table(path, ["p", "q", "split", "seed"], ["p", "q", *numeric_columns], lambda name: name in columns)
    return table.assign(source=get_mix_source(table), strategy=get_mix_strategy(table)).reindex(columns=columns)


def read_features(study: StoredStudy) -> tuple[pd.DataFrame, dict[str, pd.DataFrame]]:
    """Read the image features in a study's inputs.csv. A value that is not a number becomes NaN.

    Args:
        study: the study.

    Returns:
        The patient images' features, indexed by case code, and each synthetic source's features by source name. Both
        are empty if there is no inputs.csv.
    """
    path = study.directory / "inputs.csv"
    if not path.exists():
        return pd.DataFrame(), {}
    inputs = read_table(path, ["source", "case"])
    features = inputs.drop(columns=["source", "test_set", "case", "patient", "digest"], errors="ignore")
    features = features.apply(pd.to_numeric, errors="coerce")
    test_sets = inputs.reindex(columns=["test_set"])["test_set"].astype(object).fillna("")
    is_patient_image = inputs["source"].isna() & (test_sets == study.test_set)
    is_patient_image &= ~inputs["case"].where(is_patient_image).duplicated()
    features_by_case_name = features[is_patient_image].set_index(inputs["case"][is_patient_image])
    patient_features = study.results.cases[["case"]].join(features_by_case_name, on="case", how="inner")
    features_by_source = {str(source): rows for source, rows in features.groupby(inputs["source"])}
    return patient_features.drop(columns="case"), features_by_source
