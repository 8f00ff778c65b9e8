"""The external test sets of a study, checked to be independent of all that it trains on."""

from collections.abc import Mapping
from pathlib import Path

from sigmadice.data.class_alignment import align_classes
from sigmadice.data.near_duplicates import check_near_duplicates, find_near_duplicates
from sigmadice.data.patient_ids import normalize_patient_id
from sigmadice.data.samples import DataSetIndex, find_incompatible_samples
from sigmadice.data.simulator.dataset import read_simulation
from sigmadice.errors import InputError, raise_problems
from sigmadice.io.yaml_files import resolve_path
from sigmadice.jobs.fingerprints import compute_training_digest
from sigmadice.jobs.stages import index_job_dataset
from sigmadice.study.data_sources import DataSource
from sigmadice.study.settings import PATIENT_SOURCE_NAME, StudySettings


def read_test_sets(
    settings: StudySettings, base_directory: Path, sources: Mapping[str, DataSource]
) -> dict[str, DataSource]:
    """Read and check the data sets under the study file's `test`.

    Args:
        settings: the study file.
        base_directory: the directory that its paths are relative to.
        sources: the result of `read_data_sources`.

    Returns:
        The test sets by name.

    Raises:
        InputError: if one is missing or faulty, does not fit the patient data set, or shares a patient or an image with
            it or with a synthetic data set.
    """
    patient_index = sources[PATIENT_SOURCE_NAME].index
    synthetic_samples = [sample for name in settings.synthetic for sample in sources[name].index.samples]
    test_sets = {}
    for name, relative_path in settings.test.items():
        path = resolve_path(base_directory, relative_path).resolve()
        if not path.exists():
            raise InputError(f"test: {path} does not exist")
        stored_index = index_job_dataset(settings, path)
        if not stored_index.classes:
            raise InputError(f"{path}: every label is empty")
        index = align_classes(patient_index, stored_index)
        if extra_classes := set(index.classes) - set(patient_index.classes):
            raise InputError(f"{path}: its labels hold class {min(extra_classes)}, which no patient label has")
        raise_problems(find_incompatible_samples([patient_index.samples[0], *index.samples]))
        for source in sources.values():
            _check_independence(index, source.index)
        _check_images(index, patient_index)
        check_near_duplicates(index.samples, synthetic_samples)
        test_sets[name] = DataSource(path, index, compute_training_digest(stored_index), read_simulation(path))
    return test_sets


def _check_independence(test_index: DataSetIndex, training_index: DataSetIndex) -> None:
    """Reject a patient id or an image that both data sets have."""
    test_path = test_index.data_set.path
    training_path = training_index.data_set.path
    training_samples = {sample.digest: sample for sample in training_index.samples}
    raise_problems(
        [
            f"{sample.case.image.paths[0]}: this test image is the training image {original.case.image.paths[0]}"
            for sample in test_index.samples
            if (original := training_samples.get(sample.digest))
        ]
    )
    if test_index.data_set.patients_known and training_index.data_set.patients_known:
        training_patients = {normalize_patient_id(sample.patient) for sample in training_index.samples}
        shared = {
            sample.patient for sample in test_index.samples if normalize_patient_id(sample.patient) in training_patients
        }
        if shared:
            raise InputError(
                f"{test_path}: {len(shared):,} of its patients, such as '{min(shared)}', are in {training_path} too; "
                "remove them from one, or give them other ids if they are other people"
            )


def _check_images(test_index: DataSetIndex, patient_index: DataSetIndex) -> None:
    """Reject a test image that is a patient image after another export."""
    raise_problems(
        [
            f"{pair.synthetic_file}: this test image is a near copy of the training image {pair.patient_file}"
            for pair in find_near_duplicates(patient_index.samples, test_index.samples)
        ]
    )
