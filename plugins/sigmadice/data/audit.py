"""The audit of a synthetic data set against a patient data set: fidelity, coverage and lesions without counterparts."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from sigmadice.data.cases import Case, DataSet
from sigmadice.data.class_matching import match_classes
from sigmadice.data.counterparts import MAX_CONTRAST_DIFFERENCE, MAX_DIAMETER_RATIO, tabulate_unmatched_lesions
from sigmadice.errors import InputError
from sigmadice.io.files import convert_to_json_value
from sigmadice.stats.fidelity import NEIGHBOUR_COUNT, estimate_fidelity

# The image features that gain and offset do not change. Training normalises intensities, so the others do not matter.
_TEXTURE_PREFIXES = ("spectrum_", "structure_", "polarity_")


@dataclass(frozen=True)
class AuditInput:
    """The measurements of one data set.

    Attributes:
        data_set: the source of the class names.
        cases: the case of each image or window.
        features: the image features of some or all of them, indexed by position in `cases`.
        lesions: rows from `measure_lesions`, with that position as `image_index`.
    """

    data_set: DataSet
    cases: Sequence[Case]
    features: pd.DataFrame
    lesions: pd.DataFrame


def audit_synthetic_data(patient: AuditInput, synthetic: AuditInput) -> dict[str, Any]:
    """Measure how well a synthetic data set resembles and covers a patient data set.

    Args:
        patient: the patient data set.
        synthetic: the synthetic data set.

    Returns:
        JSON values: `images` and `lesions` from `estimate_fidelity`, `unmatched` from `tabulate_unmatched_lesions`
        (empty if no patient has a lesion), the `unit` of diameters, and the parameters of those functions.
    """
    has_spacing = all(data.lesions["diameter_mm"].notna().all() for data in (patient, synthetic))
    unit = "mm" if has_spacing else "px"
    patient_lesions = _select_lesions(patient, unit)
    synthetic_lesions = _select_lesions(synthetic, unit)
    patient_names = _get_class_names(patient)
    patient_lesions["class"] = patient_lesions["label_value"].map(patient_names)
    synthetic_lesions["class"] = synthetic_lesions["label_value"].map(_map_classes(patient_names, synthetic))
    subgroups = pd.DataFrame([dict(patient.cases[index].subgroups) for index in patient_lesions["image_index"]])
    unmatched_rows = []
    if len(patient_lesions):
        unmatched_rows = tabulate_unmatched_lesions(patient_lesions, synthetic_lesions, subgroups.fillna(""), unit)
    return convert_to_json_value(
        {
            "images": _estimate_image_fidelity(patient, synthetic),
            "lesions": estimate_fidelity(
                _get_lesion_vectors(patient_lesions),
                patient_lesions["patient"].tolist(),
                _get_lesion_vectors(synthetic_lesions),
            ),
            "unmatched": unmatched_rows,
            "unit": unit,
            "neighbour_count": NEIGHBOUR_COUNT,
            "max_diameter_ratio": MAX_DIAMETER_RATIO,
            "max_contrast_difference": MAX_CONTRAST_DIFFERENCE,
        }
    )


def _select_lesions(data: AuditInput, unit: str) -> pd.DataFrame:
    """Return the lesions that have a contrast, with their `patient`, and their `diameter` in `unit`."""
    lesions = data.lesions.dropna(subset="contrast").reset_index(drop=True)
    patient_ids = [data.cases[index].patient for index in lesions["image_index"]]
    return lesions.assign(diameter=lesions[f"diameter_{unit}"], patient=patient_ids)


def _get_class_names(data: AuditInput) -> dict[int, str]:
    return {value: data.data_set.class_names.get(value, str(value)) for value in data.lesions["label_value"].unique()}


def _map_classes(patient_names: dict[int, str], synthetic: AuditInput) -> dict[int, str]:
    """Return the patient class name of each synthetic label value. Without a pairing, classes keep their own names."""
    synthetic_names = _get_class_names(synthetic)
    classes = {name: (value,) for value, name in synthetic_names.items()}
    try:
        mapping = match_classes(classes, patient_names, synthetic.data_set.class_origin)
    except InputError:
        return synthetic_names
    return {value: patient_names[key] for key, value in mapping.values.items() if key in patient_names}


def _get_lesion_vectors(lesions: pd.DataFrame) -> np.ndarray:
    return np.column_stack([np.log(lesions["diameter"].to_numpy(float)), lesions["contrast"].to_numpy(float)])


def _estimate_image_fidelity(patient: AuditInput, synthetic: AuditInput) -> dict[str, Any] | None:
    """Compare the texture features of both data sets, without images that lack one, such as constant images."""
    columns = [name for name in patient.features if name.startswith(_TEXTURE_PREFIXES) and name in synthetic.features]
    patient_features, synthetic_features = (
        data.features[columns].replace([np.inf, -np.inf], np.nan).dropna() for data in (patient, synthetic)
    )
    patient_ids = [patient.cases[index].patient for index in patient_features.index]
    return estimate_fidelity(patient_features.to_numpy(float), patient_ids, synthetic_features.to_numpy(float))
