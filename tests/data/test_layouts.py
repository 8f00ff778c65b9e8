"""Listing the cases of tables, JSON datalists, nnU-Net directories and data set files."""

import json

import nibabel
import numpy as np
import PIL.Image
import pytest

from sigmadice.data import layouts, listing
from sigmadice.data.layouts import read_dataset
from sigmadice.data.loading import load_image, load_label
from sigmadice.errors import InputError

LABEL = np.arange(24, dtype=np.uint8).reshape(2, 3, 4) % 3


def write_images(directory, *names, array=LABEL):
    for name in names:
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        if name.lower().endswith(".png"):
            PIL.Image.fromarray(array[0]).save(directory / name)
        else:
            nibabel.save(nibabel.Nifti1Image(array, np.eye(4)), directory / name)


def read_table_text(directory, text, **options):
    (directory / "cases.csv").write_bytes(text.encode())
    return read_dataset(directory, **options)


def test_excel_table_from_windows_equals_plain_csv(tmp_path):
    write_images(tmp_path, "my images/é.png", "labels/é.png", "r.png")
    expected = read_table_text(
        tmp_path, "image,label,patient,rater_1,site,x,y\nmy images/é.png,labels/é.png,007,r.png,A,1.5,2\n"
    )
    excel_text = "\ufeffMy cases;;\r\n\r\nImage;LABEL;Patient ID;Rater 1;Site;X;Y\r\n"
    excel_text += "my images\\é.png;.\\labels\\é.png;007;r.png;A;1,5;2\r\n;;;;;;\r\n"
    assert read_table_text(tmp_path, excel_text) == expected
    (case,) = expected.cases
    assert (case.name, case.patient, case.subgroups, case.location) == ("é", "007", {"site": "A"}, (1.5, 2))
    assert expected.patients_known and len(case.raters) == 1


def test_personal_columns_are_dropped_and_reserved_names_get_a_prefix(tmp_path):
    write_images(tmp_path, "a.png")
    personal_headers = ["Patient Name", "PatientBirthDate", "DOB", "last_name", "name", "Geburtsdatum", "Prénom", "MRN"]
    header = ",".join(["image", *personal_headers, "dice", "split", "subgroup_split", "scanner_name"])
    data_set = read_table_text(tmp_path, f"{header}\na.png,{'Smith,' * len(personal_headers)}1,2,3,4\n")
    expected = {"subgroup_dice": "1", "subgroup_subgroup_split": "2", "subgroup_split": "3", "scanner_name": "4"}
    assert data_set.cases[0].subgroups == expected
    assert "Smith" not in repr(data_set)


def test_case_names_differ_in_more_than_letter_case(tmp_path):
    names = ["p1/t/a.png", "p2/t/a.png", "b.png", "B.nii.gz", "b_2.png", "c.1.png"]
    write_images(tmp_path, *names)
    data_set = read_table_text(tmp_path, "\n".join(["image", *names, "c.1.png"]))
    assert [case.name for case in data_set.cases] == ["p1_a", "p2_a", "b", "B_3", "b_2", "c.1", "c.1_2"]
    assert len({case.patient for case in data_set.cases}) == 6 and not data_set.patients_known


def test_patient_ids_are_parsed_from_file_names(tmp_path):
    write_images(tmp_path, "sub-01_T1w.nii", "sub-01_T2w.nii", "sub-02_T1w.nii")
    data_set = read_dataset(tmp_path)
    assert [case.patient for case in data_set.cases] == ["sub-01", "sub-01", "sub-02"] and data_set.patients_known


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("image,patient\na.png,1\nb.png,", "b.png has no patient"),
        ("image,case\na.png,1\nb.png,2\nb.png,2", "case name '2'"),
        ("image,label\na.png,a.png\n,b.png", "case 2 has no image"),
        ("image,x,y\na.png,1,1\nb.png,,1", "both x and y"),
        ("image,spacing_x,spacing_y\na.png,1,1\nb.png,0,1", "above zero"),
        ("image\na.png\nmissing.png", "missing.png: no such file"),
    ],
)
def test_invalid_row_raises_on_listing_or_fails_only_its_case(tmp_path, text, cause):
    write_images(tmp_path, "a.png", "b.png")
    with pytest.raises(InputError, match=cause):
        read_table_text(tmp_path, text)
    valid_case, invalid_case, *_ = read_table_text(tmp_path, text, check=False).cases
    assert load_image(valid_case.image).shape == (4, 3)
    with pytest.raises(InputError, match=cause):
        load_image(invalid_case.image)


def test_empty_or_missing_data_set_is_refused(tmp_path):
    with pytest.raises(InputError, match="empty"):
        read_dataset(tmp_path)
    with pytest.raises(InputError, match="empty"):
        read_table_text(tmp_path, "image,label\n")
    with pytest.raises(InputError, match="no such"):
        read_dataset(tmp_path / "missing")


def test_paired_directories_ignore_hidden_and_unrelated_files(tmp_path):
    write_images(
        tmp_path,
        "images/a.png",
        "images/b.PNG",
        "labels/a.png",
        "labels/b_mask.png",
        "images/._a.png",
        "images/out/mask.png",
    )
    for name in (".DS_Store", "Thumbs.db", "notes.txt", "out/run.json"):
        (tmp_path / "images" / name).write_text("stray")
    assert [case.label.paths[0].name for case in read_dataset(tmp_path).cases] == ["a.png", "b_mask.png"]
    write_images(tmp_path, "images/c.png")
    with pytest.raises(InputError, match="c.png: no label"):
        read_dataset(tmp_path)


def test_decathlon_classes_are_selected_by_name(tmp_path):
    write_images(tmp_path, "imagesTr/a.nii.gz", "labelsTr/a.nii.gz")
    content = {
        "numTraining": 1,
        "modality": {"0": "CT"},
        "labels": {"0": "background", "1": "liver", "2": "cancer"},
        "training": [{"image": "./imagesTr/a.nii.gz", "label": "./labelsTr/a.nii.gz"}],
        "test": ["./imagesTs/b.nii.gz"],
    }
    (tmp_path / "dataset.json").write_text(json.dumps(content))
    assert read_dataset(tmp_path).class_names == {1: "liver", 2: "cancer"}
    data_set = read_dataset(tmp_path, ["Cancer"])
    (case,) = data_set.cases
    image = load_image(case.image)
    assert (data_set.layout, data_set.class_names, image.modality) == ("Decathlon", {1: "cancer"}, "CT")
    np.testing.assert_array_equal(load_label(case.label, image), LABEL == 2)
    with pytest.raises(InputError, match="did you mean 'liver'"):
        read_dataset(tmp_path, ["livre"])


def test_nnunet_channel_files_form_one_image(tmp_path):
    for case in ("k_1", "k_2"):
        write_images(tmp_path, f"imagesTr/{case}_0000.nii.gz", f"labelsTr/{case}.nii.gz")
        write_images(tmp_path, f"imagesTr/{case}_0001.nii.gz", array=LABEL + 5)
    content = {"channel_names": {"0": "T2", "1": "ADC"}, "labels": {"background": 0, "PZ": 1, "TZ": 2}}
    (tmp_path / "dataset.json").write_text(json.dumps(content | {"file_ending": ".nii.gz"}))
    assert read_dataset(tmp_path).class_names == {1: "PZ", 2: "TZ"}
    for path in (tmp_path, tmp_path / "imagesTr"):
        cases = read_dataset(path).cases
        assert [case.name for case in cases] == ["k_1", "k_2"]
        np.testing.assert_array_equal(load_image(cases[0].image).array, [LABEL, LABEL + 5])
    (tmp_path / "imagesTr/k_2_0001.nii.gz").unlink()
    with pytest.raises(InputError, match="k_2_0001.nii.gz: no such file"):
        read_dataset(tmp_path)


def test_numbered_images_are_not_channels(tmp_path):
    write_images(tmp_path, "scan_0000.nii", "scan_0001.nii")
    assert len(read_dataset(tmp_path).cases) == 2


def test_monai_datalist_gives_channels_and_patients(tmp_path):
    write_images(tmp_path, "a.nii", "b.nii", "l.nii")
    content = {
        "training": [{"image": ["a.nii", "b.nii"], "label": "l.nii", "patient_id": "007", "fold": 0}],
        "validation": [{"image": ["b.nii", "a.nii"], "label": "l.nii", "patient_id": "007"}],
    }
    (tmp_path / "list.json").write_text(json.dumps(content))
    cases = read_dataset(tmp_path / "list.json").cases
    assert [(case.patient, len(load_image(case.image).array)) for case in cases] == [("007", 2)] * 2
    (tmp_path / "list.json").write_text('{"training": [{"img": "a.nii"}]}')
    with pytest.raises(InputError, match="list.json.*no 'image'"):
        read_dataset(tmp_path / "list.json")


def test_data_set_file_sets_exclusions_and_modality(tmp_path):
    write_images(tmp_path, "my data/007.png", "my data/b1.png", "my data/c.png")
    yaml_path = tmp_path / "data.yaml"
    yaml_path.write_text("path: .\\my data\nexclude: [007, b*]\nmodality: mammography\n")
    (case,) = read_dataset(yaml_path).cases
    assert (case.name, load_image(case.image).modality) == ("c", "MG")
    for line, cause in {
        "exlude: c": "did you mean 'exclude'",
        "exclude: d": "no case",
        "overlap: both": "overlap",
    }.items():
        yaml_path.write_text(f"path: my data\n{line}\n")
        with pytest.raises(InputError, match=cause):
            read_dataset(yaml_path)


@pytest.mark.parametrize(("module", "limit_name"), [(listing, "MAX_FILE_COUNT"), (layouts, "MAX_CASE_COUNT")])
def test_too_many_files_or_cases_are_refused(tmp_path, monkeypatch, module, limit_name):
    write_images(tmp_path, "a.png", "b.png", "c.png")
    monkeypatch.setattr(module, limit_name, 2)
    with pytest.raises(InputError, match="past the limit of 2"):
        read_dataset(tmp_path)


def test_public_data_sets_have_the_expected_cases_and_classes(real_data):
    for name, case_count, patient_count in (("cbis_ddsm_mass", 1231, 691), ("cbis_ddsm_mass/images", 1231, 691)):
        data_set = read_dataset(real_data / name)
        assert (len(data_set.cases), len({case.patient for case in data_set.cases})) == (case_count, patient_count)
    assert read_dataset(real_data / "msd_hippocampus").class_names == {1: "Anterior", 2: "Posterior"}
