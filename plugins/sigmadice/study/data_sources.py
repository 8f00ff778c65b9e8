"""The patient data set and the synthetic data sets of a study, checked against each other before training."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from sigmadice.bundle.training_data import check_synthetic_samples
from sigmadice.data.class_alignment import align_classes
from sigmadice.data.near_duplicates import check_near_duplicates
from sigmadice.data.samples import DataSetIndex
from sigmadice.data.simulator.dataset import read_simulation
from sigmadice.data.splits import PatientSplit, create_training_mix, split_patients
from sigmadice.errors import InputError, raise_problems
from sigmadice.io.yaml_files import resolve_path
from sigmadice.jobs.fingerprints import compute_training_digest
from sigmadice.jobs.job import ModelSpecification
from sigmadice.jobs.stages import index_job_dataset
from sigmadice.study.settings import PATIENT_SOURCE_NAME, StudySettings


@dataclass(frozen=True)
class DataSource:
    """One data set of a study.

    Attributes:
        path: its absolute path.
        index: its samples, with the class numbers of the patient data set.
        digest: its `compute_training_digest` with the class numbers as stored, which workers check.
        simulation: the simulator's settings, or None if `sigmadice simulate` did not write it.
    """

    path: Path
    index: DataSetIndex
    digest: str
    simulation: Mapping[str, Any] | None


@dataclass(frozen=True)
class MixSizes:
    """The amount of data of one model.

    Attributes:
        patient_sample_count: the training samples from the patient data set.
        synthetic_sample_count: the training samples from the synthetic data set.
        patient_count: the distinct patients among the training samples.
        held_out_sample_count: the validation and test samples.
    """

    patient_sample_count: int
    synthetic_sample_count: int
    patient_count: int
    held_out_sample_count: int


def read_data_sources(settings: StudySettings, base_directory: Path) -> dict[str, DataSource]:
    """Read and check all data sets of a study.

    Args:
        settings: the study file.
        base_directory: the directory that its paths are relative to.

    Returns:
        The data sets by name, with the patient data set first.

    Raises:
        InputError: if a data set is missing or faulty, or a synthetic one cannot be compared with the patient one.
    """
    relative_paths = {PATIENT_SOURCE_NAME: settings.patient, **settings.synthetic}
    paths = {name: resolve_path(base_directory, path).resolve() for name, path in relative_paths.items()}
    raise_problems([f"{name}: {path} does not exist" for name, path in paths.items() if not path.exists()])
    indices = {name: index_job_dataset(settings, path) for name, path in paths.items()}
    patient_index = indices[PATIENT_SOURCE_NAME]
    if not patient_index.classes:
        raise InputError(f"{paths[PATIENT_SOURCE_NAME]}: every label is empty")
    digests = {name: compute_training_digest(index) for name, index in indices.items()}
    indices |= {name: align_classes(patient_index, indices[name]) for name in settings.synthetic}
    sources = {
        name: DataSource(path, indices[name], digests[name], read_simulation(path)) for name, path in paths.items()
    }
    synthetic_samples = [sample for name in settings.synthetic for sample in indices[name].samples]
    check_near_duplicates(patient_index.samples, synthetic_samples)
    for name in settings.synthetic:
        check_synthetic_samples(patient_index, indices[name].samples)
        problems = _find_comparison_problems(sources[PATIENT_SOURCE_NAME], sources[name])
        raise_problems([f"{paths[name]}: {problem}" for problem in problems])
    return sources


def compute_mix_sizes(
    models: Sequence[ModelSpecification], sources: Mapping[str, DataSource], fold_count: int | None
) -> dict[ModelSpecification, MixSizes]:
    """Create each model's training mix, and count its samples.

    Args:
        models: the planned models.
        sources: the result of `read_data_sources`.
        fold_count: the number of cross-validation folds, or None for the paper's splits.

    Returns:
        The sizes by model.

    Raises:
        InputError: if there are too few patients to split, or too few synthetic samples for a mix.
    """
    patient_samples = sources[PATIENT_SOURCE_NAME].index.samples
    splits = {split: split_patients(patient_samples, split, fold_count) for split in {model.split for model in models}}
    sizes_by_mix: dict[tuple, MixSizes] = {}
    sizes_by_model = {}
    # Largest q first, so that an error gives the number of synthetic images that the whole study needs.
    for model in sorted(models, key=lambda model: (-model.q, -len(splits[model.split].train))):
        mix_key = (model.p, model.q, model.source, model.split)
        if mix_key not in sizes_by_mix:
            source = sources[model.source or PATIENT_SOURCE_NAME]
            sizes_by_mix[mix_key] = _count_mix_samples(model, splits[model.split], source)
        sizes_by_model[model] = sizes_by_mix[mix_key]
    return sizes_by_model


def describe_data_source(source: DataSource) -> dict[str, Any]:
    """Summarise a data set for study.json.

    Args:
        source: the data set.

    Returns:
        Its digest, its counts of samples, images and patients, and its simulation settings.
    """
    index = source.index
    return {
        "digest": index.digest,
        "cases": len(index.samples),
        "images": len({sample.case.name for sample in index.samples}),
        "patients": len({sample.patient for sample in index.samples}),
        "too_large": index.oversized_lesion_count,
        "negatives": index.excluded_negative_count,
        "patients_known": index.data_set.patients_known,
        "simulated": source.simulation is not None,
        "simulation": source.simulation,
    }


def _find_comparison_problems(patient: DataSource, synthetic: DataSource) -> Iterator[str]:
    """Yield the problems that would not stop one training, but would invalidate the comparison of mixes."""
    if missing_classes := sorted(set(patient.index.classes) - set(synthetic.index.classes)):
        yield f"no label holds class {missing_classes[0]}, which the patient labels have"
    if patient.simulation and synthetic.simulation and patient.simulation["seed"] == synthetic.simulation["seed"]:
        yield "was simulated with the patient data set's seed, so both hold the same breasts; use another --seed"


def _count_mix_samples(model: ModelSpecification, patient_split: PatientSplit, source: DataSource) -> MixSizes:
    synthetic_samples = source.index.samples if model.q else ()
    try:
        mix = create_training_mix(patient_split.train, synthetic_samples, model.p, model.q, model.split)
    except InputError as error:
        raise InputError(f"{source.path}: {error}") from None
    return MixSizes(
        patient_sample_count=len(mix.patient),
        synthetic_sample_count=len(mix.synthetic),
        patient_count=len({sample.patient for sample in mix.patient}),
        held_out_sample_count=len(patient_split.validation) + len(patient_split.test),
    )
