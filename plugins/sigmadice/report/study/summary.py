"""Compute every number in a study's report, as the content of summary.json. Its keys are stored names."""

from typing import Any

import numpy as np
import pandas as pd

from sigmadice import __version__
from sigmadice.io.versions import FORMAT_VERSIONS
from sigmadice.report.study.caveats import list_caveats
from sigmadice.report.study.conclusions import create_headline, summarise_scenarios
from sigmadice.report.study.directory import MODEL_COLUMNS, StoredStudy, read_features
from sigmadice.report.study.examples import get_baseline_cases, select_example_case, select_gallery_cases
from sigmadice.report.study.results import StudyResults
from sigmadice.stats.components import estimate_seed_sd, estimate_variance_components
from sigmadice.stats.distance import analyse_distance
from sigmadice.stats.endpoints import EndpointComparison, compare_endpoints
from sigmadice.stats.interval import Interval
from sigmadice.stats.patient_equivalent import MAX_POOL_MULTIPLE, estimate_patient_data_equivalent
from sigmadice.stats.per_model import compute_model_endpoints
from sigmadice.stats.scores import Mix, StudyScores
from sigmadice.stats.selection import MixSelection, select_mix
from sigmadice.stats.subgroups import analyse_subgroups, find_persistent_cases
from sigmadice.stats.trends import create_comparison_family, list_strategy_contrasts, list_trend_contrasts
from sigmadice.stats.verdicts import compute_mix_verdicts, interpret_sigma_change

type _Record = dict[str, Any]


def summarise_study(study: StoredStudy, scores: StudyScores, scores_by_class: dict[str, StudyScores]) -> _Record:
    """Run every analysis of a study.

    Args:
        study: the study's stored tables and description.
        scores: the test cases' scores, averaged over classes. These decide the verdicts.
        scores_by_class: the same for each class. With one class, its value is `scores` itself.

    Returns:
        The content of summary.json apart from `methods` and `files`, with `Interval` objects, and NaN for a blank.
    """
    results = study.results
    margin = study.margin
    family = create_comparison_family(results.mixes, study.look_seed_counts)
    comparisons = compare_endpoints(scores.values, scores.layout, family)
    test_set_summary = _summarise_test_set(study, study.test_set, scores, comparisons)
    mixes = test_set_summary["mixes"]
    mixes_by_class = dict.fromkeys(scores_by_class, mixes)
    if len(scores_by_class) > 1:
        for class_name, class_scores in scores_by_class.items():
            class_comparisons = compare_endpoints(class_scores.values, class_scores.layout, family)
            mixes_by_class[class_name] = _summarise_mixes(class_scores, class_comparisons, margin)

    dice = comparisons["dice_mean"]
    scenarios = test_set_summary["scenarios"]
    validation_rows = results.table[~results.table["is_test"]]
    selection = None
    if len(validation_rows):
        selection = select_mix(StudyScores.from_table(validation_rows, results.mixes), scores)
    headline = create_headline(results.mixes, dice, margin, scenarios, selection.mix_index if selection else None)
    models = create_model_table(study, scores)
    is_still_improving = models["still_improving"] == 1
    next_steps = [scenario["next_step"] for scenario in scenarios.values() if scenario["next_step"]]
    if is_still_improving.mean() > 0.5:
        next_steps.append("Most models were still improving, so repeat the study with more training steps.")
    headline["next_step"] = next_steps[0] if next_steps else ""

    baseline_cases = get_baseline_cases(study, scores)
    summary = {
        "format": FORMAT_VERSIONS["study"],
        "version": __version__,
        **test_set_summary,
        "answer": headline,
        "recommended": _summarise_selection(results, selection) if selection else None,
        "margin": margin,
        "lesion_location_given": bool(study.settings.get("crop")),
        "size": {
            "models": len(models),
            "splits": models["split"].nunique(),
            "seeds": models["seed"].nunique(),
            **test_set_summary["size"],
        },
        "other_test_sets": [_summarise_other_test_set(study, name) for name in list(study.results_by_test_set)[1:]],
        "endpoints": list(comparisons),
        "classes": mixes_by_class,
        "worth": _summarise_patient_data_equivalent(study, scores),
        "distances": _summarise_distances(study, scores),
        "subgroups": _summarise_subgroups(study, scores),
        "persistent": results.cases[["case"]].join(find_persistent_cases(scores), how="right").to_dict("records"),
        "still_improving": models.loc[is_still_improving, [*MODEL_COLUMNS, "late_gain"]].to_dict("records"),
        "gallery": select_gallery_cases(study, baseline_cases),
        "one_case": select_example_case(study, baseline_cases),
        "models": models.to_dict("records"),
        **{key: study.description.get(key, {}) for key in ("settings", "data", "test_data", "training", "versions")},
    }
    return summary | {"notes": list_caveats(study, summary)}


def _summarise_test_set(
    study: StoredStudy, name: str, scores: StudyScores, comparisons: dict[str, EndpointComparison]
) -> _Record:
    """Create the entries that each test set has: its verdicts, and all that its simultaneous intervals cover."""
    dice = comparisons["dice_mean"]
    scenarios = summarise_scenarios(list(scores.mixes), dice, study.margin, study.settings)
    # In the order of `create_comparison_family`.
    intervals = iter(dice.contrasts)
    trends = [trend.labels | {"slope": Interval(*next(intervals))} for trend in list_trend_contrasts(scores.mixes)]
    strategies = [
        contrast.labels | {"difference": Interval(*next(intervals))}
        for contrast in list_strategy_contrasts(scores.mixes)
    ]
    positive_rows = scores.rows[~np.isnan(scores.values["dice"]).all(axis=0)]
    return {
        "test_set": name,
        "verdicts": {scenario: record["verdict"] for scenario, record in scenarios.items()},
        "scenarios": scenarios,
        "size": {"test_patients": positive_rows["patient"].nunique(), "test_cases": positive_rows["case"].nunique()},
        "mixes": _summarise_mixes(scores, comparisons, study.margin),
        "trends": trends,
        "strategies": strategies,
        "effective_comparisons": dice.comparison_count,
    }


def _summarise_other_test_set(study: StoredStudy, name: str) -> _Record:
    results = study.results_by_test_set[name]
    scores = results.compute_test_scores()
    family = create_comparison_family(results.mixes, study.look_seed_counts)
    return _summarise_test_set(study, name, scores, compare_endpoints(scores.values, scores.layout, family))


def create_model_table(study: StoredStudy, scores: StudyScores) -> pd.DataFrame:
    """List each trained model with its endpoints.

    Args:
        study: the study, for the models' names and training records.
        scores: the test cases' scores.

    Returns:
        One row per model, with the columns of `study.trainings`, and then the counts and endpoints of
        `compute_model_endpoints`.
    """
    results = study.results
    endpoints = compute_model_endpoints(scores)
    model_keys = pd.DataFrame([results.mixes[code] for code in endpoints["mix"]]).assign(
        split=[results.splits[code] for code in endpoints["split"]],
        seed=[results.seeds[code] for code in endpoints["seed"]],
    )
    models = model_keys.merge(study.trainings.drop_duplicates(MODEL_COLUMNS), how="left", on=MODEL_COLUMNS)
    return models.join(endpoints.drop(columns=["mix", "split", "seed"]).reset_index(drop=True))


def _create_mix_record(mix: Mix) -> _Record:
    return {**mix._asdict(), "name": mix.name, "arm": mix.arm, "scenario": mix.scenario}


def _summarise_mixes(scores: StudyScores, comparisons: dict[str, EndpointComparison], margin: float) -> list[_Record]:
    """Create one record per mix, with its verdict, endpoints, differences and variance components."""
    verdicts = compute_mix_verdicts(comparisons["dice_mean"], margin)
    components = estimate_variance_components(scores)
    seed_sds = estimate_seed_sd(scores)
    _, case_counts = scores.layout.compute_model_means(scores.values["dice"])
    model_counts = (case_counts > 0).sum(axis=1)
    records = []
    for index, mix in enumerate(scores.mixes):
        record = _create_mix_record(mix)
        record["models"] = model_counts[index]
        record["verdict"] = verdicts[index] if index > 0 else None  # the baseline has none
        dice_change = Interval(*comparisons["dice_mean"].difference[index])
        for endpoint, comparison in comparisons.items():
            adjusted_change = Interval(*comparison.adjusted[index])
            record[endpoint] = Interval(*comparison.value[index])
            record[f"{endpoint}_difference"] = Interval(*comparison.difference[index])
            record[f"{endpoint}_adjusted"] = adjusted_change
            if endpoint.startswith("sigma"):
                record[f"{endpoint}_reading"] = interpret_sigma_change(adjusted_change, dice_change)
        record["seed_spread"] = Interval(*seed_sds[index])
        records.append(record | {f"variance_{name}": variances[index] for name, variances in components.items()})
    return records


def _summarise_selection(results: StudyResults, selection: MixSelection) -> _Record:
    mix_by_split = {
        results.splits[split_code]: _create_mix_record(results.mixes[mix_index])
        for split_code, mix_index in selection.mix_index_by_split.items()
    }
    record = _create_mix_record(results.mixes[selection.mix_index])
    return record | {"by_split": mix_by_split, "test_gain": selection.gain}


def _summarise_patient_data_equivalent(study: StoredStudy, scores: StudyScores) -> _Record:
    """Give the equivalents in patients if the study counted them, else in patient images, else in % of the pool."""
    baseline_trainings = study.trainings.query("p == 100 and q == 0")
    pool_size_by_unit = {
        "patients": baseline_trainings["n_people"].mean(),
        "patient images": baseline_trainings["n_patient"].mean(),
        "% of the patient data": 100,
    }
    unit, pool_size = next((unit, size) for unit, size in pool_size_by_unit.items() if size > 0)
    equivalent = estimate_patient_data_equivalent(scores)
    records = []
    for mix_index, percent in equivalent.percent_by_mix.items():
        mix = scores.mixes[mix_index]
        record = _create_mix_record(mix)
        record["replaces"] = Interval(*np.multiply(percent, pool_size / 100))
        record["limit"] = pool_size * (MAX_POOL_MULTIPLE - mix.p / 100)
        records.append(record)
    return {"unit": unit, "pool": pool_size, "dice_per_doubling": equivalent.slope, "mixes": records}


def _summarise_distances(study: StoredStudy, scores: StudyScores) -> list[_Record]:
    patient_features, features_by_source = read_features(study)
    records = []
    source_by_arm = {mix.arm: mix.source for mix in scores.mixes}
    for arm, weights in scores.compute_benefit_weights().items():
        source = source_by_arm[arm]
        if source not in features_by_source:
            continue
        if analysis := analyse_distance(scores, weights, patient_features, features_by_source[source]):
            records.append({"source": arm, **vars(analysis)})
    return records


def _summarise_subgroups(study: StoredStudy, scores: StudyScores) -> list[_Record]:
    sources = list(scores.compute_benefit_weights())
    return [
        {
            "column": subgroup.column,
            "level": subgroup.level,
            "patients": subgroup.patient_count,
            "dice_mean": [Interval(*row) for row in subgroup.dice],
            "dice_mean_difference": [Interval(*row) for row in subgroup.difference],
            "benefit": {source: Interval(*row) for source, row in zip(sources, subgroup.benefit, strict=True)},
        }
        for subgroup in analyse_subgroups(scores, study.results.subgroups)
    ]
