"""The samples that one model trains on, and its plan."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from sigmadice.bundle.sample_cache import SampleCache
from sigmadice.data.class_alignment import align_classes
from sigmadice.data.near_duplicates import check_near_duplicates
from sigmadice.data.per_patient_classes import find_per_patient_classes
from sigmadice.data.plan import create_plan
from sigmadice.data.samples import DataSetIndex, Sample, find_incompatible_samples, index_dataset
from sigmadice.data.splits import PatientSplit, create_training_mix, split_patients
from sigmadice.errors import InputError, exit_on_input_error, raise_problems
from sigmadice.stats.scenarios import DEFAULT_STRATEGY

__all__ = ["TrainingData"]


class TrainingData:
    """The mix D(p,q) of one split, with a plan from the whole patient training pool, so all mixes share a network.

    Args:
        dataset_dir: the labelled patient data set.
        synthetic_dir: the labelled synthetic data set. It is read only if `q` is above 0.
        p: the percentage of the patient training pool to train on.
        q: the number of synthetic images, as a percentage of that pool's size.
        split: seeds the split by patient, and the mix.
        holdout: if false, every patient is in the training pool.
        crop: the side of a window around each lesion, in voxels, or None for whole images.
        negatives: "include" or "exclude" images with an empty label.
        structures: the DICOM structures to read as classes. If empty, all.
        cache_dir: for preprocessed images that exceed the memory limit. If None, a temporary directory.
        folds: the number of cross-validation folds, of which `split` is the one to test on. None for the paper's split.
        strategy: how batches combine patient and synthetic samples; see `create_sample_order`.
        plan_options: the keyword arguments of `create_plan`.

    Attributes:
        parts: the patient samples for training, validation and testing.
        mix: the patient and synthetic samples in D(p,q).
        samples: all samples in `mix`.
        plan: the preprocessing, and the network's size.
        sample_cache: the preprocessed samples.
        notes: messages for the user about the patient data set.
        pretrained_digests: the digests of the images that a pretrained model trained on.
        training_metadata: the entries that the trained bundle records.

    Raises:
        SystemExit: if a data set is invalid, or the two are incompatible.
    """

    @exit_on_input_error()
    def __init__(
        self,
        dataset_dir: str,
        synthetic_dir: str | None = None,
        p: float = 100,
        q: float = 0,
        split: int = 0,
        holdout: bool = True,
        crop: int | None = None,
        negatives: str = "include",
        structures: Sequence[str] = (),
        cache_dir: str | None = None,
        folds: int | None = None,
        strategy: str = DEFAULT_STRATEGY,
        **plan_options: Any,
    ) -> None:
        if q and not synthetic_dir:
            raise InputError(f"q = {q:g} needs --synthetic_dir")
        patient_index = index_dataset(Path(dataset_dir), crop, negatives, structures)
        if not patient_index.classes:
            raise InputError(f"{dataset_dir}: every label is empty")
        synthetic: tuple[Sample, ...] = ()
        if q and synthetic_dir:
            synthetic_index = index_dataset(Path(synthetic_dir), crop, negatives, structures)
            synthetic = align_classes(patient_index, synthetic_index).samples
        check_synthetic_samples(patient_index, synthetic)
        check_near_duplicates(patient_index.samples, synthetic)
        self.dataset_dir = dataset_dir
        self.strategy = strategy
        self.parts = PatientSplit(patient_index.samples)
        if holdout:
            self.parts = split_patients(patient_index.samples, split, folds)
        self.mix = create_training_mix(self.parts.train, synthetic, p, q, split)
        self.samples = self.mix.patient + self.mix.synthetic
        class_names = patient_index.data_set.class_names
        class_values = {class_names.get(value, str(value)): value for value in patient_index.classes}
        self.plan = create_plan(self.parts.train, class_values, **plan_options)
        if len(self.plan.classes) < len(patient_index.classes):
            raise InputError(f"{dataset_dir}: two classes have the same name")
        if self.plan.activation == "softmax":
            raise_problems(
                [
                    f"{sample.case.image.paths[0]}: its structures overlap, but those of no patient training label do; "
                    "set 'overlap: first' or 'last' in a data set file"
                    for sample in self.mix.synthetic
                    if sample.layer_count > 1
                ]
            )
        self.sample_cache = SampleCache(self.plan, split, Path(cache_dir) if cache_dir else None)
        self.pretrained_digests: set[str] = set()
        self.notes = patient_index.notes
        self.training_metadata: dict[str, Any] = {
            "p": p,
            "q": q,
            "split": split,
            "folds": folds,
            "strategy": strategy,
            "negatives": negatives,
            "structures": list(structures),
            "per_patient_classes": find_per_patient_classes(patient_index.samples, self.plan.classes),
            "n_patient": len(self.mix.patient),
            "n_synthetic": len(self.mix.synthetic),
        }

    def get_split_digests(self) -> dict[str, list[str]]:
        """Get the image digests of each part of the split.

        Returns:
            Sorted digests under "train" (the mix and `pretrained_digests`), "validation" and "test".
        """
        parts = {"train": self.samples, "validation": self.parts.validation, "test": self.parts.test}
        digests = {name: {sample.digest for sample in samples} for name, samples in parts.items()}
        digests["train"] |= self.pretrained_digests
        return {name: sorted(part_digests) for name, part_digests in digests.items()}


def check_synthetic_samples(patient_index: DataSetIndex, synthetic: Sequence[Sample]) -> None:
    """Check that synthetic samples can be mixed with a patient data set.

    Args:
        patient_index: the patient data set.
        synthetic: the synthetic samples.

    Raises:
        InputError: if a sample has other dimensions, channels or classes, or is a copy of a patient image.
    """
    patient_samples = {sample.digest: sample for sample in patient_index.samples}
    patient_classes = set(patient_index.classes)
    problems = find_incompatible_samples([*patient_index.samples[:1], *synthetic])
    for sample in synthetic:
        path = sample.case.image.paths[0]
        if original := patient_samples.get(sample.digest):
            problems.append(f"{path}: this synthetic image is the patient image {original.case.image.paths[0]}")
        if extra_classes := set(sample.classes) - patient_classes:
            problems.append(f"{path}: its label holds class {min(extra_classes)}, which no patient label has")
    raise_problems(problems)
