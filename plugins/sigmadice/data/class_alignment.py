"""Renumbering the classes of a synthetic data set to those of the patient data set."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from sigmadice.data import loading
from sigmadice.data.cases import Case
from sigmadice.data.class_matching import match_classes
from sigmadice.data.samples import DataSetIndex
from sigmadice.data.scans import DIGEST_LENGTH
from sigmadice.data.structures import format_name_list, match_structure_names
from sigmadice.errors import InputError
from sigmadice.io.files import compute_text_digest


def align_classes(patient: DataSetIndex, synthetic: DataSetIndex) -> DataSetIndex:
    """Give the synthetic classes the label values of the patient classes of the same names.

    Args:
        patient: the index whose numbering is kept.
        synthetic: the index to renumber.

    Returns:
        The renumbered index; `synthetic` itself if no value changes. If its classes have names, a patient class that
        it does not name is undrawn in every case.

    Raises:
        InputError: if a synthetic class has no patient class of its name, or only their order could pair them.
    """
    patient_names = _get_class_names(patient)
    synthetic_names = _get_class_names(synthetic)
    path = synthetic.data_set.path
    if len(patient_names) > 1 and synthetic.classes == (1,) and not synthetic.data_set.class_names:
        label = next(sample.case.label for sample in synthetic.samples if sample.classes)
        if label and loading.is_binary_mask_file(label):
            raise InputError(
                f"{label.paths[0]}: a mask of 0 and 255 does not say which of the patient classes it shows "
                f"({format_name_list(patient_names.values())}); name it under 'labels' in a dataset.json"
            )
    if not synthetic_names or not (patient.data_set.class_names or synthetic.data_set.class_names):
        return synthetic
    is_alphabetical = "alphabetical" in (patient.data_set.class_origin, synthetic.data_set.class_origin)
    synthetic_classes = {name: (value,) for value, name in synthetic_names.items()}
    if len(synthetic_classes) < len(synthetic_names):
        raise InputError(f"{path}: two classes have the same name")
    try:
        mapping = match_classes(synthetic_classes, patient_names, "alphabetical" if is_alphabetical else "stored")
    except InputError:
        raise InputError(
            f"{path}: its classes ({format_name_list(synthetic_names.values())}) do not all have one patient class of "
            f"their name ({format_name_list(patient_names.values())}); choose and rename them in `structures`, as "
            "'CLASS=NAME'"
        ) from None
    value_map = {value: patient_value for patient_value, value in mapping.values.items() if value}
    undrawn_values = {value for sample in synthetic.samples for value in sample.undrawn_classes}
    listed_names = synthetic.data_set.class_names
    unlisted_values = []
    for patient_value, name in patient_names.items():
        if patient_value in value_map.values() or not listed_names:
            continue
        indices = match_structure_names(name, list(listed_names.values()))
        if not indices:
            unlisted_values.append(patient_value)
        elif (value := list(listed_names)[indices[0]]) in undrawn_values:  # It is empty wherever it was drawn.
            value_map.setdefault(value, patient_value)
    if list(value_map) == list(value_map.values()) and not unlisted_values and undrawn_values <= value_map.keys():
        return synthetic
    return _renumber_classes(synthetic, value_map, patient_names, unlisted_values)


def _get_class_names(index: DataSetIndex) -> dict[int, str]:
    """Return the name of each label value that occurs. An unnamed class is named by its value."""
    return {value: index.data_set.class_names.get(value, str(value)) for value in index.classes}


def _renumber_classes(
    index: DataSetIndex, value_map: Mapping[int, int], new_names: Mapping[int, str], undrawn_values: Sequence[int]
) -> DataSetIndex:
    # Each of `undrawn_values` gets a source value that no label holds.
    added_values = dict(enumerate(undrawn_values, max([*index.data_set.class_names, *value_map]) + 1))
    # A named class that only a rater drew becomes background.
    new_values = {**dict.fromkeys(index.data_set.class_names, 0), **value_map, **added_values}
    value_pairs = tuple(sorted(new_values.items()))

    def renumber_case(case: Case) -> Case:
        return replace(case, label_value_map=value_pairs, undrawn_if_empty=(*case.undrawn_if_empty, *added_values))

    samples = tuple(
        replace(
            sample,
            case=renumber_case(sample.case),
            content_digest=compute_text_digest(repr((sample.content_digest, value_pairs)), DIGEST_LENGTH),
            classes=tuple(sorted(new_values[value] for value in sample.classes)),
            undrawn_classes=tuple(
                sorted({new_values[value] for value in (*sample.undrawn_classes, *added_values)} - {0})
            ),
        )
        for sample in index.samples
    )
    data_set = replace(
        index.data_set,
        cases=tuple(map(renumber_case, index.data_set.cases)),
        class_names={value: new_names[value] for value in sorted(set(new_values.values()) - {0})},
    )
    return replace(index, data_set=data_set, samples=samples)
