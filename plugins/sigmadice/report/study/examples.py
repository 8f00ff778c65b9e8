"""Select the baseline's test cases that a study's report shows: a gallery, and one case with its Dice per pass.

In each case's record, `picture` is the path of its preview image, relative to the study's directory.
"""

from pathlib import Path
from typing import Any

import pandas as pd

from sigmadice.errors import InputError
from sigmadice.io.files import sanitize_filename
from sigmadice.report.study.directory import StoredStudy
from sigmadice.stats.scores import StudyScores

_MAX_GALLERY_CASE_COUNT = 4
_CHUNK_ROW_COUNT = 200_000
_SCORE_COLUMNS = ["dice", "sigma_dice", "agreement", "dice_deterministic"]


def get_baseline_cases(study: StoredStudy, scores: StudyScores) -> pd.DataFrame:
    """Get the baseline's test cases that have a non-empty label, under the study's first seed.

    Args:
        study: the study.
        scores: its test cases' scores.

    Returns:
        One row per split and case, with `dice`, `sigma_dice`, `agreement`, `dice_deterministic`, and the names `case`,
        `split` and `seed`.
    """
    results = study.results
    baseline_scores = {score_name: values[0] for score_name, values in scores.values.items()}
    cases = scores.rows.assign(**baseline_scores).dropna(subset="dice")
    first_seed = str(study.settings.get("seeds", [None])[0])
    seed_code = results.seeds.index(first_seed) if first_seed in results.seeds else cases["seed"].min()
    cases = cases[cases["seed"] == seed_code]
    return cases.reindex(columns=_SCORE_COLUMNS).assign(
        case=results.cases["case"].to_numpy()[cases["case"]],
        split=[results.splits[code] for code in cases["split"]],
        seed=results.seeds[seed_code],
    )


def select_gallery_cases(study: StoredStudy, cases: pd.DataFrame) -> dict[str, list[dict[str, Any]]]:
    """Select the cases with the highest and the lowest agreement between passes, among those with a preview.

    `sigma_dice` is not used, because it is 0 for a lesion that every pass misses.

    Args:
        study: the study.
        cases: the result of `get_baseline_cases`.

    Returns:
        Up to four records each under `most` and `least`, with the most extreme first. With fewer than two previews, the
        dictionary is empty.
    """
    preview_paths = [
        f"previews/split{split}/{sanitize_filename(case_name)}.jpg"
        for split, case_name in zip(cases["split"], cases["case"], strict=True)
    ]
    cases = cases.assign(picture=preview_paths)
    cases = cases[cases["picture"].isin(_list_preview_paths(study.directory))].drop_duplicates("case")
    cases = cases.sort_values("agreement", ascending=False, kind="stable")
    case_count = min(_MAX_GALLERY_CASE_COUNT, len(cases) // 2)
    if not case_count:
        return {}
    return {"most": cases.head(case_count).to_dict("records"), "least": cases.tail(case_count)[::-1].to_dict("records")}


def select_example_case(study: StoredStudy, cases: pd.DataFrame) -> dict[str, Any] | None:
    """Select the case with the highest `sigma_dice`, among those with a preview of their passes if there are any.

    Args:
        study: the study.
        cases: the result of `get_baseline_cases`.

    Returns:
        The case's record. Its `passes` lists each pass's Dice, averaged over the classes in the label. None if the
        study has no `sigma_dice`, or passes.csv lacks the case.

    Raises:
        InputError: if passes.csv cannot be parsed.
    """
    passes_path = study.directory / "passes.csv"
    cases = cases.dropna(subset="sigma_dice")
    if cases.empty or not passes_path.exists():
        return None
    preview_paths = "previews/passes/" + cases["case"].map(sanitize_filename) + ".jpg"
    has_preview = preview_paths.isin(_list_preview_paths(study.directory))
    cases = cases.assign(picture=preview_paths.where(has_preview))
    if has_preview.any():
        cases = cases[has_preview]
    case = cases.drop_duplicates("case").nlargest(1, "sigma_dice").iloc[0].to_dict()
    try:
        passes = _read_baseline_passes(passes_path, case, study.test_set)
    except ValueError as error:
        raise InputError(f"{passes_path}: {error}") from None
    if passes.empty:
        return None

    results = study.results
    case_code = results.cases.index[results.cases["case"] == case["case"]][0]
    positive_rows = results.table[results.table["case"] == case_code].dropna(subset="dice")
    class_names = [results.classes[code] for code in positive_rows["class"].unique()]
    passes = passes[_match_stored_names(passes["class"], class_names)]
    return case | {"passes": passes.groupby("pass")["dice"].mean().tolist()}


def _list_preview_paths(directory: Path) -> set[str]:
    return {path.relative_to(directory).as_posix() for path in directory.glob("previews/*/*.jpg")}


def _match_stored_names(cells: pd.Series, names: list[str]) -> pd.Series:
    """Match raw CSV cells to names. The writer prefixes an apostrophe to text that looks like a spreadsheet formula."""
    return cells.isin([*names, *(f"'{name}" for name in names)])


def _read_baseline_passes(path: Path, case: dict[str, Any], test_set: str) -> pd.DataFrame:
    """Read one case's rows of passes.csv under the baseline. The file can be gigabytes, so reading stops after them."""
    dtypes = dict.fromkeys(["case", "class", "split", "seed"], str) | dict.fromkeys(["p", "q", "pass", "dice"], float)
    if test_set:
        dtypes["test_set"] = str
    matches: list[pd.DataFrame] = []
    with pd.read_csv(
        path,
        usecols=list(dtypes),
        dtype=dtypes,
        keep_default_na=False,
        na_values={"dice": [""]},
        chunksize=_CHUNK_ROW_COUNT,
    ) as chunks:
        for chunk in chunks:
            is_baseline = (chunk["p"] == 100) & (chunk["q"] == 0)
            is_same_model = (chunk["split"] == case["split"]) & (chunk["seed"] == case["seed"])
            rows = chunk[is_baseline & is_same_model & _match_stored_names(chunk["case"], [case["case"]])]
            if test_set:
                rows = rows[_match_stored_names(rows["test_set"], [test_set])]
            if len(rows):
                matches.append(rows)
            elif matches:
                break
    return pd.concat(matches) if matches else pd.DataFrame()
