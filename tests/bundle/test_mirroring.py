"""The axes that training mirrors, and the normalisation of each channel."""

import json
from functools import partial

import nibabel
import numpy as np
import pytest

from sigmadice.bundle.batches import Batches
from sigmadice.bundle.mirroring import choose_mirror_axes, has_body_side_name
from sigmadice.bundle.training_data import TrainingData
from sigmadice.data.geometry.image import Image
from sigmadice.data.plan import Plan
from sigmadice.nnunet.export import export_dataset
from sigmadice.nnunet.mirroring import find_allowed_axes

SHAPE = (40, 24, 16)
CASE_COUNT = 24


def build_sphere(centre):
    return np.linalg.norm(np.moveaxis(np.indices(SHAPE), 0, -1) - centre, axis=-1) < 3


def write_data_set(directory, build_case, class_names=("organ",), channel_names=("MR",), transpose=(0, 1, 2)):
    """`build_case(rng)` returns (channels, label) along RAS axes, which the files store in the order `transpose`."""
    rng = np.random.default_rng(0)
    affine = np.eye(4)[:, [*transpose, 3]]
    for index in range(CASE_COUNT):
        channels, label = build_case(rng)
        files = {f"imagesTr/c{index}_{number:04}.nii": array for number, array in enumerate(channels)}
        for name, array in (files | {f"labelsTr/c{index}.nii": label}).items():
            (directory / name).parent.mkdir(parents=True, exist_ok=True)
            nibabel.save(nibabel.Nifti1Image(array.transpose(transpose).astype(np.float32), affine), directory / name)
    description = {
        "channel_names": dict(enumerate(channel_names)),
        "labels": {name: value for value, name in enumerate(("background", *class_names))},
        "file_ending": ".nii",
    }
    (directory / "dataset.json").write_text(json.dumps(description))
    return str(directory)


def build_pair(rng, centres=(10, 29), shift=1, right_value=0):
    offset = np.array([rng.uniform(-shift, shift), *rng.uniform(-1, 1, 2)])
    first, second = (build_sphere(offset + np.array([x, 11.5, 7.5])) for x in centres)
    return [rng.normal(100, 5, SHAPE) + 100 * (first | second)], first + right_value * second


def build_off_centre_pair(rng, contrast, right_value=0):
    """Two equal spheres 10 voxels apart, anywhere in tissue that fills the image."""
    centre = rng.uniform((9, 4, 4), (30, 19, 11))
    left = build_sphere(centre - np.array([5, 0, 0]))
    right = build_sphere(centre + np.array([5, 0, 0]))
    return [rng.normal(130, 8, SHAPE) + contrast * (left | right)], left + right_value * right


def build_lesion_with_distractor(rng):
    """An unlabelled sphere like the lesion, on either side of it."""
    centre = rng.uniform((13, 4, 4), (26, 19, 11))
    label = build_sphere(centre)
    distractor = build_sphere(centre + np.array([rng.choice([-9, 9]), 0, 0]))
    return [rng.normal(100, 5, SHAPE) + 100 * (label | distractor)], label


def build_lesion(rng):
    label = build_sphere(rng.uniform(3, np.array(SHAPE) - 4))
    return [rng.normal(100, 5, SHAPE) + 100 * label], label


def build_lesion_in_lateral_body(rng):
    label = build_sphere(rng.uniform(3, (16, 20, 12)))
    return [(np.indices(SHAPE)[0] < 20) * (rng.normal(100, 5, SHAPE) + 30 * label)], label


@pytest.mark.parametrize(
    ("build_case", "options", "settings", "expected"),
    [
        pytest.param(build_pair, {}, {}, (1, 2), id="left"),
        pytest.param(build_pair, {"transpose": (2, 0, 1)}, {}, (1, 2), id="transposed"),
        pytest.param(build_pair, {}, {"crop": 12}, (1, 2), id="crop"),
        pytest.param(partial(build_pair, centres=(19.5, 27), shift=9), {}, {}, (1, 2), id="moving body"),
        pytest.param(partial(build_pair, right_value=2), {"class_names": ("a", "b")}, {}, (1, 2), id="two classes"),
        pytest.param(partial(build_pair, right_value=1), {}, {}, (0, 1, 2), id="both"),
        pytest.param(partial(build_off_centre_pair, contrast=-100), {}, {}, (1, 2), id="dark twin"),
        pytest.param(partial(build_off_centre_pair, contrast=-100), {}, {"crop": 12}, (1, 2), id="dark twin crop"),
        pytest.param(partial(build_off_centre_pair, contrast=25), {}, {}, (1, 2), id="faint twin"),
        pytest.param(partial(build_off_centre_pair, contrast=-100, right_value=1), {}, {}, (0, 1, 2), id="both twins"),
        pytest.param(build_lesion_with_distractor, {}, {}, (0, 1, 2), id="distractor"),
        pytest.param(build_lesion, {}, {}, (0, 1, 2), id="lesion"),
        pytest.param(build_lesion_in_lateral_body, {}, {}, (0, 1, 2), id="lateral body"),
        pytest.param(build_lesion, {}, {"crop": 12}, (0, 1, 2), id="lesion crop"),
        pytest.param(build_lesion, {"class_names": ("Kidney_L",)}, {}, (1, 2), id="name"),
    ],
)
def test_mirror_axes_follow_the_labels(tmp_path, build_case, options, settings, expected):
    data = TrainingData(write_data_set(tmp_path, build_case, **options), holdout=False, **settings)
    assert choose_mirror_axes(data) == expected


def test_batches_keep_the_side_and_record_the_axes_for_every_mix(tmp_path):
    directory = write_data_set(tmp_path, build_pair)
    for p in (100, 10):
        data = TrainingData(directory, p=p, spatial_dims=2, batch_size=16)
        labels = np.concatenate([batch["label"].numpy() for batch in Batches(data, steps=3, seed=0)])
        assert data.training_metadata["mirror_axes"] == [1]
        assert labels[:, :, :20].any() and not labels[:, :, 20:].any()
    assert next(iter(Batches(data, steps=1, seed=0, mirror=True)))["label"][:, :, 20:].any()
    assert data.training_metadata["mirror_axes"] == [0, 1]


def test_side_words_are_detected_in_class_names():
    assert all(has_body_side_name([name]) for name in ("leftLung", "Parotid_R", "LT kidney", "RIGHT-EYE", "L_Lens"))
    assert not has_body_side_name(["vertebra_L1", "bright lesion", "GTV", "cleft", "liver", "1"])


def test_nnunet_axes_follow_its_axis_order():
    description = {"labels": {"organ": 1}, "sigmadice": {"mirror_axes": [1, 2]}}
    assert find_allowed_axes(description, [0, 1, 2], 3) == (0, 1)  # The patch is (z, y, x).
    assert find_allowed_axes(description, [2, 0, 1], 3) == (1, 2)
    assert find_allowed_axes(description, [0, 1, 2], 2) == (0,)
    assert find_allowed_axes({"labels": {"kidney_left": 1}}, [0, 1, 2], 3) == ()
    assert find_allowed_axes({"labels": {"tumour": 1}}, [0, 1, 2], 3) == (0, 1, 2)


@pytest.mark.parametrize("ct_index", [0, 1])
def test_each_channel_has_its_own_normalisation(tmp_path, ct_index):
    def build_case(rng):
        label = build_lesion(rng)[1]
        channels = [rng.normal(2000, 300, SHAPE) + 20000 * label]
        channels.insert(ct_index, rng.normal(40, 15, SHAPE))
        return channels, label

    names = ["PET"]
    names.insert(ct_index, "CT")
    data = TrainingData(write_data_set(tmp_path / "data", build_case, channel_names=names))
    array = np.array(build_case(np.random.default_rng(1))[0], np.float32)
    array[ct_index] += 15
    preprocessed = data.plan.preprocess_image(Image(array, np.eye(4))).array
    pet = array[1 - ct_index]
    np.testing.assert_allclose(preprocessed[1 - ct_index], (pet - pet.mean()) / pet.std(), atol=1e-4)
    assert preprocessed[ct_index].mean() == pytest.approx(1, abs=0.1)  # Hounsfield units keep their absolute level.

    export_dataset(data, tmp_path / "Dataset501_Pet")
    exported = json.loads((tmp_path / "Dataset501_Pet/dataset.json").read_text())
    assert exported["channel_names"] == {str(ct_index): "CT", str(1 - ct_index): "zscore"}

    format_1 = Plan.model_validate(data.plan.model_dump(exclude={"channel_windows"}) | {"window": (0, 90, 40, 10)})
    np.testing.assert_allclose(
        format_1.preprocess_image(Image(array, np.eye(4))).array, (array.clip(0, 90) - 40) / 10, atol=1e-5
    )
