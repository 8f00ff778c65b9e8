"""The cases in nnU-Net's directories, with their patients, which nnU-Net itself does not record."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from sigmadice.data.cases import Case, DataSet
from sigmadice.data.class_matching import is_placeholder_name, match_classes
from sigmadice.data.layouts.description import IGNORE_CLASS_NAME, parse_class_names, parse_regions, read_description
from sigmadice.data.layouts.naming import assign_case_names
from sigmadice.data.layouts.nnunet import list_nnunet_cases
from sigmadice.data.own_outputs import exclude_own_outputs
from sigmadice.data.structures import format_name_list, normalize_structure_name
from sigmadice.data.subgroups import select_subgroups
from sigmadice.errors import InputError, raise_problems
from sigmadice.io.tables import read_table
from sigmadice.nnunet.export import PATIENTS_FILENAME


def list_cases(
    image_directory: Path, label_directory: Path | None, patients_path: Path | None, description: Mapping
) -> DataSet:
    """List the cases for a model.

    Args:
        image_directory: files named `<case>_<channel><file_ending>`.
        label_directory: files named `<case><file_ending>`, or None for unlabelled cases.
        patients_path: a table with the columns `case` and `patient`, which must list every case. Other columns are
            subgroups. By default patients.csv beside `image_directory`, if it exists.
        description: the content of the model's dataset.json.

    Returns:
        The cases, sorted by name.

    Raises:
        InputError: if there is no image, or the filenames, the labels' classes or the table are invalid.
    """
    directories = [directory for directory in (image_directory, label_directory) if directory]
    raise_problems([f"{directory}: no such directory" for directory in directories if not directory.is_dir()])
    file_ending = description["file_ending"]
    channel_count = len(description.get("channel_names") or description["modality"])
    image_paths = exclude_own_outputs(sorted(image_directory.glob(f"[!.]*{file_ending}")))
    if not image_paths:
        raise InputError(f"{image_directory}: holds no images named like case_0000{file_ending}")
    cases = list_nnunet_cases(image_paths, channel_count, file_ending, label_directory)
    cases.sort(key=lambda case: case.name)
    if label_directory:
        cases = _match_label_classes(cases, label_directory, description)
    default_patients_path = image_directory.resolve().parent / PATIENTS_FILENAME
    if patients_path or default_patients_path.is_file():
        cases = _assign_patients(cases, patients_path or default_patients_path, is_required=bool(patients_path))
    return assign_case_names(DataSet(image_directory, "nnU-Net", tuple(cases)))


def _match_label_classes(cases: list[Case], label_directory: Path, description: Mapping) -> list[Case]:
    """Renumber labels that a dataset.json beside their directory names otherwise than the model's `description`."""
    path = label_directory.resolve().parent / "dataset.json"
    if not path.is_file():
        return cases
    label_description = read_description(path)
    label_regions = parse_regions(label_description, path)
    model_regions = parse_regions(description)
    label_names = parse_class_names(label_description, path)
    model_names = parse_class_names(description)
    if label_regions or model_regions:  # Regions do not name each value, so they cannot be renumbered.
        _check_regions(path, label_regions or _get_regions(label_names), model_regions or _get_regions(model_names))
        return cases
    if not label_names or not model_names or label_names == model_names:
        return cases
    model_classes = {name: (value,) for value, name in model_names.items()}
    required_names = [name for name in model_classes if name != IGNORE_CLASS_NAME]
    if IGNORE_CLASS_NAME in label_names.values() and IGNORE_CLASS_NAME not in model_classes:
        raise InputError(f"{path}: has an 'ignore' label, which the model does not have")
    try:
        mapping = match_classes(model_classes, label_names, selected_names=required_names)
    except InputError:
        raise InputError(
            f"{path}: its classes ({format_name_list(label_names.values())}) "
            f"do not match the model's ({format_name_list(required_names)})"
        ) from None
    return [replace(case, label_value_map=tuple(mapping.values.items())) for case in cases]


def _get_regions(class_names: Mapping[int, str]) -> dict[str, tuple[int, ...]]:
    return {name: (value,) for value, name in class_names.items() if name != IGNORE_CLASS_NAME}


def _check_regions(
    path: Path, label_regions: Mapping[str, Sequence[int]], model_regions: Mapping[str, Sequence[int]]
) -> None:
    """Require the labels of `path` to define each of the model's regions, by its name and with its values."""
    label_values = {
        normalize_structure_name(name): values
        for name, values in label_regions.items()
        if not is_placeholder_name(name)
    }
    model_values = {normalize_structure_name(name): values for name, values in model_regions.items()}
    if not label_values:
        return
    paired_values = {values[0] for key, values in label_values.items() if len(values) == 1 and key in model_values}
    problems = []
    for name, values in model_regions.items():
        stored_values = label_values.get(normalize_structure_name(name))
        if stored_values is None:
            if not is_placeholder_name(name) and not paired_values.issuperset(values):
                problems.append(
                    f"{path}: has no region '{name}' (it has: {format_name_list(label_regions)}); if the labels are "
                    "numbered as the model's were, copy 'labels' from the model's dataset.json"
                )
        # The class `liver` of the labels is a part of the model's region `liver`, which includes the tumour.
        elif set(stored_values) != set(values) and not (len(stored_values) == 1 and stored_values[0] in values):
            problems.append(
                f"{path}: the region '{name}' has the values {sorted(stored_values)}, but the model's has "
                f"{sorted(values)}"
            )
    raise_problems(problems)


def _assign_patients(cases: Sequence[Case], path: Path, is_required: bool) -> list[Case]:
    """Set each case's patient and subgroups from the table at `path`. If `is_required`, it must list every case."""
    table = read_table(path, ("case", "patient")).dropna(subset=["case", "patient"]).fillna("")
    raise_problems([f"{path}: lists '{name}' twice" for name in table["case"][table["case"].duplicated()]])
    other_columns = {name: table[name].tolist() for name in table.columns.drop(["case", "patient"])}
    column_names = {"patient": "patient", **select_subgroups(other_columns, table["patient"].tolist())}
    rows = table.set_index("case")[list(column_names)].rename(columns=column_names).to_dict("index")
    if is_required:
        raise_problems([f"{path}: names no patient for '{case.name}'" for case in cases if case.name not in rows])
    return [
        replace(case, patient=row.pop("patient"), subgroups=row) if (row := rows.get(case.name)) else case
        for case in cases
    ]
