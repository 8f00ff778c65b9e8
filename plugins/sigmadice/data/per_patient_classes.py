"""Finding class names that may identify a patient, and so must not be published."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence

from sigmadice.data.samples import Sample

# Shorter ids, such as `1` or `L2`, occur in ordinary structure names.
_MIN_ID_LENGTH = 4


def find_per_patient_classes(samples: Sequence[Sample], classes: Mapping[str, int]) -> list[int]:
    """Find the classes whose names are specific to one patient.

    Args:
        samples: The whole patient data set.
        classes: Each class's label value by name. An unnamed class has its value as its name.

    Returns:
        The values of the named classes that only one of several patients has, or whose name contains a patient id.
    """
    patients_by_value = defaultdict(set)
    for sample in samples:
        for value in sample.classes:
            patients_by_value[value].add(sample.patient)
    has_several_patients = len({sample.patient for sample in samples}) > 1
    values = []
    for name, value in classes.items():
        patient_ids = patients_by_value[value]
        is_named = name != str(value)
        has_one_patient = has_several_patients and len(patient_ids) == 1
        if is_named and (has_one_patient or any(_contains_id(name, patient_id) for patient_id in patient_ids)):
            values.append(value)
    return values


def _contains_id(name: str, patient_id: str) -> bool:
    """Return whether `name` contains `patient_id` with no letter or digit on either side."""
    pattern = rf"(?<![^\W_]){re.escape(patient_id)}(?![^\W_])"
    return len(patient_id) >= _MIN_ID_LENGTH and bool(re.search(pattern, name, re.IGNORECASE))
