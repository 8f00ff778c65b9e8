"""The paragraph that describes a study for the methods section of a paper."""

from typing import Any

from sigmadice.report.study.results import format_test_set_name
from sigmadice.stats.multiplicity import CONFIDENCE_LEVEL
from sigmadice.stats.scenarios import DEFAULT_STRATEGY, PRETRAIN_STEP_FRACTION
from sigmadice.stats.sequential import MIN_VERDICT_PROBABILITY

_DIGEST_PREFIX_LENGTH = 12
_STRATEGY_DESCRIPTIONS = {
    "joint": "patient and synthetic cases were drawn in proportion to their numbers",
    "balanced": "half of each batch was patient data",
    "pretrain": f"the first {100 * PRETRAIN_STEP_FRACTION:.0f} % of the steps used only synthetic data, and the rest "
    "only patient data",
}
# The keys of a bundle's `description`, with their sentences.
_COMPONENT_TEMPLATES = {
    "network": "The network was {}.",
    "dropout": "Dropout: {}.",
    "loss": "The loss was {}.",
    "optimizer": "The optimiser was {}.",
    "augmentation": "Augmentation: {}.",
}


def format_methods_paragraph(summary: dict[str, Any]) -> str:
    """Describe a study's design, data, training, statistics and software versions.

    Args:
        summary: the result of `summarise_study`.

    Returns:
        One paragraph of plain text. What the study's files do not record is left out.
    """
    versions = {"sigmadice": summary["version"]} | summary["versions"]
    sentences = [
        *_describe_design(summary),
        *_describe_data(summary),
        *_describe_splits(summary),
        *_describe_training(summary),
        *_describe_statistics(summary),
        f"Software: {', '.join(f'{package} {version}' for package, version in versions.items())}.",
    ]
    return " ".join(sentences)


def _get_case_noun(summary: dict[str, Any]) -> str:
    """Get the unit that is counted. With the `crop` setting, an image gives one window for each of its lesions."""
    if not summary["lesion_location_given"]:
        return "images"
    return "windows" if summary["settings"].get("negatives") == "include" else "lesion windows"


def _are_patients_known(data: dict[str, Any]) -> bool:
    return data.get("patients_known", True)


def _describe_design(summary: dict[str, Any]) -> list[str]:
    size = summary["size"]
    case_noun = _get_case_noun(summary)
    test_data = summary["test_data"].get(summary["test_set"]) or summary["data"].get("patient", {})
    patient_clause = f", from {size['test_patients']:,} patients" if _are_patients_known(test_data) else ""
    test_set_clause = f" of {format_test_set_name(summary['test_set'])}" if summary["test_set"] else ""
    mix_count = len(summary["mixes"])
    opening = "We trained on one mix D(p,q)," if mix_count == 1 else f"We compared {mix_count} mixes D(p,q), each"
    case_definition = "A case was one image or volume."
    if summary["lesion_location_given"]:
        case_definition = (
            f"The lesion's location was given: each case was a window {summary['settings']['crop']} pixels a side, "
            "and an image gave one for each of its lesions."
        )
    return [
        f"{opening} of p % of the patient training pool plus as many synthetic {case_noun} as q % of that pool, in "
        f"{size['models']} models (splits: {size['splits']}; seeds: {size['seeds']}).",
        case_definition,
        f"Over all splits, the models were tested on {size['test_cases']:,} {case_noun}{test_set_clause} with a "
        f"non-empty label{patient_clause}.",
    ]


def _describe_data(summary: dict[str, Any]) -> list[str]:
    sentences = []
    for source, data in summary["data"].items():
        subject = f"The {source} data" if source in ("patient", "synthetic") else f"The synthetic source '{source}'"
        sentences += _describe_dataset(summary, subject, data, has_patients=source == "patient")
    for name, data in summary["test_data"].items():
        subject = f"The external test set '{name}', which took no part in training or selection,"
        sentences += _describe_dataset(summary, subject, data, has_patients=True)
    return sentences


def _describe_dataset(summary: dict[str, Any], subject: str, data: dict[str, Any], has_patients: bool) -> list[str]:
    qualifier = "simulated " if data.get("simulated") else ""
    content = f"{data['cases']:,} {qualifier}{_get_case_noun(summary)}"
    if summary["lesion_location_given"] and "images" in data:
        content += f" from {data['images']:,} images"
    if has_patients and _are_patients_known(data):
        content += f" of {data['patients']:,} patients"
    sentences = [f"{subject} held {content} (SHA-256 {data['digest'][:_DIGEST_PREFIX_LENGTH]})."]
    if data.get("negatives") or data.get("too_large"):
        sentences.append(
            f"Another {data['negatives']:,} images with an empty label and {data['too_large']:,} lesions too large "
            "for the window were left out."
        )
    return sentences


def _describe_splits(summary: dict[str, Any]) -> list[str]:
    settings = summary["settings"]
    if not settings:
        return []
    unit = "patient" if _are_patients_known(summary["data"].get("patient", {})) else "image, as they named no patients"
    design = "62 % trained, 14 % validated and 24 % tested in each split"
    if fold_count := settings.get("folds"):
        design = (
            f"in {fold_count}-fold cross-validation, each was tested once per seed, and an eighth of those outside the "
            "test fold validated"
        )
    return [f"Patient data were split by {unit}: {design}. Synthetic data were never validated or tested on."]


def _describe_training(summary: dict[str, Any]) -> list[str]:
    settings = summary["settings"]
    if not settings:
        return []
    train_settings = settings.get("train", {})
    if description := summary["training"].get("description"):
        sentences = [text.format(description[key]) for key, text in _COMPONENT_TEMPLATES.items() if key in description]
        plan = summary["training"]["plan"]
        sentences.append(
            f"Every model trained for {summary['training']['steps']:,} steps on batches of {plan['batch_size']} "
            f"patches of {' × '.join(map(str, plan['patch_size']))} voxels (as planned for the first split)."
        )
    else:
        values = [f"{name} {value}" for name, value in train_settings.items() if not isinstance(value, bool | None)]
        sentences = [f"Every mix was trained alike ({', '.join(values).replace('_', ' ') or 'default settings'})."]
    weights = "its last weights"
    if fraction := train_settings.get("average"):
        weights = f"the mean of its weights over the last {100 * fraction:g} % of the steps"
    sentences.append(
        f"Each model kept {weights}. Its delivered mask came from the mean probability of {settings['passes']} "
        "stochastic passes."
    )
    if train_settings.get("postprocess"):
        sentences.append("Each model chose its threshold and postprocessing on its training patients.")
    if "strategies" in settings:
        sentences.append(
            "The mixes of one split and seed shared their initial weights, their augmentation and, where they could, "
            "the patient case at each position of each batch."
        )
    sentences += [
        f"Under the strategy {strategy}, {_STRATEGY_DESCRIPTIONS[strategy]}."
        for strategy in settings.get("strategies", [DEFAULT_STRATEGY])
    ]
    return sentences


def _describe_statistics(summary: dict[str, Any]) -> list[str]:
    training_effects = ", ".join(factor for factor in ("seeds", "splits") if summary["size"][factor] > 1)
    random_effects = f"{training_effects} and test patients" if training_effects else "test patients"
    class_clause = ", a case's classes being averaged first" if len(summary["classes"]) > 1 else ""
    counts = {
        "differences from patient data alone": len(summary["mixes"]) - 1,
        "linear trends over q": len(summary["trends"]),
        "differences between strategies": len(summary["strategies"]),
    }
    family = "; ".join(f"{name}: {count}" for name, count in counts.items() if count) or "none"
    sentences = [
        "The primary endpoint was the mean Dice of the delivered mask over cases whose label held the class"
        f"{class_clause}. Each mix was compared with patient data alone, paired by split, seed and case. "
        "σ over cases is the standard deviation of Dice over a model's test cases, and σ over passes the mean over "
        "cases of its standard deviation over single passes.",
        f"Intervals are {100 * CONFIDENCE_LEVEL:g} % t intervals with {random_effects} as random effects: a "
        "cluster-robust variance between patients, plus moment estimates of the training variance that were no less "
        "than those pooled over mixes, with Satterthwaite's degrees of freedom. Those of single mixes, but not of "
        "differences, were skewed towards the long tail of the bounded score, as Wilson's are.",
        f"Verdicts used an equivalence margin of {summary['margin']:g} Dice, and simultaneous intervals for each test "
        f"set's comparisons ({family}), from the distribution of the largest of their correlated statistics, with "
        "degrees of freedom capped by the training variance's. Other endpoints and subgroups were exploratory.",
    ]
    settings = summary["settings"]
    if settings.get("max_seeds", 0) > len(settings.get("seeds", ())):
        sentences.append(
            f"The study began with {len(settings['seeds'])} seeds, and could add one at a time to inconclusive mixes, "
            f"up to {settings['max_seeds']}, while a verdict had a predicted probability of at least "
            f"{100 * MIN_VERDICT_PROBABILITY:g} %; the simultaneous intervals allow for all these looks."
        )
    if summary["recommended"]:
        sentences.append(
            "Within each split, the best of patient data alone and the mixes with synthetic data was chosen on "
            "its validation patients, and scored on the test patients."
        )
    return sentences
