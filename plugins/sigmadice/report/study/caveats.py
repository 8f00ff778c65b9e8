"""The limitations that a study's report lists beside its verdicts."""

from typing import Any

from sigmadice.report.study.directory import StoredStudy
from sigmadice.report.study.results import format_test_set_name


def list_caveats(study: StoredStudy, summary: dict[str, Any]) -> list[str]:
    """List the limitations of a study's data, design and training.

    Args:
        study: the study's stored tables and description.
        summary: the content of summary.json, apart from `notes`.

    Returns:
        One sentence or two per limitation. Harm from the advised mix comes first.
    """
    size = summary["size"]
    patient_data = summary["data"].get("patient", {})
    notes = _list_adverse_effects(summary) + _list_contradictions(summary)
    if summary["lesion_location_given"]:
        notes.append(
            "Lesion location given: each case is a window around a known lesion, so this doesn't measure finding it."
        )
    if patient_data.get("too_large"):
        notes.append(f"Lesions left out because they do not fit the window: {patient_data['too_large']:,}.")
    if not patient_data.get("patients_known", True):
        notes.append(
            "The data names no patients, so each image counts as one. If images share a patient, add a patient column."
        )
    if size["models"] == len(summary["mixes"]):
        notes.append("Each mix has one model, so the intervals hold for these models only. Train more seeds or splits.")
    elif size["splits"] == 1:
        notes.append("There is one split, so the results hold for this one choice of training patients.")
    if improving_count := len(summary["still_improving"]):
        notes.append(
            f"{improving_count} of {size['models']} models were still improving; longer training may change the answer."
        )
    if failed_count := len(study.description.get("failed", [])):
        notes.append(f"{failed_count} of the planned models failed and are left out.")
    return [*notes, *study.description.get("notes", []), *study.results.notes]


def _list_contradictions(summary: dict[str, Any]) -> list[str]:
    """Name each further test set on which the advised mix is worse than the baseline."""
    advised_name = summary["mixes"][summary["answer"]["mix"]]["name"]
    return [
        f"{advised_name} is worse on {format_test_set_name(test_set['test_set'])}."
        for test_set in summary["other_test_sets"]
        for mix in test_set["mixes"]
        if mix["name"] == advised_name and mix["verdict"] == "worse"
    ]


def _list_adverse_effects(summary: dict[str, Any]) -> list[str]:
    """Describe, in at most one note, any harm from the advised mix that mean Dice over all classes does not show."""
    mix_index = summary["answer"]["mix"]
    mix = summary["mixes"][mix_index]
    effects = [
        f"Dice for {class_name} is lower"
        for class_name, class_mixes in summary["classes"].items()
        if class_mixes[mix_index]["verdict"] == "worse"
    ]
    effects += [
        f"the {endpoint.replace('_', ' ')} is higher"
        for endpoint in summary["endpoints"]
        if endpoint.endswith("rate") and mix[f"{endpoint}_difference"].low > 0
    ]
    return [f"With {mix['name']}, {' and '.join(effects)}."] if effects else []
