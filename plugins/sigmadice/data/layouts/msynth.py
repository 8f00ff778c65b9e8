"""M-SYNTH: a tree of projections by lesion density, dose, breast density and lesion size, and a parallel mask tree."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path

from sigmadice.data.cases import Case, DataSet, ImageSource
from sigmadice.data.formats.msynth import PROJECTION_PATTERN
from sigmadice.data.layouts.options import DataSetOptions
from sigmadice.data.listing import list_files
from sigmadice.errors import InputError, format_unknown_name_error, raise_problems

_TREE_PREFIX = "device_data_VICTREPhantoms_spic_"
_PARAMETERS_IN_PATH = re.compile(
    rf"{_TREE_PREFIX}(?P<lesion_density>[\d.]+)/(?P<dose>[^/]+)/(?P<breast_density>[a-z]+)/2/(?P<lesion_size>[\d.]+)/"
)
_MASK_DIRECTORY_NAMES = ("segmentation_masks", "seg")
_PAPER_SUBSET = {"lesion_density": "1.0", "dose": "2.22e10", "breast_density": "fatty", "lesion_size": "5.0"}
_FULL_DOSE_BY_BREAST_DENSITY = {"dense": "8.67e09", "hetero": "1.02e10", "scattered": "2.04e10", "fatty": "2.22e10"}
_MAX_LOCATION_LINE_BYTES = 200

# The simulation parameters of each projection, by the keys of `_PAPER_SUBSET`; empty for a file outside the tree.
type _ParametersByPath = dict[Path, dict[str, str]]


def read_msynth(directory: Path, paths: Sequence[Path], options: DataSetOptions) -> DataSet:
    """List M-SYNTH's projections. One phantom is one patient at every dose.

    Args:
        directory: The release's directory, or one inside its tree, which fixes the parameters above it.
        paths: The files below `directory`.
        options: Its `subset` selects parameter values, and its `threshold` binarises the float masks.

    Returns:
        The cases, with the simulation parameters as subgroups. They are unlabelled if there are no masks.

    Raises:
        InputError: If `subset` has an unknown key, or selects no images.
    """
    unknown_keys = [key for key in options.subset if key not in _PAPER_SUBSET]
    raise_problems([f"subset: {format_unknown_name_error('key', key, _PAPER_SUBSET)}" for key in unknown_keys])
    root = directory.resolve()
    images, masks = _index_projections(root, [root / path.relative_to(directory) for path in paths])
    mask_paths_by_lesion = defaultdict(list)
    for path, parameters in masks.items():
        mask_paths_by_lesion[_get_lesion_key(path, parameters)].append(path)
    cases = []
    for path, parameters in _select_subset(root, images, options.subset).items():
        phantom_number = path.stem.removeprefix("projection_DM")
        mask_paths = mask_paths_by_lesion[_get_lesion_key(path, parameters)]
        # A mask's values may depend on the dose, so the mask of the same dose is preferred.
        dose = parameters.get("dose")
        same_dose_paths = [mask_path for mask_path in mask_paths if masks[mask_path].get("dose") == dose]
        label, location = _create_label(path, next(iter(same_dose_paths or mask_paths), None), options.threshold)
        cases.append(
            Case(
                name="_".join([*parameters.values(), phantom_number]),
                patient=f"{parameters.get('breast_density', 'breast')}_{phantom_number}",
                image=ImageSource((path, path.with_suffix(".raw")), "msynth", modality="MG"),
                label=label if masks else None,
                location=location,
                subgroups=parameters,
            )
        )
    return DataSet(directory, "M-SYNTH", tuple(cases), class_names={1: "Mass"})


def _index_projections(root: Path, paths: Sequence[Path]) -> tuple[_ParametersByPath, _ParametersByPath]:
    """Return the image and the mask projections among `paths`, and in the mask trees beside `root`'s ancestors."""
    all_paths = list(paths)
    for ancestor in (root, *root.parents):
        for name in _MASK_DIRECTORY_NAMES:
            if ancestor.name.startswith("device_data_") and (ancestor.parent / name).is_dir():
                all_paths += list_files(ancestor.parent / name)
    images: _ParametersByPath = {}
    masks: _ParametersByPath = {}
    for path in all_paths:
        if not PROJECTION_PATTERN.fullmatch(path.name):
            continue
        match = _PARAMETERS_IN_PATH.search(path.as_posix())
        parameters = match.groupdict() if match else {}
        if path.is_relative_to(root) and set(path.relative_to(root).parts).isdisjoint(_MASK_DIRECTORY_NAMES):
            images[path] = parameters
        else:
            masks[path] = parameters
    return images, masks


def _get_lesion_key(path: Path, parameters: Mapping[str, str]) -> tuple[str | None, ...]:
    """Identify a simulated lesion, which is the same at every dose."""
    return path.name, *(parameters.get(key) for key in _PAPER_SUBSET if key != "dose")


def _select_subset(root: Path, images: _ParametersByPath, subset: Mapping[str, Sequence[str]]) -> _ParametersByPath:
    """A parameter that neither `subset` nor `root` fixes takes the paper's value, or the density's full dose."""
    directory_values = {part.removeprefix(_TREE_PREFIX) for part in root.parts}
    # The dose is last, because the available doses depend on the breast density.
    for key in ("lesion_density", "breast_density", "lesion_size", "dose"):
        available_values = sorted({parameters[key] for parameters in images.values() if parameters})
        if not available_values:
            continue
        is_fixed = len(available_values) == 1 and available_values[0] in directory_values
        if key == "dose" and key not in subset and not is_fixed:
            return _select_full_doses(root, images)
        requested_values = subset.get(key, available_values if is_fixed else [_PAPER_SUBSET[key]])
        if "all" in requested_values:
            continue
        for value in requested_values:
            if _parse_value(value) not in map(_parse_value, available_values):
                raise InputError(
                    f"{root}: M-SYNTH has no images here with {key} {value}, only {', '.join(available_values)}; "
                    "choose with 'subset' in a data set file"
                )
        selected_values = {
            value for value in available_values if _parse_value(value) in map(_parse_value, requested_values)
        }
        selected_images = {
            path: parameters for path, parameters in images.items() if parameters.get(key) in selected_values
        }
        if key == "dose":
            _check_densities_remain(root, images, selected_images)
        images = selected_images
    return images


def _select_full_doses(root: Path, images: _ParametersByPath) -> _ParametersByPath:
    def has_full_dose(parameters: Mapping[str, str]) -> bool:
        full_dose = _FULL_DOSE_BY_BREAST_DENSITY.get(parameters["breast_density"], "")
        return _parse_value(parameters["dose"]) == _parse_value(full_dose)

    selected_images = {
        path: parameters for path, parameters in images.items() if parameters and has_full_dose(parameters)
    }
    _check_densities_remain(root, images, selected_images)
    return selected_images


def _check_densities_remain(root: Path, images: _ParametersByPath, selected_images: _ParametersByPath) -> None:
    """Each breast density has its own doses, so a selection of doses can leave a density without images."""
    densities = {parameters["breast_density"] for parameters in images.values() if parameters}
    missing_densities = densities - {parameters["breast_density"] for parameters in selected_images.values()}
    if missing_densities:
        density = min(missing_densities)
        doses = {parameters["dose"] for parameters in images.values() if parameters.get("breast_density") == density}
        raise InputError(
            f"{root}: M-SYNTH has no {density} breasts here at the selected dose, only at {', '.join(sorted(doses))}; "
            "choose 'dose' and 'breast_density' with 'subset' in a data set file"
        )


def _parse_value(text: str) -> float | str:
    """Parse numbers, so that `2.22e10` and `22200000000.0` are one dose."""
    return float(text) if re.fullmatch(r"\d+(\.\d*)?(e[-+]?\d+)?", text) else text


def _create_label(
    image_path: Path, mask_path: Path | None, threshold: float
) -> tuple[ImageSource, tuple[float, float] | None]:
    """Return the label and the lesion's (x, y). A lesion is present exactly when the `.loc` file is."""
    location_path = image_path.with_suffix(".loc")
    if not location_path.exists():
        return ImageSource((image_path,), "empty"), None
    with location_path.open("rb") as file:
        first_line = file.readline(_MAX_LOCATION_LINE_BYTES)
    match = re.match(rb"\s*(?P<row>\d+(?:\.\d*)?)\s+(?P<column>\d+(?:\.\d*)?)", first_line)
    if not match:
        problem = f"{location_path}: does not start with the lesion's row and column"
        return ImageSource((location_path,), problem=problem), None
    location = (float(match["column"]), float(match["row"]))
    if mask_path is None:
        problem = f"{image_path}: has a lesion, but no mask under segmentation_masks/"
        return ImageSource((image_path,), problem=problem), location
    return ImageSource((mask_path, mask_path.with_suffix(".raw")), "msynth", threshold=threshold), location
