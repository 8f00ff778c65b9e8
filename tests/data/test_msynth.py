"""M-SYNTH's directory relative_path, parameter subsets and float masks."""

import shutil

import numpy as np
import pytest

from sigmadice.data.layouts import read_dataset
from sigmadice.data.loading import load_image, load_label
from sigmadice.errors import InputError

HEADER = """ObjectType = Image
NDims = 2
BinaryData = True
TransformMatrix = 1 0 0 0 1 0 0 0 1
Offset = 0 0 0
ElementSpacing = 0.085 0.085
DimSize = 60 30
AnatomicalOrientation = ???
ElementType = MET_FLOAT
ElementDataFile = projection_DM{}.raw
"""
PLANE = np.random.default_rng(0).uniform(1, 40, (30, 60)).astype(np.float32)
LESION = np.zeros((30, 60), bool)
LESION[10:14, 40:45] = True


def write_projection(root, dose, density, phantom_number, has_lesion=True):
    parameter_path = f"device_data_VICTREPhantoms_spic_1.0/{dose}/{density}/2/5.0"
    relative_path = f"{parameter_path}/SIM/P2_5.0_{density}.8337609.{phantom_number}/{phantom_number}"
    for directory, plane in (
        (root / "segmentation_masks" / relative_path, PLANE + 50 * LESION),
        (root / relative_path, PLANE),
    ):
        directory.mkdir(parents=True)
        (directory / f"projection_DM{phantom_number}.mhd").write_text(HEADER.format(phantom_number))
        np.array([plane, plane + 1000], np.float32).tofile(directory / f"projection_DM{phantom_number}.raw")
    if has_lesion:
        (directory / f"projection_DM{phantom_number}.loc").write_text("12 42 2")


@pytest.fixture
def release_directory(tmp_path):
    write_projection(tmp_path, "2.22e10", "fatty", 1)
    write_projection(tmp_path, "2.22e10", "fatty", 2, has_lesion=False)
    write_projection(tmp_path, "4.44e09", "fatty", 1)
    write_projection(tmp_path, "8.67e09", "dense", 1)
    return tmp_path


def read_with_options(release_directory, text):
    (release_directory / "data.yaml").write_text(f"path: .\n{text}\n")
    return read_dataset(release_directory / "data.yaml")


def test_default_subset_is_that_of_the_paper(release_directory):
    positive_case, negative_case = read_dataset(release_directory).cases
    image = load_image(positive_case.image)
    np.testing.assert_array_equal(image.array[0], PLANE.T)
    np.testing.assert_array_equal(load_label(positive_case.label, image), LESION.T)
    assert (image.modality, image.spacing, positive_case.location) == ("MG", (0.085, 0.085), (42, 12))
    assert not load_label(negative_case.label, image).any()


def test_phantom_is_one_patient_across_doses(release_directory):
    cases = read_with_options(release_directory, "subset: {dose: all, breast_density: [fatty, dense]}").cases
    assert sorted(case.patient for case in cases) == ["dense_1", "fatty_1", "fatty_1", "fatty_2"]
    assert len(read_with_options(release_directory, "subset: {dose: 4.44e09, lesion_size: 5}").cases) == 1
    with pytest.raises(InputError, match="dose 1e"):
        read_with_options(release_directory, "subset: {dose: 1e+30}")


def test_each_breast_density_defaults_to_its_own_full_dose(release_directory):
    cases = read_with_options(release_directory, "subset: {breast_density: all}").cases
    doses = {case.subgroups["breast_density"]: case.subgroups["dose"] for case in cases}
    assert (len(cases), doses) == (3, {"dense": "8.67e09", "fatty": "2.22e10"})
    with pytest.raises(InputError, match="no dense breasts here at the selected dose, only at 8.67e09"):
        read_with_options(release_directory, "subset: {breast_density: all, dose: 2.22e10}")


def test_subdirectory_fixes_its_parameters_and_finds_its_masks(release_directory):
    (case,) = read_dataset(release_directory / "device_data_VICTREPhantoms_spic_1.0/8.67e09/dense").cases
    assert load_label(case.label, load_image(case.image)).sum() == LESION.sum()


@pytest.mark.parametrize(("threshold", "cause"), [(500, "is empty"), (0, "covers")])
def test_threshold_that_gives_an_empty_or_full_mask_is_refused(release_directory, threshold, cause):
    case = read_with_options(release_directory, f"threshold: {threshold}").cases[0]
    with pytest.raises(InputError, match=f"projection_DM1.mhd.*{cause}"):
        load_label(case.label, load_image(case.image))


def test_published_headers_give_the_shape_and_location(real_data, tmp_path):
    directory = shutil.copytree(real_data / "msynth_headers", tmp_path / "example", copy_function=shutil.copyfile)
    planes = np.zeros((2, 1500, 3000), np.float32)
    planes[0, 700:800, 1400:1500] = 43
    for name in ("projection_DM101.raw", "seg/projection_DM101.raw"):
        (directory / name).parent.chmod(0o755)
        planes.tofile(directory / name)
    (case,) = read_dataset(directory).cases
    label = load_label(case.label, load_image(case.image))
    assert label.shape == (3000, 1500) and label[tuple(map(int, case.location))]
