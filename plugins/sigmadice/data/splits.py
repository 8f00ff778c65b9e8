"""Splits by patient, and the training sets D(p,q). Neither depends on the training seed."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.cluster.hierarchy import DisjointSet

from sigmadice.data.samples import Sample
from sigmadice.errors import InputError
from sigmadice.io.files import compute_text_digest

# The paper's 0.65, 0.15 and 0.25, scaled to sum to 1.
_VALIDATION_FRACTION = 0.15 / 1.05
_TEST_FRACTION = 0.25 / 1.05
_DISJOINT_SPLIT_COUNT = 4
# Under cross-validation, of the patients outside the test fold.
_FOLD_VALIDATION_FRACTION = 0.125
MIN_PATIENT_COUNT = 4


@dataclass(frozen=True)
class PatientSplit:
    """A partition of samples in which no patient is in two parts. Each part is sorted by name.

    Attributes:
        train: the training pool.
        validation: the samples for model selection and calibration.
        test: the samples for the reported scores.
    """

    train: tuple[Sample, ...]
    validation: tuple[Sample, ...] = ()
    test: tuple[Sample, ...] = ()


@dataclass(frozen=True)
class TrainingMix:
    """A training set D(p,q).

    Attributes:
        patient: its patient samples.
        synthetic: its synthetic samples.
    """

    patient: tuple[Sample, ...]
    synthetic: tuple[Sample, ...]


def split_patients(samples: Sequence[Sample], split: int, fold_count: int | None = None) -> PatientSplit:
    """Partition samples by patient.

    Args:
        samples: the patient data set, in any order.
        split: splits 0 to 3 test on disjoint quarters of one permutation of the patients, 4 to 7 of another, etc.
        fold_count: for cross-validation. Splits 0 to `fold_count - 1` then test every patient exactly once.

    Returns:
        The training, validation and test samples.

    Raises:
        InputError: if there are fewer than four patients, or fewer than `fold_count`.
    """
    permutation_index, fold_index = divmod(split, fold_count or _DISJOINT_SPLIT_COUNT)
    patients = shuffle_patients(samples, f"split {permutation_index}")
    patient_count = len(patients)
    if patient_count < MIN_PATIENT_COUNT:
        raise InputError(
            f"{samples[0].case.image.paths[0].parent}: training, validation and test parts need at least "
            f"{MIN_PATIENT_COUNT} patients, and there are {patient_count} (a bundle trains on all with --holdout False)"
        )
    if fold_count:
        if patient_count < fold_count:
            directory = samples[0].case.image.paths[0].parent
            raise InputError(f"{directory}: folds is {fold_count}, but there are only {patient_count} patients")
        start = fold_index * patient_count // fold_count
        test_count = (fold_index + 1) * patient_count // fold_count - start
        validation_count = round((patient_count - test_count) * _FOLD_VALIDATION_FRACTION)
    else:
        test_count = min(max(round(patient_count * _TEST_FRACTION), 1), patient_count // _DISJOINT_SPLIT_COUNT)
        start = fold_index * test_count
        validation_count = round(patient_count * _VALIDATION_FRACTION)
    held_out_count = test_count + max(validation_count, 1)
    patients = patients[start:] + patients[:start]
    return PatientSplit(
        train=_flatten_patients(patients[held_out_count:]),
        validation=_flatten_patients(patients[test_count:held_out_count]),
        test=_flatten_patients(patients[:test_count]),
    )


def create_training_mix(
    pool: Sequence[Sample], synthetic: Sequence[Sample], p: float, q: float, split: int
) -> TrainingMix:
    """Select the training set D(p,q). Within a split, a smaller `p` or `q` selects a subset of a larger one.

    Args:
        pool: the patient training pool.
        synthetic: the synthetic samples to select from.
        p: the number of patient samples, in % of `pool`.
        q: the number of synthetic samples, in % of `pool`.
        split: determines the order in which patients are selected.

    Returns:
        Whole patients, whose sample counts are nearest to the requested ones.

    Raises:
        InputError: if `p` and `q` are both 0, or `synthetic` is too small for `q`.
    """
    if not p and not q:
        raise InputError("p and q are both 0, which leaves nothing to train on")
    required_count = round(len(pool) * q / 100)
    if required_count > len(synthetic) or (q and not synthetic):
        raise InputError(
            f"q = {q:g} needs {max(required_count, 1)} synthetic images ({q:g} % of the {len(pool)} patient images "
            f"in training), and there are {len(synthetic)}"
        )
    return TrainingMix(
        patient=_select_subset(pool, len(pool) * p / 100, split),
        synthetic=_select_subset(synthetic, len(pool) * q / 100, split),
    )


def _select_subset(samples: Sequence[Sample], target_count: float, split: int) -> tuple[Sample, ...]:
    """Return the prefix of a fixed permutation of the patients whose sample count is nearest to `target_count`."""
    if not target_count:
        return ()
    patients = shuffle_patients(samples, f"subset {split}")
    cumulative_counts = np.cumsum([len(patient_samples) for patient_samples in patients])
    patient_count = int(np.abs(cumulative_counts - target_count).argmin()) + 1
    return _flatten_patients(patients[:patient_count])


def shuffle_patients(samples: Sequence[Sample], salt: str) -> list[list[Sample]]:
    """Group samples by patient, in a pseudorandom order that does not depend on the order of `samples`.

    Args:
        samples: the samples. Patients who share an image count as one patient.
        salt: selects the permutation.

    Returns:
        The samples of each patient.
    """
    linked_patients = DisjointSet(sample.patient for sample in samples)
    first_patient_by_digest: dict[str, str] = {}
    for sample in samples:
        linked_patients.merge(first_patient_by_digest.setdefault(sample.digest, sample.patient), sample.patient)
    groups: dict[str, list[Sample]] = {}
    for sample in samples:
        groups.setdefault(linked_patients[sample.patient], []).append(sample)

    def compute_sort_key(group: list[Sample]) -> str:
        return compute_text_digest(f"{salt} {min(sample.patient for sample in group)}")

    return sorted(groups.values(), key=compute_sort_key)


def _flatten_patients(patients: list[list[Sample]]) -> tuple[Sample, ...]:
    samples = [sample for patient_samples in patients for sample in patient_samples]
    return tuple(sorted(samples, key=lambda sample: sample.name))
