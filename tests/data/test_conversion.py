"""`sigmadice convert` is lossless and atomic."""

import numpy as np
import PIL.Image
import pytest

from sigmadice.cli import main
from sigmadice.data.layouts import read_dataset
from sigmadice.data.loading import load_image, load_label


@pytest.fixture
def input_directory(tmp_path):
    rng = np.random.default_rng(0)
    arrays = {
        "a.tif": rng.normal(size=(5, 6)).astype(np.float32),
        "b.tif": rng.integers(0, 60000, (5, 6), np.uint16),
        "mask.png": rng.integers(0, 2, (5, 6), np.uint8) * 255,
    }
    for name, array in arrays.items():
        PIL.Image.fromarray(array).save(tmp_path / name)
    (tmp_path / "cases.csv").write_text(
        "image,label,patient,case,rater_1,x,y,spacing_x,spacing_y,modality,site,patient_name\n"
        "a.tif,mask.png,007,../a,mask.png,1,2,0.5,0.25,MG,=A,Smith\n"
        "b.tif,mask.png,007,b,,,,0.5,0.25,MG,,Smith\n"
    )
    return tmp_path


def test_conversion_preserves_cases_pixels_and_geometry(input_directory):
    main(["convert", str(input_directory), "--out", str(input_directory / "out")])
    original_cases = read_dataset(input_directory).cases
    converted_cases = read_dataset(input_directory / "out").cases
    assert [case.image.paths[0].suffix for case in converted_cases] == [".gz", ".png"]
    assert "Smith" not in (input_directory / "out/cases.csv").read_text()
    for original, converted in zip(original_cases, converted_cases, strict=True):
        assert all(
            getattr(original, key) == getattr(converted, key) for key in ("name", "patient", "location", "subgroups")
        )
        original_image = load_image(original.image)
        converted_image = load_image(converted.image)
        np.testing.assert_array_equal(original_image.array, converted_image.array)
        np.testing.assert_array_equal(original_image.affine, converted_image.affine)
        assert converted_image.modality == "MG"
        assert converted.image.paths[0].parent == input_directory / "out/images"
        for label, converted_label in zip(original.label_sources, converted.label_sources, strict=True):
            np.testing.assert_array_equal(
                load_label(label, original_image), load_label(converted_label, converted_image)
            )


def test_assumed_patients_do_not_become_known(input_directory):
    (input_directory / "cases.csv").write_text("image\na.tif\nb.tif\n")
    main(["convert", str(input_directory), "--out", str(input_directory / "out")])
    assert not read_dataset(input_directory / "out").patients_known


def test_unreadable_file_leaves_no_output(input_directory):
    (input_directory / "b.tif").write_bytes(b"II*")
    files = set(input_directory.iterdir())
    with pytest.raises(SystemExit, match="b.tif: cannot be read"):
        main(["convert", str(input_directory), "--out", str(input_directory / "out")])
    assert set(input_directory.iterdir()) == files
