"""Patient-level splits, and the nested training sets D(p,q)."""

from pathlib import Path
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sigmadice.data.samples import Case, ImageSource
from sigmadice.data.splits import create_training_mix, split_patients
from sigmadice.errors import InputError

IMAGE_COUNTS = st.lists(st.integers(1, 4), min_size=4, max_size=60)


def create_samples(image_counts, prefix="p"):
    """Return mock samples: `image_counts[i]` distinct images for patient i."""
    case = Case("", "", ImageSource((Path("data/a.png"),)))
    samples = []
    for patient_index, image_count in enumerate(image_counts):
        patient_id = f"{prefix}{patient_index}"
        for image_index in range(image_count):
            name = f"{patient_id}_{image_index}"
            samples.append(SimpleNamespace(name=name, patient=patient_id, digest=name, case=case))
    return samples


def get_patient_ids(part):
    return {sample.patient for sample in part}


@given(IMAGE_COUNTS, st.integers(0, 9))
def test_split_partitions_patients_independently_of_row_order(image_counts, split):
    samples = create_samples(image_counts)
    parts = split_patients(samples, split)
    id_sets = [get_patient_ids(part) for part in (parts.train, parts.validation, parts.test)]
    assert all(id_sets)
    assert sum(map(len, id_sets)) == len(set.union(*id_sets)) == len(image_counts)
    assert len(parts.train + parts.validation + parts.test) == len(samples)
    assert split_patients(samples[::-1], split) == parts


@given(IMAGE_COUNTS)
def test_first_four_splits_have_disjoint_test_patients(image_counts):
    test_id_sets = [get_patient_ids(split_patients(create_samples(image_counts), split).test) for split in range(4)]
    assert sum(map(len, test_id_sets)) == len(set.union(*test_id_sets))


def test_part_sizes_have_the_ratio_of_the_paper():
    parts = split_patients(create_samples([1] * 105), 0)
    assert (len(parts.train), len(parts.validation), len(parts.test)) == (65, 15, 25)


def test_patients_who_share_an_image_are_in_one_part():
    samples = create_samples([1] * 40)
    for first, second in zip(samples[::2], samples[1::2], strict=True):
        second.digest = first.digest
    parts = split_patients(samples, 0)
    assert not {sample.digest for sample in parts.train} & {sample.digest for sample in parts.validation + parts.test}


@given(IMAGE_COUNTS, st.lists(st.integers(1, 100), min_size=2, max_size=2).map(sorted))
def test_mixes_are_nested_sets_of_whole_patients_near_the_requested_size(image_counts, levels):
    pool = create_samples(image_counts)
    synthetic = create_samples([1] * 300, "s")
    small_mix = create_training_mix(pool, synthetic, levels[0], levels[0], 0)
    large_mix = create_training_mix(pool, synthetic, levels[1], levels[1], 0)
    assert get_patient_ids(small_mix.patient) <= get_patient_ids(large_mix.patient)
    assert get_patient_ids(small_mix.synthetic) <= get_patient_ids(large_mix.synthetic)
    assert len(small_mix.patient) == sum(sample.patient in get_patient_ids(small_mix.patient) for sample in pool)
    assert abs(len(large_mix.patient) - len(pool) * levels[1] / 100) <= max(image_counts)
    assert len(create_training_mix(pool, synthetic, 0, 100, 0).synthetic) == len(pool)
    assert len(create_training_mix(pool, synthetic, 100, 0, 0).patient) == len(pool)


def test_insufficient_data_error_gives_the_required_count():
    with pytest.raises(InputError, match="needs 15 synthetic images"):
        create_training_mix(create_samples([1] * 10), create_samples([1] * 14, "s"), 100, 150, 0)
    with pytest.raises(InputError, match="at least 4 patients"):
        split_patients(create_samples([5] * 3), 0)


@given(st.lists(st.integers(1, 3), min_size=10, max_size=40), st.integers(2, 10))
def test_folds_test_every_patient_once(image_counts, fold_count):
    samples = create_samples(image_counts)
    folds = [split_patients(samples, fold, fold_count) for fold in range(fold_count)]
    assert sorted(sample.name for fold in folds for sample in fold.test) == sorted(sample.name for sample in samples)
    for fold in folds:
        parts = [get_patient_ids(part) for part in (fold.train, fold.validation, fold.test)]
        assert all(parts)
        assert sum(map(len, parts)) == len(set().union(*parts)) == len(image_counts)
        assert abs(len(parts[2]) - len(image_counts) / fold_count) < 1
