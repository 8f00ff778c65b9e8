"""The cases that the evaluate and inference configs run on."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch
from monai.data import MetaTensor

from sigmadice.bundle.record import CROP_NOTE_TEMPLATE, has_complete_patient_record, read_digests, read_record
from sigmadice.bundle.running import get_rank_and_world_size
from sigmadice.data.cases import Case
from sigmadice.data.geometry.crop_windows import get_location_window
from sigmadice.data.layouts import read_dataset
from sigmadice.data.plan import Plan
from sigmadice.data.samples import Sample, index_dataset, load_sample
from sigmadice.data.scans import Scan, load_scan
from sigmadice.errors import InputError, describe_root_cause, exit_on_input_error
from sigmadice.review.calibration import read_calibration_digests
from sigmadice.runs.case_listing import CaseBatchLoader, CaseListing, create_case_entry

__all__ = ["CaseLoader", "all_cases", "labelled_cases"]


@exit_on_input_error()
def labelled_cases(
    dataset_dir: str, bundle_root: str, plan: Plan, part: str | None, structures: Sequence[str], limit: int | None
) -> CaseListing:
    """List the labelled cases to evaluate. A patient with a training image is always excluded.

    Args:
        dataset_dir: a labelled data set.
        bundle_root: the trained bundle.
        plan: the bundle's plan.
        part: "validation" or "test" selects that part of the bundle's own split. "untrained" selects every other
            patient. With None or "test", calibration patients are excluded too, unless no case would remain.
        structures: the DICOM structures to read as classes. If empty, those of the training.
        limit: the maximum case count, or None.

    Returns:
        The cases, with notes on those that were excluded.

    Raises:
        SystemExit: if the data set is invalid, or no case remains.
    """
    bundle = Path(bundle_root)
    record = read_record(bundle)
    is_split_part = part in ("validation", "test")
    negatives = record["negatives"] if is_split_part or plan.crop else "include"
    structures = structures or record["structures"]
    index = index_dataset(Path(dataset_dir), plan.crop, negatives, structures, False, list(plan.classes))
    samples, selection_notes = _select_samples(index.samples, bundle, part)
    notes = [*index.notes, *_get_crop_notes(plan), *selection_notes]
    if not has_complete_patient_record(record):
        notes.append("The training images of this bundle's pretrained model are unknown, so none could be left out.")
    listing = CaseListing((), index.data_set.patients_known, index.data_set.class_names, notes)
    listing.class_origin = index.data_set.class_origin
    for case, cause in index.failures:
        listing.record_failure(create_case_entry(case), cause)
    if not samples and not listing.failures:
        scope = f" among the {part} patients of its split" if is_split_part else ""
        raise InputError(f"{dataset_dir}: has no case{scope} that the bundle did not train on")
    listing.entries = [
        create_case_entry(sample.case, partial(load_sample, sample, record["split"]), sample.name)
        for sample in samples[:limit]
    ]
    return listing


def _select_samples(samples: Sequence[Sample], bundle: Path, part: str | None) -> tuple[list[Sample], list[str]]:
    """Return the samples that `part` selects (see `labelled_cases`), and the notes for the report."""
    digests = read_digests(bundle)
    notes = []
    if not digests["train"]:
        notes.append("This bundle keeps no record of its training images, so none could be left out.")
    selected = exclude_patients(samples, digests["train"])
    if part in ("validation", "test"):
        selected = [sample for sample in selected if sample.digest in digests[part]]
    has_excluded_calibration = False
    if part in (None, "test"):
        uncalibrated = {sample.patient for sample in exclude_patients(samples, read_calibration_digests(bundle))}
        held_out = [sample for sample in selected if sample.patient in uncalibrated]
        if held_out:
            has_excluded_calibration = len(held_out) < len(selected)
            selected = held_out
        elif selected:  # The labelled run is being repeated, to calibrate again.
            notes.append("Every case is of a patient whom the bundle was calibrated on, so none tests the calibration.")
    if part in (None, "untrained") and len(selected) < len(samples):
        patient_count = len({sample.patient for sample in samples} - {sample.patient for sample in selected})
        usage = "trained on" if part else "trained or calibrated on"
        notes.append(
            f"Left out {len(samples) - len(selected)} case(s) of {patient_count} patient(s) "
            f"with an image that the bundle {usage}."
        )
    if has_excluded_calibration:
        notes.append("To calibrate again, `evaluate --part untrained` includes the calibration patients.")
    return selected, notes


def exclude_patients(samples: Sequence[Sample], digests: set[str]) -> list[Sample]:
    """Remove all samples of each patient who has an image with one of some digests.

    Args:
        samples: the samples to filter.
        digests: values of `Sample.digest`.

    Returns:
        The other samples, in their order.
    """
    excluded_patients = {sample.patient for sample in samples if sample.digest in digests}
    return [sample for sample in samples if sample.patient not in excluded_patients]


@exit_on_input_error()
def all_cases(dataset_dir: str, plan: Plan, limit: int | None = None) -> CaseListing:
    """List every image of a data set, without its label.

    Args:
        dataset_dir: the data set.
        plan: the bundle's plan. If it has `crop`, each case is a window around the lesion's location.
        limit: the maximum case count, or None.

    Returns:
        The cases. No pixels have been read yet.

    Raises:
        SystemExit: if the data set cannot be listed.
    """
    data_set = read_dataset(Path(dataset_dir), check=False)
    entries = [
        create_case_entry(case, partial(_load_unlabelled_scan, case, plan.crop)) for case in data_set.cases[:limit]
    ]
    return CaseListing(entries, data_set.patients_known, notes=[*data_set.notes, *_get_crop_notes(plan)])


def _load_unlabelled_scan(case: Case, crop: int | None) -> Scan:
    scan = load_scan(replace(case, label=None, raters=()))
    return scan.crop(get_location_window(case, scan.image.shape, crop)) if crop else scan


def _get_crop_notes(plan: Plan) -> list[str]:
    return [CROP_NOTE_TEMPLATE.format(crop=plan.crop)] if plan.crop else []


class CaseLoader(CaseBatchLoader):
    """Batches of one case, `{"image": (1, channel, *spatial)}`. Under torchrun the processes divide the cases.

    Args:
        dataset: the cases. One that cannot be loaded is added to its `failures`, and skipped.
        transform: the preprocessing, which is applied to `{"image": MetaTensor}`.
    """

    def __init__(self, dataset: CaseListing, transform: Callable[[dict], dict]) -> None:
        self.listing = dataset
        self.transform = transform

    def __iter__(self) -> Iterator[dict[str, torch.Tensor]]:
        rank, world_size = get_rank_and_world_size()
        for entry in self.listing.entries[rank::world_size]:
            assert entry.load is not None
            try:
                scan = entry.load()
                affine = torch.from_numpy(scan.image.affine)
                tensor = MetaTensor(scan.image.array, affine, {"in_mm": scan.image.in_mm})
                image = self.transform({"image": tensor})["image"]
            except Exception as error:
                self.listing.record_failure(entry, describe_root_cause(error))
                continue
            self.current_entries = [replace(entry, load=lambda scan=scan: scan)]  # type: ignore[misc]
            yield {"image": MetaTensor(image.as_tensor()[None], image.affine)}
