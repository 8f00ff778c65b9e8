"""Write a study's models.csv and tables/, for papers and for other programs."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import pandas as pd

from sigmadice.io.files import sanitize_filename, write_atomically
from sigmadice.io.tables import write_table
from sigmadice.report.page import format_interval
from sigmadice.report.study.directory import MODEL_COLUMNS, StoredStudy
from sigmadice.report.study.summary import create_model_table
from sigmadice.stats.interval import Interval
from sigmadice.stats.scores import StudyScores

_LATEX_COLUMN_TITLES = {
    "dice_mean": "Mean Dice",
    "dice_mean_adjusted": "Change (simultaneous)",
    "sigma_data": "σ over cases",
    "sigma_case": "σ over passes",
    "miss_rate": "Miss rate",
}


def flatten_intervals(records: Iterable[dict[str, Any]]) -> pd.DataFrame:
    """Convert records to a table, in which an `Interval` takes the columns `<key>`, `<key>_low` and `<key>_high`.

    Args:
        records: one dictionary per row.

    Returns:
        The table, without a mix's display names.
    """
    rows = []
    for record in records:
        row: dict[str, Any] = {}
        for key, value in record.items():
            if isinstance(value, Interval):
                row |= {key: value.estimate, f"{key}_low": value.low, f"{key}_high": value.high}
            else:
                row[key] = value
        rows.append(row)
    return pd.DataFrame(rows).drop(columns=["name", "arm"], errors="ignore")


def write_tables(
    study: StoredStudy, summary: dict[str, Any], scores: StudyScores, scores_by_class: dict[str, StudyScores]
) -> list[str]:
    """Write models.csv and the files in tables/. A table with no rows is not written.

    Args:
        study: the study, whose directory receives the files.
        summary: the result of `summarise_study`, with the `methods` paragraph.
        scores: the test cases' scores, averaged over classes.
        scores_by_class: the same for each class. With one class, its value is `scores` itself.

    Returns:
        The written files' paths, relative to the study's directory.
    """
    equivalents = summary["worth"]
    tables = {
        "models.csv": _create_models_table(study, summary, scores_by_class),
        "tables/mixes.csv": _create_mixes_table(summary),
        "tables/trends.csv": flatten_intervals(summary["trends"]),
        "tables/strategies.csv": flatten_intervals(summary["strategies"]),
        "tables/test_sets.csv": _create_test_sets_table(summary),
        "tables/worth.csv": flatten_intervals(mix | {"unit": equivalents["unit"]} for mix in equivalents["mixes"]),
        "tables/subgroups.csv": _create_subgroups_table(summary, scores),
        "tables/persistent_cases.csv": pd.DataFrame(summary["persistent"]),
    }
    if summary["lesion_location_given"]:
        tables = {path: table.assign(task="lesion location given") for path, table in tables.items()}
    tables["tables/imrmc.csv"] = _create_imrmc_table(study, scores)
    if len(scores_by_class) > 1:
        for class_name, class_scores in scores_by_class.items():
            tables[f"tables/imrmc_{sanitize_filename(class_name)}.csv"] = _create_imrmc_table(study, class_scores)
    tables = {path: table for path, table in tables.items() if len(table)}
    for path, table in tables.items():
        write_table(study.directory / path, table)

    texts = {"tables/results.tex": _format_latex_table(summary), "tables/methods.txt": summary["methods"] + "\n"}
    for path, text in texts.items():
        with write_atomically(study.directory / path) as temporary_path:
            temporary_path.write_text(text, encoding="utf-8")
    return [*tables, *texts]


def _create_models_table(
    study: StoredStudy, summary: dict[str, Any], scores_by_class: dict[str, StudyScores]
) -> pd.DataFrame:
    """Create one row per model and class."""
    class_tables = []
    for class_name, class_scores in scores_by_class.items():
        # With one class, the summary already has this table.
        table = create_model_table(study, class_scores) if len(scores_by_class) > 1 else pd.DataFrame(summary["models"])
        class_tables.append(table.assign(**{"class": class_name}))
    models = pd.concat(class_tables)
    key_columns = [*MODEL_COLUMNS, "class"]
    value_columns = models.columns.drop([*key_columns, "bundle"])
    return models[[*key_columns, *value_columns, "bundle"]]


def _create_mixes_table(summary: dict[str, Any]) -> pd.DataFrame:
    """Create one row per class and mix. With several classes, their mean is listed as a further class."""
    mixes_by_class = dict(summary["classes"])
    if len(mixes_by_class) > 1:
        mixes_by_class["(mean of classes)"] = summary["mixes"]
    return flatten_intervals(
        {"class": class_name} | mix for class_name, mixes in mixes_by_class.items() for mix in mixes
    )


def _create_test_sets_table(summary: dict[str, Any]) -> pd.DataFrame:
    """Create one row per test set and mix, if the study has an external test set."""
    test_sets = [summary, *summary["other_test_sets"]] if summary["test_set"] else []
    return flatten_intervals(
        {"test_set": test_set["test_set"]} | mix for test_set in test_sets for mix in test_set["mixes"]
    )


def _create_subgroups_table(summary: dict[str, Any], scores: StudyScores) -> pd.DataFrame:
    """Create one row per subgroup and mix."""
    return flatten_intervals(
        {key: subgroup[key] for key in ("column", "level", "patients")}
        | mix._asdict()
        | {key: subgroup[key][mix_index] for key in ("dice_mean", "dice_mean_difference")}
        for subgroup in summary["subgroups"]
        for mix_index, mix in enumerate(scores.mixes)
    )


def _create_imrmc_table(study: StoredStudy, scores: StudyScores) -> pd.DataFrame:
    """List Dice in iMRMC's columns. A reader is a seed within a split, because each split trains its own models."""
    results = study.results
    dice = scores.values["dice"]
    mix_indices, row_indices = np.nonzero(~np.isnan(dice))
    reader_ids = [
        f"split{results.splits[split_code]}_seed{results.seeds[seed_code]}"
        for split_code, seed_code in scores.rows[["split", "seed"]].to_numpy()
    ]
    case_ids = results.cases["case"]
    if not case_ids.is_unique:
        case_ids = results.cases["patient"] + "/" + case_ids
    modality_ids = [f"p{mix.p:g}_q{mix.q:g}_{mix.arm.replace(', ', '_')}".removesuffix("_") for mix in results.mixes]
    return pd.DataFrame(
        {
            "readerID": np.array(reader_ids, dtype=object)[row_indices],
            "caseID": case_ids.to_numpy()[scores.rows["case"]][row_indices],
            "modalityID": np.array(modality_ids, dtype=object)[mix_indices],
            "score": dice[mix_indices, row_indices],
        }
    )


def _format_latex_table(summary: dict[str, Any]) -> str:
    mixes = summary["mixes"]
    table = pd.DataFrame({"Training data": [mix["name"] for mix in mixes]})
    for key, title in _LATEX_COLUMN_TITLES.items():
        if key in mixes[0]:
            table[title] = [format_interval(mix[key], signed=key.endswith("adjusted")) for mix in mixes]
    table["Verdict"] = [mix["verdict"] or "" for mix in mixes]
    caption = r"Test results with 95\,\% intervals"
    if summary["lesion_location_given"]:
        caption += "; lesion location given"
    caption += ". Both shares of a mix are relative to the patient training pool."
    latex = table.to_latex(index=False, escape=True, caption=caption)
    return latex.replace("\N{MINUS SIGN}", "$-$").replace("σ", r"$\sigma$")
