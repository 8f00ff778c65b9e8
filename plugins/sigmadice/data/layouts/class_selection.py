"""Selecting the structures that become classes, with the same class numbers in every case."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

from sigmadice.data.cases import Case, ClassOrigin, DataSet, ImageSource
from sigmadice.data.class_matching import format_missing_class_error, is_placeholder_name
from sigmadice.data.formats.segments import find_segment, read_segment_names
from sigmadice.data.layouts.colours import assign_colour_classes
from sigmadice.data.layouts.options import DataSetOptions
from sigmadice.data.layouts.undrawn import are_distinct_structures, mark_missing_classes
from sigmadice.data.listing import is_raster_file
from sigmadice.data.loading import find_structure_file, is_dicom_structure_source
from sigmadice.data.structures import (
    create_missing_structure_error,
    format_name_list,
    get_class_name,
    get_class_names,
    match_structure_names,
    normalize_structure_name,
)
from sigmadice.errors import InputError

_ALL_STRUCTURES_ADVICE = (
    " (no structures were chosen, so every case needs all of them; list in `structures` those that may be undrawn, "
    "and make one class of names that differ with an entry such as 'GTV=GTV*')"
)


@dataclass(frozen=True)
class _StoredNames:
    """The structure `names` in a label file. `check_pattern` raises `InputError` unless a pattern resolves there."""

    names: Sequence[str]
    check_pattern: Callable[[str], object]


def select_classes(
    data_set: DataSet,
    options: DataSetOptions,
    origin: ClassOrigin = "configured",
    model_class_names: Sequence[str] = (),
    require_labels: bool = True,
) -> DataSet:
    """Give every label of `data_set` the same class numbers.

    Args:
        data_set: The cases as their layout lists them.
        options: Its `structures` become classes 1, 2, ...
        origin: Where `options.structures` came from.
        model_class_names: Without `options.structures`, the structures to take from label files that hold names.
        require_labels: If false, the cases become unlabelled where no file has one of `model_class_names`.

    Returns:
        The data set with its `class_names`. A structure that a label lacks is undrawn in its case, if
        `options.undrawn` allows that and another label has it. Otherwise the label has a `problem`.

    Raises:
        InputError: If a structure is repeated, ambiguous, or in no label.
    """
    if len(set(get_class_names(options.structures))) < len(options.structures):
        raise InputError(f"'structures' names a class twice: {format_name_list(options.structures)}")
    labels = dict.fromkeys(label for case in data_set.cases for label in case.sources[1:] if not label.problem)
    if not labels:
        return data_set if require_labels else replace(data_set, class_names={})
    if data_set.layout == "INbreast":
        return data_set
    stored_names, replacements = _read_stored_names(list(labels))
    numbered_labels = list(labels)
    if stored_names or replacements:
        numbered_labels = [label for label in labels if label not in stored_names and label not in replacements]
    if not stored_names:
        return _select_numbered_classes(_replace_labels(data_set, replacements), numbered_labels, options, origin)

    patterns = options.structures
    if not patterns and data_set.class_names:
        patterns = tuple(data_set.class_names.values())
        origin = "stored"
    all_names = _list_structure_names([file_names.names for file_names in stored_names.values()])
    model_names = [name for name in model_class_names if name.casefold() != "background"]
    are_both_named = not all(map(is_placeholder_name, model_names)) and not all(map(is_placeholder_name, all_names))
    if not patterns and are_both_named:
        patterns = tuple(name for name in model_names if match_structure_names(name, all_names))
        origin = "configured"
        if missing_names := [name for name in model_names if name not in patterns]:
            message = format_missing_class_error(missing_names[0], all_names, bool(patterns))
            if not require_labels:
                cases = tuple(replace(case, label=None, raters=()) for case in data_set.cases)
                return replace(data_set, cases=cases, notes=(*data_set.notes, f"No case was scored: {message}."))
            if not patterns:
                raise InputError(f"{data_set.path}: {message}")
    if patterns:
        names = get_class_names(patterns) if options.structures else list(patterns)
    else:
        patterns = all_names
        names = list(all_names)
        origin = "alphabetical"
    missing_patterns = {label: _find_missing_patterns(stored, patterns) for label, stored in stored_names.items()}
    if options.undrawn == "error" or (
        origin == "alphabetical" and not are_distinct_structures(data_set, missing_patterns, patterns)
    ):
        missing_patterns = {}
    elif not numbered_labels:  # A pattern that no label has is more likely misspelt than never drawn.
        unknown_patterns = set(patterns).intersection(*missing_patterns.values())
        missing_patterns = {label: missing - unknown_patterns for label, missing in missing_patterns.items()}
    for label, file_names in stored_names.items():
        missing = missing_patterns.get(label, ())
        label_patterns = tuple(f"{pattern}?" if pattern in missing else pattern for pattern in patterns)
        replacements[label] = replace(label, structures=label_patterns, overlap=options.overlap)
        try:
            for pattern in label_patterns:
                file_names.check_pattern(pattern)
        except InputError as error:
            advice = _ALL_STRUCTURES_ADVICE if origin == "alphabetical" else ""
            replacements[label] = replace(label, problem=f"{error}{advice}")
    data_set = mark_missing_classes(data_set, missing_patterns, patterns)
    replacements |= _match_numbered_labels(data_set, numbered_labels, patterns)
    data_set = replace(
        _replace_labels(data_set, replacements), class_names=dict(enumerate(names, 1)), class_origin=origin
    )
    if options.structures and data_set.layout == "DICOM":
        return _exclude_unlabelled_series(data_set)
    return data_set


def _find_missing_patterns(file_names: _StoredNames, patterns: Sequence[str]) -> set[str]:
    """Return the patterns that fail for matching nothing, and so resolve once they are optional."""

    def is_resolved(pattern: str) -> bool:
        try:
            file_names.check_pattern(pattern)
        except InputError:
            return False
        return True

    return {pattern for pattern in patterns if not is_resolved(pattern) and is_resolved(f"{pattern}?")}


def _read_stored_names(
    labels: Sequence[ImageSource],
) -> tuple[dict[ImageSource, _StoredNames], dict[ImageSource, ImageSource]]:
    """Return the names in each label file that has any, and each unreadable label with its `problem`."""
    stored_names = {}
    unreadable_labels = {}
    for label in labels:
        path = label.paths[0]
        if label.reader == "structure_files":
            stored_names[label] = _StoredNames(label.file_structures, partial(find_structure_file, label))
        if label.reader or is_raster_file(path) or not path.is_file():
            continue
        try:
            if is_dicom_structure_source(label):
                stored_names[label] = _read_dicom_names(label)
            elif (names := read_segment_names(path)) is not None:
                stored_names[label] = _StoredNames(names, partial(find_segment, path, names=names))
        except InputError as error:
            unreadable_labels[label] = replace(label, problem=str(error))
    return stored_names, unreadable_labels


def _read_dicom_names(label: ImageSource) -> _StoredNames:
    from sigmadice.dicom.read.structures import (  # pydicom is slow to import
        get_default_structure_names,
        read_structure_file,
        select_structure,
    )

    structures = [structure for path in label.paths for structure in read_structure_file(path).structures]
    return _StoredNames(
        get_default_structure_names(structures), lambda pattern: select_structure(pattern, structures, label.paths[0])
    )


def _list_structure_names(names_per_file: Sequence[Sequence[str]]) -> tuple[str, ...]:
    """Return all names in alphabetical order. Spellings of one name count once, unless a file holds two of them."""
    spellings: dict[str, set[str]] = {}
    for name in (name for names in names_per_file for name in names):
        spellings.setdefault(normalize_structure_name(name), set()).add(name)
    distinct_keys = {
        normalize_structure_name(name)
        for names in names_per_file
        for name in names
        if len(spellings[normalize_structure_name(name)] & set(names)) > 1
    }
    all_names: list[str] = []
    for key in sorted(spellings):
        all_names += sorted(spellings[key]) if key in distinct_keys else [min(spellings[key])]
    return tuple(all_names)


def _select_numbered_classes(
    data_set: DataSet, labels: Sequence[ImageSource], options: DataSetOptions, origin: ClassOrigin
) -> DataSet:
    """Select among the classes of label images, whose values only the data set can name."""
    try:
        colour_data_set = assign_colour_classes(data_set, options.structures)
    except InputError as error:  # Inference does not need the labels.
        return _replace_labels(data_set, {label: replace(label, problem=str(error)) for label in labels})
    if colour_data_set:
        return (
            replace(colour_data_set, class_origin=origin)
            if colour_data_set.class_origin == "configured"
            else colour_data_set
        )
    if not data_set.class_names:
        note = "The labels have no names to choose structures from, so their class numbers were taken as they are."
        return replace(data_set, notes=(*data_set.notes, note)) if options.structures and labels else data_set
    values = _resolve_label_values(data_set, options.structures)
    named_values = tuple(data_set.class_names)
    replacements = {label: replace(label, classes=values, named_values=named_values) for label in labels}
    if not values:
        return _replace_labels(data_set, replacements)
    names = [
        get_class_name(pattern) if "=" in pattern else data_set.class_names[value]
        for pattern, value in zip(options.structures, values, strict=True)
    ]
    return replace(_replace_labels(data_set, replacements), class_names=dict(enumerate(names, 1)), class_origin=origin)


def _resolve_label_values(data_set: DataSet, patterns: Sequence[str]) -> tuple[int, ...]:
    """Return the stored value of the class of `data_set.class_names` that each pattern selects."""
    values = list(data_set.class_names)
    names = list(data_set.class_names.values())
    selected_values: list[int] = []
    for pattern in patterns:
        indices = match_structure_names(pattern, names)
        if not indices:
            raise create_missing_structure_error(data_set.path, pattern, names)
        if len(indices) > 1 or values[indices[0]] in selected_values:
            raise InputError(
                f"{data_set.path}: the structure name '{pattern}' is ambiguous among {format_name_list(names)}"
            )
        selected_values.append(values[indices[0]])
    return tuple(selected_values)


def _match_numbered_labels(
    data_set: DataSet, labels: Sequence[ImageSource], patterns: Sequence[str]
) -> dict[ImageSource, ImageSource]:
    """Return replacements for the label images of a data set whose other label files hold names."""
    if labels and data_set.class_names:
        values = _resolve_label_values(data_set, patterns)
        return {label: replace(label, classes=values, named_values=tuple(data_set.class_names)) for label in labels}
    if len(patterns) == 1:
        return {label: replace(label, named_values=(1,)) for label in labels}
    cause = (
        f"holds class numbers, but other labels hold names ({format_name_list(patterns)}); name them in a dataset.json"
    )
    return {label: replace(label, problem=f"{label.paths[0]}: {cause}") for label in labels if label.paths[0].is_file()}


def _replace_labels(data_set: DataSet, replacements: Mapping[ImageSource, ImageSource]) -> DataSet:
    def replace_case_labels(case: Case) -> Case:
        label = case.label and replacements.get(case.label, case.label)
        return replace(case, label=label, raters=tuple(replacements.get(rater, rater) for rater in case.raters))

    return replace(data_set, cases=tuple(map(replace_case_labels, data_set.cases))) if replacements else data_set


def _exclude_unlabelled_series(data_set: DataSet) -> DataSet:
    """Remove the unlabelled series of labelled patients, such as the PET beside a planning CT."""
    labelled_patients = {case.patient for case in data_set.cases if case.label}
    cases = tuple(case for case in data_set.cases if case.label or case.patient not in labelled_patients)
    if excluded_count := len(data_set.cases) - len(cases):
        note = f"{excluded_count:,} series without structures were left out, as their patients have a labelled series."
        return replace(data_set, cases=cases, notes=(*data_set.notes, note))
    return data_set
