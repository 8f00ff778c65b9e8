"""Indexing a data set into samples, crop windows, and the plan derived from the samples."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from sigmadice.data.geometry.crop_windows import sample_offset_window
from sigmadice.data.geometry.image import Image
from sigmadice.data.loading import write_image
from sigmadice.data.plan import create_plan
from sigmadice.data.samples import index_dataset, load_sample
from sigmadice.errors import InputError


def replace_label(directory, name, label):
    write_image(directory / "labels" / name, Image(label[None].astype(np.uint8), np.eye(4), in_mm=False))


@given(st.integers(0, 99), st.integers(1, 32), st.integers(0, 1000))
def test_window_contains_its_lesion_near_the_centre(start, size, seed):
    lesion = (slice(start, start + size),) * 2
    for extent in sample_offset_window(lesion, (140, 140), 32, np.random.default_rng(seed)):
        assert extent.start <= start < start + size <= extent.stop == extent.start + 32
        assert abs(extent.start + 16 - (start + size / 2)) <= 6.5


def test_crop_creates_a_sample_per_lesion_and_counts_oversized_ones(tmp_path, write_blobs):
    directory = write_blobs(tmp_path, 2, (60, 60), empty=[1])
    label = np.zeros((60, 60))
    label[:3, :3] = 1
    label[10:40, 40:50] = 1  # larger than the crop
    label[50:54, 8:12] = 1
    replace_label(directory, "case00.png", label)
    index = index_dataset(directory, 16, "exclude")
    assert [sample.name for sample in index.samples] == ["case00#1", "case00#3"]
    assert index.oversized_lesion_count == 1
    assert index.excluded_negative_count == 1
    scans = [load_sample(sample) for sample in index.samples]
    assert [(scan.image.shape, scan.label.sum()) for scan in scans] == [((16, 16), 9), ((16, 16), 16)]
    # The window's offset is the same within a split, and differs between most splits.
    affines = {load_sample(index.samples[1], split).image.affine.tobytes() for split in (0, 0, 1, 2, 3)}
    assert len(affines) in (3, 4)


def test_digest_depends_on_content_and_not_on_path(tmp_path, write_blobs):
    first = write_blobs(tmp_path / "a", 3)
    second = write_blobs(tmp_path / "b", 3)
    assert index_dataset(first, None, "include").digest == index_dataset(second, None, "include").digest
    replace_label(second, "case01.png", np.ones((24, 24)))
    assert index_dataset(first, None, "include").digest != index_dataset(second, None, "include").digest


def test_one_error_names_every_faulty_file(tmp_path, write_blobs):
    directory = write_blobs(tmp_path, 4)
    replace_label(directory, "case01.png", np.ones((9, 9)))
    (directory / "images/case02.png").write_bytes(b"not an image")
    with pytest.raises(InputError, match=r"(?s)case01.png: its size is 9 x 9.*case02.png: cannot be read"):
        index_dataset(directory, None, "include")


@pytest.mark.parametrize(("last_modality", "has_window"), [("CT", True), ("", True), ("PT", False)])
def test_ct_window_is_not_applied_to_another_modality(tmp_path, write_blobs, last_modality, has_window):
    samples = index_dataset(write_blobs(tmp_path, 3), None, "include").samples
    samples = [
        replace(sample, channel_modalities=(modality,))
        for sample, modality in zip(samples, ("CT", "CT", last_modality), strict=True)
    ]
    assert bool(create_plan(samples, {"a": 1}).window) == has_window


def test_plan_does_not_downsample_thick_slices_and_normalises(tmp_path, write_blobs):
    directory = write_blobs(tmp_path, 2, (64, 64, 10), values=(1, 4), affine=np.diag([-1.0, 1, 5, 1]))
    samples = index_dataset(directory, None, "include").samples
    plan = create_plan(samples, {"a": 1, "b": 4})
    assert (plan.spacing, plan.patch_size, plan.out_channels) == ((1, 1, 5), (64, 64, 10), 3)
    assert set(plan.strides) == {(2, 2, 1)}
    preprocessed = plan.preprocess_image(load_sample(samples[0]).image)
    assert (preprocessed.array.mean(), preprocessed.array.std(), preprocessed.affine[0, 0]) == pytest.approx(
        (0, 1, 1), abs=1e-4
    )
