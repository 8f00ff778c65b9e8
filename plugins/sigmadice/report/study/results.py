"""Read and validate a study's results.csv, whether sigmadice or other software wrote it."""

import re
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd

from sigmadice.data.subgroups import get_subgroup_names, select_subgroups
from sigmadice.errors import InputError
from sigmadice.io.tables import read_table
from sigmadice.measures.endpoints import extract_endpoint_scores
from sigmadice.stats.scenarios import BASELINE, DEFAULT_STRATEGY, SCENARIOS
from sigmadice.stats.scores import ROW_COLUMNS, SCORE_COLUMNS, Mix, StudyScores

_REQUIRED_COLUMNS = ("p", "q", "split", "seed", "case", "patient", "class", "dice")
_NUMERIC_COLUMNS = ("p", "q", "dice", "missed", "sigma_dice", "agreement", "dice_deterministic", "label_volume")
_KNOWN_COLUMNS = {*_REQUIRED_COLUMNS, *_NUMERIC_COLUMNS, "source", "strategy", "part", "test_set"}
_PARTS = ("validation", "test", "external")
MIX_COLUMNS = list(Mix._fields)
_SCENARIO_ORDER = ("baseline", *SCENARIOS, "other")
# An integer that was written as a float, such as "3.0".
_FLOAT_INTEGER_PATTERN = re.compile(r"^(\d+)\.0+$")


@dataclass(frozen=True)
class StudyResults:
    """The rows of results.csv for one test set and the validation patients, with names replaced by integer codes.

    Attributes:
        table: one row per model, case and class. It has the `SCORE_COLUMNS`, the flag `is_test` (false for a
            validation case), and the codes `mix`, `split`, `seed`, `class`, `patient` and `case`.
        mixes: the mixes by code, with the baseline first.
        splits: the split names by code.
        seeds: the seed names by code.
        classes: the class names by code.
        cases: the names `case` and `patient`, indexed by case code.
        subgroups: one column per grouping variable, indexed by case code.
        notes: limitations of the table, as sentences for the report.
    """

    table: pd.DataFrame
    mixes: list[Mix]
    splits: list[str]
    seeds: list[str]
    classes: list[str]
    cases: pd.DataFrame
    subgroups: pd.DataFrame
    notes: list[str]

    def compute_test_scores(self) -> StudyScores:
        """Convert the test rows to arrays.

        Returns:
            The test cases' scores, averaged over classes.
        """
        return StudyScores.from_table(self.table[self.table["is_test"]], self.mixes)


def read_study_results(path: Path, subgroup_columns: list[str] | None) -> dict[str, StudyResults]:
    """Read and validate a results.csv. docs/statistics.md lists its columns.

    Args:
        path: the file.
        subgroup_columns: the grouping variables that study.json lists. None is for a table from other software: every
            further column that describes a case is then used, unless it holds personal data.

    Returns:
        The results on each external test set, sorted by name, and last under "" those on the study's own test patients.

    Raises:
        InputError: if a required column or value is missing, a value is out of range, a row is repeated, a name has two
            spellings, a patient is in both parts of a split, or there is no baseline.
    """

    def is_subgroup(column: str) -> bool:
        if subgroup_columns is not None:
            return column in subgroup_columns
        return get_subgroup_names([column]).get(column) == column

    raw = read_table(
        path, _REQUIRED_COLUMNS, _NUMERIC_COLUMNS, lambda column: column in _KNOWN_COLUMNS or is_subgroup(column)
    )
    candidate_columns = [column for column in raw if is_subgroup(column)]
    raw = raw.reindex(columns=list(dict.fromkeys([*raw, *_NUMERIC_COLUMNS])))
    raw["part"] = raw["part"].str.lower() if "part" in raw else "test"
    # In a format 1 study, a column of one of these names is a subgroup.
    keys = raw.drop(columns=candidate_columns)
    raw["source"] = get_mix_source(keys)
    strategies = get_mix_strategy(keys)
    test_sets = _get_test_sets(keys)
    _check_values(path, raw)
    for column in ("split", "seed"):
        raw[column] = raw[column].map({text: _FLOAT_INTEGER_PATTERN.sub(r"\1", text) for text in raw[column].unique()})
    if subgroup_columns is None:
        _check_spelling(path, raw.assign(strategy=strategies, test_set=test_sets))
    is_validation = raw["part"] == "validation"
    results_by_test_set = {}
    for name in sorted(test_sets[~is_validation].unique(), key=lambda name: (not name, name)) or [""]:
        is_selected = is_validation | (test_sets == name)
        rows = raw if is_selected.all() else raw[is_selected]
        results_by_test_set[name] = _encode_results(path, rows, strategies[is_selected], candidate_columns)
    return results_by_test_set


def _encode_results(path: Path, raw: pd.DataFrame, strategies: pd.Series, candidate_columns: list[str]) -> StudyResults:
    """Encode and check the rows of one test set. `candidate_columns` are the possible subgroups."""
    table = _extract_scores(raw).assign(is_test=raw["part"] != "validation")
    table["mix"], mixes = _encode_mixes(raw[["p", "q", "source"]].assign(strategy=strategies))
    names = {}
    for column in ("split", "seed", "class", "patient"):
        table[column], names[column] = _encode_names(raw[column])
    # A case is identified by its patient and its name, because two patients may each have a case called "left".
    case_name_codes, _ = _encode_names(raw["case"])
    table["case"], _ = pd.factorize(table["patient"] * len(raw) + case_name_codes, sort=True)
    _check_design(path, raw, table, mixes)

    case_groups = raw[["case", "patient", *candidate_columns]].groupby(table["case"].to_numpy())
    cases = case_groups.first()
    # A column describes a case only if all the case's rows have the same value.
    case_attributes = {
        column: cases[column].fillna("").tolist()
        for column in candidate_columns
        if case_groups[column].nunique().max() == 1
    }
    return StudyResults(
        table=table,
        mixes=mixes,
        splits=names["split"],
        seeds=names["seed"],
        classes=names["class"],
        cases=cases[["case", "patient"]],
        subgroups=cases[list(select_subgroups(case_attributes, cases["patient"].tolist()))],
        notes=_list_notes(raw, table),
    )


def format_test_set_name(name: str) -> str:
    """Name a test set in a sentence.

    Args:
        name: a key of the result of `read_study_results`.

    Returns:
        A noun phrase.
    """
    return f"the test set '{name}'" if name else "the study's own held-out patients"


def get_mix_source(table: pd.DataFrame) -> pd.Series:
    """Get each row's synthetic source, as `Mix.source` names it.

    Args:
        table: has the column `q`, and optionally `source`.

    Returns:
        "" where `q` is 0; elsewhere the `source`, or "synthetic" if that is blank.
    """
    sources = table.reindex(columns=["source"])["source"].astype(object).fillna("synthetic")
    return sources.where(table["q"] != 0, "")


def get_mix_strategy(table: pd.DataFrame) -> pd.Series:
    """Get each row's strategy, as `Mix.strategy` names it.

    Args:
        table: has the column `q`, and optionally `strategy`.

    Returns:
        "" where `q` is 0; elsewhere the `strategy` in lower case, or the default one if that is blank.
    """
    strategies = table.reindex(columns=["strategy"])["strategy"].astype(object).fillna(DEFAULT_STRATEGY)
    return strategies.map({name: name.lower() for name in strategies.unique()}).where(table["q"] != 0, "")


def _get_test_sets(table: pd.DataFrame) -> pd.Series:
    """Return each row's `test_set`. A blank one is "external" in that part, and otherwise ""."""
    names = table.reindex(columns=["test_set"])["test_set"].astype(object)
    return names.fillna(table["part"].where(table["part"] == "external", ""))


def _encode_names(values: pd.Series) -> tuple[np.ndarray, list[str]]:
    """Return each value's code, and the names by code. They are in natural order (2 before 10), not the rows' order."""
    names = sorted(values.unique(), key=lambda name: (len(name) if name[-1].isdigit() else 0, name))
    return pd.Index(names).get_indexer(values), names


def _encode_mixes(raw: pd.DataFrame) -> tuple[np.ndarray, list[Mix]]:
    """Return each row's mix code, and the mixes by code: the baseline, then by scenario, arm and level."""
    groups = raw.groupby(MIX_COLUMNS)
    group_mixes = [Mix(*key) for key in groups.size().index]
    mixes = sorted(group_mixes, key=lambda mix: (_SCENARIO_ORDER.index(mix.scenario), mix.arm, mix.q, -mix.p))
    code_by_mix = {mix: code for code, mix in enumerate(mixes)}
    group_codes = np.array([code_by_mix[mix] for mix in group_mixes])
    return group_codes[groups.ngroup()], mixes


def _extract_scores(raw: pd.DataFrame) -> pd.DataFrame:
    """Return the `SCORE_COLUMNS`. A row with an empty label has only `false_alarm`, and the other rows lack it."""
    if raw["label_volume"].isna().all() and raw["missed"].notna().any():
        is_negative = raw["missed"].isna()
    else:
        is_negative = raw["label_volume"] == 0
    # `label_volume` is optional here, and the endpoints depend only on whether it is 0.
    endpoint_scores = extract_endpoint_scores(raw.assign(label_volume=np.where(is_negative, 0.0, 1.0)))
    return raw.reindex(columns=SCORE_COLUMNS).mask(is_negative, axis=0).assign(**endpoint_scores)


def _reject_rows(path: Path, raw: pd.DataFrame, is_invalid: pd.Series, cause: str) -> None:
    """Raise an InputError that names the first invalid row, if there is one."""
    if is_invalid.any():
        row = raw[is_invalid].iloc[0]
        model = f"p {row['p']:g}, q {row['q']:g}, split {row['split']}, seed {row['seed']}"
        raise InputError(f"{path}: {cause}: case '{row['case']}' ({model}); {is_invalid.sum():,} such rows in all")


def _check_values(path: Path, raw: pd.DataFrame) -> None:
    if raw.empty:
        raise InputError(f"{path}: no rows")
    for column in _REQUIRED_COLUMNS:
        cause = f"'{column}' is blank"
        if column == "dice":
            cause += " (an empty label needs label_volume 0, and dice 1 if the mask is empty too, else 0)"
        _reject_rows(path, raw, raw[column].isna(), cause)
    for column in ("dice", "sigma_dice"):
        _reject_rows(path, raw, (raw[column] < 0) | (raw[column] > 1), f"'{column}' is not between 0 and 1")
    _reject_rows(path, raw, ~raw["missed"].fillna(0).isin([0, 1]), "'missed' is not 0 or 1")
    _reject_rows(path, raw, ~raw["part"].isin(_PARTS), "'part' is not 'validation', 'test' or 'external'")
    is_valid_mix = raw["p"].between(0, 100) & raw["q"].between(0, np.inf, "left") & (raw["p"] + raw["q"] > 0)
    _reject_rows(path, raw, ~is_valid_mix, "p must be from 0 to 100, q at least 0, and one of them more than 0")


def _check_spelling(path: Path, raw: pd.DataFrame) -> None:
    """Reject two spellings of one name, which a manually assembled table may have and which would count as two."""
    for column in ("class", "source", "strategy", "test_set", "patient"):
        names = pd.Series(raw[column].unique())
        normalized_names = names.str.normalize("NFKC").str.casefold().str.rstrip(".")
        duplicates = normalized_names[normalized_names.duplicated()]
        if len(duplicates):
            first, second, *_ = names[normalized_names == duplicates.iloc[0]]
            raise InputError(f"{path}: the {column} '{first}' is also spelled '{second}'; use one spelling")


def _check_design(path: Path, raw: pd.DataFrame, table: pd.DataFrame, mixes: list[Mix]) -> None:
    is_duplicate = table.duplicated(["mix", "class", *ROW_COLUMNS])
    _reject_rows(path, raw, is_duplicate, "a case and class appears twice for one model")
    is_in_both_parts = table.groupby(["split", "patient"])["is_test"].transform("nunique") > 1
    _reject_rows(path, raw, is_in_both_parts, "a patient is in both the validation and the test part of one split")
    first_mix_dice = table.loc[table["is_test"] & (table["mix"] == 0), "dice"]
    if (mixes[0].p, mixes[0].q) != BASELINE or first_mix_dice.isna().all():
        raise InputError(
            f"{path}: no test case with a label under the baseline, p = 100 and q = 0 (both are percentages)"
        )


def _list_notes(raw: pd.DataFrame, table: pd.DataFrame) -> list[str]:
    notes = []
    if raw[["label_volume", "missed"]].isna().all(axis=None):
        notes.append(
            "The table has no label_volume column, so every label is taken to hold its class, "
            "and a Dice of 0 to be a miss."
        )
    test_rows = table[table["is_test"]]
    expected_row_counts = test_rows.drop_duplicates(["split", "class", "case"]).groupby("split").size()
    model_row_counts = test_rows.groupby(["split", "mix", "seed"]).size()
    if incomplete_count := model_row_counts.lt(expected_row_counts, level="split").sum():
        notes.append(
            f"{incomplete_count} of the models lack test cases that others in their split have. Each comparison uses "
            "the cases that both models scored; if failed cases were left out, the results are too good."
        )
    return notes
